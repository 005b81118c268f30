"""Narrow networks and other people's checkpoints, for the tests of models and inference."""

import json
from pathlib import Path

import numpy as np
import torch
import yaml

from msml.config import ModelConfig
from msml.models import Network
from msml.models.hardening.adapters import measure_features
from tests.fixtures.parity import recipe as parity_recipe

PARITY = Path(parity_recipe.__file__).parent


def write_parity_case(case, folder):
    spec = json.loads((PARITY / "models" / f"{case}.json").read_text())
    if "config_yaml" in spec:
        (folder / "config.yaml").write_text(yaml.safe_dump(spec["config_yaml"]))
    torch.save(parity_recipe.state_dict(case), folder / "backbone.pth")
    return folder / "backbone.pth"


def random_faces(count, side=112, seed=0):
    """Coarse blocks under fine noise, so that faces still differ once resized."""
    rng = np.random.default_rng(seed)
    cells = np.arange(side) * 8 // side
    blocks = rng.integers(0, 192, (count, 8, 8, 3))[:, cells][:, :, cells]
    return np.ascontiguousarray(blocks + rng.integers(0, 64, blocks.shape), np.uint8)


def tiny_config(backbone="iresnet18", segmentation=True, **settings):
    defaults = {"width": 0.125, "input_size": 32, "blocks": [1, 1, 1, 1], "embedding_size": 16}
    return ModelConfig(
        backbone=backbone,
        segmentation={"enabled": segmentation, "width": 0.0625, "blocks": 1, "channels": 4},
        **{"masking": {"blocks": 1}} | defaults | settings,
    )


def tiny_network(*args, **settings):
    """In eval mode, with BN layers that are far from the identity, as trained ones are."""
    torch.manual_seed(0)
    network = Network(tiny_config(*args, **settings))
    with torch.no_grad():
        for layer in network.modules():
            if isinstance(layer, torch.nn.BatchNorm1d | torch.nn.BatchNorm2d):
                layer.weight.uniform_(0.5, 1.5)
                layer.bias.normal_(std=0.2)
                layer.momentum = 1.0
        network(network.preprocess(torch.from_numpy(random_faces(16, seed=99))))
    return network.eval()


def eager(network, faces):
    """The output of plain PyTorch, which every faster path has to match."""
    with torch.no_grad():
        return network(network.preprocess(torch.from_numpy(np.ascontiguousarray(faces))))


def training_output(network, faces):
    # Channels first: with fewer than 8 channels last, oneDNN crashes in the backward pass of a
    # strided 1×1 convolution.
    return network.train()(network.preprocess(torch.from_numpy(faces)).contiguous())


def unit(embeddings):
    return torch.nn.functional.normalize(torch.as_tensor(embeddings)).numpy()


def harden(network):
    """A segmentation branch and operators that start as the identity, around the same backbone."""
    added = tiny_config(masking={"activation": "tanh", "identity_start": True, "blocks": 0})
    branches = {"segmentation": added.segmentation, "masking": added.masking}
    return Network(network.config.model_copy(update=branches), network.backbone).eval()


def with_repairs(network, **masking):
    """The design that reads the backbone's features, around the same backbone."""
    added = ModelConfig(segmentation={"design": "features"}, masking=masking)
    branches = {"segmentation": added.segmentation, "masking": added.masking}
    hardened = Network(network.config.model_copy(update=branches), network.backbone).eval()
    images = hardened.preprocess(torch.from_numpy(random_faces(4, seed=98)))
    measure_features(hardened.backbone, hardened.segmentation, hardened.masking, images)
    return hardened


def stirred(network, log_odds=0):
    """With repairs that are no longer the identity, and a finder that leans to `log_odds`."""
    torch.manual_seed(0)
    with torch.no_grad():
        for parameter in network.masking.parameters():
            parameter.add_(0.01 * torch.randn_like(parameter))
        network.segmentation.logit.weight.mul_(0.2)
        network.segmentation.logit.bias.fill_(log_odds)
    return network
