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
from msml.files import write_file
from msml.training.learner import Learner
from msml.training.optim import rate_factor
from msml.training.plan import Stage
from msml.training.runtime.acceleration import compiler_works, first_compiled_step
from msml.training.runtime.faults import Health, Stopped, StopRequest
from msml.training.storage.checkpoints import Record, save_checkpoint
from msml.training.storage.logs import Metrics
from msml.training.storage.run_folder import MODEL_STAGE
from msml.training.tasks.objective import own_terms
from msml.training.timing import Clock

logger = logging.getLogger(__name__)

_SHORT_NAMES = {"cross_entropy": "cross-entropy", "embedding_distillation": "distillation"}
_PATIENCE_SECONDS = 120


class Loop:
    """Takes a stage from where `record` says that it stands to its end or its next stop."""

    def __init__(self, stage: Stage, learner: Learner, loader: Loader, record: Record) -> None:
        assert stage.steps is not None
        self.learner, self.task, self.loader = learner, learner.task, loader
        self.folder, self.record, self.progress = self.task.setup.folder, record, record.progress
        self.settings, self.processes = stage.config.train, learner.processes
        self.sampler = loader.sampler
        self._move_to(self.sampler.next_whole_step(self.position))
        self._end_at(stage.steps)
        self._compile_from = first_compiled_step(self.settings, self.final_step)
        self._health = Health(self.processes, learner.updater.scaler.is_enabled())
        self._first_step = self.progress.step
        self._skipped: list[str] = []
        self._save_due = False
        self._fastest_step = float("inf")
        self._is_last_stage = stage.name == MODEL_STAGE
        terms = own_terms(stage.config) if self._is_last_stage else []
        self._own_terms = [term.name for term in terms if term.weight]
        self._silent_terms = set(self._own_terms)
        is_timed = self.settings.minutes and record.requested["train"].get("steps") is None
        self._clock = Clock(stage.config.train.minutes or 0, self.progress) if is_timed else None

    @property
    def position(self) -> Position:
        return Position(self.progress.epoch, self.progress.offset)

    def run(self) -> None:
        progress, settings = self.progress, self.settings
        writing_to = self.folder.path if self.processes.writes else None
        self._metrics = Metrics(writing_to, progress.step, self.last_step)
        epochs = self.sampler.epochs_for(self.position, self.last_step - progress.step)
        if self._clock is not None:
            epochs = sys.maxsize  # The end may move.
        batches = self.loader.tensors(self.position, epochs, self.processes.device)
        with StopRequest() as stop, closing(self._metrics), closing(batches):
            versions = self.record.provenance.model_dump(include={"versions"})
            self._metrics.show_settings(progress.step, self.record.resolved | versions)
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
                    raise Stopped(
                        f"{signal.Signals(stopping).name} stopped the run at step {progress.step}, "
                        "which is saved. Add --resume to msml-train, or repeat msml-harden."
                    )

    def step(self, batches: Iterator[Batch]) -> None:
        progress, sampler = self.progress, self.sampler
        if self._compile_from is not None and progress.step >= self._compile_from:
            self._compile_from = None
            self._compile()
        start = time.perf_counter()
        self._rates = self.learner.updater.set_rates(rate_factor(self.settings, *self._span()))
        taken = list(islice(batches, sampler.accumulate))
        logs = (progress.step + 1) % self.settings.log_every == 0
        self.task.watched = {} if logs or progress.step + 1 == self.last_step else None
        figures = self.learner.step(taken, progress.step)
        self._silent_terms.difference_update(figures)
        for name in self._own_terms:  # Every step needs the same figures, in the same order.
            figures[name] = figures.pop(name, torch.zeros_like(figures["loss"]))
        progress.step += 1
        progress.samples += sampler.total_batch
        self._move_to(sampler.after(self.position))
        self._skipped += [reason for batch in taken for reason in batch.skipped]
        self._health.add(progress.step, figures)
        if self.processes.device.type == "cpu":
            self._health.check()  # Looking costs nothing here, and steps are slow.
        self._fastest_step = min(self._fastest_step, time.perf_counter() - start)
        self._metrics.bar.update()

    def log(self) -> None:
        progress, figures = self.progress, self._health.means()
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
                for name, value in figures.items()
                if name == "loss" or name in self.task.weights
            ),
            f"lr {next(iter(self._rates.values())):.2g}",
            f"{speed:.{0 if speed > 20 else 1}f} faces/s",
            f"{tqdm.format_interval(seconds * (self.last_step - progress.step))} left",
        ]
        if figures["skipped_steps"]:
            parts.append(f"{figures['skipped_steps']} steps skipped for overflow")
        logger.info("  ".join(parts))
        if self._first_log or progress.step == self.last_step:
            self._first_log = False
            self._report_silent_terms()
        watched = {name: value.item() for name, value in (self.task.watched or {}).items()}
        if all(map(math.isfinite, watched.values())):  # Or else the step was skipped.
            figures = watched | figures
        figures |= {f"lr/{branch}": rate for branch, rate in self._rates.items()}
        figures |= {"epoch": epochs, "samples": progress.samples, "faces_per_second": speed}
        figures["skipped_records"] = progress.skipped_records
        if self.learner.updater.scaler.is_enabled():
            figures["loss_scale"] = self.learner.updater.scaler.get_scale()
        self._metrics.write("train", progress.step, figures)

    def validate(self) -> None:
        progress, task = self.progress, self.task
        if not self._is_sound():
            return
        verdict = task.validate(progress)
        self._metrics.show_sheet(progress.step, task.sheet)
        if verdict is None:
            return
        scores, quality, progress.threshold = verdict
        logger.info(f"Validation:\n{task.show({f'step {progress.step}': scores})}")
        flat = {
            f"{name}/{key}": value for name, row in scores.items() for key, value in row.items()
        }
        self._metrics.write("validation", progress.step, flat)
        if quality is None:
            return
        matches_start = progress.start_is_best and quality == progress.best
        if progress.best is None or quality > progress.best or matches_start:
            progress.best, progress.best_scores, progress.start_is_best = quality, scores, False
            progress.best_step = progress.step
            if self.processes.writes:
                task.save_weights(self.folder.best_weights, progress)
        # A checkpoint from another folder comes without that file.
        elif (
            progress.start_is_best and self.processes.writes and self.folder.start_weights.exists()
        ):
            write_file(self.folder.best_weights, self.folder.start_weights.read_bytes())

    def save(self) -> None:
        """The weights go first, so that a checkpoint at the last step means that all is done."""
        self._save_due = False
        self._count_skipped()
        if self.processes.writes and (self.progress.step or not self.last_step):
            self.task.save_weights(self.folder.latest_weights, self.progress)
            if self.progress.best is not None and self.progress.best_step != self.progress.step:
                self.task.update_best(self.progress)
        self.processes.wait()
        self.record.scaler = self.learner.updater.scaler.state_dict()
        state = self.learner.state()
        # A finished earlier stage never goes on, so its optimiser's state would be dead weight.
        if self.progress.step == self.final_step and not self._is_last_stage:
            state.common = {name: t for name, t in state.common.items() if ":" not in name}
        save_checkpoint(
            self.folder.checkpoints,
            self.record,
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
        self.task.final_step = self.final_step = self.last_step = step
        if self.settings.max_steps is not None:
            self.last_step = min(step, self.settings.max_steps)

    def _keep_time(self, clock: Clock, steps: int, seconds: float) -> None:
        """Move the schedule's end, if the machine has become faster or slower."""
        end = clock.new_end(steps, max(self.processes.gather(seconds)), self.final_step)
        if end is not None and self.progress.step < self.last_step:
            self._end_at(end)
            self._metrics.bar.total, self.record.resolved["train"]["steps"] = self.last_step, end
            if self.processes.writes:
                self.folder.write_config(self.record.resolved)

    def _span(self) -> tuple[float, float]:
        """Where the next step starts and ends on the schedule, which is stated in epochs."""
        progress, sampler, settings = self.progress, self.sampler, self.settings
        if settings.steps is not None:
            each = settings.epochs / self.final_step
            return progress.step * each, (progress.step + 1) * each
        done = progress.epoch + progress.offset / sampler.count
        return done, done + sampler.total_batch / sampler.count

    def _is_sound(self) -> bool:
        """Saving waits while steps are being skipped, so that rotation keeps a good checkpoint."""
        self._health.check()
        return self._health.bad_steps == 0

    def _worth_validating(self) -> bool:
        """A trial of a few steps should not end in a validation many times its own length."""
        if self.progress.step == self.final_step:
            return True
        trained = self._fastest_step * (self.progress.step - self._first_step)
        needed = self._fastest_step * self.task.validation_images / self.sampler.total_batch / 2
        if self.processes.largest(needed > max(trained, _PATIENCE_SECONDS)):
            logger.info("Validation would far outlast these few steps, so it is left to msml-eval.")
            return False
        return True

    def _compile(self) -> None:
        if not self.processes.largest(not compiler_works(self.processes.device)):
            logger.info("Compiling the training step, which takes a minute or more.")
            self.learner.compile()

    def _count_skipped(self) -> None:
        skipped = [reason for part in self.processes.gather(self._skipped) for reason in part]
        self._skipped = []
        self.progress.skipped_records += len(skipped)
        if skipped:
            total = self.progress.skipped_records
            logger.warning(f"Skipped {total} damaged records so far. The latest: {skipped[-1]}")

    def _move_to(self, position: Position) -> None:
        self.progress.epoch, self.progress.offset = position
