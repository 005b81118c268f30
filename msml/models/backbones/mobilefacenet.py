"""MobileFaceNets: Efficient CNNs for Accurate Real-Time Face Verification on Mobile Devices.
Chen et al., 2018. This is the form that InsightFace trains.
"""

from torch import Tensor, nn

from msml.config import ModelConfig
from msml.models.backbones.base import Backbone
from msml.models.layers import conv, conv_bn_prelu, halved, in_float32, scaled
from msml.models.preprocessing import InputSpec


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, middle: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.is_residual = stride == 1
        self.body = nn.Sequential(
            conv_bn_prelu(inputs, middle, 1),
            conv_bn_prelu(middle, middle, 3, stride, groups=middle),
            nn.Sequential(conv(middle, outputs, 1), nn.BatchNorm2d(outputs)),
        )

    def forward(self, features: Tensor) -> Tensor:
        return self.body(features) + features if self.is_residual else self.body(features)


class DepthwiseEmbedding(nn.Module):
    """Pools with a depthwise kernel as large as the map, then projects in float32."""

    def __init__(self, inputs: int, middle: int, side: int, size: int, dropout: float) -> None:
        super().__init__()
        self.widen = conv_bn_prelu(inputs, middle, 1)
        self.pool = nn.Sequential(
            nn.Conv2d(middle, middle, side, groups=middle, bias=False), nn.BatchNorm2d(middle)
        )
        self.project = nn.Sequential(
            nn.Dropout(dropout), nn.Linear(middle, size, bias=False), nn.BatchNorm1d(size)
        )

    def forward(self, features: Tensor) -> Tensor:
        flat = self.pool(self.widen(features)).flatten(1)
        with in_float32(flat):
            return self.project(flat.float())


class MobileFaceNet(Backbone):
    """`blocks` counts the first stage's grouped convolutions, then the residual bottlenecks."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        narrow, wide, widest = (scaled(channels, config.width) for channels in (128, 256, 512))
        self.input = InputSpec(config.input_size or 112)
        self.stage_channels = [narrow, narrow, wide, wide]
        self.embedding_size = config.embedding_size or 512
        blocks = config.blocks or (1, 4, 6, 2)
        self.stem = conv_bn_prelu(3, narrow, 3, stride=2)
        grouped = [conv_bn_prelu(narrow, narrow, 3, groups=narrow // 2) for _ in range(blocks[0])]
        self.stages = nn.ModuleList([nn.Sequential(*grouped)])
        for stage, middle in enumerate((narrow, wide, widest), 1):
            inputs, outputs = self.stage_channels[stage - 1 : stage + 1]
            residual = [Bottleneck(outputs, outputs, outputs, 1) for _ in range(blocks[stage])]
            self.stages.append(nn.Sequential(Bottleneck(inputs, middle, outputs, 2), *residual))
        self.embedding = DepthwiseEmbedding(
            wide, widest, halved(self.input.size, 4), self.embedding_size, config.dropout
        )
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                nn.init.kaiming_normal_(layer.weight, mode="fan_out")
