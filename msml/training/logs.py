"""Where a run reports: the terminal, `train.log`, `metrics.jsonl` and TensorBoard."""

import json
import logging
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from logging.handlers import MemoryHandler
from pathlib import Path
from typing import Any

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from msml.errors import MSMLError
from msml.files import atomic_path

_PACKAGE_LOGGER = logging.getLogger("msml")


class _FileLog(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """A full disk is reported once, by the next write that matters."""


@contextmanager
def logging_to(writes: bool) -> Iterator[Callable[[Path], None]]:
    """Silence a process that does not write. One that does names its log file when it has one.

    The file also gets the lines from before that, and the error that ends the run.
    """
    held = MemoryHandler(capacity=1)  # It keeps every line until it has a target.

    def start_file(path: Path) -> None:
        file = _FileLog(path, encoding="utf-8", errors="backslashreplace")
        file.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
        held.setTarget(file)

    level = _PACKAGE_LOGGER.level
    _PACKAGE_LOGGER.setLevel(logging.INFO if writes else logging.ERROR)
    _PACKAGE_LOGGER.addHandler(held)
    try:
        yield start_file
    except MSMLError as error:
        held.handle(logging.makeLogRecord({"msg": str(error), "levelno": logging.ERROR}))
        raise
    finally:
        _PACKAGE_LOGGER.removeHandler(held)
        _PACKAGE_LOGGER.setLevel(level)
        held.flush()
        if held.target is not None:
            with suppress(OSError):
                held.target.close()


class Metrics:
    """Figures for machines and plots, and a progress bar where there is a terminal."""

    def __init__(self, folder: Path | None, first_step: int, last_step: int) -> None:
        self._stack = ExitStack()
        shown = folder is not None and sys.stderr.isatty()
        self.bar = tqdm(initial=first_step, total=last_step, unit="step", disable=not shown)
        self._stack.enter_context(self.bar)
        if shown:
            self._stack.enter_context(logging_redirect_tqdm([_PACKAGE_LOGGER]))
        self._path = None if folder is None else folder / "metrics.jsonl"
        if self._path is not None:
            from torch.utils.tensorboard import SummaryWriter

            _forget_after(self._path, first_step)
            board = SummaryWriter(str(self._path.parent / "tensorboard"), purge_step=first_step + 1)
            self._board = self._stack.enter_context(board)

    def write(self, kind: str, step: int, figures: Mapping[str, Any]) -> None:
        if self._path is None:
            return
        try:
            with self._path.open("a", encoding="utf-8") as file:
                file.write(json.dumps({"kind": kind, "step": step, **figures}) + "\n")
        except OSError as error:
            raise MSMLError(
                f"Cannot write {self._path}: {error.strerror}. Make room, then add --resume."
            ) from None
        for name, value in figures.items():
            if value is not None:
                self._board.add_scalar(f"{kind}/{name}", value, step)

    def close(self) -> None:
        self._stack.close()


def _forget_after(path: Path, step: int) -> None:
    """Drop the lines of steps that are about to be taken again, and one cut short by a kill."""
    lines = path.read_bytes().splitlines(keepends=True) if path.exists() and step else []
    with atomic_path(path) as partial:
        partial.write_bytes(b"".join(line for line in lines if _step_of(line) <= step))


def _step_of(line: bytes) -> float:
    try:
        return json.loads(line)["step"]
    except (ValueError, KeyError, TypeError):
        return float("inf")
