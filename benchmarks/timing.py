"""Timing that is fair on a busy machine: the contenders take turns, and medians are compared."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

Row = dict[str, Any]


def row(work: str, beside: str, ratio: float, target: str | None) -> Row:
    return {"work": work, "beside": beside, "ratio": round(ratio, 2), "target": target}


def side_by_side(
    contenders: Mapping[str, Callable[[], object]], repeats: int = 5
) -> dict[str, float]:
    """Median seconds for each contender, after one untimed call. GPU work must wait for itself."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for work in contenders.values():
        work()
    for _ in range(repeats):
        for name, work in contenders.items():
            start = time.perf_counter()
            work()
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(times) for name, times in seconds.items()}
