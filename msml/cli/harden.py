"""msml-harden: make a drop-in replacement for a recogniser that copes with covered faces."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path

from msml.cli._alignment import add_alignment_flags, load_reader
from msml.cli._common import (
    INPUT_HELP,
    MODEL_HELP,
    add_json_flag,
    add_overwrite_flag,
    print_json,
    run_command,
)
from msml.cli._model import add_model_flags, declared_input


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="msml-harden",
        description="Teach a recogniser to cope with covered faces, from faces without labels. "
        "The result takes the original's place, and is written only if it is better. Run the "
        "same command again to resume.",
        epilog="example: msml-harden sface.onnx photos/ --output hardened.onnx",
    )
    add = parser.add_argument
    add("model", metavar="MODEL", help=MODEL_HELP)
    add("inputs", nargs="+", type=Path, metavar="INPUT", help=f"bare faces: {INPUT_HELP}")
    add("--output", required=True, type=Path, metavar="OUT.onnx", help="its run is in OUT-run/")
    add(
        "--real",
        type=Path,
        metavar="PEOPLE",
        help="a folder per person, with bare and really covered photos, to be judged on",
    )
    add(
        "--around",
        action="store_true",
        help="only put the crop right, and leave the ONNX graph untouched",
    )
    add("--minutes", type=float, help="how long to train (default: 45 on a CPU, 10 on a GPU)")
    add(
        "--set",
        nargs="+",
        action="extend",
        default=[],
        metavar="KEY=VALUE",
        help="change the harden recipe's settings, such as seed=1",
    )
    add_alignment_flags(parser, every_face=True)
    add_model_flags(parser, bfloat16=False)
    add_overwrite_flag(parser)
    add_json_flag(parser)
    return run_command(parser, _harden, argv)


def _harden(args: argparse.Namespace) -> None:
    from msml.training.hardening.command import harden

    result = harden(
        args.model,
        args.inputs,
        args.output,
        align=load_reader(args),
        real=args.real,
        around=args.around,
        overwrite=args.overwrite,
        minutes=args.minutes,
        model_input=declared_input(args.model, args),
        backbone=args.backbone,
        device=args.device,
        settings=args.set,
    )
    if os.environ.get("RANK", "0") != "0":
        return
    if args.json:
        print_json({key: str(v) if isinstance(v, Path) else v for key, v in vars(result).items()})
        return
    if result.output is None:
        print(f"This was a trial, so {args.output} was not written.")
    else:
        print(f"Wrote {result.output}, to use in place of {args.model}.")
    if result.sheet is not None:
        print(f"See the masks that it finds in {result.sheet}.")


if __name__ == "__main__":
    raise SystemExit(main())
