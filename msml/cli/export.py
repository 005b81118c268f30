"""msml-export: write a model as ONNX, or as one self-describing weight file."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msml.cli._common import (
    MODEL_HELP,
    Parser,
    add_json_flag,
    add_overwrite_flag,
    print_json,
    run_command,
)
from msml.cli._flags import (
    add_alignment_flags,
    add_backbone_flag,
    add_model_input_flag,
    add_threshold_flag,
    declared_input,
    load_reader,
    refuse_search_flags,
)


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(
        prog="msml-export",
        usage="%(prog)s MODEL OUT [options]",
        description="Write a model as ONNX, which drops into InsightFace and is checked against "
        "PyTorch, or as an MSML weight file.",
    )
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("output", type=Path, metavar="OUT", help="ends in .onnx or .safetensors")
    parser.add_argument(
        "--mask", action="store_true", help="give the ONNX file one more output: what is covered"
    )
    parser.add_argument(
        "--like",
        metavar="ORIGINAL.onnx",
        help="make a drop-in replacement for this file: the same inputs, outputs and pixels",
    )
    parser.add_argument(
        "--int8",
        type=Path,
        metavar="FACES",
        help="store the weights in 8 bits, for a quarter of the size, and check the result on "
        "these faces: a folder, a record set or a .bin",
    )
    add_threshold_flag(parser)
    add_alignment_flags(parser)
    add_model_input_flag(parser)
    add_backbone_flag(parser)
    add_overwrite_flag(parser)
    add_json_flag(parser)
    return run_command(parser, _export, argv)


def _export(args: argparse.Namespace) -> None:
    from msml.inference.exporting.export import export

    if not args.int8:
        refuse_search_flags(args, "without --int8")
    output, threshold, difference, int8 = export(
        args.model,
        args.output,
        like=args.like,
        mask=args.mask,
        int8=_read_faces(args) if args.int8 else None,
        threshold=args.threshold,
        model_input=declared_input(args.model, args),
        like_input=args.like and declared_input(args.like, args),
        backbone=args.backbone,
        trust=args.trust,
        overwrite=args.overwrite,
    )
    if args.json:
        figures = {"output": str(output), "threshold": threshold, "difference": difference}
        print_json(figures | ({"cosine": int8._asdict()} if int8 else {}))
        return
    stored = "no threshold" if threshold is None else f"cosine threshold {threshold:.3f}"
    print(f"Wrote {output}, with {stored}.")
    if int8:
        print(
            f"Its cosine to the float file is {int8.clean:.4f} for clean faces, {int8.covered:.4f} "
            f"for covered ones and {int8.lowest:.4f} at the lowest, on {int8.faces} faces."
        )
    elif difference is not None:
        print(f"Its embeddings are within {difference:.1e} of PyTorch's.")


def _read_faces(args: argparse.Namespace) -> list[Any]:
    from msml.data.faces import spread
    from msml.inference.exporting.int8 import MOST_FACES

    reader = load_reader(args)
    inputs = reader.open([args.int8])
    return [face.image for face in reader.read(inputs, rows=spread(len(inputs), MOST_FACES))]


if __name__ == "__main__":
    sys.exit(main())
