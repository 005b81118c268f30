"""The re-aligner in PyTorch, for training it and for the repairs that follow it.

`models/onnx/realigner.py` describes it, and has its constants.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from msml.models.hardening.layers import Warp, columns, inverse, keep_constants, resized
from msml.models.layers import in_float32
from msml.models.onnx.realigner import (
    COVER_KINDS,
    COVER_RAMP,
    DILATIONS,
    DOUBT_RAMP,
    ERROR_LIMITS,
    FRAMING_RAMP,
    GRID,
    NEAR_FRAMING_RAMP,
    OF_THE_FRAMING,
    SHARPENING,
    SIDE,
    STILL,
    USUAL_ERROR,
    VOTE_SCALE,
    kinds_of,
    pixel_centres,
    ready_made,
    switches,
    to_rgb,
)
from msml.models.preprocessing import InputSpec

#: Weight files up to format 3 hold version 1, which is narrower and takes any framing for its own.
VERSION = 2
_WIDTHS = {1: 64, 2: 96}


class Placing(NamedTuple):
    """What the re-aligner estimates for each crop."""

    moves: Tensor
    """(N, 4): from the right crop to the given one."""
    kind_logits: Tensor
    """(N, 4), for `COVER_KINDS`."""
    votes: tuple[Tensor, Tensor]
    """The x and y (N, GRID²) that each cell predicts for itself in the right crop."""

    @property
    def kinds(self) -> Tensor:
        """Each face's index in `COVER_KINDS`. In doubt, it is bare."""
        return kinds_of(self.kind_logits.softmax(1))


class Realigned(NamedTuple):
    """Corrected crops."""

    images: Tensor
    moves: Tensor
    """(N, 4): from these images to the given ones."""
    repairing: Tensor
    """(N, 1, 1, 1): the gate on the FM operators, from 0 to 1."""


def raw_pixels(side: int) -> InputSpec:
    """The input of a re-aligner that is used without a backbone: RGB from 0 to 255."""
    return InputSpec(side, mean=(0, 0, 0), std=(1, 1, 1))


class Realigner(nn.Module):
    """Estimates a crop's misalignment and what the face wears, and corrects an occluded one.

    It takes images (N, C, H, W) as `spec` scales them. Its weights suit any recogniser.
    """

    realigns: Tensor
    """For each of `COVER_KINDS`, 1 if such a face is re-aligned."""
    repairs: Tensor
    """For each, the gate on the FM operators, from 0 to 1."""
    still: Tensor
    other: Tensor
    total: Tensor
    usual_error: Tensor
    per_limit: Tensor
    of_the_framing: Tensor
    cell_x: Tensor
    cell_y: Tensor
    distrust: Tensor
    moments: Tensor
    sharpen: Tensor
    inner: Tensor

    def __init__(self, spec: InputSpec, version: int = VERSION) -> None:
        super().__init__()
        width, self._checks_framing = _WIDTHS[version], version > 1
        self.first = nn.Conv2d(3, width // 4, 3, 2, 1)
        self.second = nn.Conv2d(width // 4, width // 2, 3, 2, 1)
        self.fine = nn.Conv2d(width // 2, width // 2, 3, 1, 1)
        self.third = nn.Conv2d(width // 2, width, 3, 2, 1)
        self.position = nn.Parameter(torch.zeros(1, width, GRID, GRID))
        self.blocks = nn.ModuleList(nn.Conv2d(width, width, 3, 1, d, d) for d in DILATIONS)
        self.vote = nn.Conv2d(width, 3, 1, bias=False)
        self.kind = nn.Linear(width, len(COVER_KINDS))
        for layer in (self.first, self.second, self.third):
            nn.init.kaiming_uniform_(layer.weight)
        nn.init.zeros_(self.vote.weight)
        self.register_buffer("realigns", torch.tensor([0.0, 1, 1, 1]))
        self.register_buffer("repairs", torch.tensor([1.0, 0, 1, 1]))
        self.warp, self.thumbnails = Warp(spec.size), _Thumbnails(spec)
        x, y = pixel_centres(GRID)
        keep_constants(
            self,
            still=[STILL],
            other=switches(["other"]),
            usual_error=[USUAL_ERROR],
            per_limit=[OF_THE_FRAMING / ERROR_LIMITS],
            of_the_framing=[OF_THE_FRAMING],
            total=np.ones((len(STILL), 1)),
            cell_x=[x],
            cell_y=[y],
            distrust=[2 * (x * x + y * y)],
            moments=np.stack([x, y, np.ones_like(x), x * x + y * y], 1),
            sharpen=np.tile(SHARPENING, (spec.channels, 1, 1, 1)),
            inner=np.pad(np.ones((spec.size - 2,) * 2), 1)[None, None],
        )

    def take_ready_made(self) -> "Realigner":
        """Fill it with the weights that ship with MSML."""
        self.load_state_dict({name: torch.tensor(each) for name, each in ready_made().items()})
        return self.requires_grad_(False)

    def forward(self, images: Tensor) -> Realigned:
        moves, kind_logits, _ = self.place(images)
        with in_float32(images):
            given = images.float()
            chances = kind_logits.softmax(1)
            change = moves - self.still
            share, repairing = self._share(chances, change), chances @ self.repairs[:, None]
            if self._checks_framing:
                stray = (change - self.usual_error) * self.per_limit
                distance = (stray * stray) @ self.total
                is_framed = _ramp(distance, *FRAMING_RAMP)
                share = share * _ramp(distance, *NEAR_FRAMING_RAMP)
                change = change * (is_framed @ self.of_the_framing + (1 - self.of_the_framing))
                repairing = repairing * is_framed
            moves = self.still + share * change
            detail = F.conv2d(given, self.sharpen, padding=1, groups=images.shape[1]) * self.inner
            warped = self.warp(given + share.reshape(-1, 1, 1, 1) * detail, moves)
            repairing = repairing.reshape(-1, 1, 1, 1)
        return Realigned(warped.to(images.dtype), moves, repairing.to(images.dtype))

    def _share(self, chances: Tensor, change: Tensor) -> Tensor:
        """How much of its move each face gets, (N, 1)."""
        doubt = _ramp((change * change) @ self.total, *DOUBT_RAMP)
        of_other = chances @ (self.realigns * self.other)[:, None]
        return _ramp(chances @ self.realigns[:, None] - doubt * of_other, *COVER_RAMP)

    def place(self, images: Tensor) -> Placing:
        """Each cell votes for its place in the right crop, and a move is fitted to the votes."""
        features = self.second(self.first(self.thumbnails(images)).relu())
        features = features + self.fine(features.relu())
        features = self.third(features.relu()) + self.position
        for block in self.blocks:
            features = features + block(features.relu())
        features = features.relu()
        maps = self.vote(features).float()
        with in_float32(features):
            kind_logits = self.kind(
                F.avg_pool2d(features.float(), GRID).reshape(-1, self.kind.in_features)
            )
            x, y, trust = (each.reshape(-1, GRID**2) for each in columns(maps))
            votes = self.cell_x + VOTE_SCALE * x, self.cell_y + VOTE_SCALE * y
            fitted = self._fit((trust - self.distrust).softmax(1), *votes)
            return Placing(inverse(fitted), kind_logits, votes)

    def _fit(self, weights: Tensor, across: Tensor, down: Tensor) -> Tensor:
        """The move that takes the cells closest to their votes, by weighted least squares."""
        x, y, _, square = columns(weights @ self.moments)
        across_x, across_y, to_x, _ = columns((weights * across) @ self.moments)
        down_x, down_y, to_y, _ = columns((weights * down) @ self.moments)
        spread = square - x * x - y * y + 1e-6
        a = (across_x + down_y - x * to_x - y * to_y) / spread
        b = (down_x - across_y - x * to_y + y * to_x) / spread
        return torch.cat([a, b, to_x - a * x + b * y, to_y - b * x - a * y], 1)


def _ramp(values: Tensor, zero_at: float, one_at: float) -> Tensor:
    return ((values - zero_at) / (one_at - zero_at)).clamp(0.0, 1.0)


class _Thumbnails(nn.Module):
    """Scaled images as RGB at `SIDE`, each with a mean of 0 and a std of 1."""

    gain: Tensor
    offset: Tensor
    mean: Tensor

    def __init__(self, spec: InputSpec) -> None:
        super().__init__()
        gain, offset = to_rgb(spec)
        mean = np.full((1, 3, SIDE, SIDE), 1 / (3 * SIDE**2))
        keep_constants(self, gain=gain, offset=offset, mean=mean)

    def forward(self, images: Tensor) -> Tensor:
        with in_float32(images):
            small = F.conv2d(resized(images.float(), (SIDE, SIDE)), self.gain, self.offset)
            small = small - F.conv2d(small, self.mean)
            return small / (F.conv2d(small * small, self.mean) + 1e-3).sqrt()
