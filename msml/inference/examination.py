"""What a decision needs to know of faces: embedding, occlusion and quality."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from masks import TEMPLATE
from masks.faces import middle_of_face
from msml.inference.photos.alignment import place_faces
from msml.inference.quality import QualityGauge
from msml.metrics.similarity import row_lengths, unit_length
from msml.models.files.calibration import GRID

# Each part is a box around some of the template's points: the points, then margins in x and y.
_PARTS = {"eyes": ([0, 1], 10, 6), "nose": ([2], 9, 8), "mouth": ([3, 4], 4, 7)}
_TEMPLATE_SIDE = 112
# Low enough that one hidden eye counts.
_SHARE_OF_A_COVERED_PART = 1 / 3
_SHARE_OF_A_COVERED_FACE = 0.1
# Of the cells from the forehead to the chin. A mask hides up to two thirds of them.
_SHARE_OF_A_HIDDEN_FACE = 0.75

Parts = tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Examination:
    """N faces, as a decision sees them. None stands for what is not known."""

    embeddings: np.ndarray
    """(N, D) float32, of unit length."""
    cover: np.ndarray | None = None
    """(N, 196) float32: the occlusion map, as the occluded share of each cell of a 14×14 grid."""
    covered: np.ndarray | None = None
    """(N,): the occluded share of each image."""
    covered_parts: Sequence[Parts] | None = None
    """For each face, which of "eyes", "nose" and "mouth" are occluded."""
    quality: np.ndarray | None = None
    """(N,) float32, from 0 to 1."""
    faults: Sequence[str] | None = None
    """The worst fault of each face, however slight."""
    lengths: np.ndarray | None = None
    """(N,): each embedding's norm before L2 normalisation."""
    worn: Sequence[str] | None = None
    """Each face's type of occlusion: "bare", "sunglasses", "mask" or "other"."""

    def __len__(self) -> int:
        return len(self.embeddings)

    def take(self, rows: np.ndarray | slice | Sequence[int]) -> "Examination":
        """Some of the faces, by their indices, a slice or a boolean mask."""
        indices = rows if isinstance(rows, slice | np.ndarray) else np.array(rows, int)

        def some(column: Any) -> Any:
            if column is None or isinstance(column, np.ndarray) or isinstance(indices, slice):
                return None if column is None else column[indices]
            return [column[row] for row in np.arange(len(self))[indices]]

        return Examination(*map(some, vars(self).values()))

    @staticmethod
    def join(parts: Iterable["Examination"]) -> "Examination":
        """The faces of one or more parts, which one model examined."""

        def joined(columns: Any) -> Any:
            if columns[0] is None or isinstance(columns[0], np.ndarray):
                return None if columns[0] is None else np.concatenate(columns)
            return [value for column in columns for value in column]

        return Examination(*map(joined, zip(*(vars(part).values() for part in parts), strict=True)))


def examine_batch(
    faces: np.ndarray, raw: np.ndarray, masks: np.ndarray | None, flip: bool, gauge: QualityGauge
) -> Examination:
    """Examine uint8 crops (N, H, W, 3), given a model's embeddings and masks for them.

    The `raw` embeddings are not normalised. With `flip`, each is a sum with the mirror image's.
    """
    embeddings, lengths = unit_length(raw), row_lengths(raw) / (1 + flip)
    quality, faults = gauge.rate(faces, embeddings) if len(faces) else (np.empty(0, np.float32), [])
    cells = shares = parts = None
    if masks is not None:
        cells = np.array([_cover_cells(mask) for mask in masks], np.float32).reshape(-1, GRID**2)
        shares = np.array([covered_share(mask) for mask in masks])
        parts = [covered_parts(mask) for mask in masks]
    worn = place_faces(faces).worn.tolist()
    return Examination(embeddings, cells, shares, parts, quality, faults, lengths, worn)


def covered_share(probability: np.ndarray) -> float:
    """The share of a mask's pixels that are more likely occluded than not."""
    return float((probability > 0.5).mean())


def covered_parts(probability: np.ndarray) -> tuple[str, ...]:
    """The parts hidden in a map (H, W) of the probability that each pixel is occluded."""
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
    """Whether over a tenth of the box from eyes to mouth is occluded, in a map (H, W)."""
    rows, columns = middle_of_face(*probability.shape)
    return covered_share(probability[rows, columns]) > _SHARE_OF_A_COVERED_FACE


def _cover_cells(probability: np.ndarray) -> np.ndarray:
    """The occluded share of each cell of the grid, in one row, for a map (H, W)."""
    hidden = (probability > 0.5).astype(np.float32)
    return cv2.resize(hidden, (GRID, GRID), interpolation=cv2.INTER_AREA).ravel().clip(0, 1)


def is_mostly_hidden(cover: np.ndarray) -> np.ndarray:
    """For cells (N, GRID²), whether too little of the face shows for any model to know it."""
    return cover.reshape(-1, GRID, GRID)[:, 3:13, 3:11].mean((1, 2)) > _SHARE_OF_A_HIDDEN_FACE
