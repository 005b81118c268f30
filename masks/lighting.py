"""A soft spot of light or shade. It is drawn apart from its use, so that a GPU can apply it."""

import numpy as np

Spot = tuple[float, float, float, float]
"""Centre x, centre y and radius as shares of the side, and the brightness factor at the centre."""

NO_SPOT: Spot = (0.5, 0.5, 1.0, 1.0)


def draw_spot(rng: np.random.Generator) -> Spot:
    x, y, radius, gain = rng.random(4).tolist()
    return x, y, 0.3 + 0.7 * radius, 0.7 + 0.7 * gain


def apply_spot(face: np.ndarray, spot: Spot) -> np.ndarray:
    x, y, radius, gain = spot
    down, across = (
        np.exp(-0.5 * ((np.linspace(0, 1, side, dtype=np.float32) - centre) / radius) ** 2)
        for side, centre in zip(face.shape[:2], (y, x), strict=True)
    )
    factor = 1 + (gain - 1) * np.outer(down, across)
    lit = face * (factor[..., None] if face.ndim == 3 else factor)
    return lit.round().clip(0, 255).astype(np.uint8)
