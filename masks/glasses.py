"""Spectacles and sunglasses."""

import numpy as np

from masks import palettes
from masks.compose import wear
from masks.drawing import (
    ACCENT,
    CENTRE,
    LIGHT,
    MAIN,
    Canvas,
    Sprite,
    X,
    Y,
    bank,
    blurred,
    clouds,
    edge,
    filled,
    mirrored,
    noise,
    oval,
    rounded,
    slope,
    stroked,
)
from masks.faces import TEMPLATE, Occluded
from masks.palettes import tinted

# Spectacles, of which only the frame covers the face, and sunglasses.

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


# Sunglasses as they are sold: aviators, square, round and wrap-around, dark, faded or mirrored.

# The lens at image left, in half-widths: from the upper corner at the temple, clockwise.
_LENSES = {
    "aviator": [(-1.05, -0.75), (0, -0.85), (1.1, -0.7), (0.95, 0.1), (0, 1.1), (-1.1, 0.85)],
    "square": [(-1.1, -0.7), (-1.1, -0.7), (1.05, -0.7), (0.95, 0.4), (0.5, 0.8), (-0.95, 0.8)],
    "round": [(-1.1, -0.5), (0, -1.15), (1.1, -0.5), (1.1, 0.5), (0, 1.15), (-1.1, 0.5)],
    "large": [(-1.15, -0.95), (0, -1), (1.1, -0.85), (1, 0.5), (0.3, 1.15), (-1.1, 1)],
    "wrap": [(-1.25, -0.6), (-1.25, -0.6), (1.25, -0.5), (1.1, 0), (0.3, 0.75), (-1.1, 0.6)],
}
_SHARES = (0.3, 0.35, 0.1, 0.13, 0.12)


@bank(512)
def sunglasses(rng: np.random.Generator) -> Sprite:
    canvas, style = Canvas(), rng.choice(list(_LENSES), p=_SHARES)
    across, gap = rng.uniform(12.5, 18), rng.uniform(2.5, 5)
    down = across * rng.uniform(0.75, 1.1)
    x, y = CENTRE - gap - across, rng.triangular(51, 54, 60)
    corners = np.array(_LENSES[style]) + rng.normal(0, 0.04, (6, 2))
    lens = rounded(corners * (across, down) + (x, y), passes=int(rng.integers(2, 4)))
    _tint_sunglasses(canvas, rng, filled(lens, mirrored(lens)), y, down)

    is_wire = rng.random() < (0.85 if style in ("aviator", "round") else 0.15)
    weight, brow = 1 if is_wire else rng.uniform(2, 4), lens[:, 1].min()
    inner, outer, hinge = CENTRE - gap, lens[:, 0].min(), brow + rng.uniform(3, 6)
    bridges = [[(inner - 1, hinge + 1), (CENTRE, hinge), (CENTRE + gap + 1, hinge + 1)]]
    if style == "aviator":
        bridges.append([(inner - 7, brow), (CENTRE + gap + 7, brow)])
    arm = [(outer + 1, hinge), (13, hinge), (5, hinge + rng.uniform(-1, 3))]
    frame = np.maximum(
        stroked(lens, mirrored(lens), width=weight, closed=True),
        stroked(*bridges, arm, mirrored(arm), width=weight * rng.uniform(1, 1.4)),
    )
    metal = LIGHT * rng.uniform(0.15, 0.8) * is_wire
    canvas.paint(frame * (0.75 if is_wire else 1), (MAIN + metal) * (0.8 + noise(rng, 5) * 0.15))
    canvas.shine(slope(frame, rng.normal(0, 0.5)) * noise(rng, 9) * rng.uniform(0, 0.4))
    return canvas.sprite(tinted, softness=rng.uniform(0.3, 0.7))


def _tint_sunglasses(
    canvas: Canvas, rng: np.random.Generator, lenses: np.ndarray, y: float, down: float
) -> None:
    lower = edge((Y - y) / (1.6 * down))
    opacity = min(1, rng.triangular(0.45, 0.95, 1.15))
    opacity *= 1 - lower * max(0, rng.uniform(-0.5, 0.45))
    # Both lenses mirror the same scene.
    scene = clouds(rng) + noise(rng, 60, 8) * rng.uniform(0, 1) - lower * rng.uniform(0, 2)
    scene = np.where(X < CENTRE, scene, np.roll(scene, round(rng.uniform(33, 39)), 1))
    glints = edge(scene * rng.uniform(0.5, 3) - rng.uniform(0, 3)) * 0.8 * rng.random() ** 2
    inks = ACCENT * (0.75 + 0.35 * lower + 0.12 * scene).clip(0) + LIGHT * blurred(glints, 0.4)
    canvas.paint(lenses * opacity, inks)
