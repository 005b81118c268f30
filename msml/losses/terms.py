"""Loss terms: small named objects, each with a weight. Training adds them up."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from msml.losses.consensus import consensus_loss
from msml.losses.distillation import embedding_distillation, stage_distillation
from msml.losses.heads import RingLoss


class TermInputs(NamedTuple):
    """What one batch gives. A field is None or empty where the run has no such thing."""

    embedding: Tensor | None
    """(N, D), not normalised."""
    stages: tuple[Tensor, ...]
    """Each stage's features, after its FM operator."""
    labels: Tensor
    """int64 (N,), -1 for faces without a label."""
    mask_logits: Tensor | None = None
    """(N, 2, H, W), channel 0 covered. With occlusion, if the network has the branch."""
    covered: Tensor | None = None
    """The true masks, bool (N, H, W), in any run with occlusion."""
    covered_share: Tensor | None = None
    """The share of covered pixels in the whole step, over all its batches and processes."""
    teacher_embedding: Tensor | None = None
    """Of the clean face."""
    teacher_stages: tuple[Tensor, ...] = ()
    fm_masks: Mapping[int, Tensor] = {}
    """Each FM operator's mask M, by its stage's number from 1."""
    segmentation_maps: Mapping[int, Tensor] = {}
    """Each stage's segmentation map S, likewise. Its gradient reaches the segmentation branch."""


class LossTerm(nn.Module):
    """Give a subclass a `name` and a `forward`. Its parameters train at the head's rate."""

    name: str
    """Its figure in `metrics.jsonl`."""
    weight: float = 1.0

    def forward(self, inputs: TermInputs) -> Tensor | None:
        """The batch's mean, unweighted. None where the run lacks what the term needs."""
        raise NotImplementedError


class Consensus(LossTerm):
    name = "consensus"

    def __init__(self, weight: float, alpha: float, beta: float, offset: float) -> None:
        super().__init__()
        self.weight, self.alpha, self.beta, self.offset = weight, alpha, beta, offset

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
        super().__init__()
        self.weight, self.offset = weight, offset

    def forward(self, inputs: TermInputs) -> Tensor | None:
        if inputs.mask_logits is None or inputs.covered is None:
            return None
        covered, visible = inputs.mask_logits.float().unbind(1)
        log_odds = covered - visible + self.offset
        return F.binary_cross_entropy_with_logits(log_odds, inputs.covered.float())


class EmbeddingDistillation(LossTerm):
    name = "embedding_distillation"

    def __init__(self, weight: float) -> None:
        super().__init__()
        self.weight = weight

    def forward(self, inputs: TermInputs) -> Tensor | None:
        if inputs.embedding is None or inputs.teacher_embedding is None:
            return None
        return embedding_distillation(inputs.embedding, inputs.teacher_embedding)


class StageDistillation(LossTerm):
    name = "stage_distillation"

    def __init__(self, weight: float) -> None:
        super().__init__()
        self.weight = weight

    def forward(self, inputs: TermInputs) -> Tensor | None:
        return stage_distillation(inputs.stages, inputs.teacher_stages)


class Ring(RingLoss, LossTerm):
    name = "ring"

    def __init__(self, weight: float, radius: float) -> None:
        super().__init__(radius)
        self.weight = weight

    def forward(self, inputs: TermInputs) -> Tensor | None:  # type: ignore[override]
        return None if inputs.embedding is None else super().forward(inputs.embedding)
