"""Training: `harden` for a model that you own, `train` for a config, and parts for a loop."""

from msml.errors import NotImprovedError
from msml.training.hardening import HardeningResult, harden
from msml.training.optimization.scaler import MaxClipGradScaler
from msml.training.plan import Plan
from msml.training.run import TrainingResult, plan_training, train

__all__ = [
    "HardeningResult",
    "MaxClipGradScaler",
    "NotImprovedError",
    "Plan",
    "TrainingResult",
    "harden",
    "plan_training",
    "train",
]
