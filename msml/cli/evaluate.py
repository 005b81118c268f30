"""msml-eval: score and compare models, clean and under occlusion."""

from __future__ import annotations

import argparse
import logging
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from msml.cli._common import (
    MODEL_HELP,
    add_json_flag,
    positive_int,
    print_json,
    run_command,
)
from msml.cli._model import add_model_flags, load_recognizer
from msml.errors import MSMLError
from msml.plugins import require_extra

if TYPE_CHECKING:
    from msml.evaluation.comparison import Study, Task

logger = logging.getLogger(__name__)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="msml-eval",
        usage="%(prog)s MODEL... (--pairs FILE... | --identify FACES | --ijb DIR...) [options]",
        description="Score models on clean and covered faces. All get the same occlusions.",
    )
    parser.add_argument("models", nargs="+", metavar="MODEL", help=MODEL_HELP)
    _add_task_flags(parser.add_argument_group("what to score").add_argument)
    _add_occlusion_flags(parser.add_argument_group("occlusion, in any combination").add_argument)
    parser.add_argument(
        "--gallery", metavar="MODEL", help="embed the gallery, each second image, with this model"
    )
    parser.add_argument(
        "--threshold",
        type=float,
        metavar="COSINE",
        help="count accepts at this cosine (default: the one saved with the gallery's model)",
    )
    parser.add_argument(
        "--output",
        type=Path,
        metavar="DIR",
        help="also write results.json, results.csv and report.html",
    )
    add_json_flag(parser)
    add_model_flags(parser)
    return run_command(parser, _evaluate, argv)


def _add_task_flags(add: Callable[..., object]) -> None:
    add_list = partial(add, nargs="+", action="extend", default=[], type=Path)
    add_list("--pairs", metavar="FILE", help="a .bin file, or an LFW-style pairs.txt or its folder")
    add(
        "--identify",
        type=Path,
        metavar="FACES",
        help="rank this gallery, a folder per person or a record set",
    )
    add(
        "--probes",
        type=Path,
        metavar="FACES",
        help="for --identify (default: all but each person's first face)",
    )
    add_list("--ijb", metavar="DIR", help="IJB-B or IJB-C: the folder with meta/ and loose_crop/")


def _add_occlusion_flags(add: Callable[..., object]) -> None:
    add_list = partial(add, nargs="+", action="extend", default=[])
    add("--sweep", action="store_true", help="blocks over 0, 10 ... 90%% of the image")
    add_list("--block", type=float, metavar="SHARE", help="a block over this share, such as 0.4")
    add_list("--occluder", metavar="NAME", help="such as scarf, glasses, surgical_mask or hand")
    add("--cutouts", type=Path, metavar="DIR", help="your own RGBA pictures")
    add(
        "--fill",
        choices=("black", "white", "noise"),
        default="black",
        help="of the blocks (default: black)",
    )
    add(
        "--cover",
        choices=("first", "both"),
        default="first",
        help="which images of a pair are covered (default: first)",
    )
    add("--repeats", type=positive_int, default=1, metavar="N", help="average N draws (default: 1)")
    add("--seed", type=int, default=0, metavar="N", help="of the draws (default: 0)")


def _evaluate(args: argparse.Namespace) -> None:
    if not (args.pairs or args.identify or args.ijb):
        raise MSMLError("Nothing to score. Give --pairs FILE, --identify FACES or --ijb DIR.")
    if args.probes and not args.identify:
        raise MSMLError("--probes needs a gallery. Add --identify FACES.")
    if args.output:
        require_extra("matplotlib", "plots")

    from msml.evaluation.comparison import compare
    from msml.evaluation.tables import as_text

    study = _load_study(args)
    tasks = _load_tasks(args, study)
    if args.output:
        _check_writable(args.output)
    comparisons = [compare(task, study) for task in tasks]
    if args.json:
        print_json([entry for comparison in comparisons for entry in comparison.entries])
    else:
        print("\n\n".join(map(as_text, comparisons)))
    if args.output:
        from msml.evaluation.report import write_report

        write_report(args.output, study, comparisons)
        logger.info("Wrote %s, with results.json and results.csv.", args.output / "report.html")


def _load_study(args: argparse.Namespace) -> Study:
    from msml.evaluation.comparison import Study
    from msml.evaluation.conditions import SWEEP, build_conditions
    from msml.models.weights import check_threshold

    threshold = check_threshold(args.threshold)
    blocks = [*args.block, *(SWEEP if args.sweep else ())]
    conditions = build_conditions(blocks, args.fill, args.occluder, args.cutouts)
    names = list(dict.fromkeys(args.models))
    models = {name: load_recognizer(name, args) for name in names}
    gallery = args.gallery
    if gallery is not None:
        listed = (name for name in names if Path(name).resolve() == Path(args.gallery).resolve())
        gallery = next(listed, gallery)
        if gallery not in models:
            models[gallery] = load_recognizer(gallery, args)
    return Study(
        names=names,
        models=models,
        conditions=conditions,
        gallery=gallery,
        thresholds={
            name: model.threshold if threshold is None else threshold
            for name, model in models.items()
        },
        cover=args.cover,
        fill=args.fill,
        repeats=args.repeats,
        seed=args.seed,
    )


def _load_tasks(args: argparse.Namespace, study: Study) -> list[Task]:
    """Read and check every input before any is scored."""
    from msml.data.pairs import load_pairs
    from msml.evaluation.identification import Identification, load_people
    from msml.evaluation.ijb import Ijb, check_images
    from msml.evaluation.ijb_lists import read_ijb_lists
    from msml.evaluation.verification import Verification

    tasks: list[Task] = [
        Verification(load_pairs(path), study) for path in dict.fromkeys(args.pairs)
    ]
    if args.identify:
        tasks.append(Identification(*load_people(args.identify, args.probes), study))
    for root in dict.fromkeys(args.ijb):
        lists = read_ijb_lists(root)
        check_images(lists)
        tasks.append(Ijb(lists, study))
    return tasks


def _check_writable(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise MSMLError(
            f"Cannot write into {folder}: {error.strerror}. Give --output another folder."
        ) from None


if __name__ == "__main__":
    sys.exit(main())
