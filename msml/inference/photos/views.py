"""Shrunk, cut and turned views of a photo, which know the way back to its pixels."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np

_TILE_OVERLAP = 128


class View(NamedTuple):
    pixels: np.ndarray
    to_photo: np.ndarray
    """A 3×3 matrix for (x, y, 1), where whole numbers are the middles of pixels."""

    @property
    def zoom(self) -> float:
        return 1 / float(np.hypot(*self.to_photo[0, :2]))

    def in_photo(self, points: np.ndarray) -> np.ndarray:
        return points @ self.to_photo[:2, :2].T + self.to_photo[:2, 2]

    def turned(self, quarters: int) -> "View":
        """Turned anticlockwise."""
        pixels, to_photo = self
        for _ in range(quarters):
            to_photo = to_photo @ [[0, -1, pixels.shape[1] - 1], [1, 0, 0], [0, 0, 1]]
            pixels = cv2.rotate(pixels, cv2.ROTATE_90_COUNTERCLOCKWISE)
        return View(pixels, to_photo)

    def shrunk(self, longest_side: int) -> "View":
        pixels, to_self = whole_view(self.pixels, longest_side)
        return View(pixels, self.to_photo @ to_self)

    def tiles(self, side: int) -> Iterator["View"]:
        """Overlapping parts of at most `side` pixels; only the view itself if it is that small."""
        height, width = self.pixels.shape[:2]
        for top, left in itertools.product(_starts(height, side), _starts(width, side)):
            pixels = self.pixels[top : top + side, left : left + side]
            yield View(pixels, self.to_photo @ [[1, 0, left], [0, 1, top], [0, 0, 1]])


def whole_view(photo: np.ndarray, longest_side: int) -> View:
    """The photo, shrunk or enlarged."""
    zoom = longest_side / max(photo.shape[:2])
    width, height = (max(1, round(side * zoom)) for side in photo.shape[1::-1])
    return _resized(photo, width, height)


def close_view(photo: np.ndarray, centre: np.ndarray, reach: float, side: int) -> View:
    """A square of `side` pixels that shows `reach` of the photo's. Beyond the photo it is black."""
    zoom, size = side / reach, np.array(photo.shape[1::-1])
    corner = centre - reach / 2
    left, top = np.clip(corner, 0, size - 1).astype(int).tolist()
    right, bottom = np.clip(corner + reach + 2, 1, size).astype(int).tolist()
    part = photo[top:bottom, left:right]
    # A warp reads only four pixels for each that it writes, so it must not shrink by much.
    part, to_part = whole_view(part, round(max(part.shape[:2]) * (zoom if zoom < 0.7 else 1)))
    to_part[:2, 2] += left, top
    to_photo = np.array([[1 / zoom, 0, corner[0]], [0, 1 / zoom, corner[1]], [0, 0, 1]])
    matrix = np.linalg.solve(to_photo, to_part)[:2]
    return View(cv2.warpAffine(part, matrix, (side, side)), to_photo)


def _starts(length: int, side: int) -> range:
    return range(0, max(1, length - _TILE_OVERLAP), side - _TILE_OVERLAP)


def _resized(image: np.ndarray, width: int, height: int) -> View:
    halvings = 0
    while image.shape[0] >= 2 * height and image.shape[1] >= 2 * width:
        # Exact halving is several times faster than any other ratio.
        even = image[: image.shape[0] // 2 * 2, : image.shape[1] // 2 * 2]
        image = cv2.resize(even, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
        halvings += 1
    across, down = image.shape[1] / width * 2**halvings, image.shape[0] / height * 2**halvings
    if image.shape[:2] != (height, width):
        # What is left is less than a halving, for which this still reads every pixel.
        image = cv2.resize(image, (width, height), interpolation=cv2.INTER_LINEAR)
    return View(
        image, np.array([[across, 0, (across - 1) / 2], [0, down, (down - 1) / 2], [0, 0, 1]])
    )
