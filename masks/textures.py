"""Noise, prints and materials, as fields the size of the canvas."""

import string

import cv2
import numpy as np

from masks.banks import bank
from masks.canvas import ACCENT, CENTRE, LIGHT, MAIN, MARGIN, SIDE, X, Y, as_area, blank, slope

_LETTERS = list(string.ascii_uppercase * 2 + string.ascii_lowercase + string.digits)


def noise(rng: np.random.Generator, across: float, down: float | None = None) -> np.ndarray:
    """Smooth noise of about unit spread, with features of this size in pixels."""
    cells = (int(SIDE / (down or across)) + 2, int(SIDE / across) + 2)
    grid = (rng.random(cells, np.float32) - 0.5) * 4
    return cv2.resize(grid, (SIDE, SIDE), interpolation=cv2.INTER_CUBIC)


def clouds(rng: np.random.Generator) -> np.ndarray:
    """Noise at every scale, as on natural surfaces."""
    roughness = rng.uniform(0.3, 0.8)
    field = noise(rng, 40)
    for octave, size in enumerate((14, 5, 2), 1):
        field += noise(rng, size) * roughness**octave
    return field * 0.8


def ramp(rng: np.random.Generator) -> np.ndarray:
    """Distance in pixels from the centre, along a random direction."""
    angle = rng.uniform(0, 2 * np.pi)
    return (X - CENTRE) * float(np.cos(angle)) + (Y - CENTRE) * float(np.sin(angle))


def edge(field: np.ndarray) -> np.ndarray:
    """The area where `field` is positive, with a soft border one unit wide."""
    return np.clip(field + 0.5, 0, 1)


def lettering(rng: np.random.Generator, x: float, y: float, scale: float, rows: int) -> np.ndarray:
    drawn = blank()
    weight = int(rng.integers(1, 3))
    for row in range(rows):
        word = "".join(_LETTERS[i] for i in rng.integers(len(_LETTERS), size=rng.integers(2, 12)))
        start = (int(x + MARGIN - len(word) * scale * 9), int(y + MARGIN + row * scale * 32))
        cv2.putText(drawn, word, start, cv2.FONT_HERSHEY_SIMPLEX, scale, 255, weight, cv2.LINE_AA)
    return as_area(drawn)


def pattern(rng: np.random.Generator) -> np.ndarray:
    """The inked area of a print: stripes, checks, dots, blotches, grain, text or a fade."""
    style, period = rng.integers(8), 4 * 6 ** rng.random()
    wobble = noise(rng, 30) * rng.uniform(0, 2.5)
    if style == 0:
        return edge(2 * np.sin((ramp(rng) + wobble) * (6.3 / period)) - rng.uniform(0, 1.5))
    if style <= 2:
        skew = rng.uniform(-0.7, 0.7)
        warp = np.sin((X + skew * Y + wobble) * (6.3 / period))
        weft = np.sin((Y - skew * X + wobble) * (6.3 / period))
        if style == 1:
            return (edge(3 * warp - 1) + edge(3 * weft - 1)) / 2
        return edge(3 * (warp + weft - rng.uniform(0.7, 1.5)))
    if style <= 4:
        return edge(3 * (noise(rng, period / 2) - rng.uniform(0, 1.1)))
    if style == 5:
        return edge(0.4 * (noise(rng, 30, period / 4) + wobble / 2))
    if style == 6:
        return lettering(rng, CENTRE, rng.uniform(15, 60), rng.uniform(0.25, 0.8), rows=6)
    return edge(ramp(rng) / rng.uniform(10, 90) + 0.25 * clouds(rng))


def printed(rng: np.random.Generator, base: np.ndarray, plain_share: float) -> np.ndarray:
    """The inks of a material: `base` alone, or with one or two prints on it."""
    if rng.random() < plain_share:
        return base
    first, second = (ACCENT, LIGHT) if rng.random() < 0.7 else (LIGHT, ACCENT)
    inks = base + (first - base) * (pattern(rng) * rng.uniform(0.4, 1))
    if rng.random() < 0.4:
        inks += (second - inks) * pattern(rng)
    return inks


@bank(160)
def swatches(rng: np.random.Generator) -> np.ndarray:
    """A uint8 (SIDE, SIDE, 3) square of some unevenly lit material, in inks."""
    surface = clouds(rng)
    brightness = 0.8 + surface * rng.uniform(0, 0.15) + ramp(rng) * rng.uniform(0, 0.005)
    brightness += slope(surface, rng.normal()) * rng.uniform(0, 0.5)
    inks = printed(rng, MAIN, plain_share=0.25) * np.maximum(brightness, 0)
    pixels = cv2.convertScaleAbs(cv2.merge(list(inks)), alpha=255)
    return cv2.GaussianBlur(pixels, (5, 5), rng.uniform(0.3, 1))
