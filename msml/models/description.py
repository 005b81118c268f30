"""What a model file holds, for people and for `--json`."""

from pathlib import Path
from typing import Any

from msml.errors import MSMLError
from msml.models.files.formats import file_format, find_model_file, looks_like_model, name_in_errors
from msml.models.files.model_input import ModelInput
from msml.models.files.scaling_check import check_scaling
from msml.models.importers.tensors import read_safetensors
from msml.models.loading import load_model, read_calibration
from msml.models.onnx.session import OnnxFile
from msml.models.spaces import embedding_space
from msml.models.weights import METADATA_KEY, needs_permission, parse_description, parse_header

__all__ = ["describe_model", "looks_like_model"]


def describe_model(
    path: str | Path, *, model_input: str | None = None, backbone: str | None = None
) -> dict[str, Any]:
    """Loads the whole model, so that a damaged one is refused.

    A user's backbone is loaded only if `backbone` permits it. Where the assumed pixel scaling
    proves wrong, `input_fault` says so.
    """
    file = find_model_file(path)
    kind = file_format(file)
    known: dict[str, Any] = {"file": str(file), "format": kind}
    if calibration := read_calibration(file):
        known["calibrated_far"] = calibration.far
    with name_in_errors(file):
        if kind == "onnx":
            return known | _describe_onnx(file, OnnxFile(file, model_input=model_input))
        if kind == "safetensors" and not backbone and (header := _describe_without_backbone(file)):
            return known | header
    network, threshold = load_model(file, backbone=backbone, model_input=model_input)
    return known | {
        "backbone": network.config.backbone,
        **_describe_input(network.backbone.model_input),
        "input_size": network.backbone.input.size,
        "embedding_size": network.backbone.embedding_size,
        "embedding_space": embedding_space(network),
        "segmentation": network.segmentation is not None,
        "masking_stages": [int(stage) for stage in network.masking],
        "parameters": sum(parameter.numel() for parameter in network.parameters()),
        "cosine_threshold": threshold,
    }


def read_model_input(
    file: Path, *, model_input: str | None = None, backbone: str | None = None
) -> tuple[ModelInput, bool]:
    """What the model would be fed, rightly or not, and whether it can take only bytes."""
    if file_format(file) != "onnx":
        network, _ = load_model(file, backbone=backbone, model_input=model_input)
        return network.backbone.model_input, False
    with name_in_errors(file):
        interface = OnnxFile(file, model_input=model_input).interface
    return interface.model_input, interface.input.type == "uint8"


def _describe_input(fed: ModelInput) -> dict[str, Any]:
    mean, std = (each[0] if len(set(each)) == 1 else list(each) for each in (fed.mean, fed.std))
    return {
        "model_input": fed.pixels,
        "input_size": fed.height,
        "input_width": fed.width,
        "layout": fed.layout,
        "pixel_mean": mean,
        "pixel_std": std,
        "scaling_source": fed.source,
        "channel_order": fed.channel_order if len(fed.mean) == 3 else "grey",
        "channel_order_source": fed.order_source,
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


def _describe_onnx(file: Path, model: OnnxFile) -> dict[str, Any]:
    description = {
        "backbone": model.metadata.get("backbone"),
        **_describe_input(model.model_input),
        "embedding_size": model.embedding_size,
        "embedding_space": model.space,
        "segmentation": model.has_mask,
        "cosine_threshold": model.threshold,
    }
    try:
        check_scaling(file, model)
    except MSMLError as error:
        description["input_fault"] = str(error)
    return description
