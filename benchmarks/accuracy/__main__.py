"""Train and score each model of the comparison, and write the table. Stop and rerun it at will."""

import argparse
import json
import logging
import multiprocessing
import os
import statistics
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.accuracy import report
from benchmarks.accuracy.models import AUGMENTED, LONGER, MODELS, configure
from benchmarks.accuracy.scoring import TestSets, score
from msml import MSMLError, Recognizer
from msml.cli._common import run_command
from msml.config import Config, load_config
from msml.files import atomic_path
from msml.training import train
from msml.training.checkpoints import list_checkpoints
from msml.training.run_folder import RunFolder


def _parser() -> argparse.ArgumentParser:
    faces = Path(os.environ.get("MSML_FACES", "../shared/faces"))
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    add = parser.add_argument
    add("--config", default="lite", help="the size: lite, ms1m-lite, or a config like them")
    add("--set", nargs="+", default=[], metavar="KEY=VALUE", help="changes for every model")
    add("--data", type=Path, default=faces / "lfw", help="the training set")
    add("--pairs", type=Path, default=faces / "lfw/lfw_dev.bin")
    add("--cutouts", type=Path, default=faces / "cutouts")
    add("--real-masks", type=Path, default=faces / "mfr2", help="holds a .bin, masked/ and bare/")
    add("--seeds", type=int, default=3)
    add("--models", nargs="*", choices=MODELS, default=MODELS, help="those to train now")
    add("--jobs", type=int, default=1, help="runs at a time")
    add("--runs", type=Path, default=Path("runs/accuracy"), help="where the run folders go")
    add("--scores", type=Path, default=Path("benchmarks/accuracy/scores"))
    return parser


def _name(model: str, seed: int) -> str:
    return f"{model.replace(',', '').replace(' ', '-')}-{seed}"


def _config(args: argparse.Namespace, model: str, seed: int) -> Config:
    settings = [*args.set, f"data.root={args.data}", "data.validation=[]", f"seed={seed}"]
    return configure(model, load_config(args.config, settings))


def _recipe(config: Config) -> dict[str, Any]:
    """The settings that decide a run's result."""
    return config.model_dump(mode="json", exclude_defaults=True, exclude={"data"})


def _finished(args: argparse.Namespace, model: str, seed: int) -> dict[str, Any] | None:
    path = args.scores / f"{_name(model, seed)}.json"
    if not path.exists():
        return None
    scores = json.loads(path.read_text())
    if (scores["recipe"], scores["data"]) != (_recipe(_config(args, model, seed)), args.data.name):
        raise MSMLError(f"{path} comes from other settings. Choose other --scores and --runs.")
    return scores


def _train_and_score(args: argparse.Namespace, model: str, seed: int) -> None:
    logging.basicConfig(format=f"{_name(model, seed)}: %(message)s", force=True)
    config, folder = _config(args, model, seed), RunFolder(args.runs / _name(model, seed))
    recipe = _recipe(config)
    if model == LONGER:
        seconds = {m: run["seconds"] for m in MODELS if (run := _finished(args, m, seed))}
        if len(seconds) < len(MODELS) - 1:
            raise MSMLError(f"'{LONGER}' takes its length from all the others. Train those first.")
        config = _stretched(config, max(seconds.values()) / seconds[AUGMENTED])
    train(config, folder.path, resume=folder.path if list_checkpoints(folder.checkpoints) else None)
    recognizer = Recognizer.load(folder.latest_weights, exact=True)
    scores = {
        "format_version": 1,
        "recipe": recipe,
        "data": args.data.name,
        "epochs": config.train.epochs,
        "seconds": _training_seconds(folder.path),
        **score(recognizer, TestSets(args.pairs, args.cutouts, args.real_masks), seed),
    }
    with atomic_path(args.scores / f"{_name(model, seed)}.json") as partial:
        partial.write_text(json.dumps(scores, indent=1) + "\n")


def _stretched(config: Config, factor: float) -> Config:
    config.train.epochs = round(config.train.epochs * factor)
    config.train.milestones = [epoch * factor for epoch in config.train.milestones]
    return config


def _training_seconds(run: Path) -> int:
    """At the run's median speed, which breaks and start-up do not disturb."""
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    return round(lines[-1]["samples"] / statistics.median(m["faces_per_second"] for m in lines))


def _compare(args: argparse.Namespace) -> None:
    seeds = range(args.seeds)
    wanted = [(m, seed) for seed in seeds for m in args.models if not _finished(args, m, seed)]
    with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn")) as pool:
        for last in (False, True):
            due = [(model, seed) for model, seed in wanted if (model == LONGER) == last]
            for job in [pool.submit(_train_and_score, args, *run) for run in due]:
                job.result()
    runs = {m: [run for seed in seeds if (run := _finished(args, m, seed))] for m in MODELS}
    runs = {model: finished for model, finished in runs.items() if finished}
    if not runs:
        raise MSMLError(f"{args.scores} holds no finished run.")
    text = report.tables(runs, {model: _config(args, model, 0) for model in runs})
    (args.scores / "table.md").write_text(text, encoding="utf-8")
    report.plot(runs, args.scores / "sweep.png")
    print(text)


if __name__ == "__main__":
    raise SystemExit(run_command(_parser(), _compare, None))
