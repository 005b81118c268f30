"""The losses. They see only tensors, so they fit any training loop.

`msml/training/tasks/objective.py` writes out the total loss that a run makes of them.
"""

from msml.losses.consensus import consensus_loss
from msml.losses.distillation import embedding_distillation, stage_distillation
from msml.losses.heads import MarginHead, PartialFC, RingLoss, SoftmaxHead
from msml.losses.margins import MARGINS, Margin
from msml.losses.terms import LossTerm, TermInputs

__all__ = [
    "MARGINS",
    "LossTerm",
    "Margin",
    "MarginHead",
    "PartialFC",
    "RingLoss",
    "SoftmaxHead",
    "TermInputs",
    "consensus_loss",
    "embedding_distillation",
    "stage_distillation",
]
