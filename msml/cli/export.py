"""msml-export: write a model as ONNX, or as one self-describing weight file."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from msml.cli._common import MODEL_HELP, add_json_flag, print_json, run_command
from msml.cli._model import (
    add_backbone_flag,
    add_model_input_flag,
    add_threshold_flag,
    declared_input,
)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="msml-export",
        description="Write a model as ONNX, which drops into InsightFace and is checked against "
        "PyTorch, or as an MSML weight file.",
    )
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("output", type=Path, metavar="OUT", help="ends in .onnx or .safetensors")
    parser.add_argument(
        "--mask", action="store_true", help="give the ONNX file a second output: what is covered"
    )
    parser.add_argument(
        "--like",
        metavar="ORIGINAL.onnx",
        help="make a drop-in replacement for this file: the same inputs, outputs and pixels",
    )
    add_threshold_flag(parser)
    add_model_input_flag(parser)
    add_backbone_flag(parser)
    add_json_flag(parser)
    return run_command(parser, _export, argv)


def _export(args: argparse.Namespace) -> None:
    from msml.inference.exporting import export

    output, threshold, difference = export(
        args.model,
        args.output,
        like=args.like,
        mask=args.mask,
        threshold=args.threshold,
        model_input=declared_input(args.model, args),
        like_input=args.like and declared_input(args.like, args),
        backbone=args.backbone,
    )
    if args.json:
        print_json({"output": str(output), "threshold": threshold, "difference": difference})
        return
    stored = "no threshold" if threshold is None else f"cosine threshold {threshold:.3f}"
    print(f"Wrote {output}, with {stored}.")
    if difference is not None:
        print(f"Its embeddings are within {difference:.1e} of PyTorch's.")


if __name__ == "__main__":
    sys.exit(main())
