"""Timing that is fair on a busy machine, and rows of results that say if they miss a target."""

import os
import platform
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import cv2

Row = dict[str, Any]


class Target(NamedTuple):
    """The bound on one of a row's figures. It stands in the row as "target"."""

    figure: str
    bound: float
    is_least: bool

    def is_met(self, result: Row) -> bool:
        value = result[self.figure]
        return bool(value >= self.bound if self.is_least else value <= self.bound)


def at_least(bound: float, figure: str = "ratio") -> Target:
    return Target(figure, bound, is_least=True)


def at_most(bound: float, figure: str = "ratio") -> Target:
    return Target(figure, bound, is_least=False)


def row(work: str, beside: str, ratio: float, target: Target | None) -> Row:
    return {"work": work, "beside": beside, "ratio": ratio, "target": target}


def report(results: Iterable[Row], prefix: str = "") -> list[str]:
    """Print each row as it comes, with its verdict. Gives the lines of those that missed."""
    missed = []
    for result in results:
        figures = {k: v for k, v in result.items() if k not in ("work", "target") and v is not None}
        shown = (f"{k} {v:.5g}" if isinstance(v, float) else f"{k} {v}" for k, v in figures.items())
        line = " | ".join([prefix + result["work"], *shown])
        if target := result.get("target"):
            wanted = f"{target.figure} at {'least' if target.is_least else 'most'} {target.bound:g}"
            if target.is_met(result):
                line += f" | meets its target, {wanted}"
            else:
                missed.append(line := f"{line} | MISSES its target, {wanted}")
        print(line, flush=True)
    return missed


def side_by_side(
    contenders: Mapping[str, Callable[[], object]],
    repeats: int = 5,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[str, float]:
    """Median seconds for each contender, after one untimed call. GPU work must wait for itself."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for work in contenders.values():
        work()
    for _ in range(repeats):
        for name, work in contenders.items():
            start = clock()
            work()
            seconds[name].append(clock() - start)
    return {name: statistics.median(times) for name, times in seconds.items()}


def cpu_time() -> float:
    """Of this process, and of the commands that it has waited for."""
    return time.process_time() + sum(os.times()[2:4])


def fair_clock() -> Callable[[], float]:
    """For work on the CPU alone. On one thread, CPU time leaves out other programs."""
    return cpu_time if cv2.getNumThreads() == 1 else time.perf_counter


def computing(contenders: Mapping[str, Callable[[], object]], repeats: int) -> dict[str, float]:
    """`side_by_side`, by the `fair_clock`."""
    return side_by_side(contenders, repeats, fair_clock())


def run_python(*arguments: object) -> None:
    """On as many cores as there are threads (Linux), with bytecode kept, as a wheel has it."""
    cores = sorted(os.sched_getaffinity(0))[: cv2.getNumThreads()]
    subprocess.run(
        [sys.executable, *map(str, arguments)],
        check=True,
        capture_output=True,
        env=os.environ | {"OMP_NUM_THREADS": str(len(cores)), "PYTHONDONTWRITEBYTECODE": ""},
        preexec_fn=lambda: os.sched_setaffinity(0, cores),
    )


@contextmanager
def on_threads(count: int) -> Iterator[None]:
    """For PyTorch and OpenCV. onnxruntime is given as many as PyTorch has."""
    import torch

    before = torch.get_num_threads(), cv2.getNumThreads()
    torch.set_num_threads(count)
    cv2.setNumThreads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before[0])
        cv2.setNumThreads(before[1])


def describe_machine() -> str:
    import onnxruntime
    import torch

    from msml.inference.runners.pytorch import cpu_has_bfloat16

    details = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", details.read_text()) if details.exists() else []
    bfloat16 = "bfloat16" if cpu_has_bfloat16() else "no bfloat16"
    return (
        f"{names[0] if names else platform.processor()}, {os.cpu_count()} cores, "
        f"{torch.backends.cpu.get_cpu_capability()}, {bfloat16}; "
        f"PyTorch {torch.__version__}, onnxruntime {onnxruntime.__version__}, "
        f"OpenCV {cv2.__version__}"
    )
