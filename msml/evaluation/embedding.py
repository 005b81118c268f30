"""Running a model over many images, one batch in memory at a time."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Literal, NamedTuple

import numpy as np

from masks import Occluder
from msml.errors import MSMLError
from msml.evaluation.protocols import Model, ProcessGroup
from msml.progress import track

BATCH_SIZE = 256
_BATCH_BYTES = 1 << 24  # Reached first where the images are photos.
Cover = Literal["first", "both"]
ImageReader = Callable[[int], np.ndarray]


@dataclass(frozen=True)
class Occlusion:
    """One draw of an occluder over a set of images, the same for every model and process."""

    occluder: Occluder
    seed: int = 0
    repeat: int = 0

    def cover(self, face: np.ndarray, position: int) -> tuple[np.ndarray, np.ndarray]:
        return self.occluder(face, np.random.default_rng([self.seed, self.repeat, position]))


def check_seed(seed: int) -> None:
    if seed < 0:
        raise MSMLError(f"The seed must be 0 or more; got {seed}.")


def occlusions(occluder: Occluder | None, repeats: int, seed: int) -> Sequence[Occlusion | None]:
    """A draw per repeat. Clean images are the same every time, so they get a single None."""
    check_seed(seed)
    if repeats < 1:
        raise MSMLError(f"The repeats must be 1 or more; got {repeats}.")
    if occluder is None:
        return [None]
    return [Occlusion(occluder, seed, repeat) for repeat in range(repeats)]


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


def pooled_iou(overlaps: Iterable[Overlap]) -> float | None:
    return sum(overlaps, Overlap()).iou


class Embedded(NamedTuple):
    embeddings: np.ndarray
    overlaps: Sequence[Overlap]
    """Of the predicted and the true cover, for each embedding."""


def embed_images(
    model: Model,
    read: ImageReader,
    positions: Sequence[int],
    description: str,
    occlusion: Occlusion | None = None,
    processes: ProcessGroup | None = None,
    flip: bool = True,
) -> Embedded:
    """Embed the images at `positions`, each covered first and mirrored afterwards."""

    def embed(part: Sequence[int]) -> list[Embedded]:
        return [
            embed_batch(model, faces, batch, occlusion, flip=flip)
            for faces, batch in _read_batches(read, part, description)
        ]

    if processes is None:
        return _join(embed(positions))
    start, stop = (len(positions) * (processes.rank + end) // processes.size for end in (0, 1))
    own: list[Embedded] | MSMLError
    try:
        own = embed(positions[start:stop])
    except MSMLError as error:
        own = error  # Raised here, it would leave the other processes waiting.
    parts = processes.gather(own)
    for part in parts:
        if isinstance(part, MSMLError):
            raise part
    return _join([batch for part in parts for batch in part])


def batches(positions: Sequence[int], description: str) -> Iterator[Sequence[int]]:
    """`positions` in batches, with progress shown."""
    starts = range(0, len(positions), BATCH_SIZE)
    for start in track(starts, description, len(starts)):
        yield positions[start : start + BATCH_SIZE]


def predict_covered(model: Model, faces: Sequence[np.ndarray]) -> list[np.ndarray]:
    """For each face, the pixels that the model takes to be covered."""
    alike = (list(group) for _, group in groupby(faces, key=np.shape))
    return [mask for group in alike for mask in model.segment(group) > 0.5]


def embed_batch(
    model: Model,
    faces: Sequence[np.ndarray],
    positions: Sequence[int],
    occlusion: Occlusion | None,
    *,
    flip: bool = True,
    **options: Any,
) -> Embedded:
    """`options` go to the model's `embed`."""
    overlaps = [Overlap()] * len(faces)
    if occlusion is not None:
        faces, truth = zip(*map(occlusion.cover, faces, positions), strict=True)
        if model.has_segmentation:
            both = zip(predict_covered(model, faces), truth, strict=True)
            overlaps = [Overlap.of([predicted], [covered]) for predicted, covered in both]
    return Embedded(model.embed(list(faces), flip=flip, **options), overlaps)


def _read_batches(
    read: ImageReader, positions: Sequence[int], description: str
) -> Iterator[tuple[list[np.ndarray], Sequence[int]]]:
    faces: list[np.ndarray] = []
    size = 0
    for done, position in enumerate(track(positions, description, len(positions)), 1):
        faces.append(read(position))
        size += faces[-1].nbytes
        if len(faces) == BATCH_SIZE or size >= _BATCH_BYTES or done == len(positions):
            yield faces, positions[done - len(faces) : done]
            faces, size = [], 0


def _join(parts: Sequence[Embedded]) -> Embedded:
    overlaps = [overlap for part in parts for overlap in part.overlaps]
    return Embedded(np.concatenate([part.embeddings for part in parts]), overlaps)
