"""The layers of hardening: convolutions on a backbone's standardised features, and a warp."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from msml.models.layers import in_float32
from msml.models.onnx.realigner import pixel_centres

# A nearly dead channel is not blown up to the size of the others.
_SHARE_OF_MEAN_VARIANCE = 0.05


class ScaledConvolution(nn.Conv2d):
    """A 1×1 convolution whose weights are a function of its parameters.

    Subclasses scale by each channel's std (`spread`), so one learning rate suits any backbone.
    """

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


class InputConvolution(ScaledConvolution):
    """A convolution of standardised features, with the standardising folded into its weights."""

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


class OutputConvolution(ScaledConvolution):
    """Gives a residual to add to the backbone's features. It is zero-initialised."""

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


class Warp(nn.Module):
    """Zooms, turns and shifts square images, in operators that every ONNX runner has.

    output(p) = input(T(p)), for a similarity transform T: a *move* of `models/onnx/realigner.py`.
    """

    centres: Tensor

    def __init__(self, side: int) -> None:
        super().__init__()
        keep_constants(self, centres=pixel_centres(side)[:1, :side])

    def forward(self, images: Tensor, moves: Tensor) -> Tensor:
        """Images (N, C, H, W) by moves (N, 4): bilinear, with border-replicate padding."""
        with in_float32(images):
            if torch.onnx.is_in_onnx_export():
                half = images.shape[3] / 2
                points = self._grid(moves * half, half - 0.5)
                return _bilinear_sample(images, *points).reshape(-1, *images.shape[1:])
            grid = torch.stack(self._grid(moves.float(), 0.0), 3)
            warped = F.grid_sample(images.float(), grid, padding_mode="border", align_corners=False)
            return warped.to(images.dtype, memory_format=torch.channels_last)

    def _grid(self, moves: Tensor, origin: float) -> tuple[Tensor, Tensor]:
        """T(p) for every pixel, as x and y (N, H, W). Each is a column's term plus a row's."""
        (a, b, x, y), side = columns(moves), self.centres.shape[1]
        along, across = a * self.centres, b * self.centres
        return (
            (along + (x + origin)).reshape(-1, 1, side) - across.reshape(-1, side, 1),
            (across + (y + origin)).reshape(-1, 1, side) + along.reshape(-1, side, 1),
        )


def keep_constants(module: nn.Module, **constants: object) -> None:
    """Give `module` tensors that follow it to its device, and stay out of its files."""
    for name, values in constants.items():
        module.register_buffer(name, torch.tensor(np.array(values, np.float32)), persistent=False)


def columns(rows: Tensor) -> list[Tensor]:
    """Each column, as (N, 1)."""
    return [rows[:, index : index + 1] for index in range(rows.shape[1])]


def inverse(moves: Tensor) -> Tensor:
    a, b, x, y = columns(moves)
    return torch.cat([a, b * -1.0, (a * x + b * y) * -1.0, b * x - a * y], 1) / (a * a + b * b)


def _bilinear_sample(images: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """What `grid_sample` does, which OpenCV 4 cannot load. `x` and `y` count pixels."""
    _, channels, side, _ = images.shape
    pixels = images.reshape(-1, channels, side * side)

    def cell(position: Tensor) -> tuple[Tensor, Tensor]:
        position = position.reshape(-1, 1, side * side)
        first = position.clamp(0.0, side - 2.0).floor()
        return first, (position - first).clamp(0.0, 1.0)

    (column, right), (row, down) = cell(x), cell(y)
    # In whole numbers, since float16 cannot count beyond 2,048.
    corner = torch.cat([row.long() * side + column.long()] * channels, 1)

    def along(start: int) -> Tensor:
        # Shifting the pixels is cheaper than shifting the indices.
        left = pixels[:, :, start:].gather(2, corner)
        return left + right * (pixels[:, :, start + 1 :].gather(2, corner) - left)

    upper = along(0)
    return upper + down * (along(side) - upper)
