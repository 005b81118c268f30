"""The run folder: what is where, and the guards against overwriting a run."""

import json
import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from msml.errors import MSMLError
from msml.files import UnusedNames, write_file
from msml.training.storage.checkpoints import checkpoint_step, is_checkpoint, list_checkpoints

logger = logging.getLogger(__name__)

MODEL_STAGE = "model"
# Stored hardening runs may have stopped in the last of these, and go on with the model.
_EARLIER_STAGES = ("teacher", "segmentation", "realigner")
_LOCK = ".lock"
_EPOCHS = "epochs/epoch-[0-9]*.safetensors"
# What a run writes over or into, in the folder of each stage.
_WRITTEN = ("config.yaml", "plan.json", "pairs.bin", "metrics.jsonl", "snapshots/step-*")
_SNAPSHOTS_OF_FACES = ("*_face.png", "*_overlay.png", "sheet.png")


class RunFolder:
    """The paths in the folder of a run, or of one of its earlier stages."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.plan = path / "plan.json"
        self.log = path / "train.log"
        self.checkpoints = path / "checkpoints"
        self.latest_weights = path / "model.safetensors"
        self.best_weights = path / "best.safetensors"
        # The `--init` model, which is the best until a validation does as well.
        self.start_weights = self.checkpoints / "start.safetensors"

    def epoch_weights(self, epoch: int) -> Path:
        return self.path / f"epochs/epoch-{epoch:03d}.safetensors"

    def snapshots(self, step: int) -> Path:
        return self.path / f"snapshots/step-{step:08d}"

    def stage(self, name: str) -> "RunFolder":
        """Where a stage trains: the model here, and each earlier one in a folder inside."""
        return self if name == MODEL_STAGE else RunFolder(self.path / name)

    @property
    def stages(self) -> dict[str, "RunFolder"]:
        return {name: self.stage(name) for name in (*_EARLIER_STAGES, MODEL_STAGE)}

    @property
    def has_checkpoint(self) -> bool:
        return bool(list_checkpoints(self.checkpoints))

    @property
    def has_begun(self) -> bool:
        return any(folder.has_checkpoint for folder in self.stages.values())

    def check_unused(self) -> None:
        """Refuse a folder in which a new run would overwrite a saved step or a user's files."""
        if self.path.exists() and not self.path.is_dir():
            raise MSMLError(f"{self.path} is a file. Give --output a folder.")
        weights = [folder.latest_weights for folder in self.stages.values()]
        weights += self.path.glob(_EPOCHS)
        steps = map(checkpoint_step, list_checkpoints(self.checkpoints))
        if any(steps) or any(path.exists() for path in (*weights, self.best_weights)):
            raise MSMLError(
                f"{self.path} already holds a run. Add --resume to go on with it, "
                "or choose another --output."
            )
        folders = [folder.path for folder in self.stages.values()]
        taken = [path for folder in folders for name in _WRITTEN for path in folder.glob(name)]
        if taken and not self._is_ours():
            raise MSMLError(f"A run would overwrite {taken[0]}. Choose another --output.")

    def _is_ours(self) -> bool:
        with suppress(OSError, ValueError, TypeError):
            return {"format_version", "recipe", "stages"} <= set(json.loads(self.plan.read_bytes()))
        return self.has_begun

    @contextmanager
    def locked(self) -> Iterator[None]:
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            held = FileLock(self.path / _LOCK).acquire(timeout=0)
        except Timeout:
            raise MSMLError(
                f"Another process is training in {self.path}. "
                "Wait for it, or choose another --output."
            ) from None
        with held:
            yield

    def remove_faces(self) -> None:
        """Take the pictures of faces out of every stage's snapshots. The masks stay."""
        for folder in self.stages.values():
            for name in _SNAPSHOTS_OF_FACES:
                for picture in folder.path.glob(f"snapshots/step-*/{name}"):
                    picture.unlink()

    def write_config(self, settings: dict[str, Any]) -> None:
        write_file(self.config, yaml.safe_dump(settings, sort_keys=False, allow_unicode=True))

    def set_aside_after(self, step: int, epoch: int) -> None:
        """Rename what a resume from the earlier checkpoint at `step` would write over."""
        later = [
            path for path in list_checkpoints(self.checkpoints) if checkpoint_step(path) > step
        ]
        unused = UnusedNames()
        for path in self.checkpoints.glob("*.superseded*"):
            unused.claim(path.name.removesuffix(".safetensors"))
        for path in later:
            aside = path.rename(path.with_name(unused.claim(f"{path.name}.superseded")))
            logger.warning(f"Kept the later checkpoint as {aside}.")
        while later and (path := self.epoch_weights(epoch := epoch + 1)).exists():
            path.rename(self.checkpoints / f"{unused.claim(f'{path.stem}.superseded')}.safetensors")
        if later and self.best_weights.exists():
            copy = self.checkpoints / f"{unused.claim('best.superseded')}.safetensors"
            shutil.copyfile(self.best_weights, copy)


def find_checkpoint(path: Path) -> Path:
    """The checkpoint `path`, or the latest one of the run folder `path`."""
    if path.is_file() and is_checkpoint(path.parent):
        return path.parent
    if is_checkpoint(path):
        return path
    found = list_checkpoints(RunFolder(path).checkpoints) or list_checkpoints(path)
    if not found:
        raise MSMLError(
            f"Cannot resume: there is no checkpoint at {path}. Give --resume a run folder or a "
            "folder under its checkpoints/. To start from a weight file, use --init."
        )
    return found[-1]
