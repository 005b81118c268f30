"""Signals, failures and divergence, each turned into a clean stop with its cause."""

import logging
import signal
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType

import torch
from torch import Tensor

from msml.errors import MSMLError
from msml.losses.collectives import summed
from msml.training.runtime.processes import Processes

logger = logging.getLogger(__name__)

_BAD_STEPS_ALLOWED = 5
_BAD_STEPS_ALLOWED_WHEN_SCALING = 20  # A loss scale may need this many halvings.

_SHARED_MEMORY = (
    "The loader workers ran out of shared memory. Lower data.workers (0 needs none), or give the "
    "container more, as with `docker run --shm-size=8g`."
)
_NCCL_SHARED_MEMORY = (
    "NCCL could not get shared memory. Give the container more, as with "
    "`docker run --shm-size=8g`, or set NCCL_SHM_DISABLE=1."
)
_KERNEL = "A compiled kernel needs more of the GPU than it has. Set train.compile=false."
_MEMORY = (
    "Training ran out of memory. Lower train.batch_size, and raise train.accumulate to keep the "
    "total batch. For very many classes, set head.partial_fc or head.sample_rate."
)
_WORKER = (
    "A loader worker died or stopped answering, often for lack of memory. Lower data.workers, "
    "or raise train.timeout for slow storage, then resume."
)
_PEER = (
    "Lost contact with another training process: it failed, was killed, or was silent for longer "
    "than train.timeout. See its log, then resume all of them."
)
# PyTorch tells these apart only by their text. The first match counts.
_EXPLANATIONS = {
    ("out of resource",): _KERNEL,
    ("/dev/shm/nccl",): _NCCL_SHARED_MEMORY,
    ("shared memory", "bus error", "</torch_"): _SHARED_MEMORY,
    ("out of memory", "can't allocate memory"): _MEMORY,
    ("dataloader worker", "dataloader timed out", "pin memory thread"): _WORKER,
    ("gloo", "nccl", "connection closed by peer", "connection reset by peer"): _PEER,
}


@contextmanager
def explaining_failures(log: Path | None) -> Iterator[None]:
    """Turn a known failure into an MSMLError with advice. Its traceback goes to the file `log`."""
    try:
        yield
    except MSMLError:
        raise
    except Exception as error:
        explanation = _explain(error)
        if explanation is None:
            raise
        # A loader worker's error comes wrapped in that worker's traceback.
        text = str(error).strip()
        text = text.splitlines()[-1] if "Traceback (most" in text else text
        message = f"{explanation}\n{type(error).__name__}: {text}"
        with suppress(OSError):
            if log is not None:
                log.parent.mkdir(parents=True, exist_ok=True)
                with log.open("a", encoding="utf-8", errors="backslashreplace") as file:
                    file.write(traceback.format_exc())
                message += f"\nThe traceback is in {log}."
        raise MSMLError(message) from error


def _explain(error: Exception) -> str | None:
    if isinstance(error, MemoryError):
        return _MEMORY
    text = str(error).lower()
    if isinstance(error, RuntimeError) or type(error).__module__.startswith("triton"):
        for signs, explanation in _EXPLANATIONS.items():
            if any(sign in text for sign in signs):
                return explanation
    return _PEER if isinstance(error, torch.distributed.DistError) else None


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


class LossMonitor:
    """Collects each step's losses, and ends a run whose steps keep overflowing.

    The metrics stay on the device until `check` or `means` reads them, so that no step waits.
    """

    def __init__(self, processes: Processes, scaling: bool) -> None:
        self._processes = processes
        self._allowed = _BAD_STEPS_ALLOWED_WHEN_SCALING if scaling else _BAD_STEPS_ALLOWED
        self._unread: list[tuple[int, dict[str, Tensor]]] = []
        self._good: list[dict[str, float]] = []
        self._skipped = 0
        self.bad_steps = 0
        """How many of the latest steps in a row were skipped."""

    def add(self, step: int, metrics: dict[str, Tensor]) -> None:
        self._unread.append((step, metrics))

    def check(self) -> None:
        """Read the metrics so far. All processes call this at the same step, and so stop alike."""
        unread, self._unread = self._unread, []
        if not unread:
            return
        values = torch.stack([value.float() for _, metrics in unread for value in metrics.values()])
        values = summed(values, self._processes.group) / self._processes.size
        for (step, names), row in zip(unread, values.view(len(unread), -1).cpu(), strict=True):
            metrics = dict(zip(names, row.tolist(), strict=True))
            if metrics.pop("statistics_restored"):
                logger.warning(f"Step {step} overflowed BatchNorm's statistics, now restored.")
            if row.isfinite().all():
                self._good.append(metrics)
                self.bad_steps = 0
                continue
            self._skipped += 1
            self.bad_steps += 1
            if self.bad_steps >= self._allowed:
                raise MSMLError(
                    f"The loss or its gradients have not been finite since step "
                    f"{step - self.bad_steps + 1}. The last good checkpoint is kept. Resume with "
                    "train.precision=float32, or start again with a lower train.lr."
                )

    def means(self) -> dict[str, float]:
        """The mean of each metric since the last call, over the steps that were not skipped."""
        self.check()
        good, skipped = self._good, self._skipped
        self._good, self._skipped = [], 0
        names = good[0] if good else ()
        means = {name: sum(metrics[name] for metrics in good) / len(good) for name in names}
        return means | {"skipped_steps": skipped}
