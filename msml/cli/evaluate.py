"""msml-eval: score and compare models, on faces as given and under drawn covers."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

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


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(
        prog="msml-eval",
        usage="%(prog)s MODEL... "
        "(--pairs FILE... | --all-pairs FACES | --identify FACES | --ijb DIR...) [options]",
        description="Score models on bare and covered faces. All get the same occlusions.",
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
        help="count accepts at this cosine (default: the model's own, else one for bare faces)",
    )
    parser.add_argument(
        "--far",
        type=float,
        nargs="+",
        action="extend",
        default=[],
        metavar="RATE",
        help="the false-accept rates to report, such as 1e-4 1e-2; the first is the headline's",
    )
    parser.add_argument(
        "--output",
        type=Path,
        metavar="DIR",
        help="also write report.html, the results, charts as PDF and CSV, and tables as LaTeX",
    )
    parser.add_argument(
        "--label",
        type=_label,
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME=LABEL",
        help="what a model or a set is called in tables and charts, as in sface.onnx=SFace",
    )
    add_overwrite_flag(parser)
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
        nargs="+",
        action="append",
        default=[],
        metavar="FACES",
        help="sets to stand side by side: folders, record sets, patterns such as 'ar/*/*-08.bmp' "
        "or lists of files (default: all but each person's first face in the gallery)",
    )
    add_list(
        "--distractors",
        metavar="FACES",
        help="faces of other people to search among too: any INPUT, or a file of msml-embed",
    )
    add(
        "--each-in-turn",
        action="store_true",
        help="as in MegaFace: each face of the probe's person stands alone among the distractors",
    )
    add_list("--exclude", metavar="LIST", help="images to leave out, such as known duplicates")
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
    add_list("--fill", choices=("black", "white", "noise"), help="of the blocks (default: black)")
    add(
        "--cover",
        choices=("first", "both", "published"),
        default="first",
        help="which images of a pair are covered; published is both, with a new cover on each "
        "mirror image, as in the paper's sweep (default: first)",
    )
    add("--repeats", type=positive_int, default=1, metavar="N", help="average N draws (default: 1)")
    add("--seed", type=int, default=0, metavar="N", help="of the draws (default: 0)")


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
        gallery = (
            name,
            models[name] if name in models else load_recognizer(name, args),
        )
    evaluation = evaluate_models(
        models,
        pairs=args.pairs,
        images=args.images,
        all_pairs=args.all_pairs,
        identify=args.identify,
        probes=args.probes,
        people_from_names=args.people_from_names,
        distractors=args.distractors,
        each_in_turn=args.each_in_turn,
        exclude=args.exclude,
        ijb=args.ijb,
        ijb_weights=args.ijb_weights,
        aligner=load_reader(args),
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
        far=args.far,
        groups=args.groups,
        group_by=args.group_by,
        labels=labels,
        output=args.output,
        overwrite=args.overwrite,
    )
    if args.json:
        print_json(evaluation.results)
    else:
        print(evaluation)


if __name__ == "__main__":
    sys.exit(main())
