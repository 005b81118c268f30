"""Starting loader workers where they are spawned, as on Windows and macOS."""

import io
import multiprocessing
import pickle
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from msml.errors import MSMLError


class _ScriptFinder(pickle.Pickler):
    """Notes whether what it pickles has a class or function of the main script in it."""

    found = False

    def reducer_override(self, value: Any) -> Any:
        self.found |= getattr(value, "__module__", None) == "__main__"
        return NotImplemented


@contextmanager
def starting_workers(job: object) -> Iterator[None]:
    """A spawned worker runs the main script again. Inside this, it does so only if `job` needs it.

    So most scripts need no `__main__` guard, and one that lacks a needed guard is told so.
    """
    if multiprocessing.get_start_method() == "fork":
        yield
    elif _needs_script(job):
        _check_guard()
        yield
    else:
        script, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
        try:
            yield
        finally:
            sys.modules["__main__"] = script


def _needs_script(job: object) -> bool:
    finder = _ScriptFinder(io.BytesIO(), 5, buffer_callback=lambda _: None)  # Copies no array.
    finder.dump(job)
    return finder.found


def _check_guard() -> None:
    # With no work, since sending much to a worker that dies at its start would block for good.
    probe = multiprocessing.Process()
    probe.start()
    probe.join()
    if probe.exitcode:
        raise MSMLError(
            "Loader workers import your script for the classes in it, and that failed. Put the "
            'code that trains under `if __name__ == "__main__":`, or set data.workers=0.'
        )
