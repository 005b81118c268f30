"""Where sprites go: worn on the template, or held anywhere in front of the face."""

import math
from collections.abc import Sequence

import numpy as np

from masks.banks import Bank
from masks.canvas import CENTRE, Sprite
from masks.compose import Pose, paste_sprite
from masks.faces import TEMPLATE_SIDE, Occluded, check_face


def wear(
    sprites: Bank[Sprite], face: np.ndarray, rng: np.random.Generator, level: float, play: float
) -> Occluded:
    """Put a sprite where it was drawn, give or take `play` pixels about the row `level`."""
    check_face(face)
    entry, colours, *place = rng.random(8).tolist()
    sprite = sprites.pick(entry)
    pose = worn_pose(sprite, face, level, play, place)
    return paste_sprite(face, sprite.pixels, sprite.palettes.pick(colours), pose)


def worn_pose(
    sprite: Sprite, face: np.ndarray, level: float, play: float, at: Sequence[float]
) -> Pose:
    """From six uniform random numbers. If the first is below a half, the sprite is mirrored."""
    side, x, y, wider, taller, tilt = at
    across, down = face.shape[1] / TEMPLATE_SIDE, face.shape[0] / TEMPLATE_SIDE
    return Pose(
        pivot=(CENTRE - sprite.left, level - sprite.top),
        target=((CENTRE + (2 * x - 1) * play) * across, (level + (2 * y - 1) * play) * down),
        scale=(
            math.copysign(0.96 + 0.12 * wider, side - 0.5) * across,
            (0.97 + 0.1 * taller) * down,
        ),
        angle=(2 * tilt - 1) * play * 0.02,
    )


def loose_pose(pixels: np.ndarray, face: np.ndarray, scale: float, at: Sequence[float]) -> Pose:
    """Any place and any angle, from four uniform random numbers."""
    x, y, side, turn = at
    return Pose(
        pivot=(pixels.shape[1] / 2, pixels.shape[0] / 2),
        target=((0.18 + 0.64 * x) * face.shape[1], (0.2 + 0.68 * y) * face.shape[0]),
        scale=(math.copysign(scale, side - 0.5), scale),
        angle=turn * math.tau,
    )
