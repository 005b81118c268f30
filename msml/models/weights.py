"""MSML's weight file: safetensors, with all that is needed to rebuild the network in its header."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import safetensors.torch
import torch
from pydantic import Field
from torch import Tensor

from msml.config import ModelConfig
from msml.config.section import Section, parse_section
from msml.errors import MSMLError
from msml.files import atomic_path
from msml.models.assembly import assemble, require_finite
from msml.models.backbones import build_backbone
from msml.models.backbones.graph import Graph, GraphBackbone
from msml.models.files.calibration import METADATA_KEY as CALIBRATION_KEY
from msml.models.files.calibration import Calibration, parse_calibration
from msml.models.files.interface import Interface
from msml.models.files.model_input import ChannelOrder
from msml.models.network import Network
from msml.models.preprocessing import InputSpec
from msml.models.spaces import inherited_space
from msml.plugins import is_plugin

FORMAT_VERSION = 2
# One key, because safetensors writes several in a random order.
METADATA_KEY = "msml"


class _Preprocessing(Section):
    size: int = Field(ge=1, le=1024)
    mean: tuple[float, ...]
    std: tuple[Annotated[float, Field(gt=0)], ...]
    channel_order: ChannelOrder = "RGB"


class Description(Section):
    format_version: int = Field(ge=1)
    model: ModelConfig
    preprocessing: _Preprocessing
    graph: Graph | None = None
    space: str | None = None
    interface: Interface | None = None


def check_threshold(threshold: object) -> float | None:
    if threshold is None:
        return None
    try:
        cosine = float(threshold)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        raise MSMLError(f"The threshold {threshold!r:.40} is not a number.") from None
    if not -1 <= cosine <= 1:
        hint = f" A squared distance of {cosine:g} is a cosine of {1 - cosine / 2:.3f}."
        raise MSMLError(
            f"The threshold is a cosine similarity, from -1 to 1, and {cosine:g} is not one."
            + (hint if 1 < cosine <= 4 else "")
        )
    return cosine


def describe_network(network: Network) -> dict[str, Any]:
    """Plain JSON values from which `rebuild_network` makes the same network."""
    description = Description(
        format_version=FORMAT_VERSION,
        model=network.config,
        preprocessing=_Preprocessing(**asdict(network.backbone.input)),
        graph=network.backbone.graph if isinstance(network.backbone, GraphBackbone) else None,
        space=inherited_space(network.backbone),
        interface=network.backbone.interface,
    )
    return description.model_dump(mode="json")


def parse_description(description: Mapping[str, Any]) -> Description:
    version = description.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise MSMLError(
            f"it is in weight format {version}, and this MSML reads up to format "
            f"{FORMAT_VERSION}. Upgrade MSML."
        )
    return parse_section(Description, description, "its description is damaged")


def rebuild_network(
    description: Mapping[str, Any], state_dict: Mapping[str, Tensor], *, backbone: str | None = None
) -> Network:
    """The described network on the CPU, in eval mode.

    A description can neither import code nor download: where it names a backbone that would,
    the caller must name it too, in `backbone`. Otherwise `backbone` is ignored.
    """
    described = parse_description(description)
    name = _permitted_backbone(described.model.backbone, backbone)
    config = described.model.model_copy(update={"backbone": name, "pretrained": False})
    spec = InputSpec(**described.preprocessing.model_dump())

    def build() -> Network:
        if len(spec.mean) != len(spec.std) or spec.channels not in (1, 3):
            raise MSMLError(f"its preprocessing, {spec}, is neither for colour nor for grey.")
        if described.graph is not None:
            return Network(config, GraphBackbone(described.graph, spec))
        built = build_backbone(config)
        if (spec.size, spec.channels) != (built.input.size, built.input.channels):
            raise MSMLError(f"its preprocessing, {spec}, does not fit {name}.")
        # A library may change a model's default scaling; these weights know only the saved one.
        built.input = spec
        return Network(config, built)

    network = assemble(build, state_dict, check_first=not is_plugin(name))
    network.backbone.space, network.backbone.interface = described.space, described.interface
    return network


def needs_permission(backbone: str) -> bool:
    """Whether building it imports a user's module, or makes timm fetch from a named place."""
    return any(mark in backbone.removeprefix("timm:") for mark in ":/")


def _permitted_backbone(saved: str, given: str | None) -> str:
    if not needs_permission(saved):
        return saved
    if given is None:
        raise MSMLError(
            f"it needs the backbone '{saved}', and a file may not import or fetch anything by "
            f"itself. If you trust that backbone, pass --backbone {saved} "
            f'(in Python, backbone="{saved}").'
        )
    return given


def save_weights(
    path: str | Path,
    network: Network,
    *,
    threshold: float | None = None,
    calibration: Calibration | None = None,
) -> None:
    """Write `network`, its cosine threshold and its calibration, or leave `path` as it was."""
    header = describe_network(network) | {"cosine_threshold": check_threshold(threshold)}
    if calibration is not None:
        header[CALIBRATION_KEY] = calibration.model_dump(mode="json")
        if threshold is None:
            header["cosine_threshold"] = calibration.threshold
    tensors = {
        name: tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, tensor in network.state_dict().items()
    }
    try:
        require_finite(tensors)
    except MSMLError as error:
        raise MSMLError(f"{path} was not written, because {error}") from None
    content = safetensors.torch.save(tensors, {METADATA_KEY: json.dumps(header, sort_keys=True)})
    with atomic_path(Path(path)) as partial:
        partial.write_bytes(content)


def parse_header(text: str) -> tuple[dict[str, Any], float | None]:
    """The description and the threshold that `save_weights` stored."""
    header = _header_values(text)
    header.pop(CALIBRATION_KEY, None)
    return header, check_threshold(header.pop("cosine_threshold", None))


def calibration_in_header(text: str) -> Calibration | None:
    return parse_calibration(_header_values(text).get(CALIBRATION_KEY))


def _header_values(text: str) -> dict[str, Any]:
    try:
        header = json.loads(text)
    except (ValueError, RecursionError):
        header = None
    if not isinstance(header, dict):
        raise MSMLError("its description is damaged. Copy the file again.")
    return header
