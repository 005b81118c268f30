"""The shape of what a calibration fits: a threshold that is linear in a pair's features."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from msml.inference.decisions import Rule, Traits
from msml.inference.examining import Examined
from msml.matching.calibration.minimising import minimise
from msml.matching.calibration.pairs import Sample
from msml.models.files.calibration import (
    GRID,
    LEAST_QUALITY,
    Calibration,
    CoverCurves,
    QualityCurve,
)

_HIDDEN_KNOTS = np.array([0, 0.15, 0.3, 0.5, 0.75, 1])
_QUALITY_KNOTS = np.array([LEAST_QUALITY, 0.4, 0.6, 0.8, 1])
_WEIGHT_NODES = 5
_PAIRS_AT_ONCE = 65536


@dataclass(frozen=True)
class Curves:
    """Turns pairs into features, and a step for each feature into a calibration.

    Without masks there are no `weights`, and one constant rise stands in for the curves of cover.
    """

    start: Calibration
    weights: np.ndarray | None
    lengths: tuple[float, float] | None

    @property
    def lowest_steps(self) -> np.ndarray:
        of_cover = np.zeros((1, 1) if self.weights is None else (3, len(_HIDDEN_KNOTS) - 1))
        if self.weights is not None:
            # Against a bare face, cover draws strangers' scores together, so `each` may fall.
            # It stops at half, so that hiding the whole face earns no easier threshold.
            of_cover[0, _HIDDEN_KNOTS[1:] <= 0.5] = -1
        return np.append(np.zeros(len(_QUALITY_KNOTS) - 1), of_cover)

    def flat_rule(self) -> Rule:
        """For reading faces' traits before anything is fitted. It refuses only poor faces."""
        flat = self.calibration(self.start.threshold, np.zeros(len(self.lowest_steps)))
        return Rule(flat.threshold, "calibrated", flat)

    def features(self, a: Traits, b: Traits, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """For the pairs of these rows: ramps of quality, then of `CoverCurves`' three curves."""
        of_quality = 1 - _ramps(np.maximum(a.quality[first], b.quality[second]), _QUALITY_KNOTS)
        if self.weights is None:
            return np.column_stack([of_quality, np.ones(len(first))])
        pieces = np.array_split(np.arange(len(first)), len(first) // _PAIRS_AT_ONCE + 1)
        both = [(a.cover[first[each]] * b.cover[second[each]]) @ self.weights for each in pieces]
        one, other = (a.cover @ self.weights)[first], (b.cover @ self.weights)[second]
        each, lesser = _ramps(one) + _ramps(other), _ramps(np.minimum(one, other))
        return np.column_stack([of_quality, each, lesser, _ramps(np.concatenate(both))])

    def calibration(self, base: float, steps: np.ndarray) -> Calibration:
        of_quality, of_cover = np.split(steps, [len(_QUALITY_KNOTS) - 1])
        rise = np.append(of_quality[::-1].cumsum()[::-1], 0).round(5).tolist()
        quality = QualityCurve(knots=_QUALITY_KNOTS.tolist(), rise=rise, lengths=self.lengths)
        cover = None
        if self.weights is None:
            base = min(base + float(of_cover[0]), 1)
        else:
            each, lesser, both = (
                np.pad(of_cover.reshape(3, -1), [(0, 0), (1, 0)]).cumsum(1).round(5)
            )
            cover = CoverCurves(
                weights=self.weights.round(6).tolist(),
                knots=_HIDDEN_KNOTS.tolist(),
                each=each.tolist(),
                lesser=lesser.tolist(),
                both=both.tolist(),
                too_covered=1,
            )
        thresholds = {"threshold": base, "threshold_under_cover": base}
        return self.start.model_copy(update=thresholds | {"quality": quality, "cover": cover})


def cell_weights(bare: Sample, covered: Sequence[Sample]) -> np.ndarray:
    """How far covering each cell turns an embedding: smooth, and alike left and right."""
    nodes = np.linspace(0, GRID - 1, _WEIGHT_NODES)
    down = np.stack([np.interp(np.arange(GRID), nodes, peak) for peak in np.eye(_WEIGHT_NODES)])
    across = (down + down[::-1])[: (_WEIGHT_NODES + 1) // 2]
    bumps = np.einsum("ay,bx->abyx", down, across).reshape(-1, GRID**2)
    cover, damage = [], []
    for sample in covered:
        _, rows, originals = np.intersect1d(sample.photos, bare.photos, return_indices=True)
        assert sample.faces.cover is not None
        cover.append(sample.faces.cover[rows])
        damage.append(1 - (sample.faces.embeddings[rows] * bare.faces.embeddings[originals]).sum(1))
    under_bumps, turned = np.concatenate(cover) @ bumps.T, np.concatenate(damage)

    def squares(heights: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        errors = under_bumps @ heights - turned
        return errors @ errors / 2, errors @ under_bumps, under_bumps.T @ under_bumps

    weights = minimise(squares, np.zeros(len(bumps)), 0, np.inf) @ bumps
    return weights / weights.sum() if weights.any() else np.full(GRID**2, 1 / GRID**2)


def usual_lengths(bare: Examined) -> tuple[float, float] | None:
    """An embedding's length far below that of good faces, and one that three in four exceed."""
    if bare.lengths is None:
        return None
    low, middle = np.quantile(bare.lengths, [0.25, 0.5]).tolist()
    # A model that scales its own embeddings to one length says nothing by it.
    if middle - low < 1e-3 * middle:
        return None
    return max(middle - 7 * (middle - low), 0), low


def _ramps(values: np.ndarray, knots: np.ndarray = _HIDDEN_KNOTS) -> np.ndarray:
    """For each span between knots, how much of it lies below each value: (N, spans)."""
    return np.clip((values[:, None] - knots[:-1]) / np.diff(knots), 0, 1)
