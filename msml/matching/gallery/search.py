"""Open-set identification: each probe's best match in a gallery, and its threshold."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from msml.inference.decisions import Rule, Traits
from msml.inference.examination import Examination
from msml.matching.gallery.index import (
    COVER_LEVELS,
    LEAST_COHORT,
    Candidates,
    GalleryIndex,
    centroid_of,
)
from msml.matching.gallery.results import JointMatch, Match
from msml.metrics.roc import deviations_of
from msml.metrics.similarity import row_blocks
from msml.models.files.calibration import ImpostorTail

# The constants of the formula in `Matcher`.
_LEAST_PEOPLE = 45  # A smaller gallery cannot show how alike its probes are.
_PRIOR_PEOPLE = 8
_RELIEF = np.array([0.35, 0.42, 0.15])  # For each of COVERS.
_RUNNERS_UP, _CHANCE_LEAD, _LEAD_GAIN = np.arange(1, 6), 0.37, 2.5
_SPREAD_ERROR, _SPREAD_GAIN = 1.5, 8
_WIDENING = 0.3

# A frame shows a person whom other frames have named if it passes at this FAR.
_FAR_OF_A_FRAME = 3e-3
# The enrolled face is half of what a frame is compared with, and shares no occlusion with it.
_RISE_OF_A_FRAME = 0.25
_PROBES_AT_ONCE, _PAIRS_AT_ONCE = 512, 16384

NOBODY_PASSES = (
    "the threshold is 1, which no face passes. Identify with a higher --stranger-rate or a "
    "--threshold under 1, or calibrate a stronger model on people like these"
)


class _Best:
    """Probes, and for each the candidate so far that is furthest above its own threshold."""

    def __init__(self, probes: Traits, agreement: np.ndarray) -> None:
        self.probes, self.agreement = probes, agreement
        self.cohort_mean, self.threshold = np.zeros((2, len(agreement)))
        self.person = np.full(len(agreement), -1)  # -1 while there was nothing to compare with.
        self.similarity = np.full(len(agreement), -np.inf)

    @property
    def surplus(self) -> np.ndarray:
        return self.similarity - self.threshold

    def update(
        self, probes: np.ndarray, people: np.ndarray, similarity: np.ndarray, threshold: np.ndarray
    ) -> None:
        """Keep the best of a list of pairs, in which a probe may come many times."""
        surplus = similarity - threshold
        order = np.argsort(-surplus, kind="stable")
        firsts = order[np.unique(probes[order], return_index=True)[1]]
        better = firsts[surplus[firsts] > self.surplus[probes[firsts]]]
        winners = probes[better]
        self.person[winners] = people[better]
        self.similarity[winners], self.threshold[winners] = similarity[better], threshold[better]


class Matcher:
    """Names probes from a gallery of N people, so that a share `fpir` of impostors get a name.

    A probe p meets each candidate g, a photo or a person's centroid. It gets the name of the one
    whose cosine is furthest above a fixed threshold or, under a `Rule` with a FAR, above

        threshold(p, g) = μ(p) + tail.threshold(FAR(g)) + rise(p, g)
        FAR(g) = min(fpir / max(N, LEAST_PEOPLE) · g's share of its person, the rule's FAR)
        μ(p)   = cohort mean + max(LEAD_GAIN · lead, SPREAD_GAIN · wider) − σ · RELIEF

    `tail`, `rise` and σ are the `ImpostorModel`'s, and the gallery is the cohort:

    - The cohort mean is of p's scores against everyone but its best match. The calibration's own
      cohort counts in it as PRIOR_PEOPLE more.
    - `lead` finds a few people who resemble p. It is how far p's RUNNERS_UP score above the cohort
      mean, beyond what a normal distribution gives and CHANCE_LEAD · σ.
    - `wider` finds a whole gallery of similar people. It is how far the σ among them exceeds the
      model's, beyond a sampling error of SPREAD_ERROR · (1 / N − 1 / LEAST_PEOPLE) · σ.
    - RELIEF is for an occluded probe, which scores lower against bare impostors.

    Formats 1 and 2 have no μ. They start from the pair's threshold, add how far the gallery's 3σ
    score exceeds the calibration's, and scale by the length of a mean face to the power −WIDENING,
    since a mean keeps its photos' likeness to impostors.
    """

    def __init__(self, index: GalleryIndex, rule: Rule, fpir: float) -> None:
        assert rule.threshold is not None
        self._index, self._rule, self._fpir = index, rule, fpir
        self._far_of_a_person = fpir / max(index.people, _LEAST_PEOPLE if rule.impostors else 1)
        guess = ImpostorTail.guess(rule.threshold)
        self._tail = rule.calibration.impostor_tail() if rule.calibration else guess
        self._margin, self._excess = rule.threshold, 0.0
        if rule.impostors and rule.far:
            self._margin = rule.impostors.tail.threshold(rule.far)
        elif rule.far and self._tail.reach is not None:
            # What a model without masks adds for occlusion is room for such an excess already.
            room = max(rule.threshold - self._tail.threshold(rule.far), 0)
            self._excess = max(index.three_sigma - self._tail.reach - room, 0)

    def each(self, faces: Examination, photos: Sequence[Hashable] | None = None) -> list[Match]:
        """A match for each face. Among those of one entry in `photos`, no name is given twice."""
        matches, best = self._match(faces)
        if photos is None:
            return matches
        taken = set()
        for row in np.argsort(-best.surplus, kind="stable").tolist():
            name = matches[row].name
            if name and (photos[row], name) in taken:
                reason = "another face in the photo matches the same person better"
                matches[row] = replace(matches[row], name=None, reason=reason)
            taken.add((photos[row], name))
        return matches

    def together(self, frames: Examination) -> JointMatch:
        """One match for the usable frames, with the quality and occlusion of the best of them.

        A name is for the frames that show that person, and those must be most of them.
        """
        (alone, best), usable = self._match(frames), self._rule.usable(frames)
        left_out = {row: alone[row].reason or "" for row in np.flatnonzero(~usable).tolist()}
        if not usable.any():
            return JointMatch(**vars(max(alone, key=lambda match: match.quality)))
        match, person = self._match_mean(frames, alone, usable)
        is_named = np.array([each.name is not None for each in alone])
        named = {*best.person[is_named].tolist(), *([person] if match.name else [])}
        members = self._showing(min(named), frames, usable, is_named) if len(named) == 1 else usable
        if len(named) > 1 or 2 * members.sum() <= usable.sum():
            match = replace(match, name=None, reason="the frames show different people")
        elif odd := np.flatnonzero(usable & ~members).tolist():
            match, _ = self._match_mean(frames, alone, members)
            left_out |= dict.fromkeys(odd, "unlike the other frames")
        return JointMatch(**vars(match), left_out=dict(sorted(left_out.items())))

    def false_matches(self) -> float:
        """Up to how many candidates an impostor passes, on average; 0 if no face can pass any."""
        impostors, candidates = self._rule.impostors, self._index.candidates
        usual = self._tail.start - impostors.tail.start if impostors else 0  # μ of a usual face.
        if all(usual + self._above_mean(0, c.share, c.agreement).min() >= 1 for c in candidates):
            return 0.0
        return self._fpir if impostors else float(sum(self._far(c.share).sum() for c in candidates))

    # The formula.

    def _far(self, share: np.ndarray) -> np.ndarray:
        assert self._rule.far is not None
        return np.minimum(self._far_of_a_person * share, self._rule.far)

    def _cohort_mean(self, probes: Traits) -> np.ndarray | float:
        """μ(p)."""
        if (impostors := self._rule.impostors) is None:
            return 0
        ranked = -np.sort(-(probes.embeddings @ self._index.cohort.T))
        count, sigma = ranked.shape[1], impostors.spread
        total = ranked[:, 1:].sum(1) + _PRIOR_PEOPLE * impostors.cohort_mean(probes.embeddings)
        mean = total / (count - 1 + _PRIOR_PEOPLE)
        if count >= LEAST_COHORT:
            usual_lead = _CHANCE_LEAD + deviations_of(_RUNNERS_UP, count)
            lead = ranked[:, _RUNNERS_UP].mean(1) - mean - usual_lead * sigma
            chance = 1 + _SPREAD_ERROR * max(1 / count - 1 / _LEAST_PEOPLE, 0)
            wider = max(self._index.spread(impostors) - chance * sigma, 0)
            mean += np.maximum(_LEAD_GAIN * lead, _SPREAD_GAIN * wider)
        return mean - sigma * (probes.wear @ _RELIEF)

    def _above_mean(
        self, rise: np.ndarray | float, share: np.ndarray, agreement: np.ndarray
    ) -> np.ndarray:
        """threshold(p, g) − μ(p). `agreement` is the product of the lengths of the two means."""
        if self._rule.far is None:
            return np.full(np.shape(agreement), self._margin)
        for_size = self._tail.slope * np.log(self._rule.far / self._far(share))
        above = self._margin + rise + self._excess + for_size
        return np.maximum(above, above * agreement ** -(0 if self._rule.impostors else _WIDENING))

    # The search, at about the cost of a matrix product.

    def _search(self, probes: Traits, agreement: np.ndarray) -> _Best:
        """Each probe's best candidate. `agreement` is as for `Candidates`."""
        rule, best, least_rise = self._rule, _Best(probes, agreement), np.zeros(len(agreement))
        if rule.curves is not None:
            least_rise += rule.curves.least_rise(probes.cover)
        for part in row_blocks(len(agreement) if self._index.people else 0, _PROBES_AT_ONCE):
            numbers = np.arange(len(agreement))[part]
            best.cohort_mean[part] = self._cohort_mean(probes.take(part))
            for candidates in self._index.candidates:
                similarity = probes.embeddings[part] @ candidates.block.embeddings.T
                nearest = similarity.argmax(1)
                highest = similarity[numbers - part.start, nearest]
                # Thresholds cost more than similarities, so only the pairs that could win get one:
                # first the nearest, and then whichever could still beat it.
                above = self._above_mean(least_rise[part], candidates.share.max(), agreement[part])
                lowest = (best.cohort_mean[part] + above).clip(-1, 1)
                rows = np.flatnonzero(highest > lowest + best.surplus[part])
                self._try(best, candidates, numbers[rows], nearest[rows], highest[rows])
                if rule.far is None or not len(rows):
                    continue
                needed = (lowest + best.surplus[part])[rows, None].astype(np.float32)
                found = np.flatnonzero(similarity[rows] >= needed)
                within, columns = np.divmod(found, similarity.shape[1])
                rows = rows[within]
                self._try(best, candidates, numbers[rows], columns, similarity[rows, columns])
        best.similarity[best.person >= 0] = best.similarity[best.person >= 0].clip(-1, 1)
        return best

    def _try(
        self,
        best: _Best,
        candidates: Candidates,
        all_rows: np.ndarray,
        all_columns: np.ndarray,
        similarity: np.ndarray,
    ) -> None:
        """Update `best` with these pairs of a probe's row and a candidate's column."""
        block = candidates.block
        for part in row_blocks(len(all_rows), _PAIRS_AT_ONCE):
            rows, columns = all_rows[part], all_columns[part]
            own = best.probes.take(rows)
            # An enrolled face whose occlusion is not known may have the probe's.
            cover = own.cover * block.unseen[columns, None]
            if block.cover is not None:
                cover += block.cover[columns] / np.float32(COVER_LEVELS)
            wear = block.wear[columns, :-1] + own.wear * block.wear[columns, -1:]
            theirs = Traits(block.embeddings[columns], cover, wear, block.quality[columns])
            rise = self._rule.rise(own, theirs, paired=True) if self._rule.far else 0
            agreement = best.agreement[rows] * candidates.agreement[columns]
            above = self._above_mean(rise, candidates.share[columns], agreement)
            threshold = (best.cohort_mean[rows] + above).clip(-1, 1)
            best.update(rows, block.people[columns], similarity[part], threshold)

    # From the best candidates to names.

    def _match(self, faces: Examination) -> tuple[list[Match], _Best]:
        rule, traits = self._rule, self._rule.traits(faces)
        too_covered, too_poor = rule.too_covered(faces), rule.too_poor(faces)
        best = self._search(traits, np.ones(len(faces)))
        matches = [
            Match(
                **verdict,
                threshold_source=rule.source,
                covered=None if faces.covered is None else float(faces.covered[row]),
                covered_parts=None if faces.covered_parts is None else faces.covered_parts[row],
                too_covered=None if too_covered is None else bool(too_covered[row]),
                quality=float(traits.quality[row]),
                too_poor=bool(too_poor[row]),
                worn=None if faces.worn is None else faces.worn[row],
            )
            for row, verdict in enumerate(self._verdicts(best, rule.reasons(faces)))
        ]
        return matches, best

    def _match_mean(
        self, frames: Examination, alone: Sequence[Match], chosen: np.ndarray
    ) -> tuple[Match, int]:
        """The match of the chosen frames' mean, and the id of the person who fits it best."""
        traits = self._rule.traits(frames)
        weights = (traits.quality * chosen / (traits.quality @ chosen)).astype(np.float32)[None]
        mean, *others = (weights @ column for column in traits)
        agreement = np.linalg.norm(mean, axis=1).clip(1e-6, 1)
        best = self._search(Traits(mean / agreement, *others), agreement)
        [verdict] = self._verdicts(best, [None])
        return replace(alone[int(weights.argmax())], **verdict), int(best.person[0])

    def _verdicts(self, best: _Best, refusals: Sequence[str | None]) -> Iterator[dict[str, Any]]:
        """For each probe, the fields of a `Match` that the search decides."""
        columns = best.person.tolist(), best.similarity.tolist(), best.threshold.tolist()
        for person, cosine, bar, refusal in zip(*columns, refusals, strict=True):
            if person < 0:
                yield {"name": None, "similarity": None, "threshold": None, "reason": refusal}
                continue
            name = self._index.names[person] if cosine > bar and not refusal else None
            reason = refusal or (NOBODY_PASSES if bar >= 1 else None)
            yield {"name": name, "similarity": cosine, "threshold": bar, "reason": reason}

    def _showing(
        self, person: int, frames: Examination, usable: np.ndarray, is_named: np.ndarray
    ) -> np.ndarray:
        """Which frames are like an enrolled person, or like them as other frames show them.

        It starts from the gallery, so that an impostor's frames cannot vouch for each other.
        """
        rule, embeddings, traits = self._rule, frames.embeddings, self._rule.traits(frames)
        known = centroid_of(self._index.embeddings_of(person))
        limit = self._tail.threshold(_FAR_OF_A_FRAME) + self._excess
        if (impostors := rule.impostors) and rule.far:
            easier = self._tail.slope * np.log(_FAR_OF_A_FRAME / rule.far)
            limit = float(impostors.cohort_mean(known[None])[0] + impostors.margin - easier)
        members = is_named | (usable & (embeddings @ known > limit))
        members[np.where(usable, embeddings @ known, -2).argmax()] = True
        for _ in range(2):  # Those who joined may vouch for others.
            centroid = centroid_of(np.stack([known, centroid_of(embeddings[members])]))
            rise = rule.rise(traits, traits.take(members)).mean(1).clip(0) if rule.far else 0
            rise *= _RISE_OF_A_FRAME if impostors else 1
            members = members | (usable & (embeddings @ centroid > limit + rise))
        return members
