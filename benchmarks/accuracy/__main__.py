"""Train and score each model of the comparison, and write the table. Stop and rerun it at will."""

import argparse
import multiprocessing
import os
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.accuracy import report
from benchmarks.accuracy.models import LONGER, MODELS, WITH_TEACHER
from benchmarks.accuracy.runs import config_of, finished, train_and_score
from benchmarks.accuracy.scoring import open_sets
from msml import MSMLError
from msml.cli._common import Parser, positive_int, run_command

_MODELS_HELP = f"those to train now, of: {'; '.join(MODELS)}"


def _parser() -> Parser:
    faces = Path(os.environ.get("MSML_FACES", "../shared/faces"))
    parser = Parser(prog="python -m benchmarks.accuracy", description=__doc__)
    add = parser.add_argument
    add("--config", default="lite", help="the size: lite, ms1m-lite, or a config like them")
    add("--set", nargs="+", default=[], metavar="KEY=VALUE", help="changes for every model")
    add("--data", type=Path, default=faces / "lfw", help="the training set")
    add("--pairs", type=Path, default=faces / "lfw/lfw_dev.bin", help="pairs of unseen people")
    add("--cutouts", type=Path, default=faces / "cutouts", help="a folder of RGBA objects")
    add("--real-masks", type=Path, default=faces / "mfr2", help="holds a .bin, masked/ and bare/")
    add("--seeds", type=positive_int, default=3)
    add("--models", nargs="*", choices=MODELS, default=MODELS, metavar="NAME", help=_MODELS_HELP)
    add("--longer", type=float, help=f"times the epochs for '{LONGER}' (default: by measured time)")
    add("--jobs", type=positive_int, default=1, help="runs at a time; one for each core is fastest")
    add("--runs", type=Path, default=Path("runs/accuracy"), help="where the run folders go")
    add("--scores", type=Path, default=Path("benchmarks/accuracy/scores"))
    return parser


def _turn(model: str, args: argparse.Namespace) -> int:
    """Teachers go before their students, and the model that matches their time after them."""
    if model == LONGER and not args.longer:
        return 2
    return 1 if model in WITH_TEACHER else 0


def _compare(args: argparse.Namespace) -> None:
    seeds = range(args.seeds)
    wanted = [(m, seed) for seed in seeds for m in args.models if not finished(args, m, seed)]
    if wanted:
        open_sets(args.pairs, args.cutouts, args.real_masks)  # A wrong path shows before training.
    with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn")) as pool:
        for turn in range(3):
            due = [(model, seed) for model, seed in wanted if _turn(model, args) == turn]
            for job in [pool.submit(train_and_score, args, *run) for run in due]:
                job.result()
    runs = {m: [run for seed in seeds if (run := finished(args, m, seed))] for m in MODELS}
    runs = {model: done for model, done in runs.items() if done}
    if not runs:
        raise MSMLError(f"{args.scores} holds no finished run.")
    text = report.tables(runs, {model: config_of(args, model, 0) for model in runs})
    (args.scores / "table.md").write_text(text, encoding="utf-8")
    report.plot(runs, args.scores / "sweep.png")
    print(text)


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(_parser(), _compare, argv)


if __name__ == "__main__":
    raise SystemExit(main())
