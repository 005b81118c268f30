"""What a gallery reports."""

import logging
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from msml.inference.decisions import ThresholdSource
from msml.inference.examination import Parts
from msml.inference.photos.reader import Box

logger = logging.getLogger(__name__)

_WARNINGS_OF_A_KIND = 10


@dataclass(frozen=True)
class Match:
    """The answer for one face. Figures are None if the gallery is empty."""

    name: str | None
    """None for a stranger, and for a face that cannot be judged."""
    similarity: float | None
    """The cosine to the person who fits best: to the mean of their photos, or to one of them."""
    threshold: float | None
    """The cosine that it had to pass."""
    threshold_source: ThresholdSource | None
    covered: float | None
    covered_parts: Parts | None
    too_covered: bool | None
    quality: float
    too_poor: bool
    reason: str | None
    """Why there is no name, where that is not simply that nobody matches."""
    box: Box | None = None
    worn: str | None = None
    """One of "bare", "sunglasses", "mask" or "other". None for an embedding without its face."""


@dataclass(frozen=True)
class JointMatch(Match):
    """The answer for several frames of one visitor."""

    left_out: dict[int, str] = field(default_factory=dict, hash=False)
    """The frames that it is not for, by their place from 0, each with the reason."""


class Photo(NamedTuple):
    """An enrolled face."""

    id: int
    name: str
    source: str
    quality: float | None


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


class Objection(NamedTuple):
    """Why a file is not enrolled, or should not have been."""

    source: str
    name: str
    kind: str
    reason: str
    """A sentence that names the file."""


@dataclass
class Enrolment:
    """What became of the faces that were given."""

    added: Counter[str] = field(default_factory=Counter)
    """The number of new faces of each person."""
    already_there: int = 0
    covered: list[CoveredFace] = field(default_factory=list)
    """Added, though partly covered."""
    look_alikes: list[LookAlike] = field(default_factory=list)
    """Faces that match someone else. The plainest are in `left_out` too."""
    left_out: list[Objection] = field(default_factory=list)

    @property
    def skipped(self) -> list[str]:
        """The reason of each of `left_out`."""
        return [each.reason for each in self.left_out]

    def note_look_alike(self, pair: LookAlike) -> None:
        _note(
            self.look_alikes,
            pair,
            f"{pair.source} ({pair.name}) resembles {pair.other_source} ({pair.other_name}), at a "
            f"cosine of {pair.similarity:.3f}. Check both names.",
        )

    def leave_out(self, objection: Objection) -> None:
        _note(self.left_out, objection, f"Left out: {objection.reason}")


def _note(notes: list, note: object, warning: str) -> None:
    notes.append(note)
    if len(notes) <= _WARNINGS_OF_A_KIND:
        logger.warning("%s", warning)
    elif len(notes) == _WARNINGS_OF_A_KIND + 1:
        logger.warning("There are more like that. The result (--json) lists them all.")
