"""Telling photos from aligned crops, by their size and by where the detector finds the face."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import cv2
import numpy as np

from masks import TEMPLATE
from msml.errors import MSMLError
from msml.images import as_rgb, resize
from msml.inference.photos.aligner import Aligner
from msml.inference.photos.alignment import TEMPLATE_SIZE, similarity_transform
from msml.inference.photos.crops import CropSizes, Shape, shape_of
from msml.inference.photos.detector import FaceDetector
from msml.parallel import map_in_threads

SAMPLE = 32
_DOUBLED = (2 * TEMPLATE_SIZE, 2 * TEMPLATE_SIZE)
_NARROW_CROPS = ((112, 96), (224, 192))
_ALIGNED_BOX_HEIGHT = 100
_MARGIN = 24  # The detector places its points better with some room around the face.


class Framing(NamedTuple):
    """Which images of a set are aligned crops. The rest are photos."""

    crops: frozenset[Shape] | CropSizes
    evidence: str | None = None
    """Why some are taken for photos."""


def sample_of(rows: Sequence[int], image: Callable[[int], np.ndarray]) -> Iterator[np.ndarray]:
    """Images from the first to the last, read on demand. Unreadable ones are passed over."""
    for at in np.linspace(0, len(rows) - 1, min(len(rows), SAMPLE)).round().astype(int).tolist():
        with suppress(MSMLError):
            yield image(rows[at])


def judge_framing(sample: Iterable[np.ndarray], sizes: CropSizes, aligner: Aligner) -> Framing:
    """Judge a set by a sample of it.

    The usual sizes of crop are believed unless a detector is at hand and disagrees. Any other
    square needs the detector's word, so this raises `NoDetectorError` if that cannot be had.
    """
    own: list[np.ndarray] = []
    others: list[np.ndarray] = []
    shapes: set[Shape] = set()
    for image in sample:
        height, width = shape = shape_of(image)
        if shape in sizes:
            own.append(sizes.squared(image))
        elif height == width:
            others.append(resize(image, TEMPLATE_SIZE))
            shapes.add(shape)
        else:
            return Framing(sizes, f"it has a picture of {width}×{height} pixels")
    if others and (evidence := _against_other_squares(others, shapes, sizes, aligner)):
        return Framing(sizes, evidence)
    detector = aligner.detector_at_hand() if own else None
    if detector and (evidence := _against_own_size(own, detector)):
        return Framing(frozenset(), evidence)
    squares = {(side, side) for side in (*sizes.sides, TEMPLATE_SIZE)}
    return Framing(frozenset(shapes | squares | ({sizes.narrow} if sizes.narrow else set())))


def are_photos(
    images: Sequence[np.ndarray] | np.ndarray, sizes: CropSizes, aligner: Aligner
) -> bool:
    """For images of one size that a program hands over, which may be crops of any size."""
    if not len(images):
        return False
    shape = shape_of(as_rgb(images[0]))
    if sizes.is_surely_crop(shape) or shape in _NARROW_CROPS:
        return False
    sample = sample_of(range(len(images)), lambda at: as_rgb(images[at]))
    return judge_framing(sample, sizes, aligner).evidence is not None


def _against_own_size(images: list[np.ndarray], detector: FaceDetector) -> str | None:
    evidence = _misfit(_measure_all(images, detector), doubt=1)
    if evidence and len(images[0]) % 128 == 0:  # They may be on InsightFace's template.
        inner = [resize(image, 128)[:TEMPLATE_SIZE, 8:-8] for image in images]
        return _misfit(_measure_all(inner, detector), doubt=1) and evidence
    return evidence


def _against_other_squares(
    images: list[np.ndarray], shapes: set[Shape], sizes: CropSizes, aligner: Aligner
) -> str | None:
    largest = max(shapes)
    is_usual = len(shapes) == 1 and (sizes.is_surely_crop(largest) or largest == _DOUBLED)
    detector = aligner.detector_at_hand() if is_usual else aligner.detector
    if detector is None:
        return None
    faces = _measure_all(images, detector)
    if not is_usual and 2 * len(faces) < len(images):
        return f"its pictures of {largest[0]}×{largest[0]} pixels are not filled by a face"
    # Aligning a crop again costs little, and scoring a photo costs everything.
    return _misfit(faces, doubt=0.25 if is_usual or len(faces) >= SAMPLE // 4 else 0)


def _measure_all(images: list[np.ndarray], detector: FaceDetector) -> list[tuple[float, ...]]:
    each = map_in_threads if len(images) > SAMPLE // 4 else map
    return [face for face in each(partial(_measure, detector=detector), images) if face]


def _measure(image: np.ndarray, detector: FaceDetector) -> tuple[float, ...] | None:
    """The face's size as a share of the template's, its distance from there, and its tilt."""
    view = cv2.copyMakeBorder(resize(image, TEMPLATE_SIZE), *(_MARGIN,) * 4, cv2.BORDER_CONSTANT)
    face = max(detector.glance(view), key=lambda face: face.size, default=None)
    if face is None:
        return None
    # The points of a profile lie close together, but its box is as high as ever.
    spread = np.sqrt(face.points.var(axis=0).sum() / TEMPLATE.var(axis=0).sum())
    shift = face.points.mean(axis=0) - _MARGIN - TEMPLATE.mean(axis=0)
    size = np.sqrt(spread * face.box[3] / _ALIGNED_BOX_HEIGHT)
    cosine, sine = similarity_transform(face.points)[:, 0]
    return size, np.hypot(*shift), abs(np.degrees(np.arctan2(sine, cosine)))


def _misfit(faces: list[tuple[float, ...]], doubt: float) -> str | None:
    """`doubt` is how much of its benefit a small sample gets, from 0 to 1."""
    if not faces:
        return None
    # Aligned sets have median sizes of 0.9 to 1 and shifts of 2 to 6, masks and profiles included.
    # Single faces stray much further, so the limits widen for a small sample.
    noise = doubt / np.sqrt(len(faces))
    size, shift, tilt = np.median(faces, axis=0)
    if not 0.87 - 0.2 * noise < size < 1.2 + 0.4 * noise:
        return f"the faces are {size:.0%} of the template's size"
    if shift > 6 + 32 * noise:
        return f"the faces lie {shift / TEMPLATE_SIZE:.0%} of the image from the template's place"
    if doubt < 1 and tilt > 8 + 20 * noise:
        return f"the faces are tilted by {tilt:.0f}°"
    small = sum(face[0] < 0.72 for face in faces)
    if small >= max(4, len(faces) / 5):
        return f"{small} of {len(faces)} faces are far smaller than the template"
    return None
