"""Merging batch normalisation into neighbouring layers, wherever that changes no result."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import nn
from torch.nn.utils import fuse_conv_bn_eval, fuse_linear_bn_eval

from msml.inference.runners.graph_folding import fold_graph, fold_norm_into_linear
from msml.models.backbones.graph import GraphBackbone
from msml.models.backbones.iresnet import Shortcut
from msml.models.hardening.layers import ScaledConvolution
from msml.models.layers import EmbeddingLayer
from msml.models.network import Network

_FUSIONS: dict[tuple[type, type], Callable[..., nn.Module]] = {
    (nn.Conv2d, nn.BatchNorm2d): fuse_conv_bn_eval,
    (Shortcut, nn.BatchNorm2d): fuse_conv_bn_eval,
    (nn.Linear, nn.BatchNorm1d): fuse_linear_bn_eval,
}


@torch.no_grad()
def fold_batch_norms(network: nn.Module) -> None:
    """Change `network` in place, after which it can be run but neither trained nor saved.

    A BN in front of a padded convolution stays: the padding would have to be normalised too.
    """
    network.eval()
    # Someone else's subclass, operator or branch may not run its layers in order.
    parts = (
        [network.segmentation, *network.masking.values()] if isinstance(network, Network) else []
    )
    spared = {
        m for part in parts if part is not None and not _is_known(part) for m in part.modules()
    }
    for module in list(network.modules()):
        if isinstance(module, nn.Sequential) and _is_known(module) and module not in spared:
            _fold_neighbours(module)
        elif type(module) is EmbeddingLayer and type(module.input_norm) is nn.BatchNorm2d:
            _fold_embedding(module)
        elif isinstance(module, GraphBackbone):
            fold_graph(module, _corrected_values(network, module))
        for name, child in module.named_children():
            if isinstance(child, ScaledConvolution):
                setattr(module, name, child.plain())
    network.eval().requires_grad_(False)


def _is_known(module: nn.Module) -> bool:
    return type(module).__module__.startswith(("torch.", "msml."))


def _corrected_values(network: nn.Module, backbone: GraphBackbone) -> set[int]:
    """The values of a rebuilt graph that the operators change."""
    if not isinstance(network, Network):
        return set()
    places = {int(place) for place in network.masking}
    return places if network.is_hardened else {backbone.graph.stage_ends[at - 1] for at in places}


def _fold_neighbours(layers: nn.Sequential) -> None:
    for index, (layer, norm) in enumerate(pairwise(list(layers))):
        fuse = _FUSIONS.get((type(layer), type(norm)))
        is_watched = layer._forward_hooks or norm._forward_hooks
        if fuse and norm.track_running_stats and not is_watched:
            layers[index], layers[index + 1] = fuse(layer, norm), nn.Identity()


def _fold_embedding(embedding: EmbeddingLayer) -> None:
    fold_norm_into_linear(embedding.input_norm, embedding.linear)
    embedding.linear = fuse_linear_bn_eval(embedding.linear, embedding.output_norm)
    for name in ("input_norm", "output_norm"):
        setattr(embedding, name, nn.Identity())
