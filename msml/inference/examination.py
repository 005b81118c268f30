"""What a decision needs to know of faces: embedding, occlusion and quality."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import cv2
import numpy as np

from masks import TEMPLATE
from masks.faces import middle_of_face
from msml.inference.photos.alignment import place_faces
from msml.inference.quality import QualityGauge
from msml.models.files.calibration import GRID

# How much of an aligned face is covered, and which parts.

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


# What a decision needs to know of faces, and how it is gathered from a model's passes.

Parts = tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Examined:
    """N faces, as a decision sees them. None stands for what is not known."""

    embeddings: np.ndarray
    """(N, D) float32, of unit length."""
    cover: np.ndarray | None = None
    """(N, 196) float32: the covered share of each cell of a 14×14 grid."""
    covered: np.ndarray | None = None
    """(N,): the covered share of each image."""
    covered_parts: Sequence[Parts] | None = None
    quality: np.ndarray | None = None
    """(N,) float32, from 0 to 1."""
    faults: Sequence[str] | None = None
    """The worst fault of each face, however slight."""
    lengths: np.ndarray | None = None
    """(N,): the length that the model gave each embedding."""
    worn: Sequence[str] | None = None
    """What each face wears: "bare", "sunglasses", "mask" or "other"."""

    def __len__(self) -> int:
        return len(self.embeddings)

    def take(self, rows: np.ndarray | slice | Sequence[int]) -> "Examined":
        indices = rows if isinstance(rows, slice | np.ndarray) else np.array(rows, int)

        def some(column: Any) -> Any:
            if column is None or isinstance(column, np.ndarray) or isinstance(indices, slice):
                return None if column is None else column[indices]
            return [column[row] for row in np.arange(len(self))[indices]]

        return Examined(*map(some, vars(self).values()))

    @staticmethod
    def join(parts: Iterable["Examined"]) -> "Examined":
        """The faces of one or more parts, which one model examined."""

        def joined(columns: Any) -> Any:
            if columns[0] is None or isinstance(columns[0], np.ndarray):
                return None if columns[0] is None else np.concatenate(columns)
            return [value for column in columns for value in column]

        return Examined(*map(joined, zip(*(vars(part).values() for part in parts), strict=True)))


class Pass(NamedTuple):
    """A batch of uint8 faces, and what a model gives for it."""

    faces: np.ndarray
    embeddings: np.ndarray
    """At their own length, and perhaps with their mirror images' added."""
    masks: np.ndarray | None


def unit_length(embeddings: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows scaled to a length of 1, and the lengths that they had."""
    # In float64, where the squares of an untrained network's outputs cannot overflow.
    lengths = np.sqrt(np.einsum("nd,nd->n", embeddings, embeddings, dtype=np.float64))
    scaled = np.empty(embeddings.shape, np.float32)
    return np.divide(embeddings, np.maximum(lengths, 1e-30)[:, None], out=scaled), lengths


class Examiner:
    """Turns a model's passes over faces into `Examined`.

    `embed` takes a list of RGB faces, and gives their unit embeddings without mirror images.
    """

    def __init__(
        self,
        embed: Callable[[list[np.ndarray]], np.ndarray],
        embedding_size: int,
        has_segmentation: bool,
    ) -> None:
        self._gauge = QualityGauge(embed)
        self._size, self._has_segmentation = embedding_size, has_segmentation

    def examine(self, passes: Iterable[Pass], mirrored: bool) -> Examined:
        nothing = np.empty(0, np.float32)
        of_masks = _read_masks(nothing if self._has_segmentation else None)
        nobody = Examined(nothing.reshape(0, self._size), *of_masks, nothing, [], nothing, [])
        return Examined.join([nobody, *(self._examine(each, mirrored) for each in passes)])

    def _examine(self, run: Pass, mirrored: bool) -> Examined:
        embeddings, lengths = unit_length(run.embeddings)
        quality, faults = self._gauge.rate(run.faces, embeddings)
        lengths, worn = lengths / (1 + mirrored), place_faces(run.faces).worn.tolist()
        return Examined(embeddings, *_read_masks(run.masks), quality, faults, lengths, worn)


def _read_masks(
    masks: np.ndarray | None,
) -> tuple[np.ndarray | None, np.ndarray | None, list[Parts] | None]:
    if masks is None:
        return None, None, None
    cells = np.array([cover_cells(mask) for mask in masks], np.float32).reshape(-1, GRID**2)
    shares = np.array([covered_share(mask) for mask in masks])
    return cells, shares, [covered_parts(mask) for mask in masks]
