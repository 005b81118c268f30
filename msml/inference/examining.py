"""What a decision needs to know of faces, and how it is gathered from a model's passes."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from msml.inference.coverage import cover_cells, covered_parts, covered_share
from msml.inference.photos.realigning import place_faces
from msml.inference.quality import QualityGauge
from msml.models.files.calibration import GRID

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
