"""All pairs between two samples of faces, and error rates that respect who is in them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from msml.inference.decisions import Rule
from msml.inference.examining import Examined
from msml.metrics.intervals import Rate, resampled_rate
from msml.metrics.thresholds import StrangerScores

_PAIRS_AT_ONCE = 1 << 21
_RESAMPLES = 400


class Sample(NamedTuple):
    """Faces under one condition."""

    faces: Examined
    people: np.ndarray
    """Whose each is, numbered from 0."""
    photos: np.ndarray
    """The photo that each was made from."""

    def take(self, rows: np.ndarray) -> "Sample":
        return Sample(self.faces.take(rows), self.people[rows], self.photos[rows])


class Pairs(NamedTuple):
    """Rows of two samples."""

    first: np.ndarray
    second: np.ndarray


def accepted_pairs(a: Sample, b: Sample, rule: Rule) -> Pairs:
    """The ordered pairs of two different photos that `rule` accepts."""
    found = [(np.empty(0, int), np.empty(0, int))]
    for rows, margin in _margins(a, b, rule):
        first, second = np.nonzero(margin > 0)
        found.append((first + rows.start, second))
    first, second = map(np.concatenate, zip(*found, strict=True))
    differ = a.photos[first] != b.photos[second]
    return Pairs(first[differ], second[differ])


def false_accepts(a: Sample, b: Sample, rule: Rule) -> float:
    first, second = accepted_pairs(a, b, rule)
    return int((a.people[first] != b.people[second]).sum()) / max(count_strangers(a, b), 1)


def count_strangers(a: Sample, b: Sample) -> int:
    """The ordered pairs of faces of two different people."""
    in_a, in_b = _photos_of_each(a, b)
    return len(a.people) * len(b.people) - int(in_a @ in_b)


def rise_needed(a: Sample, b: Sample, rule: Rule, rate: float) -> float:
    """What to add to all of `rule`'s thresholds, so that a share `rate` of the strangers pass."""
    margins = StrangerScores(rate, count_strangers(a, b))
    for rows, margin in _margins(a, b, rule):
        margins.add(margin[a.people[rows, None] != b.people])
    return margins.threshold(rate)


def error_rates(accepted: Pairs, a: Sample, b: Sample) -> tuple[Rate, Rate | None]:
    """False and true accepts; the latter is None if nobody has two photos.

    Pairs share faces, and look-alikes match in all their photos, so the intervals draw people
    anew and not pairs.
    """
    in_a, in_b = _photos_of_each(a, b)
    count = len(in_a)
    draws = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), _RESAMPLES)
    times = np.vstack([np.ones(count), draws])  # The first row is the sample itself.
    first, second = a.people[accepted.first], b.people[accepted.second]
    same = first == second

    codes, hits = np.unique(first[~same] * count + second[~same], return_counts=True)
    one, other = np.divmod(codes, count)
    false = np.array([(row[one] * row[other]) @ hits for row in times])
    strangers = (times @ in_a) * (times @ in_b) - times**2 @ (in_a * in_b)
    people_pairs = np.count_nonzero(in_a) * (np.count_nonzero(in_b) - 1) // 2
    false_accepts = resampled_rate(false, strangers, max(int(people_pairs), 1))
    own = in_a * in_b - np.bincount(a.people[np.isin(a.photos, b.photos)], minlength=count)
    if not own.any():
        return false_accepts, None
    true = times @ np.bincount(first[same], minlength=count)
    return false_accepts, resampled_rate(true, times @ own, int(np.count_nonzero(own)))


def _photos_of_each(a: Sample, b: Sample) -> tuple[np.ndarray, np.ndarray]:
    count = max(a.people.max(initial=0), b.people.max(initial=0)) + 1
    return np.bincount(a.people, minlength=count), np.bincount(b.people, minlength=count)


def _margins(a: Sample, b: Sample, rule: Rule) -> Iterator[tuple[slice, np.ndarray]]:
    """A few rows of `a` at a time, and how far each pair is above its threshold; -2 if refused."""
    traits, others = rule.traits(a.faces), rule.traits(b.faces)
    judged, others_judged = rule.can_judge(a.faces), rule.can_judge(b.faces)
    step = max(1, _PAIRS_AT_ONCE // max(len(b.people), 1))
    for start in range(0, len(a.people), step):
        own = traits.take(rows := slice(start, start + step))
        margin = own.embeddings @ others.embeddings.T - rule.thresholds(own, others)
        yield rows, np.where(judged[rows, None] & others_judged, margin, -2)
