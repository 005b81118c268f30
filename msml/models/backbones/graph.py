"""A backbone given as a list of layers, which is how an ONNX recogniser becomes trainable.

`onnx/rebuild.py` writes the list. Its values are numbered: 0 is the image, and n is the result of
the nth layer. This file has the backbone, the kinds of layer, and the search for the values that
are feature maps, where FM operators can go.
"""

import math
from collections.abc import Callable, Container, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from pydantic import Field, NonNegativeInt
from torch import Tensor, nn
from torch.nn import functional as F

from msml.config.section import Section
from msml.errors import MSMLError
from msml.models.backbones.base import AfterStage, Backbone
from msml.models.layers import in_float32
from msml.models.preprocessing import InputSpec

GRAPH_BACKBONE = "onnx"
"""Its name as `model.backbone`."""
Shapes = Mapping[int, tuple[int, ...]]
"""Each value's shape for one face, by its number."""

_MOST_EXTRA_TOKENS = 8
_MOST_STAGES = 4
# Per face. IResNet-100's largest map has 0.8 million numbers.
_MOST_NUMBERS_IN_A_MAP = 2**26


class Layer(Section):
    """A key of `LAYERS`, the numbers of the values that it reads, and that kind's settings."""

    kind: str
    inputs: list[NonNegativeInt]
    settings: dict[str, bool | int | float | str | list[int] | None]


class Graph(Section):
    layers: list[Layer] = Field(min_length=1, max_length=10_000)
    """The last one gives the embedding."""
    stage_ends: list[NonNegativeInt] = Field(max_length=_MOST_STAGES)
    """The values that FM operators may correct."""


class GraphBackbone(Backbone):
    def __init__(self, graph: Graph, spec: InputSpec) -> None:
        super().__init__()
        self.graph = graph
        self.input = spec
        self._inputs = [layer.inputs for layer in graph.layers]
        self._stage_of = {value: stage for stage, value in enumerate(graph.stage_ends)}
        last_use = {value: step for step, inputs in enumerate(self._inputs) for value in inputs}
        self._spent = [
            [value for value in set(inputs) if last_use[value] == step]
            for step, inputs in enumerate(self._inputs)
        ]
        try:
            self.layers = nn.ModuleList(
                LAYERS[layer.kind](**layer.settings) for layer in graph.layers
            )
            self.shapes = self._find_shapes()
            self.maps = find_maps(graph.layers, self.shapes)
            """The values at which features can be read and corrected."""
            for value in graph.stage_ends:
                self.maps.setdefault(value, MapLayout(self.shapes[value][1:]))  # type: ignore[arg-type]
            self.stage_channels = [self.maps[value].shape[0] for value in graph.stage_ends]
            _, self.embedding_size = self.shapes[len(graph.layers)]
        except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise MSMLError(f"its layers do not form a network ({error!r:.200}).") from None

    def forward(self, images: Tensor, after_stage: AfterStage) -> Tensor:
        def correct(value: int, features: Tensor) -> Tensor:
            return after_stage(self._stage_of[value], features)

        return self.run_with_maps(images, self._stage_of, correct)

    def run_with_maps(
        self, images: Tensor, values: Container[int], after_map: AfterStage
    ) -> Tensor:
        """The embeddings, with the map (N, C, H, W) at each of `values` changed by `after_map`."""

        def after_layer(value: int, result: Tensor) -> Tensor:
            if value not in values:
                return result
            features = self.maps[value].to_map(result)
            changed = after_map(value, features)
            return result if changed is features else self.maps[value].from_map(changed, result)

        return self._run(images, after_layer)

    def _run(self, images: Tensor, after_layer: Callable[[int, Tensor], Tensor]) -> Tensor:
        values = {0: images}
        for step, layer in enumerate(self.layers):
            result = layer(*[values[value] for value in self._inputs[step]])
            values[step + 1] = after_layer(step + 1, result)
            for value in self._spent[step]:
                del values[value]
        return values[len(self.layers)]

    def _find_shapes(self) -> dict[int, tuple[int, ...]]:
        image = (1, self.input.channels, self.input.size, self.input.size)
        shapes: dict[int, tuple[int, ...]] = {0: image}

        def record(value: int, result: Tensor) -> Tensor:
            if result.numel() > _MOST_NUMBERS_IN_A_MAP:
                raise ValueError(f"layer {value} gives a map of {[*result.shape]}")
            shapes[value] = tuple(result.shape)
            return result

        self.eval()
        with torch.no_grad():
            self._run(torch.zeros(image), record)
        self.train()
        return shapes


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


# Weight files store these kinds and their settings by name, so neither may be renamed.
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


# Finding the feature maps, in whatever layout the graph holds them.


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
    """The values that are feature maps, and that every path to the embedding passes through."""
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
    """Those of `maps` that are the sum of two values of the same shape."""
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
    """Each value's channel axis. Shapes cannot tell, as channels may be as many as columns."""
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
