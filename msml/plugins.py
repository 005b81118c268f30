"""Code that may be absent: users' own parts, named as `module:Class`, and optional libraries."""

import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from msml.errors import MSMLError

_ONLY_IN_THE_FULL_INSTALL = {
    "albumentations",
    "filelock",
    "jinja2",
    "onnxscript",
    "tensorboard",
    "thop",
    "torch",
}


class UntrustedBackboneError(MSMLError):
    """A weight file needs code that only its user may permit: a backbone, branch or operator."""

    def __init__(self, needed: list[str], description: dict[str, Any]) -> None:
        names = ",".join(needed)
        flag = "backbone" if needed == [description["backbone"]] else "trust"
        super().__init__(
            f"it needs {' and '.join(needed)}, and a file may not import or fetch anything by "
            f"itself. If you trust that code, pass --{flag} {names} "
            f"(in Python, {flag}={needed if flag == 'trust' else names!r})."
        )
        self.needed = needed
        self.description = description
        """What is known of the model without them."""


def is_plugin(name: str) -> bool:
    """Whether a name in a config is `module:Class`, rather than one of our own."""
    return ":" in name and not name.startswith("timm:")


def load_plugin(name: str) -> Any:
    """Import `module:Class`. Only names that the user gave may come here, never a weight file's."""
    module, _, attribute = name.partition(":")
    # A console script, unlike `python`, does not look in the working directory.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        return getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError, ValueError) as error:
        raise MSMLError(
            f"Cannot load '{name}': {error}. Install the module, or run from its folder."
        ) from error


def require_extra(module: str, extra: str) -> Any:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MSMLError(
            f"This needs {module}, which comes with the '{extra}' extra: "
            f"run `pip install '.[{extra}]'` in MSML's checkout."
        ) from error


@contextmanager
def needs_full_install(what: str = "This") -> Iterator[None]:
    """Say in one line why an import fails in the light install. It also works as a decorator."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in _ONLY_IN_THE_FULL_INSTALL:
            raise
        raise MSMLError(
            f"{what} needs the full install, with PyTorch: run `pip uninstall msml-light`, and "
            "then `pip install .` in MSML's checkout."
        ) from None
