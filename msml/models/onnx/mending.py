"""Repairs for what converters write against the ONNX standard."""

from graphlib import CycleError, TopologicalSorter
from typing import Any

import numpy as np

_KEEP_LAYOUT = {"BatchNormalization", "Add", "Sum", "Mul", "PRelu", "Relu", "Identity", "Dropout"}
_GIVE_MAPS = {"Conv", "MaxPool", "AveragePool"}


def mend(model: Any, constants: dict[str, np.ndarray]) -> None:
    """Change `model`, and `constants` with it."""
    _sort_nodes(model.graph)
    _give_slopes_to_channels(model.graph, constants)


def _sort_nodes(graph: Any) -> None:
    """The converter to float16 puts its casts last."""
    maker = {name: place for place, node in enumerate(graph.node) for name in node.output if name}
    needs = {
        place: [maker[name] for name in node.input if name in maker]
        for place, node in enumerate(graph.node)
    }
    if all(earlier < place for place, needed in needs.items() for earlier in needed):
        return
    try:
        nodes = [graph.node[place] for place in TopologicalSorter(needs).static_order()]
    except CycleError:
        return  # onnxruntime refuses it, and says why.
    graph.ClearField("node")
    graph.node.extend(nodes)


def _give_slopes_to_channels(graph: Any, constants: dict[str, np.ndarray]) -> None:
    """MXNet wrote a map's PRelu slopes as [C], which the standard spreads along its columns."""
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    maps: set[str] = set()
    for node in graph.node:
        if node.op_type == "Constant" and node.output[0] in constants:
            tensors[node.output[0]] = node.attribute[0].t
        if node.op_type in _GIVE_MAPS or (node.op_type in _KEEP_LAYOUT and maps & {*node.input}):
            maps.update(node.output)
        if node.op_type == "PRelu" and node.input[0] in maps:
            slopes = tensors.get(node.input[-1])
            if slopes is not None and len(slopes.dims) == 1 and slopes.dims[0] > 1:
                slopes.dims.extend([1, 1])
                constants[node.input[-1]] = constants[node.input[-1]].reshape(-1, 1, 1)
