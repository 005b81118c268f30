"""Convolutions that work in units of a backbone's own spread, so that one rate suits any model."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

# A nearly dead channel is not blown up to the size of the others.
_SHARE_OF_MEAN_VARIANCE = 0.05


class ScaledConvolution(nn.Conv2d):
    """A 1×1 convolution whose weights are made from its parameters."""

    def plain_weights(self) -> tuple[Tensor, Tensor | None]:
        raise NotImplementedError

    def forward(self, features: Tensor) -> Tensor:
        return F.conv2d(features, *self.plain_weights())

    def plain(self) -> nn.Conv2d:
        """The same function with fixed weights, for inference."""
        weight, bias = self.plain_weights()
        plain = nn.Conv2d(self.in_channels, self.out_channels, 1, bias=False, device="meta")
        plain.weight = nn.Parameter(weight.detach())
        plain.bias = None if bias is None else nn.Parameter(bias.detach())
        return plain


class Reading(ScaledConvolution):
    """Reads standardised features. The standardising is done on its weights."""

    mean: Tensor
    spread: Tensor

    def __init__(self, channels: int, outputs: int) -> None:
        super().__init__(channels, outputs, 1)
        self.register_buffer("mean", torch.zeros(channels))
        self.register_buffer("spread", torch.ones(channels))

    def measure(self, features: Tensor) -> None:
        variance, mean = torch.var_mean(features.float(), (0, 2, 3))
        self.mean.copy_(mean)
        self.spread.copy_((variance + _SHARE_OF_MEAN_VARIANCE * variance.mean() + 1e-12).sqrt())

    def plain_weights(self) -> tuple[Tensor, Tensor]:
        assert self.bias is not None
        weight = self.weight / self.spread[:, None, None]
        return weight, self.bias - (weight.flatten(1) * self.mean).sum(1)


class Writing(ScaledConvolution):
    """What is added to the backbone's features, which starts as nothing."""

    spread: Tensor

    def __init__(self, inputs: int, channels: int) -> None:
        super().__init__(inputs, channels, 1, bias=False)
        nn.init.zeros_(self.weight)
        self.register_buffer("spread", torch.ones(channels))

    def plain_weights(self) -> tuple[Tensor, None]:
        return self.weight * self.spread[:, None, None, None], None


class Gain(ScaledConvolution):
    """A factor for each feature, which starts at 1 and is exactly 1 where its input is 0."""

    def __init__(self, inputs: int, channels: int) -> None:
        super().__init__(inputs, channels, 1, bias=False)
        nn.init.zeros_(self.weight)

    def plain_weights(self) -> tuple[Tensor, Tensor]:
        return self.weight, self.weight.new_ones(self.out_channels)


def resized(maps: Tensor, size: tuple[int, int]) -> Tensor:
    """Maps (N, C, H, W) at another size, by averaging where that size divides theirs."""
    (height, width), step = maps.shape[-2:], maps.shape[-2] // size[0]
    if (height, width) == size:
        return maps
    if (height, width) == (step * size[0], step * size[1]):
        return F.avg_pool2d(maps, step)
    return F.interpolate(maps, size, mode="bilinear")
