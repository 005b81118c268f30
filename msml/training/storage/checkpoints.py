"""Checkpoints. Each is a folder that appears whole or not at all, and holds no pickle.

    checkpoint.json         the manifest: format version, settings, progress and loss scale
    state.safetensors       the student, the teacher, and the optimiser's state as `WEIGHT:KEY`
    head-NNN.safetensors    one process's class centres, with their optimiser's state

Randomness follows from the seed and the step, so none is stored.
"""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
import torch.distributed as dist
from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from msml.errors import MSMLError
from msml.losses import PartialFC
from msml.provenance import Provenance, Versions
from msml.training.optim import Updater
from msml.training.runtime.processes import Processes

# The prefixes of the student's and the teacher's tensors.
NETWORK = "objective.network."
TEACHER = "teacher.network."
_MANIFEST = "checkpoint.json"
_COMMON = "state.safetensors"

Scores = dict[str, dict[str, float | None]]
"""Validation figures, as in `scores["lfw/clean"]["accuracy"]`."""


@dataclass
class State:
    """A task's own tensors, under their names in a checkpoint. Copying into them restores it."""

    common: dict[str, Tensor]
    """The tensors that are the same in every process."""
    rows: dict[str, Tensor]
    """One row for each of `classes`: the centres, and the optimiser's state for them."""
    classes: range


def live_state(modules: nn.ModuleDict, updater: Updater, shard: PartialFC | None) -> State:
    common = dict(modules.state_dict())
    for name, parameter in modules.named_parameters():
        for key, value in updater.optimizer.state.get(parameter, {}).items():
            common[f"{name}:{key}"] = value

    per_class = [
        name
        for name, tensor in common.items()
        if name.partition(":")[0] in ("head.weight", "head.bias") and tensor.ndim
    ]
    rows = {name: common.pop(name) for name in per_class}
    if shard is None:
        return State(common, rows, range(len(rows.get("head.weight", ()))))
    if shard.sampled:
        rows = {f"head.weight:{key}": value for key, value in updater.row_state.items()}
        rows["head.weight"] = common.pop("head.centres")
    return State(common, rows, shard.classes)


class StageProgress(BaseModel):
    """How far a stage has come, and its best model so far."""

    step: int = 0
    epoch: int = 0
    offset: int = 0
    """The samples of this epoch that are already used."""
    samples: int = 0
    skipped_records: int = 0
    threshold: float | None = None
    threshold_is_stated: bool = False
    """Whether the threshold is that of an `--init` model whose maker or user chose it."""
    threshold_step: int | None = None
    """The step to whose weights the threshold was fitted, or None if it holds for the whole run."""
    best: float | None = None
    """The mean validation score of the best model."""
    best_step: int | None = None
    best_scores: Scores = {}
    start_is_best: bool = False
    """Whether the best is still the `--init` model, which no validation has matched."""
    original_scores: Scores = {}
    """The scores of the `--init` model."""
    notes: dict[str, Any] = {}
    """JSON values that the task keeps for itself."""


class Manifest(BaseModel):
    """The contents of `checkpoint.json`, which is all of a checkpoint but its tensors."""

    format_version: Literal[1] = 1
    progress: StageProgress
    requested: dict[str, Any]
    """The config as the user gave it."""
    resolved: dict[str, Any]
    """The same, with what was read from the data and from the `--init` model."""
    fingerprint: str
    total_batch: int
    device: str | None = None
    precision: str | None = None
    network: dict[str, Any]
    teacher: dict[str, Any] | None
    scaler: dict[str, Any]
    shards: list[tuple[int, int]] = []
    """The range of classes in each head file."""
    provenance: Provenance = Provenance(versions={0: Versions()})

    @property
    def is_finished(self) -> bool:
        """Whether the schedule that it was saved under is at its end."""
        train = self.resolved["train"]
        if train.get("steps") is not None:
            return self.progress.step >= train["steps"]
        return self.progress.epoch >= train["epochs"]


def list_checkpoints(folder: Path) -> list[Path]:
    """The checkpoints in `folder`, oldest first."""
    found = [path for path in folder.glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
    return sorted(found, key=checkpoint_step)


def checkpoint_step(path: Path) -> int:
    return int(path.name.removeprefix("step-"))


def is_checkpoint(path: Path) -> bool:
    return (path / _MANIFEST).exists() or (path / _COMMON).exists()


def save_checkpoint(
    folder: Path, manifest: Manifest, state: State, processes: Processes, sharded: bool, keep: int
) -> None:
    """Write a checkpoint, and remove all but the latest `keep`.

    Every process calls this. The first one writes, taking the others' shards one at a time.
    """
    spans = [(state.classes.start, state.classes.stop)] if state.rows else []
    if sharded:
        spans = processes.gather(spans[0])
    if not processes.writes:
        for name in sorted(state.rows) if sharded else []:
            dist.send(state.rows[name].cpu(), 0, processes.host_group)
        return
    path = folder / f"step-{manifest.progress.step:08d}"
    partial = folder / ".partial"
    try:
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        _write_tensors(partial / _COMMON, state.common)
        for rank, span in enumerate(spans):
            rows = _receive(state.rows, span, rank, processes) if rank else state.rows
            _write_tensors(partial / _shard_name(rank), rows)
        text = manifest.model_copy(update={"shards": spans}).model_dump_json(indent=1)
        (partial / _MANIFEST).write_text(text, encoding="utf-8")
        for file in partial.iterdir():
            shutil.copymode(partial / _MANIFEST, file)  # safetensors ignores the umask.
            with file.open("rb+") as written:
                os.fsync(written.fileno())
        if path.exists():
            _remove(path)
        partial.rename(path)
    except (OSError, SafetensorError) as error:
        raise MSMLError(
            f"Cannot write the checkpoint {path}: {getattr(error, 'strerror', None) or error}. "
            "Earlier ones are kept: make room, then resume."
        ) from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    # Step 0 holds no training, and only lets a run that is killed at once be resumed.
    found = list_checkpoints(folder)
    for old in found[:-1]:
        if old not in found[-keep:] or checkpoint_step(old) == 0:
            _remove(old)


class Checkpoint:
    """A stored checkpoint. A fault in reading it is an MSMLError that names an earlier one."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._reading(_MANIFEST) as file:
            self.manifest = Manifest.model_validate_json(file.read_bytes())

    def check_whole(self) -> None:
        """Refuse a missing or truncated file, without reading its tensors."""
        for name in [_COMMON, *map(_shard_name, range(len(self.manifest.shards)))]:
            with self._reading(name) as path, safe_open(path, "pt"):
                pass

    def tensors(self, prefix: str) -> dict[str, Tensor]:
        """The weights under `prefix`, without the optimiser's state."""
        with self._reading(_COMMON) as path, safe_open(path, "pt") as file:
            names = [name for name in file.keys() if name.startswith(prefix)]  # noqa: SIM118
            return {n.removeprefix(prefix): file.get_tensor(n) for n in names if ":" not in n}

    def restore(self, state: State, scaler: torch.amp.GradScaler, skip: tuple[str, ...]) -> None:
        """Fill `scaler`, and `state` but for the names that start with one of `skip`.

        The classes may be split among the processes otherwise than when they were saved.
        """
        if self.manifest.scaler:
            scaler.load_state_dict(self.manifest.scaler)
        with self._reading(_COMMON) as path, safe_open(path, "pt") as file:
            for name, tensor in state.common.items():
                if not name.startswith(skip):
                    _copy(tensor, file.get_tensor(name))
        own = state.classes
        for index, (start, stop) in enumerate(self.manifest.shards):
            low, high = max(start, own.start), min(stop, own.stop)
            with self._reading(_shard_name(index)) as path, safe_open(path, "pt") as file:
                for name, rows in state.rows.items() if low < high else ():
                    saved = file.get_slice(name)[low - start : high - start]
                    _copy(rows[low - own.start : high - own.start], saved)

    @contextmanager
    def _reading(self, name: str) -> Iterator[Path]:
        path = self.path / name
        try:
            yield path
        except (OSError, SafetensorError, ValueError) as error:
            if isinstance(error, ValidationError) and ("format_version",) in (
                detail["loc"] for detail in error.errors()
            ):
                raise MSMLError(f"{path} is in a newer checkpoint format. Upgrade MSML.") from None
            others = [other for other in list_checkpoints(self.path.parent) if other != self.path]
            way_out = (
                f"Try msml-train --resume {others[-1]}." if others else "Restore it from a copy."
            )
            fault = "damaged or cut short" if path.exists() else "missing"
            raise MSMLError(f"Cannot resume: {path} is {fault}. {way_out}") from None


def _shard_name(index: int) -> str:
    return f"head-{index:03d}.safetensors"


def _copy(target: Tensor, saved: Tensor) -> None:
    if target.shape != saved.shape or not _is_finite(saved):
        raise ValueError("not the tensor that was saved")
    target.copy_(saved)


def _is_finite(tensor: Tensor) -> bool:
    # Without a temporary as large as millions of class centres.
    return tensor.numel() == 0 or all(extreme.isfinite() for extreme in tensor.aminmax())


def _receive(
    like: dict[str, Tensor], span: tuple[int, int], rank: int, processes: Processes
) -> dict[str, Tensor]:
    rows = {name: torch.empty(span[1] - span[0], *like[name].shape[1:]) for name in sorted(like)}
    for tensor in rows.values():
        dist.recv(tensor, rank, processes.host_group)
    return rows


def _write_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    plain, storages = {}, set()
    for name, tensor in tensors.items():
        tensor = tensor.cpu().contiguous()
        if not _is_finite(tensor):
            raise MSMLError(
                f"{name} is no longer finite, so nothing was saved. The last good checkpoint is "
                "kept. Start from its weights with --init and a lower train.lr."
            )
        # safetensors refuses tied weights.
        storage = tensor.untyped_storage().data_ptr()
        plain[name] = tensor.clone() if storage in storages else tensor
        storages.add(storage)
    save_file(plain, path)


def _remove(checkpoint: Path) -> None:
    """Renamed first, so that a kill cannot leave half a checkpoint under a real name."""
    doomed = checkpoint.with_name(".removing")
    shutil.rmtree(doomed, ignore_errors=True)
    shutil.rmtree(checkpoint.rename(doomed))
