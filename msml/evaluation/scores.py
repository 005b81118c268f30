"""Verification scores from embeddings, by the ten-fold protocol of LFW."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from msml.data.pairs import FOLDS, PairSet, cut_folds
from msml.errors import MSMLError
from msml.metrics.roc import roc_curve
from msml.metrics.similarity import (
    ALL_PAIRS_RATES,
    HEADLINE_RATE,
    AllAgainstAll,
    AllPairScores,
    normalized_for_scoring,
)
from msml.models.files.facts import check_threshold

FALSE_ACCEPT_RATES = (1e-1, 1e-2, 1e-3)
_SQUARED_DISTANCES = np.arange(400) / 100
_COLLAPSED_COSINE = 0.98


@dataclass(frozen=True)
class Figures:
    """Shares run from 0 to 1, and are None where there is nothing to divide by.

    Pairs of only one kind give no accuracy and no threshold: accepting all or none would be right.
    Then `fold_accuracy` and `correct` are empty.
    """

    accuracy: float | None
    spread: float | None
    """The standard deviation of `fold_accuracy`."""
    fold_accuracy: np.ndarray
    auc: float | None
    eer: float | None
    tar_at_far: dict[float, float | None]
    """The true-accept rate at each of a few false-accept rates."""
    threshold: float | None
    """The mean of the folds' thresholds, as a cosine."""


@dataclass(frozen=True)
class PairScores(Figures):
    similarity: np.ndarray
    """(pairs,) cosines."""
    correct: np.ndarray
    """(pairs,) whether the threshold fitted on the other folds gets the pair right."""


class Rates(NamedTuple):
    true_accepts: float | None
    false_accepts: float | None


def score_pairs(
    first: np.ndarray, second: np.ndarray, same: ArrayLike, folds: int | np.ndarray = FOLDS
) -> PairScores:
    """Score the pairs (first[i], second[i]). The embeddings need not have unit length.

    `folds` is how many to cut, or each pair's own, from 0, as in `PairSet.folds`.
    """
    same = np.asarray(same, bool)
    if not isinstance(folds, np.ndarray):
        _check_folds(len(same), folds, "The list")
        folds = cut_folds(same, folds)
    if first.shape != second.shape or len(first) != len(same):
        raise MSMLError(
            f"Cannot compare embeddings of shapes {first.shape} and {second.shape} "
            f"for {len(same)} pairs. Both need one row per pair, of the same length."
        )
    cosines = np.einsum(
        "ij,ij->i", normalized_for_scoring(first), normalized_for_scoring(second), dtype=np.float64
    )
    similarity = cosines.clip(-1, 1)
    roc = roc_curve(similarity, same)
    if roc is None:
        return PairScores(
            accuracy=None,
            spread=None,
            fold_accuracy=np.empty(0),
            auc=None,
            eer=None,
            tar_at_far=dict.fromkeys(FALSE_ACCEPT_RATES),
            threshold=None,
            similarity=similarity,
            correct=np.empty(0, bool),
        )
    distance = 2 - 2 * similarity
    parts = [folds == fold for fold in range(folds.max() + 1)]
    hits = np.stack([_hits_by_threshold(distance[part], same[part]) for part in parts])
    thresholds = _SQUARED_DISTANCES[(hits.sum(axis=0) - hits).argmax(axis=1)]
    correct = (distance < thresholds[folds]) == same
    fold_accuracy = np.array([correct[part].mean() for part in parts])
    return PairScores(
        accuracy=float(fold_accuracy.mean()),
        spread=float(fold_accuracy.std()),
        fold_accuracy=fold_accuracy,
        auc=roc.auc,
        eer=roc.eer,
        tar_at_far={far: roc.true_accepts_at(far) for far in FALSE_ACCEPT_RATES},
        threshold=float(1 - thresholds.mean() / 2),
        similarity=similarity,
        correct=correct,
    )


def score_all_pairs(
    probes: np.ndarray, probe_people: ArrayLike, gallery: np.ndarray, gallery_people: ArrayLike
) -> AllPairScores:
    """Verify every probe against every gallery face, from their embeddings.

    Args:
        probes: (N, D) embeddings, of any length.
        probe_people: (N,) the name or number of each probe's person.
        gallery: (M, D) embeddings, of any length.
        gallery_people: (M,) the name or number of each gallery face's person.

    Raises:
        MSMLError: If the shapes do not match, a side is empty, or an embedding is not finite.
    """
    comparisons = AllAgainstAll(probes, probe_people, gallery, gallery_people)
    return comparisons.scores(ALL_PAIRS_RATES, HEADLINE_RATE)


def rates_at(similarity: ArrayLike, same: ArrayLike, threshold: float) -> Rates:
    """The shares of same and of different pairs whose cosine is above `threshold`.

    `similarity` is (pairs,) or (repeats, pairs).
    """
    check_threshold(threshold)
    accepted, same = np.asarray(similarity) > threshold, np.asarray(same, bool)
    return Rates(
        *(float(accepted[..., kind].mean()) if kind.any() else None for kind in (same, ~same))
    )


def is_collapsed(embeddings: np.ndarray) -> bool:
    """Whether the embeddings of different images all point nearly the same way."""
    count = len(embeddings)
    if count < 2:
        return False
    total = normalized_for_scoring(embeddings).sum(axis=0, dtype=np.float64)
    return bool((total @ total - count) / (count * (count - 1)) > _COLLAPSED_COSINE)


def check_pair_count(pairs: PairSet) -> None:
    """Refuse a pair file too short to be cut into folds."""
    _check_folds(len(pairs.same), FOLDS, str(pairs.path))


def mean_of_defined(values: Iterable[float | None]) -> float | None:
    defined = [value for value in values if value is not None]
    return float(np.mean(defined)) if defined else None


def _check_folds(pairs: int, folds: int, source: str) -> None:
    if folds < 2:
        raise MSMLError(f"Scoring needs 2 or more folds; got {folds}.")
    if pairs < folds:
        raise MSMLError(
            f"{source} has {pairs} pairs, too few for {folds} folds. Give at least {folds} pairs."
        )


def _hits_by_threshold(distance: np.ndarray, same: np.ndarray) -> np.ndarray:
    true_accepts = np.sort(distance[same]).searchsorted(_SQUARED_DISTANCES)
    false_accepts = np.sort(distance[~same]).searchsorted(_SQUARED_DISTANCES)
    return true_accepts + (~same).sum() - false_accepts
