"""The layers of a backbone that was rebuilt from a graph.

Weight files store these kinds and their settings by name, so neither may be renamed.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from msml.models.layers import in_float32


class Function(nn.Module):
    def __init__(self, function: Callable[..., Tensor], **settings: Any) -> None:
        super().__init__()
        self.function = partial(function, **settings)

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.function(*inputs)


class Constant(nn.Module):
    value: Tensor

    def __init__(self, shape: list[int]) -> None:
        super().__init__()
        self.register_buffer("value", torch.ones(shape))

    def forward(self) -> Tensor:
        return self.value


class Float32Linear(nn.Linear):
    """The embedding layer sums thousands of terms, which can overflow in float16."""

    def forward(self, features: Tensor) -> Tensor:
        with in_float32(features):
            return super().forward(features.float())


def _reshape(features: Tensor, shape: list[int]) -> Tensor:
    return features.reshape(-1, *shape)


def _join(*inputs: Tensor) -> Tensor:
    return torch.cat(inputs, 1)


def _slice(features: Tensor, start: int, end: int) -> Tensor:
    return features[:, start:end]


def _columns(features: Tensor, start: int, end: int) -> Tensor:
    return features[:, :, :, start:end]


def _resize(features: Tensor, size: list[int]) -> Tensor:
    return F.interpolate(features, size, mode="bilinear")


def _hard_sigmoid(features: Tensor, slope: float, offset: float) -> Tensor:
    return (features * slope + offset).clamp(0, 1)


# Every setting is spelled out, so that a file cannot pass others, such as a device.
LAYERS: dict[str, Callable[..., nn.Module]] = {
    "conv": lambda inputs, outputs, kernel, stride, padding, dilation, groups, bias: nn.Conv2d(
        inputs, outputs, tuple(kernel), tuple(stride), tuple(padding), tuple(dilation), groups, bias
    ),
    "linear": lambda inputs, outputs, bias: Float32Linear(inputs, outputs, bias),
    "batch_norm_1d": lambda channels, eps: nn.BatchNorm1d(channels, eps),
    "batch_norm_2d": lambda channels, eps: nn.BatchNorm2d(channels, eps),
    "prelu": lambda channels: nn.PReLU(channels),
    "constant": lambda shape: Constant(shape),
    "relu": lambda: nn.ReLU(),
    "leaky_relu": lambda slope: nn.LeakyReLU(slope),
    "sigmoid": lambda: nn.Sigmoid(),
    "tanh": lambda: nn.Tanh(),
    "hard_swish": lambda: nn.Hardswish(),
    "hard_sigmoid": lambda slope, offset: Function(_hard_sigmoid, slope=slope, offset=offset),
    "clip": lambda low, high: Function(torch.clamp, min=low, max=high),
    "add": lambda: Function(torch.add),
    "sub": lambda: Function(torch.sub),
    "mul": lambda: Function(torch.mul),
    "div": lambda: Function(torch.div),
    "max": lambda: Function(torch.maximum),
    "max_pool": lambda kernel, stride, padding, round_up: nn.MaxPool2d(
        kernel, stride, padding, ceil_mode=round_up
    ),
    "mean_pool": lambda kernel, stride, padding, round_up, count_padding: nn.AvgPool2d(
        kernel, stride, padding, round_up, count_padding
    ),
    "global_pool": lambda: nn.AdaptiveAvgPool2d(1),
    "pad": lambda sides, mode="constant", value=None: Function(
        F.pad, pad=sides, mode=mode, value=value
    ),
    "columns": lambda start, end: Function(_columns, start=start, end=end),
    "permute": lambda axes: Function(torch.permute, dims=axes),
    "resize": lambda size: Function(_resize, size=size),
    "reshape": lambda shape: Function(_reshape, shape=shape),
    "join": lambda: Function(_join),
    "slice": lambda start, end: Function(_slice, start=start, end=end),
    "length": lambda: Function(torch.linalg.vector_norm, dim=1, keepdim=True),
}
