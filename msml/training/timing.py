"""`train.minutes`: how many steps fit, estimated before the run and corrected during it."""

import statistics
import time
from collections import deque
from contextlib import closing
from itertools import islice

from msml.data.loader import Loader, Position
from msml.training.storage.checkpoints import StageProgress
from msml.training.tasks.base import Task

_WARM_UP_STEPS = 2
_TIMED_STEPS = range(3, 31)
_LEAST_SECONDS = 4
# The optimiser's first steps are its slowest, and would shorten a long run by minutes.
_SHARE_TIMED = 0.01
_TOLERATED_SHARE, _TOLERATED_SECONDS = 0.03, 10
_RECENT_INTERVALS = 4


class Clock:
    """Counts a stage's training time in `progress`, so that checkpoints keep it."""

    def __init__(self, minutes: float, progress: StageProgress) -> None:
        self._seconds, self._progress = 60 * minutes, progress
        self._recent: deque[tuple[int, float]] = deque(maxlen=_RECENT_INTERVALS)

    def new_end(self, steps: int, seconds: float, end: int) -> int | None:
        """Count the latest steps. Gives the step at which the time is up, if `end` misses it."""
        step, notes = self._progress.step, self._progress.notes
        self._recent.append((steps, seconds))
        pace = statistics.median(took / count for count, took in self._recent)
        # A run from before the clock is taken to have had this pace.
        notes["seconds"] = notes.get("seconds", (step - steps) * pace) + seconds
        left = self._seconds - notes["seconds"]
        if abs(left - (end - step) * pace) < max(
            _TOLERATED_SHARE * self._seconds, _TOLERATED_SECONDS
        ):
            return None
        return step + max(1, round(left / pace))


def steps_in(minutes: float, task: Task, loader: Loader) -> int:
    """How many steps fit in `minutes`, by timing a few. The task is then put back as it was."""
    processes, scaler, state = task.processes, task.updater.scaler, task.state()
    tensors = [*state.common.values(), *state.rows.values()]
    before, scale = [tensor.to("cpu", copy=True) for tensor in tensors], scaler.state_dict()
    task.updater.set_rates(0)
    seconds: list[float] = []
    enough = max(_LEAST_SECONDS, _SHARE_TIMED * 60 * minutes)
    most = _WARM_UP_STEPS + max(_TIMED_STEPS)
    with closing(loader.tensors(Position(), most, processes.device)) as batches:
        for step in range(most):
            start = time.perf_counter()
            metrics = task.step(list(islice(batches, loader.sampler.accumulate)), step)
            metrics["gradient_norm"].item()  # Waits for a GPU.
            seconds.append(max(processes.gather(time.perf_counter() - start)))
            timed = seconds[_WARM_UP_STEPS:]
            if len(timed) in _TIMED_STEPS and sum(timed) > enough:
                break
    for tensor, saved in zip(tensors, before, strict=True):
        tensor.copy_(saved)
    scaler.load_state_dict(scale)
    task.statistics.remember()
    # Of the later ones, since the loader takes a while to fill its banks of drawings.
    return max(1, round(60 * minutes / statistics.median(timed[len(timed) // 2 :])))
