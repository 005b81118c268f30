"""Sunglasses as they are sold: aviators, square, round and wrap-around, dark, faded or mirrored."""

import numpy as np

from masks.banks import bank
from masks.canvas import (
    ACCENT,
    CENTRE,
    LIGHT,
    MAIN,
    Canvas,
    Sprite,
    X,
    Y,
    blurred,
    filled,
    mirrored,
    rounded,
    slope,
    stroked,
)
from masks.palettes import tinted
from masks.textures import clouds, edge, noise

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
    _tint(canvas, rng, filled(lens, mirrored(lens)), y, down)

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


def _tint(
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
