"""Open-set identification: each probe's best match in a gallery, and its threshold."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from msml.inference.decisions import Rule, Traits
from msml.inference.examination import Examination
from msml.matching.gallery.index import COVER_LEVELS, LEAST_COHORT, Candidates, GalleryIndex
from msml.matching.gallery.results import JointMatch, Match
from msml.metrics.roc import expected_z_score
from msml.metrics.similarity import centroid_of, row_blocks
from msml.models.files.calibration import ImpostorTail

# The constants of the formula in `Matcher`.
_LEAST_PEOPLE = 45  # A smaller gallery cannot show how alike its probes are.
_PRIOR_PEOPLE = 8
_TOP_K, _TOP_K_SLACK, _TOP_K_WEIGHT = np.arange(1, 6), 0.37, 2.5  # The ranks after the best.
_SIGMA_ERROR, _SIGMA_WEIGHT = 1.5, 8

# A frame shows a person whom other frames have named if it passes at this FAR.
_FAR_OF_A_FRAME = 3e-3
_PROBES_AT_ONCE, _PAIRS_AT_ONCE = 512, 16384

NOBODY_PASSES = (
    "the threshold is 1, which no face passes. Identify with a higher --stranger-rate or a "
    "--threshold under 1, or calibrate a stronger model on people like these"
)
_Values = np.ndarray | float


class _Best:
    """Probes, and for each the candidate so far that is furthest above its own threshold."""

    def __init__(self, probes: Traits, norm: np.ndarray) -> None:
        self.probes, self.norm = probes, norm
        self.cohort_mean, self.threshold = np.zeros((2, len(norm)))
        self.person = np.full(len(norm), -1)  # -1 while there was nothing to compare with.
        self.similarity = np.full(len(norm), -np.inf)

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
        FAR(g) = min(fpir / max(N, LEAST_PEOPLE) · g's `far_share`, the rule's FAR)
        μ(p)   = cohort mean + max(TOP_K_WEIGHT · top-k excess, SIGMA_WEIGHT · σ excess)
                 − σ · `probe_offsets`, since occluded probes score lower against impostors

    The `ImpostorModel` gives σ, the standard deviation of impostor scores; `tail`, the score above
    μ that a share FAR of them pass; and `rise`, the threshold's offset for two faces that are both
    occluded, poor or young. The gallery is the cohort:

    - The cohort mean is of p's scores against everyone but its best match. The calibration's own
      cohort counts in it as PRIOR_PEOPLE more.
    - The top-k excess finds a few people who resemble p. It is how far p's TOP_K scores lie above
      the cohort mean, beyond what a normal distribution gives and TOP_K_SLACK · σ.
    - The σ excess finds a whole gallery of similar people. It is how far the σ among them exceeds
      the model's, beyond a sampling error of SIGMA_ERROR · (1 / N − 1 / LEAST_PEOPLE) · σ.
    """

    # A frame is compared with the mean of the other frames and the enrolled face. That face does
    # not share their occlusion, so only this part of the rise between frames applies.
    _FRAME_RISE_WEIGHT = 0.25

    def __init__(self, index: GalleryIndex, rule: Rule, fpir: float) -> None:
        assert rule.threshold is not None
        self._index, self._rule, self._fpir = index, rule, fpir
        self._far_of_a_person = fpir / max(index.people, _LEAST_PEOPLE)
        guess = ImpostorTail.guess(rule.threshold)
        self._tail = rule.calibration.impostor_tail() if rule.calibration else guess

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
        assert self._rule.impostors is not None
        usual_mean = self._tail.start - self._rule.impostors.tail.start
        return self._fpir if self._can_pass(usual_mean) else 0.0

    def _can_pass(self, mean: float) -> bool:
        """Whether any candidate's threshold is under 1, for a probe whose μ is `mean`."""
        lowest = (self._above_mean(0, c.far_share, c.norm).min() for c in self._index.candidates)
        return any(mean + above < 1 for above in lowest)

    # The formula.

    def _far(self, far_share: np.ndarray) -> np.ndarray:
        assert self._rule.far is not None
        return np.minimum(self._far_of_a_person * far_share, self._rule.far)

    def _cohort_mean(self, probes: Traits) -> _Values:
        """μ(p)."""
        if (impostors := self._rule.impostors) is None:
            return 0
        ranked = -np.sort(-(probes.embeddings @ self._index.cohort.T))
        count, sigma = ranked.shape[1], impostors.spread
        total = ranked[:, 1:].sum(1) + _PRIOR_PEOPLE * impostors.cohort_mean(probes.embeddings)
        mean = total / (count - 1 + _PRIOR_PEOPLE)
        if count >= LEAST_COHORT:
            by_chance = _TOP_K_SLACK + expected_z_score(_TOP_K, count)
            top_k_excess = ranked[:, _TOP_K].mean(1) - mean - by_chance * sigma
            slack = 1 + _SIGMA_ERROR * max(1 / count - 1 / _LEAST_PEOPLE, 0)
            sigma_excess = max(self._index.spread(impostors) - slack * sigma, 0)
            mean += np.maximum(_TOP_K_WEIGHT * top_k_excess, _SIGMA_WEIGHT * sigma_excess)
        return mean - sigma * (probes.occlusion_type @ np.array(impostors.probe_offsets))

    def _above_mean(self, rise: _Values, far_share: np.ndarray, norm: np.ndarray) -> np.ndarray:
        """threshold(p, g) − μ(p). Only `LegacyMatcher` uses `norm`, the two norms' product."""
        impostors, far = self._rule.impostors, self._rule.far
        if impostors is None or far is None:
            return np.full(np.shape(norm), self._rule.threshold)
        for_size = self._tail.slope * np.log(far / self._far(far_share))
        return impostors.tail.threshold(far) + rise + for_size

    def _frame_threshold(self, enrolled: np.ndarray) -> float:
        """The cosine from which a frame shows the person whose centroid is `enrolled`."""
        impostors, far = self._rule.impostors, self._rule.far
        if impostors is None or far is None:
            return self._tail.threshold(_FAR_OF_A_FRAME)
        easier = self._tail.slope * np.log(_FAR_OF_A_FRAME / far)
        return float(impostors.cohort_mean(enrolled[None])[0] + impostors.margin - easier)

    # The search, at about the cost of a matrix product.

    def _search(self, probes: Traits, norm: np.ndarray) -> _Best:
        """Each probe's best candidate. `norm` is as for `Candidates`."""
        rule, best, least_rise = self._rule, _Best(probes, norm), self._rule.least_rise(probes)
        for part in row_blocks(len(norm) if self._index.people else 0, _PROBES_AT_ONCE):
            numbers = np.arange(len(norm))[part]
            best.cohort_mean[part] = self._cohort_mean(probes.take(part))
            for candidates in self._index.candidates:
                similarity = probes.embeddings[part] @ candidates.block.embeddings.T
                nearest = similarity.argmax(1)
                highest = similarity[numbers - part.start, nearest]
                # Thresholds cost more than similarities, so only the pairs that could win get one:
                # first the nearest, and then whichever could still beat it.
                above = self._above_mean(least_rise[part], candidates.far_share.max(), norm[part])
                lowest = (best.cohort_mean[part] + above).clip(-1, 1)
                rows = np.flatnonzero(highest > lowest + best.surplus[part])
                self._score(best, candidates, numbers[rows], nearest[rows], highest[rows])
                if rule.far is None or not len(rows):
                    continue
                needed = (lowest + best.surplus[part])[rows, None].astype(np.float32)
                found = np.flatnonzero(similarity[rows] >= needed)
                within, columns = np.divmod(found, similarity.shape[1])
                rows = rows[within]
                self._score(best, candidates, numbers[rows], columns, similarity[rows, columns])
        best.similarity[best.person >= 0] = best.similarity[best.person >= 0].clip(-1, 1)
        return best

    def _score(self, best: _Best, candidates: Candidates, *pairs: np.ndarray) -> None:
        """Update `best` with `pairs`: probes' rows, candidates' columns, and their cosines."""
        block = candidates.block
        for part in row_blocks(len(pairs[0]), _PAIRS_AT_ONCE):
            rows, columns, similarity = (each[part] for each in pairs)
            probes = best.probes.take(rows)
            # An enrolled face whose occlusion is not known may have the probe's.
            cover = probes.cover * block.cover_unknown[columns, None]
            if block.cover is not None:
                cover += block.cover[columns] / np.float32(COVER_LEVELS)
            stored = block.occlusion_type[columns]
            types = stored[:, :-1] + probes.occlusion_type * stored[:, -1:]
            enrolled = Traits(block.embeddings[columns], cover, types, block.quality[columns])
            rise = self._rule.rise(probes, enrolled, paired=True) if self._rule.far else 0
            norm = best.norm[rows] * candidates.norm[columns]
            above = self._above_mean(rise, candidates.far_share[columns], norm)
            threshold = (best.cohort_mean[rows] + above).clip(-1, 1)
            best.update(rows, block.people[columns], similarity, threshold)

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
        norm = np.linalg.norm(mean, axis=1).clip(1e-6, 1)
        best = self._search(Traits(mean / norm, *others), norm)
        [verdict] = self._verdicts(best, [None])
        return replace(alone[int(weights.argmax())], **verdict), int(best.person[0])

    def _verdicts(self, best: _Best, refusals: Sequence[str | None]) -> Iterator[dict[str, Any]]:
        """For each probe, the fields of a `Match` that the search decides."""
        columns = best.person.tolist(), best.similarity.tolist(), best.threshold.tolist()
        for person, cosine, threshold, refusal in zip(*columns, refusals, strict=True):
            if person < 0:
                yield {"name": None, "similarity": None, "threshold": None, "reason": refusal}
                continue
            name = self._index.names[person] if cosine > threshold and not refusal else None
            reason = refusal or (NOBODY_PASSES if threshold >= 1 else None)
            yield {"name": name, "similarity": cosine, "threshold": threshold, "reason": reason}

    def _showing(
        self, person: int, frames: Examination, usable: np.ndarray, is_named: np.ndarray
    ) -> np.ndarray:
        """Which frames match an enrolled person, or that person's mean with the matching frames.

        It starts from the gallery, so that an impostor's frames cannot vouch for each other.
        """
        rule, embeddings, traits = self._rule, frames.embeddings, self._rule.traits(frames)
        known = centroid_of(self._index.embeddings_of(person))
        limit = self._frame_threshold(known)
        members = is_named | (usable & (embeddings @ known > limit))
        members[np.where(usable, embeddings @ known, -2).argmax()] = True
        for _ in range(2):  # Those who joined may vouch for others.
            centroid = centroid_of(np.stack([known, centroid_of(embeddings[members])]))
            rise = rule.rise(traits, traits.take(members)).mean(1).clip(0) if rule.far else 0
            rise *= self._FRAME_RISE_WEIGHT
            members = members | (usable & (embeddings @ centroid > limit + rise))
        return members


class LegacyMatcher(Matcher):
    """The search under a calibration of format 1 or 2, which has no cohort and so no μ.

    It starts from the pair's threshold, adds how far the gallery's 3σ impostor score exceeds the
    calibration's, and scales by a power of the norms, since a mean of photos keeps their
    similarity to impostors.
    """

    _NORM_EXPONENT, _FRAME_RISE_WEIGHT = -0.3, 1

    def __init__(self, index: GalleryIndex, rule: Rule, fpir: float) -> None:
        super().__init__(index, rule, fpir)
        assert rule.threshold is not None and rule.far is not None
        self._far_of_a_person = fpir / max(index.people, 1)
        self._base, self._rule_far, self._excess = rule.threshold, rule.far, 0.0
        if self._tail.reach is not None:
            # The threshold of a model without masks is raised for occlusion, which counts here too.
            raised = max(rule.threshold - self._tail.threshold(rule.far), 0)
            self._excess = max(index.three_sigma - self._tail.reach - raised, 0)

    def false_matches(self) -> float:
        fars = (self._far(each.far_share).sum() for each in self._index.candidates)
        return float(sum(fars)) if self._can_pass(0) else 0.0

    def _above_mean(self, rise: _Values, far_share: np.ndarray, norm: np.ndarray) -> np.ndarray:
        for_size = self._tail.slope * np.log(self._rule_far / self._far(far_share))
        above = self._base + rise + self._excess + for_size
        return np.maximum(above, above * norm**self._NORM_EXPONENT)

    def _frame_threshold(self, enrolled: np.ndarray) -> float:
        return self._tail.threshold(_FAR_OF_A_FRAME) + self._excess
