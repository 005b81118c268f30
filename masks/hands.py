"""Hands: open, pointing or closed, seen from the back or the palm."""

import math

import numpy as np

from masks import palettes
from masks.banks import bank
from masks.canvas import (
    ACCENT,
    CENTRE,
    LIGHT,
    MAIN,
    Canvas,
    Sprite,
    Y,
    blurred,
    bulge,
    filled,
    oval,
    rounded,
    stroked,
)
from masks.compose import Pose, paste_sprite
from masks.faces import TEMPLATE_SIDE, Occluded, check_face
from masks.textures import clouds, edge, noise

# The root's (x, y) and the length of each finger, from the little one to the index.
_FINGERS = ((39.0, 54.0, 33.0), (49.0, 49.0, 43.0), (60.0, 47.0, 47.0), (70.5, 49.0, 43.0))


def hand(face: np.ndarray, rng: np.random.Generator) -> Occluded:
    check_face(face)
    entry, colours, side, x, y, size, turn, rare = rng.random(8).tolist()
    sprite = _hands.pick(entry)
    height, width = face.shape[:2]
    scale = (0.7 + 0.55 * size) * math.sqrt(height * width) / TEMPLATE_SIDE
    # Mostly the arm comes from below, and from the nearer side.
    angle = turn * math.tau if rare < 0.25 else (0.5 - x) * 2.2 + (turn - 0.5) * 1.4
    pose = Pose(
        pivot=(CENTRE - sprite.left, 52 - sprite.top),
        target=((0.15 + 0.7 * x) * width, (0.35 + 0.6 * y) * height),
        scale=(math.copysign(scale, side - 0.5), scale),
        angle=angle,
    )
    return paste_sprite(face, sprite.pixels, sprite.palettes.pick(colours), pose)


@bank(128)
def _hands(rng: np.random.Generator) -> Sprite:
    canvas, light = Canvas(), rng.normal(0, 1.2)
    shows_back = rng.random() < 0.65
    flush = edge(0.13 * clouds(rng) - 0.3 + (50 - Y) * 0.004)
    skin = MAIN + (ACCENT - MAIN) * flush
    spread = rng.uniform(-0.03, 0.05) if rng.random() < 0.5 else rng.uniform(0.05, 0.24)
    curl, girth = rng.normal(0, 0.08), rng.uniform(4.6, 5.8)
    folded_share = rng.choice([0, 0.5, 1], p=[0.62, 0.26, 0.12])

    digits = [_digit((70, 82), rng.uniform(0.3, 1), rng.uniform(36, 44), rng.uniform(-0.3, 0.15))]
    for number, (x, y, length) in enumerate(_FINGERS):
        length *= rng.uniform(0.25, 0.4) if rng.random() < folded_share else rng.uniform(0.9, 1.05)
        digits.append(_digit((x, y), (number - 1.8) * spread + rng.normal(0, 0.03), length, curl))
    for number, joints in enumerate(digits):
        area = filled(_flesh(joints, girth * (1.35, 0.9, 1, 1, 1)[number]))
        canvas.paint(area, skin * bulge(area, 2, light))

    wrist = [(43, 94), (41, 122), (41, 122), (71, 122), (71, 122), (68, 95)]
    palm = filled(rounded([(33, 50), (33, 74), *wrist, (80, 80), (77, 46), (58, 42)]))
    # The palm fades into the fingers, while its free edges stay sharp.
    joined = np.minimum(blurred(palm, 2) * 1.3, 1) * canvas.opacity + palm * (1 - canvas.opacity)
    canvas.paint(joined, skin * bulge(np.maximum(palm, canvas.opacity), 4, light))
    _add_details(canvas, rng, digits, shows_back)
    canvas.shade(1 + noise(rng, 30) * 0.07 + noise(rng, 2) * rng.uniform(0, 0.025))
    canvas.shine(
        (bulge(canvas.opacity, 2, light) - 0.9 + noise(rng, 14) * 0.06) * rng.uniform(0, 0.6)
    )
    return canvas.sprite(palettes.skin, softness=rng.uniform(0.3, 0.8))


def _digit(root: tuple[float, float], lean: float, length: float, curl: float) -> np.ndarray:
    """The root, the two joints and the tip."""
    angles = lean + curl * np.arange(3)
    bones = np.column_stack([np.sin(angles), -np.cos(angles)]) * [[0.45], [0.3], [0.25]] * length
    return np.cumsum(np.vstack([root, bones]), axis=0)


def _flesh(joints: np.ndarray, radius: float) -> np.ndarray:
    along = np.gradient(joints, axis=0)
    along /= np.linalg.norm(along, axis=1, keepdims=True)
    outward = along[:, ::-1] * (1, -1) * radius * [[1.05], [1], [0.88], [0.78]]
    tip, root = joints[-1] + along[-1] * radius * 0.9, joints[0] - along[0] * radius * 2
    return rounded(np.vstack([root, joints + outward, tip, (joints - outward)[::-1]]), passes=2)


def _add_details(
    canvas: Canvas, rng: np.random.Generator, digits: list[np.ndarray], shows_back: bool
) -> None:
    """Creases at the joints, then nails and tendons, or the lines of the palm."""
    lines = [[(x - 3, y), (x + 3, y + 0.5)] for joints in digits for x, y in joints[1:3]]
    if shows_back:
        tendons = stroked(*([(x, y), (0.4 * x + 33, 86)] for x, y, _ in _FINGERS), width=2)
        canvas.shade(1 + blurred(tendons, 1) * rng.uniform(0, 0.12))
        tips = [0.85 * joints[3] + 0.15 * joints[2] for joints in digits]
        nails = filled(*(oval(x, y, 2.2, 2.9) for x, y in tips))
        polish = ACCENT * 0.6 if rng.random() < 0.15 else ACCENT * 0.55 + LIGHT * 0.4
        canvas.paint(nails * canvas.opacity * 0.7, polish)
    else:
        lines += [[(36, 62), (52, 60), (66, 53)], [(42, 72), (60, 65), (75, 62)]]
        lines += [[(74, 63), (62, 72), (57, 88)]]
    canvas.paint(stroked(*lines) * canvas.opacity * rng.uniform(0.1, 0.35), ACCENT * 0.6)
