"""Scores of probes against a whole gallery, from embeddings, a block of rows at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from msml.errors import MSMLError
from msml.evaluation.scores import unit_length
from msml.metrics.roc import false_accepts_allowed, threshold_within

ALL_PAIRS_RATES = (1e-2, 1e-3, 1e-4)
HEADLINE_RATE = 1e-3
_SCORES_AT_ONCE = 1 << 23


class Search(NamedTuple):
    """For each probe. A similarity is −∞ where the gallery has no such face."""

    rank: np.ndarray
    """Its person's place, from 1, among people ranked by their best face. Ties count against it."""
    own_face: np.ndarray
    own_similarity: np.ndarray
    other_face: np.ndarray
    """The closest gallery face of anyone else."""
    other_similarity: np.ndarray


@dataclass(frozen=True)
class AllPairScores:
    """Every probe against every gallery face. Figures are None without pairs of both kinds."""

    tar: float | None
    """The share of true accepts at 1 false accept in 1,000."""
    threshold: float | None
    """The cosine that gives it."""
    tar_at_far: dict[float, float | None]
    same_similarity: np.ndarray
    """The cosine of each pair that shows one person."""
    same_probe: np.ndarray
    """The probe of each such pair."""
    strangers: int
    """The number of other pairs."""


def search_gallery(
    probes: np.ndarray, probe_people: ArrayLike, gallery: np.ndarray, gallery_people: ArrayLike
) -> Search:
    order = np.argsort(np.asarray(gallery_people), kind="stable")
    people = np.asarray(gallery_people)[order]
    starts = np.unique(people, return_index=True)[1]
    parts = []
    for _, similarity, same in _blocks(probes, probe_people, gallery[order], people):
        own, other = np.where(same, similarity, -np.inf), np.where(same, -np.inf, similarity)
        best_own = own.max(axis=1)
        rank = (np.maximum.reduceat(similarity, starts, axis=1) >= best_own[:, None]).sum(axis=1)
        parts.append(
            (rank, order[own.argmax(axis=1)], best_own, order[other.argmax(axis=1)], other.max(1))
        )
    return Search(*map(np.concatenate, zip(*parts, strict=True)))


def score_all_pairs(
    probes: np.ndarray, probe_people: ArrayLike, gallery: np.ndarray, gallery_people: ArrayLike
) -> AllPairScores:
    """Compare embeddings (N, D) with (M, D), of any length, given whose each is."""
    # Only the strangers' highest scores decide a threshold.
    keep = false_accepts_allowed(max(ALL_PAIRS_RATES), len(probes) * len(gallery)) + 1
    highest, strangers = np.empty(0, np.float32), 0
    scores, owners = [], []
    for start, similarity, same in _blocks(probes, probe_people, gallery, gallery_people):
        scores.append(similarity[same])
        owners.append(start + same.nonzero()[0])
        strangers += same.size - len(scores[-1])
        highest = np.concatenate([highest, similarity[~same]])
        if len(highest) > keep:
            highest = np.partition(highest, -keep)[-keep:]
    own, highest = np.concatenate(scores), np.sort(highest)[::-1]
    thresholds = {
        rate: threshold_within(rate, highest, strangers)
        for rate in ALL_PAIRS_RATES
        if strangers and len(own)
    }
    tar_at_far = {
        rate: float((own > thresholds[rate]).mean()) if thresholds else None
        for rate in ALL_PAIRS_RATES
    }
    return AllPairScores(
        tar=tar_at_far[HEADLINE_RATE],
        threshold=thresholds.get(HEADLINE_RATE),
        tar_at_far=tar_at_far,
        same_similarity=own,
        same_probe=np.concatenate(owners),
        strangers=strangers,
    )


def count_false_accepts(
    probes: np.ndarray,
    probe_people: ArrayLike,
    gallery: np.ndarray,
    gallery_people: ArrayLike,
    threshold: float,
) -> np.ndarray:
    """For each probe, how many gallery faces of other people are above the threshold."""
    blocks = _blocks(probes, probe_people, gallery, gallery_people)
    return np.concatenate([((scores > threshold) & ~same).sum(1) for _, scores, same in blocks])


def _blocks(
    probes: np.ndarray, probe_people: ArrayLike, gallery: np.ndarray, gallery_people: ArrayLike
) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """For each block of probes: its start, its cosines, and which of them are of one person."""
    people = [np.asarray(probe_people), np.asarray(gallery_people)]
    counts = [len(probes), len(gallery)]
    if probes.shape[1:] != gallery.shape[1:] or counts != list(map(len, people)) or 0 in counts:
        raise MSMLError(
            f"Cannot compare embeddings of shapes {probes.shape} and {gallery.shape}, of "
            f"{len(people[0])} and {len(people[1])} people. Each row needs one person."
        )
    numbers = np.unique(np.concatenate(people), return_inverse=True)[1]
    asked, enrolled = np.split(numbers, [len(probes)])
    probes, gallery = unit_length(probes), unit_length(gallery)
    step = max(1, _SCORES_AT_ONCE // len(gallery))
    for start in range(0, len(probes), step):
        rows = slice(start, start + step)
        yield start, (probes[rows] @ gallery.T).clip(-1, 1), asked[rows, None] == enrolled
