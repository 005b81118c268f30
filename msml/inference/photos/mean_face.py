"""How well images fit the mean aligned face: a quick opinion on framing that needs no detector."""

from collections.abc import Sequence
from functools import cache

import cv2
import numpy as np

from msml.assets import faces_of_nobody
from msml.drawn_people import draw_face

GOOD_FIT = 0.45
"""Most bare crops reach this by themselves, and hardly a photo does."""
_SIDE, _PLAY = 56, 2
_TOP, _BOTTOM, _LEFT, _RIGHT = 16, 52, 10, 46
# At these sides a face of 140% down to 40% of the template's size fits the mean face.
_OTHER_SIDES = (40, 44, 70, 80, 92, 106, 122, 140)


def fit_in_place(images: Sequence[np.ndarray]) -> float:
    """The correlation of the mean of their edges with an aligned face's, from −1 to 1."""
    edges = _mean_edges(images, _SIDE)
    around = edges[_TOP - _PLAY : _BOTTOM + _PLAY, _LEFT - _PLAY : _RIGHT + _PLAY]
    fit = _fits(around, _mean_face()).max()
    return float(fit if fit >= GOOD_FIT else max(fit, _fits(around, _mean_face(drawn=True)).max()))


def fit_elsewhere(images: Sequence[np.ndarray]) -> float:
    """The same for a face of any other size or place."""
    moved = _fits(_mean_edges(images, _SIDE), _mean_face())
    moved[_TOP - 2 * _PLAY : _TOP + 2 * _PLAY + 1, _LEFT - 2 * _PLAY : _LEFT + 2 * _PLAY + 1] = -1
    resized = (_fits(_mean_edges(images, side), _mean_face()) for side in _OTHER_SIDES)
    return float(max(fits.max() for fits in (moved, *resized)))


def _fits(edges: np.ndarray, face: np.ndarray) -> np.ndarray:
    return cv2.matchTemplate(edges, face, cv2.TM_CCOEFF_NORMED)


@cache
def _mean_face(drawn: bool = False) -> np.ndarray:
    """The demo's drawn people have other proportions than real ones."""
    faces = [draw_face(person, 0) for person in range(16)] if drawn else faces_of_nobody()[:64]
    return _mean_edges(list(faces), _SIDE)[_TOP:_BOTTOM, _LEFT:_RIGHT]


def _mean_edges(images: Sequence[np.ndarray], side: int) -> np.ndarray:
    return np.mean([_edges(image, side) for image in images], axis=0)


def _edges(image: np.ndarray, side: int) -> np.ndarray:
    """(side, side, 4): the gradient whatever the contrast, with and without its sign."""
    grey = cv2.cvtColor(np.ascontiguousarray(image), cv2.COLOR_RGB2GRAY).astype(np.float32)
    small = cv2.resize(grey, (side, side), interpolation=cv2.INTER_AREA)
    smooth = cv2.GaussianBlur(small, (0, 0), 0.8)
    across, down = cv2.Sobel(smooth, -1, 1, 0), cv2.Sobel(smooth, -1, 0, 1)
    length = cv2.magnitude(across, down)
    contrast = length + 0.5 * cv2.GaussianBlur(length, (0, 0), 4) + 4
    x, y = across / contrast, down / contrast
    return cv2.merge([x, y, x * x - y * y, 2 * x * y])
