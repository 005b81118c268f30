"""Putting an occlusion on a face: where it goes, and blending it in.

This runs for every training sample, so it makes few calls, in uint8, on the bounding box alone.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from masks.drawing import CENTRE, Bank, Sprite, bank, rounded
from masks.faces import TEMPLATE_SIDE, Occluded, check_face, is_colour, uncovered

_LUMA = np.array([[0.299, 0.587, 0.114]], np.float32)
# A soft edge's faintest pixels are left alone, so that the mask follows what can be seen.
_FAINTEST_OPACITY = 64
Box = tuple[slice, slice]


class Pose(NamedTuple):
    """Where a picture goes: its `pivot` lands on `target`, scaled and then turned about it."""

    pivot: tuple[float, float]
    target: tuple[float, float]
    scale: tuple[float, float]  # negative mirrors
    angle: float

    def affine(self) -> tuple[float, float, float, float, float, float]:
        """The 2×3 matrix for `cv2.warpAffine`, row by row."""
        (px, py), (tx, ty), (sx, sy), angle = self
        cos, sin = math.cos(angle), math.sin(angle)
        a, b, c, d = cos * sx, -sin * sy, sin * sx, cos * sy
        return a, b, tx - a * px - b * py, c, d, ty - c * px - d * py


def paste_sprite(face: np.ndarray, pixels: np.ndarray, palette: np.ndarray, pose: Pose) -> Occluded:
    """Blend a uint8 (h, w, 4) picture, whose colours are multiplied by its opacity."""
    a, b, x, c, d, y = pose.affine()
    height, width = pixels.shape[:2]
    xs = (x, x + a * width, x + b * height, x + a * width + b * height)
    ys = (y, y + c * width, y + d * height, y + c * width + d * height)
    left, right = max(int(min(xs)), 0), min(int(max(xs)) + 2, face.shape[1])
    top, bottom = max(int(min(ys)), 0), min(int(max(ys)) + 2, face.shape[0])
    if left >= right or top >= bottom:
        return uncovered(face)
    box = np.s_[top:bottom, left:right]
    matrix = np.array([(a, b, x - left), (c, d, y - top)])
    placed = cv2.warpAffine(pixels, matrix, (right - left, bottom - top))
    opacity = cv2.extractChannel(placed, 3)
    colours = recoloured(cv2.cvtColor(placed, cv2.COLOR_RGBA2RGB), palette, face)
    clearness = cv2.bitwise_not(opacity)
    if is_colour(face):
        clearness = cv2.cvtColor(clearness, cv2.COLOR_GRAY2RGB)
    blended = cv2.add(colours, cv2.multiply(face[box], clearness, scale=1 / 255))
    return occlude_box(face, box, opacity >= _FAINTEST_OPACITY, blended)


def occlude_box(face: np.ndarray, box: Box, inside: np.ndarray, fill: np.ndarray) -> Occluded:
    """Replace the pixels of `box` with `fill`, where the bool array `inside` is true."""
    image, covered = face.copy(), np.zeros(face.shape[:2], bool)
    cv2.copyTo(fill, inside.view(np.uint8), image[box])
    covered[box] = inside
    return image, covered


def wear(
    sprites: Bank[Sprite], face: np.ndarray, rng: np.random.Generator, level: float, jitter: float
) -> Occluded:
    """Put a sprite where it was drawn, give or take `jitter` pixels about the row `level`."""
    check_face(face)
    entry, colours, *place = rng.random(8).tolist()
    sprite = sprites.pick(entry)
    pose = worn_pose(sprite, face, level, jitter, place)
    return paste_sprite(face, sprite.pixels, sprite.palettes.pick(colours), pose)


def worn_pose(
    sprite: Sprite, face: np.ndarray, level: float, jitter: float, at: Sequence[float]
) -> Pose:
    """A worn sprite's pose, from six uniform random numbers. A first below 0.5 mirrors it."""
    side, x, y, wider, taller, tilt = at
    across, down = face.shape[1] / TEMPLATE_SIDE, face.shape[0] / TEMPLATE_SIDE
    return Pose(
        pivot=(CENTRE - sprite.left, level - sprite.top),
        target=((CENTRE + (2 * x - 1) * jitter) * across, (level + (2 * y - 1) * jitter) * down),
        scale=(
            math.copysign(0.96 + 0.12 * wider, side - 0.5) * across,
            (0.97 + 0.1 * taller) * down,
        ),
        angle=(2 * tilt - 1) * jitter * 0.02,
    )


def loose_pose(pixels: np.ndarray, face: np.ndarray, scale: float, at: Sequence[float]) -> Pose:
    """A held object's pose, at any place and angle, from four uniform random numbers."""
    x, y, side, turn = at
    return Pose(
        pivot=(pixels.shape[1] / 2, pixels.shape[0] / 2),
        target=((0.18 + 0.64 * x) * face.shape[1], (0.2 + 0.68 * y) * face.shape[0]),
        scale=(math.copysign(scale, side - 0.5), scale),
        angle=turn * math.tau,
    )


def recoloured(inks: np.ndarray, palette: np.ndarray, face: np.ndarray) -> np.ndarray:
    """`inks` in a palette's colours, or in their greys for a grey face."""
    return cv2.transform(inks, palette if is_colour(face) else _LUMA @ palette)


def enclosed(outline: np.ndarray, face: np.ndarray) -> tuple[Box, np.ndarray]:
    """The box and bool mask of an (n, 2) outline, given in shares of the width and height."""
    height, width = face.shape[:2]
    points = (outline * (width, height)).astype(np.int32)
    x, y, across, down = cv2.boundingRect(points)
    left, top = min(max(x, 0), width - 1), min(max(y, 0), height - 1)
    right, bottom = min(max(x + across, 1), width), min(max(y + down, 1), height)
    drawn = np.zeros((bottom - top, right - left), np.uint8)
    cv2.fillPoly(drawn, [points], 1, offset=(-left, -top))
    return np.s_[top:bottom, left:right], drawn.view(bool)


@bank(512)
def _irregular_outlines(rng: np.random.Generator) -> np.ndarray:
    """Jagged or smooth, around the origin, and of area 1."""
    count = rng.integers(5, 15)
    angles = (np.arange(count) + rng.uniform(-0.4, 0.4, count)) * 2 * np.pi / count
    radii = 1 + rng.uniform(-1, 1, (count, 1)) * rng.uniform(0.15, 0.55)
    corners = np.column_stack([np.cos(angles), np.sin(angles)]) * radii * (rng.uniform(1, 1.7), 1)
    outline = rounded(corners, passes=2 * int(rng.integers(2)))
    return outline / math.sqrt(cv2.contourArea(outline.astype(np.float32)))


def irregular_outline(chances: Sequence[float]) -> np.ndarray:
    """An outline around 6 to 35% of the image, from five uniform random numbers."""
    entry, share, turn, x, y = chances
    size = math.sqrt(0.06 + 0.29 * share)
    cos, sin = size * math.cos(turn * math.tau), size * math.sin(turn * math.tau)
    matrix = np.array([(cos, -sin, 0.2 + 0.6 * x), (sin, cos, 0.2 + 0.6 * y)])
    return cv2.transform(_irregular_outlines.pick(entry)[None], matrix)[0]
