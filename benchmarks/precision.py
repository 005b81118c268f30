"""A training step in bfloat16 beside float32, on a CPU that has it."""

from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

import torch

from benchmarks.networks import new_task
from benchmarks.timing import Row, at_least, computing, row
from msml.config import load_config
from msml.data import Loader, open_faces
from msml.data.loader import Position
from msml.inference.runners.pytorch import cpu_has_bfloat16
from msml.training.runtime.acceleration import keeping_freed_memory
from msml.training.runtime.processes import Processes

_BATCH_SIZES = {"demo": 32, "small": 32, "lite": 32, "ms1m-lite": 4}
_CPU = torch.device("cpu")


def measure(faces: Path) -> Iterator[Row]:
    if not cpu_has_bfloat16():
        yield {"work": "A training step in bfloat16", "unmeasured": "on this CPU"}
        return
    with keeping_freed_memory(_CPU):
        for recipe, batch_size in _BATCH_SIZES.items():
            yield _compare(faces, recipe, batch_size)


def _compare(faces: Path, recipe: str, batch_size: int) -> Row:
    settings = [f"train.batch_size={batch_size}", "data.workers=0", "data.num_classes=10000"]
    config = load_config(recipe, [*settings, "distillation.teacher=ema"])
    with closing(Loader(open_faces(faces), config).tensors(Position(), 1, _CPU)) as batches:
        batch = next(batches)
    steps = {}
    for precision in ("float32", "bfloat16"):
        task = new_task(config.changed({"train.precision": precision}), Processes(_CPU))
        task.updater.set_rates(0.02)
        steps[precision] = partial(task.step, [batch], 0)
    seconds = computing(steps, 3)
    work = f"An eager step of {recipe} in bfloat16 ({seconds['bfloat16']:.2f} s)"
    return row(work, "float32", seconds["float32"] / seconds["bfloat16"], at_least(1))
