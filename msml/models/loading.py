"""Any model that a user may name, as a network that can be run or trained."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from msml.errors import MSMLError
from msml.models.files.calibration import Calibration, calibration_from_metadata
from msml.models.files.formats import file_format, find_model_file, name_in_errors
from msml.models.files.interface import Interface
from msml.models.files.model_input import Declaration, overrule, parse_declaration
from msml.models.files.scaling_check import check_scaling
from msml.models.importers.checkpoints import import_checkpoint
from msml.models.importers.tensors import (
    read_checkpoint,
    read_safetensors,
    read_safetensors_metadata,
)
from msml.models.network import Network
from msml.models.onnx.graph import read_graph
from msml.models.onnx.rebuild import rebuild_onnx
from msml.models.onnx.session import OnnxFile
from msml.models.preprocessing import Preprocess
from msml.models.spaces import keep_space_until_trained, space_of
from msml.models.weights import METADATA_KEY, calibration_in_header, parse_header, rebuild_network


class LoadedModel(NamedTuple):
    network: Network
    """On the CPU, in float32 and in eval mode."""
    threshold: float | None
    """The cosine above which two faces count as one person, if the file holds one."""


def load_model(
    path: str | Path, *, backbone: str | None = None, model_input: str | None = None
) -> LoadedModel:
    """`backbone` permits the `module:Class` that a weight file may need.

    `model_input` declares what the model is fed, such as `imagenet` or `unit,bgr`.
    """
    declaration, file = parse_declaration(model_input), find_model_file(path)
    kind = file_format(file)
    with name_in_errors(file):
        if kind == "onnx":
            original = open_onnx(file, model_input=model_input)
            loaded = LoadedModel(rebuild_onnx(file, original), original.threshold)
        else:
            loaded = _load_tensors(file, kind, backbone)
            if declaration:
                _declare(loaded.network, declaration, file)
    keep_space_until_trained(loaded.network)
    return loaded


def open_onnx(
    file: Path, device: torch.device | None = None, model_input: str | None = None
) -> OnnxFile:
    """The file in onnxruntime, unless its assumed pixel scaling proves wrong."""
    model = OnnxFile(file, device, model_input)
    check_scaling(file, model)
    return model


def read_interface(path: str | Path, *, model_input: str | None = None) -> Interface:
    """How an ONNX recogniser is called."""
    file = find_model_file(path)
    if file_format(file) != "onnx":
        raise MSMLError(f"{file} is no ONNX file, so it has no inputs and outputs to match.")
    with name_in_errors(file):
        return open_onnx(file, model_input=model_input).interface


def read_calibration(path: str | Path) -> Calibration | None:
    """What `msml-calibrate` stored in a model, if anything."""
    file = find_model_file(path)
    kind = file_format(file)
    with name_in_errors(file):
        if kind == "onnx":
            entries = read_graph(file)[0].metadata_props
            return calibration_from_metadata({each.key: each.value for each in entries})
        metadata = read_safetensors_metadata(file) if kind == "safetensors" else {}
        return calibration_in_header(metadata.get(METADATA_KEY, "{}"))


def _load_tensors(file: Path, kind: str, backbone: str | None) -> LoadedModel:
    tensors, metadata = (read_checkpoint(file), {}) if kind == "pytorch" else read_safetensors(file)
    if METADATA_KEY in metadata:
        description, threshold = parse_header(metadata[METADATA_KEY])
        return LoadedModel(rebuild_network(description, tensors, backbone=backbone), threshold)
    network = import_checkpoint(file, tensors)
    vars(network.backbone).setdefault("input_source", "assumed")  # Unless the importer knew.
    return LoadedModel(network, None)


def _declare(network: Network, declaration: Declaration, file: Path) -> None:
    backbone = network.backbone
    old, spec = backbone.model_input, backbone.input
    new = overrule(old, declaration, file)
    if (new.height, new.width, new.layout) != (old.height, old.width, old.layout):
        raise MSMLError(f"its input is {old.height}x{old.width} {old.layout}, and not as declared.")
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
    )
    network.preprocess = Preprocess(backbone.input).eval()
    backbone.space = backbone.space and space_of(backbone.space, new)
