"""An ONNX graph that is called exactly as another file is, and loads wherever that one does."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from msml.errors import MSMLError
from msml.inference.exporting.conversion import Fed, convert
from msml.models import Network
from msml.models.backbones.graph import GraphBackbone
from msml.models.files.interface import Port
from msml.models.files.probing import probe_faces
from msml.models.onnx import session as onnx_file
from msml.models.onnx.graph import read_graph
from msml.models.onnx.session import OnnxFile

_OLDEST_IR_FOR_OUR_OPSET = 8
_RESIZE_ATTRIBUTES = ("mode", "coordinate_transformation_mode", "nearest_mode")
_MIRRORING_SLICE = [[-1], [-(2**63)], [3], [-1]]  # Start, end, axis and step.
_KEEP_VALUES = {"Identity", "Cast", "Clip", "Reshape", "Flatten", "Squeeze", "Unsqueeze"}


def convert_like(network: Network, file: Path, original: OnnxFile) -> Any:
    """`original` is `file`, opened. The network is taken over."""
    theirs, interface = read_graph(file)[0], original.interface
    if original.embedding_size != network.backbone.embedding_size:
        raise MSMLError(
            f"{file} gives {original.embedding_size} numbers for a face, and this model "
            f"{network.backbone.embedding_size}, so one cannot replace the other. Leave out --like."
        )
    kinds = [_kind_of_output(port, original, theirs, file) for port in interface.outputs]
    if "mask" in kinds and network.segmentation is None:
        raise MSMLError(f"{file} also gives a mask, and this model has none. Leave out --like.")
    faces = probe_faces(2, interface.model_input.height)
    lengths = np.linalg.norm(original.run(faces)[0], axis=1)
    fed = Fed(network, interface.model_input, "mask" in kinds)
    module = _WithOutputs(fed, interface.outputs, kinds, np.allclose(lengths, 1, atol=1e-2))
    example = torch.from_numpy(interface.model_input.feed(faces).astype(interface.input.type))
    names = [port.name for port in interface.outputs]
    model = convert(module, example, interface.input.name, names, network.config.backbone)

    _mirror_by_index(model.graph)
    _simplify_resizing(model)
    _copy_outside(theirs, model)
    if network.reads_features and "mask" not in kinds:
        model.metadata_props.add(key=onnx_file.INNER_MASK_KEY, value=_inner_mask(model))
    return model


class _WithOutputs(nn.Module):
    def __init__(self, fed: Fed, ports: list[Port], kinds: list[str], is_unit: bool) -> None:
        super().__init__()
        self.fed, self._ports, self._kinds, self._is_unit = fed, ports, kinds, is_unit
        if isinstance(backbone := fed.network.backbone, GraphBackbone):
            _take_off_normalising(backbone)

    def forward(self, faces: Tensor) -> tuple[Tensor, ...]:
        embedding, *mask = self.fed(faces)
        length = embedding.square().sum(1, keepdim=True).sqrt()
        outputs = []
        for port, kind in zip(self._ports, self._kinds, strict=True):
            if kind == "mask":
                outputs.append(mask[0])
                continue
            value = length if kind == "length" else embedding
            if kind == "embedding" and self._is_unit:
                value = value / length
            outputs.append(_shaped(value, port).to(getattr(torch, port.type)))
        return tuple(outputs)


class _Dividend(nn.Module):
    def forward(self, dividend: Tensor, _: Tensor) -> Tensor:
        return dividend


def _take_off_normalising(backbone: GraphBackbone) -> None:
    """If it ends by scaling to unit length, leave that out, since the length may be an output."""
    described = backbone.graph.layers
    if described[-1].kind == "div" and any(layer.kind == "length" for layer in described[-4:]):
        backbone.layers[-1] = _Dividend()


def _shaped(rows: Tensor, port: Port) -> Tensor:
    """Rows (N, D) with the port's further axes of size 1, or (N,) for a port of one axis."""
    if port.shape is None or len(port.shape) == 2:
        return rows
    sizes = [1 if size == 1 else rows.shape[1] for size in port.shape[1:]]
    return rows.reshape(-1, *sizes)


def _kind_of_output(port: Port, original: OnnxFile, theirs: Any, file: Path) -> str:
    if port.name == original.interface.embedding:
        return "embedding"
    if port.name == onnx_file.MASK_OUTPUT and original.has_mask:
        return "mask"
    makers = {name: node for node in theirs.graph.node for name in node.output}
    node = makers.get(port.name)
    while node is not None and node.op_type in _KEEP_VALUES:
        node = makers.get(node.input[0])
    if node is None or node.op_type not in ("ReduceL2", "Sqrt"):
        raise MSMLError(
            f"The output '{port.name}' of {file} is neither the embedding nor its length, so no "
            "other model can give it. Remove that output, or export without --like."
        )
    return "length"


def _mirror_by_index(graph: Any) -> None:
    """OpenCV 4 misreads a Slice that runs backwards, which is how a mirrored map is exported."""
    from onnx import helper, numpy_helper

    shapes = {value.name: value.type.tensor_type.shape.dim for value in graph.value_info}
    constants = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type != "Slice" or not set(node.input[1:]) <= constants.keys():
            continue
        bounds = [numpy_helper.to_array(constants[name]).tolist() for name in node.input[1:]]
        if bounds == _MIRRORING_SLICE:
            columns = np.arange(shapes[node.output[0]][3].dim_value, dtype=np.int64)[::-1].copy()
            graph.initializer.append(numpy_helper.from_array(columns, f"{node.name}_columns"))
            node.op_type, node.input[1:] = "Gather", [f"{node.name}_columns"]
            node.attribute.append(helper.make_attribute("axis", 3))


def _simplify_resizing(model: Any) -> None:
    """OpenCV 4 knows Resize only with constant scales and its oldest attributes."""
    from onnx import numpy_helper
    from onnxscript.optimizer import remove_unused_nodes

    graph = model.graph
    sides = {
        value.name: [axis.dim_value for axis in value.type.tensor_type.shape.dim[2:]]
        for value in (*graph.input, *graph.value_info, *graph.output)
    }
    for node in graph.node:
        if node.op_type == "Resize":
            before, after = sides[node.input[0]], sides[node.output[0]]
            ratios = np.divide(after, before).astype(np.float32)
            # Sizes are rounded down, so a ratio must not be rounded down too.
            ratios = np.where(
                ratios.astype(float) * before < after, np.nextafter(ratios, 1e9), ratios
            )
            scales = np.array([1, 1, *ratios], np.float32)
            graph.initializer.append(numpy_helper.from_array(scales, f"{node.name}_scales"))
            node.input[1:] = ["", f"{node.name}_scales"]
            for attribute in [a for a in node.attribute if a.name not in _RESIZE_ATTRIBUTES]:
                node.attribute.remove(attribute)
    remove_unused_nodes(model)


def _copy_outside(theirs: Any, model: Any) -> None:
    """Everything that a caller can see, but for the metadata."""
    graph = model.graph
    graph.input[0].CopyFrom(theirs.graph.input[0])
    for ours, output in zip(graph.output, theirs.graph.output, strict=True):
        ours.CopyFrom(output)
    # Inner shapes name a batch axis that the original's may not have.
    graph.ClearField("value_info")
    for part in (graph, *graph.initializer):
        part.ClearField("metadata_props")
    model.ir_version = _OLDEST_IR_FOR_OUR_OPSET
    model.doc_string, model.domain = theirs.doc_string, theirs.domain
    model.model_version, graph.name = theirs.model_version, theirs.graph.name or graph.name
    # InsightFace feeds raw pixels to a file with such names among its first nodes.
    first = [node.name for node in theirs.graph.node[:8]]
    marks = (("Sub", "_minus"), ("Mul", "_mul"))
    if all(any(name.startswith(either) for name in first) for either in marks):
        for node, (mark, _) in zip(graph.node, marks, strict=False):
            node.name = f"{mark}_for_insightface_{node.name}"


def _inner_mask(model: Any) -> str:
    """The probabilities of cover on which the repairs work."""
    nodes = model.graph.node
    [logit] = [
        node.output[0]
        for node in nodes
        if node.op_type == "Conv" and node.input[1].endswith("segmentation.logit.weight")
    ]
    return next(n.output[0] for n in nodes if n.op_type == "Sigmoid" and n.input[0] == logit)
