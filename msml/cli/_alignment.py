"""The flags of every command that reads faces."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from msml.cli._common import positive_int
from msml.errors import MSMLError

if TYPE_CHECKING:
    from msml.inference.photos.reader import FaceReader

_SEARCH_FLAGS = ("detector", "face", "smallest_face", "detector_score", "template", "realign")


def add_alignment_flags(parser: argparse.ArgumentParser, every_face: bool = False) -> None:
    """`every_face` is for a command that can use several faces from one photo."""
    parser.add_argument(
        "--align",
        action=argparse.BooleanOptionalAction,
        help="align every image, or none (default: photos, but not crops of the model's size)",
    )
    add_search_flags(parser, every_face)


def add_search_flags(parser: argparse.ArgumentParser, every_face: bool) -> None:
    choices = ["largest", "central"] + ["all"] * every_face
    parser.add_argument("--face", choices=choices, help="which to take, of several in a photo")
    parser.add_argument(
        "--smallest-face",
        type=positive_int,
        metavar="PIXELS",
        help="the width of the smallest face to look for; a larger one is quicker",
    )
    parser.add_argument(
        "--detector-score",
        type=float,
        metavar="SCORE",
        help="how sure the detector must be of a face, from 0.3 to 1 (default: 0.6)",
    )
    parser.add_argument(
        "--template",
        choices=["scaled", "insightface"],
        help="insightface cuts crops of 128 pixels as InsightFace does (default: scaled)",
    )
    parser.add_argument(
        "--realign",
        action=argparse.BooleanOptionalAction,
        help="put right the crops of covered faces, which mislead the detector (default: yes)",
    )
    add_detector_flag(parser)
    add_ignore_flag(parser)


def add_detector_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--detector",
        type=Path,
        metavar="FILE",
        help="YuNet's ONNX file (default: downloaded on first use)",
    )


def add_ignore_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--ignore",
        action="append",
        default=[],
        metavar="PATTERN",
        help="pass over the files and folders that match, such as 'old*'; may be repeated",
    )


def load_reader(args: argparse.Namespace, default: str = "largest") -> FaceReader:
    """The reader that the flags ask for. `default` is the face to take without `--face`."""
    from msml.inference.photos.aligner import Aligner
    from msml.inference.photos.reader import FaceReader

    align = getattr(args, "align", None)
    if align is False:
        refuse_search_flags(args, "with --no-align")
    aligner = Aligner(
        args.detector,
        getattr(args, "face", None) or default,
        smallest_face=getattr(args, "smallest_face", None),
        detector_score=getattr(args, "detector_score", None),
        template=getattr(args, "template", None) or "scaled",
        realign=getattr(args, "realign", None) is not False,
    )
    return FaceReader(aligner, align, getattr(args, "ignore", ()))


def refuse_search_flags(args: argparse.Namespace, when: str, but: str = "") -> None:
    """For a use of the command that looks for no faces."""
    for flag in _SEARCH_FLAGS:
        if flag != but and getattr(args, flag, None) not in (None, False):
            raise MSMLError(f"--{flag.replace('_', '-')} has no effect {when}. Leave it out.")
