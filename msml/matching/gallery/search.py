"""Finding each probe's best match among enrolled people, at about the cost of a matrix product."""

from typing import NamedTuple

import numpy as np

from msml.inference.decisions import Rule, Traits
from msml.matching.gallery.snapshot import COVER_LEVELS, Candidates, Snapshot
from msml.models.files.calibration import StrangerTail

_PROBES_AT_ONCE = 512
_PAIRS_AT_ONCE = 16384
# A mean of photos keeps what they share, a likeness to strangers too. Scaled up to unit length,
# its strangers' highest scores grow by about this power of the scale.
_WIDENING = 0.3
# The share of bare strangers who have a likeness to one given person, and the rate that a
# threshold is taken to keep without a calibration.
_RATE_OF_A_LIKENESS, _USUAL_RATE = 3e-3, 1e-3


class Probes(NamedTuple):
    """Faces to name, each a photo or the mean of a visitor's."""

    embeddings: np.ndarray
    traits: Traits
    agreement: np.ndarray
    """The length of the mean that each was scaled up from; 1 for a photo."""


class Best:
    """For each probe, the candidate that is furthest above its own threshold, or least below."""

    def __init__(self, count: int) -> None:
        self.person = np.full(count, -1)
        """Its person's id; -1 where there was nothing to compare with."""
        self.similarity = np.full(count, -np.inf)
        self.threshold = np.zeros(count)

    @property
    def margin(self) -> np.ndarray:
        return self.similarity - self.threshold

    def offer(
        self, probes: np.ndarray, people: np.ndarray, similarity: np.ndarray, threshold: np.ndarray
    ) -> None:
        """Keep the best of a list of pairs, in which a probe may come many times."""
        margin = similarity - threshold
        order = np.argsort(-margin, kind="stable")
        firsts = order[np.unique(probes[order], return_index=True)[1]]
        better = firsts[margin[firsts] > self.margin[probes[firsts]]]
        winners = probes[better]
        self.person[winners] = people[better]
        self.similarity[winners], self.threshold[winners] = similarity[better], threshold[better]


class Search:
    """A search of `snapshot`. Under a calibration, it names a share `stranger_rate` of strangers.

    That rate is shared out among the people, and each one's part among their photos and centre.
    No comparison gets more than the calibration's own rate. If the enrolled people are more alike
    than the calibration's were, as one camera's are, their visitors are taken to be so too.
    """

    def __init__(self, snapshot: Snapshot, rule: Rule, stranger_rate: float) -> None:
        self._snapshot, self._rule = snapshot, rule
        self._rate_of_a_person = stranger_rate / max(snapshot.people, 1)
        self._slope = self._likeness = 0.0
        if rule.calibration and rule.far:
            tail = rule.calibration.stranger_tail()
            self._slope = tail.slope
            if tail.reach is not None and rule.threshold is not None:
                # What a model without masks adds for cover is room for such a likeness already.
                room = max(rule.threshold - tail.threshold(rule.far), 0)
                self._likeness = max(snapshot.reach - tail.reach - room, 0)

    def false_matches(self) -> float | None:
        """How many candidates a stranger passes, on average; None without a calibration."""
        if self._rule.far is None:
            return None
        return float(sum(self._rates(each.share).sum() for each in self._snapshot.candidates))

    def can_name(self) -> bool:
        """Whether a good, bare face has a threshold under 1 for anyone."""
        threshold = np.asarray(self._rule.threshold)
        return any(
            self._for_a_search(threshold, each.share, each.agreement).min() < 1
            for each in self._snapshot.candidates
        )

    def of_a_likeness(self) -> float:
        """The cosine above which a face is like a person whom other evidence has named already."""
        rule = self._rule
        assert rule.threshold is not None
        tail = StrangerTail.guess(rule.threshold, _USUAL_RATE)
        if rule.calibration:
            tail = rule.calibration.stranger_tail()
        return tail.threshold(_RATE_OF_A_LIKENESS) + self._likeness

    def run(self, probes: Probes) -> Best:
        rule, best = self._rule, Best(len(probes.embeddings))
        assert rule.threshold is not None
        least = np.full(len(best.person), rule.threshold)
        if rule.curves is not None:
            least += rule.curves.least_rise(probes.traits.cover)
        for start in range(0, len(least), _PROBES_AT_ONCE):
            part = slice(start, start + _PROBES_AT_ONCE)
            numbers = np.arange(len(least))[part]
            for candidates in self._snapshot.candidates:
                similarity = probes.embeddings[part] @ candidates.block.embeddings.T
                nearest = similarity.argmax(1)
                highest = similarity[numbers - start, nearest]
                # Thresholds cost more than similarities, so only those that could win get one.
                lowest = self._for_a_search(
                    least[part], candidates.share.max(), probes.agreement[part]
                )
                rows = np.flatnonzero(highest > lowest + best.margin[part])
                self._offer(best, probes, candidates, numbers[rows], nearest[rows], highest[rows])
                if rule.far is None or not len(rows):
                    continue
                needed = (lowest + best.margin[part])[rows, None].astype(np.float32)
                found = np.flatnonzero(similarity[rows] >= needed)
                within, columns = np.divmod(found, similarity.shape[1])
                rows = rows[within]
                self._offer(
                    best, probes, candidates, numbers[rows], columns, similarity[rows, columns]
                )
        best.similarity[best.person >= 0] = best.similarity[best.person >= 0].clip(-1, 1)
        return best

    def _rates(self, share: np.ndarray) -> np.ndarray:
        assert self._rule.far is not None
        return np.minimum(self._rate_of_a_person * share, self._rule.far)

    def _for_a_search(
        self, of_pairs: np.ndarray, share: np.ndarray, agreement: np.ndarray
    ) -> np.ndarray:
        """The thresholds that take the place of those for pairs of photos."""
        if self._rule.far is None:
            return of_pairs
        for_size = self._slope * np.log(self._rule.far / self._rates(share))
        stricter = of_pairs + self._likeness + for_size
        return np.maximum(stricter, stricter * agreement**-_WIDENING).clip(-1, 1)

    def _offer(
        self,
        best: Best,
        probes: Probes,
        candidates: Candidates,
        all_rows: np.ndarray,
        all_columns: np.ndarray,
        similarity: np.ndarray,
    ) -> None:
        block = candidates.block
        for start in range(0, len(all_rows), _PAIRS_AT_ONCE):
            part = slice(start, start + _PAIRS_AT_ONCE)
            rows, columns = all_rows[part], all_columns[part]
            own = probes.traits.take(rows)
            # A face whose mask was never taken may wear what the probe wears.
            cover = own.cover * block.unseen[columns, None]
            if block.cover is not None:
                cover += block.cover[columns] / np.float32(COVER_LEVELS)
            of_pairs = self._rule.thresholds(
                own, Traits(cover, block.quality[columns]), paired=True
            )
            agreement = probes.agreement[rows] * candidates.agreement[columns]
            threshold = self._for_a_search(of_pairs, candidates.share[columns], agreement)
            best.offer(rows, block.people[columns], similarity[part], threshold)
