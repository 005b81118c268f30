"""What a model file holds, for people and for `--json`."""

from pathlib import Path
from typing import Any

from msml.models.formats import file_format, find_model_file, looks_like_model, naming
from msml.models.importers.onnx_file import OnnxFile
from msml.models.loading import load_model

__all__ = ["describe_model", "looks_like_model"]


def describe_model(path: str | Path, *, backbone: str | None = None) -> dict[str, Any]:
    """Loads the whole model, so a damaged one is refused."""
    file = find_model_file(path)
    kind = file_format(file)
    if kind == "onnx":
        with naming(file):
            return {"file": str(file), "format": kind} | _describe_onnx(OnnxFile(file))
    network, threshold = load_model(file, backbone=backbone)
    return {
        "file": str(file),
        "format": kind,
        "backbone": network.config.backbone,
        "input_size": network.backbone.input.size,
        "embedding_size": network.backbone.embedding_size,
        "segmentation": network.segmentation is not None,
        "masking_stages": [int(stage) for stage in network.masking],
        "parameters": sum(parameter.numel() for parameter in network.parameters()),
        "cosine_threshold": threshold,
    }


def _describe_onnx(model: OnnxFile) -> dict[str, Any]:
    return {
        "backbone": model.metadata.get("backbone"),
        "input_size": model.input.size,
        "pixel_mean": model.input.mean[0],
        "pixel_std": model.input.std[0],
        "embedding_size": model.embedding_size,
        "segmentation": model.has_mask,
        "cosine_threshold": model.threshold,
    }
