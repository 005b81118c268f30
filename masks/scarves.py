"""Scarves, bandanas and neck gaiters, pulled up over the mouth."""

import numpy as np

from masks import palettes
from masks.banks import bank
from masks.canvas import CENTRE, MAIN, Canvas, Sprite, X, Y, bulge, filled, rounded, slope
from masks.faces import Occluded
from masks.placement import wear
from masks.textures import edge, noise, printed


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
