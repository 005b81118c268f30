"""Untrained networks that stand in for trained ones."""

import torch

from msml.config import ModelConfig
from msml.models import Network
from msml.models.probing import probe_faces
from msml.training.optimization.statistics import replacing_statistics


def settled_network(config: ModelConfig) -> Network:
    """Random weights under fitted BN statistics, without which half precision overflows."""
    torch.manual_seed(0)
    network = Network(config)
    faces = torch.from_numpy(probe_faces(16, network.backbone.input.size))
    with torch.no_grad(), replacing_statistics([network]):
        network(network.preprocess(faces))
    return network.eval()
