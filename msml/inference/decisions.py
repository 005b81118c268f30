"""1:1 verification: the threshold for a pair of faces, and the verdict on them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from msml.inference.examination import Examination, Parts, is_mostly_hidden
from msml.models.files.calibration import (
    COVERS,
    GRID,
    LEAST_QUALITY,
    Calibration,
    CoverCurves,
    ImpostorModel,
)

ThresholdSource = Literal["given", "calibrated", "estimated", "stated", "saved"]
# The occluded share from which a face's type is "other", and from which its threshold grows too.
_LEAST_OCCLUSION, _LARGE_OCCLUSION = 0.1, 0.3


class Traits(NamedTuple):
    """The inputs of the threshold formula, for N faces."""

    embeddings: np.ndarray
    cover: np.ndarray
    """(N, GRID²): the occlusion map, as the occluded share of each cell."""
    occlusion_type: np.ndarray
    """(N, 3): one-hot over COVERS, and zeros for a bare face. For a centroid, the mean."""
    quality: np.ndarray

    def take(self, rows: np.ndarray | slice) -> "Traits":
        return Traits(*(column[rows] for column in self))


@dataclass(frozen=True)
class Verification:
    """The verdict on two faces. Fields about occlusion are None if the model gives no masks.

    Attributes:
        similarity: The cosine between the two embeddings.
        same: Whether it is above `threshold` and neither face is refused; None without one.
        threshold: The cosine that this pair had to pass.
        covered: The occluded share of each face.
        covered_parts: For each face, which of "eyes", "nose" and "mouth" are occluded.
        threshold_source: "given", "calibrated", "estimated", "stated" or "saved".
        too_covered: Whether either face is refused as too occluded. `too_covered_each` says which.
        quality: Of each face, from 0 to 1.
        too_poor: Whether either face is refused for its quality. `too_poor_each` says which.
        reasons: For each face, why it is refused, or None.
        worn: What each face wears: "bare", "sunglasses", "mask" or "other".
    """

    similarity: float
    same: bool | None
    threshold: float | None
    covered: tuple[float, ...] | None
    covered_parts: tuple[Parts, ...] | None
    threshold_source: ThresholdSource | None
    too_covered: bool | None
    too_covered_each: tuple[bool, ...] | None
    quality: tuple[float, ...]
    too_poor: bool
    too_poor_each: tuple[bool, ...]
    reasons: tuple[str | None, ...]
    worn: tuple[str, ...] | None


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
        """The verdict on face `row` of the N and face `column` of the M."""

        def pick(values: Any) -> Any:
            if isinstance(values, tuple):
                return plain(values[0][row]), plain(values[1][column])
            return values[row, column].item() if isinstance(values, np.ndarray) else values

        def plain(value: Any) -> Any:
            return value.item() if isinstance(value, np.generic) else value

        return Verification(**{name: pick(values) for name, values in vars(self).items()})


@dataclass(frozen=True)
class Rule:
    """The threshold for each pair of faces, and which faces are refused.

    A fixed threshold is the same for all pairs. A calibration or the estimate keeps a FAR instead,
    by normalising each score against a cohort. Faces a and b are one person if their cosine exceeds

        threshold(a, b) = (μ(a) + μ(b)) / 2 + margin + rise(a, b)
        rise(a, b)      = max(occluded(a, b), min(poor(a), poor(b))) + young(a, b)

    μ is a face's cohort mean: its mean impostor score. `margin` is the point of the impostor
    distribution, above μ, that a share FAR of good, bare adults pass. `rise` is a threshold offset:
    how far that distribution moves up when both faces are occluded, poor or young. `ImpostorModel`
    holds all the terms, and `matching/gallery/search.py` extends the formula to a 1:N search.
    """

    threshold: float | None
    """For two good, bare faces."""
    source: ThresholdSource | None
    calibration: Calibration | None = None
    """The model's, even where a given threshold overrules it, or else the estimate."""
    curves: CoverCurves | None = None
    """Formats 1 and 2: the rise for occlusion, if the model gives masks."""
    youth_model: ImpostorModel | None = None
    """Formats 1 and 2: the estimate, which lends them the rise for young faces."""

    @property
    def far(self) -> float | None:
        """The FAR that it keeps; None for a fixed threshold."""
        keeps_a_rate = self.source in ("calibrated", "estimated")
        return self.calibration.far if self.calibration and keeps_a_rate else None

    @property
    def impostors(self) -> ImpostorModel | None:
        """The terms of the formula; None for a fixed threshold, and in formats 1 and 2."""
        return self.calibration.strangers if self.calibration and self.far else None

    def traits(self, faces: Examination) -> Traits:
        """The faces' `Traits`. What is not known of a face is taken for bare and good."""
        cover = faces.cover
        if cover is None:
            cover = np.broadcast_to(np.float32(0), (len(faces), GRID**2))
        quality = np.ones(len(faces)) if faces.quality is None else faces.quality
        if self.calibration and self.calibration.quality and faces.lengths is not None:
            quality = np.minimum(quality, self.calibration.quality.quality_of(faces.lengths))
        return Traits(faces.embeddings, cover, occlusion_types(faces), quality)

    def thresholds(self, faces: Traits, others: Traits, paired: bool = False) -> np.ndarray:
        """threshold(a, b): (N, M) for every pair, or (N,) for `paired` rows."""
        assert self.threshold is not None
        if self.far is None:
            count = len(faces.quality)
            return np.broadcast_to(self.threshold, count if paired else (count, len(others.cover)))
        base = self.threshold
        if impostors := self.impostors:
            a, b = (impostors.cohort_mean(each.embeddings) for each in (faces, others))
            base = (_as_rows(a, paired) + b) / 2 + impostors.margin
        return (base + self.rise(faces, others, paired)).clip(-1, 1)

    def rise(self, faces: Traits, others: Traits, paired: bool = False) -> np.ndarray:
        """rise(a, b), shaped as `thresholds` is. Only a rule with a FAR has one."""
        if (impostors := self.impostors) is None:
            return self._legacy_rise(faces, others, paired)
        a, b = (impostors.rise_when_poor(each.quality) for each in (faces, others))
        poor = np.minimum(_as_rows(a, paired), b).astype(float)
        a, b = (impostors.occlusion_factors(f.embeddings, _by_size(f)) for f in (faces, others))
        # An occlusion passes for poor quality too, which should not count twice.
        rise = np.maximum(poor, (a * b).sum(1) if paired else a @ b.T)
        rise += _rise_when_young(impostors, faces, others, paired)
        return rise

    def too_covered(self, faces: Examination) -> np.ndarray | None:
        """Which faces are too occluded to decide on; None without masks."""
        if faces.cover is None:
            return None
        curves = self.calibration.cover if self.calibration else None
        if curves is None or curves.too_covered is None:
            return is_mostly_hidden(faces.cover)
        return curves.hidden(faces.cover) > curves.too_covered

    def too_poor(self, faces: Examination) -> np.ndarray:
        if faces.quality is None:
            return np.zeros(len(faces), bool)
        return faces.quality < LEAST_QUALITY

    def usable(self, faces: Examination) -> np.ndarray:
        """Which faces are refused neither as too covered nor as too poor."""
        too_covered, too_poor = self.too_covered(faces), self.too_poor(faces)
        return ~(too_poor if too_covered is None else too_poor | too_covered)

    def reasons(self, faces: Examination) -> list[str | None]:
        """For each face, why it is refused, or None."""
        reasons: list[str | None] = [None] * len(faces)
        for row in np.flatnonzero(self.too_poor(faces)).tolist():
            reasons[row] = "too poor to tell" + (f": {faces.faults[row]}" if faces.faults else "")
        if (too_covered := self.too_covered(faces)) is not None:
            for row in np.flatnonzero(too_covered).tolist():
                reasons[row] = "too covered to tell"
        return reasons

    def accepts(self, faces: Examination, others: Examination, paired: bool = False) -> np.ndarray:
        """Which pairs are one person: (N, M), or (N,) for `paired` rows."""
        a, b = faces.embeddings, others.embeddings
        similarity = np.einsum("ij,ij->i", a, b) if paired else a @ b.T
        threshold = self.thresholds(self.traits(faces), self.traits(others), paired)
        usable = _as_rows(self.usable(faces), paired) & self.usable(others)
        return usable & (similarity.clip(-1, 1) > threshold)

    def compare(self, faces: Examination, others: Examination) -> Comparison:
        similarity = (faces.embeddings @ others.embeddings.T).clip(-1, 1)
        traits = self.traits(faces), self.traits(others)
        threshold = same = None
        if self.threshold is not None:
            threshold = self.thresholds(*traits)
            same = np.outer(self.usable(faces), self.usable(others)) & (similarity > threshold)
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

    # Calibrations of formats 1 and 2 have no cohort. They add a rise from curves to `threshold`.

    @property
    def is_legacy(self) -> bool:
        return self.far is not None and self.impostors is None

    def least_rise(self, faces: Traits) -> np.ndarray:
        """A lower bound (N,) on each face's rise. Only the `curves` go below 0."""
        if (curves := self.curves) is None:
            return np.zeros(len(faces.quality))
        return np.interp(curves.hidden(faces.cover), curves.knots, curves.each) + min(curves.each)

    def _legacy_rise(self, faces: Traits, others: Traits, paired: bool) -> np.ndarray:
        assert self.calibration is not None
        a, b = map(self.calibration.quality_curve().rise_at, (faces.quality, others.quality))
        rise = np.minimum(_as_rows(a, paired), b).astype(float)
        if self.curves is not None:
            rise += self.curves.rise(faces.cover, others.cover, paired)
        if self.youth_model:
            rise += _rise_when_young(self.youth_model, faces, others, paired)
        return rise


def choose_rule(
    given: float | None,
    stored: float | None,
    is_stated: bool,
    calibration: Calibration | None,
    has_segmentation: bool,
) -> Rule:
    """The rule of a given threshold, else the calibration, else the file's own threshold.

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


def occlusion_types(faces: Examination) -> np.ndarray:
    """`Traits.occlusion_type`. What only the model's own mask shows counts as "other"."""
    worn = np.full(len(faces), "bare") if faces.worn is None else np.asarray(faces.worn, str)
    types = (worn[:, None] == COVERS).astype(np.float32)
    if faces.cover is not None:
        types[~types.any(1) & (faces.cover.mean(1) > _LEAST_OCCLUSION), -1] = 1
    return types


def type_names(types: np.ndarray, is_unknown: np.ndarray | bool) -> list[str]:
    """`Traits.occlusion_type` in the words of `worn`, with "" where it is unknown."""
    names = np.array(COVERS)[types.argmax(1)]
    return np.where(is_unknown, "", np.where(types.any(1), names, "bare")).tolist()


def _by_size(faces: Traits) -> np.ndarray:
    """Their `occlusion_type`, with "other" scaled up where the mask shows it to be large."""
    size = (faces.cover.mean(1) / _LARGE_OCCLUSION).clip(1)
    return np.column_stack([faces.occlusion_type[:, :-1], faces.occlusion_type[:, -1] * size])


def _rise_when_young(model: ImpostorModel, a: Traits, b: Traits, paired: bool) -> np.ndarray:
    first, second = (model.youth(each.embeddings, each.occlusion_type) for each in (a, b))
    return model.rise_when_young(_as_rows(first, paired), second)


def _as_rows(values: np.ndarray, paired: bool) -> np.ndarray:
    """Values (N,) of the first faces, so that they broadcast against those of the others."""
    return values if paired else values[:, None]


def _both(first: object, second: object) -> tuple | None:
    return None if first is None or second is None else (first, second)
