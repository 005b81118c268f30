"""Layers and helpers that the backbones, the segmentation branch and the FM operator share."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from msml.errors import MSMLError
from msml.plugins import load_plugin


def build_own_part(name: str, arguments: dict[str, Any], options: dict[str, Any]) -> nn.Module:
    """A user's `module:Class`, given `arguments` by position and `options` by name."""
    kind = load_plugin(name)
    if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
        raise MSMLError(f"'{name}' must be a subclass of torch.nn.Module.")
    try:
        inspect.signature(kind).bind(*arguments.values(), **options)
    except TypeError as error:
        call = ", ".join([*arguments, *(f"{key}={value!r}" for key, value in options.items())])
        raise MSMLError(f"'{name}' is built as {kind.__name__}({call}): {error}.") from None
    return kind(*arguments.values(), **options)


def shapes_of(value: Any) -> Any:
    """A tensor's shape as a tuple, a list for a sequence, and otherwise the name of the type."""
    if isinstance(value, tuple | list):
        return [shapes_of(each) for each in value]
    return tuple(value.shape) if isinstance(value, Tensor) else type(value).__name__


def scaled(channels: int, width: float) -> int:
    """`channels` times a width multiplier, as an even number."""
    return max(2, 2 * round(channels * width / 2))


def halved(side: int, times: int = 1) -> int:
    """A map's side after padded convolutions of stride 2."""
    return -(-side // 2**times)


def in_float32(features: Tensor) -> torch.autocast:
    """A context without mixed precision on the features' device, which may be `meta`."""
    return torch.autocast("cpu" if features.is_meta else features.device.type, enabled=False)


def conv(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)


def conv_bn_prelu(
    inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1
) -> nn.Sequential:
    return nn.Sequential(
        conv(inputs, outputs, kernel, stride, groups), nn.BatchNorm2d(outputs), nn.PReLU(outputs)
    )


def init_convolutions(module: nn.Module) -> None:
    """The paper's initialisation of IResNet and the FM operators: weights from N(0, 0.1²)."""
    for layer in module.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.normal_(layer.weight, std=0.1)


class EmbeddingLayer(nn.Module):
    """BN, flatten, dropout, then a linear layer and a BN of fixed scale in float32."""

    def __init__(self, channels: int, side: int, size: int, dropout: float) -> None:
        super().__init__()
        self.input_norm = nn.BatchNorm2d(channels)
        self.dropout = nn.Dropout(dropout)
        self.linear = nn.Linear(channels * side * side, size)
        self.output_norm = nn.BatchNorm1d(size)
        self.output_norm.weight.requires_grad_(False)

    def forward(self, features: Tensor) -> Tensor:
        flat = self.dropout(self.input_norm(features).flatten(1))
        with in_float32(flat):
            return self.output_norm(self.linear(flat.float()))
