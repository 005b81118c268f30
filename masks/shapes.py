"""Geometric occluders."""

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from masks import palettes
from masks.compose import Box, enclosed, irregular_outline, occlude_box, recoloured
from masks.drawing import SIDE, bank, oval, swatches
from masks.faces import Occluded, check_face, uncovered

_CIRCLE = oval(0, 0, 1, 1)[None]
_BLOCK_FILLS = ("black", "white", "noise")

_FLAT = np.full((SIDE, SIDE, 3), (230, 0, 0), np.uint8)


def rectangle(face: np.ndarray, rng: np.random.Generator) -> Occluded:
    check_face(face)
    size, shape, x, y, *look = rng.random(9).tolist()
    share, aspect = 0.03 + 0.32 * size, 2.8 ** (2 * shape - 1)
    across = max(1, int(math.sqrt(share * aspect) * face.shape[1]))
    down = max(1, int(math.sqrt(share / aspect) * face.shape[0]))
    return _fill(face, _anywhere(face, across, down, x, y), np.ones((down, across), bool), look)


def ellipse(face: np.ndarray, rng: np.random.Generator) -> Occluded:
    check_face(face)
    size, shape, turn, x, y, *look = rng.random(10).tolist()
    # Just inside 20 to 40%, since whole pixels add a little to the area.
    share, aspect = 0.2 + 0.185 * size, 1 + 0.9 * shape
    long, short = math.sqrt(share * aspect / math.pi), math.sqrt(share / aspect / math.pi)
    cos, sin = math.cos(turn * math.pi), math.sin(turn * math.pi)
    reach_x, reach_y = math.hypot(long * cos, short * sin), math.hypot(long * sin, short * cos)
    matrix = [
        (long * cos, -short * sin, reach_x + x * (1 - 2 * reach_x)),
        (long * sin, short * cos, reach_y + y * (1 - 2 * reach_y)),
    ]
    return _fill(face, *enclosed(cv2.transform(_CIRCLE, np.array(matrix))[0], face), look)


def polygon(face: np.ndarray, rng: np.random.Generator) -> Occluded:
    check_face(face)
    chances = rng.random(10).tolist()
    return _fill(face, *enclosed(irregular_outline(chances[:5]), face), chances[5:])


@dataclass(frozen=True)
class Block:
    """A square of `share` of the area, stretched only if the image is too narrow to hold it."""

    share: float = 0.4
    fill: str = "black"

    def __post_init__(self) -> None:
        is_number = isinstance(self.share, numbers.Real) and not isinstance(self.share, bool)
        if not (is_number and 0 <= self.share <= 1):
            raise ValueError(f"A block's share must be a number from 0 to 1, got {self.share!r}.")
        if self.fill not in _BLOCK_FILLS:
            raise ValueError(
                f"Unknown block fill {self.fill!r}. Choose from: {', '.join(_BLOCK_FILLS)}."
            )

    def __call__(self, face: np.ndarray, rng: np.random.Generator) -> Occluded:
        image, covered = uncovered(face)
        height, width = covered.shape
        area = self.share * height * width
        across = down = round(math.sqrt(area))
        if down > height:
            across, down = round(area / height), height
        elif across > width:
            across, down = width, round(area / width)
        box = _anywhere(face, across, down, *rng.random(2))
        if self.fill == "noise":
            image[box] = rng.integers(0, 256, image[box].shape, np.uint8)
        else:
            image[box] = 255 if self.fill == "white" else 0
        covered[box] = True
        return image, covered


@bank(16)
def _static(rng: np.random.Generator) -> np.ndarray:
    return rng.integers(0, 150, (SIDE, SIDE, 3), np.uint8)


def _fill(face: np.ndarray, box: Box, inside: np.ndarray, chances: Sequence[float]) -> Occluded:
    """Occlude with a flat colour, noise or a material, from five uniform random numbers."""
    style, entry, colours, x, y = chances
    swatch = _FLAT if style < 0.2 else (_static if style < 0.3 else swatches).pick(entry)
    down, across = inside.shape
    if max(down, across) > SIDE:
        inks = cv2.resize(swatch, (across, down))
    else:
        top, left = int(y * (SIDE - down)), int(x * (SIDE - across))
        inks = swatch[top : top + down, left : left + across]
    return occlude_box(face, box, inside, recoloured(inks, palettes.everyday.pick(colours), face))


def _anywhere(face: np.ndarray, across: int, down: int, x: float, y: float) -> Box:
    """A box wholly inside the image."""
    top, left = int(y * (face.shape[0] - down + 1)), int(x * (face.shape[1] - across + 1))
    return np.s_[top : top + down, left : left + across]
