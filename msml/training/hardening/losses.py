"""The loss terms of hardening, beside the KD of the embedding itself."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from msml.losses.terms import LossTerm, PixelCrossEntropy, TermInputs

# Multiplies cosines, so that the few nearest faces count most, as they do at a threshold.
_SHARPNESS = 16
_REMEMBERED_BARE, _REMEMBERED_COVERED = 4096, 1024
# Without labels, the nearest faces are taken for the same person.
_SHARE_TAKEN_AS_GENUINE = 0.01


class RecentFaces(nn.Module):
    """Unit embeddings from the latest steps, newest first. Rows not yet filled are zero."""

    bare: Tensor
    """Of clean faces, by the original."""
    covered: Tensor
    """Of the first of those faces, occluded, by the model in training."""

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
    """KD of features: the squared difference from the clean face's, over their variance."""

    name = "features"

    def __init__(self, weight: float) -> None:
        super().__init__()
        self.weight = weight

    def forward(self, inputs: TermInputs) -> Tensor:
        errors = []
        for pair in zip(inputs.stages, inputs.teacher_stages, strict=True):
            # As rows of channels, in which order the gradient then comes back.
            ours, theirs = (maps.permute(0, 2, 3, 1).flatten(0, 2).float() for maps in pair)
            variance = F.mse_loss(theirs, theirs.mean(0).expand_as(theirs))
            errors.append(F.mse_loss(ours, theirs) / (variance + 1e-12))
        return torch.stack(errors).mean()


class _AgainstRecentFaces(LossTerm):
    def __init__(self, weight: float, recent: RecentFaces) -> None:
        super().__init__()
        self.weight = weight
        self._recent = (recent,)  # In a tuple, so that checkpoints hold it only once.

    def forward(self, inputs: TermInputs) -> Tensor:
        assert inputs.embedding is not None and inputs.teacher_embedding is not None
        with torch.autocast(inputs.embedding.device.type, enabled=False):
            ours, theirs = inputs.embedding.float(), inputs.teacher_embedding.float()
            return self.compare(F.normalize(ours), F.normalize(theirs), *self._recent)

    def compare(self, covered: Tensor, bare: Tensor, recent: RecentFaces) -> Tensor:
        raise NotImplementedError


class NeighbourLoss(_AgainstRecentFaces):
    """An occluded face should resemble the same people as it does when clean, and no others.

    This is the KL divergence between the softmaxes of its cosines to the recent clean faces.
    """

    name = "neighbours"

    def compare(self, covered: Tensor, bare: Tensor, recent: RecentFaces) -> Tensor:
        found, wanted = (_SHARPNESS * each @ recent.bare.T for each in (covered, bare))
        return F.kl_div(found.log_softmax(1), wanted.softmax(1), reduction="batchmean")


class ImpostorLoss(_AgainstRecentFaces):
    """The soft maximum of an occluded face's cosines to the recent occluded impostors.

    The other terms pull every occluded face towards the average one, and so towards each other.
    """

    name = "strangers"

    def compare(self, covered: Tensor, bare: Tensor, recent: RecentFaces) -> Tensor:
        count = len(recent.covered)
        genuine = round(_SHARE_TAKEN_AS_GENUINE * count)
        nearest = (bare @ recent.bare[:count].T).topk(genuine).indices
        logits = (_SHARPNESS * covered @ recent.covered.T).scatter(1, nearest, -torch.inf)
        return logits.logsumexp(1).mean() / _SHARPNESS
