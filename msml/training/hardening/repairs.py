"""The run that trains a recogniser's repairs: its settings, its faces, and its export."""

import hashlib
import logging
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from msml.config import Config, load_config
from msml.data.faces import UNLABELLED, FaceSet
from msml.data.inputs import open_inputs
from msml.errors import DamagedRecordError, MSMLError, NotImprovedError
from msml.files import check_outside, write_file
from msml.images import write_image
from msml.inference.exporting.export import export
from msml.inference.exporting.onnx_file import check_faces, require_within, to_onnx
from msml.inference.photos.reader import CropStream, FaceReader
from msml.inference.runners.pytorch import choose_device
from msml.models.description import describe_model
from msml.models.files.opened import OpenedGraph, OpenedModel, open_model
from msml.models.hardening.support import hardening_support
from msml.terminal import at_level
from msml.training.hardening.real_photos import RealPhotos, crop_sizes
from msml.training.hardening.task import check_face_count
from msml.training.plan import refuse_removed
from msml.training.run import TrainingResult, train
from msml.training.storage.run_folder import RunFolder
from msml.training.tasks.student import build_student

logger = logging.getLogger(__name__)

_USUAL_MINUTES = {"cpu": 45, "cuda": 10}
_GPU_BATCH = 32
# For a run of some minutes, and for one whose steps the user has counted out.
_FEWEST_FACES, _FEWEST_FOR_SET_STEPS = 200, 32
_LENGTHS = {"train.epochs", "train.steps", "train.minutes"}
# Of a unit embedding. The original may compute in float16.
_TOLERANCE = 1e-2
_LEFT_OUT = "left-out.txt"


class RepairRun:
    """The training run in `OUTPUT-run/`, begun or not. The arguments are those of `harden`."""

    def __init__(
        self,
        model: str | Path,
        output: Path,
        minutes: float | None,
        model_input: str | None,
        backbone: str | None,
        trust: Sequence[str],
        device: str | None,
        settings: Sequence[str],
    ) -> None:
        self.output, self._backbone = output, backbone
        self.folder = folder = RunFolder(output.with_name(f"{output.stem}-run"))
        began = load_config(folder.config) if folder.has_begun else None
        if began is not None:
            refuse_removed(began, folder.path)
        config = _config(model, began, minutes, device, settings)
        model_input = model_input or config.init_input or (began.init_input if began else None)
        trusted = [*config.trusted_backbones, *([trust] if isinstance(trust, str) else trust)]
        self.config = config.changed({"init_input": model_input, "trusted_backbones": trusted})
        if backbone is not None:
            self.config = self.config.changed({"model.backbone": backbone})
        original = open_model(model, model_input=model_input, backbone=backbone, trust=trusted)
        self.original = _as_the_run_began(original, folder)

    def check_inputs(self, paths: list[Path], real: str | Path | None, reader: FaceReader) -> None:
        """Refuse too few faces, and test photos that would be trained on."""
        check_outside(self.folder.path, [*paths, *([real] if real else [])])
        tested = real and Path(real).expanduser().resolve()
        for path in map(Path.resolve, paths):
            if tested and (tested.is_relative_to(path) or path.is_relative_to(tested)):
                raise MSMLError(
                    f"--real {real} would be trained on, as part of {path}. Keep it apart."
                )
        train = self.config.train
        # A trial hands over nothing, and with every face of a photo their number is not yet known.
        if not (self.folder.has_begun or train.max_steps or reader.aligner.choose == "all"):
            fewest = _FEWEST_FACES if train.minutes else _FEWEST_FOR_SET_STEPS
            check_face_count(len(reader.open(paths)), fewest)

    def can_repair(self) -> bool:
        """Whether a model with repairs can end in the output. It is exported untrained to see."""
        original, is_onnx = self.original, self.output.suffix.lower() == ".onnx"
        reason = None if original.onnx is None else hardening_support(original).reason
        if reason is None and is_onnx and self.config.train.max_steps is None:
            reason = None if self.folder.has_checkpoint else _export_fault(original, self.config)
        if reason is not None:
            logger.warning(
                f"No repairs can be put into {original}, because {reason.rstrip('.')}. So the "
                "faces are not needed, and only the re-aligner goes around its graph."
            )
        return reason is None

    def train(
        self, paths: list[Path], reader: FaceReader, real: RealPhotos | None, leads: bool
    ) -> TrainingResult:
        """Begin or resume the run. The process that `leads` speaks, and removes the crops."""
        folder, crops = self.folder, _Crops(self.folder)
        try:
            sizes = crop_sizes(self.original.facts.model_input)
            reading = reader.read(paths, sizes, description="Aligning")
            if reading.holds_only_crops:
                faces = InputFaces(paths, reader.ignore)
            else:
                faces = InputFaces(
                    [crops.of_training_photos(reading, paths, reader.aligner.choose)]
                )
            tested = real and str(crops.of_real_photos(real))
            config = self.config.changed({"data.check_alignment": False, "hardening.real": tested})
            if leads and config.train.minutes and config.train.max_steps is None:
                logger.info(
                    f"The repairs train for about {config.train.minutes:g} minutes, in "
                    f"{folder.path}. If that is stopped, the same command goes on."
                )
            resume = folder.path if folder.has_begun else None
            result = train(config, folder.path, resume=resume, faces=faces)
            is_over = result.finished
        except BaseException as error:
            is_over = isinstance(error, NotImprovedError) or not folder.has_begun
            raise
        finally:
            if leads and is_over:
                crops.remove()
            elif leads and crops.folder.exists():
                logger.warning(
                    f"Crops of your photos lie in {crops.folder} until the same command finishes "
                    "this run. If you will not resume it, delete that folder."
                )
        return result

    def export(self) -> None:
        """Write the finished run to `output`, as a drop-in file if the original is ONNX too."""
        is_onnx = self.output.suffix.lower() == ".onnx"
        export(
            self.folder.path,
            self.output,
            like=self.original if self.original.onnx is not None and is_onnx else None,
            backbone=self._backbone,
            trust=self.config.trusted_backbones,
            overwrite=True,
            command="msml-harden",
        )

    def sheet(self, step: int) -> Path | None:
        file = self.folder.snapshots(step) / "sheet.png"
        return file if file.exists() else None


def _config(
    model: str | Path,
    began: Config | None,
    minutes: float | None,
    device: str | None,
    settings: Sequence[str],
) -> Config:
    """The `harden` recipe with the command's defaults, and then the user's settings."""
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
        usual += _length_of(began) if began else [f"train.minutes={_USUAL_MINUTES[kind]}"]
    config = load_config("harden", [*usual, *settings]).changed({"init": str(model)})
    refuse_removed(config)
    return config


def _length_of(run: Config) -> list[str]:
    """The settings that give a resumed run the length that it began with."""
    began = run.flat()
    keys = _LENGTHS - ({"train.steps"} if began["train.minutes"] else set())
    return [f"{key}={began[key]}" for key in keys if began[key] is not None]


def _as_the_run_began(original: OpenedModel, folder: RunFolder) -> OpenedModel:
    """`original`, fed as it was for the weights that the run has made so far."""
    if not folder.latest_weights.exists():
        return original
    space = describe_model(folder.latest_weights).get("embedding_space")
    if (guessed := original.as_guessed) and space == guessed.facts.space:
        logger.warning(
            f"{folder.path} began with '{guessed.facts.model_input.pixels}' pixels, which were "
            f"a guess, and goes on so. {original} does better with "
            f"'{original.facts.model_input.pixels}': for that, choose another --output."
        )
        return guessed
    if space not in (None, original.facts.space):
        raise MSMLError(
            f"{folder.path} holds the hardening of another model, or of this one with another "
            "--model-input. Choose another --output, or delete that folder."
        )
    return original


def _export_fault(original: OpenedModel, config: Config) -> str | None:
    """Export the untrained model. Gives why that fails for an ONNX original, or raises it."""
    like = original if isinstance(original, OpenedGraph) else None
    with at_level(logging.ERROR, logging.getLogger("msml")):  # The real run says it all.
        student = build_student(config, original.network())
        if config.hardening.realigner:
            student.add_realigner().realigns.zero_()  # So that it has to equal the original.
        try:
            exported = to_onnx(student, original.facts, like).opened()
            if like is not None:
                faces = check_faces(exported.model_input.height)
                found, wanted = (each.run(faces)[0] for each in (exported, like.onnx))
                difference = np.abs(found - wanted).max() / np.linalg.norm(wanted, axis=1).min()
                require_within("embeddings", float(difference), _TOLERANCE)
        except MSMLError as error:
            if like is None:
                raise
            return f"its export fails ({error})"
    return None


class InputFaces(FaceSet):
    """A command's inputs, of any kinds, as one training set without labels."""

    def __init__(self, paths: Sequence[str | Path], ignore: Sequence[str] = ()) -> None:
        self._arguments, self._inputs = (paths, ignore), open_inputs(paths, ignore)

    def __reduce__(self) -> tuple[Any, ...]:
        return InputFaces, self._arguments  # A worker that is spawned opens them again.

    def __len__(self) -> int:
        return len(self._inputs)

    def face(self, index: int) -> tuple[np.ndarray, int]:
        try:
            return self._inputs.image(index), UNLABELLED
        except MSMLError as error:
            raise DamagedRecordError(str(error)) from None

    def describe(self, index: int) -> str:
        return self._inputs.paths[index]


class _Crops:
    """The crops of the user's photos, which lie in a run's `faces/` only while it trains.

    Several processes may ask for the same crops.
    """

    def __init__(self, run: RunFolder) -> None:
        self._run, self.folder = run, run.path / "faces"
        self._digest_file = run.path / "photos.sha256"

    def of_training_photos(self, reading: CropStream, paths: Sequence[Path], choose: str) -> Path:
        """The folder of their crops. A run that has begun refuses other photos than its own."""
        digest = _digest(reading, choose)
        if self._run.has_begun and self._digest_file.exists():
            if self._digest_file.read_text() != digest:
                self.remove()
                raise MSMLError(
                    f"The data changed since {self._run.path} began: the photos differ. Restore "
                    "them, or choose another --output, or delete that folder."
                )
        elif self._run.has_begun and (earlier := self._from_format_1(paths, choose)):
            return earlier
        folder = self._cut(reading, f"training-{digest[:12]}")
        write_file(self._digest_file, digest)
        return folder

    def of_real_photos(self, real: RealPhotos) -> Path:
        """The folder of their crops, as `KIND/PERSON/NUMBER.png`."""
        digest = hashlib.sha256(b"".join(each.tobytes() for each in (*real.faces, *real[1:])))
        with self._making(f"real-{digest.hexdigest()[:12]}") as (folder, is_made):
            people = np.unique(real.people, return_inverse=True)[1]
            for number, face in enumerate([] if is_made else real.faces):
                write_image(folder / real.kinds[number] / f"{people[number]}/{number}.png", face)
        return folder

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    @contextmanager
    def _making(self, name: str) -> Iterator[tuple[Path, bool]]:
        """A folder in place of earlier ones of its purpose, and whether it is whole already."""
        folder = self.folder / name
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(self.folder / ".lock"):
            for stale in set(self.folder.glob(f"{name.partition('-')[0]}-*")) - {folder}:
                shutil.rmtree(stale)
            yield folder, (folder / _LEFT_OUT).exists()
            (folder / _LEFT_OUT).touch()

    def _cut(self, reading: CropStream, name: str) -> Path:
        with self._making(name) as (folder, is_made):
            if is_made:
                return folder
            count = 0
            for count, face in enumerate(reading, 1):
                write_image(folder / f"{count:08d}.png", face.image)
            if not count:
                raise MSMLError(f"None of the photos gave a face. {reading.left_out[0].reason}")
            if reading.left_out:
                listed = self._run.path / f"training-{_LEFT_OUT}"
                write_file(listed, "".join(f"{each.reason}\n" for each in reading.left_out))
                logger.warning(
                    f"{len(reading.left_out)} of {len(reading.rows)} photos gave no face: "
                    f"see {listed}."
                )
        return folder

    def _from_format_1(self, paths: Sequence[Path], choose: str) -> Path | None:
        """A run that kept no digest named its crops' folder by the photos' names and sizes."""
        digest = hashlib.sha256(choose.encode())
        for file in (each for path in paths for each in [path, *sorted(path.rglob("*"))]):
            if file.is_file():
                digest.update(os.fsencode(f"{file.name} {file.stat().st_size}\0"))
        folder = self.folder / digest.hexdigest()[:12]
        if (folder / _LEFT_OUT).exists():
            return folder
        self.remove()
        return None


def _digest(reading: CropStream, choose: str) -> str:
    """A hash of the files' contents. An image within a file counts by its pixels."""
    digest, inputs = hashlib.sha256(choose.encode()), reading.inputs
    for row, name in enumerate(inputs.paths):
        try:
            file = Path(name)
            digest.update(file.read_bytes() if file.is_file() else inputs.image(row).tobytes())
        except (OSError, MSMLError):  # Listed when it is read.
            digest.update(b"\0")
    return digest.hexdigest()
