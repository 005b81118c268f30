"""The run folder: what is where, and the guards against overwriting a run."""

import errno
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import yaml

from msml.config import Config
from msml.errors import MSMLError
from msml.files import atomic_path
from msml.training.checkpoints import checkpoint_step, is_checkpoint, list_checkpoints

logger = logging.getLogger(__name__)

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
    def teacher(self) -> "RunFolder":
        """Where `distillation.teacher: clean` is trained, before the run itself begins."""
        return RunFolder(self.path / "teacher")

    @property
    def segmentation(self) -> "RunFolder":
        """Where the segmentation branch is pretrained, likewise."""
        return RunFolder(self.path / "segmentation")

    @property
    def stages(self) -> tuple["RunFolder", ...]:
        return self.teacher, self.segmentation

    @property
    def has_checkpoint(self) -> bool:
        return bool(list_checkpoints(self.checkpoints))

    @property
    def has_begun(self) -> bool:
        return any(folder.has_checkpoint for folder in (self, *self.stages))

    def check_unused(self) -> None:
        """A run that ended before it saved any step may be replaced: nothing is lost with it."""
        if self.path.exists() and not self.path.is_dir():
            raise MSMLError(f"{self.path} is a file. Give --output a folder.")
        weights = [folder.latest_weights for folder in (self, *self.stages)]
        steps = map(checkpoint_step, list_checkpoints(self.checkpoints))
        if any(steps) or any(path.exists() for path in (*weights, self.best_weights)):
            raise MSMLError(
                f"{self.path} already holds a run. Add --resume to go on with it, "
                "or choose another --output."
            )
        taken = [name for name in ("config.yaml", "pairs.bin") if (self.path / name).exists()]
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

    def write_config(self, config: Config) -> None:
        text = yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False, allow_unicode=True)
        with atomic_path(self.path / "config.yaml") as partial:
            partial.write_text(text, encoding="utf-8")

    def set_aside_after(self, step: int) -> None:
        """Rename the checkpoints that a resume from an earlier one leaves behind."""
        for later in list_checkpoints(self.checkpoints):
            if checkpoint_step(later) > step:
                aside = later.with_name(f"{later.name}.superseded")
                while aside.exists():
                    aside = aside.with_name(f"{aside.name}+")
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
