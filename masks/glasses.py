"""Spectacles, of which only the frame covers the face, and sunglasses."""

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
    filled,
    mirrored,
    oval,
    slope,
    stroked,
)
from masks.faces import TEMPLATE, Occluded
from masks.placement import wear
from masks.textures import edge, noise

_EYE_X, _EYE_Y = TEMPLATE[0].tolist()


def glasses(face: np.ndarray, rng: np.random.Generator) -> Occluded:
    return wear(_glasses, face, rng, level=_EYE_Y, play=1.5)


@bank(128)
def _glasses(rng: np.random.Generator) -> Sprite:
    canvas, dark = Canvas(), rng.random() < 0.6
    across = rng.uniform(13, 17)
    down = across * (rng.uniform(0.66, 0.95) if dark else rng.uniform(0.52, 0.9))
    x, y = min(_EYE_X, CENTRE - 3 - across), _EYE_Y + down * 0.2
    lens = np.add(_lens(rng, across, down), (x, y))
    if dark:
        _tint(canvas, rng, filled(lens, mirrored(lens)), y, down)

    weight, hinge = rng.choice([1, 1, 2, 2, 3]), y - down * rng.uniform(0.3, 0.6)
    inner, outer = x + across - 1, x - across
    bridge = [(inner, hinge + 1), (CENTRE, hinge - 0.5), (2 * CENTRE - inner, hinge + 1)]
    arm = [(outer, hinge), (outer - 4, hinge - 0.5), (outer - rng.uniform(6, 11), hinge + 2)]
    frame = np.maximum(
        stroked(lens, mirrored(lens), width=weight, closed=True),
        stroked(bridge, arm, mirrored(arm), width=weight),
    )
    if rng.random() < 0.3:  # a heavy brow line
        brow = lens[len(lens) // 2 + 1 :]
        frame = np.maximum(frame, stroked(brow, mirrored(brow), width=weight + 1))
    canvas.paint(frame, MAIN * (0.8 + noise(rng, 4) * rng.uniform(0, 0.25)))
    canvas.shine(slope(frame, rng.normal(0, 0.5)) * noise(rng, 9) * rng.uniform(0.1, 0.7))
    return canvas.sprite(palettes.eyewear, softness=rng.uniform(0.3, 0.5), yaw=rng.normal(0, 2))


def _lens(rng: np.random.Generator, across: float, down: float) -> np.ndarray:
    """The lens at image left, about its centre: round, square, cat-eye or aviator."""
    x, y = oval(0, 0, 1, 1, squareness=rng.uniform(2, 4)).T
    taper, droop, flat_top = rng.uniform(0, 0.18), rng.uniform(-0.22, 0.08), rng.uniform(0.7, 1)
    y = np.where(y < 0, y * flat_top, y * (1 + droop * x))
    return np.column_stack([x * (1 - taper * np.maximum(y, -0.2)) * across, y * down])


def _tint(
    canvas: Canvas, rng: np.random.Generator, lenses: np.ndarray, y: float, down: float
) -> None:
    fade = edge((Y - y) / (2 * down))
    reflection = edge(noise(rng, 7, 10) * rng.uniform(0.5, 2) - 1.5) * rng.uniform(0, 0.45)
    sky = (1 - fade) * rng.uniform(0, 0.12)
    opacity = min(1, rng.uniform(0.8, 1.15)) - fade * rng.uniform(0, 0.15)
    canvas.paint(lenses * opacity, ACCENT * (0.6 + 0.4 * fade) + LIGHT * (reflection + sky))
