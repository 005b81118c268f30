"""A re-aligner in front of a recogniser's own ONNX nodes, for a graph that is not rebuilt."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from onnx import compose, helper, numpy_helper, version_converter
from torch import Tensor, nn

from msml.errors import MSMLError
from msml.inference.exporting.conversion import convert, with_edges_repeated
from msml.inference.exporting.drop_in import name_for_insightface, warn_of_lost_calibration
from msml.inference.exporting.onnx_file import OnnxModel, check_faces, require_within
from msml.models.files.model_input import ModelInput
from msml.models.files.opening import OpenedModel
from msml.models.hardening.realigner import Realigner
from msml.models.onnx.runtime import open_session
from msml.models.onnx.session import MASKING_KEY, OnnxFile
from msml.models.preprocessing import InputSpec

_PREFIX, _REALIGNED = "msml_", "realigned"
_OLDEST_OPSET, _IR_FOR_OLDEST_OPSET, _FIRST_OPSET_WITH_ALLOWZERO = 11, 6, 14
# As shares of the pixels' range, and of the embedding's largest number.
_PIXEL_TOLERANCE, _ROUNDED_PIXEL_TOLERANCE, _EMBEDDING_TOLERANCE = 5e-4, 5e-3, 5e-3


def write_around(output: Path, original: OpenedModel, weights: Mapping[str, Tensor]) -> None:
    """Write a drop-in for the ONNX file `original`, with a re-aligner that has `weights`."""
    theirs = original.onnx
    assert theirs is not None
    fed, port = theirs.model_input, theirs.interface.input
    module = _Front(fed, weights).eval()
    faces = check_faces(fed.height)
    images = fed.feed(faces).astype(port.type)
    front = convert(module, torch.from_numpy(images), "given", [_REALIGNED], "the re-aligner")
    [realigned] = open_session(front).run(None, {"given": images})
    with torch.no_grad():
        expected = module(torch.from_numpy(images)).numpy()
    error = np.abs(realigned.astype(float) - expected).max() / np.ptp(images.astype(float))
    is_rounded = port.type in ("uint8", "float16")
    require_within("pixels", error, _ROUNDED_PIXEL_TOLERANCE if is_rounded else _PIXEL_TOLERANCE)

    facts = replace(original.facts, calibration=None)
    hardened = OnnxModel(_joined(front, theirs.graph), facts)
    # In two steps, since a graph that computes in 8 bits magnifies the slightest difference.
    found, wanted = hardened.opened().run(faces)[0], _embed(theirs, realigned)
    error = np.abs(found - wanted).max() / np.abs(wanted).max()
    require_within("embeddings", error, _EMBEDDING_TOLERANCE)
    warn_of_lost_calibration(original, facts)
    hardened.write(output, "msml-harden")


class _Front(nn.Module):
    """Takes what the original is fed, and gives it in the same form."""

    def __init__(self, fed: ModelInput, weights: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._fed = fed
        spec = InputSpec(fed.height, fed.mean, fed.std, fed.channel_order, fed.per_image)
        self.realigner = Realigner(spec)
        self.realigner.load_state_dict(weights)

    def forward(self, faces: Tensor) -> Tensor:
        fed, images = self._fed, faces.float()
        images = images.permute(0, 3, 1, 2) if fed.layout == "NHWC" else images
        images = self.realigner(with_edges_repeated(images)).images
        if fed.width < fed.height:
            images = images.narrow(3, (fed.height - fed.width) // 2, fed.width)
        if faces.dtype == torch.uint8:
            images = (images + 0.5).clamp(0.0, 255.0)
        return (images.permute(0, 2, 3, 1) if fed.layout == "NHWC" else images).to(faces.dtype)


def _embed(file: OnnxFile, images: np.ndarray) -> np.ndarray:
    port, session = file.interface.input, open_session(file.graph)
    batch = port.shape[0] if port.shape and isinstance(port.shape[0], int) else 1
    feeds = [{port.name: image[None].repeat(batch, 0)} for image in images]
    return np.stack([session.run([file.interface.embedding], x)[0][0].ravel() for x in feeds])


def _joined(front: Any, original: Any) -> Any:
    model, front = copy.deepcopy(original), compose.add_prefix(front, _PREFIX).graph
    opset = max(each.version for each in model.opset_import if each.domain in ("", "ai.onnx"))
    if opset < _OLDEST_OPSET:
        try:
            model = version_converter.convert_version(model, _OLDEST_OPSET)
        except (RuntimeError, version_converter.ConvertError) as error:
            raise MSMLError(
                f"The original is at opset {opset}, and cannot be brought to opset "
                f"{_OLDEST_OPSET} ({error!s:.200}). Export it again at a later one."
            ) from None
    if opset < _FIRST_OPSET_WITH_ALLOWZERO:
        _in_early_forms(front)
    graph, name = model.graph, model.graph.input[0].name
    _reconnect(graph, name, front.output[0].name)
    _reconnect(front, front.input[0].name, name)
    graph.initializer.extend(front.initializer)
    for place, node in enumerate(front.node):
        graph.node.insert(place, node)
    name_for_insightface(graph, original.graph)
    model.ir_version = max(model.ir_version, _IR_FOR_OLDEST_OPSET)
    entries = {each.key: each.value for each in original.metadata_props}
    helper.set_model_props(model, entries | {MASKING_KEY: "around"})
    return model


def _in_early_forms(graph: Any) -> None:
    region = numpy_helper.from_array(np.empty(0, np.float32), f"{_PREFIX}region")
    for node in graph.node:
        if node.op_type == "Reshape":
            node.ClearField("attribute")
        elif node.op_type == "Resize":
            node.input[1] = region.name
    if any(region.name in node.input for node in graph.node):
        graph.initializer.append(region)


def _reconnect(graph: Any, old: str, new: str) -> None:
    for node in graph.node:
        if old in node.input:
            node.input[:] = [new if name == old else name for name in node.input]
        for attribute in node.attribute:
            _reconnect(attribute.g, old, new)
