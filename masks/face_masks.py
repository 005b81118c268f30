"""What covers the mouth: surgical masks, cloth masks, respirators and scarves."""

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
    bulge,
    edge,
    filled,
    lettering,
    mirrored,
    noise,
    oval,
    printed,
    rounded,
    slope,
    stroked,
)
from masks.faces import Occluded

# Pleated surgical masks, cloth masks and respirators.


def surgical_mask(face: np.ndarray, rng: np.random.Generator) -> Occluded:
    return wear(_face_masks, face, rng, level=80, play=3)


@bank(224)
def _face_masks(rng: np.random.Generator) -> Sprite:
    return _mask(rng, (54, 61, 69), yaw_spread=6)


@bank(320)
def fitted_masks(rng: np.random.Generator) -> Sprite:
    """Seen from straight ahead. Some have slipped down the nose."""
    return _mask(rng, (55, 62, 76), yaw_spread=1.5)


def _mask(rng: np.random.Generator, tops: tuple[int, int, int], yaw_spread: float) -> Sprite:
    """`tops` are the highest, the usual and the lowest row of its upper edge."""
    style = rng.choice(["surgical", "cloth", "respirator"], p=[0.42, 0.42, 0.16])
    canvas, light = Canvas(), rng.normal(0, 0.8)
    bridge = rng.triangular(*tops)
    outline, upper, lower = _cut(rng, bridge, cupped=style == "respirator")
    loop_ink = MAIN if style == "cloth" and rng.random() < 0.7 else LIGHT
    canvas.paint(_ear_loops(rng, upper, lower), 0.8 * loop_ink)

    body = filled(outline)
    canvas.paint(body, printed(rng, MAIN, plain_share=0.5 if style == "cloth" else 0.95))
    hem = stroked(outline, width=rng.uniform(1, 4), closed=True) * body
    canvas.paint(
        hem * rng.uniform(0, 0.7), LIGHT if style == "surgical" else ACCENT * 0.5 + MAIN / 2
    )
    if style != "surgical":
        _decorate(canvas, rng, body)

    relief = _nose_and_chin(rng, bridge) + _wrinkles(rng)
    if style == "surgical" or (style == "cloth" and rng.random() < 0.3):
        relief += _pleats(rng, bridge)
    else:  # the seam down the middle
        relief -= np.minimum(np.abs(X - CENTRE), 20) * rng.uniform(0, 0.25)
    lit = slope(relief, light)
    contrast = rng.uniform(0.08, 0.26)
    grain = noise(rng, 1.5) * rng.uniform(0, 0.025)
    canvas.shade(bulge(body, rng.uniform(3, 8), light) + lit * contrast + grain)
    canvas.shade(1.04 + noise(rng, 45) * rng.uniform(0, 0.09))
    canvas.shine((lit + 0.2) * rng.uniform(0.01, 0.07))
    palette = palettes.cloth if style == "cloth" else palettes.medical
    return canvas.sprite(palette, softness=rng.uniform(0.3, 0.8), yaw=rng.normal(0, yaw_spread))


def _cut(
    rng: np.random.Generator, bridge: float, cupped: bool
) -> tuple[np.ndarray, tuple[float, float], tuple[float, float]]:
    """The outline, and the two points at image left where the ear loop is sewn on."""
    side = rng.uniform(21, 27) if cupped else rng.uniform(15, 23)
    upper = (side, bridge + (rng.uniform(13, 20) if cupped else rng.uniform(2, 11)))
    lower = (side + rng.uniform(2, 9), rng.uniform(94, 103))
    chin = rng.uniform(111, 123)
    cheek = (rng.uniform(34, 41), bridge + (upper[1] - bridge) * rng.uniform(0.3, 0.8))
    half = np.array(
        [(50, bridge - 1), cheek, upper, upper, (side, 85), lower, (lower[0] + 15, chin)]
    )
    corners = np.concatenate([half, mirrored(half)])
    return rounded(corners + rng.normal(0, 0.7, corners.shape)), upper, lower


def _ear_loops(
    rng: np.random.Generator, upper: tuple[float, float], lower: tuple[float, float]
) -> np.ndarray:
    ear = upper[0] - rng.uniform(4, 11)
    loops = [
        [(upper[0] + 3, upper[1] + 3), (ear, upper[1] - rng.uniform(6, 14))],
        [(lower[0] + 4, lower[1] + 2), (ear + 3, rng.uniform(80, 90))],
    ]
    return stroked(*loops, *map(mirrored, loops), width=rng.uniform(0.5, 2))


def _nose_and_chin(rng: np.random.Generator, bridge: float) -> np.ndarray:
    across = X - CENTRE
    nose = np.exp(-((across / 12) ** 2)) * np.exp(-(((Y - bridge - 13) / 15) ** 2))
    return nose * rng.uniform(4, 11) - (across**2 + (Y - 82) ** 2) * rng.uniform(0.002, 0.012)


def _wrinkles(rng: np.random.Generator) -> np.ndarray:
    creases = np.abs(noise(rng, rng.uniform(18, 45), rng.uniform(9, 20)))
    return creases * rng.uniform(0, 1.1) ** 2 + noise(rng, 16, 9) * rng.uniform(0.05, 0.35)


def _pleats(rng: np.random.Generator, bridge: float) -> np.ndarray:
    """Folds that are pinched at the sides and fan out over the nose and chin."""
    pinch = 1 + ((X - CENTRE) / 40) ** 2 * rng.uniform(0.3, 0.9)
    rows = (Y - bridge - rng.uniform(12, 24)) * pinch + noise(rng, 25) * rng.uniform(0.4, 1.5)
    sawtooth = rows / rng.uniform(9, 15)
    return blurred(sawtooth - np.floor(sawtooth), 0.6) * rng.uniform(2, 5)


def _decorate(canvas: Canvas, rng: np.random.Generator, body: np.ndarray) -> None:
    """Perhaps a valve or a logo."""
    choice, x, y = rng.random(), rng.uniform(36, 76), rng.uniform(84, 98)
    if choice < 0.2:
        valve = oval(x, y, 7, 7, squareness=rng.uniform(2, 4))
        canvas.paint(filled(valve) * body, ACCENT if rng.random() < 0.5 else MAIN * 0.75)
        canvas.paint(stroked(valve, oval(x, y, 3, 3), closed=True) * body * 0.6, LIGHT * 0.35)
    elif choice < 0.45:
        logo = lettering(rng, x, y, rng.uniform(0.25, 0.65), rows=int(rng.integers(1, 3)))
        canvas.paint(logo * body, ACCENT if rng.random() < 0.6 else LIGHT)


# Scarves, bandanas and neck gaiters, pulled up over the mouth.


def scarf(face: np.ndarray, rng: np.random.Generator) -> Occluded:
    return wear(_scarves, face, rng, level=95, play=3)


@bank(96)
def _scarves(rng: np.random.Generator) -> Sprite:
    canvas, light = Canvas(), rng.normal(0, 0.6)
    top, reach = rng.uniform(60, 88), rng.uniform(42, 56)
    foot = reach + rng.uniform(-14, 10)
    sides = [(-reach, top - 25), (-reach - 3, top + 8), (-foot, 122), (-foot, 150)]
    width = filled(rounded(np.add(sides + [(-x, y) for x, y in sides[::-1]], (CENTRE, 0))))
    inks = printed(rng, MAIN, plain_share=0.35)
    knit = np.sin(X * rng.uniform(1.2, 2.4) + noise(rng, 20)) * max(0, rng.uniform(-0.1, 0.1))
    fibres = knit + noise(rng, 1.6) * rng.uniform(0.01, 0.07)
    across = (X - CENTRE) / 45
    # Over the nose the cloth peaks; lower down it sags between the ears.
    sag = rng.uniform(-12, 2) if top < 72 else rng.uniform(2, 13)
    for _ in range(rng.integers(1, 4)):
        depth = Y - top + sag * across**2 + across * rng.normal(0, 4) + noise(rng, 28) * 1.2
        wrap = edge(depth) * width
        folds = np.sin(depth * rng.uniform(0.3, 0.6) + noise(rng, 45, 14) * 1.4)
        lit = slope(folds + noise(rng, 22, 6) * 0.4, light) * rng.uniform(0.12, 0.4)
        canvas.shade(1 - 0.45 * edge(depth / 6 + 0.4))
        canvas.paint(wrap, inks * (bulge(wrap, 3, light) + lit + fibres - 0.15 * across**2))
        canvas.shine(lit * wrap * 0.15)
        top, sag = top + rng.uniform(12, 22), rng.uniform(3, 16)
    return canvas.sprite(palettes.cloth, softness=rng.uniform(0.3, 0.7), yaw=rng.normal(0, 4))
