"""Running a model over many images, one batch in memory at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from masks import Occluder
from msml.errors import MSMLError
from msml.evaluation.protocols import Model, Share
from msml.progress import track

BATCH_SIZE = 256
ImageReader = Callable[[int], np.ndarray]


@dataclass(frozen=True)
class Occlusion:
    """One draw of an occluder over a set of images, the same for every model and process."""

    occluder: Occluder
    seed: int = 0
    repeat: int = 0

    def cover(self, face: np.ndarray, position: int) -> tuple[np.ndarray, np.ndarray]:
        return self.occluder(face, np.random.default_rng([self.seed, self.repeat, position]))


@dataclass(frozen=True)
class Overlap:
    """Counts of covered pixels, to be summed over images."""

    predicted: int = 0
    true: int = 0
    both: int = 0

    @classmethod
    def of(cls, predicted: Sequence[np.ndarray], truth: Sequence[np.ndarray]) -> "Overlap":
        both = [found & covered for found, covered in zip(predicted, truth, strict=True)]
        return cls(*(int(sum(map(np.count_nonzero, part))) for part in (predicted, truth, both)))

    def __add__(self, other: "Overlap") -> "Overlap":
        return Overlap(
            self.predicted + other.predicted, self.true + other.true, self.both + other.both
        )

    @property
    def iou(self) -> float | None:
        """None where nothing is covered."""
        return self.both / (self.predicted + self.true - self.both) if self.true else None


class Embedded(NamedTuple):
    embeddings: np.ndarray
    overlap: Overlap


def embed_images(
    model: Model,
    read: ImageReader,
    positions: Sequence[int],
    description: str,
    occlusion: Occlusion | None = None,
    share: Share | None = None,
) -> Embedded:
    """Embed the images at `positions`, each covered first and mirrored afterwards."""
    if share is None:
        return _embed(model, read, positions, description, occlusion)
    start, stop = (len(positions) * rank // share.size for rank in (share.rank, share.rank + 1))
    own: Embedded | MSMLError | None = None
    try:
        if start < stop:
            own = _embed(model, read, positions[start:stop], description, occlusion)
    except MSMLError as error:
        own = error  # Raised here, it would leave the other processes waiting.
    parts = [part for part in share.gather(own) if part is not None]
    for part in parts:
        if isinstance(part, MSMLError):
            raise part
    overlap = sum((part.overlap for part in parts), Overlap())
    return Embedded(np.concatenate([part.embeddings for part in parts]), overlap)


def batches(positions: Sequence[int], description: str) -> Iterator[Sequence[int]]:
    """`positions` in batches, with progress shown."""
    starts = range(0, len(positions), BATCH_SIZE)
    for start in track(starts, description, len(starts)):
        yield positions[start : start + BATCH_SIZE]


def predict_covered(model: Model, faces: Sequence[np.ndarray]) -> list[np.ndarray]:
    """For each face, at its own size, the pixels that the model takes to be covered."""
    return [
        cv2.resize(probability, (face.shape[1], face.shape[0])) > 0.5
        for face, probability in zip(faces, model.segment(faces), strict=True)
    ]


def _embed(
    model: Model,
    read: ImageReader,
    positions: Sequence[int],
    description: str,
    occlusion: Occlusion | None,
) -> Embedded:
    embeddings = []
    overlap = Overlap()
    for batch in batches(positions, description):
        if occlusion is None:
            faces = [read(position) for position in batch]
        else:
            drawn = [occlusion.cover(read(position), position) for position in batch]
            faces, truth = [face for face, _ in drawn], [covered for _, covered in drawn]
            if model.has_segmentation:
                overlap += Overlap.of(predict_covered(model, faces), truth)
        embeddings.append(model.embed(faces, flip=True))
    return Embedded(np.concatenate(embeddings), overlap)
