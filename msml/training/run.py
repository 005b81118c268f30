"""Setting a run up, anew or from a checkpoint, and seeing it through."""

import logging
import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from msml.config import Config
from msml.data.loader import Loader
from msml.data.pairs import write_pairs
from msml.data.samples import build_occluders
from msml.errors import MSMLError
from msml.inference import Recognizer
from msml.inference.runner import export_size
from msml.models import Network
from msml.models.formats import naming
from msml.models.loading import LoadedModel, load_model
from msml.models.weights import describe_network, rebuild_network
from msml.training.checkpoints import Checkpoint, Progress, Record, list_checkpoints
from msml.training.distributed import Processes, join_processes, was_restarted
from msml.training.faults import explaining_failures
from msml.training.head import build_margin
from msml.training.learner import Learner
from msml.training.logs import logging_to
from msml.training.loop import Loop
from msml.training.resume import check_data, check_settings, keep_total_batch
from msml.training.run_folder import RunFolder, find_checkpoint
from msml.training.sources import Sources, open_sources
from msml.training.state import NETWORK, TEACHER, live_state
from msml.training.student import build_student
from msml.training.teacher import OnnxTeacher, Teacher, build_teacher
from msml.training.validation import Validator, fitted_threshold, table

logger = logging.getLogger(__name__)

_MOST_WORKERS = 8


def train(config: Config, output: str | Path, *, resume: str | Path | None = None) -> None:
    """Train into the run folder `output`. `resume` is a run folder or one of its checkpoints."""
    folder = RunFolder(Path(output))
    build_margin(config.head)
    build_occluders(config.occlusion)
    if resume is None and was_restarted() and list_checkpoints(folder.checkpoints):
        resume = folder.path
    if resume is None and config.init is None and config.distillation.teacher == "init":
        raise MSMLError("This config teaches from a trained recogniser. Name it: --init MODEL.")
    with ExitStack() as stack:
        stack.enter_context(explaining_failures())
        processes = stack.enter_context(join_processes(config.train))
        checkpoint = None if resume is None else Checkpoint(find_checkpoint(Path(resume)))
        if checkpoint is None or checkpoint.path.resolve().parent != folder.checkpoints.resolve():
            folder.check_unused()
        start_log = stack.enter_context(logging_to(processes.writes))
        loop = _set_up(config, folder, checkpoint, processes)
        # Only now is anything written, so that a refused run leaves no trace.
        if processes.writes:
            stack.enter_context(folder.locked())
            start_log(folder.path / "train.log")
        with explaining_failures():
            _run(loop, fresh=checkpoint is None)


def _set_up(
    requested: Config, folder: RunFolder, checkpoint: Checkpoint | None, processes: Processes
) -> Loop:
    config = requested.model_copy(deep=True)
    if checkpoint is not None:
        check_settings(requested, checkpoint)
        config.init = checkpoint.record.resolved["init"]
        config.train.batch_size, config.train.accumulate = keep_total_batch(
            checkpoint.record.total_batch, config.train.batch_size, processes.size
        )
    sources = open_sources(config, processes)
    config.data.num_classes = sources.num_classes
    fingerprint = sources.faces.fingerprint()
    if len(set(processes.gather(fingerprint))) > 1:
        raise MSMLError(f"{config.data.root} differs between the hosts. Give all the same data.")
    if checkpoint is not None:
        check_data(checkpoint, sources.num_classes, fingerprint)

    torch.manual_seed(config.seed)
    original = None
    if checkpoint is None and config.init is not None:
        original = load_model(config.init, backbone=config.model.backbone)
    network, teacher = _networks(config, original, checkpoint)
    # An imported graph is in the weight files, and would drown the rest of the config.
    imported: dict[str, Any] = {} if config.init is None else {"options": {}}
    config.model = network.config.model_copy(update=imported)
    loader = _loader(config, sources, network, processes)
    learner = Learner(config, network, teacher, processes)
    record = Record(
        progress=Progress() if checkpoint is None else checkpoint.record.progress,
        requested=checkpoint.record.requested if checkpoint else requested.model_dump(mode="json"),
        resolved=config.model_dump(mode="json"),
        fingerprint=fingerprint,
        total_batch=loader.sampler.total_batch,
        network=describe_network(network),
        teacher=describe_network(teacher.network) if isinstance(teacher, Teacher) else None,
        scaler={},
    )
    gallery = teacher.recognizer if teacher is not None and learner.head is None else None
    validator = Validator(sources, processes, gallery)
    if checkpoint is not None:
        _restore(learner, checkpoint)
    elif original is not None:
        _score_original(original, validator, record.progress, learner)
    return Loop(learner, loader, validator, folder, record)


def _networks(
    config: Config, original: LoadedModel | None, checkpoint: Checkpoint | None
) -> tuple[Network, Teacher | OnnxTeacher | None]:
    if checkpoint is None:
        start = None if original is None else original.network
        network = build_student(config, start)
        return network, build_teacher(config, network, start)
    record, backbone = checkpoint.record, config.model.backbone

    def rebuild(description: dict[str, Any], prefix: str) -> Network:
        tensors = checkpoint.tensors(prefix)
        with naming(checkpoint.path):
            return rebuild_network(description, tensors, backbone=backbone)

    network = rebuild(record.network, NETWORK)
    if record.teacher is None:
        return network, build_teacher(config, network, None)
    return network, Teacher(rebuild(record.teacher, TEACHER))


def _loader(config: Config, sources: Sources, network: Network, processes: Processes) -> Loader:
    if config.data.workers is None:
        config = config.model_copy(deep=True)
        cores = (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        config.data.workers = min(_MOST_WORKERS, cores) if processes.device.type == "cuda" else 0
    side = export_size(network.backbone.input.size)
    return Loader(sources.faces, config, side=side, rank=processes.rank, processes=processes.size)


def _restore(learner: Learner, checkpoint: Checkpoint) -> None:
    checkpoint.restore(live_state(learner))
    learner.statistics.remember()
    if checkpoint.record.scaler:
        learner.updater.scaler.load_state_dict(checkpoint.record.scaler)
    logger.info(f"Resuming from {checkpoint.path}.")


def _score_original(
    original: LoadedModel, validator: Validator, progress: Progress, learner: Learner
) -> None:
    model = Recognizer(original.network.to(learner.processes.device))
    progress.original_scores = validator.score(model, original.threshold)
    if learner.head is None:
        fitted = fitted_threshold(progress.original_scores)
        progress.threshold = fitted if original.threshold is None else original.threshold


def _run(loop: Loop, fresh: bool) -> None:
    learner, progress, folder = loop.learner, loop.progress, loop.folder
    config, processes = learner.config, learner.processes
    if processes.writes:
        folder.set_aside_after(progress.step)
        folder.write_config(config)
        for pairs in loop.validator.pairs if fresh and config.data.root is None else ():
            if config.data.validation is None:
                write_pairs(folder.path / "pairs.bin", pairs.images, pairs.same)
    precision = str(learner.precision).removeprefix("torch.")
    people = "" if config.data.num_classes is None else f" of {config.data.num_classes:,} people"
    logger.info(
        f"Training {config.model.backbone} on {loop.sampler.count:,} faces{people}, "
        f"{'with' if config.occlusion.enabled else 'without'} occlusion: "
        f"{processes.size} × {processes.device.type}, {precision}, "
        f"total batch {loop.sampler.total_batch}, {loop.final_step:,} steps."
    )
    if not loop.validator.images:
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
        if learner.head is None and progress.threshold is not None:
            note = f", with accepts at the original's cosine threshold of {progress.threshold:.3f}"
        columns = before | {"after" if before else "best": progress.best_scores}
        logger.info(f"The best model, {folder.best_weights}{note}:\n{table(columns)}")
    if progress.step < loop.final_step:
        logger.info(f"Stopped at train.max_steps, step {progress.step}. Saved in {folder.path}.")
    else:
        logger.info(f"Finished at step {progress.step}. The run is in {folder.path}.")
