"""What a student pays for differing from a teacher that saw the clean face."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F


def embedding_distillation(student: Tensor, teacher: Tensor) -> Tensor:
    """The mean of 1 − cosine between two batches of embeddings (N, D)."""
    return 1 - F.cosine_similarity(student.float(), teacher.detach().float()).mean()


def stage_distillation(student: Sequence[Tensor], teacher: Sequence[Tensor]) -> Tensor | None:
    """The mean squared difference, averaged over stages of the same shape. None if none are."""
    errors = [
        F.mse_loss(ours.float(), theirs.detach().float())
        for ours, theirs in zip(student, teacher, strict=False)
        if ours.shape == theirs.shape
    ]
    return torch.stack(errors).mean() if errors else None
