"""Running and exporting trained models."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from msml.inference.recognizer import Recognizer, Verification

__all__ = ["Recognizer", "Verification"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that aligning photos does not wait for torch.
    if name in __all__:
        from msml.inference import recognizer

        return getattr(recognizer, name)
    raise AttributeError(f"module 'msml.inference' has no attribute {name!r}")
