"""Users' own backbones, occluders and heads, named in a config as `module:Class`."""

import importlib
import sys
from pathlib import Path
from typing import Any

from msml.errors import MSMLError


def is_plugin(name: str) -> bool:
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
