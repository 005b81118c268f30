"""Embedding spaces: embeddings may be compared only if their models have the same identifier."""

from collections.abc import Iterable

import numpy as np
from torch import nn

from msml.models.backbones import Backbone
from msml.models.files.facts import hash_arrays, space_of
from msml.models.network import Network

_SAMPLED_NUMBERS = 64


def embedding_space(network: Network) -> str:
    """The space that the network has inherited, or else a hash of its weights."""
    backbone = network.backbone
    return inherited_space(backbone) or space_of(
        hash_arrays(_weights(network)), backbone.model_input
    )


def inherited_space(backbone: Backbone) -> str | None:
    is_unchanged = backbone.loaded_weights in (None, _fingerprint(backbone))
    return backbone.space if is_unchanged else None


def keep_space(network: Network) -> None:
    """Let the network keep its present space through training, as hardening does."""
    network.backbone.space, network.backbone.loaded_weights = embedding_space(network), None


def keep_space_until_trained(network: Network) -> None:
    keep_space(network)
    network.backbone.loaded_weights = _fingerprint(network.backbone)


def _fingerprint(backbone: Backbone) -> str:
    """Enough of each tensor to show any training."""
    return hash_arrays(_weights(backbone, _SAMPLED_NUMBERS))


def _weights(module: nn.Module, most: int | None = None) -> Iterable[np.ndarray]:
    for _, tensor in sorted(module.state_dict().items()):
        if tensor.is_floating_point():
            yield tensor.flatten()[:most].float().cpu().numpy()
