"""The state of a walk through an ONNX graph, in which one face passes each new layer.

A graph may put its batch axis anywhere, or merge it with attention heads or windows. So it is read
as a program for one face, and our layers hold each of its tensors with the faces in front.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from msml.models.backbones.graph import LAYERS, Layer
from msml.models.files.model_input import ModelInput
from msml.models.preprocessing import InputSpec

Shape = tuple[int, ...]

_CURVE_POINTS = torch.linspace(-8, 8, 65)
_PARTS_OF_GELU = {"add", "sub", "mul", "div", "power", "erf", "tanh"}
# The exact curve and the one made with tanh are 5e-4 apart.
_CURVE_TOLERANCE = 2e-5


def require(condition: object, otherwise: str) -> None:
    """Refuse a form of a node that no layer of ours reproduces."""
    if not condition:
        raise NotImplementedError(otherwise)


@dataclass(frozen=True, eq=False)
class Value:
    """Something that depends on the image, as opposed to a constant, which is an array."""

    number: int
    example: Tensor
    """As our layers hold it."""
    shape: Shape
    """As the graph holds it for one face, with the same numbers in the same order."""


@dataclass(frozen=True)
class Step:
    """A new layer with its weights, the values that it reads and the shape that it gives."""

    layer: Layer
    weights: dict[str, Tensor]
    operands: list[Value]
    shape: Shape


class Trace:
    """The layers made so far. Scaling at the start of the graph goes into `spec` instead."""

    def __init__(self, model_input: ModelInput, image: np.ndarray, opset: int) -> None:
        """`image` is the one face, as the graph is fed it."""
        self.steps: list[Step] = []
        self.opset = opset
        self.result_shapes: list[Shape] = []
        """Those that onnxruntime found for the node in hand."""
        self.is_channels_last = model_input.layout == "NHWC"
        self.spare_columns = model_input.height - model_input.width
        fed = model_input
        self.spec = InputSpec(fed.height, fed.mean, fed.std, fed.channel_order, fed.per_image)
        self.image = Value(0, _tensor(image), image.shape)
        self._entry: Value | None = None
        self._curves: dict[int, tuple[Value, Tensor]] = {}

    def is_at_start(self, value: object) -> bool:
        return value is self.image and not self.steps

    def restart(self, spec: InputSpec) -> Value:
        """Let preprocessing do what the graph has done so far."""
        self.spec, shape = spec, self.result_shapes[0]
        self.image = Value(0, torch.zeros(shape), shape)
        return self.image

    def take_result(self, value: Value, found: np.ndarray, shape: Shape) -> Value:
        """Give a node's result `value` the `shape` of what onnxruntime has `found` for it."""
        if self.is_at_start(value) and shape == value.shape:
            value.example.copy_(_tensor(found[:1]))
            return value
        require(value.example.numel() == np.prod(shape), "its result has another size")
        return replace(self.view(value, shape) if shape[:1] == (1,) else value, shape=shape)

    def view(self, operand: Any, shape: Shape) -> Any:
        """A value or an array in `shape`, whose first axis is for the faces."""
        if isinstance(operand, np.ndarray):
            return operand.reshape(shape)
        if operand.example.shape == shape:
            return replace(operand, shape=shape)
        return self.add("reshape", operand, shape=list(shape[1:]))

    def arrange(self, operands: Sequence[Any], axes: Iterable[int] = ()) -> tuple[Any, list[int]]:
        """Operands that broadcast as they do in the graph, and where its `axes` then lie."""
        rank = max(1, *(len(each.shape) for each in operands))
        shapes = [(1,) * (rank - len(each.shape)) + each.shape for each in operands]
        axes = [int(axis) % rank for axis in axes]
        if 0 not in axes and all(shape[0] == 1 for shape in shapes):
            pairs = zip(operands, shapes, strict=True)
            return [self.view(x, shape) if isinstance(x, Value) else x for x, shape in pairs], axes
        kept = [a for a in range(rank) if a in axes or any(shape[a] > 1 for shape in shapes)]
        views = [
            self.view(operand, (1, *(shape[axis] for axis in kept)))
            for operand, shape in zip(operands, shapes, strict=True)
        ]
        return views, [kept.index(axis) + 1 for axis in axes]

    def add(
        self,
        kind: str,
        *operands: Value | np.ndarray,
        weights: dict[str, Any] | None = None,
        **settings: Any,
    ) -> Value:
        """Append a layer of this kind, and give its result. Arrays become constant layers."""
        values = [each if isinstance(each, Value) else self._constant(each) for each in operands]
        is_current = all(each.number or each.example is self.image.example for each in values)
        require(is_current, "the unscaled image is reused")
        given = {name: array for name, array in (weights or {}).items() if array is not None}
        is_fixed = not any(isinstance(array, Value) for array in given.values())
        require(is_fixed, "its weights are computed from the image")
        values = [value if value.number else self._enter() for value in values]
        return self._append(kind, values, settings, {n: _tensor(a) for n, a in given.items()})

    def step_of(self, value: Value) -> Step | None:
        return self.steps[value.number - 1] if value.number else None

    def steps_behind(self, result: Value) -> list[Step]:
        """The steps that `result` needs, with their layers numbered anew."""
        needed = {result.number}
        for number in range(result.number, 0, -1):
            if number in needed:
                needed.update(self.steps[number - 1].layer.inputs)
        numbers = {old: new for new, old in enumerate(sorted(needed))}
        steps = []
        for old in sorted(needed - {0}):
            step = self.steps[old - 1]
            inputs = [numbers[number] for number in step.layer.inputs]
            steps.append(replace(step, layer=step.layer.model_copy(update={"inputs": inputs})))
        return steps

    def _enter(self) -> Value:
        """The image as the graph has it, made from the square NCHW one that a backbone gets."""
        if self._entry is None:
            image, start = self.image.example, self.spare_columns // 2
            image = image.permute(0, 3, 1, 2) if self.is_channels_last else image
            square = F.pad(image, (start, self.spare_columns - start))
            entry = Value(0, square, tuple(square.shape))
            if self.spare_columns:
                end = start + image.shape[3]
                entry = self._append("columns", [entry], {"start": start, "end": end}, {})
            if self.is_channels_last:
                entry = self._append("permute", [entry], {"axes": [0, 2, 3, 1]}, {})
            self._entry = entry
        return self._entry

    def _constant(self, array: np.ndarray) -> Value:
        return self.add("constant", weights={"value": array}, shape=list(array.shape))

    def _append(
        self, kind: str, values: list[Value], settings: dict[str, Any], weights: dict[str, Tensor]
    ) -> Value:
        with torch.device("meta"):
            module = LAYERS[kind](**settings).eval()
        module.load_state_dict(weights, strict=False, assign=True)
        example = module(*(value.example for value in values))
        layer = Layer(kind=kind, inputs=[value.number for value in values], settings=settings)
        self.steps.append(Step(layer, weights, values, tuple(example.shape)))
        result = Value(len(self.steps), example, tuple(example.shape))
        return self._as_gelu(module, values, result) if kind in _PARTS_OF_GELU else result

    def _as_gelu(self, module: nn.Module, operands: list[Value], result: Value) -> Value:
        """One layer for a GELU, known by its curve, since each converter spells it differently."""
        sources, curves = {}, []
        for operand in operands:
            step = self.step_of(operand)
            if step and step.layer.kind == "constant" and operand.example.numel() == 1:
                curves.append(operand.example.flatten())
                continue
            source, curve = self._curves.get(operand.number, (operand, _CURVE_POINTS))
            sources[source.number] = source
            curves.append(curve)
        if len(sources) != 1:
            return result
        [source], curve = sources.values(), module(*curves)
        for form in ("none", "tanh"):
            if (curve - F.gelu(_CURVE_POINTS, approximate=form)).abs().max() < _CURVE_TOLERANCE:
                return self._append("gelu", [source], {"approximate": form}, {})
        self._curves[result.number] = source, curve
        return result


def _tensor(array: Any) -> Tensor:
    return torch.from_numpy(np.array(np.asarray(array), np.float32, order="C"))
