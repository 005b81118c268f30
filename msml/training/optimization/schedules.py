"""Learning-rate schedules, in epochs, so that they mean the same at any batch size."""

import math

from msml.config.run import TrainConfig


def rate_factor(config: TrainConfig, start: float, end: float) -> float:
    """The multiplier for a step that takes training from `start` to `end` epochs."""
    warmup = config.warmup_epochs
    rise = min(1.0, end / warmup) if warmup else 1.0
    if config.schedule == "steps":
        return rise * config.gamma ** sum(start >= milestone for milestone in config.milestones)
    if start <= warmup:
        return rise
    if config.schedule == "exponential":
        return config.gamma ** (start - warmup)
    done = (start - warmup) / (config.epochs - warmup)
    if config.schedule == "cosine":
        return (1 + math.cos(math.pi * done)) / 2
    return (1 - done) ** config.power
