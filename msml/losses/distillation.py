"""The two loss terms of knowledge distillation (KD) from clean faces.

The student sees the occluded face, and a frozen teacher sees the same face clean. The teachers,
and the EMA that makes the default one, are in `msml/training/distillation.py`.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F


def embedding_distillation(student: Tensor, teacher: Tensor) -> Tensor:
    """The mean of 1 − cosine between two batches of embeddings, as a scalar.

    Args:
        student: The student's embeddings (N, D), which need not be normalised.
        teacher: The teacher's embeddings (N, D). They get no gradient.
    """
    return 1 - F.cosine_similarity(student.float(), teacher.detach().float()).mean()


def stage_distillation(student: Sequence[Tensor], teacher: Sequence[Tensor]) -> Tensor | None:
    """The mean squared error between stage outputs, averaged over the stages, as a scalar.

    Stages whose shapes differ are left out, and the result is None if that leaves none.

    Args:
        student: The student's features (N, C, H, W) after each stage.
        teacher: The teacher's, in the same order. They get no gradient.
    """
    errors = [
        F.mse_loss(ours.float(), theirs.detach().float())
        for ours, theirs in zip(student, teacher, strict=False)
        if ours.shape == theirs.shape
    ]
    return torch.stack(errors).mean() if errors else None
