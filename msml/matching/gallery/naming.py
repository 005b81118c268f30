"""From examined faces to names: one by one, a photo's at once, or a visitor's together."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np

from msml.inference.decisions import Rule, Traits
from msml.inference.examining import Examined
from msml.matching.gallery.results import Match
from msml.matching.gallery.search import Probes, Search
from msml.matching.gallery.snapshot import Snapshot


class Namer:
    """Names faces from one snapshot of a gallery."""

    def __init__(self, snapshot: Snapshot, rule: Rule, stranger_rate: float) -> None:
        self._names, self._rule = snapshot.names, rule
        self.search = Search(snapshot, rule, stranger_rate)

    def each(self, faces: Examined, photos: Sequence[Hashable] | None = None) -> list[Match]:
        """Among faces with the same entry in `photos`, a name goes to the best match alone."""
        rule, traits = self._rule, self._rule.traits(faces)
        too_covered, too_poor = rule.too_covered(faces), rule.too_poor(faces)
        found = self._find(Probes(faces.embeddings, traits, np.ones(len(faces))))
        matches = [
            Match(
                None if reason else name,
                similarity,
                threshold,
                rule.source,
                covered=None if faces.covered is None else float(faces.covered[row]),
                covered_parts=None if faces.covered_parts is None else faces.covered_parts[row],
                too_covered=None if too_covered is None else bool(too_covered[row]),
                quality=float(traits.quality[row]),
                too_poor=bool(too_poor[row]),
                reason=reason,
            )
            for row, (reason, (name, similarity, threshold)) in enumerate(
                zip(rule.reasons(faces), found, strict=True)
            )
        ]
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

    def together(self, frames: Examined) -> Match:
        """One decision from the frames that can be judged. What it says of a face is the best's."""
        alone, (cover, quality) = self.each(frames), self._rule.traits(frames)
        weights = quality * self._rule.can_judge(frames)
        best = alone[int((weights if weights.any() else quality).argmax())]
        if not weights.any():
            return best
        if len({match.name for match in alone} - {None}) > 1:
            return replace(best, name=None, reason="the frames show different people")
        weights = (weights / weights.sum()).astype(np.float32)[None]
        mean = weights @ frames.embeddings
        agreement = np.linalg.norm(mean, axis=1).clip(1e-6, 1)
        probe = Probes(mean / agreement, Traits(weights @ cover, weights @ quality), agreement)
        [(name, similarity, threshold)] = self._find(probe)
        return replace(best, name=name, similarity=similarity, threshold=threshold)

    def _find(self, probes: Probes) -> list[tuple[str | None, float | None, float | None]]:
        best = self.search.run(probes)
        rows = zip(
            best.person.tolist(), best.similarity.tolist(), best.threshold.tolist(), strict=True
        )
        return [
            (None, None, None)
            if person < 0
            else (self._names[person] if cosine > bar else None, cosine, bar)
            for person, cosine, bar in rows
        ]


def _margin(match: Match) -> float:
    return (match.similarity or 0) - (match.threshold or 0)
