"""`train`, which checks a config, opens its data, plans its stages and trains each in turn."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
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
from msml.models.files.model_input import parse_declaration
from msml.models.weights import describe_network
from msml.provenance import present_versions
from msml.terminal import at_level
from msml.training.distillation import teacher_in_effect
from msml.training.loop import Loop
from msml.training.plan import Plan, Stage, choose_task, make_plan, refuse_removed
from msml.training.runtime.acceleration import chosen_kernels, keeping_freed_memory
from msml.training.runtime.faults import explaining_failures
from msml.training.runtime.processes import Processes, join_processes, was_restarted
from msml.training.sources import open_sources, overlap_warnings
from msml.training.start_model import StartModel, open_init
from msml.training.storage.checkpoints import Checkpoint, Manifest, Scores, StageProgress
from msml.training.storage.logs import holding_log, writing_log
from msml.training.storage.resume import PastRun, find_past_run, settings_to_resume_with, trace_run
from msml.training.storage.run_folder import MODEL_STAGE, RunFolder
from msml.training.tasks.base import Setup, Task
from msml.training.timing import steps_in

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainingResult:
    """What `train` returns."""

    folder: Path
    weights: Path
    """The file of the latest weights."""
    best_weights: Path | None
    """The file of the weights that validated best, or None if no validation chose any."""
    scores: Scores
    """The best weights' figures, as in `scores["lfw/clean"]["accuracy"]`, which is from 0 to 1."""
    original_scores: Scores
    """The same figures for the `init` model, if there is one."""
    steps: int
    finished: bool
    """False if the run stopped at `train.max_steps`."""
    plan: Plan


def train(
    config: Config,
    output: str | Path,
    *,
    resume: str | Path | None = None,
    faces: FaceSet | None = None,
) -> TrainingResult:
    """Train a recogniser, as `msml-train` does.

    Args:
        config: The settings, as from `load_config`. They are never changed.
        output: The run folder, which must hold no run unless that is resumed.
        resume: A run folder, or one of its checkpoints, to go on from.
        faces: A training set of your own, in the place of `data.root`.

    Raises:
        MSMLError: The settings, the data or the run to resume cannot be used, in which case
            nothing is written. Or training failed or was stopped, and its checkpoints are kept.
    """
    with ExitStack() as stack:
        run = _Run(stack, config, output, resume, faces)
        run.check_stages(run.plan.stages[1:])
        return run.train()


def plan_training(
    config: Config,
    output: str | Path | None = None,
    *,
    resume: str | Path | None = None,
    faces: FaceSet | None = None,
) -> Plan:
    """The plan that `train` would follow with these arguments, after the same checks.

    Nothing is trained or written, and what `train` would refuse raises MSMLError here too.
    """
    with ExitStack() as stack:
        run = _Run(stack, config, output or resume, resume, faces)
        run.check_stages(run.plan.stages)
        return run.plan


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
    """The run to resume, if one is named or the job was restarted. Otherwise None."""
    # Each host counts its own restarts, so one of them knowing is enough.
    restarted, begun = zip(*processes.gather((was_restarted(), folder.has_begun)), strict=True)
    if resume is None and any(restarted) and any(begun):
        resume = folder.path
    if resume is None:
        folder.check_unused()
        return None
    past = find_past_run(Path(resume), folder)
    steps = {name: found.manifest.progress.step for name, found in past.checkpoints.items()}
    if any(other != steps for other in processes.gather(steps)):
        raise MSMLError(
            f"The hosts find different checkpoints in {resume}. Put the run on storage that all "
            "of them share."
        )
    return past


class _Run:
    """A run that is checked and planned, and has written nothing. `stack` holds what it opens."""

    def __init__(
        self,
        stack: ExitStack,
        config: Config,
        output: str | Path | None,
        resume: str | Path | None,
        faces: FaceSet | None,
    ) -> None:
        self._stack, self._locked = stack, False
        self.folder = RunFolder(Path(output or ""))
        stack.enter_context(explaining_failures(None if output is None else self.folder.log))
        stack.enter_context(chosen_kernels(config.train.deterministic))
        self.processes = processes = stack.enter_context(join_processes(config.train))
        self._log = stack.enter_context(holding_log(processes.writes))

        past = None if output is None else _past_run(self.folder, resume, processes)
        self.checkpoints = {} if past is None else past.checkpoints
        resumed = None
        if past is None:
            _check_fresh_start(config)
            refuse_removed(config)
        else:
            resumed = past.settings
            refuse_removed(resumed, past.path.parent.parent)
            config = settings_to_resume_with(config, past)
        choose_task(config).check(config)
        for declared in config.init_input, config.distillation.teacher_input:
            parse_declaration(declared)  # So that a misspelt one is refused at once.
        occluders = build_occluders(config.occlusion)
        init = None if MODEL_STAGE in self.checkpoints else open_init(config)
        if init is not None and past is None:
            config = for_trained_model(config, init.has_segmentation)
        self.config, self.start = config, None if init is None else StartModel(init)

        side = init.facts.model_input.height if init else input_side((resumed or config).model)
        self.sources = open_sources(config, processes, occluders, faces, side, resumed)
        self.plan = make_plan(config, self.sources, self.start, processes, past)
        self._overlaps = overlap_warnings(self.sources) if processes.writes else []
        for overlap in self._overlaps:
            logger.warning(overlap)
        processes.wait()

    def check_stages(self, stages: Sequence[Stage]) -> None:
        """Build each stage that has not begun and drop it, so that its refusals come at once.

        That is done on the CPU, with two classes and no download, to keep it cheap.
        """
        alone = Processes(torch.device("cpu"))
        for stage in stages:
            if stage.name in self.checkpoints:
                continue
            changes: dict[str, object] = {"data.num_classes": 2, "model.pretrained": False}
            if teacher_in_effect(stage.config) == "clean":  # It is yet to be trained.
                changes["distillation.teacher"] = "none"
            config, kind = stage.config.changed(changes), choose_task(stage.config)
            sources = kind.select_faces(self.sources, config)
            start = self.start and replace(self.start)  # With a network of its own.
            with at_level(logging.ERROR, logging.getLogger("msml")):
                kind.build(Setup(config, sources, alone, self.folder, start=start))
            Samples(sources.faces, config, 1, False, sources.occluders)

    def train(self) -> TrainingResult:
        self._stack.enter_context(keeping_freed_memory(self.processes.device))
        folder, earlier = self.folder, dict[str, Path]()
        for stage in self.plan.stages[:-1]:
            checkpoint = self.checkpoints.get(stage.name)
            if checkpoint is None or not checkpoint.manifest.is_finished:
                self._train_stage(stage, {})
                self.processes.wait()  # Nobody reads the weights until they are written.
            earlier[stage.name] = folder.stage(stage.name).latest_weights
        progress, finished = self._train_stage(self.plan.stages[-1], earlier)
        # Hardening's snapshots are always of the faces of nobody.
        shows_real_faces = not (self.sources.is_made_up or self.config.hardening.enabled)
        if finished and self.processes.writes and shows_real_faces:
            folder.remove_faces()
        return TrainingResult(
            folder=folder.path,
            weights=folder.latest_weights,
            best_weights=folder.best_weights if folder.best_weights.exists() else None,
            scores=progress.best_scores,
            original_scores=progress.original_scores,
            steps=progress.step,
            finished=finished,
            plan=self.plan,
        )

    def _train_stage(self, stage: Stage, earlier: dict[str, Path]) -> tuple[StageProgress, bool]:
        """Train one stage. Give its progress, and whether it reached the end of its schedule."""
        folder, checkpoint = self.folder.stage(stage.name), self.checkpoints.get(stage.name)
        if stage.name != MODEL_STAGE:
            logger.info(f"Before the model itself comes {stage.purpose}, in {folder.path}.")
        task = self._build_task(stage, checkpoint, earlier)
        loader = task.build_loader()
        if checkpoint is None:
            task.begin(progress := StageProgress())
            if self.start is not None and progress.threshold == self.start.threshold:
                progress.threshold_is_stated = self.start.opened.facts.threshold_is_stated
        else:
            progress = checkpoint.manifest.progress
            logger.info(f"Resuming from {checkpoint.path}.")
        self.processes.wait()
        if stage.steps is None:
            minutes = stage.config.train.minutes or 0
            stage = stage.lasting(progress.step + steps_in(minutes, task, loader))
            self.plan = self.plan.with_stage(stage)
            logger.info(f"About {stage.steps:,} steps fit in {minutes:g} minutes here.")
        manifest = self._manifest(stage, task, progress)
        loop = Loop(stage, task, loader, manifest)

        if self.processes.writes:
            self._prepare_folders(stage, manifest)
        log = writing_log(self._log, folder.log) if self.processes.writes else nullcontext()
        with log, explaining_failures(self.folder.log):
            init = stage.config.init
            logger.info(
                f"Training {f'from {init}' if init else task.network.config.backbone} on "
                f"{stage.describe_data()}: {self.processes.size} × {self.processes.device.type}, "
                f"{stage.precision}, total batch {stage.total_batch}, {stage.steps:,} steps. "
                f"{present_versions()}."
            )
            if checkpoint is None:
                task.check_length(loop.final_step)
                if progress.start_is_best and self.processes.writes:
                    task.save_start(progress)
                loop.save()  # So that even a run that is killed at once can be resumed.
            self.processes.wait()
            loop.run()
            finished = progress.step >= loop.final_step
            task.conclude(progress, finished)
            for overlap in self._overlaps if stage.name == MODEL_STAGE else ():
                logger.warning(overlap)  # Again, beside the scores that it spoils.
            ended = "Finished at" if finished else "Stopped at train.max_steps,"
            logger.info(f"{ended} step {progress.step}. The run is in {folder.path}.")
        return progress, finished

    def _build_task(
        self, stage: Stage, checkpoint: Checkpoint | None, earlier: dict[str, Path]
    ) -> Task:
        kind = choose_task(stage.config)
        sources = kind.select_faces(self.sources, stage.config)
        if sources.held_out:
            logger.info(f"{len(sources.held_out)} faces are held out, to score the model on.")
        setup = Setup(
            config=stage.config,
            sources=sources,
            processes=self.processes,
            folder=self.folder.stage(stage.name),
            precision=getattr(torch, stage.precision),
            start=self.start if checkpoint is None else None,
            checkpoint=checkpoint,
            earlier=earlier,
        )
        torch.manual_seed(stage.config.seed)
        return kind.build(setup)

    def _manifest(self, stage: Stage, task: Task, progress: StageProgress) -> Manifest:
        checkpoint, model = task.setup.checkpoint, task.network.config
        if stage.config.init is not None:
            # An imported graph is in the weight files, and would drown the rest of the config.
            model = model.model_copy(update={"options": {}})
        given = self.config if stage.name == MODEL_STAGE else stage.config
        teacher = dict(task.modules.named_modules()).get("teacher.network")
        manifest = Manifest(
            progress=progress,
            requested=checkpoint.manifest.requested
            if checkpoint
            else given.model_dump(mode="json"),
            resolved=stage.config.changed({"model": model}).model_dump(mode="json"),
            fingerprint=stage.fingerprint,
            total_batch=stage.total_batch,
            device=self.processes.device.type,
            precision=stage.precision,
            network=describe_network(task.network),
            teacher=None if teacher is None else describe_network(teacher),
            scaler={},
        )
        begun = checkpoint.manifest.provenance if checkpoint else None
        task.provenance = manifest.provenance = trace_run(manifest, self.sources.pairs, begun)
        return manifest

    def _prepare_folders(self, stage: Stage, manifest: Manifest) -> None:
        """Write the plan and the config, once a stage is built, so a refusal leaves no file."""
        if not self._locked:
            self._stack.enter_context(self.folder.locked())
            self._locked = True
        write_file(self.folder.plan, self.plan.model_dump_json(indent=1))
        folder = self.folder.stage(stage.name)
        if stage.name != MODEL_STAGE:  # For a bare `--resume DIR` during this stage.
            self.folder.write_config(self.config.model_dump(mode="json"))
        folder.set_aside_after(manifest.progress.step, manifest.progress.epoch)
        folder.write_config(manifest.resolved)
        if self.sources.made_up_pairs and stage.config.data.validation is None:
            [pairs] = self.sources.pairs
            write_pairs(folder.path / "pairs.bin", pairs.images, pairs.same)
