"""The terms of the objective. They see only tensors, so they fit any training loop."""

from msml.losses.consensus import consensus_loss
from msml.losses.distillation import embedding_distillation, stage_distillation
from msml.losses.heads import MarginHead, RingLoss, SoftmaxHead
from msml.losses.margins import MARGINS, Margin
from msml.losses.partial_fc import PartialFC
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
