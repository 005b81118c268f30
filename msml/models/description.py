"""What a model file holds, for people and for `--json`."""

from pathlib import Path
from typing import Any

from msml.models.formats import file_format, find_model_file, looks_like_model, name_in_errors
from msml.models.importers.onnx_file import OnnxFile
from msml.models.importers.tensors import read_safetensors
from msml.models.loading import load_model
from msml.models.weights import METADATA_KEY, needs_permission, parse_description, parse_header

__all__ = ["describe_model", "looks_like_model"]


def describe_model(path: str | Path) -> dict[str, Any]:
    """Loads the whole model, so that a damaged one is refused, but never a user's backbone."""
    file = find_model_file(path)
    kind = file_format(file)
    known: dict[str, Any] = {"file": str(file), "format": kind}
    with name_in_errors(file):
        if kind == "onnx":
            return known | _describe_onnx(OnnxFile(file))
        if kind == "safetensors" and (header := _describe_without_backbone(file)):
            return known | header
    network, threshold = load_model(file)
    return known | {
        "backbone": network.config.backbone,
        "input_size": network.backbone.input.size,
        "embedding_size": network.backbone.embedding_size,
        "segmentation": network.segmentation is not None,
        "masking_stages": [int(stage) for stage in network.masking],
        "parameters": sum(parameter.numel() for parameter in network.parameters()),
        "cosine_threshold": threshold,
    }


def _describe_without_backbone(file: Path) -> dict[str, Any] | None:
    """What the header says, if the file needs a backbone that only its user may permit."""
    _, metadata = read_safetensors(file)
    if METADATA_KEY not in metadata:
        return None
    description, threshold = parse_header(metadata[METADATA_KEY])
    described = parse_description(description)
    if not needs_permission(described.model.backbone):
        return None
    return {
        "backbone": described.model.backbone,
        "input_size": described.preprocessing.size,
        "segmentation": described.model.segmentation.enabled,
        "cosine_threshold": threshold,
    }


def _describe_onnx(model: OnnxFile) -> dict[str, Any]:
    return {
        "backbone": model.metadata.get("backbone"),
        "input_size": model.model_input.height,
        "pixel_mean": model.model_input.mean[0],
        "pixel_std": model.model_input.std[0],
        "embedding_size": model.embedding_size,
        "segmentation": model.has_mask,
        "cosine_threshold": model.threshold,
    }
