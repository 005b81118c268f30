"""The run folder: what is where, and the guards against overwriting a run."""

import errno
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import yaml

from msml.errors import MSMLError
from msml.files import UnusedNames, write_file
from msml.training.storage.checkpoints import checkpoint_step, is_checkpoint, list_checkpoints

logger = logging.getLogger(__name__)

MODEL_STAGE = "model"
_EARLIER_STAGES = ("teacher", "segmentation")
_LOCK = ".lock"


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def latest_weights(self) -> Path:
        return self.path / "model.safetensors"

    @property
    def best_weights(self) -> Path:
        return self.path / "best.safetensors"

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def plan(self) -> Path:
        return self.path / "plan.json"

    @property
    def log(self) -> Path:
        return self.path / "train.log"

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
        """A run that ended before it saved any step may be replaced: nothing is lost with it."""
        if self.path.exists() and not self.path.is_dir():
            raise MSMLError(f"{self.path} is a file. Give --output a folder.")
        weights = [folder.latest_weights for folder in self.stages.values()]
        steps = map(checkpoint_step, list_checkpoints(self.checkpoints))
        if any(steps) or any(path.exists() for path in (*weights, self.best_weights)):
            raise MSMLError(
                f"{self.path} already holds a run. Add --resume to go on with it, "
                "or choose another --output."
            )
        names = ("config.yaml", "plan.json", "pairs.bin")
        taken = [name for name in names if (self.path / name).exists()]
        if taken and not (self.path / _LOCK).exists():
            raise MSMLError(
                f"A run would overwrite {self.path / taken[0]}. Choose another --output."
            )

    @contextmanager
    def locked(self) -> Iterator[None]:
        self.path.mkdir(parents=True, exist_ok=True)
        with (self.path / _LOCK).open("a") as file:
            if not _lock(file):
                raise MSMLError(
                    f"Another process is training in {self.path}. "
                    "Wait for it, or choose another --output."
                )
            yield

    def write_config(self, settings: dict[str, Any]) -> None:
        write_file(self.config, yaml.safe_dump(settings, sort_keys=False, allow_unicode=True))

    def set_aside_after(self, step: int) -> None:
        """Rename the checkpoints that a resume from an earlier one leaves behind."""
        unused = UnusedNames()
        for path in self.checkpoints.glob("*.superseded*"):
            unused.claim(path.name)
        for later in list_checkpoints(self.checkpoints):
            if checkpoint_step(later) > step:
                aside = later.with_name(unused.claim(f"{later.name}.superseded"))
                logger.warning(f"Kept the later checkpoint as {later.rename(aside)}.")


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


def _lock(file: IO[str]) -> bool:
    """A lock that ends with this process, and that loader workers do not inherit."""
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        # Any other error is a file system without locks.
        return error.errno not in (errno.EACCES, errno.EAGAIN)
    return True
