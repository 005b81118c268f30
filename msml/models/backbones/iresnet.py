"""ArcFace: Additive Angular Margin Loss for Deep Face Recognition. Deng et al., CVPR 2019.

IResNet is that paper's backbone, as InsightFace trains it. The variant is from AdaFace: Quality
Adaptive Margin for Face Recognition (Kim et al., CVPR 2022), and CVLface and TFace use it too.
"""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional as F

from msml.config import ModelConfig
from msml.models.backbones.base import Backbone
from msml.models.layers import (
    EmbeddingLayer,
    conv,
    conv_bn_prelu,
    halved,
    init_convolutions,
    scaled,
)
from msml.models.preprocessing import InputSpec

DEPTHS = {
    "iresnet18": (2, 2, 2, 2),
    "iresnet34": (3, 4, 6, 3),
    "iresnet50": (3, 4, 14, 3),
    "iresnet100": (3, 13, 30, 3),
    "iresnet200": (6, 26, 60, 6),
}
ADAFACE_DEPTHS = dict(zip(("ir18", "ir34", "ir50", "ir101"), DEPTHS.values(), strict=False))
CHANNELS = (64, 128, 256, 512)


class Shortcut(nn.Conv2d):
    """The strided 1×1 convolution beside a stage's first block."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, 1, stride=2, bias=False)

    def forward(self, features: Tensor) -> Tensor:
        if self.training and features.is_cpu:
            # The same sum. PyTorch's own backward pass corrupts memory for narrow NHWC input.
            return F.conv2d(features[..., ::2, ::2], self.weight)
        return super().forward(features)


class Block(nn.Module):
    """BN, 3×3, BN, PReLU, 3×3 and BN, plus the input, with no activation after the sum."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            nn.BatchNorm2d(inputs),
            *conv_bn_prelu(inputs, outputs, 3),
            conv(outputs, outputs, 3, stride),
            nn.BatchNorm2d(outputs),
        )
        self.shortcut: nn.Module = nn.Identity()
        if stride > 1:
            self.shortcut = nn.Sequential(Shortcut(inputs, outputs), nn.BatchNorm2d(outputs))

    def forward(self, features: Tensor) -> Tensor:
        return self.body(features) + self.shortcut(features)


def build_stages(channels: Sequence[int], blocks: Sequence[int]) -> nn.ModuleList:
    """Stages that each halve the side. The first takes `channels[0]` channels."""
    return nn.ModuleList(
        nn.Sequential(
            Block(inputs, outputs, 2), *(Block(outputs, outputs, 1) for _ in range(count - 1))
        )
        for inputs, outputs, count in zip([channels[0], *channels], channels, blocks, strict=False)
    )


class IResNet(Backbone):
    depths = DEPTHS

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.input = InputSpec(config.input_size or 112)
        self.stage_channels = [scaled(channels, config.width) for channels in CHANNELS]
        self.embedding_size = config.embedding_size or 512
        self.stem = conv_bn_prelu(3, self.stage_channels[0], 3)
        blocks = config.blocks or self.depths[config.backbone]
        self.stages = build_stages(self.stage_channels, blocks)
        self.embedding = EmbeddingLayer(
            self.stage_channels[-1], halved(self.input.size, 4), self.embedding_size, config.dropout
        )
        init_convolutions(self)


class AdaFaceIResNet(IResNet):
    """No weights in the first stage's shortcut, and a last BN that learns nothing."""

    depths = ADAFACE_DEPTHS

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.stages.get_submodule("0.0").shortcut = nn.MaxPool2d(1, stride=2)
        self.embedding.get_submodule("output_norm").requires_grad_(False)
