"""A small painting kit for sprites. It works in template coordinates, with a margin all round."""

from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import ArrayLike

from masks.banks import Bank
from masks.faces import TEMPLATE_SIDE

MARGIN = 8
SIDE = TEMPLATE_SIDE + 2 * MARGIN
CENTRE = TEMPLATE_SIDE / 2
#: The coordinates of the canvas's columns (1, SIDE) and rows (SIDE, 1).
X = np.arange(-MARGIN, SIDE - MARGIN, dtype=np.float32)[None]
Y = X.T
#: The three inks, shaped to multiply with a (SIDE, SIDE) field.
MAIN, ACCENT, LIGHT = np.eye(3, dtype=np.float32)[:, :, None, None]
_SUBPIXEL_BITS = 4


class Sprite(NamedTuple):
    pixels: np.ndarray  # uint8 (h, w, 4): three inks multiplied by opacity, then opacity
    left: int  # template coordinates of the first pixel
    top: int
    palettes: Bank[np.ndarray]


class Canvas:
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


def _fixed_point(points: ArrayLike) -> np.ndarray:
    return ((np.asarray(points) + MARGIN) * 2**_SUBPIXEL_BITS).astype(np.int32)


def blank() -> np.ndarray:
    return np.zeros((SIDE, SIDE), np.uint8)


def as_area(drawn: np.ndarray) -> np.ndarray:
    return drawn * np.float32(1 / 255)


def filled(*outlines: ArrayLike) -> np.ndarray:
    """The area inside any of the outlines."""
    drawn = blank()
    for outline in outlines:
        cv2.fillPoly(drawn, [_fixed_point(outline)], 255, cv2.LINE_AA, _SUBPIXEL_BITS)
    return as_area(drawn)


def stroked(*lines: ArrayLike, width: float = 1, closed: bool = False) -> np.ndarray:
    """The area under lines with round ends."""
    points = [_fixed_point(line) for line in lines]
    thickness = max(1, round(width))
    return as_area(
        cv2.polylines(blank(), points, closed, 255, thickness, cv2.LINE_AA, _SUBPIXEL_BITS)
    )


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
