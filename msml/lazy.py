"""Public names that are imported on first use, so that light work does not wait for torch."""

from collections.abc import Callable
from importlib import import_module
from typing import Any


def import_on_first_use(package: str, **modules: str) -> Callable[[str], Any]:
    """A `__getattr__` for `package`, given each name's module within it."""

    def find(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(f"{package}.{modules[name]}"), name)

    return find
