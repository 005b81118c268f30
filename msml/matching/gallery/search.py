"""From probes to names: each probe's best match, and its threshold."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from msml.inference.decisions import Rule, Traits
from msml.inference.examination import Examined
from msml.matching.gallery.enrolment import centre_of
from msml.matching.gallery.index import COVER_LEVELS, FEWEST_IN_A_CROWD, Candidates, Snapshot
from msml.matching.gallery.results import JointMatch, Match
from msml.metrics.roc import deviations_of
from msml.models.files.calibration import ImpostorTail

# Finding each probe's best match among enrolled people, at about the cost of a matrix product.

_PROBES_AT_ONCE = 512
_PAIRS_AT_ONCE = 16384
# A mean of photos keeps what they share, a likeness to strangers too. Scaled up to unit length,
# its strangers' highest scores grow by about this power of the scale.
# Since format 3, the expected similarity is measured on the means themselves.
_WIDENING = 0.3
# The share of bare strangers who have a likeness to one given person, and the rate that a
# threshold is taken to keep without a calibration.
_RATE_OF_A_LIKENESS, _USUAL_RATE = 3e-3, 1e-3
# The mean face counts as so many enrolled people.
_WEIGHT_OF_THE_MEAN = 8
# A small gallery cannot show how alike its visitors are, so it gets the thresholds of this many.
_FEWEST_PEOPLE = 45
# In spreads, for each of COVERS: a covered face is less like any bare stranger than a bare one is.
_RELIEF = np.array([0.35, 0.42, 0.15])
# A threshold gains so many times the excess, of the gallery's spread and of a probe's runners-up,
# over what chance gives, in spreads.
_GAIN_OF_A_SPREAD, _ERROR_OF_A_SPREAD = 8, 1.5  # The error falls with the number of people.
_GAIN_OF_RUNNERS_UP, _CHANCE_LEAD, _RUNNERS_UP = 2.5, 0.37, np.arange(1, 6)


class Probes(NamedTuple):
    """Faces to name, each a photo or the mean of a visitor's."""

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
    No comparison gets more than the calibration's own rate.
    """

    def __init__(self, snapshot: Snapshot, rule: Rule, stranger_rate: float) -> None:
        assert rule.threshold is not None
        self._snapshot, self._rule = snapshot, rule
        people = max(snapshot.people, _FEWEST_PEOPLE if rule.strangers else 1)
        self._stranger_rate, self._rate_of_a_person = stranger_rate, stranger_rate / people
        guess = ImpostorTail.guess(rule.threshold, _USUAL_RATE)
        self._tail = rule.calibration.stranger_tail() if rule.calibration else guess
        self._margin, self._likeness = rule.threshold, 0.0
        self._widening = 0 if rule.strangers else _WIDENING
        if rule.strangers and rule.far:
            self._margin = rule.strangers.tail.threshold(rule.far)
        elif rule.far and self._tail.reach is not None:
            # Format 2 allows for people who are more alike than its own, as one camera's are.
            # What a model without masks adds for cover is room for such a likeness already.
            room = max(rule.threshold - self._tail.threshold(rule.far), 0)
            self._likeness = max(snapshot.reach - self._tail.reach - room, 0)

    def false_matches(self) -> float:
        """Up to how many candidates a stranger passes, on average, under a rule with a rate."""
        if self._rule.strangers:
            return self._stranger_rate
        return float(sum(self._rates(each.share).sum() for each in self._snapshot.candidates))

    def can_name(self) -> bool:
        """Whether a good, bare face has a threshold under 1 for anyone."""
        usual = self._tail.start - own.tail.start if (own := self._rule.strangers) else 0
        return any(
            usual + self._above_expected(0, each.share, each.agreement).min() < 1
            for each in self._snapshot.candidates
        )

    def of_a_likeness(self, known: np.ndarray) -> float:
        """The cosine above which a face is like a person whom other evidence has named already."""
        if (strangers := self._rule.strangers) and self._rule.far:
            easier = self._tail.slope * np.log(_RATE_OF_A_LIKENESS / self._rule.far)
            return float(strangers.expected(known[None])[0] + strangers.margin - easier)
        return self._tail.threshold(_RATE_OF_A_LIKENESS) + self._likeness

    def run(self, probes: Probes) -> Best:
        rule, embeddings = self._rule, probes.traits.embeddings
        best, least = Best(len(embeddings)), np.zeros(len(embeddings))
        if rule.curves is not None:
            least += rule.curves.least_rise(probes.traits.cover)
        expected = np.zeros(len(least))
        for start in range(0, len(least) if self._snapshot.people else 0, _PROBES_AT_ONCE):
            part = slice(start, start + _PROBES_AT_ONCE)
            numbers = np.arange(len(least))[part]
            expected[part] = self._expected(probes.traits.take(part))
            for candidates in self._snapshot.candidates:
                similarity = embeddings[part] @ candidates.block.embeddings.T
                nearest = similarity.argmax(1)
                highest = similarity[numbers - start, nearest]
                # Thresholds cost more than similarities, so only those that could win get one.
                share, agreement = candidates.share.max(), probes.agreement[part]
                above = self._above_expected(least[part], share, agreement)
                lowest = (expected[part] + above).clip(-1, 1)
                offer = partial(self._offer, best, probes, expected, candidates)
                rows = np.flatnonzero(highest > lowest + best.margin[part])
                offer(numbers[rows], nearest[rows], highest[rows])
                if rule.far is None or not len(rows):
                    continue
                needed = (lowest + best.margin[part])[rows, None].astype(np.float32)
                found = np.flatnonzero(similarity[rows] >= needed)
                within, columns = np.divmod(found, similarity.shape[1])
                offer(numbers[rows[within]], columns, similarity[rows[within], columns])
        best.similarity[best.person >= 0] = best.similarity[best.person >= 0].clip(-1, 1)
        return best

    def _rates(self, share: np.ndarray) -> np.ndarray:
        assert self._rule.far is not None
        return np.minimum(self._rate_of_a_person * share, self._rule.far)

    def _expected(self, probes: Traits) -> np.ndarray | float:
        """How alike each probe is to the enrolled people who are strangers to it: all but the best.

        More is added where the model finds people alike. That shows in the gallery's spread if
        they are most of it, and in the probe's runners-up if they are few.
        """
        if (strangers := self._rule.strangers) is None:
            return 0
        ranked = -np.sort(-(probes.embeddings @ self._snapshot.crowd.T))
        count, spread = ranked.shape[1], strangers.spread
        total = ranked[:, 1:].sum(1) + _WEIGHT_OF_THE_MEAN * strangers.expected(probes.embeddings)
        expected = total / (count - 1 + _WEIGHT_OF_THE_MEAN)
        if count >= FEWEST_IN_A_CROWD:
            usual = _CHANCE_LEAD + deviations_of(_RUNNERS_UP, count)
            lead = ranked[:, _RUNNERS_UP].mean(1) - expected - usual * spread
            chance = 1 + _ERROR_OF_A_SPREAD * max(1 / count - 1 / _FEWEST_PEOPLE, 0)
            wider = max(self._snapshot.spread(strangers) - chance * spread, 0)
            expected += np.maximum(_GAIN_OF_RUNNERS_UP * lead, _GAIN_OF_A_SPREAD * wider)
        return expected - spread * (probes.wear @ _RELIEF)

    def _above_expected(
        self, rise: np.ndarray | float, share: np.ndarray, agreement: np.ndarray
    ) -> np.ndarray:
        if self._rule.far is None:
            return np.full(np.shape(agreement), self._margin)
        for_size = self._tail.slope * np.log(self._rule.far / self._rates(share))
        stricter = self._margin + rise + self._likeness + for_size
        return np.maximum(stricter, stricter * agreement**-self._widening)

    def _offer(
        self,
        best: Best,
        probes: Probes,
        expected: np.ndarray,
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
            # A face of which it is not known may wear what the probe wears.
            cover = own.cover * block.unseen[columns, None]
            if block.cover is not None:
                cover += block.cover[columns] / np.float32(COVER_LEVELS)
            wear = block.wear[columns, :-1] + own.wear * block.wear[columns, -1:]
            theirs = Traits(block.embeddings[columns], cover, wear, block.quality[columns])
            rise = self._rule.rise(own, theirs, paired=True) if self._rule.far else 0
            agreement = probes.agreement[rows] * candidates.agreement[columns]
            above = self._above_expected(rise, candidates.share[columns], agreement)
            threshold = (expected[rows] + above).clip(-1, 1)
            best.offer(rows, block.people[columns], similarity[part], threshold)


# From examined faces to names: one by one, a photo's at once, or a visitor's together.

OUT_OF_REACH = (
    "the threshold is 1, which no face passes. Identify with a higher --stranger-rate or a "
    "--threshold under 1, or calibrate a stronger model on people like these"
)
# The enrolled face is half of what a frame is held against, and shares no cover with it.
_SHARE_OF_THE_RISE = 0.25


class Namer:
    """Names faces from one snapshot of a gallery."""

    def __init__(self, snapshot: Snapshot, rule: Rule, stranger_rate: float) -> None:
        self._snapshot, self._rule = snapshot, rule
        self.search = Search(snapshot, rule, stranger_rate)

    def each(self, faces: Examined, photos: Sequence[Hashable] | None = None) -> list[Match]:
        """Among faces with the same entry in `photos`, a name goes to the best match alone."""
        matches, _ = self._alone(faces)
        if photos is None:
            return matches
        taken = set()
        for row in sorted(range(len(matches)), key=lambda row: -_margin(matches[row])):
            name = matches[row].name
            if name and (photos[row], name) in taken:
                reason = "another face in the photo matches the same person better"
                matches[row] = replace(matches[row], name=None, reason=reason)
            taken.add((photos[row], name))
        return matches

    def together(self, frames: Examined) -> JointMatch:
        """One decision from the frames that can be judged. What it says of a face is the best's.

        A name is for the frames that show that person, and those must be most of them.
        """
        (alone, people), judged = self._alone(frames), self._rule.can_judge(frames)
        left_out = {row: alone[row].reason or "" for row in np.flatnonzero(~judged).tolist()}
        if not judged.any():
            return JointMatch(**vars(max(alone, key=lambda match: match.quality)))
        match, person = self._of_mean(frames, alone, judged)
        is_named = np.array([each.name is not None for each in alone])
        named = {*people[is_named].tolist(), *([person] if match.name else [])}
        members = judged
        if len(named) == 1:
            members = self._showing(min(named), frames, judged, is_named)
        if len(named) > 1 or 2 * members.sum() <= judged.sum():
            match = replace(match, name=None, reason="the frames show different people")
        elif odd := np.flatnonzero(judged & ~members).tolist():
            match, _ = self._of_mean(frames, alone, members)
            left_out |= dict.fromkeys(odd, "unlike the other frames")
        return JointMatch(**vars(match), left_out=dict(sorted(left_out.items())))

    def _of_mean(
        self, frames: Examined, alone: Sequence[Match], chosen: np.ndarray
    ) -> tuple[Match, int]:
        """The match of the chosen frames' mean, and the person who fits it best."""
        traits = self._rule.traits(frames)
        weights = (traits.quality * chosen / (traits.quality @ chosen)).astype(np.float32)[None]
        mean, *others = (weights @ column for column in traits)
        agreement = np.linalg.norm(mean, axis=1).clip(1e-6, 1)
        probe = Probes(Traits(mean / agreement, *others), agreement)
        best = self.search.run(probe)
        [verdict] = self._verdicts(best)
        return replace(alone[int(weights.argmax())], **verdict), int(best.person[0])

    def _showing(
        self, person: int, frames: Examined, judged: np.ndarray, is_named: np.ndarray
    ) -> np.ndarray:
        """The frames that are like an enrolled person, or like them as other frames show them.

        It starts from the gallery, so that a stranger's frames cannot vouch for each other.
        """
        rule, embeddings = self._rule, frames.embeddings
        known = centre_of(self._snapshot.embeddings_of(person))
        limit = self.search.of_a_likeness(known)
        members = is_named | (judged & (embeddings @ known > limit))
        members[np.where(judged, embeddings @ known, -2).argmax()] = True
        traits = rule.traits(frames)
        for _ in range(2):  # Those who joined may vouch for others.
            centre = centre_of(np.stack([known, centre_of(embeddings[members])]))
            # Strangers look more alike under the same cover.
            rise = rule.rise(traits, traits.take(members)).mean(1).clip(0) if rule.far else 0
            rise *= _SHARE_OF_THE_RISE if rule.strangers else 1
            members = members | (judged & (embeddings @ centre > limit + rise))
        return members

    def _alone(self, faces: Examined) -> tuple[list[Match], np.ndarray]:
        """Each face's match, and the id of the person who fits it best."""
        rule, traits = self._rule, self._rule.traits(faces)
        too_covered, too_poor = rule.too_covered(faces), rule.too_poor(faces)
        best = self.search.run(Probes(traits, np.ones(len(faces))))
        matches = [
            Match(
                None if reason else verdict["name"],
                verdict["similarity"],
                verdict["threshold"],
                threshold_source=rule.source,
                covered=None if faces.covered is None else float(faces.covered[row]),
                covered_parts=None if faces.covered_parts is None else faces.covered_parts[row],
                too_covered=None if too_covered is None else bool(too_covered[row]),
                quality=float(traits.quality[row]),
                too_poor=bool(too_poor[row]),
                reason=reason or verdict["reason"],
                worn=None if faces.worn is None else faces.worn[row],
            )
            for row, (reason, verdict) in enumerate(
                zip(rule.reasons(faces), self._verdicts(best), strict=True)
            )
        ]
        return matches, best.person

    def _verdicts(self, best: Best) -> Iterator[dict[str, Any]]:
        """For each probe, the fields of a `Match` that the search decides."""
        columns = best.person.tolist(), best.similarity.tolist(), best.threshold.tolist()
        for person, cosine, bar in zip(*columns, strict=True):
            if person < 0:
                yield dict.fromkeys(("name", "similarity", "threshold", "reason"))
                continue
            name = self._snapshot.names[person] if cosine > bar else None
            reason = OUT_OF_REACH if bar >= 1 else None
            yield {"name": name, "similarity": cosine, "threshold": bar, "reason": reason}


def _margin(match: Match) -> float:
    return (match.similarity or 0) - (match.threshold or 0)
