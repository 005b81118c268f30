"""Training sets, pair files, and the loader that turns a set into batches."""

from typing import TYPE_CHECKING, Any

from msml.data.faces import FaceSet
from msml.data.pairs import load_pairs
from msml.data.sources import open_faces

if TYPE_CHECKING:
    from msml.data.loader import Loader

__all__ = ["FaceSet", "Loader", "load_pairs", "open_faces"]


def __getattr__(name: str) -> Any:
    # Only the loader needs torch, which packing and inspecting should not wait for.
    if name == "Loader":
        from msml.data.loader import Loader

        return Loader
    raise AttributeError(f"module 'msml.data' has no attribute {name!r}")
