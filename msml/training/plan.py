"""The plan of a run: its stages, with each one's task, data, length and learning rates."""

import logging
import math
from collections import Counter
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict

from msml.config import Config
from msml.data.loader import Position, Sampler
from msml.errors import MSMLError
from msml.training.hardening.task import Harden
from msml.training.optim import rate_tolerance
from msml.training.runtime.acceleration import choose_precision
from msml.training.runtime.processes import Processes
from msml.training.sources import Sources
from msml.training.start_model import StartModel
from msml.training.storage.checkpoints import Checkpoint, Manifest
from msml.training.storage.resume import PastRun, check_data, check_settings, keep_total_batch
from msml.training.storage.run_folder import MODEL_STAGE
from msml.training.tasks.base import Task
from msml.training.tasks.recognition import Classify, Distil
from msml.training.tasks.segmentation import Segment

logger = logging.getLogger(__name__)

# In pretraining, these lifelike occluders get these shares, and the run's own mix gets the rest.
_LIFELIKE_SHARES = {"textured": 0.47, "hand": 0.07, "object": 0.04}
# The branch's steps are about this much quicker than the model's.
_INTERVAL_FACTOR = 20
_BRANCH_BATCH_DIVISOR = 4
_HARDENING_NEEDS = {
    "head.kind": "none",
    "train.freeze_backbone": True,
    "train.freeze_batch_norm": True,
    "model.segmentation.enabled": True,
    "model.segmentation.design": "features",
    "occlusion.enabled": True,
    "distillation.teacher": "init",
}


class Stage(BaseModel):
    """One training within a run: the teacher's, the segmentation branch's, or the model's own."""

    model_config = ConfigDict(frozen=True)

    name: str
    """`model`, or the folder inside the run's that an earlier stage trains in."""
    task: str
    purpose: str
    faces: int
    classes: int | None
    fingerprint: str
    """A digest of the faces and their labels."""
    total_batch: int
    steps: int | None
    """The schedule's length. None until `train.minutes` has been timed."""
    rates: dict[str, float]
    """Each LR group's peak learning rate, at this total batch."""
    precision: str
    config: Config
    """The settings that this stage trains with."""

    def lasting(self, steps: int) -> "Stage":
        config = self.config.changed({"train.steps": steps})
        return self.model_copy(update={"steps": steps, "config": config})

    def describe_data(self) -> str:
        people = "" if self.classes is None else f" of {self.classes:,} people"
        occluded = "with" if self.config.occlusion.enabled else "without"
        return f"{self.faces:,} faces{people}, {occluded} occlusion"

    def __str__(self) -> str:
        train = self.config.train
        length = f"as many steps as fit in {train.minutes or 0:g} minutes"
        if self.steps is not None:
            epochs = self.steps / (self.faces // self.total_batch)
            length = f"{self.steps:,} steps, {epochs:.4g} epochs"
        if train.max_steps is not None and train.max_steps < (self.steps or math.inf):
            length += f", stopping at step {train.max_steps:,}"
        warmup = f", {train.warmup_epochs:.3g} of {train.epochs} epochs as warm-up"
        rates = ", ".join(f"{name} {rate:.3g}" for name, rate in self.rates.items())
        return (
            f"{self.name} ({self.task}): {self.purpose}\n"
            f"  data   {self.describe_data()}\n"
            f"  steps  {length}, total batch {self.total_batch}, {self.precision}\n"
            f"  rates  {rates}; {train.schedule} schedule{warmup if train.warmup_epochs else ''}"
        )


class Plan(BaseModel):
    """The stages of a run, in order. The last is the model itself. Printing it shows them."""

    model_config = ConfigDict(frozen=True)

    format_version: Literal[1] = 1
    recipe: str | None
    """The shipped recipe that the run's config was, or extended."""
    stated: tuple[str, ...]
    """The settings that the user gave, and did not leave to that recipe."""
    stages: tuple[Stage, ...]

    def with_stage(self, stage: Stage) -> "Plan":
        """A copy in which `stage` replaces the stage of the same name."""
        stages = tuple(stage if other.name == stage.name else other for other in self.stages)
        return self.model_copy(update={"stages": stages})

    def __str__(self) -> str:
        return "\n".join(map(str, self.stages))


def _untimed(config: Config) -> Config:
    """`config` without `train.minutes`, which is only for the model's own stage."""
    if config.train.minutes is None:
        return config
    return config.changed({"train.minutes": None, "train.steps": None})


def _teacher_settings(config: Config) -> Config:
    """The config of a clean teacher. The user's loss terms may read masks, so it has none."""
    return _untimed(config).changed({"occlusion.enabled": False, "losses": {}})


def _segmentation_settings(config: Config) -> Config:
    """The config that pretrains the segmentation branch alone."""
    config = _untimed(config)
    own, train, length = config.occlusion.mix, config.train, config.pretraining.length
    scale = (1 - sum(_LIFELIKE_SHARES.values())) / sum(own.values())
    mix = Counter({kind: weight * scale for kind, weight in own.items()})
    mix.update(_LIFELIKE_SHARES)
    epochs = max(1, round(length * train.epochs))
    steps = train.steps and math.ceil(length * train.steps * _BRANCH_BATCH_DIVISOR)
    return config.changed(
        {
            "data.validation": [],
            "augmentation.reframe": 0.6,
            "occlusion.mix": dict(mix),
            "train.segmentation_only": True,
            "train.epochs": epochs,
            "train.steps": steps and steps * train.accumulate,
            "train.batch_size": max(2, train.batch_size // _BRANCH_BATCH_DIVISOR),
            "train.accumulate": 1,
            "train.optimizer": "adamw",
            "train.weight_decay": 0.01,
            "train.segmentation_lr": config.pretraining.lr,
            "train.schedule": "cosine",
            "train.warmup_epochs": epochs / 16,
            "train.log_every": train.log_every * _INTERVAL_FACTOR,
            "train.validate_every": train.validate_every * _INTERVAL_FACTOR,
            "train.checkpoint_every": train.checkpoint_every * _INTERVAL_FACTOR,
        }
    )


def make_plan(
    config: Config,
    sources: Sources,
    start: StartModel | None,
    processes: Processes,
    past: PastRun | None = None,
) -> Plan:
    """The plan for `config` and its `--init` model. One that disagrees with `past` is refused."""
    begun = {} if past is None else past.checkpoints
    settings = {
        name: _teacher_settings(config) if name == "teacher" else _segmentation_settings(config)
        for name in choose_task(config).earlier_stages(config)
        # The model's checkpoint holds all that the earlier stages made, should they be gone.
        if name in begun or MODEL_STAGE not in begun
    }
    stages = tuple(
        _plan_stage(name, own, sources, start, processes, begun.get(name))
        for name, own in (settings | {MODEL_STAGE: config}).items()
    )
    if past is None:
        return Plan(recipe=config.origin.recipe, stated=tuple(config.stated_keys()), stages=stages)
    before, now = past.plan.tasks, {stage.name: stage.task for stage in stages}
    if before is not None and not now.items() <= before.items():
        raise MSMLError(
            f"Cannot resume: the run's stages were {before}, and would now be {now}. Resume with "
            "the MSML that began it, or start a new run from it with --init."
        )
    return Plan(recipe=past.plan.recipe, stated=past.plan.stated, stages=stages)


def _plan_stage(
    name: str,
    config: Config,
    sources: Sources,
    start: StartModel | None,
    processes: Processes,
    checkpoint: Checkpoint | None,
) -> Stage:
    task, manifest = choose_task(config), None if checkpoint is None else checkpoint.manifest
    faces = task.select_faces(sources, config).faces
    fingerprint = faces.fingerprint()
    if len(set(processes.gather(fingerprint))) > 1:
        raise MSMLError(f"{sources.name} differs between the hosts. Give all the same data.")
    config = config.changed({"data.num_classes": sources.num_classes})
    if checkpoint is not None:
        check_data(checkpoint, sources.num_classes, fingerprint)
        config = _as_begun(name, config, checkpoint, processes)
    elif start is not None and config.train.fit_lr_to_backbone:
        factor, masking_lr = rate_tolerance(start.network.backbone), config.train.masking_lr
        logger.info(f"To suit this backbone, its learning rate is multiplied by {factor:g}.")
        fitted = {
            "train.lr": config.train.lr * factor,
            "train.masking_lr": masking_lr and masking_lr * factor,
            "train.fit_lr_to_backbone": False,  # These are final, should the config be used again.
        }
        config = config.changed(fitted)
    train = config.train
    sampler = Sampler(len(faces), train.batch_size, 0, train.accumulate, 0, processes.size)
    return Stage(
        name=name,
        task=task.name,
        purpose="a plain model on clean faces" if name == "teacher" else task.purpose,
        faces=len(faces),
        classes=sources.num_classes,
        fingerprint=fingerprint,
        total_batch=sampler.total_batch,
        steps=_count_steps(config, sampler, manifest),
        rates=task.rates(config, sampler.total_batch),
        precision=choose_precision(train, processes.device, manifest),
        config=config,
    )


def _as_begun(name: str, config: Config, checkpoint: Checkpoint, processes: Processes) -> Config:
    """`config` for a resumed stage, with the settings that were fixed when the stage began."""
    manifest, train = checkpoint.manifest, config.train
    resolved = Config.model_validate(manifest.resolved)
    began, decided = resolved.train, ["lr", "masking_lr", "fit_lr_to_backbone"]
    decided += ["freeze_backbone", "freeze_batch_norm"]
    if name != MODEL_STAGE:
        decided += ["warmup_epochs"]  # The branch's is a share of its first length.
        if manifest.is_finished:  # Later stages build on it, so a longer run leaves it as it is.
            decided += ["epochs", "steps", "minutes"]
    changes = {f"train.{key}": getattr(began, key) for key in decided}
    is_timed = train.minutes and "steps" not in decided and train.steps in (None, began.steps)
    if is_timed and train.minutes and began.minutes and began.steps:
        changes["train.steps"] = max(1, round(began.steps * train.minutes / began.minutes))
    if name != MODEL_STAGE:
        changes["losses"] = resolved.losses
    changes["train.batch_size"], changes["train.accumulate"] = keep_total_batch(
        manifest.total_batch, train.batch_size, processes.size
    )
    config = config.changed(changes | {"model.pretrained": resolved.model.pretrained})
    check_settings(config, checkpoint.path, manifest.requested, manifest.resolved)
    for unit in ("epochs", "steps"):
        was, now = getattr(began, unit), getattr(config.train, unit)
        if now not in (was, None):
            logger.warning(
                f"train.{unit} was {was} in {checkpoint.path}. From here on, the learning rates "
                f"are those of a schedule of {now} {unit}."
            )
    return config


def _count_steps(config: Config, sampler: Sampler, manifest: Manifest | None) -> int | None:
    if config.train.steps is not None or config.train.minutes is not None:
        return config.train.steps
    if manifest is None:
        return sampler.steps_left(Position(), config.train.epochs)
    position = sampler.next_whole_step(Position(manifest.progress.epoch, manifest.progress.offset))
    return manifest.progress.step + sampler.steps_left(position, config.train.epochs)


def choose_task(config: Config) -> type[Task]:
    """The kind of training that `config` asks for."""
    if config.train.segmentation_only:
        return Segment
    if config.hardening.enabled and config.init is not None:
        return Harden
    if config.head.kind == "none":
        return Distil
    return Classify


def refuse_removed(config: Config, stopped: Path | None = None) -> None:
    """Refuse a kind of run that only earlier releases trained.

    `stopped` is the run folder whose settings these are.
    """
    settings = config.flat()
    if config.distillation.teacher == config.init:
        settings["distillation.teacher"] = "init"
    if config.data.skip_covered is not None:
        problem = (
            "data.skip_covered has been removed, so leave it out. Hardening copes with a few "
            "covered faces by itself. If there are many, move them out of the set: msml-align "
            "says what each face wears."
        )
    elif choose_task(config) is Harden and (
        changed := [key for key, value in _HARDENING_NEEDS.items() if settings[key] != value]
    ):
        problem = (
            "Hardening reads no labels, and only adds its own parts to a frozen backbone, so it "
            f"cannot follow {', '.join(f'{key}={settings[key]}' for key in changed)}. Leave that "
            "out, or fine-tune: msml-train --config webface --init MODEL --set data.root=FACES. "
            "Without labels, add head.kind=none distillation.teacher=init."
        )
    else:
        return
    if stopped is not None:
        problem = (
            f"This run cannot be resumed. {problem} Its weights still open: to go on from them, "
            f"start a new run with --init {stopped}."
        )
    raise MSMLError(problem)
