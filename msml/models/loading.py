"""Any model that a user may name, as a network that can be run or trained."""

from pathlib import Path
from typing import NamedTuple

from msml.models.formats import file_format, find_model_file, naming
from msml.models.importers.checkpoints import import_checkpoint
from msml.models.importers.onnx_rebuild import rebuild_onnx
from msml.models.importers.tensors import read_checkpoint, read_safetensors
from msml.models.network import Network
from msml.models.weights import METADATA_KEY, parse_header, rebuild_network


class LoadedModel(NamedTuple):
    network: Network
    """On the CPU, in float32 and in eval mode."""
    threshold: float | None
    """The cosine above which two faces count as one person, if the file holds one."""


def load_model(path: str | Path, *, backbone: str | None = None) -> LoadedModel:
    """`backbone` permits the `module:Class` that a weight file may need."""
    file = find_model_file(path)
    kind = file_format(file)
    with naming(file):
        if kind == "onnx":
            return LoadedModel(*rebuild_onnx(file))
        if kind == "pytorch":
            return LoadedModel(import_checkpoint(file, read_checkpoint(file)), None)
        tensors, metadata = read_safetensors(file)
        if METADATA_KEY not in metadata:
            return LoadedModel(import_checkpoint(file, tensors), None)
        description, threshold = parse_header(metadata[METADATA_KEY])
        return LoadedModel(rebuild_network(description, tensors, backbone=backbone), threshold)
