"""Operators that turn a covered face's features into those of the bare face."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from msml.models.hardening.blocks import Shape
from msml.models.hardening.finder import CONTEXT_CHANNELS
from msml.models.hardening.layers import Gain, Reading, Writing, resized

_GUIDE_CHANNELS = 8
_FIRST_WIDTH = 12
# The mask is the most useful of the guide's channels, so its gains should learn fastest.
_MASK_WEIGHT = 5
_MEMORY_KEPT = 0.7


class Handover(NamedTuple):
    """What one operator passes to the next."""

    memory: Tensor
    guide: Tensor
    """Where the cover is, and what that means for each place. Zero for a bare face."""
    strength: Tensor

    def at(self, size: tuple[int, int]) -> "Handover":
        return Handover(resized(self.memory, size), resized(self.guide, size), self.strength)


class Repair(nn.Module):
    """Scales the features by the guide, and adds what a bottleneck makes of them."""

    def __init__(self, shape: Shape, width: int, guide_channels: int = _GUIDE_CHANNELS) -> None:
        super().__init__()
        channels, *size = shape
        self._size = (size[0], size[1])
        self.read = Reading(channels, width)
        self.around = nn.Conv2d(width, width, 3, padding=1)
        # Faces are nearly symmetric, and the other side is often bare.
        self.opposite = nn.Conv2d(width, width, 1, bias=False)
        self.write = Writing(width, channels)
        self.gain = Gain(guide_channels, channels)

    def measure(self, features: Tensor) -> None:
        self.read.measure(features)
        self.write.spread.copy_(self.read.spread)

    def forward(self, features: Tensor, handed: Handover) -> tuple[Tensor, Handover]:
        memory, guide, strength = handed.at(self._size)
        memory = memory + self.read(features)
        seen = memory.relu()
        memory = memory + self.around(seen) + self.opposite(seen).flip(3)
        repaired = features * self.gain(guide) + self.write(memory.relu() * strength)
        return repaired, Handover(_MEMORY_KEPT * memory, guide, strength)


class FirstRepair(nn.Module):
    """A narrow repair of the large map that the finder reads, and what it hands to the others."""

    def __init__(self, shape: Shape, following: Shape, width: int) -> None:
        super().__init__()
        self.from_mask = nn.Conv2d(2, _FIRST_WIDTH, 3, padding=1)
        self.repair = Repair(shape, _FIRST_WIDTH, guide_channels=2)
        self._size = following[1:]
        self._coarse = (max(shape[1] // 4, 1), max(shape[2] // 4, 1))
        # Each place sees the whole mask, to know what it has to make up for.
        places = self._size[0] * self._size[1]
        self.overview = nn.Linear(self._coarse[0] * self._coarse[1], (_GUIDE_CHANNELS - 1) * places)
        self.from_guide = nn.Conv2d(_GUIDE_CHANNELS, width, 3, padding=1)
        self.from_context = nn.Conv2d(CONTEXT_CHANNELS, width, 1, bias=False)
        nn.init.zeros_(self.from_context.weight)

    def measure(self, features: Tensor) -> None:
        self.repair.measure(features)

    def forward(
        self, features: Tensor, covered: Tensor, context: Tensor, strength: Tensor
    ) -> tuple[Tensor, Handover]:
        mask = _MASK_WEIGHT * covered
        fine = _joined(mask, 1 - covered)
        repaired, _ = self.repair(
            features, Handover(self.from_mask(fine), fine * strength, strength)
        )
        overview = self.overview(resized(covered, self._coarse).flatten(1))
        overview = overview.reshape(-1, _GUIDE_CHANNELS - 1, *self._size)
        guide = _joined(resized(mask, self._size), overview)
        memory = self.from_guide(guide) + self.from_context(resized(context, self._size).tanh())
        return repaired, Handover(memory, guide * strength, strength)


def _joined(*maps: Tensor) -> Tensor:
    return torch.cat(maps, 1).contiguous(memory_format=torch.channels_last)
