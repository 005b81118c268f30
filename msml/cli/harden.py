"""msml-harden: make a drop-in replacement for a recogniser that copes with covered faces."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from msml.cli._common import (
    INPUT_HELP,
    MODEL_HELP,
    Parser,
    add_json_flag,
    add_overwrite_flag,
    print_json,
    run_command,
)
from msml.cli._flags import add_alignment_flags, add_model_flags, declared_input, load_reader

_REALIGNER = (
    "It has a re-aligner in front, which puts right the crop of a face in a mask or sunglasses. "
    "Bare faces pass unchanged, so your gallery and threshold stay valid."
)
_UNMEASURED = "--real FOLDER measures what it gains on your own photos."
_FRAMING = (
    "It expects crops on the five-point template. If your program crops otherwise, as Frigate "
    "does, it gains little or nothing until you add --framing CROPS."
)
_WITH_FACES = (
    "A few thousand faces as INPUT would train repairs too, which help under hands and objects, "
    "and help a weak model in masks."
)
_RUNTIMES = (
    "It runs in onnxruntime and OpenCV 4.10 or later, in float16 too. Older OpenCV and ncnn cannot "
    "run it."
)


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(
        prog="msml-harden",
        usage="%(prog)s MODEL [INPUT ...] --output OUT.onnx [options]",
        description="Make a recogniser cope with covered faces. Without faces, that takes seconds. "
        "With some thousands, repairs are trained too, and the same command resumes that.",
        epilog="example: msml-harden sface.onnx --output hardened.onnx",
    )
    add = parser.add_argument
    add("model", metavar="MODEL", help=MODEL_HELP)
    # With nargs="*", argparse would not take an INPUT that follows an option.
    faces = add("inputs", nargs="+", type=Path, metavar="INPUT", help=f"to train on: {INPUT_HELP}")
    faces.required, faces.default = False, []
    add("--output", required=True, type=Path, metavar="OUT.onnx", help="takes MODEL's place")
    add(
        "--real",
        type=Path,
        metavar="PEOPLE",
        help="a folder per person, with bare and really covered photos, to test the result on",
    )
    add(
        "--framing",
        type=Path,
        metavar="CROPS",
        help="some dozens of your program's own bare crops, if it does not use the usual template",
    )
    add("--around", action="store_true", help="add only the re-aligner, even if INPUT is given")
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
    from msml.training.hardening.command import harden, is_first_process

    result = harden(
        args.model,
        args.inputs,
        args.output,
        align=load_reader(args),
        real=args.real,
        framing=args.framing,
        around=args.around,
        overwrite=args.overwrite,
        minutes=args.minutes,
        model_input=declared_input(args.model, args),
        backbone=args.backbone,
        trust=args.trust,
        device=args.device,
        settings=args.set,
    )
    if not is_first_process():
        return
    if args.json:
        print_json({key: str(v) if isinstance(v, Path) else v for key, v in vars(result).items()})
        return
    if result.output is None:
        lines = [f"This was a trial, so {args.output} was not written."]
    else:
        lines = [f"Wrote {result.output}, to use in place of {args.model}."]
        is_instant = "repairs" not in result.added
        notes = {
            _REALIGNER: is_instant,
            _UNMEASURED: is_instant and not (args.real or args.framing),
            _WITH_FACES: not (args.inputs or args.framing),
            _FRAMING: "realigner" in result.added and not args.framing,
            _RUNTIMES: result.output.suffix.lower() == ".onnx",
        }
        lines += [note for note, applies in notes.items() if applies]
    if result.sheet is not None:
        lines.append(f"See the masks that it finds in {result.sheet}.")
    print(*lines, sep="\n")


if __name__ == "__main__":
    raise SystemExit(main())
