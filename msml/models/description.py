"""What a model file holds, for people and for `--json`."""

from collections.abc import Sequence
from typing import Any

from msml.errors import MSMLError
from msml.models.files.formats import find_model_file
from msml.models.files.model_input import ModelInput
from msml.models.files.opened import Model, OpenedModel, open_model
from msml.plugins import UntrustedBackboneError, needs_full_install


def describe_model(
    path: Model,
    *,
    model_input: str | None = None,
    backbone: str | None = None,
    trust: Sequence[str] = (),
) -> dict[str, Any]:
    """What `msml-inspect --json` says of a model, without its cost and how it can be hardened.

    The file is read whole, so a damaged one is refused. The arguments are as for `load_model`.

    Returns:
        JSON values, such as `model_input`, `embedding_size`, `embedding_space` and
        `cosine_threshold`. If the model needs a user's own classes that are not trusted, they are
        not imported: `own_parts` names them, and the rest is what the header says.

    Raises:
        MSMLError: If the model is missing or damaged.
    """
    model = path if isinstance(path, OpenedModel) else find_model_file(path)
    try:
        model = open_model(model, model_input=model_input, backbone=backbone, trust=trust)
    except UntrustedBackboneError as error:
        return {"file": str(model), "format": "safetensors"} | error.description
    facts = model.facts
    known: dict[str, Any] = {"file": str(model.file), "format": model.format}
    if facts.calibration:
        known["calibrated_far"] = facts.calibration.far
    known |= _describe_input(facts.model_input) | {
        "embedding_size": model.embedding_size,
        "embedding_space": facts.space,
        "segmentation": model.has_segmentation,
        "cosine_threshold": facts.threshold,
        **facts.provenance.described(),
    }
    if model.onnx is not None:
        return known | {"backbone": model.onnx.metadata.get("backbone")}
    network = model.network()
    known |= {
        "backbone": network.config.backbone,
        "input_size": network.backbone.input.size,
        "masking_stages": [int(stage) for stage in network.masking],
        "parameters": sum(parameter.numel() for parameter in network.parameters()),
    }
    if own_parts := network.config.parts_to_trust():
        known["own_parts"] = own_parts
    return known


def describe_network_of(model: OpenedModel) -> dict[str, Any]:
    """How a model can be hardened, and what one face costs. Finding either needs PyTorch."""
    try:
        with needs_full_install("Finding that out"):
            from msml.models.cost import count_cost
            from msml.models.hardening.support import hardening_support
    except MSMLError as error:
        return {"hardening": "unknown", "hardening_reason": str(error)}
    kind, reason, operator = hardening_support(model)
    found = {"hardening": kind or "no", "hardening_reason": reason, "hardening_operator": operator}
    description: dict[str, Any] = {key: value for key, value in found.items() if value}
    if model.onnx is not None and kind != "inside":
        return description
    cost = count_cost(model.network())
    return description | {
        "macs": cost["macs"],
        "parameters": cost["parameters"]["total"],
        "branch_parameters": cost["parameters"],
    }


def _describe_input(fed: ModelInput) -> dict[str, Any]:
    mean, std = (each[0] if len(set(each)) == 1 else list(each) for each in (fed.mean, fed.std))
    return {
        "model_input": fed.pixels,
        "input_size": fed.height,
        "input_width": fed.width,
        "layout": fed.layout,
        "pixel_mean": None if fed.per_image else mean,
        "pixel_std": None if fed.per_image else std,
        "scaling_source": fed.source,
        "channel_order": fed.channel_order if len(fed.mean) == 3 else "grey",
        "channel_order_source": fed.order_source,
    }
