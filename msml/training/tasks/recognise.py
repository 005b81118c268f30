"""What classifying and distilling share: a student, perhaps a teacher, and pair files."""

import logging
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from msml.config import Config
from msml.data.samples import Batch
from msml.errors import MSMLError
from msml.inference import Recognizer
from msml.losses.terms import EmbeddingDistillation, LossTerm, Ring, StageDistillation
from msml.models import Network
from msml.models.weights import describe_network
from msml.training.optimization.statistics import replacing_statistics
from msml.training.storage.checkpoints import NETWORK, TEACHER, Progress
from msml.training.tasks.base import Setup, Task, Verdict
from msml.training.tasks.head import build_margin
from msml.training.tasks.objective import Objective, consensus_term, covered_share, own_terms
from msml.training.tasks.student import (
    freeze_parts,
    has_masks_to_learn,
    obtain_student,
    take_pretrained_branch,
)
from msml.training.tasks.teacher import (
    MovingAverage,
    OnnxTeacher,
    Teacher,
    obtain_teacher,
    teacher_in_effect,
)
from msml.training.validation import Validator, crop_recognizer, fitted_threshold, mean_quality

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
