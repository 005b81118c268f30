"""The occlusion segmentation branch: the published one, two smaller designs, or a user's."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from msml.config.model import SegmentationConfig
from msml.errors import MSMLError, choices_hint
from msml.models.backbones import Backbone
from msml.models.backbones.iresnet import CHANNELS, build_stages
from msml.models.layers import (
    Residual,
    build_own_part,
    conv,
    conv_bn_prelu,
    halved,
    scaled,
    shapes_of,
    u_net_maps,
)
from msml.models.preprocessing import InputSpec
from msml.plugins import is_plugin

# The published segmentation branch: an IResNet encoder, large-kernel modules and a decoder.

_DEEPEST_CHANNELS = 8


class LargeKernel(nn.Module):
    """The module G: a 7×7 field of view from two paths of thin convolutions."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()

        def path(first: tuple[int, int], second: tuple[int, int]) -> nn.Sequential:
            return nn.Sequential(
                nn.Conv2d(inputs, outputs, first, padding=(first[0] // 2, first[1] // 2)),
                nn.Conv2d(outputs, outputs, second, padding=(second[0] // 2, second[1] // 2)),
            )

        self.tall_first = path((7, 1), (1, 7))
        self.wide_first = path((1, 7), (7, 1))

    def forward(self, features: Tensor) -> Tensor:
        return self.tall_first(features) + self.wide_first(features)


class Upsample(nn.ConvTranspose2d):
    """The module U, which doubles a map to reach `side`."""

    def __init__(self, inputs: int, outputs: int, side: int) -> None:
        super().__init__(inputs, outputs, 3 if side % 2 else 4, stride=2, padding=1, bias=False)


class MaskLogits(Upsample):
    """The last U and the mean of each half of its channels, folded into one small kernel."""

    def forward(self, features: Tensor) -> Tensor:  # type: ignore[override]
        weight = self.weight.unflatten(1, (2, -1)).mean(2)
        return F.conv_transpose2d(features, weight, stride=2, padding=1)


class Segmentation(nn.Module):
    def __init__(self, spec: InputSpec, width: float, config: SegmentationConfig) -> None:
        super().__init__()
        blocks, maps = config.blocks, config.channels
        widths = [scaled(channels, width) for channels in CHANNELS]
        self.map_channels = (maps,) * 4
        self.stem = conv_bn_prelu(spec.channels, widths[0], 3, stride=2)
        self.stages = build_stages(widths, [blocks] * 4)
        self.norm = nn.BatchNorm2d(widths[-1])
        # Both lists run from the deepest map up.
        self.large_kernels = nn.ModuleList(
            [LargeKernel(widths[-1], _DEEPEST_CHANNELS)]
            + [LargeKernel(channels, maps) for channels in [*widths[-2::-1], widths[0]]]
        )
        self.upsamples = nn.ModuleList(
            Upsample(_DEEPEST_CHANNELS if level == 4 else 2 * maps, maps, halved(spec.size, level))
            for level in (4, 3, 2, 1)
        )
        self.logits = MaskLogits(2 * maps, maps, spec.size)

    def forward(self, images: Tensor, with_mask: bool) -> tuple[list[Tensor], Tensor | None]:
        """Four maps, at 1/2 to 1/16 of the side, and the full-size mask logits if wanted."""
        encoded = [self.stem(images)]
        for stage in self.stages:
            encoded.append(stage(encoded[-1]))
        maps = [self.upsamples[0](self.large_kernels[0](self.norm(encoded.pop())))]
        for level in (1, 2, 3):
            joined = torch.cat([maps[0], self.large_kernels[level](encoded.pop())], 1)
            maps.insert(0, self.upsamples[level](joined))
        if not with_mask:
            return maps, None
        return maps, self.logits(torch.cat([maps[0], self.large_kernels[4](encoded.pop())], 1))


# The lite segmentation branch: a thin U-Net that does its thinking on the small maps.

_CHANNELS = (32, 64, 96, 128)


class LiteSegmentation(nn.Module):
    def __init__(self, spec: InputSpec, width: float, config: SegmentationConfig) -> None:
        super().__init__()
        blocks = config.blocks
        half, quarter, eighth, sixteenth = (scaled(channels, width) for channels in _CHANNELS)

        def deep_stage(inputs: int, outputs: int) -> nn.Sequential:
            return nn.Sequential(
                conv_bn_prelu(inputs, outputs, 3, stride=2),
                *(Residual(*conv_bn_prelu(outputs, outputs, 3)) for _ in range(blocks)),
            )

        self.encoder = nn.ModuleList(
            [
                conv_bn_prelu(spec.channels, half, 3, stride=2),
                conv_bn_prelu(half, quarter, 3, stride=2),
                deep_stage(quarter, eighth),
                deep_stage(eighth, sixteenth),
            ]
        )
        # From the deepest map up. Each narrows its map to the next one's width, then joins it.
        self.decoder = nn.ModuleList(
            [
                conv_bn_prelu(sixteenth, eighth, 1),
                conv_bn_prelu(eighth, quarter, 3),
                conv_bn_prelu(quarter, half, 3),
                conv_bn_prelu(half, half, 1),
            ]
        )
        self.logits = nn.Conv2d(half, 2, 3, padding=1)
        self.map_channels = (half, half, quarter, eighth)

    def forward(self, images: Tensor, with_mask: bool) -> tuple[list[Tensor], Tensor | None]:
        """Four maps, at 1/2 to 1/16 of the side, and the full-size mask logits if wanted."""
        maps = u_net_maps(self.encoder, self.decoder, images)
        if not with_mask:
            return maps, None
        return maps, F.interpolate(self.logits(maps[0]), images.shape[-2:], mode="bilinear")


# A U-Net of depthwise-separable convolutions: deeper and wider than `lite` for its compute.

_CHANNELS_SEPARABLE = (64, 128, 160, 192)
_LAST_CHANNELS = 48


def _dense(inputs: int, outputs: int, kernel: int = 1, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(conv(inputs, outputs, kernel, stride), nn.BatchNorm2d(outputs), nn.ReLU())


def _separable(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(conv(inputs, inputs, kernel, stride, inputs), *_dense(inputs, outputs))


class _Places(nn.Module):
    """A learned bias for each place. Faces are aligned, so the place says what to expect."""

    def __init__(self, channels: int, side: int) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(1, channels, side, side))

    def forward(self, features: Tensor) -> Tensor:
        return features + self.bias.to(features.dtype)


class SeparableSegmentation(nn.Module):
    def __init__(self, spec: InputSpec, width: float, config: SegmentationConfig) -> None:
        super().__init__()
        blocks = config.blocks
        half, quarter, eighth, sixteenth = (
            scaled(channels, width) for channels in _CHANNELS_SEPARABLE
        )
        last = scaled(_LAST_CHANNELS, width)

        def residuals(channels: int, kernel: int, count: int) -> list[nn.Module]:
            return [Residual(*_separable(channels, channels, kernel)) for _ in range(count)]

        self.encoder = nn.ModuleList(
            [
                _dense(spec.channels, half, 3, stride=2),
                nn.Sequential(
                    _separable(half, quarter, stride=2),
                    _Places(quarter, halved(spec.size, 2)),
                    *residuals(quarter, 5, 2 * blocks),
                ),
                nn.Sequential(
                    _separable(quarter, eighth, stride=2), *residuals(eighth, 5, 2 * blocks)
                ),
                nn.Sequential(
                    _separable(eighth, sixteenth, stride=2), *residuals(sixteenth, 3, blocks)
                ),
            ]
        )
        self.decoder = nn.ModuleList(
            [
                _dense(sixteenth, eighth),
                _separable(eighth, quarter),
                _separable(quarter, half),
                _separable(half, last),
            ]
        )
        self.logit = nn.Conv2d(last, 1, 1)
        self.map_channels = (last, half, quarter, eighth)

    def forward(self, images: Tensor, with_mask: bool) -> tuple[list[Tensor], Tensor | None]:
        """Four maps, at 1/2 to 1/16 of the side, and the full-size mask logits if wanted."""
        maps = u_net_maps(self.encoder, self.decoder, images)
        if not with_mask:
            return maps, None
        logit = F.interpolate(self.logit(maps[0]), images.shape[-2:], mode="bilinear")
        return maps, torch.cat([logit, -logit], 1)


# The occlusion segmentation branches that read pixels: ours by name, or a user's own.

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
