"""The training loop: step, log, validate, save."""

import logging
import math
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import closing
from itertools import islice

import torch
from tqdm import tqdm

from msml.data.loader import Loader, Position
from msml.data.samples import Batch
from msml.errors import MSMLError
from msml.training.optim import rate_factor
from msml.training.plan import Stage
from msml.training.runtime.acceleration import compiler_works, first_compiled_step
from msml.training.runtime.faults import LossMonitor, StopRequest
from msml.training.storage.checkpoints import Manifest, save_checkpoint
from msml.training.storage.logs import Metrics
from msml.training.storage.run_folder import MODEL_STAGE
from msml.training.tasks.base import Task
from msml.training.tasks.objective import own_terms
from msml.training.timing import Clock
from msml.training.validation import table

logger = logging.getLogger(__name__)

_SHORT_NAMES = {
    "cross_entropy": "cross-entropy",
    "embedding_distillation": "embedding KD",
    "stage_distillation": "stage KD",
}
_PATIENCE_SECONDS = 120


class Loop:
    """Trains one stage, from the step in `manifest` to its end or its next stop."""

    def __init__(self, stage: Stage, task: Task, loader: Loader, manifest: Manifest) -> None:
        assert stage.steps is not None
        self.task, self.loader, self.sampler = task, loader, loader.sampler
        self.folder, self.manifest, self.progress = task.setup.folder, manifest, manifest.progress
        self.settings, self.processes = stage.config.train, task.processes
        self.progress.epoch, self.progress.offset = self.sampler.next_whole_step(self.position)
        self._end_at(stage.steps)
        self._compile_from = first_compiled_step(self.settings, self.final_step)
        self._losses = LossMonitor(self.processes, task.updater.scaler.is_enabled())
        self._first_step = self.progress.step
        self._skipped: list[str] = []
        self._save_due = False
        self._fastest_step = float("inf")
        self._is_last_stage = stage.name == MODEL_STAGE
        terms = own_terms(stage.config) if self._is_last_stage else []
        self._own_terms = [term.name for term in terms if term.weight]
        self._silent_terms = set(self._own_terms)
        is_timed = self.settings.minutes and manifest.requested["train"].get("steps") is None
        self._clock = Clock(stage.config.train.minutes or 0, self.progress) if is_timed else None

    @property
    def position(self) -> Position:
        return Position(self.progress.epoch, self.progress.offset)

    def run(self) -> None:
        progress, settings = self.progress, self.settings
        writing_to = self.folder.path if self.processes.writes else None
        self._writer = Metrics(writing_to, progress.step, self.last_step)
        epochs = self.sampler.epochs_for(self.position, self.last_step - progress.step)
        if self._clock is not None:
            epochs = sys.maxsize  # The end may move.
        batches = self.loader.tensors(self.position, epochs, self.processes.device)
        with StopRequest() as stop, closing(self._writer), closing(batches):
            versions = self.manifest.provenance.model_dump(include={"versions"})
            self._writer.show_settings(progress.step, self.manifest.resolved | versions)
            self._logged = (time.perf_counter(), progress.step)
            self._first_log = True
            while progress.step < self.last_step:
                epoch = progress.epoch
                self.step(batches)
                stopping = self.processes.largest(stop.signal_number)
                last = progress.step == self.last_step
                if stopping or last or progress.step % settings.log_every == 0:
                    self.log()
                due = progress.step % settings.validate_every == 0 and not stopping
                if due or (last and self._worth_validating()):
                    self.validate()
                    self.processes.wait()
                keeps = settings.keep_epochs and self._is_last_stage and self.processes.writes
                if keeps and progress.epoch > epoch:
                    self.task.save_weights(self.folder.epoch_weights(progress.epoch), progress)
                self._save_due |= progress.step % settings.checkpoint_every == 0
                if stopping or last or (self._save_due and self._is_sound()):
                    self.save()
                if stopping and not last:
                    raise MSMLError(
                        f"{signal.Signals(stopping).name} stopped the run at step {progress.step}, "
                        "which is saved. Add --resume to msml-train, or repeat msml-harden."
                    )

    def step(self, batches: Iterator[Batch]) -> None:
        progress, sampler = self.progress, self.sampler
        if self._compile_from is not None and progress.step >= self._compile_from:
            self._compile_from = None
            if not self.processes.largest(not compiler_works(self.processes.device)):
                logger.info("Compiling the training step, which takes a minute or more.")
                self.task.compile()
        start = time.perf_counter()
        self._rates = self.task.updater.set_rates(rate_factor(self.settings, *self._span()))
        taken = list(islice(batches, sampler.accumulate))
        logs = (progress.step + 1) % self.settings.log_every == 0
        self.task.diagnostics = {} if logs or progress.step + 1 == self.last_step else None
        metrics = self.task.step(taken, progress.step)
        self._silent_terms.difference_update(metrics)
        for name in self._own_terms:  # Every step needs the same metrics, in the same order.
            metrics[name] = metrics.pop(name, torch.zeros_like(metrics["loss"]))
        progress.step += 1
        progress.samples += sampler.total_batch
        progress.epoch, progress.offset = sampler.after(self.position)
        self._skipped += [reason for batch in taken for reason in batch.skipped]
        self._losses.add(progress.step, metrics)
        if self.processes.device.type == "cpu":
            self._losses.check()  # Looking costs nothing here, and steps are slow.
        self._fastest_step = min(self._fastest_step, time.perf_counter() - start)
        self._writer.bar.update()

    def log(self) -> None:
        progress, metrics = self.progress, self._losses.means()
        self._count_skipped()
        (then, step_then), now = self._logged, time.perf_counter()
        self._logged = (now, progress.step)
        seconds = (now - then) / (progress.step - step_then)
        if self._clock is not None:
            self._keep_time(self._clock, progress.step - step_then, now - then)
        speed = self.sampler.total_batch / seconds
        epochs = progress.epoch + progress.offset / self.sampler.count
        parts = [
            f"step {progress.step}/{self.final_step}",
            f"epoch {epochs:.2f}",
            *(
                f"{_SHORT_NAMES.get(name, name.replace('_', ' '))} {value:.3f}"
                for name, value in metrics.items()
                if name == "loss" or name in self.task.weights
            ),
            f"lr {next(iter(self._rates.values())):.2g}",
            f"{speed:.{0 if speed > 20 else 1}f} faces/s",
            f"{tqdm.format_interval(seconds * (self.last_step - progress.step))} left",
        ]
        if metrics["skipped_steps"]:
            parts.append(f"{metrics['skipped_steps']} steps skipped for overflow")
        logger.info("  ".join(parts))
        if self._first_log or progress.step == self.last_step:
            self._first_log = False
            self._report_silent_terms()
        diagnostics = {name: value.item() for name, value in (self.task.diagnostics or {}).items()}
        if all(map(math.isfinite, diagnostics.values())):  # Or else the step was skipped.
            metrics = diagnostics | metrics
        metrics |= {f"lr/{branch}": rate for branch, rate in self._rates.items()}
        metrics |= {"epoch": epochs, "samples": progress.samples, "faces_per_second": speed}
        metrics["skipped_records"] = progress.skipped_records
        if self.task.updater.scaler.is_enabled():
            metrics["loss_scale"] = self.task.updater.scaler.get_scale()
        self._writer.write("train", progress.step, metrics)

    def validate(self) -> None:
        if not self._is_sound():
            return
        step, scores = self.progress.step, self.task.validate(self.progress)
        self._writer.show_sheet(step, self.task.sheet)
        if scores is not None:
            logger.info(f"Validation:\n{table({f'step {step}': scores})}")
            flat = {f"{name}/{key}": row[key] for name, row in scores.items() for key in row}
            self._writer.write("validation", step, flat)

    def save(self) -> None:
        """Save the weights before the checkpoint, so that a last checkpoint means all is done."""
        self._save_due = False
        self._count_skipped()
        if self.processes.writes and (self.progress.step or not self.last_step):
            self.task.save_weights(self.folder.latest_weights, self.progress)
            if self.progress.best is not None and self.progress.best_step != self.progress.step:
                self.task.restamp_best(self.progress)
        self.processes.wait()
        self.manifest.scaler = self.task.updater.scaler.state_dict()
        state = self.task.state()
        # A finished earlier stage never goes on, so its optimiser's state would be dead weight.
        if self.progress.step == self.final_step and not self._is_last_stage:
            state.common = {name: t for name, t in state.common.items() if ":" not in name}
        save_checkpoint(
            self.folder.checkpoints,
            self.manifest,
            state,
            self.processes,
            sharded=self.task.shard is not None,
            keep=self.settings.keep_checkpoints,
        )
        self.processes.wait()

    def _report_silent_terms(self) -> None:
        for name in sorted(self._silent_terms):
            logger.warning(
                f"The loss term {name} has given no value up to step {self.progress.step}, so it "
                "has trained nothing. Check that this run has the TermInputs that it reads."
            )

    def _end_at(self, step: int) -> None:
        """Set the schedule's `final_step`, and the `last_step` that `train.max_steps` allows."""
        self.final_step = self.last_step = step
        if self.settings.max_steps is not None:
            self.last_step = min(step, self.settings.max_steps)

    def _keep_time(self, clock: Clock, steps: int, seconds: float) -> None:
        """Move the schedule's end, if the machine has become faster or slower."""
        end = clock.new_end(steps, max(self.processes.gather(seconds)), self.final_step)
        if end is not None and self.progress.step < self.last_step:
            self._end_at(end)
            self._writer.bar.total, self.manifest.resolved["train"]["steps"] = self.last_step, end
            if self.processes.writes:
                self.folder.write_config(self.manifest.resolved)

    def _span(self) -> tuple[float, float]:
        """Where the next step starts and ends on the schedule, which is stated in epochs."""
        progress, sampler, settings = self.progress, self.sampler, self.settings
        if settings.steps is not None:
            each = settings.epochs / self.final_step
            return progress.step * each, (progress.step + 1) * each
        done = progress.epoch + progress.offset / sampler.count
        return done, done + sampler.total_batch / sampler.count

    def _is_sound(self) -> bool:
        """Whether the last step was finite. Saving waits for that, to keep a good checkpoint."""
        self._losses.check()
        return self._losses.bad_steps == 0

    def _worth_validating(self) -> bool:
        """A trial of a few steps should not end in a validation many times its own length."""
        if self.progress.step == self.final_step:
            return True
        trained = self._fastest_step * (self.progress.step - self._first_step)
        needed = self._fastest_step * self.task.validator.images / self.sampler.total_batch / 2
        if self.processes.largest(needed > max(trained, _PATIENCE_SECONDS)):
            logger.info("Validation would far outlast these few steps, so it is left to msml-eval.")
            return False
        return True

    def _count_skipped(self) -> None:
        skipped = [reason for part in self.processes.gather(self._skipped) for reason in part]
        self._skipped = []
        self.progress.skipped_records += len(skipped)
        if skipped:
            total = self.progress.skipped_records
            logger.warning(f"Skipped {total} damaged records so far. The latest: {skipped[-1]}")
