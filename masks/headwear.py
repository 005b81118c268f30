"""Caps, hats and hoods."""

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
    X,
    Y,
    bulge,
    filled,
    oval,
    slope,
)
from masks.textures import edge, lettering, noise, printed

_ACROSS = (X - CENTRE) / 42


@bank(64)
def caps(rng: np.random.Generator) -> Sprite:
    canvas, light, front = Canvas(), rng.normal(0, 0.6), rng.uniform(24, 42)
    crown = _crown(rng, front + 2 + 5 * _ACROSS**2)
    canvas.paint(crown, printed(rng, MAIN, plain_share=0.85) * _cloth(rng, crown, light))
    depth, curve = rng.uniform(7, 18), rng.uniform(4, 14)
    if rng.random() < 0.7:
        logo = lettering(rng, CENTRE, front - depth - 6, rng.uniform(0.35, 0.9), rows=1)
        canvas.paint(logo * crown, ACCENT if rng.random() < 0.5 else LIGHT)
    tip = front - 3 + curve * _ACROSS**2
    peak = edge(tip - Y) * edge(Y - tip + depth * (1 - 0.7 * _ACROSS**2))
    peak *= edge(rng.uniform(39, 46) - np.abs(X - CENTRE))
    ink = (MAIN if rng.random() < 0.75 else ACCENT) * rng.uniform(0.4, 1.1)
    canvas.paint(peak, ink * _cloth(rng, peak, light))
    return canvas.sprite(palettes.cloth, softness=rng.uniform(0.3, 0.8))


@bank(64)
def hats(rng: np.random.Generator) -> Sprite:
    """Knitted, or with a brim."""
    canvas, light, front = Canvas(), rng.normal(0, 0.6), rng.uniform(22, 40)
    hem = front + rng.uniform(3, 14) * _ACROSS**2
    crown = _crown(rng, hem)
    inks = printed(rng, MAIN, plain_share=0.6)
    if rng.random() < 0.55:
        ribs = np.sin(X * rng.uniform(1, 2.2)) * rng.uniform(0.02, 0.14)
        fold = 0.35 * np.exp(-((Y - hem + rng.uniform(12, 22)) ** 2) / 3)
        canvas.paint(crown, inks * (_cloth(rng, crown, light) + ribs - fold))
    else:
        canvas.paint(crown, inks * _cloth(rng, crown, light))
        canvas.paint(crown * edge(Y - front + rng.uniform(16, 24)), ACCENT * 0.7)
        lower = front + rng.uniform(-6, 8) * _ACROSS**2
        brim = edge(lower - Y) * edge(Y - lower + rng.uniform(6, 16))
        canvas.paint(brim, inks * _cloth(rng, brim, light) * rng.uniform(0.4, 1))
    return canvas.sprite(palettes.cloth, softness=rng.uniform(0.3, 0.8))


@bank(48)
def hoods(rng: np.random.Generator) -> Sprite:
    """Also headscarves, which lie closer."""
    canvas, light, top = Canvas(), rng.normal(0, 0.6), rng.uniform(14, 38)
    across, down = rng.uniform(32, 44), (rng.uniform(112, 130) - top) / 2
    opening = oval(CENTRE, top + down, across, down, rng.uniform(2, 2.8))
    cloth = filled(oval(CENTRE, 66, across + rng.uniform(14, 26), 85, 2.6)) * (1 - filled(opening))
    rings = np.hypot((X - CENTRE) / across, (Y - top - down) / down)
    folds = np.sin(rings * rng.uniform(10, 25) + noise(rng, 30) * 1.5)
    lit = _cloth(rng, cloth, light) + slope(folds, light) * rng.uniform(0.1, 0.4)
    canvas.paint(cloth, printed(rng, MAIN, plain_share=0.7) * lit * edge(rings * 4 - 4).clip(0.3))
    return canvas.sprite(palettes.cloth, softness=rng.uniform(0.4, 0.9))


def _crown(rng: np.random.Generator, hem: np.ndarray) -> np.ndarray:
    dome = oval(CENTRE, 42, rng.uniform(42, 49), rng.uniform(46, 62), rng.uniform(2.2, 3))
    return filled(dome) * edge(hem - Y)


def _cloth(rng: np.random.Generator, area: np.ndarray, light: float) -> np.ndarray:
    grain = noise(rng, 1.6) * rng.uniform(0, 0.05) + noise(rng, 25) * rng.uniform(0, 0.08)
    return bulge(area, rng.uniform(3, 7), light) + grain
