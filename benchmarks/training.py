"""A training step of `ms1m.yaml` beside plain PyTorch, and on a GPU also fed from disk."""

import itertools
import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from functools import lru_cache, partial
from pathlib import Path

import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.networks import new_learner
from benchmarks.plain_step import PlainStep
from benchmarks.timing import Row, row, side_by_side
from msml.config import Config, load_config
from msml.data import Loader, open_faces
from msml.data.sampler import Position
from msml.data.samples import Batch
from msml.training.runtime.acceleration import keep_freed_memory
from msml.training.runtime.processes import Processes

MS1M_CLASSES = 93_431
_SHORT_RUN = ["distillation.teacher=none", "train.precision=float32", "data.workers=0"]


def measure(faces: Path, device: str) -> list[Row]:
    on_gpu = device == "cuda"
    batch_size, workers = (256, 8) if on_gpu else (32, 0)
    settings = [f"train.batch_size={batch_size}", f"data.workers={workers}"]
    settings += [] if on_gpu else ["train.precision=float32"]  # As the yardstick has.
    config = load_config("ms1m", [*settings, f"data.num_classes={MS1M_CLASSES}"])
    loader = Loader(open_faces(faces), config)
    with closing(loader.tensors(Position(), 10**6, torch.device(device))) as batches:
        return (_on_gpu if on_gpu else _on_cpu)(config, batches)


def measure_short_run(faces: Path) -> Iterator[Row]:
    """Without a teacher, and uncompiled, as a run of under 2,000 steps is.

    Each side has a process, since a run also changes how its process reuses memory.
    """
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn) as ours, ProcessPoolExecutor(1, spawn) as plain:

        def step(pool: ProcessPoolExecutor, size: int) -> None:
            pool.submit(_short_step, faces, size, pool is ours).result()

        for size, repeats in ((4, 7), (32, 3)):
            steps = {"ours": partial(step, ours, size), "plain": partial(step, plain, size)}
            seconds = side_by_side(steps, repeats)
            work = f"An uncompiled step without a teacher, batch {size} ({seconds['ours']:.2f} s)"
            ratio = seconds["plain"] / seconds["ours"]
            yield row(work, "plain eager PyTorch", ratio, "at least 1.3")


def _short_step(faces: Path, batch_size: int, is_ours: bool) -> None:
    _prepared_step(faces, batch_size, is_ours)()


@lru_cache(1)
def _prepared_step(faces: Path, batch_size: int, is_ours: bool) -> Callable[[], object]:
    settings = [f"train.batch_size={batch_size}", f"data.num_classes={MS1M_CLASSES}"]
    config = load_config("ms1m", [*settings, *_SHORT_RUN])
    batch = next(Loader(open_faces(faces), config).tensors(Position(), 1, torch.device("cpu")))
    if not is_ours:
        return partial(PlainStep(config, batch), batch)
    keep_freed_memory()
    return partial(our_step(config, batch, compiled=False), batch)


def our_step(config: Config, batch: Batch, compiled: bool = True) -> Callable[[Batch], object]:
    learner = new_learner(config, Processes(batch.faces.device))
    learner.updater.set_rates(0.02)
    steps = itertools.count()
    learner.step([batch], next(steps))
    if compiled:
        learner.compile()
    return lambda batch: learner.step([batch], next(steps))


def _on_cpu(config: Config, batches: Iterator[Batch]) -> list[Row]:
    batch = next(batches)
    plain, ours = PlainStep(config, batch), our_step(config, batch)
    with FlopCounterMode(display=False) as counter:
        plain(batch)
    matrix = torch.randn(2048, 2048)
    seconds = side_by_side(
        {
            "plain": lambda: plain(batch),
            "ours": lambda: ours(batch),
            "matmul": lambda: matrix @ matrix,
        }
    )
    rate, peak = counter.get_total_flops() / seconds["ours"], 2 * 2048**3 / seconds["matmul"]
    work = f"A training step on the CPU, batch {len(batch.faces)} ({seconds['ours']:.2f} s)"
    return [
        row(work, "plain eager PyTorch", seconds["plain"] / seconds["ours"], "at least 1.25"),
        row(work, f"the matrix-multiply rate, {peak / 1e9:.0f} GFLOP/s", rate / peak, None),
    ]


def _on_gpu(config: Config, batches: Iterator[Batch], steps: int = 20) -> list[Row]:
    torch.backends.cudnn.benchmark = True  # For the yardstick too.
    resident = [next(batches) for _ in range(8)]
    plain, plain_memory = _with_peak_memory(PlainStep, config, resident[0])
    ours, our_memory = _with_peak_memory(our_step, config, resident[0])

    def run(step: Callable[[Batch], object], source: Iterator[Batch]) -> Callable[[], None]:
        def timed() -> None:
            for batch in itertools.islice(source, steps):
                step(batch)
            torch.cuda.synchronize()

        return timed

    contenders = {"ours": run(ours, itertools.cycle(resident)), "disk": run(ours, batches)}
    seconds = side_by_side(
        {"plain": run(plain, itertools.cycle(resident)), "ours": contenders["ours"]}, 3
    )
    speed = steps * config.train.batch_size / seconds["ours"]
    work, beside = f"A training step on the GPU ({speed:,.0f} faces/s)", "plain eager float16"
    rows = [
        row(work, beside, seconds["plain"] / seconds["ours"], "at least 2"),
        row(
            f"Its peak memory ({our_memory / 2**30:.1f} GiB)",
            beside,
            plain_memory / our_memory,
            "at least 1",
        ),
    ]
    # Long enough that the batches which the workers prepare between turns count for little.
    steps *= 5
    seconds = side_by_side(contenders, 3)
    ratio = seconds["ours"] / seconds["disk"]
    return [
        *rows,
        row("Training from disk, 8 workers", "tensors already on the GPU", ratio, "at least 0.95"),
    ]


def _with_peak_memory(
    build: Callable[[Config, Batch], Callable[[Batch], object]], config: Config, batch: Batch
) -> tuple[Callable[[Batch], object], int]:
    before = torch.cuda.memory_allocated()
    step = build(config, batch)
    for _ in range(3):
        step(batch)
    torch.cuda.reset_peak_memory_stats()
    step(batch)
    return step, torch.cuda.max_memory_allocated() - before
