"""A small painting kit for occluders.

A sprite is a finished drawing, and a bank keeps many, since drawing is far slower than pasting.
A field is a float32 (SIDE, SIDE) array over the template and a margin around it. An area is a
field from 0 to 1. Colours are amounts of three inks, which a palette later turns into RGB.
"""

import string
import zlib
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

import cv2
import numpy as np
from numpy.typing import ArrayLike

from masks.faces import TEMPLATE_SIDE

T = TypeVar("T")

MARGIN = 8
SIDE = TEMPLATE_SIDE + 2 * MARGIN
CENTRE = TEMPLATE_SIDE / 2
#: The coordinates of the canvas's columns (1, SIDE) and rows (SIDE, 1).
X = np.arange(-MARGIN, SIDE - MARGIN, dtype=np.float32)[None]
Y = X.T
#: The three inks, shaped to multiply with a (SIDE, SIDE) field.
MAIN, ACCENT, LIGHT = np.eye(3, dtype=np.float32)[:, :, None, None]
_SUBPIXEL_BITS = 4

_LETTERS = list(string.ascii_uppercase * 2 + string.ascii_lowercase + string.digits)


class Bank(Generic[T]):
    """`size` results of `draw`. Each depends on its number alone, never on the order of use."""

    def __init__(self, draw: Callable[[np.random.Generator], T], size: int) -> None:
        self._draw = draw
        self._seed = zlib.crc32(draw.__name__.encode())
        self._entries: list[T | None] = [None] * size

    def pick(self, chance: float) -> T:
        """The entry for a uniform random number in [0, 1)."""
        number = int(chance * len(self._entries))
        entry = self._entries[number]
        if entry is None:
            entry = self._entries[number] = self._draw(np.random.default_rng([self._seed, number]))
        return entry


def bank(size: int) -> Callable[[Callable[[np.random.Generator], T]], Bank[T]]:
    """Turn a drawing function into a bank of its results. Its name is the bank's seed."""
    return lambda draw: Bank(draw, size)


class Sprite(NamedTuple):
    pixels: np.ndarray  # uint8 (h, w, 4): three inks multiplied by opacity, then opacity
    left: int  # template coordinates of the first pixel
    top: int
    palettes: Bank[np.ndarray]


class Canvas:
    """A drawing in progress: three inks, and how opaque each pixel is."""

    def __init__(self) -> None:
        self._inks = np.zeros((3, SIDE, SIDE), np.float32)
        self.opacity = np.zeros((SIDE, SIDE), np.float32)

    def paint(self, area: np.ndarray, inks: np.ndarray) -> None:
        """Lay `inks` over what is there, as opaquely as `area` (0 to 1) says."""
        self._inks += (inks - self._inks) * area
        self.opacity += (1 - self.opacity) * area

    def shade(self, brightness: np.ndarray) -> None:
        self._inks *= brightness

    def shine(self, amount: np.ndarray) -> None:
        """Add a highlight, which unlike shading shows on black too."""
        self._inks[2] += np.maximum(amount, 0) * self.opacity

    def sprite(self, palettes: Bank[np.ndarray], softness: float, yaw: float = 0) -> Sprite:
        """Finish: blur by `softness`, and turn the head so that the nose moves `yaw` pixels."""
        planes = [*np.clip(self._inks, 0, self.opacity), self.opacity]
        pixels = cv2.convertScaleAbs(cv2.merge(planes), alpha=255)
        if yaw:
            columns = X + MARGIN - yaw * (1.4 * np.exp(-(((X - CENTRE) / 36) ** 2)) - 0.6)
            map_x, map_y = np.broadcast_arrays(columns.astype(np.float32), Y + MARGIN)
            pixels = cv2.remap(
                pixels, map_x.copy(), map_y.copy(), cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE
            )
        pixels = cv2.GaussianBlur(pixels, (5, 5), softness)
        x, y, width, height = cv2.boundingRect(cv2.extractChannel(pixels, 3))
        return Sprite(
            pixels[y : y + height, x : x + width].copy(), x - MARGIN, y - MARGIN, palettes
        )


# Outlines, areas and light.


def _fixed_point(points: ArrayLike) -> np.ndarray:
    return ((np.asarray(points) + MARGIN) * 2**_SUBPIXEL_BITS).astype(np.int32)


def _as_area(drawn: np.ndarray) -> np.ndarray:
    return drawn * np.float32(1 / 255)


def filled(*outlines: ArrayLike) -> np.ndarray:
    """The area inside any of the outlines."""
    drawn = np.zeros((SIDE, SIDE), np.uint8)
    for outline in outlines:
        cv2.fillPoly(drawn, [_fixed_point(outline)], 255, cv2.LINE_AA, _SUBPIXEL_BITS)
    return _as_area(drawn)


def stroked(*lines: ArrayLike, width: float = 1, closed: bool = False) -> np.ndarray:
    """The area under lines with round ends."""
    drawn, points = np.zeros((SIDE, SIDE), np.uint8), [_fixed_point(line) for line in lines]
    cv2.polylines(drawn, points, closed, 255, max(1, round(width)), cv2.LINE_AA, _SUBPIXEL_BITS)
    return _as_area(drawn)


def rounded(corners: ArrayLike, passes: int = 3) -> np.ndarray:
    """Cut a closed outline's corners into curves. A corner given twice stays sharp."""
    points = np.asarray(corners, float)
    for _ in range(passes):
        step = (np.concatenate([points[1:], points[:1]]) - points) / 4
        points = np.hstack([points + step, points + 3 * step]).reshape(-1, 2)
    return points


def oval(x: float, y: float, across: float, down: float, squareness: float = 2) -> np.ndarray:
    """An ellipse's outline, which nears a rectangle as `squareness` rises above 2."""
    angles = np.linspace(0, 2 * np.pi, 40, endpoint=False)
    circle = np.column_stack([np.cos(angles), np.sin(angles)])
    return np.sign(circle) * np.abs(circle) ** (2 / squareness) * (across, down) + (x, y)


def mirrored(points: ArrayLike) -> np.ndarray:
    """The same points on the other side of the face, in reverse order."""
    return np.asarray(points)[::-1] * (-1, 1) + (2 * CENTRE, 0)


def blurred(field: np.ndarray, radius: float) -> np.ndarray:
    box = (2 * round(radius) + 1,) * 2
    return cv2.blur(cv2.blur(field, box), box)


def slope(height: np.ndarray, light: float) -> np.ndarray:
    """How much a surface faces a light that stands at this angle from straight above."""
    across, down = np.sin(light) / 2, np.cos(light) / 2
    return cv2.filter2D(height, -1, np.array([(0, -down, 0), (-across, 0, across), (0, down, 0)]))


def bulge(area: np.ndarray, radius: float, light: float) -> np.ndarray:
    """The brightness of `area` as a solid whose edges curve away over `radius` pixels."""
    height = blurred(area, radius)
    return 0.5 + 0.4 * height + slope(height, light) * float(0.5 * radius + 0.3)


# Noise, prints and materials.


def noise(rng: np.random.Generator, across: float, down: float | None = None) -> np.ndarray:
    """Smooth noise of about unit spread, with features of this size in pixels."""
    cells = (int(SIDE / (down or across)) + 2, int(SIDE / across) + 2)
    grid = (rng.random(cells, np.float32) - 0.5) * 4
    return cv2.resize(grid, (SIDE, SIDE), interpolation=cv2.INTER_CUBIC)


def clouds(rng: np.random.Generator) -> np.ndarray:
    """Noise at every scale, as on natural surfaces."""
    roughness = rng.uniform(0.3, 0.8)
    field = noise(rng, 40)
    for octave, size in enumerate((14, 5, 2), 1):
        field += noise(rng, size) * roughness**octave
    return field * 0.8


def ramp(rng: np.random.Generator) -> np.ndarray:
    """Distance in pixels from the centre, along a random direction."""
    angle = rng.uniform(0, 2 * np.pi)
    return (X - CENTRE) * float(np.cos(angle)) + (Y - CENTRE) * float(np.sin(angle))


def edge(field: np.ndarray) -> np.ndarray:
    """The area where `field` is positive, with a soft border one unit wide."""
    return np.clip(field + 0.5, 0, 1)


def lettering(rng: np.random.Generator, x: float, y: float, scale: float, rows: int) -> np.ndarray:
    drawn = np.zeros((SIDE, SIDE), np.uint8)
    weight = int(rng.integers(1, 3))
    for row in range(rows):
        word = "".join(_LETTERS[i] for i in rng.integers(len(_LETTERS), size=rng.integers(2, 12)))
        start = (int(x + MARGIN - len(word) * scale * 9), int(y + MARGIN + row * scale * 32))
        cv2.putText(drawn, word, start, cv2.FONT_HERSHEY_SIMPLEX, scale, 255, weight, cv2.LINE_AA)
    return _as_area(drawn)


def _pattern(rng: np.random.Generator) -> np.ndarray:
    """The inked area of a print: stripes, checks, dots, blotches, grain, text or a fade."""
    style, period = rng.integers(8), 4 * 6 ** rng.random()
    wobble = noise(rng, 30) * rng.uniform(0, 2.5)
    if style == 0:
        return edge(2 * np.sin((ramp(rng) + wobble) * (6.3 / period)) - rng.uniform(0, 1.5))
    if style <= 2:
        skew = rng.uniform(-0.7, 0.7)
        warp = np.sin((X + skew * Y + wobble) * (6.3 / period))
        weft = np.sin((Y - skew * X + wobble) * (6.3 / period))
        if style == 1:
            return (edge(3 * warp - 1) + edge(3 * weft - 1)) / 2
        return edge(3 * (warp + weft - rng.uniform(0.7, 1.5)))
    if style <= 4:
        return edge(3 * (noise(rng, period / 2) - rng.uniform(0, 1.1)))
    if style == 5:
        return edge(0.4 * (noise(rng, 30, period / 4) + wobble / 2))
    if style == 6:
        return lettering(rng, CENTRE, rng.uniform(15, 60), rng.uniform(0.25, 0.8), rows=6)
    return edge(ramp(rng) / rng.uniform(10, 90) + 0.25 * clouds(rng))


def printed(rng: np.random.Generator, base: np.ndarray, plain_share: float) -> np.ndarray:
    """The inks of a material: `base` alone, or with one or two prints on it."""
    if rng.random() < plain_share:
        return base
    first, second = (ACCENT, LIGHT) if rng.random() < 0.7 else (LIGHT, ACCENT)
    inks = base + (first - base) * (_pattern(rng) * rng.uniform(0.4, 1))
    if rng.random() < 0.4:
        inks += (second - inks) * _pattern(rng)
    return inks


@bank(160)
def swatches(rng: np.random.Generator) -> np.ndarray:
    """A uint8 (SIDE, SIDE, 3) square of some unevenly lit material, in inks."""
    surface = clouds(rng)
    brightness = 0.8 + surface * rng.uniform(0, 0.15) + ramp(rng) * rng.uniform(0, 0.005)
    brightness += slope(surface, rng.normal()) * rng.uniform(0, 0.5)
    inks = printed(rng, MAIN, plain_share=0.25) * np.maximum(brightness, 0)
    pixels = cv2.convertScaleAbs(cv2.merge(list(inks)), alpha=255)
    return cv2.GaussianBlur(pixels, (5, 5), rng.uniform(0.3, 1))
