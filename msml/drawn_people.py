"""Synthetic cartoon people on the five-point template, for the demo and for checking a model."""

import colorsys
import functools
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import ArrayLike

from masks import TEMPLATE

__all__ = ["draw_face"]

_SIDE = 112
_OVERSAMPLING = 2
_SUBPIXEL_BITS = 3
_MIDDLE = 56
(_EYE_X, _EYE_Y), _, (_, _NOSE_Y), (_MOUTH_X, _MOUTH_Y), _ = TEMPLATE.tolist()

_WHITE, _INK = np.array((250, 248, 244)), np.array((38, 28, 30))
_SKINS = np.array(
    [(248, 214, 188), (240, 196, 160), (214, 160, 116), (172, 118, 82), (128, 86, 62)]
)
_HAIRS = np.array(
    [(40, 34, 38), (70, 42, 30), (112, 64, 30), (232, 190, 84), (178, 68, 34), (204, 204, 212)]
)
_IRISES = np.array([(96, 58, 32), (58, 128, 204), (62, 146, 88), (176, 126, 44), (44, 38, 44)])
_LIPS = np.array([(204, 50, 66), (226, 116, 132), (150, 78, 66), (132, 44, 96), (226, 108, 70)])
# An arc from one end to the other: how far across (-1 to 1), and how far it bows (0 to 1).
_ACROSS = np.linspace(-1, 1, 13)
_BOW = 1 - _ACROSS**2


@dataclass(frozen=True)
class _Person:
    """What stays the same between photos. Lengths are in pixels at 112."""

    skin: np.ndarray
    hair: np.ndarray
    iris: np.ndarray
    lips: np.ndarray
    head: tuple[float, ...]  # half-width, taper of the jaw, chin's row, ears' size
    haircut: tuple[float, ...]  # lowest row, volume, hairline's row, parting's side, fringe's drop
    brows: tuple[float, ...]  # height, weight, arch, slant
    eyes: tuple[float, ...]  # half-width, half-height, slant
    nose: tuple[float, ...]  # half-width, length
    mouth: tuple[float, ...]  # half-width, fullness
    beard: int  # 1 a moustache, 2 a goatee, 3 a full beard, otherwise none
    blush: float
    marks: np.ndarray  # (x, y, radius) of each mole or freckle


@functools.lru_cache(maxsize=4096)
def _person(number: int, seed: int) -> _Person:
    rng = np.random.default_rng([seed, number, 0])

    def between(*ranges: tuple[float, float]) -> tuple[float, ...]:
        return tuple(rng.uniform(low, high) for low, high in ranges)

    freckles = 14 * (rng.random() < 0.25)
    count = freckles or rng.integers(3)
    marks = rng.uniform((14, 63, 1.2), (27, 72 if freckles else 84, 2), (count, 3))
    marks[:, 0] = _MIDDLE + marks[:, 0] * rng.choice((-1, 1), count)
    marks[:, 2] *= 0.55 if freckles else 1
    return _Person(
        skin=rng.choice(_SKINS),
        hair=rng.choice(_HAIRS),
        iris=rng.choice(_IRISES),
        lips=rng.choice(_LIPS),
        head=between((34, 42), (0, 0.25), (107, 114), (4, 7)),
        haircut=between((60, 135), (3, 10), (14, 26), (-0.8, 0.8), (6, 22)),
        brows=between((10, 14), (1.2, 4.5), (1.5, 4), (-0.6, 1.8)),
        eyes=between((6, 9), (4.2, 6.5), (-8, 8)),
        nose=between((4, 10), (6, 20)),
        mouth=between((_MIDDLE - _MOUTH_X - 3, _MIDDLE - _MOUTH_X + 2), (1.5, 4.5)),
        beard=int(rng.integers(8)),
        blush=max(0, rng.uniform(-0.2, 0.4)),
        marks=marks,
    )


class _Sketch:
    """An oversampled picture, drawn on in template coordinates."""

    _UNIT = _OVERSAMPLING << _SUBPIXEL_BITS

    def __init__(self, background: np.ndarray) -> None:
        self.pixels = cv2.resize(background, (_SIDE * _OVERSAMPLING,) * 2)
        self.shift = 0.0  # to the right, for features on a turned head

    def oval(
        self, colour: np.ndarray, x: float, y: float, across: float, down: float, tilt: float = 0
    ) -> None:
        centre = (int((x + self.shift) * self._UNIT), int(y * self._UNIT))
        axes = (int(across * self._UNIT), int(down * self._UNIT))
        cv2.ellipse(self.pixels, centre, axes, tilt, 0, 360, colour.tolist(), -1, 8, _SUBPIXEL_BITS)

    def line(self, colour: np.ndarray, xs: ArrayLike, ys: ArrayLike, width: float) -> None:
        thickness = max(1, round(width * _OVERSAMPLING))
        points = [self._points(xs, ys)]
        cv2.polylines(self.pixels, points, False, colour.tolist(), thickness, 8, _SUBPIXEL_BITS)

    def band(self, colour: np.ndarray, xs: np.ndarray, top: np.ndarray, bottom: np.ndarray) -> None:
        """Fill between two curves."""
        outline = np.concatenate([self._points(xs, top), self._points(xs, bottom)[::-1]])
        cv2.fillPoly(self.pixels, [outline], colour.tolist(), 8, _SUBPIXEL_BITS)

    def _points(self, xs: ArrayLike, ys: ArrayLike) -> np.ndarray:
        points = np.array([np.add(xs, self.shift), ys]).T * self._UNIT
        return points.astype(np.int32, order="C")


def draw_face(person: int, photo: int, seed: int = 0, size: int = _SIDE) -> np.ndarray:
    """One picture of a made-up person, as uint8 RGB (size, size, 3). The arguments alone decide it.

    Args:
        person: Which person, from 0.
        photo: Which picture, from 0. Pose, expression, light, clothes and background change.
        seed: Each seed has people of its own.
        size: The width and height in pixels.
    """
    who = _person(person, seed)
    rng = np.random.default_rng([seed, person, 1, photo])
    wall, shirt, turn, gaze, blink, surprise, smile, laugh = rng.random(8).tolist()
    corners = _hsv(wall, 0.28, 0.86) + rng.uniform(-22, 22, (2, 2, 1))
    sketch = _Sketch(corners.astype(np.uint8))
    _draw_head(sketch, who, _hsv(shirt, 0.55, 0.65))
    sketch.shift = 6 * turn - 3
    _draw_cheeks_and_nose(sketch, who)
    _draw_mouth(sketch, who, smile=1 + 5 * smile, opening=max(0, 10 * laugh - 5))
    _draw_eyes(sketch, who, gaze=4 * gaze - 2, openness=1.05 - 0.3 * blink, lift=2.5 * surprise)
    return _photograph(sketch.pixels, rng, size)


def _hsv(hue: float, saturation: float, value: float) -> np.ndarray:
    return np.array(colorsys.hsv_to_rgb(hue, saturation, value)) * 255


def _blend(base: np.ndarray, other: np.ndarray, share: float) -> np.ndarray:
    return base + (other - base) * share


def _draw_head(sketch: _Sketch, who: _Person, shirt: np.ndarray) -> None:
    width, taper, chin, ears = who.head
    hair_end, volume, hairline, parting, drop = who.haircut
    shadow = who.skin * (0.86, 0.8, 0.78)
    angles = np.linspace(0, np.pi, 25)
    across, down = np.cos(angles), np.sin(angles)
    crown = 56 - (46 + volume * 0.7) * down**0.8
    length, flare = (hair_end - 56, volume + 2) if hair_end > 95 else (4, volume * 0.6)
    sketch.band(who.hair * 0.8, _MIDDLE + (width + flare) * across, crown, 56 + length * down**0.2)
    sketch.oval(shirt, _MIDDLE, 128, 58, 24)
    sketch.oval(shadow, _MIDDLE, 104, 21, 20)
    for side in (-1, 1):
        sketch.oval(shadow, _MIDDLE + side * width, 62, ears, ears + 3)

    xs = _MIDDLE + width * across
    jaw = 56 + (chin - 56) * down ** (0.75 + 2 * taper)
    sketch.band(who.skin, xs, 56 - 46 * down, jaw)
    if who.beard == 3:
        sketch.band(
            _blend(who.hair, who.skin, 0.1), xs, np.minimum(62 + 30 * down, 82), jaw + 3 * down
        )
    from_parting = np.abs(across - parting) / (1 + abs(parting))
    fringe = np.maximum(hairline + drop * from_parting**0.7, 56 - 46 * down)
    sketch.band(shadow, xs, fringe - 1, fringe + 2.5)
    sketch.band(who.hair, _MIDDLE + (width + volume * 0.6) * across, crown, fringe)


def _draw_cheeks_and_nose(sketch: _Sketch, who: _Person) -> None:
    for side in (-1, 1):
        sketch.oval(_blend(who.skin, _LIPS[0], who.blush * 0.8), _MIDDLE + side * 22, 71, 7.5, 5)
    for x, y, radius in who.marks.tolist():
        sketch.oval(who.skin * (0.62, 0.5, 0.42), x, y, radius, radius)
    width, length = who.nose
    shadow = who.skin * (0.9, 0.82, 0.79)
    sketch.oval(shadow, _MIDDLE, _NOSE_Y - length / 2 + 2, width * 0.45, length / 2 + 1)
    sketch.oval(shadow, _MIDDLE, _NOSE_Y + 1, width, 2 + width * 0.3)
    underside = _NOSE_Y + 2 + width * 0.3 * _BOW
    sketch.line(who.skin * (0.66, 0.54, 0.5), _MIDDLE + width * _ACROSS, underside, 1.2)


def _draw_mouth(sketch: _Sketch, who: _Person, smile: float, opening: float) -> None:
    width, fullness = who.mouth
    xs, parting = _MIDDLE + width * _ACROSS, _MOUTH_Y - 1.5 + smile * (_BOW - 0.3)
    lower = parting + opening * _BOW
    if who.beard == 2:
        sketch.oval(who.hair, _MIDDLE, who.head[2] - 4, 9, 7)
    lips, swell = _blend(who.skin * 0.85, who.lips, 0.7), fullness * np.sqrt(_BOW)
    sketch.band(lips, xs, parting - 0.8 * swell, lower + 1.1 * swell)
    sketch.band(_WHITE if opening > 1.5 else lips * 0.5, xs, parting, lower + 0.4)
    if who.beard in (1, 2):
        sketch.band(who.hair, xs, 86 - 7 * np.sqrt(_BOW), 87.5 - 2 * _BOW)


def _draw_eyes(sketch: _Sketch, who: _Person, gaze: float, openness: float, lift: float) -> None:
    width, height, slant = who.eyes
    brow_height, brow_weight, arch, brow_slant = who.brows
    height *= openness
    iris = min(height, 0.72 * width)
    for side in (-1, 1):
        x = _MIDDLE + side * (_MIDDLE - _EYE_X)
        sketch.oval(_INK, x, _EYE_Y - 1, width + 0.6, height + 0.3, side * slant)
        sketch.oval(_WHITE, x, _EYE_Y, width, height, side * slant)
        sketch.oval(who.iris, x + gaze, _EYE_Y, iris, iris)
        sketch.oval(_INK, x + gaze, _EYE_Y, iris * 0.45, iris * 0.45)
        sketch.oval(_WHITE, x + gaze - iris / 3, _EYE_Y - iris / 3, 0.9, 0.9)
        brow = _EYE_Y - brow_height + 1 - lift - arch * (_BOW - 0.5) + side * brow_slant * _ACROSS
        sketch.line(who.hair * 0.65, x + (width + 1) * _ACROSS, brow, brow_weight)


def _photograph(pixels: np.ndarray, rng: np.random.Generator, size: int) -> np.ndarray:
    """Shrink the sketch, misalign it a little, and light it from one side with a tinted lamp."""
    roll, zoom, x, y, warmth, exposure = rng.uniform(-1, 1, 6).tolist()
    image = cv2.resize(pixels, (size, size), interpolation=cv2.INTER_AREA)
    matrix = cv2.getRotationMatrix2D((size / 2, size * 0.6), 5 * roll, 1 + 0.04 * zoom)
    matrix[:, 2] += (0.015 * size * x, 0.015 * size * y)
    image = cv2.warpAffine(image, matrix, (size, size), borderMode=cv2.BORDER_REPLICATE)
    lamp = np.array([1 + 0.06 * warmth, 1, 1 - 0.08 * warmth]) * (122 + 10 * exposure)
    light = (lamp * rng.uniform(0.88, 1.12, (2, 2, 1))).astype(np.uint8)
    return cv2.multiply(image, cv2.resize(light, (size, size)), scale=1 / 128)
