"""The runs that come before a run: its teacher's, and its segmentation branch's."""

from collections import Counter
from pathlib import Path
from typing import NamedTuple

from msml.config import Config
from msml.training.run_folder import RunFolder
from msml.training.student import pretrains_segmentation
from msml.training.teacher import teacher_in_effect

# Beside the run's own occluders, which get the rest. These are the most like real things.
_LIFELIKE_SHARES = {"textured": 0.47, "hand": 0.07, "object": 0.04}
# The branch's steps are so much quicker that the run's own intervals would flood the log.
_INTERVAL_FACTOR = 20


class Stage(NamedTuple):
    purpose: str
    config: Config
    folder: RunFolder


class Prepared(NamedTuple):
    """The weight files that the earlier stages leave."""

    teacher: Path | None = None
    segmentation: Path | None = None


def earlier_stages(config: Config, init: str | None, folder: RunFolder) -> dict[str, Stage]:
    """By their fields in `Prepared`. `init` is the model that the run began with."""
    stages = {}
    if teacher_in_effect(config.model_copy(update={"init": init})) == "clean":
        purpose = "the teacher, a plain model on clean faces"
        stages["teacher"] = Stage(purpose, _plain(config), folder.teacher)
    if pretrains_segmentation(config):
        purpose = "the segmentation branch alone"
        stages["segmentation"] = Stage(purpose, _branch_alone(config), folder.segmentation)
    return stages


def _plain(config: Config) -> Config:
    plain = config.model_copy(deep=True)
    plain.occlusion.enabled = False
    return plain


def _branch_alone(config: Config) -> Config:
    alone = config.model_copy(deep=True)
    alone.data.validation = []
    alone.augmentation.reframe = 0.6

    own = config.occlusion.mix
    scale = (1 - sum(_LIFELIKE_SHARES.values())) / sum(own.values())
    mix = Counter({kind: weight * scale for kind, weight in own.items()})
    mix.update(_LIFELIKE_SHARES)
    alone.occlusion.mix = dict(mix)

    train = alone.train
    train.segmentation_only = True
    train.epochs = max(1, round(config.pretraining.length * train.epochs))
    train.batch_size, train.accumulate = max(2, train.batch_size // 4), 1
    train.optimizer, train.weight_decay = "adamw", 0.01
    train.segmentation_lr = config.pretraining.lr
    train.schedule, train.warmup_epochs = "cosine", train.epochs / 16
    train.log_every *= _INTERVAL_FACTOR
    train.validate_every *= _INTERVAL_FACTOR
    train.checkpoint_every *= _INTERVAL_FACTOR
    return alone
