"""The `--align` option of the commands that take faces."""

from __future__ import annotations

import argparse
import logging
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from msml.errors import MSMLError

if TYPE_CHECKING:
    import numpy as np

logger = logging.getLogger(__name__)

DETECTOR_HELP = "YuNet's ONNX file (default: downloaded on first use)"


def add_alignment_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--align", action="store_true", help="the images are photos: find and align each face"
    )
    parser.add_argument(
        "--detector", type=Path, metavar="FILE", help=f"for --align: {DETECTOR_HELP}"
    )


def face_reader(args: argparse.Namespace) -> Callable[[np.ndarray, str], np.ndarray]:
    """A function from an RGB image and its name to the face that a model should see."""
    if args.align:
        return _aligner(args.detector)
    if args.detector:
        raise MSMLError("--detector has no effect without --align. Add --align.")
    return _size_checker()


def _aligner(model: Path | None) -> Callable[[np.ndarray, str], np.ndarray]:
    from msml.inference.alignment import align_face
    from msml.inference.detector import FaceDetector

    detector = FaceDetector(model)

    def align(photo: np.ndarray, name: str) -> np.ndarray:
        faces = detector.find(photo)
        if len(faces) == 0:
            raise MSMLError(
                f"No face found in {name}. Leave it out, or run msml-align first, "
                "which lists all such photos and can take your own landmarks."
            )
        if len(faces) > 1:
            logger.warning("%s shows %d faces; using the largest.", name, len(faces))
        return align_face(photo, faces[0])

    return align


def _size_checker() -> Callable[[np.ndarray, str], np.ndarray]:
    from msml.inference.alignment import is_plainly_unaligned

    warned = False

    def check(image: np.ndarray, name: str) -> np.ndarray:
        nonlocal warned
        if not warned and is_plainly_unaligned(image):
            warned = True
            logger.warning(
                "%s is %d×%d, which looks like a photo and not an aligned face. "
                "Results on photos mean little: add --align.",
                name,
                *image.shape[1::-1],
            )
        return image

    return check
