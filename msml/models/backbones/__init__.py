"""The recognition branch's backbones, by name."""

from msml.config import ModelConfig
from msml.errors import MSMLError, choices_hint
from msml.models.backbones.base import Backbone
from msml.models.backbones.graph import GRAPH_BACKBONE
from msml.models.backbones.iresnet import ADAFACE_DEPTHS, DEPTHS, AdaFaceIResNet, IResNet
from msml.models.backbones.lightcnn import USUAL_SIDE, LightCNN
from msml.models.backbones.mobilefacenet import MobileFaceNet
from msml.models.backbones.timm_model import TimmBackbone
from msml.models.preprocessing import InputSpec
from msml.plugins import is_plugin, load_plugin

BACKBONES: dict[str, type[Backbone]] = {
    **dict.fromkeys(DEPTHS, IResNet),
    **dict.fromkeys(ADAFACE_DEPTHS, AdaFaceIResNet),
    "lightcnn29": LightCNN,
    "mobilefacenet": MobileFaceNet,
}


def build_backbone(config: ModelConfig) -> Backbone:
    """The untrained backbone that `config` names: one of ours, timm's or a user's."""
    name = config.backbone
    if name.startswith("timm:"):
        return TimmBackbone(config)
    if name == GRAPH_BACKBONE:
        raise MSMLError(f"model.backbone '{name}' comes from an ONNX file. Pass it with --init.")
    if is_plugin(name):
        return _build_plugin(config)
    if name not in BACKBONES:
        hint = choices_hint(name, [*BACKBONES, "timm:NAME", "module:Class"])
        raise MSMLError(f"model.backbone '{name}' is unknown. {hint}")
    return BACKBONES[name](config)


def input_side(config: ModelConfig) -> int:
    """The side of the crops that the backbone takes, as far as is known before it is built."""
    return config.input_size or (USUAL_SIDE if config.backbone == "lightcnn29" else 112)


def _build_plugin(config: ModelConfig) -> Backbone:
    plugin = load_plugin(config.backbone)
    if not (isinstance(plugin, type) and issubclass(plugin, Backbone)):
        raise MSMLError(f"The backbone '{config.backbone}' must subclass msml.models.Backbone.")
    backbone = plugin(config)
    if not (
        isinstance(getattr(backbone, "input", None), InputSpec)
        and hasattr(backbone, "stage_channels")
        and hasattr(backbone, "embedding_size")
    ):
        raise MSMLError(
            f"The backbone '{config.backbone}' must set `input` (an InputSpec), "
            "`stage_channels` and `embedding_size` in its __init__."
        )
    return backbone
