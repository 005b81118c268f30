"""Where a run reports: the terminal, `train.log`, `metrics.jsonl` and TensorBoard."""

import json
import logging
import os
import sys
import textwrap
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from logging.handlers import MemoryHandler
from pathlib import Path
from typing import Any, BinaryIO

import cv2
import numpy as np
import yaml
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter
from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from msml.errors import MSMLError
from msml.files import write_file
from msml.terminal import at_level

_PACKAGE_LOGGER = logging.getLogger("msml")


class _FileLog(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """A full disk is reported once, by the next write that matters."""


@contextmanager
def holding_log(writes: bool) -> Iterator[MemoryHandler]:
    """Keep a run's log lines until it has a folder, and silence a process that does not write."""
    held = MemoryHandler(capacity=1)  # It keeps every line while it has no target.
    _PACKAGE_LOGGER.addHandler(held)
    try:
        with at_level(logging.INFO if writes else logging.ERROR, _PACKAGE_LOGGER):
            yield held
    finally:
        _PACKAGE_LOGGER.removeHandler(held)


@contextmanager
def writing_log(held: MemoryHandler, path: Path) -> Iterator[None]:
    """Write the lines so far to `path`, then the later ones, and the error that ends the run."""
    file = _FileLog(path, encoding="utf-8", errors="backslashreplace")
    file.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    held.setTarget(file)
    try:
        yield
    except MSMLError as error:
        held.handle(logging.makeLogRecord({"msg": str(error), "levelno": logging.ERROR}))
        raise
    finally:
        held.flush()
        held.setTarget(None)
        with suppress(OSError):
            file.close()


class Metrics:
    """`metrics.jsonl`, TensorBoard's events and the progress bar. No `folder` silences it."""

    def __init__(self, folder: Path | None, first_step: int, last_step: int) -> None:
        self._stack = ExitStack()
        shown = folder is not None and sys.stderr.isatty()
        self.bar = tqdm(initial=first_step, total=last_step, unit="step", disable=not shown)
        self._stack.enter_context(self.bar)
        if shown:
            self._stack.enter_context(logging_redirect_tqdm([_PACKAGE_LOGGER]))
        self._path = None if folder is None else folder / "metrics.jsonl"
        if self._path is not None:
            _forget_after(self._path, first_step)
            name = f"events.out.tfevents.{time.time():.6f}.{os.getpid()}"
            self._curves = self._path.parent / "tensorboard" / name
            # The second event makes TensorBoard drop the steps that are taken again.
            restart = SessionLog(status=SessionLog.START)
            self._add_event(file_version="brain.Event:2")
            self._add_event(step=first_step + 1, session_log=restart)

    def write(self, kind: str, step: int, metrics: Mapping[str, Any]) -> None:
        if self._path is None:
            return
        with _appending(self._path) as file:
            file.write(json.dumps({"kind": kind, "step": step, **metrics}).encode() + b"\n")
        values = [
            Summary.Value(tag=f"{kind}/{name}", simple_value=value)
            for name, value in metrics.items()
            if value is not None
        ]
        self._add_event(step=step, summary=Summary(value=values))

    def show_settings(self, step: int, settings: Mapping[str, Any]) -> None:
        if self._path is not None:
            text = yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)
            # Indented, so that Markdown leaves it as it is.
            self._add_event(step=step, summary=text_pb("settings", textwrap.indent(text, "    ")))

    def show_sheet(self, step: int, sheet: np.ndarray | None) -> None:
        if self._path is not None and sheet is not None:
            png = cv2.imencode(".png", sheet[..., ::-1])[1].tobytes()
            image = Summary.Image(height=len(sheet), width=sheet.shape[1], encoded_image_string=png)
            value = Summary.Value(tag="snapshots/sheet", image=image)
            self._add_event(step=step, summary=Summary(value=[value]))

    def _add_event(self, **fields: Any) -> None:
        # Not SummaryWriter, whose thread would meet a full disk with a traceback of its own.
        with _appending(self._curves) as file:
            RecordWriter(file).write(Event(wall_time=time.time(), **fields).SerializeToString())

    def close(self) -> None:
        self._stack.close()


@contextmanager
def _appending(path: Path) -> Iterator[BinaryIO]:
    try:
        path.parent.mkdir(exist_ok=True)
        with path.open("ab") as file:
            yield file
    except OSError as error:
        raise MSMLError(f"Cannot write {path}: {error.strerror}. Make room, then resume.") from None


def _forget_after(path: Path, step: int) -> None:
    """Drop the lines of steps that are about to be taken again, and one cut short by a kill."""
    lines = path.read_bytes().splitlines(keepends=True) if path.exists() and step else []
    write_file(path, b"".join(line for line in lines if _step_of(line) <= step))


def _step_of(line: bytes) -> float:
    try:
        return json.loads(line)["step"]
    except (ValueError, KeyError, TypeError):
        return float("inf")
