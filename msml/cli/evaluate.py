"""msml-eval: score and compare models, on faces as given and under drawn occlusions."""

import argparse
import os
import sys
from collections.abc import Sequence
from inspect import signature
from pathlib import Path
from typing import Any

from msml.cli._common import (
    MODEL_HELP,
    Parser,
    add_json_flag,
    add_overwrite_flag,
    positive_int,
    print_json,
    run_command,
)
from msml.cli._flags import (
    add_alignment_flags,
    add_model_flags,
    load_reader,
    load_recognizer,
    refuse_search_flags,
)
from msml.errors import MSMLError

_LIST: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
_PATHS: dict[str, Any] = {**_LIST, "type": Path}


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(
        prog="msml-eval",
        usage="%(prog)s MODEL... "
        "(--pairs FILE... | --all-pairs FACES | --identify FACES | --ijb DIR...) [options]",
        description="Score and compare models on clean and occluded faces. FACES is a folder per "
        "person, a record set, a pattern in quotes such as 'ar/*-08.bmp', or a list of files.",
    )
    parser.add_argument("models", nargs="+", metavar="MODEL", help=MODEL_HELP)
    _add_flags(parser)
    return run_command(parser, _evaluate, argv)


def _add_flags(parser: Parser) -> None:
    add = parser.add_argument
    add("--output", type=Path, metavar="DIR", help="write report.html, with every table and chart")
    add_json_flag(parser)
    add_overwrite_flag(parser)

    add = parser.group("what to score").add_argument
    add("--pairs", metavar="FILE", help="a .bin file, or a pair list or its folder", **_PATHS)
    add("--all-pairs", type=Path, metavar="FACES", help="verify probes against all of a gallery")
    add("--identify", type=Path, metavar="FACES", help="search this gallery for each probe")
    add(
        "--probes",
        type=Path,
        nargs="+",
        action="append",
        default=[],
        metavar="FACES",
        help="sets to stand side by side (default: all but each person's first gallery face)",
    )
    add("--ijb", metavar="DIR", help="IJB-B or IJB-C, with meta/ and loose_crop/", **_PATHS)

    add = parser.group("occlusion, in any combination").add_argument
    add("--sweep", action="store_true", help="blocks over 0, 10 ... 90%% of the image")
    add("--block", type=float, metavar="SHARE", help="a block over this share, as in 0.4", **_LIST)
    add("--occluder", metavar="NAME", help="such as scarf, glasses or surgical_mask", **_LIST)
    add("--cutouts", type=Path, metavar="DIR", help="your own RGBA pictures")
    add("--fill", choices=("black", "white", "noise"), help="of blocks (default: black)", **_LIST)
    add(
        "--cover",
        choices=("first", "both", "published"),
        default="first",
        help="which images of a pair are occluded; published is both, with a new draw on each "
        "mirror image, as in the paper's sweep (default: first)",
    )
    add("--repeats", type=positive_int, default=1, metavar="N", help="average N draws (default: 1)")
    add("--seed", type=int, default=0, metavar="N", help="of the draws (default: 0)")

    add = parser.group("how to compare").add_argument
    add("--gallery", metavar="MODEL", help="embed every gallery, or second image, with this model")
    add("--same-space", action="store_true", help="vouch that all share one embedding space")
    add(
        "--threshold",
        type=float,
        metavar="COSINE",
        help="count accepts at this cosine (default: the model's own, else one for clean faces)",
    )
    add("--far", type=float, metavar="RATE", help="FARs to report, the main one first", **_LIST)
    add("--groups", type=Path, metavar="TABLE", help="split the figures by each probe's group")
    add("--group-by", metavar="COLUMN", help="of that table, if it has more than two")
    add("--label", type=_label, metavar="NAME=LABEL", help="rename a model or a set", **_LIST)

    add = parser.group("other layouts and protocols (for experts)").add_argument
    add("--images", type=Path, metavar="DIR", help="a pair list's files (default: beside it)")
    add("--people-from-names", action="store_true", help="for files such as ann_1.jpg")
    add("--distractors", metavar="FACES", help="other faces, or a file of msml-embed", **_PATHS)
    add(
        "--each-in-turn",
        action="store_true",
        help="as in MegaFace: each face of the probe's person stands alone among the distractors",
    )
    add("--exclude", metavar="LIST", help="images to leave out, such as known duplicates", **_PATHS)
    add(
        "--ijb-weights",
        choices=("length", "unit"),
        default="length",
        help="weight each embedding by its length, as InsightFace does, or not (default: length)",
    )
    add_alignment_flags(parser)
    add_model_flags(parser)


def _label(text: str) -> tuple[str, str]:
    """A path may hold `=` too, so the longest one that exists is the name."""
    splits = [(text[:at], text[at + 1 :]) for at, letter in enumerate(text) if letter == "="]
    if not splits:
        raise argparse.ArgumentTypeError(f"expected NAME=LABEL, got {text!r}")
    return next((each for each in reversed(splits) if os.path.lexists(each[0])), splits[0])


def _evaluate(args: argparse.Namespace) -> None:
    from msml.evaluation import evaluate_models
    from msml.evaluation.conditions import SWEEP

    if args.ijb and not (args.pairs or args.all_pairs or args.identify):
        refuse_search_flags(args, "with --ijb, whose lists give each face's points")
    labels = dict(args.label)
    if len(labels) < len(set(args.label)):
        raise MSMLError("--label gives one name two labels. Keep one.")
    models = {name: load_recognizer(name, args) for name in dict.fromkeys(args.models)}
    gallery = None
    if args.gallery is not None:
        listed = (name for name in models if Path(name).resolve() == Path(args.gallery).resolve())
        name = next(listed, args.gallery)
        gallery = name, models[name] if name in models else load_recognizer(name, args)
    # Most keywords are flags of the same name.
    keywords = signature(evaluate_models).parameters
    options = {key: value for key, value in vars(args).items() if key in keywords}
    options |= {
        "models": models,
        "gallery": gallery,
        "labels": labels,
        "aligner": load_reader(args),
        "blocks": [*args.block, *(SWEEP if args.sweep else ())],
        "occluders": args.occluder,
    }
    evaluation = evaluate_models(**options)
    if args.json:
        print_json(evaluation.results)
    else:
        print(evaluation)
        if args.output is None:
            print("\n--output DIR writes a report with every figure, and --json prints them.")


if __name__ == "__main__":
    sys.exit(main())
