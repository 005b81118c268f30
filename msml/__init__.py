"""Face recognisers that keep working when part of the face is covered."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from msml.errors import MSMLError

if TYPE_CHECKING:
    from msml.inference import Recognizer
    from msml.matching import Gallery

__all__ = ["Gallery", "MSMLError", "Recognizer"]
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `--help` does not wait for torch.
    if name == "Recognizer":
        from msml.inference import Recognizer

        return Recognizer
    if name == "Gallery":
        from msml.matching import Gallery

        return Gallery
    raise AttributeError(f"module 'msml' has no attribute {name!r}")
