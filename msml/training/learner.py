"""Everything that a training step changes, and the step itself."""

import inspect
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from msml.config import Config
from msml.data.samples import Batch
from msml.losses import PartialFC
from msml.losses.collectives import summed
from msml.models import Network
from msml.training.acceleration import choose_precision
from msml.training.distributed import Processes
from msml.training.head import Head, build_head
from msml.training.objective import Objective, resize_masks
from msml.training.optim import Updater, branch_rates
from msml.training.scaler import MaxClipGradScaler
from msml.training.statistics import StatisticsKeeper, replacing_statistics
from msml.training.student import set_training_modes
from msml.training.teacher import MovingAverage, OnnxTeacher, Teacher


class Learner:
    def __init__(
        self,
        config: Config,
        network: Network,
        teacher: Teacher | OnnxTeacher | None,
        processes: Processes,
    ) -> None:
        self.config, self.network, self.teacher, self.processes = (
            config,
            network,
            teacher,
            processes,
        )
        device, group, train = processes.device, processes.group, config.train
        total_batch = train.batch_size * train.accumulate * processes.size
        self.precision = choose_precision(train, device)
        set_training_modes(network, config)
        self.objective = Objective(network, config)
        self.head: Head | None = None
        if config.head.kind != "none" and not train.segmentation_only:
            assert config.data.num_classes is not None
            size = network.backbone.embedding_size
            self.head = build_head(config.head, size, config.data.num_classes, group, total_batch)
        for module in self._modules():
            module.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

        self.shard = self.head if isinstance(self.head, PartialFC) else None
        self._run_objective = self._parallel(self.objective)
        self._run_head = self.head if self.head is None or self.shard else self._parallel(self.head)
        scaler = MaxClipGradScaler(train.batch_size, device.type, self.precision == torch.float16)
        rates = branch_rates(config, total_batch)
        self.updater = Updater(self._branches(), rates, train, scaler, self.shard, group)
        self.statistics = StatisticsKeeper(network, group)
        self._average = None
        if isinstance(teacher, Teacher) and config.distillation.teacher == "ema":
            self._average = MovingAverage(teacher.network, network, config.distillation.decay)

    def compile(self) -> None:
        torch.backends.cudnn.benchmark = True
        self.objective.compile(dynamic=False)
        if self.head is not None and self.processes.group is None:
            self.head.compile(dynamic=False)
        if self.teacher is not None:
            # A GPU outruns the host's launches. The teacher has no gradients and no collectives,
            # so its share of them can be replayed as one CUDA graph.
            replayed = self.processes.device.type == "cuda"
            self.teacher.compile(dynamic=False, mode="reduce-overhead" if replayed else None)

    def step(self, batches: Sequence[Batch], step: int) -> dict[str, Tensor]:
        """Learn from one step's batches. The figures stay on the device, so that nothing waits."""
        self._seed(step)
        if step == 0 and self._average is not None:
            self._calibrate(batches[0])
        figures = self.accumulate_gradients(batches)
        figures["gradient_norm"] = self.updater.update(figures["loss"])
        figures["statistics_restored"] = self.statistics.settle()
        if self._average is not None:
            self._average.update(step)
        return figures

    def accumulate_gradients(self, batches: Sequence[Batch]) -> dict[str, Tensor]:
        if self.shard is not None and self.shard.sampled:
            self.shard.select(torch.cat([batch.labels for batch in batches]))
        masks, covered_share = self._true_masks(batches)
        figures: dict[str, Tensor] = defaultdict(int)  # type: ignore[arg-type]
        for batch, covered in zip(batches, masks, strict=True):
            with self._synchronising(batch is batches[-1]):
                terms = self._terms(batch, covered, covered_share)
                loss = sum(self.objective.weights[name] * term for name, term in terms.items())
                self.updater.scaler.scale(loss / len(batches)).backward()  # type: ignore
            for name, value in {"loss": loss, **terms}.items():
                figures[name] += value.detach() / len(batches)  # type: ignore[union-attr]
        return dict(figures)

    def _terms(
        self, batch: Batch, covered: Tensor | None, share: Tensor | None
    ) -> dict[str, Tensor]:
        with self._autocast():
            taught = None
            if self.teacher is not None:
                with torch.no_grad():
                    taught = self.teacher(batch.faces if batch.clean is None else batch.clean)
            features, terms = self._run_objective(batch.faces, batch.spots, covered, share, taught)
        if self._run_head is None:
            return terms
        return {"cross_entropy": self._run_head(features, batch.labels), **terms}

    def _true_masks(
        self, batches: Sequence[Batch]
    ) -> tuple[Sequence[Tensor | None], Tensor | None]:
        """Each batch's masks at the network's size, and the whole step's covered share."""
        if not self.objective.segments:
            return [None] * len(batches), None
        masks = [resize_masks(batch.covered, self.network.backbone.input.size) for batch in batches]
        covered = summed(torch.stack([mask.sum() for mask in masks]).sum(), self.processes.group)
        return masks, covered / (masks[0].numel() * len(masks) * self.processes.size)

    def _calibrate(self, batch: Batch) -> None:
        """Give new BN layers real statistics, without which the teacher's features explode."""
        assert self._average is not None
        new = [self.network] if self.config.init is None else [self.network.masking]
        with torch.no_grad(), self._autocast(), replacing_statistics(new):
            self.network(self.network.preprocess(batch.faces), with_mask=False)
        self.statistics.settle()
        self._average.copy()

    def _seed(self, step: int) -> None:
        """Dropout and class sampling follow from these numbers, so they resume on any machine."""
        seed = hash((self.config.seed, step, self.processes.rank)) % 2**63
        torch.default_generator.manual_seed(seed)
        if self.processes.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def _autocast(self) -> torch.autocast:
        reduced = self.precision != torch.float32
        return torch.autocast(
            self.processes.device.type, self.precision if reduced else None, reduced
        )

    def _synchronising(self, now: bool) -> ExitStack:
        stack = ExitStack()
        for module in (self._run_objective, self._run_head):
            if isinstance(module, DistributedDataParallel) and not now:
                stack.enter_context(module.no_sync())
        return stack

    def _parallel(self, module: nn.Module) -> nn.Module:
        if self.processes.group is None:
            return module
        # The statistics are averaged instead. Newer releases of PyTorch rename this switch.
        renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
        off: dict[str, Any] = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
        return DistributedDataParallel(module, gradient_as_bucket_view=True, **off)

    def _modules(self) -> list[nn.Module]:
        return [
            module for module in (self.objective, self.head, self.teacher) if module is not None
        ]

    def _branches(self) -> dict[str, list[nn.Parameter]]:
        network, objective = self.network, self.objective
        branches: dict[str, list[nn.Module | None]] = {
            "recognition": [network.backbone],
            "masking": [network.masking],
            "segmentation": [network.segmentation],
            "head": [self.head, objective.projection, objective.ring],
        }
        return {
            name: [p for module in modules if module is not None for p in module.parameters()]
            for name, modules in branches.items()
        }
