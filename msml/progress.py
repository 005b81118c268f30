"""Progress for long work: a bar on a terminal, plain lines in a log."""

import sys
import time
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import TypeVar

T = TypeVar("T")
_SECONDS_BETWEEN_LINES = 15


def track(items: Iterable[T], description: str, total: int) -> Iterator[T]:
    """Yield `items`, reporting on standard error once the work has taken a while."""
    if sys.stderr.isatty():
        from tqdm import tqdm  # Slow to import, and of no use to a log.

        yield from tqdm(items, desc=description, total=total, leave=False, delay=1)
        return
    start = reported = time.monotonic()
    for done, item in enumerate(items, 1):
        yield item
        now = time.monotonic()
        if now - reported >= _SECONDS_BETWEEN_LINES:
            reported = now
            left = timedelta(seconds=round((now - start) / done * (total - done)))
            print(f"{description}: {done / total:.0%}, {left} left", file=sys.stderr, flush=True)
