"""The state of a walk through an ONNX graph, in which one face passes each new layer."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from msml.models.backbones.graph import Layer
from msml.models.backbones.graph_layers import LAYERS
from msml.models.files.model_input import ModelInput
from msml.models.preprocessing import InputSpec


class Unsupported(Exception):
    """A node has a form that no layer of ours reproduces."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Unsupported(otherwise)


@dataclass(frozen=True, eq=False)
class Value:
    """Something that depends on the image, as opposed to a constant, which is an array."""

    number: int
    example: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.example.shape)


class Trace:
    def __init__(self, fed: ModelInput) -> None:
        self.layers: list[Layer] = []
        self.shapes: dict[int, tuple[int, ...]] = {}
        self.tensors: dict[str, Tensor] = {}
        self.is_channels_last = fed.layout == "NHWC"
        self.spare_columns = fed.height - fed.width
        self._entry: Value | None = None
        self.restart(InputSpec(fed.height, fed.mean, fed.std, fed.channel_order))

    def restart(self, spec: InputSpec) -> Value:
        """Let preprocessing do what the graph has done so far."""
        self.spec = spec
        example = torch.zeros(1, 3, spec.size, spec.size - self.spare_columns)
        self.image = Value(0, example.permute(0, 2, 3, 1) if self.is_channels_last else example)
        return self.image

    def _enter(self) -> Value:
        """The image as the graph has it, made from the square NCHW one that a backbone gets."""
        if self._entry is None:
            side, start = self.spec.size, self.spare_columns // 2
            entry = Value(0, torch.zeros(1, 3, side, side))
            if self.spare_columns:
                end = start + side - self.spare_columns
                entry = self._append("columns", [entry], {"start": start, "end": end})
            if self.is_channels_last:
                entry = self._append("permute", [entry], {"axes": [0, 2, 3, 1]})
            self._entry = entry
        return self._entry

    def is_at_start(self, value: object) -> bool:
        return value is self.image and not self.layers

    def add(
        self,
        kind: str,
        *operands: Value | np.ndarray,
        weights: dict[str, Any] | None = None,
        **settings: Any,
    ) -> Value:
        values = [each if isinstance(each, Value) else self._constant(each) for each in operands]
        require(all(v.number or v is self.image for v in values), "the unscaled image is reused")
        values = [value if value.number else self._enter() for value in values]
        for name, array in (weights or {}).items():
            if array is not None:
                require(isinstance(array, np.ndarray), "its weights are computed from the image")
                tensor = torch.from_numpy(np.array(array, np.float32, order="C"))
                self.tensors[f"layers.{len(self.layers)}.{name}"] = tensor
        return self._append(kind, values, settings)

    def _append(self, kind: str, values: list[Value], settings: dict[str, Any]) -> Value:
        module = LAYERS[kind](**settings).eval()
        with torch.no_grad():
            example = module(*(value.example for value in values))
        numbers = [value.number for value in values]
        self.layers.append(Layer(kind=kind, inputs=numbers, settings=settings))
        self.shapes[len(self.layers)] = tuple(example.shape)
        return Value(len(self.layers), example)

    def _constant(self, array: np.ndarray) -> Value:
        return self.add("constant", weights={"value": array}, shape=list(array.shape))

    def _feature_maps(self) -> set[int]:
        """The values that come from a convolution, and still have their channels first."""
        maps: set[int] = set()
        for number, layer in enumerate(self.layers, 1):
            if layer.kind == "conv" or (layer.kind != "permute" and maps & set(layer.inputs)):
                maps.add(number)
        return maps

    def stage_ends(self) -> list[int]:
        """For each of the last four map sides, a value through which everything passes.

        That is the last residual sum where the side has one, since what follows it already
        belongs to the next stage or to the embedding.
        """
        ends: dict[int, int] = {}
        sums: dict[int, int] = {}
        last_use = {value: n for n, layer in enumerate(self.layers, 1) for value in layer.inputs}
        needed_until, feature_maps = last_use[0], self._feature_maps()
        for number, layer in enumerate(self.layers, 1):
            shape = self.shapes[number]
            if needed_until <= number and len(shape) == 4 and number in feature_maps:
                if layer.kind == "add" and all(self.shapes.get(v) == shape for v in layer.inputs):
                    sums[shape[-1]] = number
                if shape[-1] > 1:
                    ends[shape[-1]] = number
            if layer.inputs:
                needed_until = max(needed_until, last_use.get(number, 0))
        return sorted((ends | sums).values())[-4:]
