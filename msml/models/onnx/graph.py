"""Reading an ONNX file's graph, and mending the faults that converters leave in it."""

from pathlib import Path
from typing import Any

import numpy as np

from msml.errors import MSMLError
from msml.models.files.interface import Port
from msml.plugins import require_extra

_FIRST_IR_WITH_UNLISTED_WEIGHTS = 4
_KEEP_PIXEL_VALUES = {"Cast", "Identity", "QuantizeLinear", "DequantizeLinear"}
_MOVE_PIXELS = {"Resize", "Transpose", "Gather", "Slice", "Split", "Concat", "Pad"}


def read_graph(file: Path) -> tuple[Any, dict[str, np.ndarray]]:
    """The mended ONNX model, and its constants by name."""
    onnx = require_extra("onnx", "onnx")
    try:
        model = onnx.load(file, format="protobuf")
        tensors = {tensor.name: tensor for tensor in model.graph.initializer}
        for node in model.graph.node:
            if node.op_type == "Constant" and node.attribute[0].name == "value":
                tensors[node.output[0]] = node.attribute[0].t
        constants = {name: onnx.numpy_helper.to_array(each) for name, each in tensors.items()}
    except Exception as error:  # protobuf and onnx raise many types.
        raise MSMLError(f"it is damaged ({error!s:.200}). Copy it again.") from None
    _drop_false_inputs(model, constants)
    _make_batch_norms_spatial(model, constants)
    return model, constants


def _drop_false_inputs(model: Any, constants: dict[str, np.ndarray]) -> None:
    """onnxruntime demands inputs that nothing uses, and cannot fold weights listed as inputs."""
    used = {name for node in model.graph.node for name in node.input}
    for index, declared in reversed(list(enumerate(model.graph.input))):
        if declared.name in constants or declared.name not in used:
            del model.graph.input[index]
            model.ir_version = max(model.ir_version, _FIRST_IR_WITH_UNLISTED_WEIGHTS)


def _make_batch_norms_spatial(model: Any, constants: dict[str, np.ndarray]) -> None:
    """MXNet's exporter wrote `spatial=0` on layers that have one scale for each channel."""
    for node in model.graph.node:
        if node.op_type == "BatchNormalization" and all(
            constants[name].ndim == 1 for name in node.input if name in constants
        ):
            for spatial in [each for each in node.attribute if each.name == "spatial"]:
                node.attribute.remove(spatial)


def nodes_behind(model: Any, outputs: list[str]) -> list[Any]:
    """The nodes that `outputs` depend on, in order."""
    needed, nodes = set(filter(None, outputs)), []
    for node in reversed(model.graph.node):
        if needed.intersection(node.output):
            needed.update(filter(None, node.input))
            nodes.append(node)
    return nodes[::-1]


def read_port(declared: Any) -> Port:
    from onnx.helper import tensor_dtype_to_np_dtype

    tensor = declared.type.tensor_type
    try:
        kind = tensor_dtype_to_np_dtype(tensor.elem_type).name
    except KeyError:
        kind = "no tensor"
    sizes = [
        axis.dim_value if axis.dim_value > 0 else str(axis.dim_param) or None
        for axis in tensor.shape.dim
    ]
    return Port(
        name=str(declared.name), type=kind, shape=sizes if tensor.HasField("shape") else None
    )


def _with_dequantised(model: Any, constants: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Also the few numbers by which a quantised graph scales its pixels."""
    known = dict(constants)
    for node in model.graph.node:
        arrays = [constants[name].ravel() for name in node.input if name in constants]
        is_small = 1 < len(arrays) == len(node.input) and all(each.size <= 3 for each in arrays)
        if node.op_type == "DequantizeLinear" and is_small:
            steps, scale, zero, *_ = (*(each.astype(np.float64) for each in arrays), 0)
            known[node.output[0]] = (steps - zero) * scale
    return known


def scales_pixels(model: Any, constants: dict[str, np.ndarray]) -> bool:
    """Whether the graph starts with arithmetic that only makes sense on pixels of 0 to 255."""
    name, gain, constants = model.graph.input[0].name, 1.0, _with_dequantised(model, constants)
    for node in model.graph.node:
        if name not in node.input or node.op_type == "Shape":
            continue
        operands = [constants[each] for each in node.input if each in constants]
        sizes = [float(np.abs(each).mean()) for each in operands if each.size]
        if node.op_type in ("Add", "Sub") and sizes:
            if sizes[0] > 10 * gain:
                return True
        elif node.op_type in ("Mul", "Div") and sizes and sizes[0]:
            gain *= sizes[0] if node.op_type == "Mul" else 1 / sizes[0]
        elif node.op_type == "BatchNormalization" and len(sizes) == 4:
            return sizes[2] > 10 * gain
        elif node.op_type not in _KEEP_PIXEL_VALUES | _MOVE_PIXELS:
            break
        name = node.output[0]
    return gain < 0.05
