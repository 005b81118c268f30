"""The `--align` option of the commands that take faces."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from msml.errors import MSMLError

if TYPE_CHECKING:
    import numpy as np

    from msml.inference.photos.aligner import Aligner

DETECTOR_HELP = "YuNet's ONNX file (default: downloaded on first use)"


def add_alignment_flags(parser: argparse.ArgumentParser, every_face: bool = False) -> None:
    """`every_face` is for a command that can use several faces from one photo."""
    parser.add_argument(
        "--align", action="store_true", help="the images are photos: find and align each face"
    )
    add_face_flag(parser, every_face)
    parser.add_argument("--detector", type=Path, metavar="FILE", help=DETECTOR_HELP)


def add_face_flag(parser: argparse.ArgumentParser, every_face: bool) -> None:
    choices = ["largest", "central"] + ["all"] * every_face
    parser.add_argument("--face", choices=choices, help="which to take, of several in a photo")


def load_aligner(args: argparse.Namespace, default: str = "largest") -> Aligner | None:
    """None without `--align`, when `--detector` only serves to notice unaligned faces."""
    from msml.inference.photos.aligner import Aligner

    if args.align:
        return Aligner(args.detector, args.face or default)
    if args.face:
        raise MSMLError("--face has no effect without --align. Add --align.")
    return None


def face_reader(args: argparse.Namespace) -> Callable[[np.ndarray, str], np.ndarray]:
    """A function from an RGB image and its name to the face that a model should see."""
    from msml.inference.photos.unaligned import warn_if_unaligned

    if aligner := load_aligner(args):
        return aligner.face
    left_to_check = 2

    def check(image: np.ndarray, name: str) -> np.ndarray:
        nonlocal left_to_check
        if left_to_check:
            warned = warn_if_unaligned(1, lambda _: image, name, detector=args.detector)
            left_to_check = 0 if warned else left_to_check - 1
        return image

    return check
