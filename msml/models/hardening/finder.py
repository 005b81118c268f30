"""A segmentation branch that reads a trained backbone's features, which know faces of all kinds."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from masks.faces import middle_of_face
from msml.models.hardening.blocks import Shape
from msml.models.hardening.layers import Reading
from msml.models.hardening.warping import Warp, inverse

CONTEXT_CHANNELS = 48
_FINE_CHANNELS, _LAST_CHANNELS = 32, 16
_DILATIONS = (1, 2, 4, 1)
# Shares of the face's middle. Below the first, a face gets the original's embedding exactly.
_OPERATORS_OFF, _OPERATORS_ON = 0.04, 0.1
_SURELY_VISIBLE = -10.0


class CoverFinder(nn.Module):
    middle: Tensor

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        channels, height, width = shape
        self.read = Reading(channels, _FINE_CHANNELS)
        self.down = nn.Conv2d(_FINE_CHANNELS, CONTEXT_CHANNELS, 3, 2, 1)
        self.blocks = nn.ModuleList(
            nn.Conv2d(CONTEXT_CHANNELS, CONTEXT_CHANNELS, 3, 1, dilation, dilation)
            for dilation in _DILATIONS
        )
        self.up = nn.Conv2d(CONTEXT_CHANNELS, _FINE_CHANNELS, 1)
        self.last = nn.Conv2d(_FINE_CHANNELS, _LAST_CHANNELS, 3, padding=1)
        self.logit = nn.Conv2d(_LAST_CHANNELS, 1, 1)
        # There is no normalisation, so the start has to keep the signal's size.
        for layer in (self.read, self.down, self.last):
            nn.init.kaiming_uniform_(layer.weight)
        # A backbone that is narrower than high sees the middle columns of the face.
        left = (height - width) // 2
        self._margins = (left, height - width - left)
        self.warp = Warp(height)
        middle = torch.zeros(height, height)
        middle[middle_of_face(height, height)] = 1
        middle = middle[None, None, :, left : left + width]
        self.register_buffer("middle", middle / middle.sum(), persistent=False)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The log-odds (N, 1, H, W) that each place is covered, and the context at half size."""
        fine = self.read(features).relu()
        context = self.down(fine)
        for block in self.blocks:
            context = context + block(context.relu())
        joined = fine + F.interpolate(self.up(context), fine.shape[-2:])
        return self.logit(self.last(joined).relu()), context

    def middle_share(self, covered: Tensor) -> Tensor:
        """How much of each face's middle is covered, (N, 1, 1, 1), given the probabilities."""
        return F.conv2d(covered, self.middle)

    def strength(self, covered: Tensor) -> Tensor:
        """How far the operators are on, (N, 1, 1, 1), given the probabilities of cover."""
        share = self.middle_share(covered)
        return ((share - _OPERATORS_OFF) / (_OPERATORS_ON - _OPERATORS_OFF)).clamp(0, 1)

    def mask_logits(self, logit: Tensor, side: int, moves: Tensor | None = None) -> Tensor:
        """(N, 2, side, side), covered and visible, in the crop as it was before `moves`."""
        if any(self._margins):
            logit = F.pad(logit, self._margins, value=_SURELY_VISIBLE)
        if moves is not None:
            logit = self.warp(logit, inverse(moves))
        half = F.interpolate(logit / 2, (side, side), mode="bilinear")
        return torch.cat([half, -half], 1)
