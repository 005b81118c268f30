"""The recognition branch's backbones, by name."""

from msml.config import ModelConfig
from msml.errors import MSMLError, choices_hint
from msml.models.backbones.base import Backbone
from msml.models.backbones.iresnet import DEPTHS, IResNet

BACKBONES: dict[str, type[Backbone]] = dict.fromkeys(DEPTHS, IResNet)


def build_backbone(config: ModelConfig) -> Backbone:
    if config.backbone not in BACKBONES:
        hint = choices_hint(config.backbone, BACKBONES)
        raise MSMLError(f"model.backbone '{config.backbone}' is unknown. {hint}")
    return BACKBONES[config.backbone](config)
