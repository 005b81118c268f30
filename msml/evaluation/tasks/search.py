"""Scores of probes against a whole gallery, from embeddings, a block of rows at a time."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from msml.errors import MSMLError
from msml.evaluation.scores import unit_length
from msml.metrics.roc import ImpostorScores, Roc, count_cosines, roc_of_counts

ALL_PAIRS_RATES = (1e-2, 1e-3, 1e-4)
HEADLINE_RATE = 1e-3
_SCORES_AT_ONCE = 1 << 22
Decide = Callable[[slice, np.ndarray], np.ndarray]
"""From a block of probes and its cosines to which of those pairs are accepted."""


class Search(NamedTuple):
    """What each probe finds in the gallery. A similarity is −∞ where there is no such face."""

    rank: np.ndarray
    """Its person's place, from 1, among people ranked by their best face. Ties count against it."""
    own_face: np.ndarray
    own_similarity: np.ndarray
    other_face: np.ndarray
    """The closest gallery face of anyone else."""
    other_similarity: np.ndarray


class OwnPairs(NamedTuple):
    """Pairs of a probe and a gallery face of its person."""

    probe: np.ndarray
    face: np.ndarray
    similarity: np.ndarray


@dataclass(frozen=True)
class AllPairScores:
    """The scores of every probe against every gallery face; None without pairs of both kinds."""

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
    roc: Roc | None = field(default=None, repr=False)


class AllAgainstAll:
    """The comparisons of embeddings (N, D) with (M, D), of any length, given whose each is.

    `itself` gives for each probe the gallery row of the very same image, or -1. Such a pair is
    of neither kind.
    """

    def __init__(
        self,
        probes: np.ndarray,
        probe_people: ArrayLike,
        gallery: np.ndarray,
        gallery_people: ArrayLike,
        itself: np.ndarray | None = None,
    ) -> None:
        people = [np.asarray(probe_people), np.asarray(gallery_people)]
        counts = [len(probes), len(gallery)]
        if probes.shape[1:] != gallery.shape[1:] or counts != list(map(len, people)) or 0 in counts:
            raise MSMLError(
                f"Cannot compare embeddings of shapes {probes.shape} and {gallery.shape}, of "
                f"{len(people[0])} and {len(people[1])} people. Each row needs one person."
            )
        numbers = np.unique(np.concatenate(people), return_inverse=True)[1]
        self._asked, self._enrolled = np.split(numbers, [len(probes)])
        self._probes, self._gallery = unit_length(probes), unit_length(gallery)
        self._itself = np.full(len(probes), -1) if itself is None else itself

    def search(self) -> Search:
        order = np.argsort(self._enrolled, kind="stable")
        starts = np.unique(self._enrolled[order], return_index=True)[1]
        parts = []
        for _, similarity, same, strange in self._blocks():
            own, other = (np.where(kind, similarity, -np.inf) for kind in (same, strange))
            best = own.max(axis=1)
            ahead = np.maximum.reduceat(other[:, order], starts, axis=1) >= best[:, None]
            parts.append((1 + ahead.sum(1), own.argmax(1), best, other.argmax(1), other.max(1)))
        return Search(*map(np.concatenate, zip(*parts, strict=True)))

    def own_pairs(self) -> OwnPairs:
        parts = [
            (rows.start + same.nonzero()[0], same.nonzero()[1], similarity[same])
            for rows, similarity, same, _ in self._blocks()
        ]
        return OwnPairs(*map(np.concatenate, zip(*parts, strict=True)))

    def strangers(self, rate: float) -> tuple[ImpostorScores, np.ndarray]:
        """What gives thresholds for rates up to `rate`, and a histogram of all their cosines."""
        scores = ImpostorScores(rate, len(self._probes) * len(self._gallery))
        counts = count_cosines(np.empty(0))
        for _, similarity, _, strange in self._blocks():
            scores.add(cosines := similarity[strange])
            counts += count_cosines(cosines)
        return scores, counts

    def scores(self, rates: Sequence[float], headline_rate: float) -> AllPairScores:
        own, (strangers, counts) = self.own_pairs(), self.strangers(max(rates))
        roc = roc_of_counts(count_cosines(own.similarity), counts)
        thresholds = {rate: strangers.threshold(rate) for rate in rates if roc}
        tar_at_far = {
            rate: float((own.similarity > thresholds[rate]).mean()) if roc else None
            for rate in rates
        }
        return AllPairScores(
            tar=tar_at_far[headline_rate],
            threshold=thresholds.get(headline_rate),
            tar_at_far=tar_at_far,
            same_similarity=own.similarity,
            same_probe=own.probe,
            strangers=strangers.count,
            roc=roc,
        )

    def accepts(self, decide: Decide) -> tuple[np.ndarray, np.ndarray]:
        """Whether each of `own_pairs` is accepted, and each probe's number of false accepts."""
        own, false = [], []
        for rows, similarity, same, strange in self._blocks():
            accepted = decide(rows, similarity)
            own.append(accepted[same])
            false.append((accepted & strange).sum(axis=1))
        return np.concatenate(own), np.concatenate(false)

    def _blocks(self) -> Iterator[tuple[slice, np.ndarray, np.ndarray, np.ndarray]]:
        """Rows of probes, their cosines, and which are of one person and which of strangers."""
        step = max(1, _SCORES_AT_ONCE // len(self._gallery))
        for start in range(0, len(self._probes), step):
            rows = slice(start, start + step)
            strange = self._asked[rows, None] != self._enrolled
            same = ~strange & (self._itself[rows, None] != np.arange(len(self._gallery)))
            yield rows, (self._probes[rows] @ self._gallery.T).clip(-1, 1), same, strange


def score_all_pairs(
    probes: np.ndarray, probe_people: ArrayLike, gallery: np.ndarray, gallery_people: ArrayLike
) -> AllPairScores:
    """Compare embeddings (N, D) with (M, D), of any length, given whose each is."""
    comparisons = AllAgainstAll(probes, probe_people, gallery, gallery_people)
    return comparisons.scores(ALL_PAIRS_RATES, HEADLINE_RATE)


def rank_among(
    distractors: Iterable[np.ndarray], probes: np.ndarray, pairs: OwnPairs
) -> tuple[np.ndarray, np.ndarray]:
    """How many distractors score at least as high as each pair, and each probe's best one.

    The distractors come in blocks of unit embeddings, and none is kept.
    """
    probes = unit_length(probes)
    ahead, best = np.zeros(len(pairs.probe), np.int64), np.full(len(probes), -np.inf)
    lowest = np.full(len(probes), np.inf, np.float32)
    np.minimum.at(lowest, pairs.probe, pairs.similarity)
    # Cosines span 2, so 4 × probe + cosine sorts by probe and then by cosine.
    places = 4.0 * pairs.probe + pairs.similarity
    step = max(1, _SCORES_AT_ONCE // len(probes))
    for block in distractors:
        for start in range(0, len(block), step):
            similarity = (probes @ block[start : start + step].T).clip(-1, 1)
            best = np.maximum(best, similarity.max(axis=1))
            rows, columns = np.nonzero(similarity >= lowest[:, None])
            rivals = np.sort(4.0 * rows + similarity[rows, columns])
            ahead += rivals.searchsorted(4.0 * pairs.probe + 2) - rivals.searchsorted(places)
    return ahead, best
