"""The segmentation branches that read pixels, by name.

A design is a module built as `Class(spec, width, config)`. It has `map_channels`, and its
`forward(images, with_mask)` gives the four maps for the masking operators, and the mask logits.
"""

from collections.abc import Callable

from torch import nn

from msml.config.model import SegmentationConfig
from msml.errors import MSMLError, choices_hint
from msml.models.backbones import Backbone
from msml.models.preprocessing import InputSpec
from msml.models.segmentation.lite import LiteSegmentation
from msml.models.segmentation.published import Segmentation
from msml.models.segmentation.separable import SeparableSegmentation

DESIGNS: dict[str, Callable[[InputSpec, float, SegmentationConfig], nn.Module]] = {
    "published": Segmentation,
    "lite": LiteSegmentation,
    "separable": SeparableSegmentation,
}


def build_segmentation(config: SegmentationConfig, backbone: Backbone) -> nn.Module:
    if config.design not in DESIGNS:
        hint = choices_hint(config.design, [*DESIGNS, "features"])
        raise MSMLError(f"model.segmentation.design '{config.design}' is unknown. {hint}")
    width = config.width or min(max(max(backbone.stage_channels) / 512, 0.25), 1.0)
    return DESIGNS[config.design](backbone.input, width, config)
