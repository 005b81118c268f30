"""Seeing a run through: check, open the data, plan, and train each stage in turn."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from msml.config import Config
from msml.config.fine_tuning import for_trained_model
from msml.data.faces import FaceSet
from msml.data.pairs import write_pairs
from msml.data.samples import Samples, build_occluders
from msml.errors import MSMLError
from msml.files import write_file
from msml.models.backbones import input_side
from msml.models.weights import describe_network
from msml.provenance import present_versions
from msml.terminal import at_level
from msml.training.distillation import teacher_in_effect
from msml.training.learner import Learner
from msml.training.loop import Loop
from msml.training.plan import Plan, Stage, choose_task, make_plan, refuse_removed
from msml.training.runtime.acceleration import chosen_kernels, keeping_freed_memory
from msml.training.runtime.faults import explaining_failures
from msml.training.runtime.processes import Processes, join_processes, was_restarted
from msml.training.sources import Sources, open_sources, overlap_warnings
from msml.training.start_model import StartModel, check_declarations, open_init
from msml.training.storage.checkpoints import Checkpoint, Progress, Record, Scores
from msml.training.storage.logs import Log
from msml.training.storage.resume import PastRun, find_past_run, settings_to_resume_with, trace_run
from msml.training.storage.run_folder import MODEL_STAGE, RunFolder
from msml.training.tasks.base import Setup, Task
from msml.training.timing import steps_in

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainingResult:
    folder: Path
    weights: Path
    """The latest."""
    best_weights: Path | None
    """None if no validation chose any."""
    scores: Scores
    """The best weights' figures, as in `scores["lfw/clean"]["accuracy"]`."""
    original_scores: Scores
    """Those of the `init` model."""
    steps: int
    finished: bool
    """False after a stop at `train.max_steps`."""
    plan: Plan


def train(
    config: Config,
    output: str | Path,
    *,
    resume: str | Path | None = None,
    faces: FaceSet | None = None,
) -> TrainingResult:
    """Train into the run folder `output`. `resume` is a run folder or one of its checkpoints.

    `faces` takes the place of `data.root`. `config` is never changed.
    """
    with _open_run(config, RunFolder(Path(output)), resume, faces) as run:
        run.rehearse(run.plan.stages[1:])
        return run.train()


def plan_training(
    config: Config,
    output: str | Path | None = None,
    *,
    resume: str | Path | None = None,
    faces: FaceSet | None = None,
) -> Plan:
    """What `train` would do with these arguments. Nothing is trained or written."""
    path = output or resume
    with _open_run(config, None if path is None else RunFolder(Path(path)), resume, faces) as run:
        run.rehearse(run.plan.stages)
        return run.plan


@contextmanager
def _open_run(
    config: Config, folder: RunFolder | None, resume: str | Path | None, faces: FaceSet | None
) -> Iterator["_Run"]:
    """Every check on the settings, the data and a run to resume is made before any write."""
    with ExitStack() as stack:
        stack.enter_context(explaining_failures(None if folder is None else folder.log))
        stack.enter_context(chosen_kernels(config.train.deterministic))
        processes = stack.enter_context(join_processes(config.train))
        log = stack.enter_context(Log(processes.writes))
        past = None if folder is None else _past_run(folder, resume, processes)
        if past is None:
            _check_fresh_start(config)
            refuse_removed(config)
        else:
            refuse_removed(past.settings, past.path.parent.parent)
            config = settings_to_resume_with(config, past)
        choose_task(config).check(config)
        check_declarations(config)
        occluders = build_occluders(config.occlusion)
        init = None if past is not None and MODEL_STAGE in past.checkpoints else open_init(config)
        if init is not None and past is None:
            config = for_trained_model(config, init.has_segmentation)
        resumed = None if past is None else past.settings
        side = init.facts.model_input.height if init else input_side((resumed or config).model)
        sources = open_sources(config, processes, occluders, faces, side, resumed)
        start = None if init is None else StartModel(init)
        plan = make_plan(config, sources, start, processes, past)
        overlaps = overlap_warnings(sources) if processes.writes else []
        for overlap in overlaps:
            logger.warning(overlap)
        processes.wait()
        yield _Run(config, plan, sources, start, past, folder, processes, log, overlaps)


def _check_fresh_start(config: Config) -> None:
    if config.needs_init and config.init is None:
        from_scratch = " From scratch, add --set needs_init=false and a train.lr such as 0.1."
        raise MSMLError(
            "This config and its learning rates are for a trained backbone. Name one: --init MODEL."
            + ("" if config.hardening.enabled else from_scratch)
        )
    if lines := config.origin.not_followed:
        logger.warning("\n  ".join(["Not followed in this published config:", *lines]))


def _past_run(folder: RunFolder, resume: str | Path | None, processes: Processes) -> PastRun | None:
    # Each host counts its own restarts, so one of them knowing is enough.
    restarted, begun = zip(*processes.gather((was_restarted(), folder.has_begun)), strict=True)
    if resume is None and any(restarted) and any(begun):
        resume = folder.path
    if resume is None:
        folder.check_unused()
        return None
    past = find_past_run(Path(resume), folder)
    steps = {name: found.record.progress.step for name, found in past.checkpoints.items()}
    if any(other != steps for other in processes.gather(steps)):
        raise MSMLError(
            f"The hosts find different checkpoints in {resume}. Put the run on storage that all "
            "of them share."
        )
    return past


@dataclass
class _Run:
    config: Config
    plan: Plan
    sources: Sources
    start: StartModel | None
    past: PastRun | None
    output: RunFolder | None
    processes: Processes
    log: Log
    overlaps: list[str]
    """Warnings of pair files that hold training images."""

    @property
    def folder(self) -> RunFolder:
        assert self.output is not None
        return self.output

    @property
    def _snapshots_are_private(self) -> bool:
        """Whether they show the user's faces. Hardening looks after its own."""
        return not (self.sources.is_made_up or self.config.hardening.enabled)

    def rehearse(self, stages: Sequence[Stage]) -> None:
        """Build each stage that has not begun and drop it, so that its refusals come at once.

        That is done on the CPU, with two classes and no download, to keep it cheap.
        """
        alone = Processes(torch.device("cpu"))
        for stage in stages:
            if self._checkpoint(stage) is not None:
                continue
            changes: dict[str, object] = {"data.num_classes": 2, "model.pretrained": False}
            if teacher_in_effect(stage.config) == "clean":  # It is yet to be trained.
                changes["distillation.teacher"] = "none"
            config, kind = stage.config.changed(changes), choose_task(stage.config)
            sources, folder = (
                kind.select_faces(self.sources, config),
                self.output or RunFolder(Path()),
            )
            start = self.start and replace(self.start)  # With a network of its own.
            with at_level(logging.ERROR, logging.getLogger("msml")):
                Learner(kind(Setup(config, sources, alone, folder, start=start)))
            Samples(sources.faces, config, 1, False, sources.occluders)

    def train(self) -> TrainingResult:
        earlier: dict[str, Path] = {}
        with keeping_freed_memory(self.processes.device), ExitStack() as self._lock:
            self._locked = False
            for stage in self.plan.stages[:-1]:
                checkpoint = self._checkpoint(stage)
                if checkpoint is None or not checkpoint.record.is_finished:
                    self._train_stage(stage, {})
                    self.processes.wait()  # Nobody reads the weights until they are written.
                earlier[stage.name] = self.folder.stage(stage.name).latest_weights
            progress, finished = self._train_stage(self.plan.stages[-1], earlier)
            if finished and self.processes.writes and self._snapshots_are_private:
                self.folder.remove_faces()
        return TrainingResult(
            folder=self.folder.path,
            weights=self.folder.latest_weights,
            best_weights=self.folder.best_weights if self.folder.best_weights.exists() else None,
            scores=progress.best_scores,
            original_scores=progress.original_scores,
            steps=progress.step,
            finished=finished,
            plan=self.plan,
        )

    def _checkpoint(self, stage: Stage) -> Checkpoint | None:
        return None if self.past is None else self.past.checkpoints.get(stage.name)

    def _train_stage(self, stage: Stage, earlier: dict[str, Path]) -> tuple[Progress, bool]:
        folder, checkpoint = self.folder.stage(stage.name), self._checkpoint(stage)
        if stage.name != MODEL_STAGE:
            logger.info(f"Before the model itself comes {stage.purpose}, in {folder.path}.")
        task = self._build_task(stage, earlier)
        learner, loader = Learner(task), task.build_loader()
        progress = Progress() if checkpoint is None else checkpoint.record.progress
        if checkpoint is None:
            task.begin(progress)
            if self.start is not None and progress.threshold == self.start.threshold:
                progress.threshold_is_stated = self.start.opened.facts.threshold_is_stated
        else:
            learner.restore(checkpoint)
            logger.info(f"Resuming from {checkpoint.path}.")
        self.processes.wait()
        if stage.steps is None:
            minutes = stage.config.train.minutes or 0
            stage = stage.lasting(progress.step + steps_in(minutes, learner, loader))
            self.plan = self.plan.with_stage(stage)
            logger.info(f"About {stage.steps:,} steps fit in {minutes:g} minutes here.")
        record = self._record(stage, task, progress)
        loop = Loop(stage, learner, loader, record)

        if self.processes.writes:
            self._prepare_folders(stage, record)
        with self.log.into(folder.log), explaining_failures(self.folder.log):
            _announce(stage, task)
            if checkpoint is None:
                task.check_length(loop.final_step)
                if progress.start_is_best and self.processes.writes:
                    task.save_start(progress)
                loop.save()  # So that even a run that is killed at once can be resumed.
            self.processes.wait()
            loop.run()
            finished = progress.step >= loop.final_step
            task.conclude(progress, finished)
            for overlap in self.overlaps if stage.name == MODEL_STAGE else ():
                logger.warning(overlap)  # Again, beside the scores that it spoils.
            if finished:
                logger.info(f"Finished at step {progress.step}. The run is in {folder.path}.")
            else:
                logger.info(
                    f"Stopped at train.max_steps, step {progress.step}. Saved in {folder.path}."
                )
        return progress, finished

    def _build_task(self, stage: Stage, earlier: dict[str, Path]) -> Task:
        kind, checkpoint = choose_task(stage.config), self._checkpoint(stage)
        sources = kind.select_faces(self.sources, stage.config)
        if sources.held_out:
            logger.info(f"{len(sources.held_out)} held-out faces judge progress.")
        torch.manual_seed(stage.config.seed)
        return kind(
            Setup(
                config=stage.config,
                sources=sources,
                processes=self.processes,
                folder=self.folder.stage(stage.name),
                precision=getattr(torch, stage.precision),
                start=self.start if checkpoint is None else None,
                checkpoint=checkpoint,
                earlier=earlier,
            )
        )

    def _record(self, stage: Stage, task: Task, progress: Progress) -> Record:
        checkpoint, model = self._checkpoint(stage), task.network.config
        if stage.config.init is not None:
            # An imported graph is in the weight files, and would drown the rest of the config.
            model = model.model_copy(update={"options": {}})
        given = self.config if stage.name == MODEL_STAGE else stage.config
        record = Record(
            progress=progress,
            requested=checkpoint.record.requested if checkpoint else given.model_dump(mode="json"),
            resolved=stage.config.changed({"model": model}).model_dump(mode="json"),
            fingerprint=stage.fingerprint,
            total_batch=stage.total_batch,
            device=self.processes.device.type,
            precision=stage.precision,
            network=describe_network(task.network),
            teacher=task.describe_teacher(),
            scaler={},
        )
        begun = checkpoint.record.provenance if checkpoint else None
        task.provenance = record.provenance = trace_run(record, self.sources.pairs, begun)
        return record

    def _prepare_folders(self, stage: Stage, record: Record) -> None:
        """Not before a stage is built, so that a refusal leaves no trace."""
        if not self._locked:
            self._lock.enter_context(self.folder.locked())
            self._locked = True
        write_file(self.folder.plan, self.plan.model_dump_json(indent=1))
        folder = self.folder.stage(stage.name)
        if stage.name != MODEL_STAGE:  # For a bare `--resume DIR` during this stage.
            self.folder.write_config(self.config.model_dump(mode="json"))
        folder.set_aside_after(record.progress.step, record.progress.epoch)
        folder.write_config(record.resolved)
        if self.sources.made_up_pairs and stage.config.data.validation is None:
            [pairs] = self.sources.pairs
            write_pairs(folder.path / "pairs.bin", pairs.images, pairs.same)


def _announce(stage: Stage, task: Task) -> None:
    people = "" if stage.classes is None else f" of {stage.classes:,} people"
    logger.info(
        f"Training {task.network.config.backbone} on {stage.faces:,} faces{people}, "
        f"{'with' if stage.config.occlusion.enabled else 'without'} occlusion: "
        f"{task.processes.size} × {task.processes.device.type}, {stage.precision}, "
        f"total batch {stage.total_batch}, {stage.steps:,} steps. {present_versions()}."
    )
