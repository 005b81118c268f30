"""Storing an ONNX file's weights as 8-bit integers, and checking it on the user's faces.

The arithmetic stays in float32. With 8-bit maps too, MobileFaceNet's occluded faces keep a cosine
of only 0.96 to 0.99, and onnxruntime has no 8-bit PReLU for the other usual recognisers.
"""

import copy
import logging
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import masks
from msml.data.faces import even_sample
from msml.errors import MSMLError
from msml.images import as_rgb, resize
from msml.inference.exporting.onnx_file import OnnxModel
from msml.models.files.facts import ModelFacts
from msml.models.onnx.session import OnnxFile

logger = logging.getLogger(__name__)

_FEWEST_FACES, MOST_FACES = 8, 64
_OCCLUDERS = ("surgical_mask", "block", "glasses", "scarf", "hand", "object")
# Smaller weights, such as the first convolution's, save little and matter much.
_FEWEST_NUMBERS = 1024
_LEAST_COSINE_FOR_THRESHOLDS = 0.995


class Agreement(NamedTuple):
    """Cosines between the int8 and the float file: two means, the lowest, and the faces counted."""

    clean: float
    covered: float
    lowest: float
    faces: int


def choose_faces(faces: Sequence[Any] | np.ndarray) -> list[np.ndarray]:
    """The faces to check the file on, spread over all that are given."""
    if isinstance(faces, str | Path) or len(faces) < _FEWEST_FACES:
        raise MSMLError(
            f"--int8 needs {_FEWEST_FACES} or more aligned faces to check the file on. "
            "In Python, give a list of them."
        )
    return [as_rgb(faces[at]) for at in even_sample(len(faces), MOST_FACES)]


def quantise(exported: OnnxModel, faces: list[np.ndarray]) -> tuple[OnnxModel, Agreement]:
    """`exported` in 8 bits. It is checked on every face, both clean and occluded."""
    original, model = exported.opened(), copy.deepcopy(exported.graph)
    clean = [resize(face, original.model_input.height) for face in faces]
    rng, occluders = np.random.default_rng(0), cycle(map(masks.occluder, _OCCLUDERS))
    checked = [each for face in clean for each in (face, next(occluders)(face, rng)[0])]

    graph = model.graph
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    axes = _output_axes(graph, tensors)
    if not axes:
        raise MSMLError(
            "This model has no large float32 weights to store in 8 bits. If it is quantised or "
            "float16 already, give the float32 file that it was made from, or leave out --int8."
        )
    for number, (name, axis) in enumerate(axes.items()):
        rounded = round_weights(numpy_helper.to_array(tensors[name]).swapaxes(0, axis))
        steps, scales = (each.swapaxes(0, axis) for each in rounded)
        # Short names, since they add up in a small file.
        stored, scale, cast = (f"{part}{number}" for part in ("stored_", "step_", "steps_"))
        tensors[name].CopyFrom(numpy_helper.from_array(steps, stored))
        graph.initializer.append(numpy_helper.from_array(scales, scale))
        # Just before their use, since InsightFace looks at the names of the first nodes.
        place = next(n for n, node in enumerate(graph.node) if name in node.input)
        # onnxruntime folds these as it loads, whereas it runs DequantizeLinear at every call.
        graph.node.insert(place, helper.make_node("Cast", [stored], [cast], to=TensorProto.FLOAT))
        graph.node.insert(place + 1, helper.make_node("Mul", [cast, scale], [name]))
    graph.ClearField("value_info")
    made = exported.facts.provenance.after("--int8")
    facts = replace(exported.facts, provenance=made)
    result = exported._replace(graph=model, facts=facts)
    agreement = _agreement(original, result.opened(), checked)
    cosine = min(agreement.clean, agreement.covered)
    if not cosine >= _LEAST_COSINE_FOR_THRESHOLDS:
        logger.warning(
            f"In 8 bits this model keeps a cosine of only {cosine:.3f} with its float form, so the "
            "file holds no threshold or calibration. Run msml-calibrate on it."
        )
        result = result._replace(facts=ModelFacts(facts.model_input, facts.space, provenance=made))
    return result, agreement


def round_weights(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Whole steps for weights (outputs, inputs, ...), and each output's size of step."""
    # A depthwise convolution has few weights, and no other input to average out their errors.
    # It gets the whole numbers that float16 holds, since OpenCV 4 does not read int16.
    kind, top = (np.float16, 2047) if weights.shape[1] == 1 else (np.int8, 127)
    largest = np.abs(weights).max(tuple(range(1, weights.ndim)), keepdims=True)
    scales = np.where(largest > 1e-30, largest / top, 1).astype(np.float32)
    return (weights / scales).round().astype(kind), scales


def _output_axes(graph: Any, tensors: dict[str, Any]) -> dict[str, int]:
    """For each large weight, by name, the axis along which its outputs lie."""
    axes = {}
    for node in graph.node:
        weights = tensors.get(node.input[1]) if len(node.input) > 1 else None
        if weights is None or weights.data_type != weights.FLOAT or len(weights.dims) < 2:
            continue
        if np.prod(weights.dims) < _FEWEST_NUMBERS:
            continue
        settings = {each.name: each.i for each in node.attribute}
        is_matrix = node.op_type in ("Gemm", "MatMul") and len(weights.dims) == 2
        if is_matrix or node.op_type in ("Conv", "ConvTranspose"):
            axes[weights.name] = 0 if node.op_type == "Conv" or settings.get("transB") else 1
    return axes


def _agreement(original: OnnxFile, quantised: OnnxFile, faces: list[np.ndarray]) -> Agreement:
    """How well the two files agree on `faces`, which are clean and occluded in turn."""
    cosines = np.empty(len(faces))
    for index, face in enumerate(faces):
        a, b = (each.run(face[None])[0][0].astype(np.float64) for each in (original, quantised))
        cosines[index] = a @ b / (np.linalg.norm(a) * np.linalg.norm(b))
    clean, covered = cosines.reshape(-1, 2).mean(0).tolist()
    return Agreement(clean, covered, float(cosines.min()), len(faces) // 2)
