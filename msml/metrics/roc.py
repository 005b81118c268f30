"""TAR against FAR: the threshold for a FAR, the ROC, and the curves of identification.

Everywhere, a pair is accepted if its score is above the threshold.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
from numpy.typing import ArrayLike

from msml.errors import MSMLError

# No false accept among n impostor pairs shows only, with 95% confidence, a FAR below 3 / n.
_FALSE_ACCEPTS_NEEDED = 3
_COSINE_STEPS = 1 << 16


class ImpostorScores:
    """The highest impostor scores, gathered a block at a time. They alone decide a threshold.

    It takes up to `most` scores, and then gives thresholds for FARs up to `rate`.
    """

    def __init__(self, rate: float, most: int) -> None:
        self.count = 0
        self._keep = _accepts_allowed(rate, most) + 1
        self._highest = np.empty(0, np.float32)

    def add(self, scores: ArrayLike) -> None:
        scores = np.ravel(scores)
        self.count += len(scores)
        highest = np.concatenate([self._highest, scores])
        if len(highest) > self._keep:
            highest = np.partition(highest, -self._keep)[-self._keep :].copy()
        self._highest = highest

    def threshold(self, rate: float) -> float:
        """The lowest threshold whose FAR is at most `rate`. Nothing is interpolated."""
        if self.count == 0:
            raise MSMLError("There are no strangers to fit a threshold to.")
        place = min(_accepts_allowed(rate, self.count) + 1, self.count)
        return float(np.partition(self._highest, -place)[-place])


def fit_threshold(impostors: ArrayLike, rate: float) -> float:
    """The lowest threshold that at most `rate` of these impostor scores are above."""
    scores = ImpostorScores(rate, np.size(impostors))
    scores.add(impostors)
    return scores.threshold(rate)


def impostors_needed(rate: float) -> int:
    """The fewest impostor pairs that can show such a FAR."""
    return math.ceil(round(_FALSE_ACCEPTS_NEEDED / rate, 6))


def is_measurable(rate: float, impostors: int) -> bool:
    """Whether this many impostor pairs can show such a FAR."""
    return rate > 0 and impostors >= impostors_needed(rate)


def expected_z_score(ranks: np.ndarray, count: int) -> float:
    """The mean of these normal order statistics of `count` samples (Blom). Rank 0 is the top."""
    return -float(np.mean([NormalDist().inv_cdf((at + 0.625) / (count + 0.25)) for at in ranks]))


def _accepts_allowed(rate: float, impostors: int) -> int:
    return max(0, int(round(rate * impostors, 9)))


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
        """The best TAR that a real threshold reaches within this FAR. Nothing is interpolated."""
        return float(self.true_accepts[self.false_accepts <= false_accepts].max())

    def thinned(self) -> "Roc":
        """Enough points to draw it on a logarithmic axis, however many pairs there were."""
        rates = np.logspace(-6, 0, 241)
        last = self.false_accepts.searchsorted(rates, "right") - 1
        return Roc(rates, self.true_accepts[last])


def roc_curve(similarity: np.ndarray, same: np.ndarray) -> Roc | None:
    """The ROC of pairs' scores, or None unless there are both genuine and impostor pairs."""
    if same.all() or not same.any():
        return None
    # The curve only rises at the scores of genuine pairs, of which IJB has few among millions.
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


def roc_of_counts(genuine: np.ndarray, impostors: np.ndarray) -> Roc | None:
    """The curve of two histograms from `count_cosines`; None unless both hold something."""
    if not (genuine.any() and impostors.any()):
        return None
    return Roc(*(np.append(0, counts.cumsum() / counts.sum()) for counts in (impostors, genuine)))


def mean_curve(curves: Sequence[Roc]) -> Roc | None:
    """The mean TAR of the curves at each FAR of `Roc.thinned`, or None without curves."""
    thinned = [roc.thinned() for roc in curves]
    if not thinned:
        return None
    return Roc(thinned[0].false_accepts, np.mean([roc.true_accepts for roc in thinned], axis=0))


def rate_key(rate: float) -> str:
    """A FAR as results name it: `1e-03` or `2.5e-04`."""
    return np.format_float_scientific(rate, trim="-")


def unmeasurable_rates(rates: Iterable[float], impostors: int) -> list[str]:
    """The keys of the FARs that this many impostor pairs are too few to measure."""
    return [rate_key(rate) for rate in rates if not is_measurable(rate, impostors)]


def cmc_curve(ranks: np.ndarray, entries: int) -> dict[str, float]:
    """The share of searches that end at a rank or better: 1 to 9, 10 to 90 ... up to `entries`."""
    steps = [digit * 10**power for power in range(len(str(entries))) for digit in range(1, 10)]
    shown = [rank for rank in steps if rank < entries] + [entries]
    return {str(rank): float((ranks <= rank).mean()) for rank in shown if ranks.size}


def rank_1_by_distractors(
    leads_people: np.ndarray, distractors_ahead: np.ndarray, distractors: int
) -> dict[str, float]:
    """Rank-1 among 1, 10, 100 ... of the distractors, and among all of them.

    Each is the exact mean over all subsets of that size, so no order or seed plays a part.
    `leads_people` says for each search whether it would be right without distractors.
    """
    sizes = [10**power for power in range(len(str(distractors))) if 10**power < distractors]
    drawn = np.arange(distractors_ahead.max(initial=0))
    curve = {}
    for size in [*sizes, distractors] if leads_people.size else ():
        # The chance that a subset holds none of 0, 1, 2 ... particular distractors.
        missed = np.append(1, np.cumprod((1 - size / (distractors - drawn)).clip(0)))
        curve[str(size)] = float((missed[distractors_ahead] * leads_people).mean())
    return curve
