"""The trade between true and false accepts."""

from dataclasses import dataclass

import numpy as np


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
