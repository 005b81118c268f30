"""A U-Net of depthwise-separable convolutions: deeper and wider than `lite` for its compute."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from msml.config.model import SegmentationConfig
from msml.models.layers import Residual, conv, halved, scaled, u_net_maps
from msml.models.preprocessing import InputSpec

_CHANNELS = (64, 128, 160, 192)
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
        half, quarter, eighth, sixteenth = (scaled(channels, width) for channels in _CHANNELS)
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
