"""Large arrays that loader workers share, however the workers are started."""

from multiprocessing.context import get_spawning_popen
from multiprocessing.heap import BufferWrapper
from typing import Any

import numpy as np


class SharedArray:
    """A 1-D array that is never written to, and never copied for a worker.

    Forked workers share the parent's pages as they are. For spawned ones, the array moves once
    into nameless shared memory, which the system frees even when the run is killed.
    """

    def __init__(self, values: np.ndarray) -> None:
        self.values = values
        self._memory: BufferWrapper | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        if get_spawning_popen() is None:
            return SharedArray, (self.values,)
        if self._memory is None:
            self._memory = BufferWrapper(self.values.nbytes)
            shared = np.frombuffer(self._memory.create_memoryview(), self.values.dtype)
            shared[:] = self.values
            self.values = shared
        return _attach, (self._memory, self.values.dtype)


def _attach(memory: BufferWrapper, dtype: np.dtype) -> SharedArray:
    array = SharedArray(np.frombuffer(memory.create_memoryview(), dtype))
    array._memory = memory
    return array
