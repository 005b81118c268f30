"""The tasks that train a recogniser: classifying labelled people, and KD without labels."""

import logging
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from msml.config import Config
from msml.config.run import HeadConfig
from msml.data.samples import Batch
from msml.errors import MSMLError, choices_hint
from msml.inference import Recognizer
from msml.losses import MARGINS, Margin, MarginHead, PartialFC, SoftmaxHead
from msml.losses.collectives import Group, summed
from msml.losses.terms import EmbeddingDistillation, LossTerm, Ring, StageDistillation
from msml.models import Network
from msml.models.weights import describe_network
from msml.plugins import is_plugin, load_plugin
from msml.training.batch_norm import replacing_statistics
from msml.training.distillation import (
    MovingAverage,
    OnnxTeacher,
    Teacher,
    obtain_teacher,
    teacher_in_effect,
)
from msml.training.sources import Sources, hold_out
from msml.training.storage.checkpoints import NETWORK, TEACHER, Progress
from msml.training.tasks.base import Setup, Task, Verdict
from msml.training.tasks.objective import Objective, consensus_term, covered_share, own_terms
from msml.training.tasks.student import (
    freeze_parts,
    has_masks_to_learn,
    obtain_student,
    take_pretrained_branch,
)
from msml.training.validation import Validator, crop_recognizer, fitted_threshold, mean_quality

# The head that a config names.

Head = SoftmaxHead | MarginHead | PartialFC


def build_margin(config: HeadConfig) -> Margin | None:
    """None for the heads that have no margin. Bad names and options are refused here."""
    kind = config.kind
    if kind in ("softmax", "none"):
        if config.options or _is_partial(config):
            raise MSMLError(
                f"head.kind {kind} takes no head.options, head.partial_fc or head.sample_rate. "
                "Remove them, or choose a normalised head such as cosface."
            )
        return None
    if kind not in MARGINS and not is_plugin(kind):
        hint = choices_hint(kind, ["softmax", *MARGINS, "none"])
        raise MSMLError(f"head.kind '{kind}' is unknown. {hint}")
    try:
        margin = (MARGINS.get(kind) or load_plugin(kind))(**config.options)
    except (TypeError, ValueError) as error:
        raise MSMLError(f"head.options {config.options} do not fit {kind}: {error}.") from None
    if not isinstance(margin, Margin):
        raise MSMLError(f"head.kind '{kind}' must be a subclass of msml.losses.Margin.")
    return margin


def build_head(
    config: HeadConfig, embedding_size: int, num_classes: int, group: Group, total_batch: int
) -> Head:
    size, margin = config.projection or embedding_size, build_margin(config)
    if margin is None:
        return SoftmaxHead(size, num_classes)
    if _is_partial(config):
        return PartialFC(size, num_classes, margin, group, config.sample_rate, total_batch)
    return MarginHead(size, num_classes, margin, group)


def _is_partial(config: HeadConfig) -> bool:
    return config.partial_fc or config.sample_rate < 1


# What classifying and distilling share: a student, perhaps a teacher, and pair files.

logger = logging.getLogger(__name__)


class Recognise(Task):
    """A task that trains the embedding. `projection` is the width of a head's input."""

    @classmethod
    def check(cls, config: Config) -> None:
        build_margin(config.head)
        own_terms(config)
        if config.init is None and config.distillation.teacher == "init":
            raise MSMLError("This config teaches from a trained recogniser. Name it: --init MODEL.")

    @classmethod
    def earlier_stages(cls, config: Config) -> list[str]:
        needed = {
            "teacher": teacher_in_effect(config) == "clean",
            "segmentation": _pretrains_segmentation(config),
        }
        return [name for name, wanted in needed.items() if wanted]

    @classmethod
    def rates(cls, config: Config, total_batch: int) -> dict[str, float]:
        # An `init` model may bring branches that the config does not ask for.
        asked_for = config.occlusion.enabled and config.model.segmentation.enabled
        has_branches = asked_for or config.init is not None
        trains = {
            "recognition": not config.train.freeze_backbone,
            "masking": has_branches,
            "segmentation": has_branches and _trains_segmentation(config),
            "head": config.head.kind != "none" or config.head.ring_weight or config.losses,
        }
        return {name: lr for name, lr in super().rates(config, total_batch).items() if trains[name]}

    def __init__(self, setup: Setup, projection: int | None = None) -> None:
        super().__init__(setup)
        config = self.config
        self.network = network = self._obtain_student()
        # After a trial, the earlier stages' weights are newer than the checkpoint's copies.
        self.not_restored = (TEACHER,)
        if "segmentation" in setup.earlier:
            take_pretrained_branch(network, setup.earlier["segmentation"], config)
            self.not_restored += (f"{NETWORK}segmentation.",)
        self.teacher = self._obtain_teacher()
        self._segments = network.segmentation is not None and _trains_segmentation(config)
        freeze_parts(network, config, self._segments)

        self.objective = self._build_objective(projection)
        self.weights = {term.name: term.weight for term in self.objective.terms}
        self._run_objective = self.add("objective", self.objective)
        self._covered_share: Tensor | None = None
        self._average = None
        if self.teacher is not None:
            self.add("teacher", self.teacher, replicated=False)
        if isinstance(self.teacher, Teacher) and config.distillation.teacher == "ema":
            self._average = MovingAverage(self.teacher.network, network, config.distillation.decay)

        self.validator = Validator(setup.sources, self.processes, self._gallery_model())
        self.validation_images = self.validator.images

    def _obtain_student(self) -> Network:
        return obtain_student(self.setup)

    def _obtain_teacher(self) -> Teacher | OnnxTeacher | None:
        return obtain_teacher(self.setup, self.network)

    def _build_objective(self, projection: int | None) -> Objective:
        return Objective(self.network, self._loss_terms(), self._reads_masks, projection)

    @property
    def _reads_masks(self) -> bool:
        """A term of the user's may read them, even where the branch does not train."""
        return self._segments or (bool(self.config.losses) and self.config.occlusion.enabled)

    def _loss_terms(self) -> list[LossTerm]:
        config = self.config
        # The radius starts at the length that BN gives an embedding.
        radius = math.sqrt(self.network.backbone.embedding_size)
        terms = [
            *([consensus_term(config)] if self._segments else []),
            EmbeddingDistillation(config.distillation.embedding_weight),
            StageDistillation(config.distillation.stage_weight),
            Ring(config.head.ring_weight, radius),
            *own_terms(config),
        ]
        return [term for term in terms if term.weight]

    def _gallery_model(self) -> Recognizer | None:
        """The model that embeds each pair's second image, where that is not the student."""
        return None

    def parameter_groups(self) -> dict[str, list[nn.Parameter]]:
        network, objective = self.network, self.objective
        return {
            "recognition": list(network.backbone.parameters()),
            "masking": list(network.masking.parameters()),
            "segmentation": list(network.segmentation.parameters() if network.segmentation else ()),
            "head": list(nn.ModuleList([objective.projection, *objective.terms]).parameters()),
        }

    def compile(self) -> None:
        super().compile()
        if self.teacher is not None:
            self.teacher.compile(dynamic=False)

    def before_step(self, batches: Sequence[Batch], step: int) -> None:
        if step == 0 and self._average is not None:
            self._calibrate(batches[0], self._average)
        if self._reads_masks:
            self._covered_share = covered_share(batches, self.network, self.processes)

    def _calibrate(self, batch: Batch, average: MovingAverage) -> None:
        """Give new BN layers real statistics, without which the teacher's features explode."""
        new = [self.network] if self.config.init is None else [self.network.masking]
        with torch.no_grad(), self.autocast(), replacing_statistics(new):
            self.network(self.network.preprocess(batch.faces), with_mask=False)
        self.statistics.synchronise()
        average.copy()

    def features_and_terms(self, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        """A head's input, and every term but the head's."""
        with self.autocast():
            target = None
            if self.teacher is not None:
                with torch.no_grad():
                    target = self.teacher(batch.faces if batch.clean is None else batch.clean)
            return self._run_objective(
                batch.faces, batch.spots, batch.labels, batch.covered, self._covered_share, target
            )

    def after_step(self, step: int) -> None:
        if self._average is not None:
            self._average.update(step)

    def begin(self, progress: Progress) -> None:
        if not self.validation_images:
            logger.warning(
                "There are no pair files, so there will be no scores, best model or threshold. "
                "Set data.validation; `msml-pack --holdout` makes a pair file."
            )
        self.enter_start(progress, self.validator)

    def validate(self, progress: Progress) -> Verdict | None:
        model = crop_recognizer(self.network)
        self.sheet = self.validator.snapshot(model, self.setup.folder.snapshots(progress.step))
        if not self.validation_images:
            return None
        kept = self._kept_threshold(progress)
        scores = self.validator.score(model, kept)
        progress.threshold_step = progress.step if kept is None else None
        quality = mean_quality(scores, with_covered=self.config.occlusion.enabled)
        return Verdict(scores, quality, fitted_threshold(scores) if kept is None else kept)

    def _kept_threshold(self, progress: Progress) -> float | None:
        """The threshold that must stay valid. None fits one at each validation."""
        return None

    def describe_teacher(self) -> dict[str, Any] | None:
        return describe_network(self.teacher.network) if isinstance(self.teacher, Teacher) else None


def _trains_segmentation(config: Config) -> bool:
    return has_masks_to_learn(config) and not _pretrains_segmentation(config)


def _pretrains_segmentation(config: Config) -> bool:
    wanted = config.pretraining.length > 0 and config.model.segmentation.enabled
    return wanted and has_masks_to_learn(config)


# Learning to tell labelled people apart, from scratch or from a trained model.


class Classify(Recognise):
    """Training with a head. The best model has the highest mean accuracy on the pair files."""

    name = "classify"
    purpose = "a recogniser, on labelled people"

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup, setup.config.head.projection)
        size, classes = self.network.backbone.embedding_size, self.config.data.num_classes
        assert classes is not None
        self.head = build_head(
            self.config.head, size, classes, self.processes.group, setup.total_batch
        )
        self.shard = self.head if isinstance(self.head, PartialFC) else None
        self._run_head = self.add("head", self.head, replicated=self.shard is None)
        self.weights["cross_entropy"] = 1.0

    def parameter_groups(self) -> dict[str, list[nn.Parameter]]:
        groups = super().parameter_groups()
        return groups | {"head": [*self.head.parameters(), *groups["head"]]}

    def begin(self, progress: Progress) -> None:
        if self.config.train.keep_best:
            super().begin(progress)

    def validate(self, progress: Progress) -> Verdict | None:
        verdict = super().validate(progress)
        if verdict is None or self.config.train.keep_best:
            return verdict
        return verdict._replace(quality=None)

    def compile(self) -> None:
        super().compile()
        # On a CPU the head is mostly matrix products, which are faster uncompiled.
        if self.processes.group is None and self.processes.device.type != "cpu":
            self.head.compile(dynamic=False)

    def before_step(self, batches: Sequence[Batch], step: int) -> None:
        super().before_step(batches, step)
        if self.shard is not None and self.shard.sampled:
            self.shard.select(torch.cat([batch.labels for batch in batches]))

    def terms(self, batch: Batch) -> dict[str, Tensor]:
        features, terms = self.features_and_terms(batch)
        if self.watched is not None:
            right = (self.head.predict(features) == batch.labels).sum()
            share = summed(right, self.processes.group) / self.setup.total_batch
            self.watched["accuracy"] = self.watched.get("accuracy", 0) + share
        return {"cross_entropy": self._run_head(features, batch.labels), **terms}


# Learning without labels to give, for any face, a teacher's embedding of the clean one.

_HELD_OUT_SHARE = 0.1
_MOST_HELD_OUT = 512


class Distil(Recognise):
    """Training without a head, judged against the teacher on pair files or held-out faces."""

    name = "distil"
    purpose = "a recogniser, from its teacher's embeddings"

    @classmethod
    def select_faces(cls, sources: Sources, config: Config) -> Sources:
        if sources.pairs:
            return sources
        count = round(_HELD_OUT_SHARE * len(sources.faces))
        return hold_out(sources, min(_MOST_HELD_OUT, max(1, count)))

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        if self._teacher_is_the_start:
            backbone = self.network.backbone
            backbone.space, backbone.loaded_weights = self._gallery_model().space, None

    @property
    def _teacher_is_the_start(self) -> bool:
        """Then the student stands in for that model, and keeps its space and threshold."""
        return self.config.distillation.teacher in ("init", self.config.init)

    def _gallery_model(self) -> Recognizer:
        assert self.teacher is not None
        return self.teacher.recognizer

    def terms(self, batch: Batch) -> dict[str, Tensor]:
        return self.features_and_terms(batch)[1]

    def begin(self, progress: Progress) -> None:
        super().begin(progress)
        if (start := self.setup.start) is not None and self._teacher_is_the_start:
            fitted = fitted_threshold(progress.original_scores)
            progress.threshold = fitted if start.threshold is None else start.threshold

    def _kept_threshold(self, progress: Progress) -> float | None:
        return progress.threshold if self._teacher_is_the_start else None

    def conclude(self, progress: Progress, finished: bool) -> None:
        kept, note = self._kept_threshold(progress), ""
        if kept is not None and self.setup.sources.pairs:
            note = f", with accepts at the original's cosine threshold of {kept:.3f}"
        self.report_best(progress, note)
