"""Fitting a threshold to a rate of false accepts. A pair is accepted above its threshold."""

import math
from statistics import NormalDist

import numpy as np
from numpy.typing import ArrayLike

from msml.errors import MSMLError

# No false accept among n strangers shows only, with 95% confidence, a rate below 3 / n.
_FALSE_ACCEPTS_NEEDED = 3


class StrangerScores:
    """The highest scores of strangers, gathered a block at a time: all that decides a threshold.

    It takes up to `most` scores, and then gives thresholds for rates up to `rate`.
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
        """The lowest that at most `rate` of the scores are above. Nothing is interpolated."""
        if self.count == 0:
            raise MSMLError("There are no strangers to fit a threshold to.")
        place = min(_accepts_allowed(rate, self.count) + 1, self.count)
        return float(np.partition(self._highest, -place)[-place])


def fit_threshold(strangers: ArrayLike, rate: float) -> float:
    """The lowest threshold that at most `rate` of the strangers' scores are above."""
    scores = StrangerScores(rate, np.size(strangers))
    scores.add(strangers)
    return scores.threshold(rate)


def strangers_needed(rate: float) -> int:
    """The fewest comparisons of strangers that can show such a rate."""
    return math.ceil(round(_FALSE_ACCEPTS_NEEDED / rate, 6))


def is_measurable(rate: float, strangers: int) -> bool:
    """Whether this many comparisons of strangers can show such a rate."""
    return rate > 0 and strangers >= strangers_needed(rate)


def deviations_of(places: np.ndarray, count: int) -> float:
    """How far those places, from the highest of `count` normal draws, lie above the mean."""
    return -float(np.mean([NormalDist().inv_cdf((at + 0.625) / (count + 0.25)) for at in places]))


def _accepts_allowed(rate: float, strangers: int) -> int:
    return max(0, int(round(rate * strangers, 9)))
