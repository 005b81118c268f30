"""Embedding spaces: embeddings may be compared only if their models have the same identifier."""

import hashlib
from collections.abc import Iterable

import numpy as np
from torch import nn

from msml.models.backbones import Backbone
from msml.models.files.model_input import ModelInput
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


def space_of(origin: str, model_input: ModelInput) -> str:
    """The same weights give other embeddings when they are fed otherwise."""
    return hashlib.sha256(f"{origin} {model_input.pixels}".encode()).hexdigest()[:32]


def hash_arrays(arrays: Iterable[np.ndarray]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(array.ravel().view(np.uint8).data)
    return digest.hexdigest()


def _fingerprint(backbone: Backbone) -> str:
    """Enough of each tensor to show any training."""
    return hash_arrays(_weights(backbone, _SAMPLED_NUMBERS))


def _weights(module: nn.Module, most: int | None = None) -> Iterable[np.ndarray]:
    for _, tensor in sorted(module.state_dict().items()):
        if tensor.is_floating_point():
            yield tensor.flatten()[:most].float().cpu().numpy()
