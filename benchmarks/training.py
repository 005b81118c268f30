"""A training step beside the fastest way to write it in plain PyTorch, and beside the eager way.

Each side has a process of its own, since a run also changes how its process reuses memory.
"""

import itertools
import multiprocessing
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import cv2
import torch

from benchmarks.index import process_megabytes
from benchmarks.networks import new_task
from benchmarks.plain_step import PlainStep, Variant
from benchmarks.timing import Row, Target, at_least, fair_clock, row, side_by_side
from msml.config import Config, load_config
from msml.data import Loader, open_faces
from msml.data.loader import Position
from msml.data.samples import Batch
from msml.training.runtime.acceleration import keeping_freed_memory
from msml.training.runtime.processes import Processes

Step = Callable[[Batch], object]
Build = Callable[[Config, Batch], Step]

MS1M_CLASSES = 93_431
CPU_SIZES = {"ms1m": (32, MS1M_CLASSES), "ms1m-lite": (32, MS1M_CLASSES), "small": (128, 1000)}
"""Each recipe's batch size and classes."""

_OURS, _EAGER = "MSML", "eager"
_UNCOMPILED = {_EAGER: Variant(), "channels-last": Variant(channels_last=True, fused=True)}
_ON_A_CPU = _UNCOMPILED | {"compiled": Variant(True, True, "default")}
_ON_A_GPU = _ON_A_CPU | {
    "compiled, foreach": Variant(True, False, "default"),
    "compiled, CUDA graphs": Variant(True, True, "reduce-overhead"),
    "compiled, max-autotune": Variant(True, True, "max-autotune"),
}
_CPU, _GPU = torch.device("cpu"), torch.device("cuda")
_SPAWN = multiprocessing.get_context("spawn")
_UNTIL_EXIT = ExitStack()


def measure(faces: Path, recipes: Sequence[str]) -> Iterator[Row]:
    """Compiled, as a run of 2,000 steps or more is."""
    for recipe in recipes:
        config = _config(recipe, *CPU_SIZES[recipe])
        seconds, memory = _race(faces, config, _sides(our_step, _ON_A_CPU))
        work = f"A step of {recipe}, batch {config.train.batch_size}"
        yield from compare(work, seconds, at_least(1.1), at_least(1.25))
        yield {"work": "Its peak memory"} | memory


def measure_short_run(faces: Path) -> Iterator[Row]:
    """Without a teacher, and with no side compiled, as in a run of under 2,000 steps."""
    for size in (4, 32):
        config = _config("ms1m", size, MS1M_CLASSES).changed({"distillation.teacher": "none"})
        seconds, memory = _race(
            faces, config, _sides(partial(our_step, compiled=False), _UNCOMPILED)
        )
        work = f"An uncompiled step of ms1m without a teacher, batch {size}"
        yield from compare(work, seconds, at_least(1.1), at_least(1.3))
        yield {"work": "Its peak memory"} | memory


def measure_gpu(faces: Path) -> Iterator[Row]:
    """The sides run one after another, since they would not fit in the GPU together."""
    config, seconds, memory = _config("ms1m", 256, MS1M_CLASSES, workers=8), {}, {}
    for name, build in _sides(our_step, _ON_A_GPU).items():
        with ProcessPoolExecutor(1, _SPAWN) as pool:
            timed, memory[name] = pool.submit(_on_gpu, faces, config, build, name == _OURS).result()
        seconds[name] = timed["resident"]
        if name == _OURS:
            from_disk = timed["resident"] / timed["disk"]
    work = f"A step of ms1m on the GPU ({config.train.batch_size / seconds[_OURS]:,.0f} faces/s)"
    yield from compare(work, seconds, at_least(1.3), at_least(2))
    ratio, sizes = memory[_EAGER] / memory[_OURS], {f"{k} GiB": v for k, v in memory.items()}
    yield row("Its saving of memory", "plain eager PyTorch", ratio, at_least(1)) | sizes
    yield row("Training from disk, 8 workers", "batches on the GPU", from_disk, at_least(0.95))


def compare(work: str, seconds: Mapping[str, float], careful: Target, eager: Target) -> list[Row]:
    """Our speed beside that of the fastest plain side, and beside the eager one's."""
    fastest = min(seconds.keys() - {_OURS}, key=seconds.__getitem__)
    beside, times = f"the fastest plain PyTorch ({fastest})", seconds.items()
    return [
        row(work, beside, seconds[fastest] / seconds[_OURS], careful)
        | {f"{name} s": taken for name, taken in times},
        row(work, "plain eager PyTorch", seconds[_EAGER] / seconds[_OURS], eager),
    ]


def our_step(config: Config, batch: Batch, compiled: bool = True) -> Step:
    _UNTIL_EXIT.enter_context(keeping_freed_memory(batch.faces.device))
    task = new_task(config, Processes(batch.faces.device))
    task.updater.set_rates(0.02)
    steps = itertools.count()
    task.step([batch], next(steps))
    if compiled:
        task.compile()
    return lambda batch: task.step([batch], next(steps))


def _config(recipe: str, batch_size: int, classes: int, workers: int = 0) -> Config:
    settings = [f"train.batch_size={batch_size}", f"data.num_classes={classes}"]
    return load_config(recipe, [*settings, f"data.workers={workers}"])


def _sides(ours: Build, variants: Mapping[str, Variant]) -> dict[str, Build]:
    return {_OURS: ours} | {name: partial(PlainStep, variant=v) for name, v in variants.items()}


def _race(
    faces: Path, config: Config, sides: Mapping[str, Build], rounds: int = 5
) -> tuple[dict[str, float], Row]:
    """Each side's median seconds for a step on the CPU, after two untimed ones, and its memory."""
    with ExitStack() as stack:
        pools = [
            stack.enter_context(
                ProcessPoolExecutor(
                    1, _SPAWN, _prepare, (faces, config, build, torch.get_num_threads())
                )
            )
            for build in sides.values()
        ]
        turns = [[pool.submit(_timed_step).result() for pool in pools] for _ in range(2 + rounds)]
        peaks = [pool.submit(_peak_gigabytes).result() for pool in pools]
    medians = map(statistics.median, zip(*turns[2:], strict=True))
    memory = {f"{name} GB": round(peak, 1) for name, peak in zip(sides, peaks, strict=True)}
    return dict(zip(sides, medians, strict=True)), memory


_prepared: Callable[[], object]


def _prepare(faces: Path, config: Config, build: Build, threads: int) -> None:
    global _prepared
    torch.set_num_threads(threads)
    cv2.setNumThreads(threads)
    batch = next(Loader(open_faces(faces), config).tensors(Position(), 1, _CPU))
    _prepared = partial(build(config, batch), batch)


def _timed_step() -> float:
    clock = fair_clock()
    start = clock()
    _prepared()
    return clock() - start


def _peak_gigabytes() -> float:
    return process_megabytes(Path("/proc/self/status"), "VmHWM") / 1000


def _on_gpu(
    faces: Path, config: Config, build: Build, from_disk: bool, steps: int = 100
) -> tuple[dict[str, float], float]:
    """Seconds for a step, by where its batch comes from, and the peak of memory in GiB.

    With so many steps, the batches that the workers prepare between turns count for little.
    """
    torch.backends.cudnn.benchmark = True

    def run(source: Iterator[Batch]) -> None:
        for batch in itertools.islice(source, steps):
            torch.compiler.cudagraph_mark_step_begin()
            step(batch)
        torch.cuda.synchronize()

    with closing(Loader(open_faces(faces), config).tensors(Position(), 10**6, _GPU)) as disk:
        resident = itertools.cycle([*itertools.islice(disk, 8)])
        step = build(config, next(resident))
        run(resident)
        torch.cuda.empty_cache()  # Of what the compiler and cuDNN took for their trials.
        torch.cuda.reset_peak_memory_stats()
        sources = {"resident": resident} | ({"disk": disk} if from_disk else {})
        seconds = side_by_side({name: partial(run, each) for name, each in sources.items()}, 3)
    memory = torch.cuda.max_memory_reserved() / 2**30
    return {name: taken / steps for name, taken in seconds.items()}, memory
