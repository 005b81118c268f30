"""Training: `train` runs a config, and the scaler also serves a loop of your own."""

from msml.training.optimization.scaler import MaxClipGradScaler
from msml.training.plan import Plan
from msml.training.run import TrainingResult, plan_training, train

__all__ = ["MaxClipGradScaler", "Plan", "TrainingResult", "plan_training", "train"]
