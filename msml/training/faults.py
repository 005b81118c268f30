"""Signals and failures, each turned into a clean stop with its cause."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

import torch

from msml.errors import MSMLError

_SHARED_MEMORY = (
    "The loader workers ran out of shared memory. Lower data.workers (0 needs none), or give the "
    "container more, as with `docker run --shm-size=8g`."
)
_MEMORY = (
    "Training ran out of memory. Lower train.batch_size, and raise train.accumulate to keep the "
    "total batch. For very many classes, set head.partial_fc or head.sample_rate."
)
_WORKER = (
    "A loader worker died or stopped answering, often for lack of memory. Lower data.workers, "
    "or raise train.timeout for slow storage, then add --resume."
)
_PEER = (
    "Lost contact with another training process: it failed, was killed, or was silent for longer "
    "than train.timeout. See its log, then start all of them again with --resume."
)
# PyTorch reports all of these as RuntimeError. The first match counts.
_EXPLANATIONS = {
    ("shared memory", "bus error", "</torch_"): _SHARED_MEMORY,
    ("out of memory", "can't allocate memory"): _MEMORY,
    ("dataloader worker", "dataloader timed out", "pin memory thread"): _WORKER,
    ("gloo", "nccl", "connection closed by peer", "connection reset by peer"): _PEER,
}


class Stopped(MSMLError):
    """A signal ended the run, after it was saved."""


@contextmanager
def explaining_failures() -> Iterator[None]:
    try:
        yield
    except torch.distributed.DistError as error:
        raise MSMLError(_PEER) from error
    except (RuntimeError, MemoryError) as error:
        text = "out of memory" if isinstance(error, MemoryError) else str(error).lower()
        for signs, explanation in _EXPLANATIONS.items():
            if any(sign in text for sign in signs):
                raise MSMLError(explanation) from error
        raise


class StopRequest:
    """Notes SIGTERM or Ctrl-C while it is entered. A second Ctrl-C stops at once."""

    signal_number = 0

    def __enter__(self) -> "StopRequest":
        in_main_thread = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if in_main_thread else ()
        self._previous = {number: signal.signal(number, self._note) for number in numbers}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _note(self, number: int, _: FrameType | None) -> None:
        if number == self.signal_number == signal.SIGINT:
            raise KeyboardInterrupt
        self.signal_number = number
