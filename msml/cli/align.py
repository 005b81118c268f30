"""msml-align: photos to aligned faces, in the same folders."""

from __future__ import annotations

import argparse
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from msml.cli._common import (
    WEARING,
    Parser,
    add_json_flag,
    add_overwrite_flag,
    positive_int,
    print_json,
    run_command,
)
from msml.cli._flags import add_search_flags, aligner_settings, refuse_search_flags
from msml.errors import MSMLError
from msml.terminal import printable

if TYPE_CHECKING:
    from msml.inference.photos.folders import AlignmentReport


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(
        prog="msml-align",
        usage="%(prog)s PHOTOS OUT [options]",
        description="Find the face in each photo and warp it to the five-point template.",
    )
    parser.add_argument("photos", type=Path, metavar="PHOTOS", help="a photo, or a folder of them")
    parser.add_argument("out", type=Path, metavar="OUT", help="the folder for the aligned JPEGs")
    parser.add_argument(
        "--landmarks",
        type=Path,
        metavar="CSV",
        help="use these points and no detector: file,x1,y1,...,x5,y5 in the upright photo",
    )
    parser.add_argument(
        "--size", type=positive_int, default=112, metavar="N", help="side in pixels (default: 112)"
    )
    add_search_flags(parser, every_face=True)
    add_overwrite_flag(parser)
    add_json_flag(parser)
    return run_command(parser, _align, argv)


def _align(args: argparse.Namespace) -> None:
    from msml.inference.photos.folders import align_folder

    if args.landmarks:
        refuse_search_flags(
            args, "with --landmarks, which give one face for a photo", but="template"
        )
    report = align_folder(
        args.photos,
        args.out,
        landmarks=args.landmarks,
        size=args.size,
        ignore=args.ignore,
        overwrite=args.overwrite,
        **aligner_settings(args),
    )
    if args.json:
        print_json(asdict(report))
    else:
        _print_report(report, args)
    if not report.aligned:
        cause = next((f" {name}: {why}" for name, why in report.failed.items()), "")
        raise MSMLError(f"No photo in {args.photos} could be aligned.{cause}")


def _print_report(report: AlignmentReport, args: argparse.Namespace) -> None:
    taken = {"all": "all", "central": "the most central"}.get(args.face, "the largest")
    notes = {
        f"No {'landmarks' if args.landmarks else 'face'}, left out": report.no_face,
        "Failed, left out": [f"{name}: {cause}" for name, cause in report.failed.items()],
        f"Several faces, took {taken}": report.several_faces,
        "Turned upright": report.turned,
        "Unsure which way is up, so check its crop": report.doubtful,
    }
    for note, names in notes.items():
        for name in names:
            print(f"{note}: {printable(name)}")
    worn = Counter(report.worn.values())
    if counts := [f"{worn[kind]:,} {words}" for kind, words in WEARING.items() if worn[kind]]:
        print(f"Covered faces: {', '.join(counts)}. --json lists them.")
    before = f" ({report.done_before:,} were there already)" if report.done_before else ""
    print(f"Aligned {report.aligned:,} of {report.photos:,} photos into {args.out}{before}")


if __name__ == "__main__":
    raise SystemExit(main())
