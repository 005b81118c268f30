"""A Light CNN for Deep Face Representation with Noisy Labels. Wu et al., 2018.

This is LightCNN-29 v2, which takes grey faces and has no normalisation layers.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from msml.config import ModelConfig
from msml.models.backbones.base import Backbone
from msml.models.layers import halved, scaled
from msml.models.preprocessing import InputSpec

USUAL_SIDE = 128


class MaxFeatureMap(nn.Module):
    """MFM: a convolution to twice the width, then the larger of its two halves."""

    def __init__(self, inputs: int, outputs: int, kernel: int) -> None:
        super().__init__()
        self.filter = nn.Conv2d(inputs, 2 * outputs, kernel, padding=kernel // 2)

    def forward(self, features: Tensor) -> Tensor:
        return torch.maximum(*self.filter(features).chunk(2, 1))


class Block(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.body = nn.Sequential(*(MaxFeatureMap(channels, channels, 3) for _ in range(2)))

    def forward(self, features: Tensor) -> Tensor:
        return self.body(features) + features


class Pool(nn.Module):
    def forward(self, features: Tensor) -> Tensor:
        # Odd sides round up, as those of the segmentation maps do.
        mean = F.avg_pool2d(features, 2, ceil_mode=True, count_include_pad=False)
        return F.max_pool2d(features, 2, ceil_mode=True) + mean


def _blocks_and_group(count: int, inputs: int, outputs: int) -> list[nn.Module]:
    return [
        nn.Sequential(*(Block(inputs) for _ in range(count))),
        nn.Sequential(MaxFeatureMap(inputs, inputs, 1), MaxFeatureMap(inputs, outputs, 3)),
    ]


class LightCNN(Backbone):
    """`blocks` counts the four runs of residual blocks, of which the last stage holds two."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.input = InputSpec(config.input_size or USUAL_SIDE, mean=(0.0,), std=(255.0,))
        self.stage_channels = [scaled(channels, config.width) for channels in (48, 96, 192, 128)]
        self.embedding_size = config.embedding_size or 256
        first, second, third, last = self.stage_channels
        blocks = config.blocks or (1, 2, 3, 4)
        self.stem = MaxFeatureMap(1, first, 5)
        stages = [
            [],
            _blocks_and_group(blocks[0], first, second),
            _blocks_and_group(blocks[1], second, third),
            _blocks_and_group(blocks[2], third, last) + _blocks_and_group(blocks[3], last, last),
        ]
        self.stages = nn.ModuleList(nn.Sequential(*layers, Pool()) for layers in stages)
        self.embedding = nn.Sequential(
            nn.Flatten(),
            nn.Linear(last * halved(self.input.size, 4) ** 2, self.embedding_size),
            nn.Dropout(config.dropout),
        )
