"""A trainable network from an ONNX recogniser's graph, checked against onnxruntime.

onnxruntime runs one face, which gives every node's shape and constants. `operators.py` then turns
each node into layers, which a `Trace` collects and a `GraphBackbone` runs.
"""

import copy
from typing import Any

import numpy as np
import torch
from onnx.helper import get_attribute_value, make_node
from onnx.numpy_helper import to_array

from msml.config import ModelConfig
from msml.config.section import parse_section
from msml.errors import MSMLError
from msml.models.backbones.graph import (
    GRAPH_BACKBONE,
    Graph,
    GraphBackbone,
    find_maps,
    find_stage_ends,
)
from msml.models.network import Network
from msml.models.onnx.graph import nodes_behind
from msml.models.onnx.operators import OPERATORS
from msml.models.onnx.runtime import open_session
from msml.models.onnx.session import MASKING_KEY, OnnxFile, noise_faces
from msml.models.onnx.tracing import Shape, Trace, Value
from msml.models.weights import assemble

# Relative to the embedding's length. A float16 file is itself no more exact than this.
_TOLERANCE, _FLOAT16_TOLERANCE = 1e-3, 3e-2
_READ_ONLY_SHAPES = {"Shape", "Size"}
_BRANCHING = {"If", "Loop", "Scan"}
_BROADCASTING = {"Add", "Sub", "Mul", "Div"}
_QUANTISING = {"QuantizeLinear", "DynamicQuantizeLinear"}
_STILL_WORKS = "It still embeds, and msml-harden hardens around it. To train or export it, "
_ADVICE = _STILL_WORKS + "use its PyTorch checkpoint."
_ADVICE_IF_QUANTISED = _STILL_WORKS + "use the float file that it was made from."


class CannotRebuildError(MSMLError):
    """A sound ONNX recogniser that cannot be made into a trainable network."""

    def __init__(self, reason: str, operator: str | None = None, advice: str = _ADVICE) -> None:
        self.reason, self.operator = reason, operator
        advice = _ADVICE_IF_QUANTISED if operator in _QUANTISING else advice
        super().__init__(f"it cannot be rebuilt as a trainable network: {reason}. {advice}")


def rebuild_onnx(original: OnnxFile) -> Network:
    """The network that gives the embeddings of `original`, or `CannotRebuildError`."""
    if original.metadata.get(MASKING_KEY) or original.has_mask:
        raise CannotRebuildError(
            "it is an export that is hardened or segments, which is run but not rebuilt",
            advice="Use the run folder or the .safetensors file that it came from.",
        )
    model = _flattened(copy.deepcopy(original.graph))
    with torch.no_grad():
        trace, embedding, suspect, tolerance = _walk(model, original)
    network = _to_network(trace, embedding)
    if not (error := _error(network, original)) <= tolerance:
        reason = f"the copy's embeddings differ from onnxruntime's by {error:.1%}"
        raise CannotRebuildError(
            f"{reason}, from the operator {suspect} on" if suspect else reason, suspect
        )
    network.backbone.space, network.backbone.interface = original.space, original.interface
    return network


def _flattened(model: Any) -> Any:
    """Without functions, and without the branches that PyTorch writes for `squeeze`."""
    if not (model.functions or any(node.op_type == "If" for node in model.graph.node)):
        return model
    from onnxscript import optimizer

    return optimizer.optimize(model)


def _walk(model: Any, original: OnnxFile) -> tuple[Trace, Value, str | None, float]:
    """The trace, its embedding, the first operator whose copy differs, and by what tolerance."""
    port = original.interface.input
    nodes = _nodes_on_the_image(model, port.name, original.interface.embedding)
    batch = port.shape[0] if port.shape and isinstance(port.shape[0], int) else 1
    face = original.model_input.feed(noise_faces(1, original.model_input.height)).astype(port.type)
    found = _evaluate(model, nodes, port.name, face.repeat(batch, 0))
    is_half = any(array.dtype == np.float16 for array in found.values())
    tolerance = _FLOAT16_TOLERANCE if is_half else _TOLERANCE
    opset = max(each.version for each in model.opset_import if each.domain in ("", "ai.onnx"))
    trace, suspect = Trace(original.model_input, face, opset), None
    constants = found.keys() - {name for node in nodes for name in _results(node)}
    known: dict[str, Any] = {name: _one_row(found[name], batch) for name in constants}
    known |= {"": None, port.name: trace.image}
    not_broadcast = {name for n in nodes if n.op_type not in _BROADCASTING for name in n.input}
    for node in nodes:
        inputs = [known[name] for name in node.input]
        if node.op_type == "Expand" and node.output[0] not in not_broadcast:
            known[node.output[0]] = inputs[0]
            continue
        names = _results(node)
        attributes = {each.name: get_attribute_value(each) for each in node.attribute}
        try:
            trace.result_shapes = [_for_one_face(found[name].shape, batch) for name in names]
            results = OPERATORS[node.op_type](trace, *inputs, **attributes)
            results = results if isinstance(results, list) else [results]
            for name, result, shape in zip(names, results, trace.result_shapes, strict=True):
                known[name] = trace.take_result(result, found[name], shape)
        except Exception as error:  # Whatever an unusual form of the operator trips over.
            reason = f"at the operator {node.op_type} '{node.name}', {error!s:.200}"
            raise CannotRebuildError(reason, node.op_type) from None
        if batch == 1 and not suspect:
            error_here = _distance(known[names[0]].example.numpy(), found[names[0]])
            suspect = node.op_type if error_here > tolerance else None
    embedding = trace.view(known[original.interface.embedding], (1, original.embedding_size))
    return trace, embedding, suspect, tolerance


def _nodes_on_the_image(model: Any, image: str, embedding: str) -> list[Any]:
    """Those between the two that depend on the pixels, and not merely on their shape."""
    changing, nodes = {image}, []
    for node in nodes_behind(model, [embedding]):
        reads_pixels = changing.intersection(node.input) and node.op_type not in _READ_ONLY_SHAPES
        if reads_pixels or node.op_type in _BRANCHING:
            if node.op_type not in OPERATORS:
                raise CannotRebuildError(f"it uses the operator {node.op_type}", node.op_type)
            changing.update(filter(None, node.output))
            nodes.append(node)
    if embedding not in changing:
        raise CannotRebuildError("its embedding does not depend on the face")
    return nodes


def _results(node: Any) -> list[str]:
    """Other operators' further outputs are for training."""
    return list(node.output if node.op_type == "Split" else node.output[:1])


def _evaluate(model: Any, nodes: list[Any], image: str, faces: np.ndarray) -> dict[str, np.ndarray]:
    """All that `nodes` read and give, from one run of onnxruntime, which so folds the constants.

    The results for several faces would fill the memory, so those are zeros of the right shape.
    """
    graph, results = model.graph, {name for node in nodes for name in _results(node)}
    names = results.union(*(node.input for node in nodes)) - {"", image}
    found = {each.name: to_array(each) for each in graph.initializer if each.name in names}
    shapes = {name: f"msml_shape_{name}" for name in results if len(faces) > 1}
    graph.node.extend(make_node("Shape", [name], [shape]) for name, shape in shapes.items())
    wanted = sorted(names - found.keys())
    for field in ("output", "value_info"):
        graph.ClearField(field)
    for name in wanted:
        graph.output.add(name=shapes.get(name, name))
    try:
        arrays = open_session(model).run(None, {image: faces})
    except Exception as error:  # onnxruntime's errors share no narrower base.
        raise CannotRebuildError(f"its inner values cannot be read ({error!s:.200})") from None
    for name, array in zip(wanted, arrays, strict=True):
        found[name] = np.broadcast_to(0.0, array) if name in shapes else array
    return found


def _for_one_face(shape: Shape, batch: int) -> Shape:
    """Without the `batch` at which the file is fixed. It may be merged with another axis."""
    if batch == 1:
        return shape
    axis = min(range(len(shape)), key=lambda at: (shape[at] != batch, shape[at] % batch > 0))
    return (*shape[:axis], shape[axis] // batch, *shape[axis + 1 :])


def _one_row(array: np.ndarray, batch: int) -> np.ndarray:
    """A constant such as a class token, which a file with a fixed `batch` repeats for each face."""
    is_repeated = array.ndim > 2 and len(array) == batch > 1 and (array == array[:1]).all()
    return array[:1] if is_repeated else array


def _to_network(trace: Trace, embedding: Value) -> Network:
    steps, side = trace.steps_behind(embedding), trace.spec.size
    layers = [step.layer for step in steps]
    shapes = dict(enumerate([(1, 3, side, side), *(step.shape for step in steps)]))
    stage_ends = find_stage_ends(layers, shapes, find_maps(layers, shapes)) if steps else []
    if not stage_ends:
        raise CannotRebuildError("it has no feature map that an FM operator could correct")
    graph = parse_section(Graph, {"layers": layers, "stage_ends": stage_ends}, "its graph")
    tensors = {
        f"backbone.layers.{index}.{name}": tensor
        for index, step in enumerate(steps)
        for name, tensor in step.weights.items()
    }
    settings = {
        "backbone": GRAPH_BACKBONE,
        "input_size": side,
        "embedding_size": embedding.shape[1],
        "segmentation": {"enabled": False},
    }
    config = parse_section(ModelConfig, settings, "its graph")
    return assemble(
        lambda: Network(config, GraphBackbone(graph, trace.spec)), tensors, check_first=False
    )


def _error(network: Network, original: OnnxFile) -> float:
    faces = noise_faces(2, original.model_input.height)
    expected = original.run(faces)[0]
    if not (np.isfinite(expected).all() and expected.any()):
        raise MSMLError("its embeddings are zero or not finite, so its weights may be damaged.")
    with torch.no_grad():
        found = network(network.preprocess(torch.from_numpy(faces))).embedding.numpy()
    return _distance(found, expected)


def _distance(found: np.ndarray, expected: np.ndarray) -> float:
    """Relative to the size of `expected`."""
    expected = expected.ravel().astype(np.float64)
    with np.errstate(all="ignore"):
        return float(np.linalg.norm(found.ravel() - expected) / np.linalg.norm(expected))
