"""What people wear, alone and together, turned with the head."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import cv2
import numpy as np

from masks import palettes
from masks.compose import paste_sprite, worn_pose
from masks.drawing import (
    ACCENT,
    CENTRE,
    LIGHT,
    MAIN,
    MARGIN,
    SIDE,
    Bank,
    Canvas,
    Sprite,
    X,
    Y,
    bank,
    bulge,
    edge,
    filled,
    lettering,
    noise,
    oval,
    printed,
    slope,
)
from masks.face_masks import fitted_masks
from masks.faces import Occluded, is_colour, uncovered
from masks.glasses import sunglasses

# Which way a head is turned, and how a worn thing looks on it.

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


# Caps, hats and hoods.

_ACROSS = (X - CENTRE) / 42


@bank(64)
def caps(rng: np.random.Generator) -> Sprite:
    canvas, light, front = Canvas(), rng.normal(0, 0.6), rng.uniform(24, 42)
    crown = _crown(rng, front + 2 + 5 * _ACROSS**2)
    canvas.paint(crown, printed(rng, MAIN, plain_share=0.85) * _cloth(rng, crown, light))
    depth, curve = rng.uniform(7, 18), rng.uniform(4, 14)
    if rng.random() < 0.7:
        logo = lettering(rng, CENTRE, front - depth - 6, rng.uniform(0.35, 0.9), rows=1)
        canvas.paint(logo * crown, ACCENT if rng.random() < 0.5 else LIGHT)
    tip = front - 3 + curve * _ACROSS**2
    peak = edge(tip - Y) * edge(Y - tip + depth * (1 - 0.7 * _ACROSS**2))
    peak *= edge(rng.uniform(39, 46) - np.abs(X - CENTRE))
    ink = (MAIN if rng.random() < 0.75 else ACCENT) * rng.uniform(0.4, 1.1)
    canvas.paint(peak, ink * _cloth(rng, peak, light))
    return canvas.sprite(palettes.cloth, softness=rng.uniform(0.3, 0.8))


@bank(64)
def hats(rng: np.random.Generator) -> Sprite:
    """Knitted, or with a brim."""
    canvas, light, front = Canvas(), rng.normal(0, 0.6), rng.uniform(22, 40)
    hem = front + rng.uniform(3, 14) * _ACROSS**2
    crown = _crown(rng, hem)
    inks = printed(rng, MAIN, plain_share=0.6)
    if rng.random() < 0.55:
        ribs = np.sin(X * rng.uniform(1, 2.2)) * rng.uniform(0.02, 0.14)
        fold = 0.35 * np.exp(-((Y - hem + rng.uniform(12, 22)) ** 2) / 3)
        canvas.paint(crown, inks * (_cloth(rng, crown, light) + ribs - fold))
    else:
        canvas.paint(crown, inks * _cloth(rng, crown, light))
        canvas.paint(crown * edge(Y - front + rng.uniform(16, 24)), ACCENT * 0.7)
        lower = front + rng.uniform(-6, 8) * _ACROSS**2
        brim = edge(lower - Y) * edge(Y - lower + rng.uniform(6, 16))
        canvas.paint(brim, inks * _cloth(rng, brim, light) * rng.uniform(0.4, 1))
    return canvas.sprite(palettes.cloth, softness=rng.uniform(0.3, 0.8))


@bank(48)
def hoods(rng: np.random.Generator) -> Sprite:
    """Also headscarves, which lie closer."""
    canvas, light, top = Canvas(), rng.normal(0, 0.6), rng.uniform(14, 38)
    across, down = rng.uniform(32, 44), (rng.uniform(112, 130) - top) / 2
    opening = oval(CENTRE, top + down, across, down, rng.uniform(2, 2.8))
    cloth = filled(oval(CENTRE, 66, across + rng.uniform(14, 26), 85, 2.6)) * (1 - filled(opening))
    rings = np.hypot((X - CENTRE) / across, (Y - top - down) / down)
    folds = np.sin(rings * rng.uniform(10, 25) + noise(rng, 30) * 1.5)
    lit = _cloth(rng, cloth, light) + slope(folds, light) * rng.uniform(0.1, 0.4)
    canvas.paint(cloth, printed(rng, MAIN, plain_share=0.7) * lit * edge(rings * 4 - 4).clip(0.3))
    return canvas.sprite(palettes.cloth, softness=rng.uniform(0.4, 0.9))


def _crown(rng: np.random.Generator, hem: np.ndarray) -> np.ndarray:
    dome = oval(CENTRE, 42, rng.uniform(42, 49), rng.uniform(46, 62), rng.uniform(2.2, 3))
    return filled(dome) * edge(hem - Y)


def _cloth(rng: np.random.Generator, area: np.ndarray, light: float) -> np.ndarray:
    grain = noise(rng, 1.6) * rng.uniform(0, 0.05) + noise(rng, 25) * rng.uniform(0, 0.08)
    return bulge(area, rng.uniform(3, 7), light) + grain


_YAW_NOISE = 5


class _Garment(NamedTuple):
    sprites: Bank[Sprite]
    surface: Surface
    level: float
    """The row that it sits on."""
    play: float


_GARMENTS = {
    "worn_mask": _Garment(fitted_masks, OVER_THE_NOSE, 80, 3),
    "sunglasses": _Garment(sunglasses, BEFORE_THE_EYES, 52, 2),
    "cap": _Garment(caps, ON_THE_HEAD, 35, 3),
    "hat": _Garment(hats, ON_THE_HEAD, 35, 3),
    "hood": _Garment(hoods, ON_THE_HEAD._replace(front=((56, 4),)), 60, 3),
}
GARMENTS = tuple(_GARMENTS)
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
    """Garments, from the skin outwards. Without `yaw`, the head's turn is estimated."""

    def __init__(self, garments: Sequence[str], yaw: float | None = None) -> None:
        if yaw is not None and not (isinstance(yaw, int | float) and abs(yaw) <= 90):
            raise ValueError(f"yaw must be from -90 to 90 degrees, got {yaw!r}.")
        self._garments, self._yaw = tuple(garments), yaw

    def __call__(self, face: np.ndarray, rng: np.random.Generator) -> Occluded:
        image, covered = uncovered(face)
        noise = rng.normal(0, _YAW_NOISE)
        yaw = estimate_yaw(image) + noise if self._yaw is None else self._yaw
        for name in self._garments:
            image, more = _put_on(_GARMENTS[name], image, yaw, rng)
            covered |= more
        return image, covered


def _put_on(garment: _Garment, face: np.ndarray, yaw: float, rng: np.random.Generator) -> Occluded:
    entry, colours, side, *place = rng.random(8).tolist()
    is_mirrored = side < 0.5
    sprite = turned(garment.sprites.pick(entry), garment.surface, -yaw if is_mirrored else yaw)
    pose = worn_pose(sprite, face, garment.level, garment.play, [side, *place])
    return paste_sprite(face, sprite.pixels, sprite.palettes.pick(colours), pose)
