"""Augmentation other than occlusion: movement, light, colour and sharpness.

A change is sampled first and applied later, so that a face, its clean original and its mask can
undergo the same one, and so that a GPU can apply the light.
"""

import math
import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np

from masks.compose import Pose

_Spot = tuple[float, float, float, float]
"""Centre x, centre y and radius as shares of the side, and the brightness factor at the centre."""

NO_SPOT: _Spot = (0.5, 0.5, 1.0, 1.0)

_LEVELS = np.linspace(0, 1, 256)[:, None]
# Top, bottom, left and right, as shares of the side. They spare the template's eyes and mouth.
_WIDEST_MARGINS = np.array([0.2, 0.08, 0.18, 0.18])
_WIDEST_REFLECTIONS = np.array([0.25, 0.07, 0.1, 0.1])


class TrainingFace(NamedTuple):
    """An occluded face, its clean original, and its bool mask."""

    face: np.ndarray
    clean: np.ndarray
    covered: np.ndarray


class Movement(NamedTuple):
    """A geometric change: a mirroring, and then an affine warp if there is a `matrix`."""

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


def random_movement(side: int, mirror: float, jitter: float, rng: np.random.Generator) -> Movement:
    """Mirroring with the chance `mirror`, then a shift, zoom and turn of up to `jitter`."""
    mirrored = rng.random() < mirror
    if not jitter:
        return Movement(mirrored, None)
    x, y, zoom, angle = rng.uniform(-jitter, jitter, 4).tolist()
    centre, scale = (side - 1) / 2, math.exp(zoom)
    pose = Pose((centre, centre), (centre + x * side, centre + y * side), (scale, scale), angle)
    return Movement(mirrored, np.array(pose.affine()).reshape(2, 3))


def reframed(sample: TrainingFace, rng: np.random.Generator) -> TrainingFace:
    """Replace margins of random widths by the reflection of what lies inside them.

    A set's crops often share a kind of border, such as black or smeared padding. A segmentation
    branch that has seen no other takes other people's hair and backgrounds for occluders.
    """
    side = len(sample.face)
    top, bottom, left, right = (rng.random(4) * _WIDEST_REFLECTIONS * side).astype(int).tolist()
    face, clean, covered = (
        cv2.copyMakeBorder(
            image[top : side - bottom, left : side - right].view(np.uint8),
            *(top, bottom, left, right),
            cv2.BORDER_REFLECT,
        )
        for image in sample
    )
    return TrainingFace(face, clean, covered.view(bool))


class Transforms:
    """Albumentations transforms, each given as a name or as `{name: arguments}`."""

    def __init__(self, named: Sequence[str | Mapping[str, Mapping[str, Any]]]) -> None:
        os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # Or it goes online on import.
        import albumentations

        steps = []
        for entry in named:
            for name, arguments in [(entry, {})] if isinstance(entry, str) else entry.items():
                kind = getattr(albumentations, name, None)
                if not (isinstance(kind, type) and issubclass(kind, albumentations.BasicTransform)):
                    raise ValueError(f"albumentations has no transform '{name}'.")
                steps.append(_build(kind, arguments))
        self._compose = albumentations.Compose(steps, additional_targets={"clean": "image"})

    def __call__(self, sample: TrainingFace, rng: np.random.Generator) -> TrainingFace:
        self._compose.set_random_seed(int(rng.integers(2**32)))
        mask = sample.covered.view(np.uint8)
        result = self._compose(image=sample.face, clean=sample.clean, mask=mask)
        if result["image"].dtype != np.uint8 or result["image"].shape != sample.face.shape:
            raise ValueError("transforms must keep a face's size, channels and uint8 type.")
        return TrainingFace(result["image"], result["clean"], result["mask"] > 0)


def _build(kind: type, arguments: Mapping[str, Any]) -> Any:
    with warnings.catch_warnings():
        # A misspelt argument would otherwise be dropped with only a warning.
        warnings.filterwarnings("error", message=".*not valid for transform")
        try:
            return kind(**arguments)
        except (TypeError, ValueError, UserWarning) as error:
            raise ValueError(f"{kind.__name__} refuses {dict(arguments)}: {error}") from None


def random_spot(rng: np.random.Generator) -> _Spot:
    """A soft spot of light or shade."""
    x, y, radius, gain = rng.random(4).tolist()
    return x, y, 0.3 + 0.7 * radius, 0.7 + 0.7 * gain


def apply_spot(face: np.ndarray, spot: _Spot) -> np.ndarray:
    x, y, radius, gain = spot
    down, across = (
        np.exp(-0.5 * ((np.linspace(0, 1, side, dtype=np.float32) - centre) / radius) ** 2)
        for side, centre in zip(face.shape[:2], (y, x), strict=True)
    )
    factor = 1 + (gain - 1) * np.outer(down, across)
    lit = face * (factor[..., None] if face.ndim == 3 else factor)
    return lit.round().clip(0, 255).astype(np.uint8)


class Look(NamedTuple):
    """A photometric change, of a face and its occlusion alike: tone curves, greying and blur."""

    curves: np.ndarray | None
    grey: bool
    blur: float

    def apply(self, image: np.ndarray) -> np.ndarray:
        if self.curves is not None:
            image = cv2.LUT(image, self.curves)
        if self.grey:
            image = cv2.cvtColor(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)
        return cv2.GaussianBlur(image, (0, 0), self.blur) if self.blur else image


def random_look(side: int, rng: np.random.Generator) -> Look:
    """A random `Look`, more often dark than light, since most sets have too little dark skin."""
    toned, grey, blurred, blur = rng.random(4)
    curves = None
    if toned < 0.5:
        gamma = np.exp(rng.uniform(-0.35, 0.7) + rng.normal(0, 0.06, 3))
        curves = (255 * rng.uniform(0.7, 1.1) * _LEVELS**gamma).clip(0, 255).astype(np.uint8)[None]
    return Look(curves, grey < 0.04, (0.4 + 0.7 * blur) * side / 112 if blurred < 0.3 else 0)


def with_black_margins(face: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The face with black margins, as when it is aligned from a tight crop."""
    side = len(face)
    shares = rng.random(4) * _WIDEST_MARGINS * (rng.random(4) < 0.6)
    top, bottom, left, right = (shares * side).astype(int).tolist()
    inside = np.s_[top : side - bottom, left : side - right]
    result = np.zeros_like(face)
    result[inside] = face[inside]
    return result


def with_plain_cover(
    image: np.ndarray, covered: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """The image with its occlusion faded to black or white, like many masks and phones."""
    kept, towards = max(0.0, rng.uniform(-0.25, 0.4)), 255 * (rng.random() < 0.2)
    faded = cv2.convertScaleAbs(image, alpha=kept, beta=towards * (1 - kept))
    return np.where(covered[..., None], faded, image)
