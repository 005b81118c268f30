"""A face's quality: how far its picture can be trusted to tell its owner from a stranger.

Quality runs from 0 to 1, and is that of the face's worst fault. Each fault has a measure, a value
up to which it is harmless, and a limit at which the face is too poor to use.
"""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import cv2
import numpy as np

from msml.drawn_people import draw_face
from msml.models.files.calibration import LEAST_QUALITY

NO_FACE = "shows no face that the model can make out"
_BLURRED = "blurred or too small"


class _Measure(NamedTuple):
    """A sign of one fault. From `harmless` to `limit`, quality falls with its logarithm."""

    fault: str
    harmless: float
    limit: float


_MEASURES = (
    _Measure(_BLURRED, 0.33, 0.205),  # Fine over coarse detail, across or down: the lesser.
    _Measure(_BLURRED, 0.37, 0.245),  # The same along the diagonals.
    _Measure("noisy", 0.9, 2.3),  # Grain over coarse detail.
    _Measure("noisy", 2.0, 3.8),  # The finest over coarse detail, which stripes raise too.
    _Measure("too dark or faint", 8.0, 2.5),  # Coarse detail, in grey levels.
    _Measure("too dark or faint", 0.8, 0.03),  # The share that is not black.
    _Measure("overexposed", 0.75, 0.3),  # The share that is not white.
    _Measure("blocky", 0.55, 0.2),  # Grain on edges, times the share that is not flat.
)
_HARMLESS, _LIMIT = np.array([each[1:] for each in _MEASURES]).T
_LEAST_SIDE, _SIDE = 16, 56
_DIRECTIONS = ((0, 1), (1, 0), (1, 1), (1, -1))
_SECOND_DIFFERENCE = np.array([1, -2, 1], np.float32)
_BLACK, _WHITE = 3, 245
_NO_DETAIL, _NO_EDGE, _SHARP = 0.25, 1e6, 0.38

# The cosine to a blank picture: harmless, and the limit.
_BLANK_HARMLESS, _BLANK_LIMIT = 0.25, 0.45
_USUAL_SIZE = 128


class QualityGauge:
    """Rates faces for one model. `embed` gives the unit embeddings of a list of RGB images."""

    def __init__(self, embed: Callable[[list[np.ndarray]], np.ndarray]) -> None:
        self._embed = embed

    def rate(self, faces: np.ndarray, embeddings: np.ndarray) -> tuple[np.ndarray, list[str]]:
        """Each face's quality and worst fault, from its pixels and its unit embedding."""
        measures = _measure(faces).clip(1e-6)
        in_pixels = np.log(measures / _HARMLESS) / np.log(_LIMIT / _HARMLESS)
        likeness = (embeddings @ self._blanks.T).max(1)
        # Among fewer numbers, chance alone gives higher cosines.
        likeness *= min(1, embeddings.shape[1] / _USUAL_SIZE) ** 0.5
        in_model = (likeness - _BLANK_HARMLESS) / (_BLANK_LIMIT - _BLANK_HARMLESS)
        if in_model.max() > 0 and not self._tells_faces_from_blanks:
            in_model[:] = -np.inf
        harm = np.maximum(in_pixels.max(1), in_model)
        # A fault in the pixels blinds the model too, and says better what to mend.
        faults = [
            NO_FACE
            if model > pixels.max() and pixels.max() < 1
            else _MEASURES[pixels.argmax()].fault
            for pixels, model in zip(in_pixels, in_model, strict=True)
        ]
        for row in np.flatnonzero(measures[:, 4] < _NO_DETAIL):
            faults[row] = NO_FACE
        return (1 - (1 - LEAST_QUALITY) * harm).clip(0, 1).astype(np.float32), faults

    @cached_property
    def _blanks(self) -> np.ndarray:
        """The embeddings of pictures that show nobody.

        A recogniser puts all that it cannot make out in one corner of its space.
        """
        first, second = draw_face(0, 0), draw_face(1, 0)
        tiles = cv2.resize(first, (8, 8), interpolation=cv2.INTER_AREA)
        blanks = [
            cv2.resize(tiles, first.shape[:2], interpolation=cv2.INTER_NEAREST),
            cv2.blur(cv2.blur(second, (25, 25)), (25, 25)),
            np.zeros_like(first),
            np.random.default_rng(0).integers(256, size=first.shape, dtype=np.uint8),
        ]
        return self._embed(blanks)

    @cached_property
    def _tells_faces_from_blanks(self) -> bool:
        """False for a weak model, which puts clear faces in that corner too, and is not asked."""
        clear = self._embed([draw_face(person, 0) for person in range(3)])
        return bool((clear @ self._blanks.T).max() <= _BLANK_LIMIT)


def _measure(faces: np.ndarray) -> np.ndarray:
    """`_MEASURES` for faces of one size, from brow to mouth and away from any black margin.

    A cover's own pattern should not count, so noise is taken from the better half of a face.
    """
    side = min(max(len(faces[0]), _LEAST_SIDE), _SIDE)
    top, bottom, left, right = (round(edge * side / _SIDE) for edge in (14, 50, 12, 44))
    maps = np.empty((4, len(faces), side, side), np.float32)
    textured = []
    for face, (grey, fine, coarse, grain) in zip(faces, maps.swapaxes(0, 1), strict=True):
        large = cv2.cvtColor(face, cv2.COLOR_RGB2GRAY)
        textured.append(_textured_share(large))
        cv2.resize(large.astype(np.float32), (side, side), grey, interpolation=cv2.INTER_AREA)
        cv2.GaussianBlur(grey, (0, 0), 0.8, fine)
        cv2.GaussianBlur(grey, (0, 0), 2, coarse)
        cv2.sepFilter2D(grey, -1, _SECOND_DIFFERENCE, _SECOND_DIFFERENCE, grain)

    def middle(images: np.ndarray, down: int = 0, across: int = 0) -> np.ndarray:
        part = images[:, top + down : bottom + down, left + across : right + across]
        return part.reshape(len(images), -1)

    def bends(images: np.ndarray, step: int, directions: int = 4) -> np.ndarray:
        """The size of the second difference: (directions, faces, pixels)."""
        sums = [
            middle(images, y * step, x * step) + middle(images, -y * step, -x * step)
            for y, x in _DIRECTIONS[:directions]
        ]
        return np.abs(np.array(sums) - 2 * middle(images))

    grey, grain, finest = middle(maps[0]), np.abs(middle(maps[3])), bends(maps[0], 1, 2)
    coarse = bends(maps[2], min(3, side - bottom)).mean(2) + 1e-3
    sharpness = bends(maps[1], 1).mean(2) / coarse
    halves = slice(grey.shape[1] // 2), slice(grey.shape[1] // 2, None)
    usual_grain = [np.sort(grain[:, half])[:, grey.shape[1] // 4] for half in halves]
    edges = finest.max(0)
    on_edges = np.sort(np.where(edges > 1, grain / edges.clip(1), _NO_EDGE))
    # Blur takes the grain from edges too, and has a measure of its own.
    blur = (_SHARP / sharpness[:2].min(0).clip(1e-3)).clip(1) ** 2
    measures = (
        sharpness[:2].min(0),
        sharpness[2:].min(0),
        np.minimum(*usual_grain) / coarse.mean(0),
        np.minimum(*((finest[..., half].mean(2) / coarse[:2]).max(0) for half in halves)),
        coarse.mean(0),
        (grey > _BLACK).mean(1),
        (grey < _WHITE).mean(1),
        on_edges[np.arange(len(faces)), (edges > 1).sum(1) // 2] * textured * blur,
    )
    return np.column_stack(measures)


def _textured_share(grey: np.ndarray) -> float:
    """Of the better half of a face, the pixels that differ from the next across or down."""
    middle = grey[len(grey) // 4 : -len(grey) // 10, len(grey) // 5 : -len(grey) // 5]
    differs = (middle[1:, 1:] != middle[:-1, 1:]) | (middle[1:, 1:] != middle[1:, :-1])
    halves = differs[: len(differs) // 2], differs[len(differs) // 2 :]
    return max(np.count_nonzero(half) / max(half.size, 1) for half in halves)
