"""What happens between a covered face and its crop: the camera and the detector."""

import math

import cv2
import numpy as np

from msml.inference.photos.realigning import move_matrix
from msml.models.onnx.realigner import Move

# About the spread of YuNet's errors under a cover: zoom, turn, and shifts in half sides.
_ERRORS = np.array([0.11, 0.13, 0.08, 0.09])


def draw_error(rng: np.random.Generator, severity: float) -> Move:
    """A detector's error, as the move from the right crop to the one that it makes."""
    zoom, turn, x, y = (rng.normal(0, severity, 4) * _ERRORS).tolist()
    return math.exp(zoom) * math.cos(turn), math.exp(zoom) * math.sin(turn), x, y


def misplaced(image: np.ndarray, error: Move) -> np.ndarray:
    matrix, size = move_matrix(error, len(image)), image.shape[1::-1]
    return cv2.warpAffine(image, matrix, size, borderMode=cv2.BORDER_REPLICATE)


def with_cover_softened(
    image: np.ndarray, covered: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """A drawing is sharper and brighter than most photos, and would be known by that alone."""
    blurred = cv2.GaussianBlur(image, (3, 3), rng.uniform(0.2, 1.2))
    dimmed = cv2.convertScaleAbs(blurred, alpha=rng.uniform(0.7, 1.05))
    return cv2.copyTo(dimmed, covered.view(np.uint8), image.copy())
