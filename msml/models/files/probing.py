"""Stand-in faces, for checking that two forms of a network agree."""

import cv2
import numpy as np


def probe_faces(count: int, side: int) -> np.ndarray:
    """uint8 RGB (count, side, side, 3): smooth patches under fine noise, always the same."""
    rng = np.random.default_rng(0)
    coarse = rng.integers(0, 224, (count, 8, 8, 3), dtype=np.uint8)
    smooth = np.stack([cv2.resize(face, (side, side)) for face in coarse])
    return smooth + rng.integers(0, 32, smooth.shape, dtype=np.uint8)
