"""The loss terms of hardening, beside the KD of the embedding itself."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from msml.losses.terms import LossTerm, PixelCrossEntropy, TermInputs

# The softmax's inverse temperature. The few nearest faces count most, as they do at a threshold.
_SCALE = 16
_CLEAN_KEPT, _OCCLUDED_KEPT = 4096, 1024
# Without labels, the nearest faces are taken for the same person.
_SHARE_TAKEN_AS_GENUINE = 0.01


class MemoryBank(nn.Module):
    """Unit embeddings from the latest steps, newest first. Rows not yet filled are zero."""

    bare: Tensor
    """The embeddings of clean faces, by the original."""
    covered: Tensor
    """The embeddings of the newest of those faces, occluded, by the model in training."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("bare", torch.zeros(_CLEAN_KEPT, size))
        self.register_buffer("covered", torch.zeros(_OCCLUDED_KEPT, size))

    def add(self, clean: Tensor, occluded: Tensor) -> None:
        for kept, new in ((self.bare, clean), (self.covered, occluded)):
            # An overflow in one step must not spoil those after it.
            unit = F.normalize(new.float()).nan_to_num(0, 0, 0)
            kept.copy_(torch.cat([unit, kept])[: len(kept)])


class MaskCrossEntropy(PixelCrossEntropy):
    name = "mask"


class FeatureDistillation(LossTerm):
    """KD of features: the squared difference from the clean face's, over their variance."""

    name = "features"

    def forward(self, inputs: TermInputs) -> Tensor:
        errors = []
        for pair in zip(inputs.stages, inputs.teacher_stages, strict=True):
            # As rows of channels, in which order the gradient then comes back.
            student, teacher = (maps.permute(0, 2, 3, 1).flatten(0, 2).float() for maps in pair)
            variance = F.mse_loss(teacher, teacher.mean(0).expand_as(teacher))
            errors.append(F.mse_loss(student, teacher) / (variance + 1e-12))
        return torch.stack(errors).mean()


class _MemoryBankLoss(LossTerm):
    def __init__(self, weight: float, bank: MemoryBank) -> None:
        super().__init__(weight)
        self._bank = (bank,)  # In a tuple, so that checkpoints hold it only once.

    def forward(self, inputs: TermInputs) -> Tensor:
        assert inputs.embedding is not None and inputs.teacher_embedding is not None
        with torch.autocast(inputs.embedding.device.type, enabled=False):
            student, teacher = inputs.embedding.float(), inputs.teacher_embedding.float()
            return self.compare(F.normalize(student), F.normalize(teacher), *self._bank)

    def compare(self, occluded: Tensor, clean: Tensor, bank: MemoryBank) -> Tensor:
        raise NotImplementedError


class NeighbourLoss(_MemoryBankLoss):
    """An occluded face should resemble the same people as it does when clean, and no others.

    This is the KL divergence between the softmaxes of its cosines to the bank's clean faces.
    """

    name = "neighbours"

    def compare(self, occluded: Tensor, clean: Tensor, bank: MemoryBank) -> Tensor:
        found, wanted = (_SCALE * each @ bank.bare.T for each in (occluded, clean))
        return F.kl_div(found.log_softmax(1), wanted.softmax(1), reduction="batchmean")


class ImpostorLoss(_MemoryBankLoss):
    """The soft maximum of an occluded face's cosines to the bank's occluded impostors.

    The other terms pull every occluded face towards the average one, and so towards each other.
    """

    name = "strangers"

    def compare(self, occluded: Tensor, clean: Tensor, bank: MemoryBank) -> Tensor:
        count = len(bank.covered)
        genuine = round(_SHARE_TAKEN_AS_GENUINE * count)
        nearest = (clean @ bank.bare[:count].T).topk(genuine).indices
        logits = (_SCALE * occluded @ bank.covered.T).scatter(1, nearest, -torch.inf)
        return logits.logsumexp(1).mean() / _SCALE
