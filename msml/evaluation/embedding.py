"""Running a model over faces, each occluded first and mirrored afterwards."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from inspect import signature
from itertools import groupby
from typing import Any, NamedTuple, Protocol

import numpy as np

from msml.errors import MSMLError
from msml.evaluation.conditions import Occlusion
from msml.inference.decisions import Rule
from msml.inference.embedding import in_steps
from msml.inference.examination import Examination
from msml.inference.photos.framing import CropSizes
from msml.inference.photos.reader import Face
from msml.inference.recognizer import Recognizer
from msml.metrics.iou import count_overlap, no_overlap
from msml.terminal import track

ImageReader = Callable[[int], np.ndarray]
# For a model that states no size: larger images would make a step of faces take gigabytes.
_LARGEST_SIDE = 512


class Model(Protocol):
    """What evaluation needs of a model, such as a `Recognizer`. Faces are uint8 RGB (H, W, 3)."""

    @property
    def has_segmentation(self) -> bool: ...

    def embed(self, faces: Sequence[np.ndarray], *, flip: bool) -> np.ndarray:
        """(N, D); with `flip`, the sum for each face and its mirror image."""

    def segment(self, faces: Sequence[np.ndarray]) -> np.ndarray:
        """(N, H, W), the probability that a pixel is occluded, for faces of one size."""


class ProcessGroup(Protocol):
    """This process's place among those that split the work."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def gather(self, value: Any, /) -> list[Any]:
        """Every process's value, in order of rank."""


class ModelOutput(NamedTuple):
    """What a model makes of N faces."""

    embeddings: np.ndarray
    overlaps: np.ndarray
    """Of the predicted and the true occlusion, from `count_overlap`."""
    examined: Examination | None = None
    """What a calibration decides by, where one is scored."""

    @classmethod
    def join(cls, parts: Iterable["ModelOutput"]) -> "ModelOutput":
        embeddings, overlaps, examined = zip(*parts, strict=True)
        joined = examined[0] and Examination.join(examined)
        return cls(np.concatenate(embeddings), np.concatenate(overlaps), joined)

    def take(self, rows: np.ndarray | slice) -> "ModelOutput":
        examined = self.examined and self.examined.take(rows)
        return ModelOutput(self.embeddings[rows], self.overlaps[rows], examined)

    def accepted_with(self, others: "ModelOutput", rule: Rule, paired: bool = True) -> np.ndarray:
        """Whether `rule` calls two faces one person: row by row, or else every pair (N, M)."""
        assert self.examined and others.examined
        return rule.accepts(self.examined, others.examined, paired=paired)


class SetEmbedder:
    """One model on one set of images. It caches their clean and their last occluded output.

    With `processes`, each embeds its share of the images, and all get the whole.
    """

    def __init__(
        self,
        model: Model,
        read: ImageReader,
        name: str,
        processes: ProcessGroup | None = None,
        **options: bool,
    ) -> None:
        """`options` go to `run_model`."""
        self._model, self._read, self._name = model, read, name
        self._processes, self._options = processes, options
        self._kept: dict[bool, tuple[Occlusion | None, dict[int, int], ModelOutput]] = {}

    def embed(self, positions: Sequence[int], occlusion: Occlusion | None) -> ModelOutput:
        """An image that occurs several times is occluded and embedded once."""
        rows: dict[int, int] = {}
        parts = []
        if (kept := self._kept.get(occlusion is None)) and kept[0] == occlusion:
            rows, parts = dict(kept[1]), [kept[2]]
        if missing := sorted(set(positions) - rows.keys()):
            rows |= {position: row for row, position in enumerate(missing, len(rows))}
            output = ModelOutput.join(parts + self._share_out(missing, occlusion))
            self._kept[occlusion is None] = occlusion, rows, output
        return self._kept[occlusion is None][2].take(np.array([rows[at] for at in positions]))

    def _share_out(self, positions: list[int], occlusion: Occlusion | None) -> list[ModelOutput]:
        if (group := self._processes) is None:
            return self._run(positions, occlusion)
        start, stop = (len(positions) * (group.rank + end) // group.size for end in (0, 1))
        own: list[ModelOutput] | MSMLError
        try:
            own = self._run(positions[start:stop], occlusion)
        except MSMLError as error:
            own = error  # Raised here, it would leave the other processes waiting.
        shares = group.gather(own)
        for share in shares:
            if isinstance(share, MSMLError):
                raise share
        return [part for share in shares for part in share]

    def _run(self, positions: list[int], occlusion: Occlusion | None) -> list[ModelOutput]:
        images = ((at, self._read(at)) for at in track(positions, self._name, len(positions)))
        return list(run_model(self._model, images, occlusion, **self._options))


def run_model(
    model: Model,
    images: Iterable[tuple[int, np.ndarray]],
    occlusion: Occlusion | None = None,
    *,
    flip: bool = True,
    examine: bool = False,
    **options: Any,
) -> Iterator[ModelOutput]:
    """Occlude, segment and embed crops with their positions, a few hundred at a time.

    `examine` also gives what a calibration decides by, and `options` go to the model's `embed`.
    """
    if isinstance(model, Recognizer):
        model = model.for_crops()  # An occluded crop could pass for a photo.

    def run(step: list[Face]) -> ModelOutput:
        faces, overlaps = [face.image for face in step], no_overlap(len(step))
        if occlusion is not None:
            drawn = [occlusion.apply(face.image, face.row) for face in step]
            faces, truth = [face for face, _ in drawn], [mask for _, mask in drawn]
            if model.has_segmentation:
                overlaps = count_overlap(predict_occluded(model, faces), truth)
        examined = model.examine(faces) if examine else None  # type: ignore[attr-defined]
        if occlusion and occlusion.is_redrawn_on_mirror:
            mirrored = [occlusion.on_mirror(face.image, face.row) for face in step]
            # The published sum is of embeddings at their own lengths.
            raw = {"normalize": False} if "normalize" in signature(model.embed).parameters else {}
            own, other = (model.embed(each, flip=False, **raw) for each in (faces, mirrored))
            return ModelOutput(own + other, overlaps, examined)
        if examined and flip:
            return ModelOutput(examined.embeddings, overlaps, examined)
        return ModelOutput(model.embed(faces, flip=flip, **options), overlaps, examined)

    crops = (Face(fitted(model, image), at, "", "", "") for at, image in images)
    steps = in_steps(run, ModelOutput.join, crops, getattr(model, "callers", 1))
    return (output for _, output in steps)


def fitted(model: Model, crop: np.ndarray) -> np.ndarray:
    """A crop in the model's own size."""
    sizes = getattr(model, "crop_sizes", None)
    if sizes is None and max(crop.shape) <= _LARGEST_SIDE:
        return crop
    return (sizes or CropSizes()).squared(crop)


def predict_occluded(model: Model, faces: Sequence[np.ndarray]) -> list[np.ndarray]:
    """For each face, the pixels that the model takes to be occluded."""
    alike = (list(group) for _, group in groupby(faces, key=np.shape))
    return [mask for group in alike for mask in model.segment(group) > 0.5]
