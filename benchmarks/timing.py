"""Timing that is fair on a busy machine: the contenders take turns, and medians are compared."""

import os
import platform
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import cv2

Row = dict[str, Any]


def row(work: str, beside: str, ratio: float, target: str | None) -> Row:
    return {"work": work, "beside": beside, "ratio": round(ratio, 2), "target": target}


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


def in_this_process(
    contenders: Mapping[str, Callable[[], object]], repeats: int
) -> dict[str, float]:
    """`side_by_side` for computing alone. On one thread, CPU time leaves out other programs."""
    clock = time.process_time if cv2.getNumThreads() == 1 else time.perf_counter
    return side_by_side(contenders, repeats, clock)


def run_python(*arguments: object, **variables: str) -> None:
    """With its modules' bytecode kept from one call to the next, as installing a wheel has it."""
    environment = os.environ | variables | {"PYTHONDONTWRITEBYTECODE": ""}
    command = [sys.executable, *map(str, arguments)]
    subprocess.run(command, check=True, capture_output=True, env=environment)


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


@contextmanager
def two_cores() -> Iterator[None]:
    """For this process, and those that it starts (Linux)."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(cores)[:2])
    try:
        with on_threads(2):
            yield
    finally:
        os.sched_setaffinity(0, cores)


def describe_machine() -> str:
    import onnxruntime
    import torch

    from msml.inference.runners.devices import cpu_has_bfloat16

    details = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", details.read_text()) if details.exists() else []
    bfloat16 = "bfloat16" if cpu_has_bfloat16() else "no bfloat16"
    return (
        f"{names[0] if names else platform.processor()}, {os.cpu_count()} cores, "
        f"{torch.backends.cpu.get_cpu_capability()}, {bfloat16}; "
        f"PyTorch {torch.__version__}, onnxruntime {onnxruntime.__version__}, "
        f"OpenCV {cv2.__version__}"
    )
