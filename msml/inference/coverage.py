"""How much of an aligned face is covered, and which parts."""

import cv2
import numpy as np

from masks import TEMPLATE
from masks.faces import middle_of_face
from msml.models.files.calibration import GRID

# Each part is a box around some of the template's points: the points, then margins in x and y.
_PARTS = {"eyes": ([0, 1], 10, 6), "nose": ([2], 9, 8), "mouth": ([3, 4], 4, 7)}
_TEMPLATE_SIDE = 112
# Low enough that one hidden eye counts.
_SHARE_OF_A_COVERED_PART = 1 / 3
_SHARE_OF_A_COVERED_FACE = 0.1
# Of the cells from the forehead to the chin. A mask hides up to two thirds of them.
_SHARE_OF_A_HIDDEN_FACE = 0.75


def covered_share(probability: np.ndarray) -> float:
    return float((probability > 0.5).mean())


def covered_parts(probability: np.ndarray) -> tuple[str, ...]:
    """The parts hidden in a map (H, W) of the probability that each pixel is covered."""
    scale = np.array(probability.shape[::-1]) / _TEMPLATE_SIDE
    parts = []
    for name, (indices, *margin) in _PARTS.items():
        points = np.asarray(TEMPLATE)[indices]
        left, top = np.floor((points.min(0) - margin) * scale).astype(int)
        right, bottom = np.ceil((points.max(0) + margin) * scale).astype(int)
        if covered_share(probability[top:bottom, left:right]) >= _SHARE_OF_A_COVERED_PART:
            parts.append(name)
    return tuple(parts)


def is_called_covered(probability: np.ndarray) -> bool:
    """Whether over a tenth of the box from eyes to mouth is covered, in a map (H, W)."""
    rows, columns = middle_of_face(*probability.shape)
    return covered_share(probability[rows, columns]) > _SHARE_OF_A_COVERED_FACE


def cover_cells(probability: np.ndarray) -> np.ndarray:
    """The covered share of each cell of the grid, in one row, for a map (H, W)."""
    hidden = (probability > 0.5).astype(np.float32)
    return cv2.resize(hidden, (GRID, GRID), interpolation=cv2.INTER_AREA).ravel().clip(0, 1)


def is_mostly_hidden(cover: np.ndarray) -> np.ndarray:
    """For cells (N, GRID²), whether too little of the face shows for any model to judge it."""
    return cover.reshape(-1, GRID, GRID)[:, 3:13, 3:11].mean((1, 2)) > _SHARE_OF_A_HIDDEN_FACE
