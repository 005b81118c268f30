"""Which values of a rebuilt graph are maps of the face, in whatever layout the graph holds them."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from msml.models.backbones.graph_layers import Layer

Shapes = Mapping[int, tuple[int, ...]]
"""For one face, by the number of the value."""

_MOST_EXTRA_TOKENS = 8
_MOST_STAGES = 4


class MapLayout(NamedTuple):
    """How a value holds a map: as (N, C, H, W), as (N, H, W, C), or as tokens (N, T, C)."""

    shape: tuple[int, int, int]
    """Channels, height and width."""
    channels_last: bool = False
    extra_tokens: tuple[int, int] = (0, 0)
    """Those before and after the grid, such as a class token."""

    def to_map(self, value: Tensor) -> Tensor:
        _, height, width = self.shape
        if value.ndim == 3:
            start = self.extra_tokens[0]
            grid = value[:, start : start + height * width] if any(self.extra_tokens) else value
            value = grid.reshape(-1, height, width, self.shape[0])
        return value.permute(0, 3, 1, 2) if self.channels_last else value

    def from_map(self, features: Tensor, value: Tensor) -> Tensor:
        """`value`, with `features` in the place of its map."""
        features = features.permute(0, 2, 3, 1) if self.channels_last else features
        if value.ndim == 4:
            return features
        (before, after), (channels, height, width) = self.extra_tokens, self.shape
        parts = [value[:, :before]] if before else []
        parts.append(features.reshape(-1, height * width, channels))
        parts += [value[:, -after:]] if after else []
        return torch.cat(parts, 1) if before or after else parts[0]


def find_maps(layers: Sequence[Layer], shapes: Shapes) -> dict[int, MapLayout]:
    """The maps through which everything passes, and on which the embedding depends."""
    axes, maps = _channel_axes(layers, shapes), {}
    columns = shapes[1][3] if layers[0].kind == "columns" else shapes[0][3]
    last_attention = max((n for n, x in enumerate(layers, 1) if x.kind == "matmul"), default=0)
    for number in _bottlenecks(layers):
        shape, axis = shapes[number], axes.get(number)
        if len(shape) == 4 and axis == 1:
            maps[number] = MapLayout((shape[1], shape[2], shape[3]))
        elif len(shape) == 4 and axis == 3:
            maps[number] = MapLayout((shape[3], shape[1], shape[2]), True)
        elif len(shape) == 3 and axis == 2:
            height, width = _grid(shape[1], columns / shapes[0][2])
            extra = shape[1] - height * width
            # Past the last attention, a class token no longer hears from the grid.
            if not extra or (extra <= _MOST_EXTRA_TOKENS and number < last_attention):
                before = _tokens_in_front(layers[:number], shapes, height * width, extra)
                maps[number] = MapLayout((shape[2], height, width), True, (before, extra - before))
    return {
        n: each
        for n, each in maps.items()
        if 1 < each.shape[2] <= each.shape[1] <= 1.5 * each.shape[2]
    }


def residual_sums(layers: Sequence[Layer], shapes: Shapes, maps: Mapping[int, object]) -> list[int]:
    return [
        number
        for number in maps
        if layers[number - 1].kind == "add"
        and all(shapes[value] == shapes[number] for value in layers[number - 1].inputs)
    ]


def find_stage_ends(
    layers: Sequence[Layer], shapes: Shapes, maps: dict[int, MapLayout]
) -> list[int]:
    """One of `maps` for each of the last four sides.

    That is the last residual sum where the side has one, since what follows it already
    belongs to the next stage or to the embedding.
    """
    numbers = [*maps, *residual_sums(layers, shapes, maps)]
    return sorted({maps[number].shape[2]: number for number in numbers}.values())[-_MOST_STAGES:]


def _bottlenecks(layers: Sequence[Layer]) -> list[int]:
    """The values that no other path from the image passes by."""
    last_use = {value: number for number, layer in enumerate(layers, 1) for value in layer.inputs}
    needed_until, found = last_use.get(0, 0), []
    for number, layer in enumerate(layers, 1):
        if layer.inputs:
            if needed_until <= number:
                found.append(number)
            needed_until = max(needed_until, last_use.get(number, 0))
    return found


def _channel_axes(layers: Sequence[Layer], shapes: Shapes) -> dict[int, int]:
    """Of the values that hold features. Shapes cannot tell: there may be as many as columns."""
    axes: dict[int, int] = {}
    for number, layer in enumerate(layers, 1):
        shape, source = shapes[number], next((n for n in layer.inputs if n in axes), None)
        if layer.kind in ("conv", "dense"):
            axes[number] = 1 if layer.kind == "conv" else len(shape) - 1
        elif source is None:
            continue
        elif layer.kind == "permute" and isinstance(order := layer.settings["axes"], list):
            axes[number] = order.index(axes[source])
        elif layer.kind != "reshape":
            axes[number] = axes[source]
        else:
            axis, old = axes[source], shapes[source]
            for new, size in enumerate(shape):
                if size == old[axis] and math.prod(shape[:new]) == math.prod(old[:axis]):
                    axes[number] = new
            if number not in axes and len(shape) == 4 and shape[2:] == old[-2:]:
                axes[number] = 1  # The end of a channel shuffle.
    return axes


def _grid(tokens: int, aspect: float) -> tuple[int, int]:
    """The largest grid of the input's shape that so many tokens fill."""
    sizes = [(rows, round(rows * aspect)) for rows in range(1, tokens + 1)]
    return max(size for size in sizes if size[0] * size[1] <= tokens)


def _tokens_in_front(layers: Sequence[Layer], shapes: Shapes, grid: int, extra: int) -> int:
    for layer in layers:
        lengths = [shapes[value][1] for value in layer.inputs if len(shapes[value]) == 3]
        if layer.kind == "join" and grid in lengths and sum(lengths) == grid + extra:
            return sum(lengths[: lengths.index(grid)])
    return extra
