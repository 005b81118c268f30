"""The occlusion segmentation branches that read pixels: ours by name, or a user's own."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from msml.config.model import SegmentationConfig
from msml.errors import MSMLError, choices_hint
from msml.models.backbones import Backbone
from msml.models.layers import build_own_part, shapes_of
from msml.models.segmentation.lite import LiteSegmentation
from msml.models.segmentation.published import Segmentation
from msml.models.segmentation.separable import SeparableSegmentation
from msml.plugins import is_plugin

DESIGNS = {"published": Segmentation, "lite": LiteSegmentation, "separable": SeparableSegmentation}


def build_segmentation(config: SegmentationConfig, backbone: Backbone) -> nn.Module:
    """A branch with `map_channels`, the channels of its map for each of `backbone`'s stages."""
    name, stages = config.design, len(backbone.stage_channels)
    if name in DESIGNS:
        width = config.width or min(max(max(backbone.stage_channels) / 512, 0.25), 1.0)
        return DESIGNS[name](backbone.input, width, config)
    if not is_plugin(name):
        hint = choices_hint(name, [*DESIGNS, "features", "module:Class"])
        raise MSMLError(f"model.segmentation.design '{name}' is unknown. {hint}")
    branch = build_own_part(name, {"spec": backbone.input}, config.options)
    channels = getattr(branch, "map_channels", None)
    if not isinstance(channels, Sequence) or len(channels) < stages:
        raise MSMLError(
            f"The segmentation branch '{name}' must set `map_channels` in its __init__: a list of "
            f"its maps' channels, one for each of the {stages} stages."
        )
    branch.register_forward_hook(partial(_check_output, name))
    return branch


def _check_output(name: str, branch: Any, inputs: tuple[Tensor], output: Any) -> None:
    count, _, height, width = inputs[0].shape
    match shapes_of(output):
        case [list(maps), logits] if logits == (count, 2, height, width):
            found = [shape[:2] if len(shape) == 4 else None for shape in maps]
            if found == [(count, channels) for channels in branch.map_channels]:
                return
    raise MSMLError(
        f"The segmentation branch '{name}' must return (maps, mask logits): a list of maps "
        f"({count}, C, h, w) whose C are its map_channels, {list(branch.map_channels)}, and logits "
        f"{(count, 2, height, width)}. It returned {shapes_of(output)}."
    )
