"""A trainable network from an ONNX recogniser's graph, checked against onnxruntime."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from msml.config import ModelConfig
from msml.config.section import parse_section
from msml.errors import MSMLError
from msml.models.assembly import assemble
from msml.models.backbones.graph import GRAPH_BACKBONE, Graph, GraphBackbone
from msml.models.files.probing import probe_faces
from msml.models.network import Network
from msml.models.onnx.graph import nodes_behind, read_graph
from msml.models.onnx.operators import OPERATORS
from msml.models.onnx.session import MASKING_KEY, OnnxFile
from msml.models.onnx.tracing import Trace, Unsupported, Value, require

# Relative to the embedding's length. A float16 file is itself no more exact than this.
_TOLERANCE, _FLOAT16_TOLERANCE = 1e-3, 3e-2
_BLOCK_QUANTISATION_OPSET = 21
_FOR_QUANTISED = "the float file that it was made from, and quantise the result."


def rebuild_onnx(file: Path, original: OnnxFile) -> Network:
    if original.metadata.get(MASKING_KEY) or original.has_mask:
        raise MSMLError(
            "it is an export with a segmentation branch, which can be run but not rebuilt. "
            "Use the run folder or the .safetensors file that it came from."
        )
    model, constants = read_graph(file)
    is_half = any(array.dtype == np.float16 for array in constants.values())
    try:
        network = _to_network(_trace(model, constants, original))
        _compare(network, original, _FLOAT16_TOLERANCE if is_half else _TOLERANCE)
    except Unsupported as reason:
        raise MSMLError(
            f"it cannot be rebuilt as a trainable network: {reason}. It still works for "
            "embedding and evaluation. To harden or train it, use "
            + (_FOR_QUANTISED if _quantises_activations(model) else "its PyTorch checkpoint.")
        ) from None
    network.backbone.space, network.backbone.interface = original.space, original.interface
    return network


def _quantises_activations(model: Any) -> bool:
    return any(
        node.op_type in ("QuantizeLinear", "DynamicQuantizeLinear") for node in model.graph.node
    )


def _trace(model: Any, constants: dict[str, np.ndarray], original: OnnxFile) -> Trace:
    from onnx.helper import get_attribute_value

    trace = Trace(original.model_input)
    known: dict[str, Any] = constants | {"": None, original.interface.input.name: trace.image}
    for node in nodes_behind(model, [original.interface.embedding]):
        if node.output[0] in constants:
            continue
        inputs = [known.get(name) for name in node.input]
        is_constant = not any(isinstance(each, Value) for each in inputs)
        require(is_constant or node.op_type in OPERATORS, f"it uses the operator {node.op_type}")
        try:
            if is_constant:
                results = _compute(node, inputs, model)
            else:
                attributes = {each.name: get_attribute_value(each) for each in node.attribute}
                if node.op_type == "Split":  # Early opsets leave it to the number of outputs.
                    attributes["num_outputs"] = len(node.output)
                results = OPERATORS[node.op_type](trace, *inputs, **attributes)
        except Exception as error:  # Whatever an unusual form of the operator trips over.
            raise Unsupported(f"at {node.op_type} '{node.name}', {error!s:.200}") from None
        results = results if isinstance(results, list) else [results]
        known.update(zip(node.output, results, strict=False))
    embedding = known.get(original.interface.embedding)
    is_last = isinstance(embedding, Value) and 0 < embedding.number == len(trace.layers)
    require(is_last, "its last layer does not give the embedding")
    OPERATORS["Flatten"](trace, embedding)
    return trace


def _compute(node: Any, inputs: list[Any], model: Any) -> list[np.ndarray]:
    """The results of a node that does not depend on the image, such as a reshaped weight."""
    if node.op_type == "Identity":
        return inputs
    from onnx import helper
    from onnx.reference import ReferenceEvaluator

    feeds = {name: array for name, array in zip(node.input, inputs, strict=True) if name}
    takes = [helper.make_empty_tensor_value_info(name) for name in feeds]
    gives = [helper.make_empty_tensor_value_info(name) for name in node.output]
    opsets = model.opset_import
    if node.op_type == "DequantizeLinear":
        # The evaluator lacks its early versions, which this one includes.
        opsets = [helper.make_opsetid("", _BLOCK_QUANTISATION_OPSET)]
    alone = helper.make_model(
        helper.make_graph([node], "constant", takes, gives), opset_imports=opsets
    )
    return [np.asarray(result) for result in ReferenceEvaluator(alone).run(None, feeds)]


def _to_network(trace: Trace) -> Network:
    stage_ends = trace.stage_ends()
    require(stage_ends, "it has no feature map that a masking operator could correct")
    graph = parse_section(Graph, {"layers": trace.layers, "stage_ends": stage_ends}, "its graph")
    settings = {
        "backbone": GRAPH_BACKBONE,
        "input_size": trace.spec.size,
        "embedding_size": trace.shapes[len(trace.layers)][1],
        "segmentation": {"enabled": False},
    }
    config = parse_section(ModelConfig, settings, "its graph")
    return assemble(
        lambda: Network(config, GraphBackbone(graph, trace.spec)),
        {f"backbone.{name}": tensor for name, tensor in trace.tensors.items()},
        check_first=False,
    )


def _compare(network: Network, original: OnnxFile, tolerance: float) -> None:
    faces = probe_faces(2, original.model_input.height)
    expected = original.run(faces)[0].astype(np.float64)
    with torch.no_grad():
        found = network(network.preprocess(torch.from_numpy(faces))).embedding.numpy()
    require(found.shape == expected.shape, "the copy's embeddings have another shape")
    require(np.isfinite(expected).all() and expected.any(), "its embeddings are zero or not finite")
    error = np.linalg.norm(found - expected) / np.linalg.norm(expected)
    require(error <= tolerance, f"the copy's embeddings differ from onnxruntime's by {error:.1%}")
