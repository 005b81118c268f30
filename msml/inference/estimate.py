"""The estimate: a calibration for a model that has none, from the faces of nobody.

These synthetic faces are more alike than people are, but their impostor scores have the same
standard deviation σ. So σ and the mean embedding are measured on them, and the other terms of
`Rule`'s formula are the multiples of σ that we found on real recognisers.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from msml.assets import children_of_nobody, faces_of_nobody
from msml.files import cached
from msml.models.files.calibration import (
    USUAL_FAR,
    Calibration,
    CoverRise,
    ImpostorModel,
    ImpostorTail,
    as_numbers,
    parse_calibration,
)

# The terms of the formula, in units of σ. A rise is an offset to the threshold.
_MARGIN = 3.15  # For USUAL_FAR.
_TAIL_START, _TAIL_SLOPE = 2.1, 0.38
_PROBE_OFFSETS = (0.35, 0.42, 0.15)  # That start has room for mixed crowds, which these take back.
_RISE_WHEN_POOR = 2.4
RISE_WHEN_OCCLUDED = {"sunglasses": 0.9, "mask": 2.5, "other": 1.4}
_SYNTHETIC_EXCESS = 1.0  # How much higher the faces of nobody score than real impostors.

# Real recognisers have a σ of 0.07 to 0.11. Far outside that, the terms above are no guide.
_LEAST_SPREAD, _MOST_SPREAD = 0.02, 0.15
_ADULTS, _PROBES, _MOST_DIMENSIONS = 120, 12, 512
_CACHE_FOLDER = "estimates-3"  # Count it up with any change to the estimate or the faces.

Embed = Callable[[Any, bool], np.ndarray]
"""From crops, and whether to add their mirror images, to unit embeddings."""


def cached_estimate(embed: Embed, key: str | None) -> Calibration | None:
    """`estimate`, which is kept in the user's cache for a model that `key` identifies."""
    if key is None:
        return estimate(embed)
    return cached(_CACHE_FOLDER, key, lambda: estimate(embed), parse_calibration)


def estimate(embed: Embed) -> Calibration | None:
    """The estimate; None if the model does not tell these faces apart, or know them again."""
    faces = faces_of_nobody()[:_ADULTS]
    adults = embed(faces, True)
    pairs = (adults @ adults.T)[np.triu_indices(_ADULTS, 1)]
    spread = float(pairs.std())
    if not _LEAST_SPREAD < spread < _MOST_SPREAD:
        return None
    usual, margin = float(pairs.mean()) - _SYNTHETIC_EXCESS * spread, _MARGIN * spread
    # The same faces, mirrored, shifted and dimmed, must still match themselves.
    moved = np.roll(faces[:_PROBES, :, ::-1], 2, axis=1) // 2 + 32
    if np.median((embed(moved, False) * adults[:_PROBES]).sum(1)) < pairs.mean() + margin:
        return None

    mean = adults.mean(0)
    # The direction from adults to children, in units of the adults' scatter along it.
    young = _orthogonal(embed(children_of_nobody(), False).mean(0), mean)
    # That scatter is about the geometric mean of σ and a random direction's 1 / √D.
    young /= (spread / min(len(mean), _MOST_DIMENSIONS) ** 0.5) ** 0.5
    covers: dict = {kind: CoverRise(level=k * spread) for kind, k in RISE_WHEN_OCCLUDED.items()}
    # Other occlusions vary in size, so their rise grows along the direction in which a large
    # black block moves an embedding.
    blocked = faces[:_PROBES].copy()
    for number, face in enumerate(blocked):
        top, left = 8 * (number % 4) + 8, 12 * (number % 3) + 6
        face[top : top + 76, left : left + 76] = 0
    direction = as_numbers(_orthogonal(embed(blocked, False).mean(0), mean))
    covers["other"] = CoverRise(level=covers["other"].level, direction=direction)
    impostors = ImpostorModel(
        mean=as_numbers(mean),
        spread=spread,
        margin=margin,
        tail=usual_tail(spread),
        poor=_RISE_WHEN_POOR * spread,
        covers=covers,
        probe_offsets=_PROBE_OFFSETS,
        young=as_numbers(young),
    )
    return impostors.as_calibration(usual, USUAL_FAR, _ADULTS)


def usual_tail(spread: float) -> ImpostorTail:
    """The tail of real recognisers' impostor scores above the cohort mean, for a σ."""
    return ImpostorTail(start=min(_TAIL_START * spread, 1), slope=_TAIL_SLOPE * spread)


def _orthogonal(vector: np.ndarray, common: np.ndarray) -> np.ndarray:
    """The unit part of `vector` that is orthogonal to `common`, the mean face."""
    rest = vector - common * (vector @ common) / max(common @ common, 1e-9)
    return rest / max(float(np.linalg.norm(rest)), 1e-9)
