"""One training step of any task: its loss, its gradients and the update."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack

import torch
from torch import Tensor

from msml.data.samples import Batch
from msml.errors import MSMLError
from msml.training.optim import MaxClipGradScaler, Updater
from msml.training.storage.checkpoints import Checkpoint, State, live_state
from msml.training.tasks.base import Task


class Learner:
    def __init__(self, task: Task) -> None:
        self.task, self.processes = task, task.processes
        setup, train = task.setup, task.config.train
        rates = task.rates(task.config, setup.total_batch)
        groups = [
            {"name": name, "params": trained, "lr": rates[name]}
            for name, parameters in task.parameter_groups().items()
            if (trained := [parameter for parameter in parameters if parameter.requires_grad])
        ]
        if not groups:
            raise MSMLError("There is nothing to train. Set train.freeze_backbone=false.")
        scaling = setup.precision == torch.float16
        scaler = MaxClipGradScaler(train.batch_size, self.processes.device.type, scaling)
        self.updater = Updater(
            task.build_optimizer(groups), scaler, train.clip_norm, task.shard, self.processes.group
        )
        task.statistics.remember()

    def compile(self) -> None:
        torch.backends.cudnn.benchmark = not torch.are_deterministic_algorithms_enabled()
        self.task.compile()

    def step(self, batches: Sequence[Batch], step: int) -> dict[str, Tensor]:
        """Learn from one step's batches. The figures stay on the device, so that nothing waits."""
        self._seed(step)
        self.task.before_step(batches, step)
        figures = self.accumulate_gradients(batches)
        if self.task.watched is not None:
            self.task.watched |= self.updater.branch_norms()
        figures["gradient_norm"] = self.updater.update(figures["loss"])
        figures["statistics_restored"] = self.task.statistics.synchronise()
        self.task.after_step(step)
        return figures

    def accumulate_gradients(self, batches: Sequence[Batch]) -> dict[str, Tensor]:
        figures: dict[str, Tensor] = defaultdict(int)  # type: ignore[arg-type]
        for batch in batches:
            with ExitStack() as stack:
                for replica in self.task.replicas if batch is not batches[-1] else ():
                    stack.enter_context(replica.no_sync())
                terms = self.task.terms(batch)
                loss = sum(self.task.weights[name] * term for name, term in terms.items())
                self.updater.scaler.scale(loss / len(batches)).backward()  # type: ignore
            for name, value in {"loss": loss, **terms}.items():
                figures[name] += value.detach() / len(batches)  # type: ignore[union-attr]
        return dict(figures)

    def state(self) -> State:
        return live_state(self.task.modules, self.updater, self.task.shard)

    def restore(self, checkpoint: Checkpoint) -> None:
        state, kept = self.state(), self.task.not_restored
        state.common = {name: t for name, t in state.common.items() if not name.startswith(kept)}
        checkpoint.restore(state)
        self.task.statistics.remember()
        if checkpoint.record.scaler:
            self.updater.scaler.load_state_dict(checkpoint.record.scaler)

    def _seed(self, step: int) -> None:
        """Dropout and class sampling follow from these numbers, so they resume on any machine."""
        seed = hash((self.task.config.seed, step, self.processes.rank)) % 2**63
        torch.default_generator.manual_seed(seed)
        if self.processes.device.type == "cuda":
            torch.cuda.manual_seed(seed)
