"""One of each part that can be your own. `own_parts.yaml` trains with all of them.

`own_operator.sh` compares the FM operator `Gate`, under `MaskSparsity`, with the published one.
"""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from msml.config import ModelConfig
from msml.losses import LossTerm, Margin, TermInputs
from msml.models import Backbone, InputSpec


class Gate(nn.Module):
    """An FM operator whose mask is the share of each place's features to take away."""

    def __init__(self, channels: int, map_channels: int) -> None:
        super().__init__()
        self.logit = nn.Sequential(
            nn.Conv2d(channels + map_channels, 1, 3, padding=1, bias=False), nn.BatchNorm2d(1)
        )

    def forward(self, features: Tensor, segmentation_map: Tensor) -> tuple[Tensor, Tensor]:
        mask = self.logit(torch.cat([features, segmentation_map], 1)).sigmoid()
        return features * (1 - mask), mask


class MaskSparsity(LossTerm):
    """The mean magnitude of the FM masks, of any operator."""

    name = "mask_sparsity"

    def forward(self, inputs: TermInputs) -> Tensor | None:
        means = [mask.float().abs().mean() for mask in inputs.fm_masks.values()]
        return torch.stack(means).mean() if means else None


class Pyramid(nn.Module):
    """An occlusion segmentation branch: four levels, each of half the side of the one before."""

    def __init__(self, spec: InputSpec, channels: int = 16) -> None:
        super().__init__()
        self.map_channels = [channels] * 4
        self.levels = nn.ModuleList(
            map(halving, [spec.channels, *[channels] * 3], self.map_channels)
        )
        self.logits = nn.Conv2d(4 * channels, 2, 1)

    def forward(self, images: Tensor) -> tuple[list[Tensor], Tensor]:
        maps = []
        for level in self.levels:
            maps.append(level(maps[-1] if maps else images))
        joined = torch.cat([F.interpolate(each, maps[0].shape[2:]) for each in maps], 1)
        return maps, F.interpolate(self.logits(joined), images.shape[2:], mode="bilinear")


def halving(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, 2, 1), nn.BatchNorm2d(outputs), nn.ReLU())


class PlainConvNet(Backbone):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        channels = config.options["channels"]
        self.input = InputSpec(config.input_size or 112)
        self.stage_channels = [channels] * 4
        self.embedding_size = config.embedding_size or 128
        self.stem = nn.Conv2d(3, channels, 3, padding=1)
        self.stages = nn.ModuleList(halving(channels, channels) for _ in range(4))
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
        unit = F.normalize(inputs.embedding.float())
        strangers = inputs.labels[:, None] != inputs.labels
        return (torch.relu(unit @ unit.T - self.most) * strangers).mean()
