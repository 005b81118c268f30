"""Noticing photos that are given where aligned faces are needed."""

import logging
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np

from masks import TEMPLATE
from msml.errors import MSMLError
from msml.images import resize
from msml.inference.photos.aligner import Aligner
from msml.inference.photos.alignment import TEMPLATE_SIZE
from msml.inference.photos.detector import FaceDetector

logger = logging.getLogger(__name__)

_SAMPLE = 32
_LARGEST_USUAL_CROP = 224
_ALIGNED_BOX_HEIGHT = 100
_MARGIN = 24  # The detector places its points better with some room around the face.


def warn_if_unaligned(
    count: int,
    image: Callable[[int], np.ndarray],
    source: str,
    way_out: str = "Add --align.",
    detector: FaceDetector | str | Path | None = None,
) -> bool:
    """Look at a sample of `count` images, and log one warning if they are no aligned faces.

    `source` names them in the warning, and `way_out` ends it. Without `detector`, the cached one
    is used, and if there is none only the images' sizes are judged: nothing is downloaded.
    Images that cannot be read are passed over.
    """
    if not isinstance(detector, FaceDetector):
        detector = Aligner(detector).detector_at_hand()
    evidence = _evidence(count, image, detector)
    if evidence:
        logger.warning(
            "%s looks unaligned: %s. Results on photos that are not aligned mean little. %s",
            source,
            evidence,
            way_out,
        )
    return bool(evidence)


def _evidence(
    count: int, image: Callable[[int], np.ndarray], detector: FaceDetector | None
) -> str | None:
    faces = []
    for index in np.linspace(0, count - 1, min(count, _SAMPLE)).round().astype(int).tolist():
        try:
            picture = image(index)
        except MSMLError:
            continue
        height, width = picture.shape[:2]
        face = _measure(picture, detector) if detector and height == width else None
        if face:
            faces.append(face)
        elif height != width or height > _LARGEST_USUAL_CROP:
            return f"it has a picture of {width}×{height} pixels"
    return _misfit(*np.array(faces).T) if faces else None


def _measure(picture: np.ndarray, detector: FaceDetector) -> tuple[float, float] | None:
    """The face's size as a share of the template's, and its distance from there in pixels."""
    padding = (_MARGIN,) * 4
    view = cv2.copyMakeBorder(resize(picture, TEMPLATE_SIZE), *padding, cv2.BORDER_CONSTANT)
    face = max(detector.glance(view), key=lambda face: face.size, default=None)
    if face is None:
        return None
    # The points of a profile lie close together, but its box is as high as ever.
    spread = np.sqrt(face.points.var(axis=0).sum() / TEMPLATE.var(axis=0).sum())
    shift = face.points.mean(axis=0) - _MARGIN - TEMPLATE.mean(axis=0)
    return np.sqrt(spread * face.box[3] / _ALIGNED_BOX_HEIGHT), np.hypot(*shift)


def _misfit(sizes: np.ndarray, shifts: np.ndarray) -> str | None:
    # Aligned sets have median sizes of 0.9 to 1 and shifts of 2 to 6, masks and profiles included.
    # Single faces stray much further, so the limits widen for a small sample.
    noise = 1 / np.sqrt(len(sizes))
    size, shift = np.median(sizes), np.median(shifts)
    if not 0.87 - 0.2 * noise < size < 1.2 + 0.4 * noise:
        return f"the faces are {size:.0%} of the template's size"
    if shift > 6 + 32 * noise:
        return f"the faces lie {shift / TEMPLATE_SIZE:.0%} of the image from the template's place"
    small = int((sizes < 0.72).sum())
    if small >= max(4, len(sizes) / 5):
        return f"{small} of {len(sizes)} faces are far smaller than the template"
    return None
