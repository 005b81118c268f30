"""The paper's occlusion segmentation branch (OSB), and two smaller designs of ours.

A branch takes the face, and gives a segmentation map S for each stage's FM operator and the logits
of the occlusion mask. The published one encodes the face as x0 to x4, with a stem and IResNet-18's
four stages. It decodes them with large-kernel modules G and upsamplings U, where ‖ joins channels:

    s0 = U(G(x4))    s1 = U(s0 ‖ G(x3))    s2 = U(s1 ‖ G(x2))    s3 = U(s2 ‖ G(x1))
    s4 = U(s3 ‖ G(x0))

s3, s2, s1 and s0 are the maps of stages 1 to 4. The two logits, occluded and visible, are the means
of the two halves of s4's channels.
"""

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
from msml.models.layers import build_own_part, conv, conv_bn_prelu, halved, scaled, shapes_of
from msml.models.preprocessing import InputSpec
from msml.plugins import is_plugin

Segmented = tuple[list[Tensor], Tensor | None]
"""Four maps S, at 1/2 to 1/16 of the side, and the mask logits (N, 2, H, W) if they are wanted."""

_DEEPEST_CHANNELS = 8
_LITE_CHANNELS = (32, 64, 96, 128)
_SEPARABLE_CHANNELS, _SEPARABLE_LAST_CHANNELS = (64, 128, 160, 192), 48


class Segmentation(nn.Module):
    """The published branch. `width` multiplies the channels of its encoder."""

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
            [_LargeKernel(widths[-1], _DEEPEST_CHANNELS)]
            + [_LargeKernel(channels, maps) for channels in [*widths[-2::-1], widths[0]]]
        )
        self.upsamples = nn.ModuleList(
            _Upsample(_DEEPEST_CHANNELS if level == 4 else 2 * maps, maps, halved(spec.size, level))
            for level in (4, 3, 2, 1)
        )
        self.logits = _MaskLogits(2 * maps, maps, spec.size)

    def forward(self, images: Tensor, with_mask: bool) -> Segmented:
        x = [self.stem(images)]
        for stage in self.stages:
            x.append(stage(x[-1]))
        G, U = self.large_kernels, self.upsamples
        s0 = U[0](G[0](self.norm(x.pop())))
        s1 = U[1](torch.cat([s0, G[1](x.pop())], 1))
        s2 = U[2](torch.cat([s1, G[2](x.pop())], 1))
        s3 = U[3](torch.cat([s2, G[3](x.pop())], 1))
        logits = self.logits(torch.cat([s3, G[4](x.pop())], 1)) if with_mask else None
        return [s3, s2, s1, s0], logits


class _LargeKernel(nn.Module):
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


class _Upsample(nn.ConvTranspose2d):
    """The module U, which doubles a map to reach `side`."""

    def __init__(self, inputs: int, outputs: int, side: int) -> None:
        super().__init__(inputs, outputs, 3 if side % 2 else 4, stride=2, padding=1, bias=False)


class _MaskLogits(_Upsample):
    """The last U and the mean of each half of its channels, folded into one small kernel."""

    def forward(self, features: Tensor) -> Tensor:  # type: ignore[override]
        weight = self.weight.unflatten(1, (2, -1)).mean(2)
        return F.conv_transpose2d(features, weight, stride=2, padding=1)


class LiteSegmentation(nn.Module):
    """The design `lite`: a thin U-Net that does most of its work on the small maps."""

    def __init__(self, spec: InputSpec, width: float, config: SegmentationConfig) -> None:
        super().__init__()
        blocks = config.blocks
        half, quarter, eighth, sixteenth = (scaled(channels, width) for channels in _LITE_CHANNELS)

        def deep_stage(inputs: int, outputs: int) -> nn.Sequential:
            return nn.Sequential(
                conv_bn_prelu(inputs, outputs, 3, stride=2),
                *(_Residual(*conv_bn_prelu(outputs, outputs, 3)) for _ in range(blocks)),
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

    def forward(self, images: Tensor, with_mask: bool) -> Segmented:
        maps = _u_net_maps(self.encoder, self.decoder, images)
        if not with_mask:
            return maps, None
        return maps, F.interpolate(self.logits(maps[0]), images.shape[-2:], mode="bilinear")


class SeparableSegmentation(nn.Module):
    """The design `separable`: a U-Net of depthwise-separable convolutions, deeper than `lite`."""

    def __init__(self, spec: InputSpec, width: float, config: SegmentationConfig) -> None:
        super().__init__()
        blocks = config.blocks
        half, quarter, eighth, sixteenth = (
            scaled(channels, width) for channels in _SEPARABLE_CHANNELS
        )
        last = scaled(_SEPARABLE_LAST_CHANNELS, width)

        def residuals(channels: int, kernel: int, count: int) -> list[nn.Module]:
            return [_Residual(*_separable(channels, channels, kernel)) for _ in range(count)]

        self.encoder = nn.ModuleList(
            [
                _dense(spec.channels, half, 3, stride=2),
                nn.Sequential(
                    _separable(half, quarter, stride=2),
                    _PositionBias(quarter, halved(spec.size, 2)),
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

    def forward(self, images: Tensor, with_mask: bool) -> Segmented:
        maps = _u_net_maps(self.encoder, self.decoder, images)
        if not with_mask:
            return maps, None
        logit = F.interpolate(self.logit(maps[0]), images.shape[-2:], mode="bilinear")
        return maps, torch.cat([logit, -logit], 1)


def _u_net_maps(encoder: nn.ModuleList, decoder: nn.ModuleList, images: Tensor) -> list[Tensor]:
    """The decoder's maps, largest first. It goes up from the deepest, and joins by sums."""
    encoded = [images]
    for stage in encoder:
        encoded.append(stage(encoded[-1]))
    maps: list[Tensor] = []
    for layer in decoder:
        features = encoded.pop()
        if maps:
            features = features + F.interpolate(maps[0], features.shape[-2:])
        maps.insert(0, layer(features))
    return maps


class _Residual(nn.Sequential):
    def forward(self, features: Tensor) -> Tensor:
        return features + super().forward(features)


def _dense(inputs: int, outputs: int, kernel: int = 1, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(conv(inputs, outputs, kernel, stride), nn.BatchNorm2d(outputs), nn.ReLU())


def _separable(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(conv(inputs, inputs, kernel, stride, inputs), *_dense(inputs, outputs))


class _PositionBias(nn.Module):
    """A learned bias for each position. In an aligned face, the position says what to expect."""

    def __init__(self, channels: int, side: int) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(1, channels, side, side))

    def forward(self, features: Tensor) -> Tensor:
        return features + self.bias.to(features.dtype)


DESIGNS = {"published": Segmentation, "lite": LiteSegmentation, "separable": SeparableSegmentation}


def build_segmentation(config: SegmentationConfig, backbone: Backbone) -> nn.Module:
    """Our branch of that design, or a user's. Its `map_channels` are those of each stage's map."""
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
