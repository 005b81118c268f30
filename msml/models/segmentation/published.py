"""The published segmentation branch: an IResNet encoder, large-kernel modules and a decoder."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from msml.config.model import SegmentationConfig
from msml.models.backbones.iresnet import CHANNELS, build_stages
from msml.models.layers import conv_bn_prelu, halved, scaled
from msml.models.preprocessing import InputSpec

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
