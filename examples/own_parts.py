"""A backbone, an occluder, a head and a loss term of your own. `own_parts.yaml` uses all four."""

import numpy as np
import torch
from torch import Tensor, nn

from msml.config import ModelConfig
from msml.losses import LossTerm, Margin, TermInputs
from msml.models import Backbone, InputSpec


class PlainConvNet(Backbone):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        channels = config.options["channels"]
        self.input = InputSpec(config.input_size or 112)
        self.stage_channels = [channels] * 4
        self.embedding_size = config.embedding_size or 128
        self.stem = nn.Conv2d(3, channels, 3, padding=1)
        self.stages = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(channels, channels, 3, stride=2, padding=1),
                nn.BatchNorm2d(channels),
                nn.ReLU(),
            )
            for _ in range(4)
        )
        self.embedding = nn.Sequential(
            nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, self.embedding_size)
        )


class Blindfold:
    def __init__(self, height: float) -> None:
        self.height = height

    def __call__(self, face: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        top = rng.uniform(0.3, 0.4) * len(face)
        covered = np.zeros(face.shape[:2], bool)
        covered[round(top) : round(top + self.height * len(face))] = True
        image = face.copy()
        image[covered] = rng.integers(256)
        return image, covered


class ShrinkingMargin(Margin):
    def __init__(self, s: float, factor: float) -> None:
        super().__init__(s)
        self.factor = factor

    def own(self, cosine: Tensor) -> Tensor:
        return self.factor * (cosine + 1) - 1


class StrangersApart(LossTerm):
    """Pays for each two people in a batch whose cosine is above `most`."""

    name = "strangers_apart"

    def __init__(self, most: float) -> None:
        super().__init__()
        self.most = most

    def forward(self, inputs: TermInputs) -> Tensor | None:
        if inputs.embedding is None:
            return None
        unit = nn.functional.normalize(inputs.embedding.float())
        strangers = inputs.labels[:, None] != inputs.labels
        return (torch.relu(unit @ unit.T - self.most) * strangers).mean()
