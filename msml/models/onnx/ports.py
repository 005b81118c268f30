"""Telling from a graph what its input takes, and which of its outputs is the embedding."""

import re
from typing import Any

import numpy as np

from msml.errors import MSMLError
from msml.models.files.facts import Port
from msml.models.files.model_input import LARGEST_SIDE, Declaration
from msml.models.onnx.graph import type_name

_INPUT_TYPES = ("float32", "float16", "float64", "uint8")
_LARGEST_FIXED_BATCH = 1024
_KEEP_PIXEL_VALUES = {"Cast", "Identity", "QuantizeLinear", "DequantizeLinear"}
_MOVE_PIXELS = {"Resize", "Transpose", "Gather", "Slice", "Split", "Concat", "Pad"}
# InsightFace's age and gender model gives 3 numbers, from a side of 96.
_MOST_ATTRIBUTES, _SMALLEST_LANDMARK_SIDE = 3, 96
# The coordinates of 68, 98 and 106 points in a plane, and of 468 and 1,103 in space.
_LANDMARK_LENGTHS = (136, 196, 212, 1404, 3309)
_EMBEDDING_NAME = re.compile("emb|feat", re.IGNORECASE)
_SCORES_NAME = re.compile("(?<!pre_)(?<!pre)logit|class|prob|softmax", re.IGNORECASE)
_USUAL_LENGTHS = (64, 128, 192, 256, 320, 384, 512, 768, 1024, 1280, 1536, 2048, 4096)
_PROBABILITIES = {"Softmax", "LogSoftmax"}
_NORMALISING = {"LpNormalization", "Div"}
_KEEP_THE_ROW = {
    *("Add", "BatchNormalization", "Cast", "Clip", "Dropout", "Flatten", "Identity", "Mul"),
    *("Reshape", "Squeeze", "Unsqueeze", "QuantizeLinear", "DequantizeLinear", "Relu", "PRelu"),
    *_PROBABILITIES,
    *_NORMALISING,
}


class NoRecognizerError(MSMLError):
    """A sound ONNX file that does another job."""

    def __init__(self, reason: str, advice: str | None = None) -> None:
        advice = advice or "For an InsightFace pack, give its folder, and the recogniser is chosen."
        super().__init__(f"it is no face recogniser: {reason}. {advice}")


def read_port(declared: Any) -> Port:
    tensor = declared.type.tensor_type
    kind = type_name(tensor.elem_type)
    sizes = [
        axis.dim_value if axis.dim_value > 0 else str(axis.dim_param) or None
        for axis in tensor.shape.dim
    ]
    return Port(
        name=str(declared.name), type=kind, shape=sizes if tensor.HasField("shape") else None
    )


def geometry_of(port: Port, declared: Declaration) -> tuple[int | None, Declaration]:
    """The fixed batch size, if any, and the layout and size. Free axes are as `declared`."""
    shape = [size if isinstance(size, int) else None for size in port.shape or [None] * 4]
    if len(shape) == 4 and port.type in _INPUT_TYPES:
        is_last = shape[3] == 3 and shape[1] != 3
        layout = declared.get("layout", "NHWC" if is_last else "NCHW")
        batch, channels, height, width = (
            shape if layout == "NCHW" else [shape[axis] for axis in (0, 3, 1, 2)]
        )
        height = height or declared.get("height") or max(width or 0, 112)
        width = width or declared.get("width") or height
        geometry = {"layout": layout, "height": height, "width": width}
        if channels not in (3, None) and "layout" in declared:
            raise MSMLError(f"its input is {port.shape}, which is not colour faces as {layout}.")
        if any(declared.get(key, value) != value for key, value in geometry.items()):
            raise MSMLError(f"its input is fixed at {height}x{width}, and not as declared.")
        is_sane = width <= height <= LARGEST_SIDE and (batch or 1) <= _LARGEST_FIXED_BATCH
        if channels in (3, None) and is_sane:
            return batch, geometry
    raise NoRecognizerError(
        f"its input is {port.type} {port.shape}, and a recogniser's is upright or square RGB "
        "faces, [N, 3, height, width] or [N, height, width, 3]"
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


def choose_embedding(
    model: Any, constants: dict[str, np.ndarray], lengths: dict[str, int], side: int
) -> str:
    """The embedding among the outputs of someone else's graph, which give rows of `lengths`."""
    rows = [name for name, length in lengths.items() if length > _MOST_ATTRIBUTES]
    if not rows:
        raise NoRecognizerError(
            f"it gives at most {max(lengths.values())} numbers for a face, as an age or "
            "quality model does"
        )
    if len(rows) == 1 and side >= _SMALLEST_LANDMARK_SIDE and lengths[rows[0]] in _LANDMARK_LENGTHS:
        raise NoRecognizerError(f"it gives {lengths[rows[0]]} numbers, as a landmark model does")
    scored = {name: _classifier_input(model, constants, name, lengths[name]) for name in rows}
    found = [name for name in rows if scored[name] is None]
    if not found:
        entry, inner = model.graph.input[0].name, scored[rows[0]]
        raise NoRecognizerError(
            f"it ends in {lengths[rows[0]]:,} scores for the people that it was trained on, and "
            "not in an embedding",
            f"Cut it before them, with onnx.utils.extract_model(FILE, OUT, [{entry!r}], "
            f"[{inner!r}]). If its output is an embedding after all, name that 'embedding'.",
        )
    if len(found) > 1:
        found = list(filter(_EMBEDDING_NAME.search, found))
    if len(found) != 1:
        raise NoRecognizerError(
            f"none of its {len(model.graph.output)} outputs is clearly the embedding. If one is, "
            "name it 'embedding'"
        )
    return found[0]


def _classifier_input(
    model: Any, constants: dict[str, np.ndarray], output: str, length: int
) -> str | None:
    """If `output` is a classifier's scores, the value that the classifier reads."""
    makers = {name: node for node in model.graph.node for name in node.output}

    def back_from(name: str) -> tuple[Any, set[str]]:
        """The last layer before `name` that mixes numbers, and the operators since."""
        passed = set()
        while name in makers and makers[name].op_type in _KEEP_THE_ROW:
            passed.add(makers[name].op_type)
            name = next((each for each in makers[name].input if each not in constants), "")
        return makers.get(name), passed

    last, after = back_from(output)
    if last is None or not last.input:
        return None
    if after & _PROBABILITIES:
        return last.input[0]
    if last.op_type not in ("Gemm", "MatMul", "Conv") or output == "embedding":
        return None
    if _SCORES_NAME.search(output) and length not in _USUAL_LENGTHS:
        return last.input[0]
    weights = last.input[1]
    while weights in makers and weights not in constants and makers[weights].input:
        weights = makers[weights].input[0]  # Transposed, normalised or quantised.
    width = constants[weights].size // length if weights in constants else 0
    if width not in _USUAL_LENGTHS or after & {"BatchNormalization", "LpNormalization"}:
        return None
    earlier, between = back_from(last.input[0])
    reads_an_embedding = earlier is not None and earlier.op_type in ("Gemm", "MatMul")
    if length in _USUAL_LENGTHS:  # An embedding layer may be made of two linear ones.
        is_scores = bool(between & _NORMALISING) or (reads_an_embedding and length > 512 >= width)
    else:
        is_scores = reads_an_embedding or length > width or bool(between & _NORMALISING)
    return last.input[0] if is_scores else None
