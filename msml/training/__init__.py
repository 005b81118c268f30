"""Training: `train` runs a config, and the scaler also serves a loop of your own."""

from msml.training.run import train
from msml.training.scaler import MaxClipGradScaler

__all__ = ["MaxClipGradScaler", "train"]
