"""Settling an assumed pixel scaling, by how well each usual kind tells the user's faces apart.

Clear faces are told apart under most scalings. Covered and blurred ones show which is right.
"""

import logging
from collections import defaultdict
from collections.abc import Hashable, Sequence
from contextlib import suppress
from itertools import pairwise, zip_longest
from typing import NamedTuple, Protocol

import cv2
import numpy as np

import masks
from msml.errors import DamagedRecordError
from msml.images import resize
from msml.models.files.model_input import SCALINGS, ModelInput
from msml.models.files.opening import OpenedModel
from msml.models.onnx.session import OnnxFile
from msml.progress import track

logger = logging.getLogger(__name__)

_FEWEST_TRIALS, _MOST_TRIALS, _FEWEST_PEOPLE = 24, 96, 6
_BLOCK_SHARE, _BLUR_PER_SIDE = 0.2, 2.5 / 112
# After the first trials, a kind goes on only with this share of the best one's separation.
_STILL_IN_THE_RUNNING = 0.9
# Below these, no kind recognises anybody, and the best of them is so by accident.
_LEAST_FOR_TWO_PHOTOS, _LEAST_FOR_ONE = 1.0, 2.0
# MobileFaceNet gains 10% or more from its own scaling over InsightFace's.
_LEAST_GAIN, _STANDARD_ERRORS = 0.04, 3
_BATCH = 8


class Faces(Protocol):
    """Aligned uint8 RGB faces, which may be read on demand."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> np.ndarray: ...


class _Trials(NamedTuple):
    faces: np.ndarray
    """(N, 3, side, side, 3): a face, and then that person covered and blurred."""
    people: np.ndarray
    least_separation: float


def settle_scaling(
    model: OpenedModel, faces: Faces, people: Sequence[Hashable] | np.ndarray | None = None
) -> OpenedModel:
    """`model` with the input that these faces show to be right, if its scaling is only assumed.

    The assumption gives way only to a kind that is clearly better. With `people`, a label for
    each face, two photos of a person are compared. Without, a face is held against its mirror
    image. Where the faces cannot tell, the scaling stays assumed.
    """
    assumed = model.facts.model_input
    if model.onnx is None or not model.can_be_settled:
        return model
    trials = _draw_trials(faces, people, assumed.height)
    if trials is None:
        return model
    file, known = model.onnx.tuned(), {assumed.pixels: assumed}
    for scaling in SCALINGS:
        kind = assumed.declared({"scaling": scaling})
        known.setdefault(kind.pixels, kind)
    kinds = _in_the_running(file, list(known.values()), trials)
    scores = {
        kind.pixels: _separations(file.fed(kind), trials)
        for kind in track(kinds, "Trying pixel scalings", len(kinds))
    }
    best = kinds[0]
    for kind in kinds[1:]:
        best = kind if _is_clearly_better(scores[kind.pixels], scores[best.pixels]) else best
    if assumed.order_source == "assumed":
        swapped = best.declared({"channel_order": "BGR" if best.channel_order == "RGB" else "RGB"})
        swapped_scores = _separations(file.fed(swapped), trials)
        if _is_clearly_better(swapped_scores, scores[best.pixels]):
            best, scores[swapped.pixels] = swapped, swapped_scores
    found, before = scores[best.pixels].mean(), scores[assumed.pixels].mean()
    is_in_doubt = best is assumed and any(each.mean() > found for each in scores.values())
    if is_in_doubt or found < trials.least_separation:
        return model
    if best is assumed:
        logger.info(f"{model} does not say what it takes. These faces confirm '{best.pixels}'.")
    else:
        logger.warning(
            f"{model} does not say what it takes. It tells these faces apart clearly better with "
            f"'{best.pixels}' pixels than with the usual '{assumed.pixels}' ({found:.1f} against "
            f"{before:.1f} standard deviations), so '{best.pixels}' is used."
        )
    order_source = "tested" if assumed.order_source == "assumed" else assumed.order_source
    return model.fed(best.model_copy(update={"source": "tested", "order_source": order_source}))


def _draw_trials(
    faces: Faces, people: Sequence[Hashable] | np.ndarray | None, side: int
) -> _Trials | None:
    block, rng = masks.occluder("block", share=_BLOCK_SHARE), np.random.default_rng(0)
    rows, labels = [], []
    pairs = _choose_pairs(len(faces), people)
    for first, second, person in pairs:
        with suppress(DamagedRecordError):
            face, probe = resize(faces[first], side), cv2.flip(resize(faces[second], side), 1)
            blurred = cv2.GaussianBlur(probe, (0, 0), _BLUR_PER_SIDE * side)
            rows.append([face, block(probe, rng)[0], blurred])
            labels.append(person)
    if len(rows) < _FEWEST_TRIALS or len(set(labels)) < _FEWEST_PEOPLE:
        return None
    least = _LEAST_FOR_ONE if pairs[0][0] == pairs[0][1] else _LEAST_FOR_TWO_PHOTOS
    return _Trials(np.array(rows), np.array(labels), least)


def _choose_pairs(
    count: int, people: Sequence[Hashable] | np.ndarray | None
) -> list[tuple[int, int, int]]:
    """Two faces and the number of their person, from as many people as there are."""
    rows_of = defaultdict(list)
    for row, person in enumerate(range(0) if people is None else people):
        rows_of[person].append(row)
    rng = np.random.default_rng(0)
    groups = [rows for rows in rows_of.values() if len(rows) > 1]
    chosen = rng.permutation(len(groups))[:_MOST_TRIALS]
    turns = zip_longest(
        *([(*two, n) for two in pairwise(groups[n][:_MOST_TRIALS])] for n in chosen)
    )
    pairs = [pair for turn in turns for pair in turn if pair][:_MOST_TRIALS]
    if len(pairs) >= _FEWEST_TRIALS and len(groups) >= _FEWEST_PEOPLE:
        return pairs
    number_of = {row: n for n, rows in enumerate(rows_of.values()) for row in rows}
    rows = rng.choice(count, min(count, _MOST_TRIALS), replace=False).tolist()
    return [(row, row, number_of.get(row, row)) for row in rows]


def _in_the_running(file: OnnxFile, kinds: list[ModelInput], trials: _Trials) -> list[ModelInput]:
    """The first kind, and the others that a few trials do not rule out."""
    few = trials._replace(
        faces=trials.faces[:_FEWEST_TRIALS], people=trials.people[:_FEWEST_TRIALS]
    )
    scores = np.array([_separations(file.fed(kind), few).mean() for kind in kinds])
    is_close = scores >= _STILL_IN_THE_RUNNING * scores.max()
    return [kind for n, kind in enumerate(kinds) if n == 0 or is_close[n]]


def _separations(file: OnnxFile, trials: _Trials) -> np.ndarray:
    """How many of strangers' standard deviations (2, N) each spoiled probe lies above them."""
    count, faces = len(trials.faces), np.concatenate(trials.faces)
    batches = (faces[start : start + _BATCH] for start in range(0, len(faces), _BATCH))
    rows = np.concatenate([file.run(batch)[0] for batch in batches], dtype=np.float64)
    are_strangers = trials.people[:, None] != trials.people
    if not (np.isfinite(rows).all() and rows.any(axis=1).all() and are_strangers.any()):
        return np.zeros((2, count))
    rows = (rows / np.linalg.norm(rows, axis=1, keepdims=True)).reshape(count, 3, -1)
    cosines = rows[:, 1:].transpose(1, 0, 2) @ rows[:, 0].T
    strangers, own = cosines[:, are_strangers], cosines.diagonal(axis1=1, axis2=2)
    return (own - strangers.mean(1, keepdims=True)) / strangers.std(1, keepdims=True).clip(1e-6)


def _is_clearly_better(scores: np.ndarray, rival: np.ndarray) -> bool:
    """Under the cover and under the blur, by a useful amount, and beyond chance."""
    gains = (scores - rival).mean(0)
    least = max(_LEAST_GAIN * rival.mean(), _STANDARD_ERRORS * gains.std() / len(gains) ** 0.5)
    return bool((scores.mean(1) > rival.mean(1)).all() and gains.mean() > least)
