"""What a gallery reports."""

import logging
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from msml.inference.decisions import Parts, ThresholdSource
from msml.matching.reading import Box

logger = logging.getLogger(__name__)

_WARNINGS_OF_A_KIND = 10


@dataclass(frozen=True)
class Match:
    """The answer for one face. Figures are None if the gallery is empty."""

    name: str | None
    """None for a stranger."""
    similarity: float | None
    """The cosine to the enrolled face that fits best."""
    threshold: float | None
    """The cosine that this pair had to pass."""
    threshold_source: ThresholdSource | None
    covered: float | None
    covered_parts: Parts | None
    too_covered: bool | None
    box: Box | None = None


class CoveredFace(NamedTuple):
    source: str
    name: str
    covered_parts: Parts


class LookAlike(NamedTuple):
    source: str
    name: str
    other_source: str
    other_name: str
    similarity: float


@dataclass
class Enrolment:
    """Covered faces and look-alikes are added like any other, and listed here."""

    added: Counter[str] = field(default_factory=Counter)
    """The number of new faces of each person."""
    already_there: int = 0
    covered: list[CoveredFace] = field(default_factory=list)
    look_alikes: list[LookAlike] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    """For each image that could not be used, why."""

    def note_covered(self, face: CoveredFace) -> None:
        _note(
            self.covered,
            face,
            f"{face.source} ({face.name}) is covered: {', '.join(face.covered_parts)}. "
            "A bare face is recognised better.",
        )

    def note_look_alike(self, pair: LookAlike) -> None:
        _note(
            self.look_alikes,
            pair,
            f"{pair.source} ({pair.name}) matches someone else, {pair.other_source} "
            f"({pair.other_name}), at a cosine of {pair.similarity:.3f}. Check both names.",
        )

    def note_skipped(self, reason: str) -> None:
        _note(self.skipped, reason, reason)


def _note(notes: list, note: object, warning: str) -> None:
    notes.append(note)
    if len(notes) <= _WARNINGS_OF_A_KIND:
        logger.warning("%s", warning)
    elif len(notes) == _WARNINGS_OF_A_KIND + 1:
        logger.warning("There are more like that. The result (--json) lists them all.")
