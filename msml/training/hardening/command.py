"""Hardening in one call: from a model and some faces to a file that can take its place."""

import hashlib
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from msml.config import Config, load_config
from msml.errors import MSMLError, NotImprovedError
from msml.files import as_paths, check_outside, check_replaceable, check_writable, write_file
from msml.inference.exporting.export import check_output, export
from msml.inference.photos.aligner import Aligner
from msml.inference.photos.crops import CropSizes
from msml.inference.photos.reader import FaceReader
from msml.inference.runners.base import export_size
from msml.inference.runners.devices import choose_device
from msml.models.description import describe_model
from msml.models.files.opening import OpenedModel, open_model
from msml.training.hardening.around import HARDENED_GRAPH
from msml.training.hardening.input_faces import InputFaces
from msml.training.hardening.photos import Crops
from msml.training.hardening.rehearsal import goes_around
from msml.training.run import TrainingResult, train
from msml.training.storage.checkpoints import Scores
from msml.training.storage.run_folder import RunFolder

logger = logging.getLogger(__name__)

_USUAL_MINUTES = {"cpu": 45, "cuda": 10}
_GPU_BATCH = 32
_LENGTHS = {"train.epochs", "train.steps", "train.minutes"}
# The re-aligner's steps are so quick that the recipe's intervals would flood the log.
_AROUND = {"hardening.around": True, "train.log_every": 500, "train.checkpoint_every": 1000}


@dataclass(frozen=True)
class HardeningResult:
    output: Path | None
    """None after a trial, which stops at `train.max_steps` and is not judged."""
    run: Path
    """The run folder, which is a MODEL too."""
    sheet: Path | None
    """A picture of the masks that the model finds on held-out faces, beside the true ones."""
    scores: Scores
    original_scores: Scores


def harden(
    model: str | Path,
    inputs: str | Path | Sequence[str | Path],
    output: str | Path,
    *,
    align: bool | Aligner | FaceReader | None = None,
    real: str | Path | None = None,
    around: bool = False,
    minutes: float | None = None,
    model_input: str | None = None,
    backbone: str | None = None,
    device: str | None = None,
    overwrite: bool = False,
    settings: Sequence[str] = (),
) -> HardeningResult:
    """Write `output`, a replacement for `model` that copes with covered faces.

    Raises `NotImprovedError`, and writes none, if the original stays the better model, on
    held-out faces or on the `real` covered photos. Called again, it resumes. `settings` change
    the `harden` recipe, as `KEY=VALUE`.
    """
    paths, output = as_paths(inputs), Path(output).expanduser()
    folder = RunFolder(output.with_name(f"{output.stem}-run"))
    config = _config(model, folder, minutes, device, settings)
    began = load_config(folder.config) if folder.has_begun else None
    model_input = model_input or config.init_input or (began.init_input if began else None)
    config = config.changed({"init_input": model_input})
    if backbone is not None:
        config = config.changed({"model.backbone": backbone})
    original = open_model(model, model_input=model_input, backbone=backbone)
    real = real or config.hardening.real
    _check_paths(original, paths, real, output, folder, overwrite)
    original = _as_the_run_began(original, folder)

    reader = FaceReader(align=align) if isinstance(align, bool) else FaceReader.of(align)
    crops = Crops(folder)
    try:
        faces, real = _faces(reader, original, paths, real, crops)
        config = config.changed({"data.check_alignment": False, "hardening.real": real})
        config = config.changed({"hardening.around": around or config.hardening.around})
        if began.hardening.around if began else goes_around(original, config, output):
            config = config.changed(_AROUND)
        result = _train(config, folder, faces)
        is_over = result.finished
    except BaseException as error:
        is_over = isinstance(error, NotImprovedError) or not folder.has_begun
        raise
    finally:
        if is_over and _leads():
            crops.remove()

    if result.finished and _leads():
        _check_ours(output, folder, overwrite)
        if config.hardening.around:
            write_file(output, (folder.path / HARDENED_GRAPH).read_bytes())
        else:
            _export(folder.path, original, output, backbone)
        write_file(folder.path / "output.sha256", _digest(output))
    sheet = folder.snapshots(result.steps) / "sheet.png"
    return HardeningResult(
        output=output if result.finished else None,
        run=folder.path,
        sheet=sheet if sheet.exists() else None,
        scores=result.scores,
        original_scores=result.original_scores,
    )


def _leads() -> bool:
    return os.environ.get("RANK", "0") == "0"


def _config(
    model: str | Path,
    folder: RunFolder,
    minutes: float | None,
    device: str | None,
    settings: Sequence[str],
) -> Config:
    if device not in (None, "cpu", "cuda"):
        raise MSMLError(
            f"Hardening runs on cpu or cuda, and not on '{device}'. "
            "Choose a GPU with CUDA_VISIBLE_DEVICES."
        )
    kind = choose_device(device).type
    usual = [f"train.device={kind}", "data.skip_damaged=true"]
    if kind == "cuda":
        usual.append(f"train.batch_size={_GPU_BATCH}")
    if minutes is not None:
        usual.append(f"train.minutes={minutes}")
    elif not _LENGTHS & {each.partition("=")[0] for each in settings}:
        usual += (
            _length_of(folder) if folder.has_begun else [f"train.minutes={_USUAL_MINUTES[kind]}"]
        )
    return load_config("harden", [*usual, *settings]).changed({"init": str(model)})


def _length_of(folder: RunFolder) -> list[str]:
    began = load_config(folder.config).flat()
    keys = _LENGTHS - ({"train.steps"} if began["train.minutes"] else set())
    return [f"{key}={began[key]}" for key in keys if began[key] is not None]


def _check_paths(
    original: OpenedModel,
    paths: list[Path],
    real: str | Path | None,
    output: Path,
    folder: RunFolder,
    overwrite: bool,
) -> None:
    check_output(output, original.file)
    check_outside(folder.path, [*paths, *([real] if real else [])])
    check_writable(output)
    _check_ours(output, folder, overwrite)
    judged = real and Path(real).expanduser().resolve()
    for path in map(Path.resolve, paths):
        if judged and (judged.is_relative_to(path) or path.is_relative_to(judged)):
            raise MSMLError(f"--real {real} would be trained on, as part of {path}. Keep it apart.")


def _check_ours(output: Path, folder: RunFolder, overwrite: bool) -> None:
    """Only the very file that this run wrote may be replaced unasked, and no calibrated copy."""
    written = folder.path / "output.sha256"
    check_replaceable(output, lambda path: _digest(path) == written.read_text(), overwrite)


def _digest(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()


def _as_the_run_began(original: OpenedModel, folder: RunFolder) -> OpenedModel:
    """`original`, fed as it was for whatever the run has made so far."""
    for made in filter(Path.exists, (folder.latest_weights, folder.path / HARDENED_GRAPH)):
        space = describe_model(made).get("embedding_space")
        if (guessed := original.as_guessed) and space == guessed.facts.space:
            logger.warning(
                f"{folder.path} began with '{guessed.facts.model_input.pixels}' pixels, which were "
                f"a guess, and goes on so. {original} does better with "
                f"'{original.facts.model_input.pixels}': for that, choose another --output."
            )
            original = guessed
        if space not in (None, original.facts.space):
            raise MSMLError(
                f"{folder.path} holds the hardening of another model, or of this one with another "
                "--model-input. Choose another --output, or delete that folder."
            )
    return original


def _faces(
    reader: FaceReader,
    original: OpenedModel,
    paths: list[Path],
    real: str | Path | None,
    crops: Crops,
) -> tuple[InputFaces, str | None]:
    """The faces to train on, and the folder of the real ones, both aligned."""
    fed, choose = original.facts.model_input, reader.aligner.choose
    sizes = CropSizes(
        (export_size(fed.height),), (fed.height, fed.width) if fed.width < fed.height else None
    )
    reading = reader.read(paths, sizes, description="Aligning")
    if reading.holds_only_crops:
        faces = InputFaces(paths, reader.ignore)
    else:
        faces = InputFaces([crops.of_training_photos(reading, paths, choose)])
    if real is None:
        return faces, None
    one_each = FaceReader(reader.choosing("largest").aligner, ignore=reader.ignore)
    return faces, str(crops.of_real_photos(one_each.read(real, sizes), "largest"))


def _train(config: Config, folder: RunFolder, faces: InputFaces) -> TrainingResult:
    minutes = config.train.minutes
    if _leads() and minutes and config.train.max_steps is None:
        minutes *= config.hardening.realigner_share if config.hardening.around else 1
        logger.info(
            f"Hardening trains for about {minutes:g} minutes in all, in {folder.path}. If it is "
            "stopped, the same command goes on."
        )
    return train(config, folder.path, resume=folder.path if folder.has_begun else None, faces=faces)


def _export(model: Path, original: OpenedModel, output: Path, backbone: str | None) -> None:
    like = original if original.onnx is not None and output.suffix.lower() == ".onnx" else None
    export(model, output, like=like, backbone=backbone, overwrite=True, command="msml-harden")
