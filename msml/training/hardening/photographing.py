"""What happens between a covered face and its crop: the light, the frame and the detector."""

import math

import cv2
import numpy as np

from masks.compose import Pose

# About the spread of YuNet's errors under a cover: zoom, turn, and shifts in half sides.
_ERRORS = np.array([0.11, 0.13, 0.08, 0.09])
_FRAME_INSETS = ((0, 24), (0, 34), (0, 24), (-13, 10))  # Left, top, right and bottom, of 112.
Move = tuple[float, float, float, float]


def draw_error(rng: np.random.Generator, severity: float) -> Move:
    """A detector's error, as the move from the right crop to the one that it makes."""
    zoom, turn, x, y = (rng.normal(0, severity, 4) * _ERRORS).tolist()
    return math.exp(zoom) * math.cos(turn), math.exp(zoom) * math.sin(turn), x, y


def misplaced(image: np.ndarray, error: Move, border: int = cv2.BORDER_REPLICATE) -> np.ndarray:
    return cv2.warpAffine(image, _matrix(error, len(image)), image.shape[1::-1], borderMode=border)


def with_cover_softened(
    image: np.ndarray, covered: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """A drawing is sharper and brighter than most photos, and would be known by that alone."""
    blurred = cv2.GaussianBlur(image, (3, 3), rng.uniform(0.2, 1.2))
    dimmed = cv2.convertScaleAbs(blurred, alpha=rng.uniform(0.7, 1.05))
    return cv2.copyTo(dimmed, covered.view(np.uint8), image.copy())


def framed(
    image: np.ndarray, error: Move, surround: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """A misplaced face in a frame of any size and tilt, so that its edges betray no error."""
    side = len(image)
    left, top, right, bottom = (rng.uniform(*inset) / 112 - 0.5 for inset in _FRAME_INSETS)
    corners = np.array([(left, top), (-right, top), (-right, -bottom), (left, -bottom)])
    tilt = Pose((0, 0), (side / 2, side / 2), (side, side), rng.normal(0, 0.12))
    corners = cv2.transform(corners[None], np.reshape(tilt.affine(), (2, 3)))
    corners = cv2.transform(corners, _matrix(error, side)).astype(np.int32)
    inside = cv2.fillConvexPoly(np.zeros((side, side), np.uint8), corners[0], 1)
    return cv2.copyTo(image, inside, surround.copy())


def _matrix(move: Move, side: int) -> np.ndarray:
    (a, b, x, y), centre = move, (side - 1) / 2
    target = (centre + x * side / 2, centre + y * side / 2)
    pose = Pose((centre, centre), target, (math.hypot(a, b),) * 2, math.atan2(b, a))
    return np.reshape(pose.affine(), (2, 3))
