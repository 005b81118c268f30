"""Putting a run together from its config, anew or from a checkpoint."""

import logging
import os
from typing import Any

import torch

from msml.config import Config
from msml.data.loader import Loader
from msml.errors import MSMLError
from msml.inference import Recognizer
from msml.inference.runner import export_size
from msml.models import Network
from msml.models.formats import naming
from msml.models.loading import LoadedModel, load_model
from msml.models.weights import describe_network, rebuild_network
from msml.training.checkpoints import Checkpoint, Progress, Record
from msml.training.distributed import Processes
from msml.training.learner import Learner
from msml.training.loop import Loop
from msml.training.optim import fit_rates
from msml.training.resume import check_data, keep_total_batch
from msml.training.run_folder import RunFolder
from msml.training.sources import Sources, open_sources
from msml.training.stages import Prepared
from msml.training.state import NETWORK, TEACHER, live_state
from msml.training.student import build_student, permitted_backbone
from msml.training.teacher import OnnxTeacher, Teacher, build_teacher
from msml.training.validation import Validator, fitted_threshold

logger = logging.getLogger(__name__)

_MOST_WORKERS = 8


def assemble_loop(
    requested: Config,
    folder: RunFolder,
    checkpoint: Checkpoint | None,
    processes: Processes,
    prepared: Prepared,
) -> Loop:
    """Check everything and build the parts. Nothing is written, so a refusal leaves no trace."""
    config = requested.model_copy(deep=True)
    if checkpoint is not None:
        resolved = Config.model_validate(checkpoint.record.resolved)
        config.init = resolved.init
        for name in ("lr", "masking_lr", "fit_lr_to_backbone"):
            setattr(config.train, name, getattr(resolved.train, name))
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
        original = load_model(config.init, backbone=permitted_backbone(config))
        if config.train.fit_lr_to_backbone:
            factor = fit_rates(config.train, original.network.backbone)
            logger.info(f"To suit this backbone, its learning rate is multiplied by {factor:g}.")
    network, teacher = _networks(config, original, checkpoint, prepared)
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
        # After a trial, the checkpoint's branch is unfinished.
        _take_pretrained_branch(config, network, prepared)
    elif original is not None:
        _score_original(original, validator, record.progress, learner)
    return Loop(learner, loader, validator, folder, record)


def _networks(
    config: Config, original: LoadedModel | None, checkpoint: Checkpoint | None, prepared: Prepared
) -> tuple[Network, Teacher | OnnxTeacher | None]:
    if checkpoint is None:
        start = None if original is None else original.network
        network = build_student(config, start)
        _take_pretrained_branch(config, network, prepared)
        return network, build_teacher(config, network, start, prepared.teacher)
    record, backbone = checkpoint.record, permitted_backbone(config)

    def rebuild(description: dict[str, Any], prefix: str) -> Network:
        tensors = checkpoint.tensors(prefix)
        with naming(checkpoint.path):
            return rebuild_network(description, tensors, backbone=backbone)

    network = rebuild(record.network, NETWORK)
    if record.teacher is None or prepared.teacher is not None:
        return network, build_teacher(config, network, None, prepared.teacher)
    return network, Teacher(rebuild(record.teacher, TEACHER))


def _take_pretrained_branch(config: Config, network: Network, prepared: Prepared) -> None:
    if prepared.segmentation is not None:
        backbone = permitted_backbone(config)
        branch = load_model(prepared.segmentation, backbone=backbone).network.segmentation
        assert branch is not None and network.segmentation is not None
        network.segmentation.load_state_dict(branch.state_dict())


def _loader(config: Config, sources: Sources, network: Network, processes: Processes) -> Loader:
    if config.data.workers is None:
        config = config.model_copy(deep=True)
        cores = (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        config.data.workers = min(_MOST_WORKERS, cores) if processes.device.type == "cuda" else 0
    side = export_size(network.backbone.input.size)
    return Loader(sources.faces, config, side=side, rank=processes.rank, processes=processes.size)


def _restore(learner: Learner, checkpoint: Checkpoint) -> None:
    state = live_state(learner)
    # The teacher came with its weights, which are newer than these if it was unfinished.
    state.common = {name: t for name, t in state.common.items() if not name.startswith(TEACHER)}
    checkpoint.restore(state)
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
