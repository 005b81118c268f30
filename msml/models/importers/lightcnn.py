"""The LightCNN-29 v2 checkpoint, from which the published LightCNN run starts."""

from collections.abc import Mapping

from torch import Tensor

from msml.config import ModelConfig
from msml.config.model import SegmentationConfig
from msml.models.assembly import assemble
from msml.models.importers.names import LIGHTCNN, respell
from msml.models.network import Network

_CLASSIFIER = "fc2."


def holds_lightcnn(tensors: Mapping[str, Tensor]) -> bool:
    return "conv1.filter.weight" in tensors


def import_lightcnn(tensors: Mapping[str, Tensor]) -> Network:
    config = ModelConfig(backbone="lightcnn29", segmentation=SegmentationConfig(enabled=False))
    return assemble(
        lambda: Network(config),
        {name: tensor for name, tensor in tensors.items() if not name.startswith(_CLASSIFIER)},
        name_in_file=lambda key: respell(key.removeprefix("backbone."), LIGHTCNN),
    )
