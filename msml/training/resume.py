"""Whether a run may go on under the settings given, and at what batch size."""

import logging
from typing import Any

from msml.config import Config
from msml.errors import MSMLError
from msml.training.checkpoints import Checkpoint

logger = logging.getLogger(__name__)

_MAY_CHANGE = {
    "data": {"root", "num_classes", "validation", "workers", "skip_damaged"},
    "head": {"partial_fc"},
    "train": {
        *("epochs", "max_steps", "batch_size", "accumulate", "device", "precision", "compile"),
        *("log_every", "validate_every", "checkpoint_every", "keep_checkpoints", "timeout"),
    },
}


def keep_earlier_design(config: Config, checkpoint: Checkpoint) -> Config:
    """The lite recipes once had no pretraining. A run from then goes on under the same command."""
    if "pretraining" in checkpoint.record.requested or not config.pretraining.length:
        return config
    logger.warning(
        f"{checkpoint.path} is older than pretraining, so the run keeps its own segmentation "
        "branch, masking operators and consensus loss."
    )
    began = Config.model_validate(checkpoint.record.requested)
    branches = {"segmentation": began.model.segmentation, "masking": began.model.masking}
    model = config.model.model_copy(update=branches)
    return config.model_copy(
        update={"model": model, "consensus": began.consensus, "pretraining": began.pretraining}
    )


def check_settings(config: Config, checkpoint: Checkpoint) -> None:
    """Refuse a change that would make the rest of the run disagree with its beginning."""
    record = checkpoint.record
    # Through the schema, so that settings added since then take their defaults.
    requested, resolved = (Config.model_validate(c) for c in (record.requested, record.resolved))
    given, first, used = (
        _flatten(c.model_dump(exclude=_MAY_CHANGE)) for c in (config, requested, resolved)
    )
    if config.init is None:
        del given["init"]  # The checkpoint holds all that came from that model.
    changes = [
        f"{key} was {used.get(key)!r} and is now {value!r}"
        for key, value in given.items()
        if value not in (first.get(key), used.get(key))
    ]
    if changes:
        raise MSMLError(
            f"Cannot resume {checkpoint.path}: {'; '.join(changes)}. Set that back, leave out "
            "--config to use the run's own settings, or start a new run from it with --init."
        )
    if config.train.epochs != resolved.train.epochs:
        logger.warning(
            f"train.epochs was {resolved.train.epochs}. From here on, the learning rates are those "
            f"of a schedule of {config.train.epochs} epochs."
        )


def check_data(checkpoint: Checkpoint, num_classes: int | None, fingerprint: str) -> None:
    shards = checkpoint.record.shards
    if shards and shards[-1][1] != num_classes:
        raise MSMLError(
            f"{checkpoint.path} has {shards[-1][1]} class centres, and this run {num_classes} "
            "classes. To fine-tune on other people, use --init instead of --resume."
        )
    if fingerprint != checkpoint.record.fingerprint:
        raise MSMLError(
            f"The data changed since {checkpoint.path} was saved: its images or labels differ. "
            "Resume on the same set, or fine-tune on this one with --init."
        )


def keep_total_batch(total: int, batch_size: int, processes: int) -> tuple[int, int]:
    """A batch size of at most `batch_size`, and the accumulation, that come closest to `total`."""
    each, remainder = divmod(total, processes)
    smallest = max(2, min(each, batch_size) // 2)
    for size in range(batch_size, smallest - 1, -1) if not remainder else ():
        if each % size == 0:
            return size, each // size
    accumulate = -(-total // (batch_size * processes))
    size = max(2, round(total / (accumulate * processes)))
    new_total = size * accumulate * processes
    logger.warning(
        f"The total batch of {total} cannot be kept on {processes} processes. It is now "
        f"{new_total}, and the learning rates scale by {new_total / total:.3f}. The schedule and "
        "the place in the epoch stay as they were."
    )
    return size, accumulate


def _flatten(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in values.items():
        if isinstance(value, dict) and key not in ("mix", "options", "synthetic"):
            flat.update(_flatten(value, f"{prefix}{key}."))
        else:
            # The mix's order decides which occluder a random number picks.
            flat[prefix + key] = list(value.items()) if key == "mix" else value
    return flat
