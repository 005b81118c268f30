"""A backbone given as a list of layers, which is how an ONNX recogniser becomes trainable."""

from collections.abc import Callable, Container

import torch
from pydantic import Field, NonNegativeInt
from torch import Tensor, nn

from msml.config.section import Section
from msml.errors import MSMLError
from msml.models.backbones.base import AfterStage, Backbone
from msml.models.backbones.graph_layers import LAYERS, Layer
from msml.models.backbones.graph_maps import MapLayout, find_maps
from msml.models.preprocessing import InputSpec

GRAPH_BACKBONE = "onnx"
# Per face. IResNet-100's largest map has 0.8 million numbers.
_MOST_NUMBERS_IN_A_MAP = 2**26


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
            self.shapes = self._probe()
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
        """The embeddings. At `values`, it goes on with what `after_map` makes of (N, C, H, W)."""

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

    def _probe(self) -> dict[int, tuple[int, ...]]:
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
