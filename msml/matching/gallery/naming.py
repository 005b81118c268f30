"""From examined faces to names: one by one, a photo's at once, or a visitor's together."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from msml.inference.decisions import Rule, Traits
from msml.inference.examining import Examined
from msml.matching.gallery.neighbours import centre_of
from msml.matching.gallery.results import JointMatch, Match
from msml.matching.gallery.search import Best, Probes, Search
from msml.matching.gallery.snapshot import Snapshot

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
