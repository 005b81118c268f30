"""Training sets, pair files, and the loader that turns a set into batches."""

from typing import TYPE_CHECKING

from msml.data.covering import occlude_files
from msml.data.faces import FaceSet
from msml.data.inputs import open_inputs
from msml.data.inspection import inspect_data
from msml.data.packing import pack, pack_folders
from msml.data.pairs import load_pairs
from msml.data.sources import open_faces
from msml.lazy import import_on_first_use

if TYPE_CHECKING:
    from msml.data.loader import Loader

__all__ = [
    "FaceSet",
    "Loader",
    "inspect_data",
    "load_pairs",
    "occlude_files",
    "open_faces",
    "open_inputs",
    "pack",
    "pack_folders",
]
__getattr__ = import_on_first_use(__name__, Loader="loader")
