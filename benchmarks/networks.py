"""Untrained networks that stand in for trained ones."""

from pathlib import Path

import torch

from msml.config import Config, ModelConfig
from msml.config.run import SyntheticConfig
from msml.data.synthetic import SyntheticSet
from msml.models import Network
from msml.models.onnx.session import noise_faces
from msml.training.batch_norm import replacing_statistics
from msml.training.plan import choose_task
from msml.training.runtime.acceleration import choose_precision
from msml.training.runtime.processes import Processes
from msml.training.sources import Sources
from msml.training.storage.run_folder import RunFolder
from msml.training.tasks.base import Setup, Task


def settled_network(config: ModelConfig) -> Network:
    """Random weights under fitted BN statistics, without which half precision overflows."""
    torch.manual_seed(0)
    network = Network(config)
    faces = torch.from_numpy(noise_faces(16, network.backbone.input.size))
    with torch.no_grad(), replacing_statistics([network]):
        network(network.preprocess(faces))
    return network.eval()


def new_task(config: Config, processes: Processes) -> Task:
    """A run's step without the run. The caller brings the batches."""
    precision = getattr(torch, choose_precision(config.train, processes.device, None))
    sources = Sources(SyntheticSet(SyntheticConfig()))
    setup = Setup(config, sources, processes, RunFolder(Path()), precision)
    return choose_task(config).build(setup)
