"""95% intervals, which treat pairs as independent draws."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from msml.errors import MSMLError

_Z_95 = 1.959964


class Difference(NamedTuple):
    difference: float
    low: float
    high: float


def paired_interval(correct_a: ArrayLike, correct_b: ArrayLike) -> Difference:
    """The accuracy of a minus that of b, on the same pairs.

    Each holds one value per pair: a truth value, or its mean over repeats or seeds.
    """
    a, b = np.asarray(correct_a, np.float64), np.asarray(correct_b, np.float64)
    if a.shape != b.shape or a.ndim != 1 or len(a) < 2:
        raise MSMLError(
            "A paired interval needs one value per pair from each model, for 2 or more pairs; "
            f"got shapes {a.shape} and {b.shape}."
        )
    mean = float((a - b).mean())
    margin = float(_Z_95 * (a - b).std(ddof=1) / np.sqrt(len(a)))
    return Difference(mean, mean - margin, mean + margin)


def share_interval(share: float, count: int) -> tuple[float, float]:
    """Wilson's interval for a share of `count` trials, which stays sound near 0 and 1."""
    weight = _Z_95**2 / count
    centre = (share + weight / 2) / (1 + weight)
    margin = (weight * share * (1 - share) + weight**2 / 4) ** 0.5 / (1 + weight)
    return max(0.0, centre - margin), min(1.0, centre + margin)
