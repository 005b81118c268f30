"""Running and exporting trained models, and finding the faces in photos."""

from typing import TYPE_CHECKING

from msml.lazy import import_on_first_use

if TYPE_CHECKING:
    from msml.inference.alignment import align_face
    from msml.inference.detector import Detection, FaceDetector
    from msml.inference.embedding_file import Embeddings
    from msml.inference.exporting import export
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
    "align_face",
    "align_folder",
    "embed_inputs",
    "export",
]
__getattr__ = import_on_first_use(
    __name__,
    AlignedFace="photos",
    Aligner="photos",
    Comparison="recognizer",
    Detection="detector",
    Embeddings="embedding_file",
    FaceDetector="detector",
    NoFaceError="photos",
    Recognizer="recognizer",
    Verification="recognizer",
    align_face="alignment",
    align_folder="photo_folders",
    embed_inputs="input_embedding",
    export="exporting",
)
