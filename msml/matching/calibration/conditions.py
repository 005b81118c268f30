"""The covers and the faults of a picture that a calibration draws on people's faces."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

import masks
from msml.errors import MSMLError, choices_hint

BARE = "bare"
REAL_COVER = "real cover"
"""The photos that came covered."""
LARGE_BLOCK = "large block"


class Condition(NamedTuple):
    """Something that is done to a face."""

    apply: Callable[[np.ndarray, np.random.Generator], np.ndarray]
    is_cover: bool


def _cover(kind: str, **options: object) -> Condition:
    occlude = masks.occluder(kind, **options)
    return Condition(lambda face, rng: occlude(face, rng)[0], True)


def _block(least: float, most: float, face: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return masks.occluder("block", share=rng.uniform(least, most))(face, rng)[0]


def _blur(face: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return cv2.GaussianBlur(face, (0, 0), rng.uniform(1.5, 3) * len(face) / 112)


def _motion(face: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return cv2.blur(face, (max(2, round(rng.uniform(7, 15) * len(face) / 112)), 1))


def _small(face: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A distant face in a compressed frame."""
    side = int(rng.integers(16, 33))
    small = cv2.resize(face, (side, side), interpolation=cv2.INTER_AREA)
    jpeg = cv2.imencode(".jpg", small, [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(30, 90))])[1]
    return cv2.resize(cv2.imdecode(jpeg, cv2.IMREAD_COLOR), face.shape[:2])  # type: ignore[arg-type]


def _compressed(face: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    jpeg = cv2.imencode(".jpg", face, [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(3, 10))])[1]
    return np.asarray(cv2.imdecode(jpeg, cv2.IMREAD_COLOR))


def _noise(face: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    noisy = face + rng.normal(0, rng.uniform(18, 40) * len(face) / 112, face.shape)
    return noisy.clip(0, 255).astype(np.uint8)


def _faint(face: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    contrast = rng.uniform(0.12, 0.3)
    return (face * contrast + rng.uniform(0, 140)).astype(np.uint8)


_KINDS = ("surgical_mask", "glasses", "scarf", "hand", "object", "worn_mask", "sunglasses", "worn")
CONDITIONS = {
    **{kind: _cover(kind) for kind in _KINDS},
    "shapes": _cover("mix", weights={"rectangle": 1, "ellipse": 1, "polygon": 1}),
    "block": Condition(partial(_block, 0.2, 0.4), True),
    LARGE_BLOCK: Condition(partial(_block, 0.4, 0.8), True),
    "blur": Condition(_blur, False),
    "motion": Condition(_motion, False),
    "few pixels": Condition(_small, False),
    "compression": Condition(_compressed, False),
    "noise": Condition(_noise, False),
    "faint": Condition(_faint, False),
}


def is_cover(name: str) -> bool:
    return name != BARE and (name not in CONDITIONS or CONDITIONS[name].is_cover)


def choose_conditions(
    without: Iterable[str] = (), cutouts: str | Path | None = None
) -> dict[str, Condition]:
    conditions = dict(CONDITIONS)
    choices = [name for name, each in CONDITIONS.items() if each.is_cover and name != LARGE_BLOCK]
    for name in [without] if isinstance(without, str) else without:
        if name not in choices:
            raise MSMLError(f"Cannot leave out '{name}'. {choices_hint(name, choices)}")
        conditions.pop(name, None)
    if cutouts is not None:
        try:
            conditions["cutouts"] = _cover("cutouts", folder=cutouts)
        except ValueError as error:
            raise MSMLError(str(error)) from None
    return conditions
