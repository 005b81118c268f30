"""The ends of a backbone's blocks, where hardening can read and correct its features."""

from collections.abc import Callable
from itertools import count

import torch
from torch import Tensor, nn

from msml.models.backbones import Backbone
from msml.models.backbones.graph import GraphBackbone
from msml.models.backbones.graph_maps import residual_sums

AfterBlock = Callable[[int, Tensor], Tensor]
Shape = tuple[int, int, int]


def run_blocks(backbone: Backbone, images: Tensor, after_block: AfterBlock) -> Tensor:
    """The backbone's embeddings. It goes on with what `after_block(place, features)` returns.

    The features are maps (N, C, H, W), however the backbone holds them.
    Weight files store these places, so their numbering must never change.
    """
    if isinstance(backbone, GraphBackbone):
        return backbone.run_with_maps(images, backbone.maps, after_block)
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
    if isinstance(backbone, GraphBackbone):
        return {place: backbone.maps[place].shape for place in _graph_block_ends(backbone)}
    shapes: dict[int, Shape] = {}

    def record(place: int, features: Tensor) -> Tensor:
        if features.ndim == 4:
            _, channels, height, width = features.shape
            # Not a pooled map, nor one with its channels last.
            if 1 < width <= height <= 1.5 * width:
                shapes[place] = channels, height, width
        return features

    probe(backbone, record)
    return shapes


def _graph_block_ends(backbone: GraphBackbone) -> list[int]:
    """Residual sums or, at a side that has none, the inputs of convolutions that look around."""
    layers, maps = backbone.graph.layers, backbone.maps
    sums = residual_sums(layers, backbone.shapes, maps)
    looked_around = {
        layer.inputs[0]
        for layer in layers
        if layer.kind == "conv" and layer.settings["kernel"] != [1, 1]
    }
    summed_sides = {maps[number].shape[1] for number in sums}
    plain = [n for n in maps if n in looked_around and maps[n].shape[1] not in summed_sides]
    ends = sorted(sums + plain)
    return ends if len(ends) > 1 else sorted(maps)
