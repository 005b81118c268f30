"""Resuming: finding a stopped run, which settings may change, and a run's provenance."""

import hashlib
import json
import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from pydantic_core import to_jsonable_python

from msml.config import Config
from msml.config.fine_tuning import FINE_TUNING_KEYS
from msml.config.reading import read_yaml
from msml.config.section import parse_section
from msml.data.faces import spread
from msml.data.pairs import PairSet
from msml.errors import MSMLError
from msml.files import read_text
from msml.models.files.formats import find_model_file
from msml.plugins import is_plugin
from msml.provenance import Provenance
from msml.training.storage.checkpoints import Checkpoint, Manifest
from msml.training.storage.run_folder import MODEL_STAGE, RunFolder, find_checkpoint

logger = logging.getLogger(__name__)

_LENGTH = {"train.epochs", "train.steps", "train.minutes"}
_MAY_CHANGE = {
    *_LENGTH,
    *(f"data.{key}" for key in ("root", "num_classes", "validation", "workers", "skip_damaged")),
    *("data.check_alignment", "data.detector", "hardening.real"),
    *(f"train.{key}" for key in ("max_steps", "batch_size", "accumulate", "timeout")),
    *(f"train.{key}" for key in ("device", "precision", "compile", "deterministic", "keep_epochs")),
    *(f"train.{key}_every" for key in ("log", "validate", "checkpoint")),
    *("train.keep_checkpoints", "head.partial_fc", "needs_init", "trusted_backbones"),
}
# A user may change these, but a newer recipe may not. The pair files decide what is held out.
_SHAPE_THE_RUN = {*_LENGTH, "data.validation", "train.batch_size", "train.accumulate"}
# Runs that differ only in these train alike. What was read from the paths counts in their place.
_INCIDENTAL = {
    *("seed", "format_version", "needs_init", "trusted_backbones"),
    *(f"data.{key}" for key in ("root", "synthetic", "workers", "detector", "skip_covered")),
    *(f"train.{key}" for key in ("max_steps", "timeout", "device", "compile", "deterministic")),
    *(f"train.{key}" for key in ("log_every", "checkpoint_every")),
    *("train.keep_checkpoints", "train.keep_epochs"),
}


class _StoredPlan(NamedTuple):
    """What a resume reads from `plan.json`. The defaults are for a checkpoint that has none."""

    recipe: str | None = None
    stated: tuple[str, ...] = ()
    tasks: dict[str, str] | None = None


@dataclass(frozen=True)
class PastRun:
    """What a stopped run has left."""

    path: Path
    """Its latest checkpoint."""
    checkpoints: dict[str, Checkpoint]
    """For each stage that has begun."""
    requested: dict[str, Any]
    """The config as the user gave it."""
    resolved: dict[str, Any]
    """The same, as the model's own stage last trained with it."""
    plan: _StoredPlan

    @property
    def settings(self) -> Config:
        """The run's config, with the number of classes that its stages began with."""
        begun = next(iter(self.checkpoints.values())).manifest.resolved["data"]
        settings = parse_section(Config, self.resolved, str(self.path))
        return settings.changed({"data.num_classes": begun.get("num_classes")})


def find_past_run(resume: Path, output: RunFolder) -> PastRun:
    """The run that `resume` names. If that lies outside `output`, `output` must be unused."""
    checkpoints, plan = {}, _StoredPlan()
    in_place = resume.resolve() == output.path.resolve()
    if not (in_place and output.has_begun and not output.has_checkpoint):
        checkpoints[MODEL_STAGE] = own = Checkpoint(find_checkpoint(resume))
        in_place = own.path.resolve().parent == output.checkpoints.resolve()
    if in_place:
        plan = _read_plan(output.plan)
        for name, folder in output.stages.items():
            if name != MODEL_STAGE and folder.has_checkpoint:
                checkpoints[name] = Checkpoint(find_checkpoint(folder.path))
    else:
        output.check_unused()
    for checkpoint in checkpoints.values():
        checkpoint.check_whole()
    if MODEL_STAGE in checkpoints:
        return PastRun(own.path, checkpoints, own.manifest.requested, own.manifest.resolved, plan)
    given = read_yaml(output.config)
    return PastRun([*checkpoints.values()][-1].path, checkpoints, given, given, plan)


def _read_plan(path: Path) -> _StoredPlan:
    if not path.exists():
        return _StoredPlan()
    try:
        plan = json.loads(read_text(path))
        if plan["format_version"] != 1:
            raise MSMLError(f"{path} is in a newer plan format. Upgrade MSML.")
        tasks = {stage["name"]: stage["task"] for stage in plan["stages"]}
        return _StoredPlan(plan["recipe"], tuple(plan["stated"]), tasks)
    except (ValueError, KeyError, TypeError):
        raise MSMLError(
            f"Cannot resume: {path} is damaged. Delete it, and the checkpoints alone are used."
        ) from None


def settings_to_resume_with(config: Config, past: PastRun) -> Config:
    """`config` as the stopped run goes on with it, or a refusal that names what has changed."""
    if past.requested.get("init") is not None:
        first = _flat(past.requested, past.path)
        config = config.with_defaults({key: first[key] for key in FINE_TUNING_KEYS})
    config = _with_own_design(config, past)
    if config.init is None:  # Where the model has begun, its checkpoint holds all of that one.
        config = config.changed({key: past.resolved.get(key) for key in ("init", "init_input")})
    check_settings(config, past.path, past.requested, past.resolved)
    return config


def _with_own_design(config: Config, past: PastRun) -> Config:
    """`config` with the values that the run took from its recipe, which may have changed since."""
    if config.origin.recipe is None or past.plan.recipe not in (None, config.origin.recipe):
        return config
    first, used = _flat(past.requested, past.path), _flat(past.resolved, past.path)
    first |= {key: used[key] for key in _LENGTH}
    stated = {*config.stated_keys(), *past.plan.stated, "init", *(_MAY_CHANGE - _SHAPE_THE_RUN)}
    if _LENGTH & stated:
        stated |= _LENGTH - {"train.epochs"}
    own = {
        key: first[key]
        for key, value in config.flat().items()
        if key not in stated and not _same(key, value, first[key]) and not _imports(first[key])
    }
    if own:
        logger.warning(
            f"The run began with other settings than the recipe '{config.origin.recipe}' now "
            f"has, and keeps its own: {', '.join(own)}."
        )
    return config.changed(own)


def _imports(value: Any) -> bool:
    """Whether a setting names a user's code, which a checkpoint may never import by itself."""
    names = value if isinstance(value, dict) else [value]
    return any(isinstance(name, str) and is_plugin(name) for name in names)


def check_settings(
    config: Config, path: Path, requested: dict[str, Any], resolved: dict[str, Any]
) -> None:
    """Refuse a change that would make the rest of the run disagree with its beginning."""
    first, used = _flat(requested, path), _flat(resolved, path)
    changes = [
        f"{key} was {used[key]!r} and is now {value!r}"
        for key, value in config.flat().items()
        if not (key in _MAY_CHANGE or _same(key, value, first[key]) or _same(key, value, used[key]))
    ]
    if changes:
        raise MSMLError(
            f"Cannot resume {path}: {'; '.join(changes)}. Set that back, leave out "
            "--config to use the run's own settings, or start a new run from it with --init."
        )


def _flat(settings: dict[str, Any], path: Path) -> dict[str, Any]:
    # Through the schema, so that settings added since then take their defaults.
    return parse_section(Config, settings, str(path)).flat()


def _same(key: str, one: Any, other: Any) -> bool:
    # The mix's order decides which occluder a random number picks.
    return one == other and (key != "occlusion.mix" or list(one) == list(other))


def trace_run(manifest: Manifest, pairs: Sequence[PairSet], begun: Provenance | None) -> Provenance:
    """The provenance of a stage's weights. It names no path, since weights get passed on."""
    config, past = Config.model_validate(manifest.resolved), begun or Provenance()
    settings = {key: value for key, value in config.flat().items() if key not in _INCIDENTAL}
    models = {"init": config.init, "distillation.teacher": config.distillation.teacher_file}
    for key, model in models.items():
        if model:  # On resuming, the file may be gone or changed.
            settings[key] = past.settings.get(key, _digest(model))
        if model and not begun:
            with suppress(MSMLError):  # A teacher that is never used need not exist.
                settings[key] = _digest(find_model_file(model).read_bytes())
    settings |= {
        key: settings[key] and _digest(json.dumps(settings[key], sort_keys=True))
        for key in ("occlusion.options", "hardening.real")
    }
    samples = [
        (each.same.tobytes(), [bytes(each.images[i]) for i in spread(len(each.images), 64)])
        for each in pairs
    ]
    settings |= {
        "data": _digest(manifest.fingerprint),
        "data.validation": sorted(_digest(flags + b"".join(images)) for flags, images in samples),
        "train.precision": manifest.precision,
        "total_batch": manifest.total_batch,
    }
    plain = to_jsonable_python(settings)
    return past.model_copy(update={"seed": config.seed}).continued(manifest.progress.step, plain)


def _digest(content: str | bytes) -> str:
    data = content.encode() if isinstance(content, str) else content
    return hashlib.sha256(data).hexdigest()[:12]


def check_data(checkpoint: Checkpoint, num_classes: int | None, fingerprint: str) -> None:
    """Refuse data that differs from what `checkpoint` was trained on."""
    shards = checkpoint.manifest.shards
    if shards and shards[-1][1] != num_classes:
        raise MSMLError(
            f"{checkpoint.path} has {shards[-1][1]} class centres, and this run {num_classes} "
            "classes. To fine-tune on other people, use --init instead of --resume."
        )
    if fingerprint != checkpoint.manifest.fingerprint:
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
