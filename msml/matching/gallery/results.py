"""What identifying and enrolling return."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from msml.inference.decisions import ThresholdSource
from msml.inference.examination import Parts
from msml.inference.photos.reader import Box


@dataclass(frozen=True)
class Match:
    """The answer for one probe. Fields without a note are `Verification`'s, for this one face."""

    name: str | None
    """None for a stranger, and for a face that is refused."""
    similarity: float | None
    """The cosine to the best candidate, a photo or a person's mean; None in an empty gallery."""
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
    """The face's left, top, width and height in a photo, in pixels."""
    worn: str | None = None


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


class Rejection(NamedTuple):
    """Why a file is not enrolled, or should not have been. `reason` is a whole sentence."""

    source: str
    name: str
    kind: str
    reason: str


@dataclass
class Enrolment:
    """What became of the faces that were given to enrol."""

    added: Counter[str] = field(default_factory=Counter)
    """The number of new faces of each person."""
    already_there: int = 0
    covered: list[CoveredFace] = field(default_factory=list)
    """Added, though partly occluded."""
    look_alikes: list[LookAlike] = field(default_factory=list)
    """Faces that match someone else. The closest are in `left_out` too."""
    left_out: list[Rejection] = field(default_factory=list)

    @property
    def skipped(self) -> list[str]:
        """The reason of each of `left_out`."""
        return [each.reason for each in self.left_out]
