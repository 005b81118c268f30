"""`msml-occlude`: occluded copies of faces, with their masks."""

from __future__ import annotations

import argparse
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from msml.cli._common import INPUT_HELP, Parser, add_overwrite_flag, positive_int, run_command
from msml.cli._flags import add_alignment_flags, load_reader
from msml.errors import MSMLError

if TYPE_CHECKING:
    import numpy as np

    from masks import Occluder

logger = logging.getLogger("msml")


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(
        prog="msml-occlude",
        usage="%(prog)s INPUT OUT [options]",
        description="Draw occlusions on faces. Each gives NAME_face.png, and NAME_gt_occ.png, "
        "which is black where the face is occluded.",
    )
    parser.add_argument("input", type=Path, metavar="INPUT", help=INPUT_HELP)
    parser.add_argument("out", type=Path, metavar="OUT", help="the folder to write to")
    parser.add_argument(
        "--kind",
        metavar="NAME",
        help="rectangle, ellipse, polygon, glasses, scarf, surgical_mask, worn_mask, sunglasses, "
        "cap, hat, hood, worn, hand, object, cutouts, block, none or mix (default: mix, or the "
        "kind whose options are given)",
    )
    parser.add_argument(
        "--seed", type=_seed, default=0, metavar="N", help="decides the occlusions (default: 0)"
    )
    parser.add_argument("--limit", type=positive_int, metavar="N", help="only the first N images")
    option = parser.group("options of the kinds").add_argument
    option("--share", type=float, help="a block's area, from 0 to 1 (default: 0.4)")
    option("--fill", help="a block's fill: black (default), white or noise")
    option("--cutouts", type=Path, metavar="DIR", help="RGBA pictures to paste")
    add_alignment_flags(parser)
    add_overwrite_flag(parser)
    return run_command(parser, _occlude, argv)


def _seed(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number of 0 or more, got {text!r}")
    return int(text)


def _occlude(args: argparse.Namespace) -> None:
    from msml.data.occluded_copies import occlude_files
    from msml.inference.photos.framing import ANY_MODEL

    occluder, reader = _chosen_occluder(args), load_reader(args)
    inputs = reader.open(args.input)

    def read(rows: range) -> Iterator[tuple[int, np.ndarray]]:
        reading = reader.read(inputs, ANY_MODEL, rows, "Occluding")
        for face in reading:  # A crop keeps its size.
            yield face.row, face.image if face.box else inputs.image(face.row)
        if sum(each.row is not None for each in reading.left_out) == len(rows):
            raise reading.left_out[-1].error("No image could be used.")
        for each in reading.left_out:
            logger.warning("Left out: %s", each.reason)

    count = occlude_files(
        inputs, args.out, occluder, args.seed, args.limit, overwrite=args.overwrite, read=read
    )
    print(f"Occluded {count:,} {'face' if count == 1 else 'faces'} in {args.out}")


def _chosen_occluder(args: argparse.Namespace) -> Occluder:
    import masks

    flags = (
        ("share", "share", "block"),
        ("fill", "fill", "block"),
        ("cutouts", "folder", "cutouts"),
    )
    kind, options = args.kind, {}
    for flag, option, owner in flags:
        if (value := getattr(args, flag)) is not None:
            kind = kind or owner
            if kind != owner:
                raise MSMLError(f"--{flag} goes with --kind {owner}, not with {kind}.")
            options[option] = value
    if kind == "cutouts" and not options:
        raise MSMLError("--kind cutouts needs --cutouts DIR, a folder of RGBA pictures.")
    try:
        return masks.occluder(kind or "mix", **options)
    except ValueError as error:
        raise MSMLError(str(error)) from None


if __name__ == "__main__":
    raise SystemExit(main())
