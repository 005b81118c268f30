"""`msml-occlude`: covered copies of aligned faces, with their masks."""

from __future__ import annotations

import argparse
import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from msml.cli._common import INPUT_HELP, positive_int, run_command
from msml.errors import MSMLError

if TYPE_CHECKING:
    from masks import Occluder


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="msml-occlude",
        description="Cover aligned faces. Each gives NAME_face.png, and NAME_gt_occ.png, "
        "which is black where the face is covered.",
    )
    parser.add_argument("input", type=Path, metavar="INPUT", help=INPUT_HELP)
    parser.add_argument("out", type=Path, metavar="OUT", help="the folder to write to")
    parser.add_argument(
        "--kind",
        metavar="NAME",
        help="rectangle, ellipse, polygon, glasses, scarf, surgical_mask, hand, object, cutouts, "
        "block, none or mix (default: mix, or the kind whose options are given)",
    )
    parser.add_argument("--seed", type=_seed, default=0, metavar="N", help="default: 0")
    parser.add_argument("--limit", type=positive_int, metavar="N", help="only the first N images")
    parser.add_argument("--share", type=float, help="a block's area, from 0 to 1 (default: 0.4)")
    parser.add_argument("--fill", help="a block's fill: black (default), white or noise")
    parser.add_argument("--cutouts", type=Path, metavar="DIR", help="RGBA pictures to paste")
    return run_command(parser, _occlude, argv)


def _seed(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number of 0 or more, got {text!r}")
    return int(text)


def _occlude(args: argparse.Namespace) -> None:
    import numpy as np

    from msml.data.inputs import open_inputs
    from msml.images import write_image
    from msml.progress import track

    occlude = _chosen_occluder(args)
    inputs = open_inputs([args.input])
    stems = _distinct_stems(itertools.islice(inputs.names, args.limit))
    _check_output(args.out, stems, args.input)
    for index, stem in enumerate(track(stems, "Covering", len(stems))):
        image, covered = occlude(inputs.image(index), np.random.default_rng([args.seed, index]))
        write_image(args.out / f"{stem}_face.png", image)
        write_image(args.out / f"{stem}_gt_occ.png", np.where(covered, 0, 255).astype(np.uint8))
    print(f"Covered {len(stems):,} {'face' if len(stems) == 1 else 'faces'} in {args.out}")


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


def _distinct_stems(names: Iterable[str]) -> list[str]:
    """Names without their suffixes, numbered where two would meet on any file system."""
    stems: dict[str, str] = {}
    for name in names:
        stem = PurePosixPath(name).with_suffix("").as_posix()
        numbered = (f"{stem}-{number}" for number in itertools.count(2))
        free = next(s for s in itertools.chain([stem], numbered) if s.casefold() not in stems)
        stems[free.casefold()] = free
    return list(stems.values())


def _check_output(out: Path, stems: Sequence[str], source: Path) -> None:
    if out.exists() and not out.is_dir():
        raise MSMLError(f"{out} is a file. OUT must be a folder.")
    for folder in sorted({PurePosixPath(stem).parent for stem in stems}):
        if (out / folder).resolve().is_relative_to(source.resolve()):
            raise MSMLError(
                f"Writing to {out / folder} would mix the results with the images in {source}. "
                "Choose an OUT folder elsewhere."
            )
