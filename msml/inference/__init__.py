"""Running and exporting trained models, and finding the faces in photos."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from msml.inference.detector import Detection, FaceDetector
    from msml.inference.embedding_file import Embeddings
    from msml.inference.input_embedding import embed_inputs
    from msml.inference.photo_folders import align_folder
    from msml.inference.photos import AlignedFace, Aligner, NoFaceError
    from msml.inference.recognizer import Comparison, Recognizer, Verification

__all__ = [
    "AlignedFace",
    "Aligner",
    "Comparison",
    "Detection",
    "Embeddings",
    "FaceDetector",
    "NoFaceError",
    "Recognizer",
    "Verification",
    "align_folder",
    "embed_inputs",
]
# The light ones first, so that aligning photos does not wait for torch.
_MODULES = ("photos", "embedding_file", "photo_folders", "input_embedding", "recognizer")


def __getattr__(name: str) -> Any:
    if name in __all__:
        for module in (import_module(f"{__name__}.{each}") for each in _MODULES):
            if name in vars(module):
                return getattr(module, name)
    raise AttributeError(f"module 'msml.inference' has no attribute {name!r}")
