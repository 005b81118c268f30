"""Changes that a covered face, its clean original and its mask must undergo alike."""

import math
import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np

from masks.compose import Pose

# Top, bottom, left and right, as shares of the side. They spare the template's eyes and mouth.
_WIDEST_MARGINS = np.array([0.25, 0.07, 0.1, 0.1])


class Sample(NamedTuple):
    face: np.ndarray
    clean: np.ndarray
    covered: np.ndarray


class Movement(NamedTuple):
    mirrored: bool
    matrix: np.ndarray | None

    def apply(self, image: np.ndarray) -> np.ndarray:
        if self.mirrored:
            image = cv2.flip(image, 1)
        if self.matrix is None:
            return image
        return cv2.warpAffine(
            image, self.matrix, image.shape[1::-1], borderMode=cv2.BORDER_REPLICATE
        )


def draw_movement(side: int, mirror: float, jitter: float, rng: np.random.Generator) -> Movement:
    """Mirroring with the chance `mirror`, then a shift, zoom and turn of up to `jitter`."""
    mirrored = rng.random() < mirror
    if not jitter:
        return Movement(mirrored, None)
    x, y, zoom, angle = rng.uniform(-jitter, jitter, 4).tolist()
    centre, scale = (side - 1) / 2, math.exp(zoom)
    pose = Pose((centre, centre), (centre + x * side, centre + y * side), (scale, scale), angle)
    return Movement(mirrored, np.array(pose.affine()).reshape(2, 3))


def reframed(sample: Sample, rng: np.random.Generator) -> Sample:
    """Replace margins of random widths by the reflection of what lies inside them.

    A set's crops often share a kind of border, such as black or smeared padding. A segmentation
    branch that has seen no other takes other people's hair and backgrounds for occluders.
    """
    side = len(sample.face)
    top, bottom, left, right = (rng.random(4) * _WIDEST_MARGINS * side).astype(int).tolist()
    face, clean, covered = (
        cv2.copyMakeBorder(
            image[top : side - bottom, left : side - right].view(np.uint8),
            *(top, bottom, left, right),
            cv2.BORDER_REFLECT,
        )
        for image in sample
    )
    return Sample(face, clean, covered.view(bool))


class Transforms:
    """Albumentations transforms, each given as a name or as `{name: arguments}`."""

    def __init__(self, named: Sequence[str | Mapping[str, Mapping[str, Any]]]) -> None:
        os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # Or it goes online on import.
        import albumentations

        steps = []
        for entry in named:
            entries: Mapping[str, Mapping[str, Any]] = (
                {entry: {}} if isinstance(entry, str) else entry
            )
            for name, arguments in entries.items():
                kind = getattr(albumentations, name, None)
                if not (isinstance(kind, type) and issubclass(kind, albumentations.BasicTransform)):
                    raise ValueError(f"albumentations has no transform '{name}'.")
                steps.append(_build(kind, arguments))
        self._compose = albumentations.Compose(steps, additional_targets={"clean": "image"})

    def __call__(self, sample: Sample, rng: np.random.Generator) -> Sample:
        self._compose.set_random_seed(int(rng.integers(2**32)))
        mask = sample.covered.view(np.uint8)
        result = self._compose(image=sample.face, clean=sample.clean, mask=mask)
        if result["image"].dtype != np.uint8 or result["image"].shape != sample.face.shape:
            raise ValueError("transforms must keep a face's size, channels and uint8 type.")
        return Sample(result["image"], result["clean"], result["mask"] > 0)


def _build(kind: type, arguments: Mapping[str, Any]) -> Any:
    with warnings.catch_warnings():
        # A misspelt argument would otherwise be dropped with only a warning.
        warnings.filterwarnings("error", message=".*not valid for transform")
        try:
            return kind(**arguments)
        except (TypeError, ValueError, UserWarning) as error:
            raise ValueError(f"{kind.__name__} refuses {dict(arguments)}: {error}") from None
