"""The mask of an exported graph: kept inside it, or given as an output."""

from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from msml.models.onnx.graph import nodes_behind
from msml.models.onnx.runtime import open_session
from msml.models.onnx.session import INNER_MASK_KEY, MASK_OUTPUT, OnnxFile

INNER_MASK = "msml_covered"


def keep_mask_inside(model: Any) -> None:
    """Turn the last output, the probability (N, 1, H, W) of cover, into a value that MSML finds."""
    graph = model.graph
    name = graph.output.pop().name
    model.metadata_props.add(key=INNER_MASK_KEY, value=name)
    # A runtime may take the last node's result for the output.
    early = {node.output[0] for node in nodes_behind(model, [name])}
    graph.node.sort(key=lambda node: node.output[0] not in early)


def add_mask_output(model: Any, opened: OnnxFile) -> None:
    """Give the mask inside `model`, a copy of `opened`'s graph, as an output (N, H, W)."""
    graph, fed, port = model.graph, opened.model_input, opened.interface.input
    if any(output.name == MASK_OUTPUT for output in graph.output):
        return
    inner, size = opened.metadata[INNER_MASK_KEY], [fed.height, fed.width]
    batch = port.shape[0] if port.shape else None
    faces = np.zeros((batch if isinstance(batch, int) else 1, fed.height, fed.height, 3), np.uint8)
    graph.output.add(name=inner)
    [found] = open_session(model).run([inner], {port.name: fed.feed(faces).astype(port.type)})
    constants = {"msml_mask_shape": np.array([-1, *size], np.int64)}
    if list(found.shape[2:]) != size:
        # A little over, since sizes are rounded down.
        scales = np.array([1, 1, *np.divide(size, found.shape[2:]) + 1e-6], np.float32)
        constants |= {"msml_mask_region": np.empty(0, np.float32), "msml_mask_scales": scales}
        inputs, inner = [inner, "msml_mask_region", "msml_mask_scales"], "msml_mask_resized"
        graph.node.append(helper.make_node("Resize", inputs, [inner], mode="linear"))
    graph.node.append(helper.make_node("Reshape", [inner, "msml_mask_shape"], [MASK_OUTPUT]))
    graph.initializer.extend(numpy_helper.from_array(v, name) for name, v in constants.items())
    output = helper.make_tensor_value_info(MASK_OUTPUT, TensorProto.FLOAT, [batch, *size])
    graph.output[-1].CopyFrom(output)
