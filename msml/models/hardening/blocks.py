"""The ends of a backbone's blocks, where hardening can read and correct its features."""

from collections.abc import Callable
from itertools import count

import torch
from torch import Tensor, nn

from msml.models.backbones import Backbone
from msml.models.backbones.graph import Graph, GraphBackbone

AfterBlock = Callable[[int, Tensor], Tensor]
Shape = tuple[int, int, int]


def run_blocks(backbone: Backbone, images: Tensor, after_block: AfterBlock) -> Tensor:
    """The backbone's embeddings. It goes on with what `after_block(place, features)` returns.

    Weight files store these places, so their numbering must never change.
    """
    if isinstance(backbone, GraphBackbone):
        return backbone.run_layers(images, after_block)
    if type(backbone).forward is not Backbone.forward:
        return backbone(images, after_block)
    features, places = backbone.stem(images), count()
    for stage in backbone.stages:
        for block in stage if type(stage) is nn.Sequential else [stage]:
            features = after_block(next(places), block(features))
    return backbone.embedding(features)


def probe(backbone: Backbone, after_block: AfterBlock) -> None:
    """Pass one blank face through the backbone, and leave it as it was."""
    spec, modes = backbone.input, {layer: layer.training for layer in backbone.modules()}
    device = next(backbone.parameters()).device
    with torch.no_grad():
        images = torch.zeros(1, spec.channels, spec.size, spec.size, device=device)
        run_blocks(backbone.eval(), images, after_block)
    for layer, training in modes.items():
        layer.training = training


def block_shapes(backbone: Backbone) -> dict[int, Shape]:
    """Channels, height and width at the end of each block, in order."""
    shapes: dict[int, Shape] = {}

    def record(place: int, features: Tensor) -> Tensor:
        if features.ndim == 4:
            _, channels, height, width = features.shape
            # Not a pooled map, nor one that a graph holds with its channels last.
            if 1 < width <= height <= 1.5 * width:
                shapes[place] = channels, height, width
        return features

    probe(backbone, record)
    if isinstance(backbone, GraphBackbone):
        return {place: shapes[place] for place in _graph_block_ends(backbone.graph, shapes)}
    return shapes


def _graph_block_ends(graph: Graph, shapes: dict[int, Shape]) -> list[int]:
    """Residual sums or, at a side that has none, the inputs of the convolutions that look around.

    Only values through which everything passes count.
    """
    layers = dict(enumerate(graph.layers, 1))
    last_use = {value: number for number, layer in layers.items() for value in layer.inputs}
    needed_until, narrows = last_use[0], []
    for number, layer in layers.items():
        if layer.inputs:
            if needed_until <= number and number in shapes:
                narrows.append(number)
            needed_until = max(needed_until, last_use.get(number, 0))
    sums = [
        number
        for number in narrows
        if layers[number].kind == "add"
        and all(shapes.get(value) == shapes[number] for value in layers[number].inputs)
    ]
    looked_around = {
        layer.inputs[0]
        for layer in graph.layers
        if layer.kind == "conv" and layer.settings["kernel"] != [1, 1]
    }
    summed_sides = {shapes[number][1] for number in sums}
    plain = [n for n in narrows if n in looked_around and shapes[n][1] not in summed_sides]
    ends = sorted(sums + plain)
    return ends if len(ends) > 1 else narrows
