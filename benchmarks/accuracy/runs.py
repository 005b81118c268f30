"""Training and scoring one model with one seed, and finding the scores of those that are done."""

import argparse
import json
import logging
import math
import os
import statistics
from pathlib import Path
from typing import Any

import torch

from benchmarks.accuracy.models import AUGMENTED, LITE, LONGER, MODELS, PLAIN, configure
from benchmarks.accuracy.scoring import open_sets, score
from msml import MSMLError, Recognizer
from msml.config import Config, load_config
from msml.files import atomic_path
from msml.training import train
from msml.training.storage.run_folder import RunFolder


def _name(model: str, seed: int) -> str:
    return f"{model.replace(',', '').replace(' ', '-')}-{seed}"


def config_of(args: argparse.Namespace, model: str, seed: int) -> Config:
    settings = [*args.set, f"data.root={args.data}", "data.validation=[]", f"seed={seed}"]
    return configure(model, load_config(args.config, settings))


def _recipe(config: Config) -> dict[str, Any]:
    """The settings that decide a run's result."""
    running = {"device", "precision", "compile", "log_every", "validate_every", "checkpoint_every"}
    ignored: dict[str, Any] = {"data": True, "train": running}
    return config.model_dump(mode="json", exclude_defaults=True, exclude=ignored)


def _origin(args: argparse.Namespace, model: str, seed: int) -> dict[str, Any]:
    return {
        "recipe": _recipe(config_of(args, model, seed)),
        "data": args.data.name,
        "test sets": [path.name for path in (args.pairs, args.cutouts, args.real_masks)],
    }


def finished(args: argparse.Namespace, model: str, seed: int) -> dict[str, Any] | None:
    path = args.scores / f"{_name(model, seed)}.json"
    if not path.exists():
        return None
    scores = json.loads(path.read_text())
    origin = _origin(args, model, seed)
    scores.setdefault("test sets", origin["test sets"])  # Some format 1 files do not name them.
    for key, value in origin.items():
        if scores[key] != value:
            raise MSMLError(f"{path} differs in its {key}. Choose other --scores and --runs.")
    return scores


def train_and_score(args: argparse.Namespace, model: str, seed: int) -> None:
    logging.basicConfig(format=f"{_name(model, seed)}: %(message)s", force=True)
    config, folder = config_of(args, model, seed), RunFolder(args.runs / _name(model, seed))
    stages = [folder.path]
    if model == LONGER:
        config = _stretched(config, args.longer or slowest_over_augmented(args, seed))
    plain = RunFolder(args.runs / _name(PLAIN, seed))
    has_plain = finished(args, PLAIN, seed) and plain.latest_weights.exists()
    has_own = folder.stage("teacher").has_begun
    if config.distillation.teacher == "clean" and has_plain and not has_own:
        # The very model that this run would train first. Its time still counts.
        config.distillation.teacher = str(plain.latest_weights)
        stages.append(plain.path)
    if args.jobs > 1:
        torch.set_num_threads(max(1, (os.cpu_count() or 1) // args.jobs))
    train(config, folder.path, resume=folder.path if folder.has_begun else None)
    recognizer = Recognizer.load(folder.latest_weights, exact=True)
    seconds = sum(_training_seconds(m) for stage in stages for m in stage.rglob("metrics.jsonl"))
    scores = {
        "format_version": 1,
        **_origin(args, model, seed),
        "epochs": config.train.epochs,
        "device": "GPU" if config.train.device != "cpu" and torch.cuda.is_available() else "CPU",
        "seconds": math.ceil(seconds),
        **score(recognizer, open_sets(args.pairs, args.cutouts, args.real_masks), seed),
    }
    with atomic_path(args.scores / f"{_name(model, seed)}.json") as partial:
        partial.write_text(json.dumps(scores, indent=1) + "\n")


def slowest_over_augmented(args: argparse.Namespace, seed: int) -> float:
    """The ratio of their training times. Runs on another kind of device say nothing about it."""
    runs = {m: run for m in MODELS if m != LONGER and (run := finished(args, m, seed))}
    lite, augmented = runs.get(LITE), runs.get(AUGMENTED)
    if not (lite and augmented and lite["device"] == augmented["device"]):
        raise MSMLError(
            f"'{LONGER}' needs the times of '{LITE}' and '{AUGMENTED}'. Train those on one "
            "machine, or set --longer."
        )
    slowest = max(run["seconds"] for run in runs.values() if run["device"] == augmented["device"])
    return slowest / augmented["seconds"]


def _stretched(config: Config, factor: float) -> Config:
    config.train.epochs = round(config.train.epochs * factor)
    config.train.milestones = [epoch * factor for epoch in config.train.milestones]
    return config


def _training_seconds(metrics: Path) -> float:
    """At the run's median speed, which breaks and start-up do not disturb."""
    lines = [json.loads(line) for line in metrics.read_text().splitlines()]
    return lines[-1]["samples"] / statistics.median(m["faces_per_second"] for m in lines)
