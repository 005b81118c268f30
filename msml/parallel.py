"""Work spread over the cores, in order and in bounded memory."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")
_WAITING_PER_THREAD = 4
_WORKER = "msml-worker"


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def is_worker() -> bool:
    """Whether this is a thread of `map_in_threads`, so that the other cores are busy."""
    return threading.current_thread().name.startswith(_WORKER)


def map_in_threads(
    work: Callable[[T], R], items: Iterable[T], threads: int | None = None
) -> Iterator[R]:
    """Like `map`, for work that releases the GIL. It runs only a few items ahead of its reader."""
    threads = threads or usable_cores()
    pending: deque[Future[R]] = deque()
    pool = ThreadPoolExecutor(threads, _WORKER)
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) >= _WAITING_PER_THREAD * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
