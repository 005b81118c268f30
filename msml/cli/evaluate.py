"""msml-eval: score and compare models, clean and under occlusion."""

import argparse
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from msml.cli._alignment import add_alignment_flags, load_aligner
from msml.cli._common import (
    MODEL_HELP,
    add_json_flag,
    positive_int,
    print_json,
    run_command,
)
from msml.cli._model import add_model_flags, load_recognizer


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="msml-eval",
        usage="%(prog)s MODEL... "
        "(--pairs FILE... | --all-pairs FACES | --identify FACES | --ijb DIR...) [options]",
        description="Score models on clean and covered faces. All get the same occlusions.",
    )
    parser.add_argument("models", nargs="+", metavar="MODEL", help=MODEL_HELP)
    _add_task_flags(parser.add_argument_group("what to score").add_argument)
    _add_occlusion_flags(parser.add_argument_group("occlusion, in any combination").add_argument)
    parser.add_argument(
        "--gallery", metavar="MODEL", help="embed the gallery, each second image, with this model"
    )
    parser.add_argument(
        "--same-space",
        action="store_true",
        help="you know that the models' embeddings can be compared with those of --gallery",
    )
    parser.add_argument(
        "--threshold",
        type=float,
        metavar="COSINE",
        help="count accepts at this cosine (default: the gallery model's own, or its clean one)",
    )
    parser.add_argument(
        "--output",
        type=Path,
        metavar="DIR",
        help="also write results.json, results.csv and report.html",
    )
    add_alignment_flags(parser)
    add_json_flag(parser)
    add_model_flags(parser)
    return run_command(parser, _evaluate, argv)


def _add_task_flags(add: Callable[..., object]) -> None:
    add_path = partial(add, type=Path)
    add_list = partial(add_path, nargs="+", action="extend", default=[])
    add_list("--pairs", metavar="FILE", help="a .bin file, or a pair list or its folder")
    add_path("--images", metavar="DIR", help="where a pair list's files are (default: beside it)")
    add_path(
        "--all-pairs",
        metavar="FACES",
        help="verify every probe against every face of this gallery, a folder per person or "
        "a record set",
    )
    add_path("--identify", metavar="FACES", help="search this gallery for each probe's person")
    add_path(
        "--probes",
        action="append",
        default=[],
        metavar="FACES",
        help="may be given again (default: all but each person's first face in the gallery)",
    )
    add(
        "--people-from-names",
        action="store_true",
        help="gallery and probes are files such as ann_1.jpg, with no folder per person",
    )
    add_list("--ijb", metavar="DIR", help="IJB-B or IJB-C: the folder with meta/ and loose_crop/")
    add(
        "--ijb-weights",
        choices=("length", "unit"),
        default="length",
        help="weight each embedding by its length, as InsightFace does, or not (default: length)",
    )
    add_path(
        "--groups", metavar="TABLE", help="split every figure by each person's or file's group"
    )
    add("--group-by", metavar="COLUMN", help="of that table, if it has more than two")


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
    from msml.evaluation import evaluate_models
    from msml.evaluation.conditions import SWEEP

    models = {name: load_recognizer(name, args) for name in dict.fromkeys(args.models)}
    gallery = None
    if args.gallery is not None:
        listed = (name for name in models if Path(name).resolve() == Path(args.gallery).resolve())
        name = next(listed, args.gallery)
        gallery = name, models[name] if name in models else load_recognizer(name, args)
    evaluation = evaluate_models(
        models,
        pairs=args.pairs,
        images=args.images,
        all_pairs=args.all_pairs,
        identify=args.identify,
        probes=args.probes,
        people_from_names=args.people_from_names,
        ijb=args.ijb,
        ijb_weights=args.ijb_weights,
        aligner=load_aligner(args),
        detector=args.detector,
        blocks=[*args.block, *(SWEEP if args.sweep else ())],
        occluders=args.occluder,
        cutouts=args.cutouts,
        fill=args.fill,
        cover=args.cover,
        repeats=args.repeats,
        seed=args.seed,
        gallery=gallery,
        same_space=args.same_space,
        threshold=args.threshold,
        groups=args.groups,
        group_by=args.group_by,
        output=args.output,
    )
    if args.json:
        print_json(evaluation.results)
    else:
        print(evaluation)


if __name__ == "__main__":
    sys.exit(main())
