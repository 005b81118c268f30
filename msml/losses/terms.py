"""The losses as named, weighted terms, and the base class of a user's own term."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from msml.losses.consensus import consensus_loss
from msml.losses.distillation import embedding_distillation, stage_distillation
from msml.losses.heads import RingLoss


class TermInputs(NamedTuple):
    """What a `LossTerm` is given for one batch. A field is None or empty if the run lacks it."""

    embedding: Tensor | None
    """The student's embeddings (N, D), not normalised."""
    stages: tuple[Tensor, ...]
    """Each stage's features (N, C, H, W), after its FM operator."""
    labels: Tensor
    """The classes, int64 (N,), with -1 for a face that has no label."""
    mask_logits: Tensor | None = None
    """The segmentation branch's logits (N, 2, H, W), of which channel 0 is occluded."""
    covered: Tensor | None = None
    """The true masks, bool (N, H, W), true where occluded."""
    covered_share: Tensor | None = None
    """The share of occluded pixels in the whole step, over all its batches and processes."""
    teacher_embedding: Tensor | None = None
    """The teacher's embeddings (N, D) of the clean faces."""
    teacher_stages: tuple[Tensor, ...] = ()
    """The teacher's features after each stage."""
    fm_masks: Mapping[int, Tensor] = {}
    """Each FM operator's mask M, by its stage's number from 1."""
    segmentation_maps: Mapping[int, Tensor] = {}
    """Each stage's segmentation map S, likewise. Its gradient reaches the segmentation branch."""


class LossTerm(nn.Module):
    """One term of the total loss. Give a subclass a `name` and a `forward`.

    It is built as `Class(**options)`, and its parameters train at the head's learning rate.
    """

    name: str
    """The term's key in `metrics.jsonl`, which must be an identifier."""

    def __init__(self, weight: float = 1.0, /) -> None:
        super().__init__()
        self.weight = weight

    def forward(self, inputs: TermInputs) -> Tensor | None:
        """The batch's mean as an unweighted scalar, or None if the run lacks what it needs."""
        raise NotImplementedError


class Consensus(LossTerm):
    name = "consensus"

    def __init__(self, weight: float, alpha: float, beta: float, offset: float) -> None:
        super().__init__(weight)
        self.alpha, self.beta, self.offset = alpha, beta, offset

    def forward(self, inputs: TermInputs) -> Tensor | None:
        logits = inputs.mask_logits
        if logits is None or inputs.covered is None:
            return None
        if self.offset:
            logits = torch.cat([logits[:, :1] + self.offset, logits[:, 1:]], 1)
        return consensus_loss(logits, inputs.covered, self.alpha, self.beta, inputs.covered_share)


class PixelCrossEntropy(LossTerm):
    name = "pixel_cross_entropy"

    def __init__(self, weight: float, offset: float) -> None:
        super().__init__(weight)
        self.offset = offset

    def forward(self, inputs: TermInputs) -> Tensor | None:
        if inputs.mask_logits is None or inputs.covered is None:
            return None
        occluded, visible = inputs.mask_logits.float().unbind(1)
        log_odds = occluded - visible + self.offset
        return F.binary_cross_entropy_with_logits(log_odds, inputs.covered.float())


class EmbeddingDistillation(LossTerm):
    name = "embedding_distillation"

    def forward(self, inputs: TermInputs) -> Tensor | None:
        if inputs.embedding is None or inputs.teacher_embedding is None:
            return None
        return embedding_distillation(inputs.embedding, inputs.teacher_embedding)


class StageDistillation(LossTerm):
    name = "stage_distillation"

    def forward(self, inputs: TermInputs) -> Tensor | None:
        return stage_distillation(inputs.stages, inputs.teacher_stages)


class Ring(RingLoss, LossTerm):
    name = "ring"

    def __init__(self, weight: float, radius: float) -> None:
        super().__init__(radius)
        self.weight = weight

    def forward(self, inputs: TermInputs) -> Tensor | None:  # type: ignore[override]
        return None if inputs.embedding is None else super().forward(inputs.embedding)
