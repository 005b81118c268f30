"""msml-snapshot: pictures of what a model takes to be covered."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from msml.cli._common import (
    INPUT_HELP,
    MODEL_HELP,
    Parser,
    add_json_flag,
    add_overwrite_flag,
    positive_int,
    print_json,
    run_command,
)
from msml.cli._flags import add_alignment_flags, add_model_flags, load_reader, load_recognizer


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(
        prog="msml-snapshot",
        usage="%(prog)s MODEL INPUT... --output DIR [options]",
        description="Write each face's predicted mask and overlay, and one contact sheet.",
    )
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("inputs", nargs="+", type=Path, metavar="INPUT", help=INPUT_HELP)
    parser.add_argument(
        "--output", required=True, type=Path, metavar="DIR", help="where the pictures go"
    )
    parser.add_argument(
        "--occ", action="store_true", help="cover the faces first, and report the masks' IoU"
    )
    parser.add_argument(
        "--limit", type=positive_int, metavar="N", help="take N faces, spread over the input"
    )
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="for --occ (default: 0)")
    parser.add_argument(
        "--by-folder",
        action="store_true",
        help="report the share of faces called covered in each subfolder",
    )
    parser.add_argument(
        "--by-stage",
        action="store_true",
        help="also draw each stage's segmentation map and FM mask beside the face, in stages.png",
    )
    add_overwrite_flag(parser)
    add_alignment_flags(parser)
    add_json_flag(parser)
    add_model_flags(parser)
    return run_command(parser, _snapshot, argv)


def _snapshot(args: argparse.Namespace) -> None:
    from msml.evaluation import snapshot_inputs

    summary = snapshot_inputs(
        load_recognizer(args.model, args),
        args.inputs,
        args.output,
        occlude=args.occ,
        by_stage=args.by_stage,
        limit=args.limit,
        seed=args.seed,
        aligner=load_reader(args),
        overwrite=args.overwrite,
        model_name=args.model,
    )
    if args.json:
        print_json(summary.as_json(by_folder=args.by_folder))
    else:
        print(summary.as_text(by_folder=args.by_folder))


if __name__ == "__main__":
    sys.exit(main())
