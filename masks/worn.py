"""Occluders that turn with the head: garments, alone or together, wrapped on it by its yaw."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import cv2
import numpy as np

from masks.compose import paste_sprite, worn_pose
from masks.drawing import CENTRE, MARGIN, SIDE, Bank, Sprite, X, Y
from masks.faces import Occluded, is_colour, uncovered
from masks.garments import caps, fitted_masks, hats, hoods, sunglasses

# In degrees. A yaw is rounded to a step, so that its warp can be cached.
_LARGEST_YAW, _YAW_STEP, _YAW_NOISE = 70, 7, 5
_COARSE_SIDE = 28
_CHEEKS, _MIDDLE = np.s_[13:26], np.s_[14:21, 10:18]
_SKIN_TOLERANCE = 0.05
# A profile's skin lies about a quarter of the crop off centre.
_DEGREES_PER_CROP = 260
# Alignment keeps the mean of the five points in place, and the nose pulls that forward.
_PIVOT_DEPTH = 3.6


class _Surface(NamedTuple):
    """What a sprite is wrapped on, in template pixels. Depths are in front of the eyes."""

    half_width: float
    sides: float
    """How far its sides lie behind its front."""
    squareness: float
    """2 for a round cross-section, and more for a flat front."""
    front: tuple[tuple[float, float], ...]
    """Rows, and the depth of its middle there."""


_OVER_THE_NOSE = _Surface(42, 62, 1.7, ((52, 8), (73, 22), (95, 16), (118, 6)))
_BEFORE_THE_EYES = _Surface(45, 60, 8, ((52, 8),))
_ON_THE_HEAD = _Surface(44, 75, 1.8, ((-8, 4), (20, 14), (38, 24)))


class _Garment(NamedTuple):
    sprites: Bank[Sprite]
    surface: _Surface
    level: float
    """The row that it sits on."""
    jitter: float
    """How many pixels it may be shifted by."""


GARMENTS = {
    "worn_mask": _Garment(fitted_masks, _OVER_THE_NOSE, 80, 3),
    "sunglasses": _Garment(sunglasses, _BEFORE_THE_EYES, 52, 2),
    "cap": _Garment(caps, _ON_THE_HEAD, 35, 3),
    "hat": _Garment(hats, _ON_THE_HEAD, 35, 3),
    "hood": _Garment(hoods, _ON_THE_HEAD._replace(front=((56, 4),)), 60, 3),
}
#: Outfits, each from the skin outwards, and how often the kind `worn` draws them.
OUTFITS = {
    ("worn_mask",): 0.4,
    ("sunglasses",): 0.25,
    ("worn_mask", "cap"): 0.1,
    ("worn_mask", "hat"): 0.03,
    ("worn_mask", "hood"): 0.03,
    ("worn_mask", "sunglasses"): 0.03,
    ("sunglasses", "cap"): 0.05,
    ("sunglasses", "hat"): 0.03,
    ("cap",): 0.04,
    ("hat",): 0.02,
    ("hood",): 0.02,
}


class Outfit:
    """An occluder that puts on `garments`, from the skin outwards. `yaw` is estimated if None."""

    def __init__(self, garments: Sequence[str], yaw: float | None = None) -> None:
        if yaw is not None and not (isinstance(yaw, int | float) and abs(yaw) <= 90):
            raise ValueError(f"yaw must be from -90 to 90 degrees, got {yaw!r}.")
        self._garments, self._yaw = tuple(garments), yaw

    def __call__(self, face: np.ndarray, rng: np.random.Generator) -> Occluded:
        image, covered = uncovered(face)
        noise = rng.normal(0, _YAW_NOISE)
        yaw = estimate_yaw(image) + noise if self._yaw is None else self._yaw
        for name in self._garments:
            sprites, surface, level, jitter = GARMENTS[name]
            entry, colours, side, *place = rng.random(8).tolist()
            is_mirrored = side < 0.5
            sprite = turned(sprites.pick(entry), surface, -yaw if is_mirrored else yaw)
            pose = worn_pose(sprite, image, level, jitter, [side, *place])
            image, more = paste_sprite(image, sprite.pixels, sprite.palettes.pick(colours), pose)
            covered |= more
        return image, covered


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


def turned(sprite: Sprite, surface: _Surface, yaw: float) -> Sprite:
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
def _source_columns(surface: _Surface, yaw: int) -> np.ndarray:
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
