"""Storing an ONNX file's weights as 8-bit integers, rounded so as to suit the user's faces.

The arithmetic stays in float32. With 8-bit maps too, MobileFaceNet's covered faces keep a cosine
of only 0.96 to 0.99, and onnxruntime has no 8-bit PReLU for the other usual recognisers.
"""

import copy
import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import masks
from msml.errors import MSMLError
from msml.images import as_rgb, resize
from msml.inference.exporting.onnx_file import OnnxModel
from msml.models.files.facts import ModelFacts
from msml.models.onnx.runtime import open_session
from msml.models.onnx.session import OnnxFile
from msml.progress import track

logger = logging.getLogger(__name__)

FEWEST_FACES, MOST_FACES = 8, 64
_OCCLUDERS = ("surgical_mask", "block", "glasses", "scarf", "hand", "object")
# Smaller weights, such as the first convolution's, save little and matter much.
_FEWEST_NUMBERS = 1024
_MOST_FITTED_INPUTS = 2048
_DAMPING = 0.01
_LEAST_COSINE_FOR_THRESHOLDS = 0.995


class Agreement(NamedTuple):
    """Cosines between the int8 file and the float file, on faces that were not fitted."""

    clean: float
    covered: float
    lowest: float
    faces: int


class _Layer(NamedTuple):
    input: tuple[str, int]
    """Its name, and the axis of its channels."""
    output_axis: int
    """Of its weights. The inputs lie along the other of the first two."""
    is_dense: bool


def choose_faces(faces: Sequence[Any] | np.ndarray) -> list[np.ndarray]:
    """As many as are needed, spread over all of them."""
    if isinstance(faces, str | Path) or len(faces) < FEWEST_FACES:
        raise MSMLError(
            f"--int8 needs {FEWEST_FACES} or more aligned faces, half to fit on and half to check. "
            "In Python, give a list of them."
        )
    places = np.linspace(0, len(faces) - 1, min(len(faces), MOST_FACES))
    return [as_rgb(faces[round(place)]) for place in places]


def quantise(exported: OnnxModel, faces: list[np.ndarray]) -> tuple[OnnxModel, Agreement]:
    """`exported` in 8 bits. Every face is used both as it is and covered."""
    original, model = exported.opened(), copy.deepcopy(exported.graph)
    clean = np.stack([resize(face, original.model_input.height) for face in faces])
    both = np.stack([clean, _covered(clean)], axis=1)
    fitted, checked = np.concatenate(both[::2]), np.concatenate(both[1::2])

    graph = model.graph
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    layers = _layers(graph, tensors)
    if not layers:
        raise MSMLError(
            "This model has no large float32 weights to store in 8 bits. If it is quantised or "
            "float16 already, give the float32 file that it was made from, or leave out --int8."
        )
    moments = _second_moments(
        model, original, {x.input for x in layers.values() if x.is_dense}, fitted
    )
    restoring: list[Any] = []
    for name, layer in layers.items():
        weights = numpy_helper.to_array(tensors[name]).swapaxes(0, layer.output_axis)
        steps, scales = round_weights(weights, moments[layer.input] if layer.is_dense else None)
        steps, scales = (each.swapaxes(0, layer.output_axis) for each in (steps, scales))
        # Short names, since they add up in a small file.
        stored, scale, cast = (f"{part}{len(restoring)}" for part in ("stored_", "step_", "steps_"))
        tensors[name].CopyFrom(numpy_helper.from_array(steps, stored))
        graph.initializer.append(numpy_helper.from_array(scales, scale))
        # onnxruntime folds these as it loads, whereas it runs DequantizeLinear at every call.
        restoring.append(helper.make_node("Cast", [stored], [cast], to=TensorProto.FLOAT))
        restoring.append(helper.make_node("Mul", [cast, scale], [name]))
    _insert_before_use(graph, restoring)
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


def round_weights(weights: np.ndarray, moments: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """Whole steps for weights (outputs, inputs, ...), and each output's size of step.

    With the inputs' second `moments`, each input's rounding error is made up for by the weights
    that are yet to be rounded, as in GPTQ (Frantar and others, 2022).
    """
    # A depthwise convolution has few weights, and no other input to make up for their errors.
    # It gets the whole numbers that float16 holds, since OpenCV 4 does not read int16.
    kind, top = (np.float16, 2047) if weights.shape[1] == 1 else (np.int8, 127)
    largest = np.abs(weights).max(tuple(range(1, weights.ndim)), keepdims=True)
    scales = np.where(largest > 1e-30, largest / top, 1).astype(np.float32)
    steps = weights / scales
    if moments is not None and moments.any():
        damped = moments + _DAMPING * moments.diagonal().mean() * np.eye(len(moments))
        shares = np.linalg.cholesky(np.linalg.inv(damped)).astype(np.float32)
        by_input = np.moveaxis(steps, 1, 0)
        rows = by_input.reshape(len(moments), -1).copy()
        errors = np.zeros_like(rows)
        for index, row in enumerate(rows):
            wanted = row - shares[index, :index] @ errors[:index]
            row[:] = wanted.round().clip(-top, top)
            errors[index] = (wanted - row) / shares[index, index]
        steps = np.moveaxis(rows.reshape(by_input.shape), 0, 1)
    return steps.round().astype(kind), scales


def _covered(faces: np.ndarray) -> np.ndarray:
    rng, occluders = np.random.default_rng(0), [masks.occluder(kind) for kind in _OCCLUDERS]
    return np.stack([occluders[n // 2 % len(occluders)](f, rng)[0] for n, f in enumerate(faces)])


def _layers(graph: Any, tensors: dict[str, Any]) -> dict[str, _Layer]:
    """By the name of their weights."""
    layers = {}
    for node in graph.node:
        weights = tensors.get(node.input[1]) if len(node.input) > 1 else None
        if weights is None or weights.data_type != weights.FLOAT or len(weights.dims) < 2:
            continue
        if np.prod(weights.dims) < _FEWEST_NUMBERS:
            continue
        settings = {each.name: each.i for each in node.attribute}
        is_matrix = node.op_type in ("Gemm", "MatMul") and len(weights.dims) == 2
        if is_matrix or node.op_type in ("Conv", "ConvTranspose"):
            axis = 0 if node.op_type == "Conv" or settings.get("transB") else 1
            is_dense = settings.get("group", 1) == 1
            is_dense &= weights.dims[1 - axis] <= _MOST_FITTED_INPUTS
            channels = -1 if node.op_type == "MatMul" else 1
            layers[weights.name] = _Layer((node.input[0], channels), axis, is_dense)
    return layers


def _second_moments(
    model: Any, original: OnnxFile, inputs: set[tuple[str, int]], faces: np.ndarray
) -> dict[tuple[str, int], np.ndarray]:
    """For each tensor, the products of its channels, summed over all places of all faces."""
    moments: dict[tuple[str, int], Any] = dict.fromkeys(inputs, 0.0)
    if not moments:
        return moments
    watched, names = copy.deepcopy(model), sorted({name for name, _ in inputs})
    watched.graph.ClearField("output")
    for name in names:
        watched.graph.output.add(name=name)
    session = open_session(watched)
    port = original.interface.input
    batch = port.shape[0] if port.shape and isinstance(port.shape[0], int) else 1
    starts = range(0, len(faces), batch)
    for start in track(starts, "Fitting", len(starts)):
        some = faces.take(range(start, start + batch), axis=0, mode="wrap")
        # Kept by name: where the input is watched too, onnxruntime returns a view of this memory.
        fed = original.model_input.feed(some).astype(port.type)
        maps = dict(zip(names, session.run(names, {port.name: fed}), strict=True))
        for name, axis in inputs:
            channels = np.moveaxis(maps[name], axis, 0).reshape(maps[name].shape[axis], -1)
            moments[name, axis] += (channels @ channels.T).astype(np.float64)
    return moments


def _insert_before_use(graph: Any, restoring: list[Any]) -> None:
    """Not at the start, where InsightFace looks at the names of the nodes."""
    for cast, multiply in zip(restoring[::2], restoring[1::2], strict=True):
        place = next(n for n, node in enumerate(graph.node) if multiply.output[0] in node.input)
        graph.node.insert(place, multiply)
        graph.node.insert(place, cast)


def _agreement(original: OnnxFile, quantised: OnnxFile, faces: np.ndarray) -> Agreement:
    """`faces` are clean and covered in turn."""
    cosines = np.empty(len(faces))
    for index, face in enumerate(faces):
        a, b = (each.run(face[None])[0][0].astype(np.float64) for each in (original, quantised))
        cosines[index] = a @ b / (np.linalg.norm(a) * np.linalg.norm(b))
    clean, covered = cosines.reshape(-1, 2).mean(0).tolist()
    return Agreement(clean, covered, float(cosines.min()), len(faces) // 2)
