"""Fitting a calibration to embeddings and covers.

The threshold for bare faces is a quantile of strangers' similarities. Its rise under cover is a
quantile regression on three curves, so that every amount of cover keeps the same rate.
"""

import math
from collections.abc import Mapping
from functools import partial

import numpy as np
from scipy import optimize, special

from msml.errors import MSMLError
from msml.matching.pairs import (
    Pairs,
    Thresholds,
    View,
    accepted_pairs,
    count_strangers,
    row_blocks,
)
from msml.models.files.calibration import GRID, Calibration, CoverCurves, describe_rate

BARE = "bare"
LARGE_BLOCK = "large block"
"""Shows where recognition ends. No one threshold is expected to hold under it."""

LOWEST_FAR, HIGHEST_FAR = 1e-6, 0.1
# The rule of three: with fewer expected false accepts, seeing none would prove nothing.
_LEAST_EXPECTED_ACCEPTS = 3
_KNOTS = np.array([0, 0.15, 0.3, 0.5, 0.75, 1])
# A pair counts as accepted by degrees, over this share of the spread of strangers' similarities.
_SOFTNESS = 0.04
_ROUGHEST_RATE = 0.03
_ACCEPTS_FOR_A_ROUGH_FIT, _ACCEPTS_FOR_THE_FIT = 150, 1500
_WEIGHT_NODES = 5
# However frail a model is, the specks in a bare face's mask are no reason to ask for a new photo.
_LEAST_TOO_COVERED = 0.1


def people_needed(far: float) -> int:
    """The fewest people whose pairs can show a false-accept rate of `far`."""
    if not LOWEST_FAR <= far <= HIGHEST_FAR:
        raise MSMLError(
            f"The false-accept rate must be from {LOWEST_FAR:g} to {HIGHEST_FAR:g}, and {far:g} "
            "is not. For 1 stranger in 1,000, give 1e-3."
        )
    return math.ceil(0.5 + math.sqrt(0.25 + 2 * _LEAST_EXPECTED_ACCEPTS / far))


def require_people(count: int, far: float) -> None:
    needed = people_needed(far)
    if count >= needed:
        return
    way_out = "Add people"
    if count >= people_needed(HIGHEST_FAR):
        reach = _LEAST_EXPECTED_ACCEPTS / math.comb(count, 2)
        step = 10.0 ** math.floor(math.log10(reach))
        way_out += f", or ask for a rate of {math.ceil(reach / step) * step:g} or more"
    raise MSMLError(
        f"A false-accept rate of {describe_rate(far)} needs at least {needed:,} people, and "
        f"there are {count:,}. {way_out}."
    )


def fit_calibration(
    views: Mapping[str, View], people: np.ndarray, far: float, *, follow_cover: bool
) -> Calibration:
    """`views` holds the faces under BARE and other conditions; `people` numbers them from 0."""
    count = int(people.max()) + 1
    require_people(count, far)
    # A threshold that k of m pairs pass lets in (k + 1) / m of new ones. Counting pairs of people
    # and not of photos makes this margin hold even if all of a person's photos are alike.
    rate = far - 1 / math.comb(count, 2)
    threshold = _one_threshold(views[BARE], people, rate)
    usual = [view for name, view in views.items() if name != LARGE_BLOCK]
    passed = max(len(_strangers(v, v, people, lambda *_: threshold).first) for v in usual)
    return Calibration(
        far=far,
        people=count,
        threshold=threshold,
        far_under_cover=passed / count_strangers(people),
        threshold_under_cover=max(_one_threshold(view, people, rate) for view in usual),
        cover=_fit_cover(views, people, rate, threshold) if follow_cover else None,
    )


def _strangers(a: View, b: View, people: np.ndarray, thresholds: Thresholds) -> Pairs:
    pairs = accepted_pairs(a, b, thresholds)
    return pairs.where(people[pairs.first] != people[pairs.second])


def _one_threshold(view: View, people: np.ndarray, rate: float) -> float:
    """The similarity that a share `rate` of the strangers pass."""
    keep = int(rate * count_strangers(people)) + 1
    highest = np.empty(0, np.float32)
    for rows in row_blocks(len(people)):
        similarity = view.embeddings[rows] @ view.embeddings.T
        highest = np.append(highest, similarity[people[rows, None] != people])
        highest = np.partition(highest, max(len(highest) - keep, 0))[-keep:]
    return float(np.clip(highest.min(), -1, 1))


def _fit_cover(
    views: Mapping[str, View], people: np.ndarray, rate: float, threshold: float
) -> CoverCurves:
    bare = views[BARE]
    covered = [view for name, view in views.items() if name != BARE]
    weights = _cell_weights(bare, covered)
    # Strangers look most alike when they wear the same kind of thing.
    pairings = [(view, view) for view in covered] + [(view, bare) for view in covered]
    # Only pairs near their threshold shape a fit, so each is handed those that passed a rougher
    # one, made on fewer faces at ten times the rate.
    rates = [rate]
    while rates[0] < _ROUGHEST_RATE:
        rates.insert(0, 10 * rates[0])
    order = np.random.default_rng(0).permutation(len(people))
    floor: Thresholds = lambda *_: -np.inf  # noqa: E731
    for step in rates:
        accepts = _ACCEPTS_FOR_THE_FIT if step == rate else _ACCEPTS_FOR_A_ROUGH_FIT
        few = order[: math.ceil(math.sqrt(accepts / step))]
        base = threshold if step == rate else _one_threshold(bare.take(few), people[few], step)
        some = [(a.take(few), b.take(few)) for a, b in pairings]
        curves = _fit_curves(some, people[few], weights, step, base, floor)
        floor = partial(_thresholds, base, curves)
    limit = _too_covered(bare, covered, people, curves, threshold)
    return curves.model_copy(update={"too_covered": limit})


def _thresholds(base: float, curves: CoverCurves, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return base + curves.rise(a, b)


def _cell_weights(bare: View, covered: list[View]) -> np.ndarray:
    """How far covering each cell turns an embedding: smooth, and alike left and right."""
    nodes = np.linspace(0, GRID - 1, _WEIGHT_NODES)
    down = np.stack([np.interp(np.arange(GRID), nodes, peak) for peak in np.eye(_WEIGHT_NODES)])
    across = (down + down[::-1])[: (_WEIGHT_NODES + 1) // 2]
    bumps = np.einsum("ay,bx->abyx", down, across).reshape(-1, GRID**2)
    cover = np.concatenate([view.cover for view in covered])
    damage = np.concatenate([1 - (view.embeddings * bare.embeddings).sum(1) for view in covered])
    weights = optimize.nnls(cover @ bumps.T, damage)[0] @ bumps
    return weights / weights.sum() if weights.any() else np.full(GRID**2, 1 / GRID**2)


def _ramps(shares: np.ndarray) -> np.ndarray:
    """For each span between knots, how much of it lies below each share: (..., spans)."""
    return np.clip((shares[..., None] - _KNOTS[:-1]) / np.diff(_KNOTS), 0, 1)


def _features(first: np.ndarray, second: np.ndarray, both: np.ndarray) -> np.ndarray:
    """The ramps of `CoverCurves`' three curves, for a list of pairs."""
    parts = _ramps(first) + _ramps(second), _ramps(np.minimum(first, second)), _ramps(both)
    return np.concatenate(parts, -1)


def _fit_curves(
    pairings: list[tuple[View, View]],
    people: np.ndarray,
    weights: np.ndarray,
    rate: float,
    threshold: float,
    floor: Thresholds,
) -> CoverCurves:
    """Minimise a softened pinball loss. Of pairs under `floor` it needs only the mean features."""

    def features(a: View, b: View, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        pieces = np.array_split(np.arange(len(first)), len(first) // 65536 + 1)
        both = [(a.cover[first[each]] * b.cover[second[each]]) @ weights for each in pieces]
        hidden_a, hidden_b = a.cover @ weights, b.cover @ weights
        return _features(hidden_a[first], hidden_b[second], np.concatenate(both))

    anyone = np.random.default_rng(0).integers(len(people), size=(2, 8192))
    anyone = anyone[:, people[anyone[0]] != people[anyone[1]]]
    bare = pairings[-1][1].embeddings
    spread = (bare[anyone[0, :2000]] * bare[anyone[1, :2000]]).sum(1).std()
    softness = _SOFTNESS * max(float(spread), 1e-4)
    allowed = rate * sum(features(a, b, *anyone).mean(0) for a, b in pairings)
    tails = [_strangers(a, b, people, floor) for a, b in pairings]
    near = np.concatenate(
        [
            features(*views, tail.first, tail.second)
            for views, tail in zip(pairings, tails, strict=True)
        ]
    )
    excess = np.concatenate([tail.similarity - threshold for tail in tails]) / softness
    total = count_strangers(people)

    def loss(steps: np.ndarray) -> tuple[float, np.ndarray]:
        over = excess - near @ steps
        value = allowed @ steps + np.logaddexp(0, over).sum() / total
        return value / rate, (allowed - special.expit(over) @ near / total) / rate

    lowest = np.zeros((3, len(_KNOTS) - 1))
    # Against a bare face, cover draws strangers' scores together, so `each` may fall. It stops
    # at half, so that hiding the whole face earns no easier threshold.
    lowest[0, _KNOTS[1:] <= 0.5] = -1
    bounds = optimize.Bounds(lowest.ravel() / softness, 1 / softness)
    steps = optimize.minimize(loss, np.zeros(lowest.size), jac=True, bounds=bounds).x * softness
    each, lesser, both = np.pad(steps.reshape(3, -1), [(0, 0), (1, 0)]).cumsum(1).round(5).tolist()
    return CoverCurves(
        weights=weights.round(6).tolist(),
        knots=_KNOTS.tolist(),
        each=each,
        lesser=lesser,
        both=both,
    )


def _too_covered(
    bare: View, covered: list[View], people: np.ndarray, curves: CoverCurves, threshold: float
) -> float | None:
    """The hidden share at which a face matches its owner's bare photos half as often as bare."""
    hidden, passed, tried = [], [], np.bincount(people)[people] - 1
    for view in (bare, *covered):
        pairs = accepted_pairs(view, bare, partial(_thresholds, threshold, curves))
        own = pairs.first[people[pairs.first] == people[pairs.second]]
        passed.append(np.bincount(own, minlength=len(people))[tried > 0] / tried[tried > 0])
        hidden.append(curves.hidden(view.cover)[tried > 0])
    if not passed[0].any():
        return None
    shares, success = np.concatenate(hidden), np.concatenate(passed)
    order = np.argsort(shares)
    # The cut that best parts faces that mostly pass from those that mostly fail.
    last_good = np.cumsum(success[order] - passed[0].mean() / 2).argmax()
    return round(float(np.clip(shares[order][last_good], _LEAST_TOO_COVERED, 1)), 5)
