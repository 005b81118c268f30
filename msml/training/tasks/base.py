"""What the plan and the loop know of a kind of training."""

import json
import logging

# ruff: noqa: B027  # The hooks that do nothing are optional.
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import save
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from msml.config import Config
from msml.data.loader import Loader
from msml.data.samples import Batch, Samples
from msml.errors import MSMLError
from msml.files import write_file
from msml.inference.runners.base import export_size
from msml.inference.runners.folding import use_quick_layers
from msml.losses import PartialFC
from msml.models import Network
from msml.models.files.facts import METADATA_KEY, PROVENANCE_KEY, ModelFacts
from msml.models.importers.tensors import read_safetensors
from msml.models.weights import embedding_space, write_weights
from msml.provenance import Provenance
from msml.training.batch_norm import StatisticsKeeper
from msml.training.optim import branch_rates, build_optimizer
from msml.training.runtime.processes import Processes, replicate
from msml.training.sources import Sources
from msml.training.start_model import StartModel
from msml.training.storage.checkpoints import Checkpoint, Progress, Scores
from msml.training.storage.run_folder import RunFolder
from msml.training.validation import (
    Validator,
    crop_recognizer,
    fitted_threshold,
    mean_quality,
    table,
)

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Setup:
    """All that a task is built from. PyTorch's generator is freshly seeded."""

    config: Config
    """The stage's settings."""
    sources: Sources
    """As the task's `select_faces` left them."""
    processes: Processes
    folder: RunFolder
    precision: torch.dtype = torch.float32
    start: StartModel | None = None
    """The `--init` model, unless the stage is resumed."""
    checkpoint: Checkpoint | None = None
    """Where the stage is resumed from. Once the task is built, its modules are filled from it."""
    earlier: Mapping[str, Path] = field(default_factory=dict)
    """The weights that the earlier stages left, by their names."""

    @property
    def total_batch(self) -> int:
        return self.config.train.batch_size * self.config.train.accumulate * self.processes.size


class Verdict(NamedTuple):
    scores: Scores
    quality: float | None
    """The model with the highest is the best. None means that this one may not be chosen."""
    threshold: float | None
    """The cosine that is saved with the weights."""


class Task(ABC):
    """One kind of training: its modules, its loss terms, and how it is judged.

    The class methods serve the plan. Every process builds the task and makes the same calls.
    """

    name: ClassVar[str]
    """Stored in the plan."""
    purpose: ClassVar[str]
    samples: ClassVar[type[Samples]] = Samples
    """Turns faces into batches, in the loader's workers."""

    network: Network
    """What weight files hold. The module added as "objective" must have it as `.network`."""
    weights: dict[str, float]
    """Of each loss term, by name."""
    shard: PartialFC | None = None
    """The head, if its centres are split across the processes."""
    validation_images: int = 0
    """How many images one validation embeds, roughly."""
    final_step: int
    """Where the schedule ends. The loop sets it."""
    provenance = Provenance()
    """What its weight files say of the run, which sets it."""
    watched: dict[str, Tensor] | None = None
    """For the figures that take extra work, alike in all processes. None unless this step logs."""
    sheet: np.ndarray | None = None
    """The latest validation's picture of the masks. It shows nobody real."""
    not_restored: tuple[str, ...] = ()
    """Beginnings of the names of tensors that a resume must leave as the task built them."""

    def __init__(self, setup: Setup) -> None:
        self.setup, self.config, self.processes = setup, setup.config, setup.processes
        self.modules = nn.ModuleDict()
        self.replicas: list[DistributedDataParallel] = []

    @classmethod
    def check(cls, config: Config) -> None:
        """Refuse settings that cannot work, before any data is opened."""

    @classmethod
    def earlier_stages(cls, config: Config) -> list[str]:
        """Which of the plan's `EARLIER_STAGES` must be trained first."""
        return []

    @classmethod
    def select_faces(cls, sources: Sources, config: Config) -> Sources:
        """Hold out or wrap faces. Each call must give the same ones."""
        return sources

    @classmethod
    def rates(cls, config: Config, total_batch: int) -> dict[str, float]:
        """The peak learning rate of each group of parameters."""
        return branch_rates(config, total_batch)

    def check_length(self, steps: int) -> None:
        """Before a fresh stage's first step, with the length of its schedule."""

    def add(self, name: str, module: nn.Module, replicated: bool = True) -> nn.Module:
        """Move `module` to the device, and keep its parameters and buffers in checkpoints.

        Call what this returns, which averages the gradients over the processes if `replicated`.
        """
        self.modules[name] = module
        if self.processes.device.type == "cpu":
            use_quick_layers(module)
        module.to(self.processes.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        runner = replicate(module, self.processes) if replicated else module
        if isinstance(runner, DistributedDataParallel):
            self.replicas.append(runner)
        return runner

    @abstractmethod
    def parameter_groups(self) -> dict[str, list[nn.Parameter]]:
        """By their names in `rates`. Frozen parameters are passed over."""

    def build_optimizer(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        """Each group has `name`, `params` and its peak `lr`, which the schedule then scales.

        The optimiser must make its state now, as tensors, for a resume to copy into.
        """
        return build_optimizer(groups, self.config.train)

    def build_loader(self, config: Config | None = None) -> Loader:
        config, sources, processes = config or self.config, self.setup.sources, self.processes
        workers = processes.usual_workers if config.data.workers is None else config.data.workers
        return Loader(
            sources.faces,
            config.changed({"data.workers": workers}),
            side=export_size(self.network.backbone.input.size),
            rank=processes.rank,
            processes=processes.size,
            occluders=sources.occluders,
            samples=self.samples,
        )

    @cached_property
    def statistics(self) -> StatisticsKeeper:
        return StatisticsKeeper(self.network, self.processes.group)

    def autocast(self) -> torch.autocast:
        reduced = self.setup.precision != torch.float32
        device = self.processes.device.type
        return torch.autocast(device, self.setup.precision if reduced else None, reduced)

    def compile(self) -> None:
        self.modules["objective"].compile(dynamic=False)

    def before_step(self, batches: Sequence[Batch], step: int) -> None:
        """Sees all the batches whose gradients the step adds up. `step` counts from 0."""

    @abstractmethod
    def terms(self, batch: Batch) -> dict[str, Tensor]:
        """The unweighted loss terms by name, the same names at every step."""

    def after_step(self, step: int) -> None:
        """The weights have just been updated."""

    def begin(self, progress: Progress) -> None:
        """Before a fresh stage's first step: score the starting model into `progress`."""

    def enter_start(self, progress: Progress, validator: Validator) -> None:
        """Make the `--init` model the best so far, so that no worse one can take its place."""
        if (start := self.setup.start) is None:
            return
        model = crop_recognizer(start.network.to(self.processes.device))
        progress.original_scores = scores = validator.score(model, start.threshold)
        progress.best = mean_quality(scores, with_covered=self.config.occlusion.enabled)
        if progress.best is not None:
            progress.best_scores, progress.start_is_best = scores, True

    def save_start(self, progress: Progress) -> None:
        """A resumed run may no longer have its file."""
        assert self.setup.start is not None
        facts = self.setup.start.opened.facts
        if facts.threshold is None:
            facts = replace(facts, threshold=fitted_threshold(progress.original_scores))
        write_weights(self.setup.folder.start_weights, self.setup.start.network, facts)

    @abstractmethod
    def validate(self, progress: Progress) -> Verdict | None:
        """Judge the network as it is now. None if there is nothing to judge by."""

    def show(self, columns: dict[str, Scores]) -> str:
        return table(columns)

    def save_weights(self, path: Path, progress: Progress) -> None:
        """With the threshold, unless that was fitted to the weights of an earlier step."""
        threshold = progress.threshold if progress.threshold_step in (None, progress.step) else None
        fed, space = self.network.backbone.model_input, embedding_space(self.network)
        facts = ModelFacts(fed, space, threshold, progress.threshold_is_stated)
        made = self._made(progress.step, progress, path == self.setup.folder.best_weights)
        write_weights(path, self.network, replace(facts, provenance=made))

    def update_best(self, progress: Progress) -> None:
        """The best of a longer run is another result, even where the weights are the same."""
        path = self.setup.folder.best_weights
        try:
            tensors, metadata = read_safetensors(path)
            header = json.loads(metadata[METADATA_KEY])
        except (OSError, MSMLError, SafetensorError, KeyError):
            return  # There is none, or it is not ours.
        made = self._made(0 if progress.start_is_best else progress.best_step, progress, True)
        header[PROVENANCE_KEY] = made.after(None).model_dump(mode="json")
        write_file(path, save(tensors, {METADATA_KEY: json.dumps(header, sort_keys=True)}))

    def _made(self, step: int | None, progress: Progress, is_best: bool) -> Provenance:
        place = {"step": step, "last_step": progress.step, "is_best": is_best}
        return self.provenance.model_copy(update=place)

    def describe_teacher(self) -> dict[str, Any] | None:
        """How to rebuild the network of the module "teacher" from a checkpoint."""
        return None

    def conclude(self, progress: Progress, finished: bool) -> None:
        """All is saved. `finished` is false at `train.max_steps`. May raise MSMLError."""
        self.report_best(progress)

    def report_best(self, progress: Progress, note: str = "") -> None:
        folder = self.setup.folder
        if progress.start_is_best:
            kept = f", so {folder.best_weights} is that model" * folder.best_weights.exists()
            logger.warning(
                f"No validation has been as good as {self.config.init}{kept}. The trained weights "
                f"are in {folder.latest_weights}. Train for longer, on more people, or with a "
                f"lower train.lr.\n{self.show({'before': progress.original_scores})}"
            )
        elif progress.best_scores:
            before = {"before": progress.original_scores} if progress.original_scores else {}
            shown = self.show(before | {"after" if before else "best": progress.best_scores})
            logger.info(f"The best model, {folder.best_weights}{note}:\n{shown}")
