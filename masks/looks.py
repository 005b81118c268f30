"""Changes of light, colour and sharpness, and dark margins: things that are not occlusion."""

from typing import NamedTuple

import cv2
import numpy as np

_LEVELS = np.linspace(0, 1, 256)[:, None]
# Top, bottom, left and right, as shares of the side. They spare the template's eyes and mouth.
_WIDEST_MARGINS = np.array([0.2, 0.08, 0.18, 0.18])


class Look(NamedTuple):
    """What a camera does to a face and to its cover alike."""

    curves: np.ndarray | None
    grey: bool
    blur: float

    def apply(self, image: np.ndarray) -> np.ndarray:
        if self.curves is not None:
            image = cv2.LUT(image, self.curves)
        if self.grey:
            image = cv2.cvtColor(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)
        return cv2.GaussianBlur(image, (0, 0), self.blur) if self.blur else image


def draw_look(side: int, rng: np.random.Generator) -> Look:
    """More often darker than lighter, since most face sets have too little dark skin."""
    toned, grey, blurred, blur = rng.random(4)
    curves = None
    if toned < 0.5:
        gamma = np.exp(rng.uniform(-0.35, 0.7) + rng.normal(0, 0.06, 3))
        curves = (255 * rng.uniform(0.7, 1.1) * _LEVELS**gamma).clip(0, 255).astype(np.uint8)[None]
    return Look(curves, grey < 0.04, (0.4 + 0.7 * blur) * side / 112 if blurred < 0.3 else 0)


def with_black_margins(face: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """As when a face is aligned from a tight crop."""
    side = len(face)
    shares = rng.random(4) * _WIDEST_MARGINS * (rng.random(4) < 0.6)
    top, bottom, left, right = (shares * side).astype(int).tolist()
    inside = np.s_[top : side - bottom, left : side - right]
    result = np.zeros_like(face)
    result[inside] = face[inside]
    return result


def with_plain_cover(
    image: np.ndarray, covered: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """The cover faded towards black or white, as many masks, phones and gloves are."""
    kept, towards = max(0.0, rng.uniform(-0.25, 0.4)), 255 * (rng.random() < 0.2)
    faded = cv2.convertScaleAbs(image, alpha=kept, beta=towards * (1 - kept))
    return np.where(covered[..., None], faded, image)
