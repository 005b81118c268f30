"""A face's quality: how far its picture can be trusted to tell its owner from a stranger.

Quality runs from 0 to 1, and is that of the face's worst fault. Each fault has a measure, a value
up to which it is harmless, and a limit at which the face is too poor to judge.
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
    """Between its two values, quality falls with the measure's logarithm."""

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
    _Measure("blocky", 0.1, 0.02),  # Grain on edges: those between flat tiles have none.
)
_HARMLESS, _LIMIT = np.array([each[1:] for each in _MEASURES]).T
_SIDE = 56
_DIRECTIONS = ((0, 1), (1, 0), (1, 1), (1, -1))
_SECOND_DIFFERENCE = np.array([1, -2, 1], np.float32)
_BLACK, _WHITE = 3, 245
_NO_DETAIL = 0.25

# The cosine to a blank picture: harmless, and the limit.
_BLANK_HARMLESS, _BLANK_LIMIT = 0.25, 0.45
_USUAL_SIZE = 128


class QualityGauge:
    """Rates faces for one model. `embed` gives the unit embeddings of a list of RGB images."""

    def __init__(self, embed: Callable[[list[np.ndarray]], np.ndarray]) -> None:
        self._embed = embed

    def rate(self, faces: np.ndarray, embeddings: np.ndarray) -> tuple[np.ndarray, list[str]]:
        """Each face's quality and worst fault, from its pixels and its unit embedding."""
        measures = np.array([_measure(face) for face in faces]).clip(1e-6)
        in_pixels = np.log(measures / _HARMLESS) / np.log(_LIMIT / _HARMLESS)
        likeness = (embeddings @ self._blanks.T).max(1, initial=-1)
        # Among fewer numbers, chance alone gives higher cosines.
        likeness *= min(1, embeddings.shape[1] / _USUAL_SIZE) ** 0.5
        in_model = (likeness - _BLANK_HARMLESS) / (_BLANK_LIMIT - _BLANK_HARMLESS)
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

        A recogniser puts all that it cannot make out in one corner of its space, whatever the
        cause. A model that puts clear drawn faces there too is not asked, and gives no rows.
        """
        clear = [draw_face(person, 0) for person in range(3)]
        tiles = cv2.resize(clear[0], (8, 8), interpolation=cv2.INTER_AREA)
        blanks = [
            cv2.resize(tiles, clear[0].shape[:2], interpolation=cv2.INTER_NEAREST),
            cv2.blur(cv2.blur(clear[1], (25, 25)), (25, 25)),
            np.zeros_like(clear[0]),
            np.random.default_rng(0).integers(256, size=clear[0].shape, dtype=np.uint8),
        ]
        of_clear, of_blanks = np.split(self._embed(clear + blanks), [len(clear)])
        return of_blanks[:0] if (of_clear @ of_blanks.T).max() > _BLANK_LIMIT else of_blanks


def _measure(face: np.ndarray) -> tuple[float, ...]:
    """The measures in the table above, from brow to mouth, away from any black margin.

    A cover's own pattern should not count, so grain is taken from the better half of the face.
    """
    grey = cv2.cvtColor(face, cv2.COLOR_RGB2GRAY).astype(np.float32)
    side = min(len(grey), _SIDE)
    grey = cv2.resize(grey, (side, side), interpolation=cv2.INTER_AREA)
    top, bottom, left, right = (round(edge * side / _SIDE) for edge in (14, 50, 12, 44))

    def middle(image: np.ndarray, down: int = 0, across: int = 0) -> np.ndarray:
        return image[top + down : bottom + down, left + across : right + across]

    def bends(image: np.ndarray, step: int, directions: int = 4) -> np.ndarray:
        """The size of the second difference: (directions, rows, columns)."""
        sums = [
            middle(image, y * step, x * step) + middle(image, -y * step, -x * step)
            for y, x in _DIRECTIONS[:directions]
        ]
        return np.abs(np.array(sums) - 2 * middle(image))

    coarse = bends(cv2.GaussianBlur(grey, (0, 0), 2), min(3, side - bottom)).mean((1, 2)) + 1e-3
    sharpness = bends(cv2.GaussianBlur(grey, (0, 0), 0.8), 1).mean((1, 2)) / coarse
    finest = bends(grey, 1, 2)
    grain = np.abs(middle(cv2.sepFilter2D(grey, -1, _SECOND_DIFFERENCE, _SECOND_DIFFERENCE)))
    halves = slice(len(grain) // 2), slice(len(grain) // 2, None)
    edges = finest.max(0)
    return (
        sharpness[:2].min(),
        sharpness[2:].min(),
        min(_median(grain[half]) for half in halves) / coarse.mean(),
        min((finest[:, half].mean((1, 2)) / coarse[:2]).max() for half in halves),
        coarse.mean(),
        (middle(grey) > _BLACK).mean(),
        (middle(grey) < _WHITE).mean(),
        _median(grain[edges > 1] / edges[edges > 1]) if edges.max() > 1 else 1,
    )


def _median(values: np.ndarray) -> float:
    return np.sort(values, None)[values.size // 2]  # Several times quicker than NumPy's own.
