"""The layers of a backbone that was rebuilt from a graph.

Weight files store these kinds and their settings by name, so neither may be renamed.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from pydantic import NonNegativeInt
from torch import Tensor, nn
from torch.nn import functional as F

from msml.config.section import Section
from msml.models.layers import in_float32


class Layer(Section):
    kind: str
    inputs: list[NonNegativeInt]
    """Values are numbered: 0 is the image, and n is the result of the nth layer."""
    settings: dict[str, bool | int | float | str | list[int] | None]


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


class Operand(nn.Module):
    """Passes on one of its inputs, in the place of a layer that is no longer needed."""

    def __init__(self, place: int) -> None:
        super().__init__()
        self.place = place

    def forward(self, *operands: Tensor) -> Tensor:
        return operands[self.place]


class Float32Linear(nn.Linear):
    """The embedding layer sums thousands of terms, which can overflow in float16."""

    def forward(self, features: Tensor) -> Tensor:
        with in_float32(features):
            return super().forward(features.float())


def _reshape(features: Tensor, shape: list[int]) -> Tensor:
    return features.reshape(-1, *shape)


def _join(*inputs: Tensor, axis: int) -> Tensor:
    """A constant among them, such as a class token, is repeated for each face."""
    full = next((each for each in inputs if each.shape[0] != 1), None)
    if full is not None:
        # Unlike `expand`, adding zeros leaves an exported graph no shapes to compute.
        inputs = tuple(
            each + 0 * full.narrow(axis, 0, 1) if each.shape[0] == 1 else each for each in inputs
        )
    return torch.cat(inputs, axis)


def _slice(features: Tensor, start: int, end: int, axis: int) -> Tensor:
    return features.narrow(axis, start, end - start)


def _take(features: Tensor, axis: int, indices: list[int]) -> Tensor:
    return features.index_select(axis, torch.tensor(indices, device=features.device))


def _where(condition: Tensor, chosen: Tensor, otherwise: Tensor) -> Tensor:
    return torch.where(condition.bool(), chosen, otherwise)


def _reduction(function: Callable[..., Tensor], axes: Sequence[int]) -> nn.Module:
    return Function(function, dim=axes, keepdim=True)


def _hard_sigmoid(features: Tensor, slope: float, offset: float) -> Tensor:
    return (features * slope + offset).clamp(0, 1)


# Every setting is spelled out, so that a file cannot pass others, such as a device.
LAYERS: dict[str, Callable[..., nn.Module]] = {
    "conv": lambda inputs, outputs, kernel, stride, padding, dilation, groups, bias: nn.Conv2d(
        inputs, outputs, tuple(kernel), tuple(stride), tuple(padding), tuple(dilation), groups, bias
    ),
    "linear": lambda inputs, outputs, bias: Float32Linear(inputs, outputs, bias),
    "dense": lambda inputs, outputs, bias: nn.Linear(inputs, outputs, bias),
    "matmul": lambda: Function(torch.matmul),
    "softmax": lambda axis: nn.Softmax(axis),
    "layer_norm": lambda shape, eps: nn.LayerNorm(shape, eps),
    "batch_norm_1d": lambda channels, eps: nn.BatchNorm1d(channels, eps),
    "batch_norm_2d": lambda channels, eps: nn.BatchNorm2d(channels, eps),
    "prelu": lambda channels: nn.PReLU(channels),
    "constant": lambda shape: Constant(shape),
    "relu": lambda: nn.ReLU(),
    "leaky_relu": lambda slope: nn.LeakyReLU(slope),
    "sigmoid": lambda: nn.Sigmoid(),
    "tanh": lambda: nn.Tanh(),
    "gelu": lambda approximate: nn.GELU(approximate),
    "elu": lambda scale: nn.ELU(scale),
    "mish": lambda: nn.Mish(),
    "softplus": lambda: nn.Softplus(),
    "hard_swish": lambda: nn.Hardswish(),
    "hard_sigmoid": lambda slope, offset: Function(_hard_sigmoid, slope=slope, offset=offset),
    "clip": lambda low, high: Function(torch.clamp, min=low, max=high),
    "add": lambda: Function(torch.add),
    "sub": lambda: Function(torch.sub),
    "mul": lambda: Function(torch.mul),
    "div": lambda: Function(torch.div),
    "max": lambda: Function(torch.maximum),
    "min": lambda: Function(torch.minimum),
    "greater": lambda: Function(torch.gt),
    "where": lambda: Function(_where),
    "power": lambda exponent: Function(torch.pow, exponent=exponent),
    "abs": lambda: Function(torch.abs),
    "erf": lambda: Function(torch.erf),
    "exp": lambda: Function(torch.exp),
    "log": lambda: Function(torch.log),
    "negate": lambda: Function(torch.neg),
    "reciprocal": lambda: Function(torch.reciprocal),
    "sqrt": lambda: Function(torch.sqrt),
    "max_pool": lambda kernel, stride, padding, round_up: nn.MaxPool2d(
        kernel, stride, padding, ceil_mode=round_up
    ),
    "mean_pool": lambda kernel, stride, padding, round_up, count_padding: nn.AvgPool2d(
        kernel, stride, padding, round_up, count_padding
    ),
    "global_pool": lambda: _reduction(torch.mean, (2, 3)),
    "pad": lambda sides, mode="constant", value=None: Function(
        F.pad, pad=sides, mode=mode, value=value
    ),
    "columns": lambda start, end: Function(_slice, start=start, end=end, axis=3),
    "permute": lambda axes: Function(torch.permute, dims=axes),
    "resize": lambda size, mode="bilinear", align_corners=None: Function(
        F.interpolate, size=size, mode=mode, align_corners=align_corners
    ),
    "reshape": lambda shape: Function(_reshape, shape=shape),
    "join": lambda axis=1: Function(_join, axis=axis),
    "slice": lambda start, end, axis=1: Function(_slice, start=start, end=end, axis=axis),
    "take": lambda axis, indices: Function(_take, axis=axis, indices=indices),
    "length": lambda axes=(1,): _reduction(torch.linalg.vector_norm, axes),
    "mean": lambda axes: _reduction(torch.mean, axes),
    "sum": lambda axes: _reduction(torch.sum, axes),
    "largest": lambda axes: _reduction(torch.amax, axes),
}
