"""Hardening in one call: from a model and some faces to a file that can take its place."""

import hashlib
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from msml.config import Config, load_config
from msml.data.input_faces import InputFaces
from msml.data.inputs import open_inputs
from msml.errors import MSMLError
from msml.files import check_writable, write_file
from msml.images import write_image
from msml.inference.exporting.export import check_output, export
from msml.inference.photos.aligner import Aligner
from msml.inference.photos.unaligned import warn_if_unaligned
from msml.inference.runners.devices import choose_device
from msml.models.description import describe_model
from msml.models.files.formats import find_model_file
from msml.progress import track
from msml.training.run import train
from msml.training.storage.checkpoints import Scores
from msml.training.storage.run_folder import RunFolder

logger = logging.getLogger(__name__)

_USUAL_MINUTES = {"cpu": 45, "cuda": 10}
_GPU_BATCH = 32
_LENGTHS = {"train.epochs", "train.steps", "train.minutes"}


@dataclass(frozen=True)
class HardeningResult:
    output: Path | None
    """None after a trial, which stops at `train.max_steps` and is not judged."""
    run: Path
    """The run folder, a MODEL that can also segment."""
    sheet: Path | None
    """A picture of held-out faces, with the masks that the model finds."""
    scores: Scores
    original_scores: Scores


def harden(
    model: str | Path,
    inputs: str | Path | Sequence[str | Path],
    output: str | Path,
    *,
    align: bool | Aligner = False,
    minutes: float | None = None,
    model_input: str | None = None,
    backbone: str | None = None,
    device: str | None = None,
    settings: Sequence[str] = (),
) -> HardeningResult:
    """Write `output`, a replacement for `model` that copes with covered faces.

    Raises `NotImprovedError`, and writes none, if the original stays the better model. Called
    again, it resumes. `settings` change the `harden` recipe, as `KEY=VALUE`.
    """
    original, output = find_model_file(model), Path(output)
    check_output(output, original)
    check_writable(output)
    folder = RunFolder(output.with_name(f"{output.stem}-run"))
    config = _config(model, folder, minutes, device, settings)
    declared = {"init_input": model_input, "model.backbone": backbone}
    config = config.changed({key: value for key, value in declared.items() if value is not None})
    described = describe_model(original, model_input=config.init_input, backbone=backbone)
    _check_original(described, folder)

    paths = [inputs] if isinstance(inputs, str | Path) else list(inputs)
    for path in paths:
        if folder.path.resolve().is_relative_to(Path(path).resolve()):
            raise MSMLError(
                f"{output} is inside {path}, where the run's own pictures would be taken for "
                "faces. Choose an --output outside it."
            )
    if align:
        paths = [_aligned(paths, Aligner() if align is True else align, folder.path / "faces")]
    else:
        _require_aligned(paths)
    if _leads() and config.train.minutes and config.train.max_steps is None:
        logger.info(
            f"Hardening trains for about {config.train.minutes:g} minutes in all (--minutes), in "
            f"{folder.path}. If it is stopped, the same command goes on."
        )
    resume = folder.path if folder.has_begun else None
    result = train(config, folder.path, resume=resume, faces=InputFaces(paths))

    sheet = folder.snapshots(result.steps) / "sheet.png"
    if result.finished and _leads():
        like = original if described["format"] == "onnx" and _is_onnx(output) else None
        export(folder.path, output, like=like, backbone=backbone)
    return HardeningResult(
        output=output if result.finished else None,
        run=folder.path,
        sheet=sheet if sheet.exists() else None,
        scores=result.scores,
        original_scores=result.original_scores,
    )


def _leads() -> bool:
    return os.environ.get("RANK", "0") == "0"


def _is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"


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
    return [f"{key}={began[key]}" for key in _LENGTHS if began[key] is not None]


def _check_original(described: dict, folder: RunFolder) -> None:
    if described.get("scaling_source") == "assumed" and _leads():
        logger.warning(
            f"{described['file']} does not say what pixels it takes, so "
            f"'{described['model_input']}' is assumed. If your code feeds it others, stop and "
            "declare them with --model-input."
        )
    if folder.latest_weights.exists():
        begun = describe_model(folder.latest_weights).get("embedding_space")
        if begun not in (None, described["embedding_space"]):
            raise MSMLError(
                f"{folder.path} holds the hardening of another model, or of this one with another "
                "--model-input. Choose another --output, or delete that folder."
            )


def _require_aligned(paths: Sequence[str | Path]) -> None:
    for path in paths:
        images = open_inputs([path])
        if warn_if_unaligned(len(images), images.image, str(path)):
            raise MSMLError(
                f"A model that is hardened on unaligned photos, as in {path}, cannot be trusted. "
                "Add --align. If they are aligned as the model wants them, use msml-train "
                "--config harden, which only warns."
            )


def _aligned(paths: Sequence[str | Path], aligner: Aligner, parent: Path) -> Path:
    """A folder of the photos' faces, made once however many processes and commands ask."""
    photos = open_inputs(paths)
    digest = hashlib.sha256(aligner.choose.encode())
    for file in (f for path in map(Path, paths) for f in [path, *sorted(path.rglob("*"))]):
        if file.is_file():
            digest.update(os.fsencode(f"{file.name} {file.stat().st_size}\0"))
    folder = parent / digest.hexdigest()[:12]
    left_out = folder / "left-out.txt"
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"):
        if left_out.exists():
            return folder
        results = aligner.each(range(len(photos)), photos.image, photos.paths.__getitem__)
        failures = []
        for index, found in enumerate(track(results, "Aligning", len(photos))):
            if isinstance(found, MSMLError):
                failures.append(f"{found}\n")
                continue
            for number, face in enumerate(found):
                write_image(folder / f"{index:08d}-{number}.png", face.image)
        if len(failures) == len(photos):
            raise MSMLError(f"None of the {len(photos)} photos gave a face. {failures[0].strip()}")
        write_file(left_out, "".join(failures).encode(errors="backslashreplace"))
        if failures:
            logger.warning(f"{len(failures)} of {len(photos)} photos gave no face: see {left_out}.")
    return folder
