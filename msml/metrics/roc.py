"""The trade between true and false accepts."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from msml.metrics.thresholds import is_measurable

_COSINE_STEPS = 1 << 16


@dataclass(frozen=True)
class Roc:
    """The corners of a ROC curve, from (0, 0) to (1, 1). Tied scores give a sloping piece."""

    false_accepts: np.ndarray
    true_accepts: np.ndarray

    @property
    def auc(self) -> float:
        heights = (self.true_accepts[1:] + self.true_accepts[:-1]) / 2
        return float(np.diff(self.false_accepts) @ heights)

    @property
    def eer(self) -> float:
        return float(np.interp(1, self.false_accepts + self.true_accepts, self.false_accepts))

    def true_accepts_at(self, false_accepts: float) -> float:
        """The best that a real threshold reaches within the limit; nothing is interpolated."""
        return float(self.true_accepts[self.false_accepts <= false_accepts].max())

    def thinned(self) -> "Roc":
        """Enough points to draw it on a logarithmic axis, however many pairs there were."""
        rates = np.logspace(-6, 0, 241)
        last = self.false_accepts.searchsorted(rates, "right") - 1
        return Roc(rates, self.true_accepts[last])


def roc_curve(similarity: np.ndarray, same: np.ndarray) -> Roc | None:
    """None unless there are pairs of both kinds."""
    if same.all() or not same.any():
        return None
    # The curve only rises at the scores of same pairs, of which IJB has few among millions.
    levels = np.unique(similarity[same])[::-1]

    def accepted(scores: np.ndarray) -> np.ndarray:
        scores = np.sort(scores)
        rejected = np.column_stack(
            [scores.searchsorted(levels, "right"), scores.searchsorted(levels)]
        )
        return np.concatenate([[0], (len(scores) - rejected.ravel()) / len(scores), [1]])

    return Roc(accepted(similarity[~same]), accepted(similarity[same]))


def count_cosines(cosines: np.ndarray) -> np.ndarray:
    """A fine histogram, which can be summed over more comparisons than fit in memory."""
    steps = ((1 - cosines) * (_COSINE_STEPS / 2)).astype(np.intp)
    return np.bincount(steps.ravel(), minlength=_COSINE_STEPS + 1)


def roc_of_counts(same: np.ndarray, strangers: np.ndarray) -> Roc | None:
    """The curve of two histograms from `count_cosines`; None unless both hold something."""
    if not (same.any() and strangers.any()):
        return None
    return Roc(*(np.append(0, counts.cumsum() / counts.sum()) for counts in (strangers, same)))


def mean_curve(curves: Sequence[Roc]) -> Roc | None:
    thinned = [roc.thinned() for roc in curves]
    if not thinned:
        return None
    return Roc(thinned[0].false_accepts, np.mean([roc.true_accepts for roc in thinned], axis=0))


def rate_key(rate: float) -> str:
    """A false-accept rate as results name it: `1e-03` or `2.5e-04`."""
    return np.format_float_scientific(rate, trim="-")


def unmeasurable_rates(rates: Iterable[float], strangers: int) -> list[str]:
    """Those that this many comparisons of strangers are too few to measure."""
    return [rate_key(rate) for rate in rates if not is_measurable(rate, strangers)]
