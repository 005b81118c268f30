"""Which way a head is turned, and how a worn thing looks on it."""

from functools import cache
from typing import NamedTuple

import cv2
import numpy as np

from masks.canvas import CENTRE, MARGIN, SIDE, Sprite, X, Y
from masks.faces import is_colour

_LARGEST_YAW, _YAW_STEP = 70, 7
_COARSE_SIDE = 28
_CHEEKS, _MIDDLE = np.s_[13:26], np.s_[14:21, 10:18]
_SKIN_TOLERANCE = 0.05
# A profile's skin lies about a quarter of the crop off centre.
_DEGREES_PER_CROP = 260
# Alignment keeps the mean of the five points in place, and the nose pulls that forward.
_PIVOT_DEPTH = 3.6


class Surface(NamedTuple):
    """What a sprite is wrapped on, in template pixels. Depths are in front of the eyes."""

    half_width: float
    sides: float
    """How far its sides lie behind its front."""
    squareness: float
    """2 for a round cross-section, and more for a flat front."""
    front: tuple[tuple[float, float], ...]
    """Rows, and the depth of its middle there."""


OVER_THE_NOSE = Surface(42, 62, 1.7, ((52, 8), (73, 22), (95, 16), (118, 6)))
BEFORE_THE_EYES = Surface(45, 60, 8, ((52, 8),))
ON_THE_HEAD = Surface(44, 75, 1.8, ((-8, 4), (20, 14), (38, 24)))


def estimate_yaw(face: np.ndarray) -> float:
    """Roughly how many degrees an aligned face is turned to image right; 0 for a grey one.

    A turned head shows more cheek on the side that it turns away from.
    """
    if not is_colour(face):
        return 0
    coarse = cv2.resize(face, (_COARSE_SIDE,) * 2, interpolation=cv2.INTER_AREA) + np.float32(8)
    hues = coarse / coarse.sum(2, keepdims=True)
    skin = np.median(hues[_MIDDLE].reshape(-1, 3), 0)
    alike = np.exp(-np.square(hues[_CHEEKS] - skin).sum(2) / _SKIN_TOLERANCE**2).sum(0)
    columns = (np.arange(_COARSE_SIDE) + 0.5) / _COARSE_SIDE - 0.5
    return float(-_DEGREES_PER_CROP * (alike @ columns) / (alike.sum() + 1))


def turned(sprite: Sprite, surface: Surface, yaw: float) -> Sprite:
    """A sprite that was drawn from the front, on a head that is turned by `yaw` degrees."""
    steps = round(min(max(yaw, -_LARGEST_YAW), _LARGEST_YAW) / _YAW_STEP)
    if not steps:
        return sprite
    height = len(sprite.pixels)
    columns = _source_columns(surface, steps * _YAW_STEP)[sprite.top + MARGIN :][:height]
    rows = np.repeat(np.arange(height, dtype=np.float32)[:, None], SIDE, 1)
    pixels = cv2.remap(sprite.pixels, columns - sprite.left, rows, cv2.INTER_LINEAR)
    return sprite._replace(pixels=pixels, left=-MARGIN)


@cache
def _source_columns(surface: Surface, yaw: int) -> np.ndarray:
    """For each pixel of the canvas, the column that shows there. Far outside where none does."""
    if yaw < 0:
        return 2 * CENTRE - 1 - _source_columns(surface, -yaw)[:, ::-1]
    across = np.linspace(-SIDE / 2, SIDE / 2, 4 * SIDE)
    share = np.abs(across) / surface.half_width
    around = 1 - (1 - share.clip(max=1) ** surface.squareness) ** (1 / surface.squareness)
    behind = surface.sides * (around + (share - 1).clip(0))
    sine, cosine = np.sin(np.radians(yaw)), np.cos(np.radians(yaw))
    rows = []
    heights, depths = zip(*surface.front, strict=True)
    for front in np.interp(Y[:, 0], heights, depths):
        seen = CENTRE + across * cosine + (front - _PIVOT_DEPTH - behind) * sine
        last = seen.argmax() + 1  # What lies further round is hidden.
        rows.append(np.interp(X[0], seen[:last], CENTRE + across[:last], -SIDE, -SIDE))
    columns = np.array(rows, np.float32)
    return np.where(columns == -SIDE, np.float32(4 * SIDE), columns)
