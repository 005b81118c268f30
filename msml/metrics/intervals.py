"""95% intervals, which treat pairs as independent draws, or people where those are known."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from msml.errors import MSMLError

_Z_95 = 1.959964


class Difference(NamedTuple):
    """One share minus another, and the 95% interval of that."""

    difference: float
    low: float
    high: float


class Rate(NamedTuple):
    """A share, and its 95% interval."""

    value: float
    low: float
    high: float


def paired_interval(
    correct_a: ArrayLike, correct_b: ArrayLike, people: ArrayLike | None = None
) -> Difference:
    """The accuracy of a minus that of b on the same pairs, as `difference`, `low` and `high`.

    The difference is beyond noise if this 95% interval excludes 0.

    Args:
        correct_a: (pairs,) whether a gets each pair right, or the mean of that over repeats.
        correct_b: The same for b.
        people: (pairs,) each pair's person. One person's pairs then count as a single draw.

    Raises:
        MSMLError: If the shapes differ, or there are fewer than two pairs.
    """
    a, b = np.asarray(correct_a, np.float64), np.asarray(correct_b, np.float64)
    if a.shape != b.shape or a.ndim != 1 or len(a) < 2:
        raise MSMLError(
            "A paired interval needs one value per pair from each model, for 2 or more pairs; "
            f"got shapes {a.shape} and {b.shape}."
        )
    mean = float((a - b).mean())
    margin = _Z_95 * _standard_error(a - b, people)
    return Difference(mean, mean - margin, mean + margin)


def unpaired_interval(
    a: np.ndarray, b: np.ndarray, people_a: ArrayLike, people_b: ArrayLike
) -> Difference:
    """The mean of a minus that of b, on different trials. A person may be in both."""
    # Each trial's part in the error of the difference, scaled so that those average to it.
    parts = np.concatenate([(a - a.mean()) / len(a), (b.mean() - b) / len(b)]) * (len(a) + len(b))
    mean = float(a.mean() - b.mean())
    margin = _Z_95 * _standard_error(parts, np.append(people_a, people_b))
    return Difference(mean, mean - margin, mean + margin)


def with_seed_noise(change: Difference, *samples: Sequence[float]) -> Difference:
    """Widen the interval of a difference of means by Student's interval for each sample's mean."""
    squares = [
        _student_95(len(each) - 1) ** 2 * np.var(each, ddof=1) / len(each)
        for each in samples
        if len(each) > 1
    ]
    if not squares:
        return change
    margin = float(np.sqrt((change.high - change.difference) ** 2 + sum(squares)))
    return Difference(change.difference, change.difference - margin, change.difference + margin)


def _student_95(freedom: int) -> float:
    series = _Z_95 + 2.372 / freedom + 2.823 / freedom**2 + 2.556 / freedom**3 + 1.59 / freedom**4
    return {1: 12.706, 2: 4.303, 3: 3.182}.get(freedom, series)


def share_interval(share: float, count: float) -> tuple[float, float]:
    """Wilson's interval for a share of `count` trials, which stays sound near 0 and 1."""
    weight = _Z_95**2 / count
    centre = (share + weight / 2) / (1 + weight)
    margin = (weight * share * (1 - share) + weight**2 / 4) ** 0.5 / (1 + weight)
    return max(0.0, centre - margin), min(1.0, centre + margin)


def resampled_rate(hits: np.ndarray, trials: np.ndarray, independent: int) -> Rate:
    """A share from its counts: the sample's own first, then those of its resamples.

    Resampling cannot show what never happened, so the rule of three for `independent` trials
    bounds that.
    """
    shares = hits[trials > 0] / trials[trials > 0]
    low, high = np.quantile(shares[1:], [0.025, 0.975])
    unseen = min(3 / independent, 1)
    return Rate(float(shares[0]), float(min(low, 1 - unseen)), float(max(high, unseen)))


def effective_count(trials: np.ndarray, people: ArrayLike | None) -> float:
    """How many independent trials are worth as much as these, of which people have several."""
    if people is None or len(trials) < 2:
        return len(trials)
    share, error = float(trials.mean()), _standard_error(trials, people)
    if error == 0:
        return len(np.unique(people))
    return min(len(trials), share * (1 - share) / error**2)


def _standard_error(values: np.ndarray, people: ArrayLike | None) -> float:
    """The mean's standard error, clustered by person if there are several people."""
    residuals = values - values.mean()
    if people is not None and (person := np.unique(people, return_inverse=True)[1]).any():
        residuals = np.bincount(person, residuals)
    draws = len(residuals)
    return float(np.sqrt(residuals @ residuals * draws / (draws - 1))) / len(values)
