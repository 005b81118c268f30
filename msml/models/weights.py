"""MSML's weight file: safetensors, with all that is needed to rebuild the network in its header.

Also here are `assemble`, which puts any file's tensors into a network, and a network's embedding
space. Embeddings may be compared only if their models have the same space.
"""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import safetensors.torch
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from msml.config import ModelConfig
from msml.config.section import Section, parse_section
from msml.errors import MSMLError
from msml.files import write_file
from msml.models.backbones import Backbone, build_backbone
from msml.models.backbones.graph import Graph, GraphBackbone
from msml.models.files.calibration import Calibration
from msml.models.files.facts import (
    HEADER_KEYS,
    METADATA_KEY,
    THRESHOLD_KEY,
    Interface,
    ModelFacts,
    check_threshold,
    hash_arrays,
    provenance_in_header,
    space_of,
)
from msml.models.files.model_input import ChannelOrder, ModelInput, Source
from msml.models.network import Network
from msml.models.preprocessing import InputSpec, Preprocess
from msml.plugins import UntrustedBackboneError, is_plugin

FORMAT_VERSION = 4

_RANDOM_FILLS = {"normal_", "uniform_", "kaiming_uniform_"}
_SAMPLED_NUMBERS = 64


class _Preprocessing(Section):
    size: int = Field(ge=1, le=1024)
    mean: tuple[float, ...]
    std: tuple[Annotated[float, Field(gt=0)], ...]
    channel_order: ChannelOrder = "RGB"
    per_image: bool = False


class _Description(Section):
    format_version: int = Field(ge=1)
    model: ModelConfig
    preprocessing: _Preprocessing
    graph: Graph | None = None
    space: str | None = None
    interface: Interface | None = None
    input_source: Source = "metadata"


def save_weights(
    path: str | Path,
    network: Network,
    *,
    threshold: float | None = None,
    calibration: Calibration | None = None,
) -> None:
    """Write a weight file, from which `load_model` rebuilds the network.

    Args:
        path: The `.safetensors` file. On any failure it stays as it was.
        network: It may be on any device, and is not changed.
        threshold: The cosine above which two faces count as one person.
        calibration: Thresholds that were fitted in this network's embedding space.

    Raises:
        MSMLError: If a weight is not finite, the threshold is no cosine, the calibration is
            another model's, or the file cannot be written.
    """
    facts = ModelFacts(network.backbone.model_input, embedding_space(network))
    if calibration is not None:
        facts = facts.with_calibration(calibration)
    if threshold is not None:
        facts = replace(facts, threshold=check_threshold(threshold))
    write_weights(path, network, facts)


def write_weights(
    path: str | Path, network: Network, facts: ModelFacts, written_by: str | None = None
) -> None:
    """Write a weight file. Its input and space are the network's, and the rest is from `facts`."""
    header = describe_network(network) | facts.as_header(written_by)
    tensors = {
        name: tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, tensor in network.state_dict().items()
    }
    try:
        _require_finite(tensors)
    except MSMLError as error:
        raise MSMLError(f"{path} was not written, because {error}") from None
    content = safetensors.torch.save(tensors, {METADATA_KEY: json.dumps(header, sort_keys=True)})
    write_file(path, content)


def read_network(
    header_text: str, tensors: Mapping[str, Tensor], backbone: str | None, trust: Sequence[str]
) -> tuple[Network, dict[str, Any]]:
    """A weight file's network, and the entries of its header that hold its facts."""
    try:
        description = json.loads(header_text)
    except (ValueError, RecursionError):
        description = None
    if not isinstance(description, dict):
        raise MSMLError("its description is damaged. Copy the file again.")
    header = {key: description.pop(key) for key in HEADER_KEYS if key in description}
    try:
        return rebuild_network(description, tensors, backbone=backbone, trust=trust), header
    except UntrustedBackboneError as error:
        error.description[THRESHOLD_KEY] = check_threshold(header.get(THRESHOLD_KEY))
        error.description |= provenance_in_header(header).described()
        raise


def describe_network(network: Network) -> dict[str, Any]:
    """Plain JSON values from which `rebuild_network` makes the same network."""
    space = _inherited_space(network.backbone)
    is_guess = space is not None and network.backbone.input_source == "assumed"
    description = _Description(
        format_version=FORMAT_VERSION,
        model=network.config,
        preprocessing=_Preprocessing(**asdict(network.backbone.input)),
        graph=network.backbone.graph if isinstance(network.backbone, GraphBackbone) else None,
        space=space,
        interface=network.backbone.interface,
        input_source="assumed" if is_guess else "metadata",  # Training makes a guess true.
    )
    return description.model_dump(mode="json")


def rebuild_network(
    description: Mapping[str, Any],
    state_dict: Mapping[str, Tensor],
    *,
    backbone: str | None = None,
    trust: Sequence[str] = (),
) -> Network:
    """The described network on the CPU, in eval mode.

    A description can neither import code nor download: where it names a part that would, the
    caller must name it too, in `trust`. If that part is the backbone, `backbone` may stand in.
    """
    version = description.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise MSMLError(
            f"it is in weight format {version}, and this MSML reads up to format "
            f"{FORMAT_VERSION}. Upgrade MSML."
        )
    described = parse_section(_Description, description, "its description is damaged")
    config = _permitted(described, backbone, trust)
    spec = InputSpec(**described.preprocessing.model_dump())

    def build() -> Network:
        if len(spec.mean) != len(spec.std) or spec.channels not in (1, 3):
            raise MSMLError(f"its preprocessing, {spec}, is neither for colour nor for grey.")
        if described.graph is not None:
            return Network(config, GraphBackbone(described.graph, spec))
        built = build_backbone(config)
        if (spec.size, spec.channels) != (built.input.size, built.input.channels):
            raise MSMLError(f"its preprocessing, {spec}, does not fit {config.backbone}.")
        # A library may change a model's default scaling; these weights know only the saved one.
        built.input = spec
        return Network(config, built)

    # A user's code may not be able to build a network without memory.
    check_first = not any(map(is_plugin, config.parts_to_trust()))
    network = assemble(build, state_dict, check_first=check_first)
    network.backbone.space, network.backbone.interface = described.space, described.interface
    network.backbone.input_source = described.input_source
    return network


def _permitted(described: _Description, backbone: str | None, trust: Sequence[str]) -> ModelConfig:
    """The config to build, if the caller trusts each of the user's own parts that it names."""
    config = described.model.model_copy(update={"pretrained": False})
    trusted = {backbone, *([trust] if isinstance(trust, str) else trust)}
    if backbone and config.backbone in set(config.parts_to_trust()) - trusted:
        config.backbone = backbone
    if needed := [name for name in config.parts_to_trust() if name not in trusted]:
        known = {"backbone": config.backbone, "input_size": described.preprocessing.size}
        known |= {"segmentation": config.segmentation.enabled, "own_parts": config.parts_to_trust()}
        raise UntrustedBackboneError(needed, known)
    return config


def assemble(
    build: Callable[[], Network],
    tensors: Mapping[str, Tensor],
    *,
    name_in_file: Callable[[str], str] = str,
    check_first: bool = True,
) -> Network:
    """`build()` holding `tensors`, in eval mode.

    `name_in_file` turns our state-dict keys into the file's. `check_first` compares the tensors
    with a copy that takes no memory, so that a small file cannot ask for a huge network.
    """
    with torch.random.fork_rng(devices=[]), _LeaveParametersEmpty():
        if check_first:
            with torch.device("meta"):
                empty = build()
            _match(empty, tensors, name_in_file)
        network = build()
    network.load_state_dict(_match(network, tensors, name_in_file))
    _require_finite(network.state_dict())
    return network.eval()


def _require_finite(tensors: Mapping[str, Tensor]) -> None:
    not_finite = [name for name, tensor in tensors.items() if not tensor.isfinite().all()]
    if not_finite:
        raise MSMLError(f"some weights are NaN or infinite: {_first_few(not_finite)}.")


def _match(
    network: Network, tensors: Mapping[str, Tensor], name_in_file: Callable[[str], str]
) -> dict[str, Tensor]:
    """The network's state dict with `tensors` in it. All of them have to fit."""
    state = network.state_dict()
    names = {key: name_in_file(key) for key in state}
    missing, misshapen = [], []
    for key, name in names.items():
        if name not in tensors:
            # BN's step counter changes no output, and converters often drop it.
            if not key.endswith("num_batches_tracked"):
                missing.append(name)
        elif tensors[name].shape != state[key].shape:
            misshapen.append(f"{name} is {[*tensors[name].shape]}, not {[*state[key].shape]}")
        else:
            state[key] = tensors[name]
    unknown = sorted(set(tensors) - set(names.values()))
    faults = {"Missing": missing, "Wrong shape": misshapen, "Not part of it": unknown}
    if any(faults.values()):
        lines = [f"\n  {fault}: {_first_few(found)}" for fault, found in faults.items() if found]
        raise MSMLError(f"the weights do not fit {network.config.backbone}.{''.join(lines)}")
    return state


def _first_few(names: Sequence[str]) -> str:
    return "; ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


class _LeaveParametersEmpty(TorchFunctionMode):
    """Skips drawing weights that are about to be overwritten, which is most of a load's time."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") in _RANDOM_FILLS:
            tensor = args[0] if args else kwargs.get("tensor")
            if isinstance(tensor, nn.Parameter):
                return tensor
        return func(*args, **kwargs)


# Embedding spaces


def embedding_space(network: Network) -> str:
    """The space that the network has inherited, or else a hash of its weights."""
    backbone = network.backbone
    return _inherited_space(backbone) or space_of(
        hash_arrays(_weights(network)), backbone.model_input
    )


def _inherited_space(backbone: Backbone) -> str | None:
    is_unchanged = backbone.loaded_weights in (None, _fingerprint(backbone))
    return backbone.space if is_unchanged else None


def keep_space(network: Network) -> None:
    """Let a network keep its present embedding space through training, as hardening does.

    Call it before training, and only if a loss holds the embeddings to the original's. Weights
    that are saved afterwards then count as comparable with the original and its galleries.
    """
    network.backbone.space, network.backbone.loaded_weights = embedding_space(network), None


def keep_space_until_trained(network: Network) -> None:
    """Let a loaded network keep its space for as long as its backbone is not changed."""
    keep_space(network)
    network.backbone.loaded_weights = _fingerprint(network.backbone)


def _fingerprint(backbone: Backbone) -> str:
    """A hash of each tensor's first numbers, which is enough to show any training."""
    return hash_arrays(_weights(backbone, _SAMPLED_NUMBERS))


def _weights(module: nn.Module, most: int | None = None) -> Iterable[np.ndarray]:
    for _, tensor in sorted(module.state_dict().items()):
        if tensor.is_floating_point():
            yield tensor.flatten()[:most].float().cpu().numpy()


def change_input(network: Network, new: ModelInput) -> None:
    """Make `network` scale its pixels as `new` says. Other pixels give it another space."""
    backbone = network.backbone
    old, spec = backbone.model_input, backbone.input
    if "declared" in (new.source, new.order_source):
        backbone.input_source = "declared"
    if backbone.interface is not None:
        backbone.interface = backbone.interface.model_copy(update={"model_input": new})
    if new.has_pixels_of(old):
        return
    # A rebuilt graph's own scaling and channel swap are part of `spec`, and have to stay.
    swaps = old.channel_order != spec.channel_order
    step = -1 if swaps else 1
    gain = np.divide(new.std, old.std)[::step]
    mean = np.array(new.mean[::step]) + np.subtract(spec.mean, old.mean[::step]) * gain
    backbone.input = replace(
        spec,
        mean=tuple(mean.tolist()),
        std=tuple((gain * spec.std).tolist()),
        channel_order="BGR" if (new.channel_order == "BGR") != swaps else "RGB",
        per_image=new.per_image,
    )
    network.preprocess = Preprocess(backbone.input).eval()
    backbone.space = backbone.space and space_of(backbone.space, new)
