"""All pairs between two views of the same faces, and error rates that respect who is in them."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

Thresholds = Callable[[np.ndarray, np.ndarray], np.ndarray | float]
"""From two sets of covers to the threshold of each pair."""

_PAIRS_AT_ONCE = 1 << 21
_RESAMPLES = 400


class View(NamedTuple):
    """A set of faces under one condition, in the same order for every condition."""

    embeddings: np.ndarray
    cover: np.ndarray
    """(N, GRID²). All 0 from a model that gives no masks."""

    def take(self, rows: np.ndarray | slice) -> "View":
        return View(self.embeddings[rows], self.cover[rows])


class Pairs(NamedTuple):
    first: np.ndarray
    second: np.ndarray
    similarity: np.ndarray

    def where(self, keep: np.ndarray) -> "Pairs":
        return Pairs(*(column[keep] for column in self))


class Rate(NamedTuple):
    """A share, and its 95% interval."""

    value: float
    low: float
    high: float


def row_blocks(count: int) -> Iterator[slice]:
    """Rows of a square matrix of pairs, few enough at a time for any number of faces."""
    step = max(1, _PAIRS_AT_ONCE // count)
    return (slice(start, start + step) for start in range(0, count, step))


def accepted_pairs(a: View, b: View, thresholds: Thresholds) -> Pairs:
    """The ordered pairs of two different photos that lie above their threshold."""
    found = []
    for rows in row_blocks(len(a.embeddings)):
        similarity = a.embeddings[rows] @ b.embeddings.T
        first, second = np.nonzero(similarity > thresholds(a.cover[rows], b.cover))
        found.append((first + rows.start, second, similarity[first, second]))
    pairs = Pairs(*map(np.concatenate, zip(*found, strict=True)))
    return pairs.where(pairs.first != pairs.second)


def count_strangers(people: np.ndarray) -> int:
    """The ordered pairs of faces of two different people."""
    return len(people) ** 2 - int((np.bincount(people) ** 2).sum())


def error_rates(accepted: Pairs, people: np.ndarray) -> tuple[Rate, Rate | None]:
    """False and true accepts; the latter is None if nobody has two photos.

    Pairs share faces, and look-alikes match in all their photos, so the intervals draw people
    anew and not pairs. `people` numbers them from 0, without gaps.
    """
    photos = np.bincount(people)
    count = len(photos)
    draws = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), _RESAMPLES)
    times = np.vstack([np.ones(count), draws])  # The first row is the sample itself.
    first, second = people[accepted.first], people[accepted.second]
    same = first == second

    codes, hits = np.unique(first[~same] * count + second[~same], return_counts=True)
    one, other = np.divmod(codes, count)
    false = np.array([(row[one] * row[other]) @ hits for row in times])
    strangers = (times @ photos) ** 2 - times**2 @ photos**2
    false_accepts = _rate(false, strangers, count * (count - 1) // 2)
    if photos.max() < 2:
        return false_accepts, None
    true = times @ np.bincount(first[same], minlength=count)
    return false_accepts, _rate(true, times @ (photos * (photos - 1)), int((photos > 1).sum()))


def _rate(hits: np.ndarray, trials: np.ndarray, independent: int) -> Rate:
    shares = hits[trials > 0] / trials[trials > 0]
    low, high = np.quantile(shares[1:], [0.025, 0.975])
    # Resampling cannot show what never happened, so the rule of three bounds it.
    unseen = min(3 / independent, 1)
    return Rate(float(shares[0]), float(min(low, 1 - unseen)), float(max(high, unseen)))
