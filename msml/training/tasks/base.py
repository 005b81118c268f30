"""`Task`, the base of every kind of training: its step, its validation and its weight files."""

# ruff: noqa: B027  # The hooks that do nothing are optional.

import json
import logging
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import ClassVar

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
from msml.training.optim import MaxClipGradScaler, Updater, build_optimizer, lr_groups
from msml.training.runtime.processes import Processes, replicate
from msml.training.sources import Sources
from msml.training.start_model import StartModel
from msml.training.storage.checkpoints import Checkpoint, Scores, StageProgress, State, live_state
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
    """All that a task is built from."""

    config: Config
    sources: Sources
    """The data, as the task's `select_faces` left it."""
    processes: Processes
    folder: RunFolder
    precision: torch.dtype = torch.float32
    start: StartModel | None = None
    """The `--init` model, unless the stage is resumed."""
    checkpoint: Checkpoint | None = None
    """Where the stage is resumed from. Once the task is built, its modules are filled from it."""
    earlier: Mapping[str, Path] = field(default_factory=dict)
    """The weight files of the earlier stages, by the stages' names."""

    @property
    def total_batch(self) -> int:
        return self.config.train.batch_size * self.config.train.accumulate * self.processes.size


class Task(ABC):
    """One kind of training. A subclass adds its modules, and gives its loss terms and LR groups.

    Make one with `build`. Every process builds the task, and makes the same calls on it.
    """

    name: ClassVar[str]
    purpose: ClassVar[str]
    samples: ClassVar[type[Samples]] = Samples
    """The class that turns faces into batches, in the loader's workers."""

    network: Network
    """The student. The module that is added as "objective" must have it as `.network`."""
    weights: dict[str, float]
    """The weight of each loss term, by name."""
    updater: Updater
    statistics: StatisticsKeeper
    shard: PartialFC | None = None
    """The head, if its centres are split among the processes."""
    keeps_best = True
    """Whether validation chooses a best model."""
    keeps_threshold = False
    """Whether the `--init` model's threshold must stay valid, instead of being fitted anew."""
    provenance = Provenance()
    """What the weight files say of the run. The run sets it."""
    diagnostics: dict[str, Tensor] | None = None
    """In a step that is logged, a place for the metrics that take extra work. Otherwise None."""
    sheet: np.ndarray | None = None
    """The latest validation's picture of the masks. It shows nobody real."""
    not_restored: tuple[str, ...] = ()
    """The prefixes of the tensors that a resume must leave as the task built them."""

    # What the plan asks before a task is built.

    @classmethod
    def check(cls, config: Config) -> None:
        """Refuse settings that cannot work, before any data is opened."""

    @classmethod
    def earlier_stages(cls, config: Config) -> list[str]:
        """Which of the stages "teacher" and "segmentation" must be trained first."""
        return []

    @classmethod
    def select_faces(cls, sources: Sources, config: Config) -> Sources:
        """The data that this task trains and validates on. Each call must give the same."""
        return sources

    @classmethod
    def rates(cls, config: Config, total_batch: int) -> dict[str, float]:
        """The peak learning rate of each LR group."""
        return lr_groups(config, total_batch)

    # Building.

    @classmethod
    def build(cls, setup: Setup) -> "Task":
        """The task with its optimiser, ready for its first or its next step."""
        task, train = cls(setup), setup.config.train
        rates = cls.rates(setup.config, setup.total_batch)
        groups = [
            {"name": name, "params": trained, "lr": rates[name]}
            for name, parameters in task.parameter_groups().items()
            if (trained := [parameter for parameter in parameters if parameter.requires_grad])
        ]
        if not groups:
            raise MSMLError("There is nothing to train. Set train.freeze_backbone=false.")
        device, group = setup.processes.device, setup.processes.group
        scaler = MaxClipGradScaler(train.batch_size, device.type, setup.precision == torch.float16)
        optimizer = build_optimizer(groups, train)
        task.updater = Updater(optimizer, scaler, train.clip_norm, task.shard, group)
        if setup.checkpoint is not None:
            setup.checkpoint.restore(task.state(), scaler, task.not_restored)
        task.statistics = StatisticsKeeper(task.network, group)
        return task

    def __init__(self, setup: Setup) -> None:
        self.setup, self.config, self.processes = setup, setup.config, setup.processes
        self.modules = nn.ModuleDict()
        self.replicas: list[DistributedDataParallel] = []
        self.validator = Validator(setup.sources, self.processes)

    def add(self, name: str, module: nn.Module, replicated: bool = True) -> nn.Module:
        """Move `module` to the device, and keep its parameters and buffers in checkpoints.

        Call what this returns: if `replicated`, its DDP wrapper, which averages gradients.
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
        """The parameters of each LR group. Frozen ones are passed over."""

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

    def compile(self) -> None:
        torch.backends.cudnn.benchmark = not torch.are_deterministic_algorithms_enabled()
        # On a CPU the head is mostly matrix products, which are faster uncompiled.
        with_head = self.processes.group is None and self.processes.device.type != "cpu"
        for name, module in self.modules.items():
            if name != "head" or with_head:
                module.compile(dynamic=False)

    def state(self) -> State:
        return live_state(self.modules, self.updater, self.shard)

    # The training step.

    def step(self, batches: Sequence[Batch], step: int) -> dict[str, Tensor]:
        """Learn from one step's batches. The metrics stay on the device, so that nothing waits."""
        # Dropout and class sampling follow from this seed, so they resume on any machine.
        seed = hash((self.config.seed, step, self.processes.rank)) % 2**63
        torch.default_generator.manual_seed(seed)
        if self.processes.device.type == "cuda":
            torch.cuda.manual_seed(seed)

        self.before_step(batches, step)
        metrics = self.accumulate_gradients(batches)
        if self.diagnostics is not None:
            self.diagnostics |= self.updater.branch_norms()
        metrics["gradient_norm"] = self.updater.update(metrics["loss"])
        metrics["statistics_restored"] = self.statistics.synchronise()
        self.after_step(step)
        return metrics

    def accumulate_gradients(self, batches: Sequence[Batch]) -> dict[str, Tensor]:
        """Back-propagate the total loss of each batch. Give the means of it and of its terms."""
        metrics: dict[str, Tensor] = {}
        for batch in batches:
            with ExitStack() as stack:
                for replica in self.replicas if batch is not batches[-1] else ():
                    stack.enter_context(replica.no_sync())
                terms = self.terms(batch)
                loss = sum(self.weights[name] * term for name, term in terms.items())
                assert isinstance(loss, Tensor)
                self.updater.scaler.scale(loss / len(batches)).backward()
            for name, value in {"loss": loss, **terms}.items():
                metrics[name] = metrics.get(name, 0) + value.detach() / len(batches)
        return metrics

    def autocast(self) -> torch.autocast:
        reduced = self.setup.precision != torch.float32
        device = self.processes.device.type
        return torch.autocast(device, self.setup.precision if reduced else None, reduced)

    def before_step(self, batches: Sequence[Batch], step: int) -> None:
        """Prepare for all the batches whose gradients the step adds up. `step` counts from 0."""

    @abstractmethod
    def terms(self, batch: Batch) -> dict[str, Tensor]:
        """The forward pass, which gives the unweighted loss terms by name."""

    def after_step(self, step: int) -> None:
        """Follow the update of the weights."""

    # Validation, and the best model.

    def check_length(self, steps: int) -> None:
        """Warn, before a fresh stage's first step, if a schedule of `steps` is too short."""

    def begin(self, progress: StageProgress) -> None:
        """Before a fresh stage, make the `--init` model the best, so that no worse one wins."""
        if (start := self.setup.start) is None or not self.keeps_best:
            return
        model = crop_recognizer(start.network.to(self.processes.device))
        progress.original_scores = scores = self.validator.score(model, start.threshold)
        progress.best = mean_quality(scores, with_covered=self.config.occlusion.enabled)
        if progress.best is not None:
            progress.best_scores, progress.start_is_best = scores, True

    def validate(self, progress: StageProgress) -> Scores | None:
        """Score the student, fit its threshold, and save it if it is the best so far."""
        model = crop_recognizer(self.network)
        self.sheet = self.validator.snapshot(model, self.setup.folder.snapshots(progress.step))
        if not self.validator.images:
            return None
        kept = progress.threshold if self.keeps_threshold else None
        scores = self.validator.score(model, kept)
        if kept is None:
            progress.threshold, progress.threshold_step = fitted_threshold(scores), progress.step
        else:
            progress.threshold_step = None
        if self.keeps_best:
            self._save_if_best(scores, progress)
        return scores

    def _save_if_best(self, scores: Scores, progress: StageProgress) -> None:
        folder, writes = self.setup.folder, self.processes.writes
        quality = mean_quality(scores, with_covered=self.config.occlusion.enabled)
        if quality is None:
            return
        matches_start = progress.start_is_best and quality == progress.best
        if progress.best is None or quality > progress.best or matches_start:
            progress.best, progress.best_scores, progress.start_is_best = quality, scores, False
            progress.best_step = progress.step
            if writes:
                self.save_weights(folder.best_weights, progress)
        # A checkpoint from another folder comes without the start's weights.
        elif progress.start_is_best and writes and folder.start_weights.exists():
            write_file(folder.best_weights, folder.start_weights.read_bytes())

    def conclude(self, progress: StageProgress, finished: bool) -> None:
        """Report the result, once all is saved. `finished` is false at `train.max_steps`."""
        folder = self.setup.folder
        before = {"before": progress.original_scores} if progress.original_scores else {}
        if progress.start_is_best:
            kept = f", so {folder.best_weights} is that model" * folder.best_weights.exists()
            logger.warning(
                f"No validation has been as good as {self.config.init}{kept}. The trained weights "
                f"are in {folder.latest_weights}. Train for longer, on more people, or with a "
                f"lower train.lr.\n{table(before)}"
            )
        elif progress.best_scores:
            note = ""
            if self.keeps_threshold and progress.threshold is not None and self.setup.sources.pairs:
                note = (
                    f", with accepts at the original's cosine threshold of {progress.threshold:.3f}"
                )
            shown = table(before | {"after" if before else "best": progress.best_scores})
            logger.info(f"The best model, {folder.best_weights}{note}:\n{shown}")

    # Weight files.

    def save_weights(self, path: Path, progress: StageProgress) -> None:
        """Save the student, with the threshold unless that was fitted at an earlier step."""
        threshold = progress.threshold if progress.threshold_step in (None, progress.step) else None
        fed, space = self.network.backbone.model_input, embedding_space(self.network)
        facts = ModelFacts(fed, space, threshold, progress.threshold_is_stated)
        made = self._provenance_at(progress.step, progress, path == self.setup.folder.best_weights)
        write_weights(path, self.network, replace(facts, provenance=made))

    def save_start(self, progress: StageProgress) -> None:
        """Copy the `--init` model into the run folder, since its file may be gone at a resume."""
        assert self.setup.start is not None
        facts = self.setup.start.opened.facts
        if facts.threshold is None:
            facts = replace(facts, threshold=fitted_threshold(progress.original_scores))
        write_weights(self.setup.folder.start_weights, self.setup.start.network, facts)

    def restamp_best(self, progress: StageProgress) -> None:
        """Note in the best weights' provenance how far the run has come since they were saved."""
        path = self.setup.folder.best_weights
        try:
            tensors, metadata = read_safetensors(path)
            header = json.loads(metadata[METADATA_KEY])
        except (OSError, MSMLError, SafetensorError, KeyError):
            return  # There is none, or it is not ours.
        step = 0 if progress.start_is_best else progress.best_step
        made = self._provenance_at(step, progress, is_best=True)
        header[PROVENANCE_KEY] = made.after(None).model_dump(mode="json")
        write_file(path, save(tensors, {METADATA_KEY: json.dumps(header, sort_keys=True)}))

    def _provenance_at(
        self, step: int | None, progress: StageProgress, is_best: bool
    ) -> Provenance:
        place = {"step": step, "last_step": progress.step, "is_best": is_best}
        return self.provenance.model_copy(update=place)
