"""Colours for drawings.

A drawing holds amounts of three inks (main, accent, light) in place of red, green and blue. A
palette is the 3×3 matrix from inks to RGB, so one drawing serves in any number of colours.
"""

import colorsys

import numpy as np

from masks.drawing import bank

_WHITE = (1.0, 1.0, 1.0)
_SKIN_RAMP = np.array(
    [(0.33, 0.21, 0.16), (0.6, 0.41, 0.29), (0.82, 0.6, 0.46), (0.93, 0.73, 0.62), (1, 0.85, 0.78)]
)
_Colour = tuple[float, float, float] | np.ndarray


def _neutral(rng: np.random.Generator, darkest: float, lightest: float) -> _Colour:
    return colorsys.hsv_to_rgb(rng.random(), rng.uniform(0, 0.1), rng.uniform(darkest, lightest))


def _skin(rng: np.random.Generator) -> np.ndarray:
    step, part = divmod(rng.random() ** 0.7 * (len(_SKIN_RAMP) - 1), 1)
    tone = _SKIN_RAMP[int(step)] * (1 - part) + _SKIN_RAMP[int(step) + 1] * part
    return tone * rng.normal(1, 0.02, 3)


def _any_colour(rng: np.random.Generator) -> _Colour:
    """Mostly the muted colours of everyday things, and sometimes a vivid one."""
    family, hue, saturation, value = rng.random(4)
    if family < 0.12:
        return _neutral(rng, 0.04, 0.22)
    if family < 0.24:
        return _neutral(rng, 0.8, 1)
    if family < 0.32:
        return _neutral(rng, 0.25, 0.8)
    if family < 0.39:
        return _skin(rng)
    if family < 0.55:  # wood, food, leaves
        return colorsys.hsv_to_rgb(0.3 * hue**2, 0.3 + 0.6 * saturation, 0.3 + 0.7 * value)
    if family < 0.78:
        return colorsys.hsv_to_rgb(hue, 0.12 + 0.45 * saturation, 0.2 + 0.75 * value)
    return colorsys.hsv_to_rgb(hue, 0.6 + 0.4 * saturation, 0.4 + 0.6 * value)


def _under_a_lamp(rng: np.random.Generator, *inks: _Colour) -> np.ndarray:
    warmth = rng.normal(0.01, 0.035)
    lamp = np.array([1 + warmth, 1, 1 - warmth]) * rng.triangular(0.65, 1.1, 1.2)
    return np.ascontiguousarray((np.array(inks) * lamp).T, np.float32)


@bank(1024)
def everyday(rng: np.random.Generator) -> np.ndarray:
    third = _WHITE if rng.random() < 0.6 else _any_colour(rng)
    return _under_a_lamp(rng, _any_colour(rng), _any_colour(rng), third)


@bank(1024)
def cloth(rng: np.random.Generator) -> np.ndarray:
    dark = colorsys.hsv_to_rgb(rng.normal(0.65, 0.05), rng.uniform(0, 0.55), rng.uniform(0.06, 0.3))
    main = dark if rng.random() < 0.3 else _any_colour(rng)
    return _under_a_lamp(rng, main, _any_colour(rng), _WHITE)


@bank(512)
def medical(rng: np.random.Generator) -> np.ndarray:
    family = rng.random()
    if family < 0.4:
        main = _neutral(rng, 0.85, 1)
    elif family < 0.5:
        main = _neutral(rng, 0.07, 0.3)
    else:
        hue = rng.normal(0.56, 0.03) if family < 0.9 else rng.uniform(0.35, 1)
        main = colorsys.hsv_to_rgb(hue, rng.uniform(0.12, 0.5), rng.uniform(0.8, 1))
    return _under_a_lamp(rng, main, _any_colour(rng), _WHITE)


@bank(512)
def eyewear(rng: np.random.Generator) -> np.ndarray:
    frame = _neutral(rng, 0.03, 0.2) if rng.random() < 0.55 else _any_colour(rng)
    lens = np.multiply(_any_colour(rng), 0.2 if rng.random() < 0.8 else 0.8)
    return _under_a_lamp(rng, frame, lens, _WHITE)


@bank(512)
def tinted(rng: np.random.Generator) -> np.ndarray:
    """Frames and lenses of sunglasses: mostly black or brown, and now and then a mirror."""
    family, darkness = rng.random(), rng.uniform(0.03, 0.25)
    frame = _neutral(rng, 0.02, 0.16) if rng.random() < 0.75 else _any_colour(rng)
    if family < 0.42:
        lens = _neutral(rng, 0.02, 0.18)
    elif family < 0.68:  # brown, amber and rose, through which skin still looks like skin
        lens = colorsys.hsv_to_rgb(rng.normal(0.04, 0.04) % 1, rng.uniform(0.4, 0.9), 2 * darkness)
    elif family < 0.82:
        lens = colorsys.hsv_to_rgb(rng.choice([0.4, 0.65, 0.85]), 0.45, darkness)
    else:
        lens = np.multiply(_any_colour(rng), 0.9)
    return _under_a_lamp(rng, frame, lens, _WHITE)


@bank(512)
def skin(rng: np.random.Generator) -> np.ndarray:
    """Skin and its flushed shade, or now and then a glove."""
    tone = _skin(rng) if rng.random() < 0.9 else np.array(_any_colour(rng))
    return _under_a_lamp(rng, tone, tone * (0.92, 0.66, 0.62), _WHITE)
