"""Seeing a run through, from its first checks to its closing table."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from msml.config import Config
from msml.data.pairs import write_pairs
from msml.data.samples import build_occluders
from msml.errors import MSMLError
from msml.training.acceleration import keep_freed_memory
from msml.training.assembly import assemble_loop
from msml.training.checkpoints import Checkpoint
from msml.training.distributed import Processes, join_processes, was_restarted
from msml.training.faults import explaining_failures
from msml.training.head import build_margin
from msml.training.logs import logging_to
from msml.training.loop import Loop
from msml.training.resume import check_settings, keep_earlier_design
from msml.training.run_folder import RunFolder, find_checkpoint
from msml.training.stages import Prepared, Stage, earlier_stages
from msml.training.validation import table

logger = logging.getLogger(__name__)


def train(config: Config, output: str | Path, *, resume: str | Path | None = None) -> None:
    """Train into the run folder `output`. `resume` is a run folder or one of its checkpoints."""
    folder = RunFolder(Path(output))
    build_margin(config.head)
    build_occluders(config.occlusion)
    if resume is None and was_restarted() and folder.has_begun:
        resume = folder.path
    if resume is None and config.init is None and config.distillation.teacher == "init":
        raise MSMLError("This config teaches from a trained recogniser. Name it: --init MODEL.")
    with explaining_failures(), join_processes(config.train) as processes:
        if processes.device.type == "cpu":
            keep_freed_memory()
        if resume is not None:
            config = keep_earlier_design(config, _latest_checkpoint(folder, resume))
        checkpoint = _checkpoint_to_resume(config, folder, resume)
        init = config.init if checkpoint is None else checkpoint.record.resolved["init"]
        prepared = {}
        for name, stage in earlier_stages(config, init, folder).items():
            # A checkpoint that goes on in another folder holds all that the stages made.
            if checkpoint is None or stage.folder.has_checkpoint:
                _train_stage(stage, config, folder, processes, resuming=resume is not None)
                prepared[name] = stage.folder.latest_weights
        _train(config, folder, checkpoint, processes, Prepared(**prepared))


def _stopped_in_a_stage(folder: RunFolder, resume: str | Path) -> bool:
    is_this_run = Path(resume).resolve() == folder.path.resolve()
    return is_this_run and folder.has_begun and not folder.has_checkpoint


def _latest_checkpoint(folder: RunFolder, resume: str | Path) -> Checkpoint:
    if _stopped_in_a_stage(folder, resume):
        resume = next(stage.path for stage in reversed(folder.stages) if stage.has_checkpoint)
    return Checkpoint(find_checkpoint(Path(resume)))


def _checkpoint_to_resume(
    config: Config, folder: RunFolder, resume: str | Path | None
) -> Checkpoint | None:
    if resume is None:
        folder.check_unused()
        return None
    if _stopped_in_a_stage(folder, resume):
        return None
    checkpoint = Checkpoint(find_checkpoint(Path(resume)))
    check_settings(config, checkpoint)
    if checkpoint.path.resolve().parent != folder.checkpoints.resolve():
        folder.check_unused()
    return checkpoint


def _train_stage(
    stage: Stage, config: Config, folder: RunFolder, processes: Processes, resuming: bool
) -> None:
    inner = stage.folder
    resume = inner.path if resuming and inner.has_checkpoint else None
    checkpoint = _checkpoint_to_resume(stage.config, inner, resume)
    if processes.writes:
        logger.info(f"Before the model itself comes {stage.purpose}, in {inner.path}.")

    def mark_outer_folder() -> None:
        with folder.locked():
            folder.write_config(config)  # For a bare `--resume DIR` during this stage.

    _train(stage.config, inner, checkpoint, processes, Prepared(), on_start=mark_outer_folder)
    processes.gather(None)  # The others must not read the weights before they are written.


def _train(
    config: Config,
    folder: RunFolder,
    checkpoint: Checkpoint | None,
    processes: Processes,
    prepared: Prepared,
    on_start: Callable[[], None] = lambda: None,
) -> None:
    with ExitStack() as stack:
        start_log = stack.enter_context(logging_to(processes.writes))
        stack.enter_context(explaining_failures())  # Inside the log, which then gets the cause.
        loop = assemble_loop(config, folder, checkpoint, processes, prepared)
        if processes.writes:
            stack.enter_context(folder.locked())
            start_log(folder.path / "train.log")
            on_start()
        _run(loop, fresh=checkpoint is None)


def _run(loop: Loop, fresh: bool) -> None:
    learner, progress, folder = loop.learner, loop.progress, loop.folder
    config, processes = learner.config, learner.processes
    if processes.writes:
        folder.set_aside_after(progress.step)
        folder.write_config(config)
        if config.data.root is None and config.data.validation is None:
            for pairs in loop.validator.pairs:  # Of synthetic people, who exist nowhere else.
                write_pairs(folder.path / "pairs.bin", pairs.images, pairs.same)
    precision = str(learner.precision).removeprefix("torch.")
    people = "" if config.data.num_classes is None else f" of {config.data.num_classes:,} people"
    logger.info(
        f"Training {config.model.backbone} on {loop.sampler.count:,} faces{people}, "
        f"{'with' if config.occlusion.enabled else 'without'} occlusion: "
        f"{processes.size} × {processes.device.type}, {precision}, "
        f"total batch {loop.sampler.total_batch}, {loop.final_step:,} steps."
    )
    if not loop.validator.images and not config.train.segmentation_only:
        logger.warning(
            "There are no pair files, so there will be no scores, best model or threshold. "
            "Set data.validation; `msml-pack --holdout` makes a pair file."
        )
    if fresh:
        loop.save()  # So that even a run that is killed at once can be resumed.
    loop.run()
    if progress.best_scores:
        before = {"before": progress.original_scores} if progress.original_scores else {}
        note = ""
        if learner.head is None and loop.validator.pairs:
            note = f", with accepts at the original's cosine threshold of {progress.threshold:.3f}"
        columns = before | {"after" if before else "best": progress.best_scores}
        logger.info(f"The best model, {folder.best_weights}{note}:\n{table(columns)}")
    if progress.step < loop.final_step:
        logger.info(f"Stopped at train.max_steps, step {progress.step}. Saved in {folder.path}.")
    else:
        logger.info(f"Finished at step {progress.step}. The run is in {folder.path}.")
