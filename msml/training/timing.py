"""Turning `train.minutes` into steps, by timing a few and then undoing them."""

import statistics
import time
from contextlib import closing
from itertools import islice

from msml.data.loader import Loader
from msml.data.sampler import Position
from msml.training.learner import Learner

_WARM_UP_STEPS = 2
_TIMED_STEPS = range(3, 31)
_LEAST_SECONDS = 4
# The optimiser's first steps are its slowest, and would shorten a long run by minutes.
_SHARE_TIMED = 0.01


def steps_in(minutes: float, learner: Learner, loader: Loader) -> int:
    """At the pace of the slowest process. Whatever a checkpoint holds is left as it was."""
    processes, scaler, state = learner.processes, learner.updater.scaler, learner.state()
    tensors = [*state.common.values(), *state.rows.values()]
    before, scale = [tensor.to("cpu", copy=True) for tensor in tensors], scaler.state_dict()
    learner.updater.set_rates(0)
    seconds: list[float] = []
    enough = max(_LEAST_SECONDS, _SHARE_TIMED * 60 * minutes)
    most = _WARM_UP_STEPS + max(_TIMED_STEPS)
    with closing(loader.tensors(Position(), most, processes.device)) as batches:
        for step in range(most):
            start = time.perf_counter()
            figures = learner.step(list(islice(batches, loader.sampler.accumulate)), step)
            figures["gradient_norm"].item()  # Waits for a GPU.
            seconds.append(max(processes.gather(time.perf_counter() - start)))
            timed = seconds[_WARM_UP_STEPS:]
            if len(timed) in _TIMED_STEPS and sum(timed) > enough:
                break
    for tensor, saved in zip(tensors, before, strict=True):
        tensor.copy_(saved)
    scaler.load_state_dict(scale)
    learner.task.statistics.remember()
    return max(1, round(60 * minutes / statistics.mean(timed)))
