"""IoU: how well predicted occlusion masks match the true ones."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike


def count_overlap(predicted: Iterable[np.ndarray], truth: Iterable[np.ndarray]) -> np.ndarray:
    """(N, 3): each face's occluded pixels in the prediction, in the truth, and in both."""
    counts = [
        [np.count_nonzero(mask) for mask in (found, occluded, found & occluded)]
        for found, occluded in zip(predicted, truth, strict=True)
    ]
    return np.array(counts, np.int64).reshape(-1, 3)


def no_overlap(faces: int) -> np.ndarray:
    """The counts of faces that are not occluded, or not segmented."""
    return np.zeros((faces, 3), np.int64)


def pooled_iou(counts: ArrayLike) -> float | None:
    """The IoU over all the pixels of counts (..., 3); None where nothing is occluded."""
    predicted, true, both = np.reshape(counts, (-1, 3)).sum(axis=0).tolist()
    return both / (predicted + true - both) if true else None
