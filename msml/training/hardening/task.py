"""The hardening tasks: their loss terms, rates and batches."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from msml.config import Config
from msml.data.loader import Loader
from msml.data.samples import Batch
from msml.inference import Recognizer
from msml.inference.runners.quick_layers import use_quick_layers
from msml.losses import LossTerm
from msml.losses.collectives import gathered
from msml.losses.terms import EmbeddingDistillation
from msml.training.hardening.judged import Judged
from msml.training.hardening.losses import (
    FeatureDistillation,
    MaskCrossEntropy,
    Neighbours,
    RecentFaces,
    Strangers,
)
from msml.training.hardening.objective import CopiesObjective, FrozenObjective
from msml.training.hardening.samples import CoveredCopies
from msml.training.optimization.updater import REFERENCE_BATCH
from msml.training.tasks.base import Setup
from msml.training.tasks.classify import Classify
from msml.training.tasks.head import build_margin
from msml.training.tasks.objective import Objective, consensus_term, own_terms
from msml.training.tasks.teacher import OnnxTeacher, Teacher

# Beyond this many faces in a step, the gradient is no longer what limits the rate.
_LARGEST_RATE_BATCH = 128
# With their copies, about as many as stay in a CPU's caches.
_FACES_AT_ONCE_ON_A_CPU = 2
_DOUBTFUL = "objective.doubtful."


class Harden(Judged):
    """Teaches a model to give, for a covered face, the original's embedding of the bare one."""

    name = "harden"
    purpose = "a trained recogniser, to cope with covered faces"
    samples = CoveredCopies

    @classmethod
    def check(cls, config: Config) -> None:
        build_margin(config.head)
        super().check(config)

    @classmethod
    def rates(cls, config: Config, total_batch: int) -> dict[str, float]:
        train = config.train
        rates = {
            "masking": train.lr if train.masking_lr is None else train.masking_lr,
            "segmentation": train.segmentation_lr,
        }
        if not train.freeze_backbone:
            rates["recognition"] = train.lr
        if config.losses:
            rates["head"] = train.lr if train.head_lr is None else train.head_lr
        factor = math.sqrt(min(total_batch, _LARGEST_RATE_BATCH) / REFERENCE_BATCH)
        return {name: rate * factor for name, rate in rates.items()}

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._seen: list[tuple[Tensor, ...]] = []
        if setup.checkpoint and "places" not in setup.checkpoint.tensors(_DOUBTFUL):
            self.not_restored += (_DOUBTFUL,)  # Format 1 held their pictures.

    @property
    def _repairs_blocks(self) -> bool:
        return bool(self.network.config.masking.places and self.network.segmentation)

    @property
    def _backbone_teaches(self) -> bool:
        train, teacher = self.config.train, self.config.distillation.teacher
        frozen = train.freeze_backbone and train.freeze_batch_norm
        return frozen and self._repairs_blocks and teacher in ("init", self.config.init)

    def _obtain_teacher(self) -> Teacher | OnnxTeacher | None:
        return None if self._backbone_teaches else super()._obtain_teacher()

    def _gallery_model(self) -> Recognizer:
        return self._bare_backbone() if self.teacher is None else self.teacher.recognizer

    def _build_objective(self, projection: int | None) -> Objective:
        self._recent = RecentFaces(self.network.backbone.embedding_size)
        parts = (self.network, self._loss_terms(), self._segments, self._recent)
        if not self._backbone_teaches:
            use_quick_layers(self.network)
            return CopiesObjective(*parts)
        objective = FrozenObjective(*parts)
        objective.move_backbone(self.processes.device)
        return objective

    def _loss_terms(self) -> list[LossTerm]:
        config, by_pixel = self.config, self._repairs_blocks
        terms = [
            MaskCrossEntropy(config.consensus.weight, 0) if by_pixel else consensus_term(config),
            EmbeddingDistillation(config.distillation.embedding_weight),
            FeatureDistillation(config.distillation.stage_weight),
            Neighbours(config.hardening.neighbour_weight, self._recent),
            Strangers(config.hardening.stranger_weight, self._recent),
            *own_terms(config),
        ]
        return [term for term in terms if term.weight]

    def build_optimizer(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        # A trained backbone's weights differ in size by orders, within a model and between them.
        marked = [group | {"relative": group["name"] == "recognition"} for group in groups]
        return super().build_optimizer(marked)

    def build_loader(self, config: Config | None = None) -> Loader:
        train = self.config.train
        pieces, rest = divmod(train.batch_size, _FACES_AT_ONCE_ON_A_CPU)
        if rest or self.processes.device.type != "cpu" or not self._backbone_teaches:
            return super().build_loader()
        smaller = {
            "train.batch_size": _FACES_AT_ONCE_ON_A_CPU,
            "train.accumulate": pieces * train.accumulate,
        }
        return super().build_loader(self.config.changed(smaller))

    def before_step(self, batches: Sequence[Batch], step: int) -> None:
        self._seen.clear()

    def terms(self, batch: Batch) -> dict[str, Tensor]:
        with self.autocast():
            with torch.no_grad():
                if isinstance(self.objective, FrozenObjective):
                    faces = self.setup.sources.faces
                    beside = self.objective.doubtful.draw(faces, *batch.clean.shape[:2])
                else:
                    beside = self.teacher(batch.clean)  # type: ignore[misc]
            results = self._run_objective(batch.faces, batch.clean, batch.covered, beside)
        doubted = () if results.doubts is None else (batch.labels, results.doubts.float())
        self._seen.append((results.bare.float(), results.covered.float(), *doubted))
        return results.terms

    def after_step(self, step: int) -> None:
        bare, covered, *doubted = (
            gathered(torch.cat(rows), self.processes.group)
            for rows in zip(*self._seen, strict=True)
        )
        self._recent.add(bare, covered)
        if doubted and isinstance(self.objective, FrozenObjective):
            self.objective.doubtful.add(*doubted)


class HardenWithLabels(Judged, Classify):
    """Trains as with any head, and is judged as hardening."""

    name = "harden with labels"
    purpose = "a trained recogniser, on labelled people with covered faces"
