"""The tasks that train a recogniser: classifying labelled people, and KD without labels."""

import logging
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from msml.config import Config
from msml.data.samples import Batch
from msml.errors import MSMLError
from msml.inference import Recognizer
from msml.losses import PartialFC
from msml.losses.collectives import summed
from msml.models import Network
from msml.training.batch_norm import replacing_statistics
from msml.training.distillation import EMA, OnnxTeacher, Teacher, obtain_teacher, teacher_in_effect
from msml.training.sources import Sources, hold_out
from msml.training.storage.checkpoints import NETWORK, TEACHER, StageProgress
from msml.training.tasks.base import Setup, Task
from msml.training.tasks.objective import (
    Objective,
    build_head,
    build_margin,
    covered_share,
    loss_terms,
    own_terms,
)
from msml.training.tasks.student import (
    freeze_parts,
    has_masks_to_learn,
    obtain_student,
    take_pretrained_branch,
)
from msml.training.validation import Validator, fitted_threshold

logger = logging.getLogger(__name__)

_HELD_OUT_SHARE = 0.1
_MOST_HELD_OUT = 512


class RecognitionTask(Task):
    """The base of the tasks that train the embedding: a student, and perhaps a teacher for KD."""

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
        # A term of the user's may read the masks, even where the branch does not train.
        self._reads_masks = self._segments or (bool(config.losses) and config.occlusion.enabled)
        freeze_parts(network, config, self._segments)

        self.objective = self._build_objective(projection)
        self.weights = {term.name: term.weight for term in self.objective.terms}
        self._ddp_objective = self.add("objective", self.objective)
        self._covered_share: Tensor | None = None
        self._ema = None
        if self.teacher is not None:
            self.add("teacher", self.teacher, replicated=False)
        if isinstance(self.teacher, Teacher) and config.distillation.teacher == "ema":
            self._ema = EMA(self.teacher.network, network, config.distillation.decay)
        self.validator = Validator(setup.sources, self.processes, self._gallery_model())

    def _obtain_student(self) -> Network:
        return obtain_student(self.setup)

    def _obtain_teacher(self) -> Teacher | OnnxTeacher | None:
        return obtain_teacher(self.setup, self.network)

    def _build_objective(self, projection: int | None) -> Objective:
        terms = loss_terms(self.config, self.network.backbone.embedding_size, self._segments)
        return Objective(self.network, terms, self._reads_masks, projection)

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

    def before_step(self, batches: Sequence[Batch], step: int) -> None:
        if step == 0 and self._ema is not None:
            # New BN layers need real statistics, without which the teacher's features explode.
            new = [self.network] if self.config.init is None else [self.network.masking]
            with torch.no_grad(), self.autocast(), replacing_statistics(new):
                self.network(self.network.preprocess(batches[0].faces), with_mask=False)
            self.statistics.synchronise()
            self._ema.copy_student()
        if self._reads_masks:
            self._covered_share = covered_share(batches, self.network, self.processes)

    def _forward(self, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        """The head's input and the loss terms. A teacher gives KD's target from the clean faces."""
        target = None
        with self.autocast():
            if self.teacher is not None:
                with torch.no_grad():
                    target = self.teacher(batch.faces if batch.clean is None else batch.clean)
            return self._ddp_objective(
                batch.faces, batch.spots, batch.labels, batch.covered, self._covered_share, target
            )

    def after_step(self, step: int) -> None:
        if self._ema is not None:
            self._ema.update(step)

    def begin(self, progress: StageProgress) -> None:
        if self.keeps_best and not self.validator.images:
            logger.warning(
                "There are no pair files, so there will be no scores, best model or threshold. "
                "Set data.validation; `msml-pack --holdout` makes a pair file."
            )
        super().begin(progress)


class Classify(RecognitionTask):
    """The paper's training, in which a head classifies the embeddings of labelled people."""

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
        self._ddp_head = self.add("head", self.head, replicated=self.shard is None)
        self.weights["cross_entropy"] = 1.0
        self.keeps_best = self.config.train.keep_best

    def parameter_groups(self) -> dict[str, list[nn.Parameter]]:
        groups = super().parameter_groups()
        return groups | {"head": [*self.head.parameters(), *groups["head"]]}

    def before_step(self, batches: Sequence[Batch], step: int) -> None:
        super().before_step(batches, step)
        if self.shard is not None and self.shard.sampled:
            self.shard.select(torch.cat([batch.labels for batch in batches]))

    def terms(self, batch: Batch) -> dict[str, Tensor]:
        features, terms = self._forward(batch)
        if self.diagnostics is not None:
            right = (self.head.predict(features) == batch.labels).sum()
            share = summed(right, self.processes.group) / self.setup.total_batch
            self.diagnostics["accuracy"] = self.diagnostics.get("accuracy", 0) + share
        return {"cross_entropy": self._ddp_head(features, batch.labels), **terms}


class Distil(RecognitionTask):
    """KD alone, with no head or labels. Validation compares the student with the teacher."""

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
        # A student of the `--init` model stands in for it, and so keeps its space and threshold.
        self.keeps_threshold = self.config.distillation.teacher in ("init", self.config.init)
        if self.keeps_threshold:
            backbone = self.network.backbone
            backbone.space, backbone.loaded_weights = self._gallery_model().space, None

    def _gallery_model(self) -> Recognizer:
        assert self.teacher is not None
        return self.teacher.recognizer

    def terms(self, batch: Batch) -> dict[str, Tensor]:
        return self._forward(batch)[1]

    def begin(self, progress: StageProgress) -> None:
        super().begin(progress)
        if (start := self.setup.start) is not None and self.keeps_threshold:
            fitted = fitted_threshold(progress.original_scores)
            progress.threshold = fitted if start.threshold is None else start.threshold


def _trains_segmentation(config: Config) -> bool:
    return has_masks_to_learn(config) and not _pretrains_segmentation(config)


def _pretrains_segmentation(config: Config) -> bool:
    wanted = config.pretraining.length > 0 and config.model.segmentation.enabled
    return wanted and has_masks_to_learn(config)
