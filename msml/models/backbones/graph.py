"""A backbone given as a list of layers, which is how an ONNX recogniser becomes trainable."""

from collections.abc import Callable

import torch
from pydantic import Field, NonNegativeInt
from torch import Tensor, nn

from msml.config.section import Section
from msml.errors import MSMLError
from msml.models.backbones.base import AfterStage, Backbone
from msml.models.backbones.graph_layers import LAYERS
from msml.models.preprocessing import InputSpec

GRAPH_BACKBONE = "onnx"
# Per face. IResNet-100's largest map has 0.8 million numbers.
_MOST_NUMBERS_IN_A_MAP = 2**26


class Layer(Section):
    kind: str
    inputs: list[NonNegativeInt]
    """Values are numbered: 0 is the image, and n is the result of the nth layer."""
    settings: dict[str, bool | int | float | str | list[int] | None]


class Graph(Section):
    layers: list[Layer] = Field(min_length=1, max_length=10_000)
    """The last one gives the embedding."""
    stage_ends: list[NonNegativeInt] = Field(max_length=4)
    """The values that masking operators may correct."""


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
            shapes = self._probe()
            self.stage_channels = [shapes[value][1] for value in graph.stage_ends]
            _, self.embedding_size = shapes[len(graph.layers)]
        except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise MSMLError(f"its layers do not form a network ({error!r:.200}).") from None

    def forward(self, images: Tensor, after_stage: AfterStage) -> Tensor:
        def correct(value: int, result: Tensor) -> Tensor:
            return after_stage(self._stage_of[value], result) if value in self._stage_of else result

        return self.run_layers(images, correct)

    def run_layers(self, images: Tensor, after_layer: Callable[[int, Tensor], Tensor]) -> Tensor:
        values = {0: images}
        for step, layer in enumerate(self.layers):
            result = layer(*[values[value] for value in self._inputs[step]])
            values[step + 1] = after_layer(step + 1, result)
            for value in self._spent[step]:
                del values[value]
        return values[len(self.layers)]

    def _probe(self) -> dict[int, torch.Size]:
        shapes = {}

        def record(value: int, result: Tensor) -> Tensor:
            if result.numel() > _MOST_NUMBERS_IN_A_MAP:
                raise ValueError(f"layer {value} gives a map of {[*result.shape]}")
            shapes[value] = result.shape
            return result

        self.eval()
        with torch.no_grad():
            self.run_layers(
                torch.zeros(1, self.input.channels, self.input.size, self.input.size), record
            )
        self.train()
        return shapes
