"""From two examined faces to a verdict."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from msml.inference.examination import Examined, Parts, is_mostly_hidden
from msml.models.files.calibration import (
    COVERS,
    GRID,
    LEAST_QUALITY,
    Calibration,
    CoverCurves,
    QualityCurve,
    Strangers,
)

ThresholdSource = Literal["given", "calibrated", "estimated", "stated", "saved"]
_SHARE_OF_A_COVER, _SHARE_OF_A_LARGE_COVER = 0.1, 0.3


class Traits(NamedTuple):
    """What a threshold follows, for N faces."""

    embeddings: np.ndarray
    cover: np.ndarray
    """(N, GRID²)."""
    wear: np.ndarray
    """(N, 3): 1 for the one of COVERS that it wears. For a mean of faces, their shares."""
    quality: np.ndarray

    def take(self, rows: np.ndarray | slice) -> "Traits":
        return Traits(*(column[rows] for column in self))


@dataclass(frozen=True)
class Verification:
    """The verdict on two faces."""

    similarity: float
    """The cosine between the two faces' embeddings."""
    same: bool | None
    """Whether both can be judged and are above `threshold`; None without a threshold."""
    threshold: float | None
    """A cosine."""
    covered: tuple[float, ...] | None
    """The covered share of each of the two faces; None without a segmentation branch."""
    covered_parts: tuple[Parts, ...] | None
    """For each face, which of "eyes", "nose" and "mouth" are covered."""
    threshold_source: ThresholdSource | None
    too_covered: bool | None
    """Whether either face is so hidden that its owner would seldom pass; None without masks."""
    too_covered_each: tuple[bool, ...] | None
    quality: tuple[float, ...]
    """Of each face, from 0 to 1."""
    too_poor: bool
    too_poor_each: tuple[bool, ...]
    reasons: tuple[str | None, ...]
    """For each face, why it cannot be judged, or None if it can."""
    worn: tuple[str, ...] | None
    """What each face wears: "bare", "sunglasses", "mask" or "other"."""


@dataclass(frozen=True, eq=False)
class Comparison:
    """`Verification` for every pair of N faces and M others.

    What concerns a pair is an array (N, M). What concerns a face is two sequences, of N and of M.
    """

    similarity: np.ndarray
    same: np.ndarray | None
    threshold: np.ndarray | None
    covered: tuple[np.ndarray, np.ndarray] | None
    covered_parts: tuple[Sequence[Parts], Sequence[Parts]] | None
    threshold_source: ThresholdSource | None
    too_covered: np.ndarray | None
    too_covered_each: tuple[np.ndarray, np.ndarray] | None
    quality: tuple[np.ndarray, np.ndarray]
    too_poor: np.ndarray
    too_poor_each: tuple[np.ndarray, np.ndarray]
    reasons: tuple[Sequence[str | None], Sequence[str | None]]
    worn: tuple[Sequence[str], Sequence[str]] | None

    def pair(self, row: int, column: int) -> Verification:
        def pick(values: Any) -> Any:
            if isinstance(values, tuple):
                return plain(values[0][row]), plain(values[1][column])
            return values[row, column].item() if isinstance(values, np.ndarray) else values

        def plain(value: Any) -> Any:
            return value.item() if isinstance(value, np.generic) else value

        return Verification(**{name: pick(values) for name, values in vars(self).items()})


@dataclass(frozen=True)
class Rule:
    """The threshold in force, where it comes from, and which faces cannot be judged."""

    threshold: float | None
    """For two good, bare faces."""
    source: ThresholdSource | None
    calibration: Calibration | None = None
    """The model's, even where a given threshold overrules it, or else the estimate."""
    curves: CoverCurves | None = None
    """How the threshold follows cover, under a calibration of format 1 or 2."""
    children: Strangers | None = None
    """What tells children, for such a calibration."""

    @property
    def far(self) -> float | None:
        """The false-accept rate that it keeps, if that is known."""
        keeps_a_rate = self.source in ("calibrated", "estimated")
        return self.calibration.far if self.calibration and keeps_a_rate else None

    @property
    def strangers(self) -> Strangers | None:
        return self.calibration.strangers if self.calibration and self.far else None

    @cached_property
    def quality_curve(self) -> QualityCurve | None:
        """How the threshold follows quality, under a calibration of format 1 or 2."""
        return self.calibration.quality_curve() if self.calibration and self.far else None

    def traits(self, faces: Examined) -> Traits:
        """What is not known of a face is taken for bare and good."""
        cover = faces.cover
        if cover is None:
            cover = np.broadcast_to(np.float32(0), (len(faces), GRID**2))
        quality = np.ones(len(faces)) if faces.quality is None else faces.quality
        if self.calibration and self.calibration.quality and faces.lengths is not None:
            quality = np.minimum(quality, self.calibration.quality.quality_of(faces.lengths))
        return Traits(faces.embeddings, cover, wear_of(faces), quality)

    def thresholds(self, faces: Traits, others: Traits, paired: bool = False) -> np.ndarray:
        """(N, M) for every pair, or (N,) for `paired` rows."""
        assert self.threshold is not None
        if self.far is None:
            count = len(faces.quality)
            return np.broadcast_to(self.threshold, count if paired else (count, len(others.cover)))
        base = self.threshold
        if strangers := self.strangers:
            first, second = (strangers.expected(each.embeddings) for each in (faces, others))
            base = ((first if paired else first[:, None]) + second) / 2 + strangers.margin
        return (base + self.rise(faces, others, paired)).clip(-1, 1)

    def rise(self, faces: Traits, others: Traits, paired: bool = False) -> np.ndarray:
        """How much more alike strangers are for being both poor, both covered or both young."""
        strangers = self.strangers
        assert self.quality_curve is not None
        of_quality = strangers.rise_when_poor if strangers else self.quality_curve.rise_at
        first, second = of_quality(faces.quality), of_quality(others.quality)
        rise = np.minimum(first if paired else first[:, None], second).astype(float)
        if strangers:
            a, b = (strangers.lifts(each.embeddings, _by_size(each)) for each in (faces, others))
            # A cover passes for poor quality too, which should not count twice.
            rise = np.maximum(rise, (a * b).sum(1) if paired else a @ b.T)
        elif self.curves is not None:
            rise += self.curves.rise(faces.cover, others.cover, paired)
        if children := strangers or self.children:
            first, second = (children.youth(each.embeddings, each.wear) for each in (faces, others))
            rise += children.rise_when_young(first if paired else first[:, None], second)
        return rise

    def too_covered(self, faces: Examined) -> np.ndarray | None:
        if faces.cover is None:
            return None
        curves = self.calibration.cover if self.calibration else None
        if curves is None or curves.too_covered is None:
            return is_mostly_hidden(faces.cover)
        return curves.hidden(faces.cover) > curves.too_covered

    def too_poor(self, faces: Examined) -> np.ndarray:
        return (
            np.zeros(len(faces), bool) if faces.quality is None else faces.quality < LEAST_QUALITY
        )

    def can_judge(self, faces: Examined) -> np.ndarray:
        too_covered, too_poor = self.too_covered(faces), self.too_poor(faces)
        return ~(too_poor if too_covered is None else too_poor | too_covered)

    def reasons(self, faces: Examined) -> list[str | None]:
        """For each face, why it cannot be judged."""
        reasons: list[str | None] = [None] * len(faces)
        for row in np.flatnonzero(self.too_poor(faces)).tolist():
            reasons[row] = "too poor to tell" + (f": {faces.faults[row]}" if faces.faults else "")
        if (too_covered := self.too_covered(faces)) is not None:
            for row in np.flatnonzero(too_covered).tolist():
                reasons[row] = "too covered to tell"
        return reasons

    def accepts(self, faces: Examined, others: Examined, paired: bool = False) -> np.ndarray:
        """Which pairs are one person: (N, M), or (N,) for `paired` rows."""
        a, b = faces.embeddings, others.embeddings
        similarity = np.einsum("ij,ij->i", a, b) if paired else a @ b.T
        threshold = self.thresholds(self.traits(faces), self.traits(others), paired)
        first, second = self.can_judge(faces), self.can_judge(others)
        return (similarity.clip(-1, 1) > threshold) & (first if paired else first[:, None]) & second

    def compare(self, faces: Examined, others: Examined) -> Comparison:
        similarity = (faces.embeddings @ others.embeddings.T).clip(-1, 1)
        traits = self.traits(faces), self.traits(others)
        threshold = same = None
        if self.threshold is not None:
            threshold = self.thresholds(*traits)
            same = np.outer(self.can_judge(faces), self.can_judge(others)) & (
                similarity > threshold
            )
        too_covered = _both(self.too_covered(faces), self.too_covered(others))
        too_poor = self.too_poor(faces), self.too_poor(others)
        return Comparison(
            similarity=similarity,
            same=same,
            threshold=threshold,
            covered=_both(faces.covered, others.covered),
            covered_parts=_both(faces.covered_parts, others.covered_parts),
            threshold_source=self.source,
            too_covered=None if too_covered is None else np.logical_or.outer(*too_covered),
            too_covered_each=too_covered,
            quality=(traits[0].quality, traits[1].quality),
            too_poor=np.logical_or.outer(*too_poor),
            too_poor_each=too_poor,
            reasons=(self.reasons(faces), self.reasons(others)),
            worn=_both(faces.worn, others.worn),
        )


def choose_rule(
    given: float | None,
    stored: float | None,
    is_stated: bool,
    calibration: Calibration | None,
    has_segmentation: bool,
) -> Rule:
    """A given threshold, else the calibration, else the file's own threshold.

    That one `is_stated` if a user or the model's maker chose it, and not training's validation.
    """
    if given is not None:
        return Rule(given, "given", calibration)
    if calibration is None:
        return Rule(stored, None if stored is None else "stated" if is_stated else "saved")
    if calibration.cover and has_segmentation:
        return Rule(calibration.threshold, "calibrated", calibration, calibration.cover)
    threshold = (
        calibration.threshold if calibration.strangers else calibration.threshold_under_cover
    )
    return Rule(threshold, "calibrated", calibration)


def wear_of(faces: Examined) -> np.ndarray:
    """`Traits.wear`. A cover that only the model's own mask shows counts as "other"."""
    worn = np.full(len(faces), "bare") if faces.worn is None else np.asarray(faces.worn, str)
    wear = (worn[:, None] == COVERS).astype(np.float32)
    if faces.cover is not None:
        wear[~wear.any(1) & (faces.cover.mean(1) > _SHARE_OF_A_COVER), -1] = 1
    return wear


def worn_of(wear: np.ndarray, is_unknown: np.ndarray | bool) -> list[str]:
    """`Traits.wear` in words, which are empty for a face of which it is not known."""
    covers = np.array(COVERS)[wear.argmax(1)]
    return np.where(is_unknown, "", np.where(wear.any(1), covers, "bare")).tolist()


def _by_size(faces: Traits) -> np.ndarray:
    """Their wear, in which "other" counts for more where a mask shows it to be large."""
    size = (faces.cover.mean(1) / _SHARE_OF_A_LARGE_COVER).clip(1)
    return np.column_stack([faces.wear[:, :-1], faces.wear[:, -1] * size])


def _both(first: object, second: object) -> tuple | None:
    return None if first is None or second is None else (first, second)
