"""The loss terms of hardening, beside the cosine to the original's embedding."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from msml.losses.terms import LossTerm, PixelCrossEntropy, TermInputs

# Multiplies cosines, so that the few nearest faces count most, as they do at a threshold.
_SHARPNESS = 16
_REMEMBERED_BARE, _REMEMBERED_COVERED = 4096, 1024
# Without labels, the nearest faces are taken for the same person.
_SHARE_NOT_STRANGERS = 0.01


class RecentFaces(nn.Module):
    """Unit embeddings from the latest steps, newest first. Rows not yet filled are zero."""

    bare: Tensor
    """By the original."""
    covered: Tensor
    """Of the first of those faces, covered, by the model in training."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("bare", torch.zeros(_REMEMBERED_BARE, size))
        self.register_buffer("covered", torch.zeros(_REMEMBERED_COVERED, size))

    def add(self, bare: Tensor, covered: Tensor) -> None:
        for kept, new in ((self.bare, bare), (self.covered, covered)):
            # An overflow in one step must not spoil those after it.
            unit = F.normalize(new.float()).nan_to_num(0, 0, 0)
            kept.copy_(torch.cat([unit, kept])[: len(kept)])


class MaskCrossEntropy(PixelCrossEntropy):
    name = "mask"


class FeatureDistillation(LossTerm):
    """The squared difference from the bare face's features, as a share of their variance."""

    name = "features"

    def __init__(self, weight: float) -> None:
        super().__init__()
        self.weight = weight

    def forward(self, inputs: TermInputs) -> Tensor | None:
        errors = []
        for pair in zip(inputs.stages, inputs.teacher_stages, strict=False):
            if pair[0].shape == pair[1].shape:
                # As rows of channels, in which order the gradient then comes back.
                ours, theirs = (maps.permute(0, 2, 3, 1).flatten(0, 2).float() for maps in pair)
                theirs = theirs.detach()
                variance = F.mse_loss(theirs, theirs.mean(0).expand_as(theirs))
                errors.append(F.mse_loss(ours, theirs) / (variance + 1e-12))
        return torch.stack(errors).mean() if errors else None


class _AgainstRecentFaces(LossTerm):
    def __init__(self, weight: float, recent: RecentFaces) -> None:
        super().__init__()
        self.weight = weight
        self._recent = (recent,)  # In a tuple, so that checkpoints hold it only once.

    def forward(self, inputs: TermInputs) -> Tensor | None:
        if inputs.embedding is None or inputs.teacher_embedding is None:
            return None
        with torch.autocast(inputs.embedding.device.type, enabled=False):
            ours, theirs = inputs.embedding.float(), inputs.teacher_embedding.detach().float()
            return self.compare(F.normalize(ours), F.normalize(theirs), *self._recent)

    def compare(self, covered: Tensor, bare: Tensor, recent: RecentFaces) -> Tensor:
        raise NotImplementedError


class Neighbours(_AgainstRecentFaces):
    """A covered face should resemble the same people as it does when bare, and no others."""

    name = "neighbours"

    def compare(self, covered: Tensor, bare: Tensor, recent: RecentFaces) -> Tensor:
        found, wanted = (_SHARPNESS * each @ recent.bare.T for each in (covered, bare))
        return F.kl_div(found.log_softmax(1), wanted.softmax(1), reduction="batchmean")


class Strangers(_AgainstRecentFaces):
    """The soft maximum of a covered face's cosines to covered strangers.

    The other terms pull every hidden face towards the average one, and so towards each other.
    """

    name = "strangers"

    def compare(self, covered: Tensor, bare: Tensor, recent: RecentFaces) -> Tensor:
        count = len(recent.covered)
        nearest = (bare @ recent.bare[:count].T).topk(round(_SHARE_NOT_STRANGERS * count)).indices
        logits = (_SHARPNESS * covered @ recent.covered.T).scatter(1, nearest, -torch.inf)
        return logits.logsumexp(1).mean() / _SHARPNESS
