"""A calibration for a model that has none, estimated from the faces of nobody.

They are more alike than people are, but their similarities spread as people's do. So the spread is
measured, and how many spreads a threshold needs is what we found on real recognisers.
"""

import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from msml.assets import children_of_nobody, faces_of_nobody
from msml.errors import MSMLError
from msml.files import write_file
from msml.models.files.calibration import (
    Calibration,
    CoverRise,
    ImpostorTail,
    Strangers,
    as_numbers,
    parse_calibration,
)

FAR = 1e-3
USUAL_RISES = {"sunglasses": 0.9, "mask": 2.5, "other": 1.4}
"""In spreads, where both faces wear that."""
_RISE_WHEN_POOR = 2.4
_CACHE_FOLDER = "estimates-2"
"""Count it up with any change to the estimate or the faces."""
_ADULTS, _TRIED = 120, 12
# In spreads: where a pair passes, the tail that a search meets, and how much more alike the faces
# of nobody are than people.
_MARGIN, _START, _SLOPE, _SHARED_LOOK = 3.15, 2.1, 0.38, 1.0
_MOST_DIMENSIONS = 512
# Real recognisers spread by 0.07 to 0.11. Far outside that, the tail above is no guide.
_LEAST_SPREAD, _MOST_SPREAD = 0.02, 0.15

Embed = Callable[[Any, bool], np.ndarray]
"""From crops, and whether to add their mirror images, to unit embeddings."""


def remembered_estimate(embed: Embed, key: str | None) -> Calibration | None:
    """`estimate`, which is kept in the user's cache for a model that `key` identifies."""
    import platformdirs

    if key is None:
        return estimate(embed)
    name = hashlib.sha256(key.encode()).hexdigest()
    record = platformdirs.user_cache_path("msml") / _CACHE_FOLDER / f"{name}.json"
    with suppress(OSError, ValueError, MSMLError):
        return parse_calibration(json.loads(record.read_bytes()))
    found = estimate(embed)
    with suppress(MSMLError):  # With a read-only home, it is made each time.
        write_file(record, found.model_dump_json() if found else "null")
    return found


def estimate(embed: Embed) -> Calibration | None:
    """None for a model that does not tell these faces apart, or does not know them again."""
    faces = faces_of_nobody()[:_ADULTS]
    adults = embed(faces, True)
    pairs = (adults @ adults.T)[np.triu_indices(_ADULTS, 1)]
    spread = float(pairs.std())
    if not _LEAST_SPREAD < spread < _MOST_SPREAD:
        return None
    usual, margin = float(pairs.mean()) - _SHARED_LOOK * spread, _MARGIN * spread
    moved = np.roll(faces[:_TRIED, :, ::-1], 2, axis=1) // 2 + 32
    if np.median((embed(moved, False) * adults[:_TRIED]).sum(1)) < pairs.mean() + margin:
        return None

    mean = adults.mean(0)
    young = _apart_from(embed(children_of_nobody(), False).mean(0), mean)
    # Adults scatter along it by about the geometric mean of the spread and of chance.
    young /= (spread / min(len(mean), _MOST_DIMENSIONS) ** 0.5) ** 0.5
    covers: dict = {kind: CoverRise(level=rise * spread) for kind, rise in USUAL_RISES.items()}
    # What else is worn may hide little or much, so that rise follows the likeness to a blank.
    blocked = faces[:_TRIED].copy()
    for number, face in enumerate(blocked):
        top, left = 8 * (number % 4) + 8, 12 * (number % 3) + 6
        face[top : top + 76, left : left + 76] = 0
    blank = as_numbers(_apart_from(embed(blocked, False).mean(0), mean))
    covers["other"] = CoverRise(level=covers["other"].level, direction=blank)
    strangers = Strangers(
        mean=as_numbers(mean),
        spread=spread,
        margin=margin,
        tail=usual_tail(spread),
        poor=_RISE_WHEN_POOR * spread,
        covers=covers,
        young=as_numbers(young),
    )
    return strangers.as_calibration(usual, FAR, _ADULTS)


def usual_tail(spread: float) -> ImpostorTail:
    """Of the strangers that a search meets, above their expected similarity."""
    return ImpostorTail(start=min(_START * spread, 1), slope=_SLOPE * spread)


def _apart_from(vector: np.ndarray, common: np.ndarray) -> np.ndarray:
    """The unit direction of `vector`, without what all faces share."""
    own = vector - common * (vector @ common) / max(common @ common, 1e-9)
    return own / max(float(np.linalg.norm(own)), 1e-9)
