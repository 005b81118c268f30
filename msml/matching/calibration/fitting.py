"""Fitting a calibration to samples of faces.

The threshold for bare faces is a quantile of strangers' similarities. Its rise with cover and
with poor quality is a quantile regression, in which a condition that misses the rate gains weight.
"""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from msml.inference.decisions import Rule, Traits, choose_rule
from msml.matching.calibration.conditions import BARE, CONDITIONS, LARGE_BLOCK
from msml.matching.calibration.curves import Curves, cell_weights, usual_lengths
from msml.matching.calibration.minimising import minimise
from msml.matching.calibration.pairs import (
    Sample,
    Thresholds,
    accepted_pairs,
    count_strangers,
    rise_needed,
)
from msml.models.files.calibration import TAIL_RATE, Calibration, StrangerTail, reach_of

# A pair counts as accepted by degrees, over this share of the spread of strangers' similarities.
_SOFTNESS = 0.04
_ROUGHEST_RATE = 0.03
_ACCEPTS_FOR_A_ROUGH_FIT, _ACCEPTS_FOR_THE_FIT = 150, 1500
_REWEIGHINGS, _MOST_WEIGHT = 10, 100
_FACES_FOR_THE_TAIL, _PAIRS_FOR_A_SLOPE = 2000, 30
# However frail a model is, the specks in a bare face's mask are no reason to ask for a new photo.
_LEAST_TOO_COVERED = 0.1
_SELDOM = 0.25
# Keeps a threshold clear of the very pair that it was fitted to, whatever the rounding.
_HAIR = 1e-5


class Pairing(NamedTuple):
    """The pairs of one row of a calibration's report."""

    condition: str
    affected: int
    """How many of a pair's two faces are under the condition."""
    first: Sample
    second: Sample


def pairings_of(samples: Mapping[str, Sample]) -> list[Pairing]:
    """Strangers look most alike under the same condition. Covered ones also meet bare ones."""
    bare = samples[BARE]
    both = [Pairing(name, 2 * (name != BARE), each, each) for name, each in samples.items()]
    one = [Pairing(name, 1, each, bare) for name, each in samples.items() if _is_cover(name)]
    return [each for each in both + one if count_strangers(each.first, each.second)]


def rule_of(calibration: Calibration) -> Rule:
    return choose_rule(None, None, False, calibration, calibration.cover is not None)


def bare_threshold(bare: Sample, far: float) -> float:
    """The one threshold that keeps the rate for these faces."""
    return float(np.clip(rise_needed(bare, bare, Rule(0, "given"), _aim(bare, far)), -1, 1))


def fit_calibration(samples: Mapping[str, Sample], far: float) -> Calibration:
    """Thresholds at which no pairing of `samples`, BARE among them, passes more than `far`."""
    bare, pairings = samples[BARE], pairings_of(samples)
    covered = [each for name, each in samples.items() if _is_cover(name)]
    has_masks = bare.faces.cover is not None
    base = bare_threshold(bare, far)
    curves = Curves(
        Calibration(
            far=far,
            people=len(np.unique(bare.people)),
            threshold=base,
            far_under_cover=0,
            threshold_under_cover=base,
            tail=_fit_tail(bare, base, far),
        ),
        cell_weights(bare, covered) if has_masks else None,
        usual_lengths(bare.faces),
    )
    calibration = _fit_in_stages(curves, pairings, _aim(bare, far))
    if calibration.cover:
        limit = _too_covered(bare, covered, rule_of(calibration))
        cover = calibration.cover.model_copy(update={"too_covered": limit})
        calibration = calibration.model_copy(update={"cover": cover})

    rule = rule_of(calibration)
    lacking = max(rise_needed(a, b, rule, far) for *_, a, b in pairings)
    threshold = under_cover = min(calibration.threshold + max(lacking + _HAIR, 0), 1)
    if has_masks:
        usual = (
            each
            for name, affected, each, _ in pairings
            if affected == 2 and _is_cover(name) and name != LARGE_BLOCK
        )
        under_cover = max([threshold, *(bare_threshold(each, far) for each in usual)])
    blind = Rule(threshold, "calibrated", calibration.model_copy(update={"cover": None}))
    worst = max(_false_accepts(a, b, blind) for *_, a, b in pairings)
    return calibration.model_copy(
        update={
            "threshold": threshold,
            "threshold_under_cover": under_cover,
            "far_under_cover": worst,
        }
    )


def _is_cover(name: str) -> bool:
    return name != BARE and (name not in CONDITIONS or CONDITIONS[name].is_cover)


def _aim(sample: Sample, far: float) -> float:
    """A threshold that k of m pairs pass lets in (k + 1) / m of new ones.

    Counting pairs of people, and not of photos, makes this hold even if a person's are all alike.
    """
    return max(far - 1 / max(math.comb(len(np.unique(sample.people)), 2), 1), far / 2)


def _false_accepts(a: Sample, b: Sample, rule: Rule) -> float:
    pairs = accepted_pairs(a, b, rule)
    return int((a.people[pairs.first] != b.people[pairs.second]).sum()) / count_strangers(a, b)


def _fit_tail(bare: Sample, threshold: float, far: float) -> StrangerTail:
    few = bare.take(np.arange(min(len(bare.people), _FACES_FOR_THE_TAIL)))
    start = float(np.clip(rise_needed(few, few, Rule(0, "given"), TAIL_RATE), -1, 1))
    pairs = accepted_pairs(few, few, Rule(start, "given"))
    above = pairs.similarity[few.people[pairs.first] != few.people[pairs.second]]
    tail = StrangerTail.guess(threshold, far)
    if len(above) >= _PAIRS_FOR_A_SLOPE:
        tail = StrangerTail(start=start, slope=float(np.clip(above.mean() - start, 0, 1)))
    return tail.model_copy(update={"reach": reach_of(few.faces.embeddings, few.people)})


def _fit_in_stages(curves: Curves, pairings: Sequence[Pairing], rate: float) -> Calibration:
    """Only pairs near their threshold shape a fit.

    So each fit is handed those that passed a rougher one, made on fewer people at ten times the
    rate. The last is made twice, in case it fell below the rough one, where it saw no pairs.
    """
    rates = [rate]
    while rates[0] < _ROUGHEST_RATE:
        rates.insert(0, 10 * rates[0])
    bare = pairings[0].first
    everyone = np.random.default_rng(0).permutation(np.unique(bare.people))
    floor: Thresholds = lambda *_: -np.inf  # noqa: E731
    for step in (*rates, rate):
        accepts = _ACCEPTS_FOR_THE_FIT if step == rate else _ACCEPTS_FOR_A_ROUGH_FIT
        share = math.sqrt(accepts / step) / len(bare.people)
        left_out = everyone[max(math.ceil(share * len(everyone)), 3) :]
        few = [
            (a.take(~np.isin(a.people, left_out)), b.take(~np.isin(b.people, left_out)))
            for *_, a, b in pairings
        ]
        base = curves.start.threshold if step == rate else bare_threshold(few[0][0], step)
        calibration = _regress(curves, few, step, base, floor, reweigh=step == rate)
        floor = partial(_lower_of, floor if step == rate else None, rule_of(calibration))
    return calibration


def _lower_of(floor: Thresholds | None, rule: Rule, a: Traits, b: Traits) -> np.ndarray:
    thresholds = rule.thresholds(a, b)
    return thresholds if floor is None else np.minimum(floor(a, b), thresholds)


def _regress(
    curves: Curves,
    pairings: Sequence[tuple[Sample, Sample]],
    rate: float,
    base: float,
    floor: Thresholds,
    reweigh: bool,
) -> Calibration:
    """Minimise a softened pinball loss. Of pairs under `floor` it needs only the mean features."""
    rule, rng = curves.flat_rule(), np.random.default_rng(0)
    means, near, excess, shares = [], [], [], []
    for a, b in (each for each in pairings if count_strangers(*each)):
        traits: tuple[Traits, Traits] = rule.traits(a.faces), rule.traits(b.faces)
        first, second = (rng.integers(len(each.people), size=4096) for each in (a, b))
        judged = rule.can_judge(a.faces)[first] & rule.can_judge(b.faces)[second]
        means.append((curves.features(*traits, first, second) * judged[:, None]).mean(0))
        tail = accepted_pairs(a, b, rule, floor)
        tail = tail.where(a.people[tail.first] != b.people[tail.second])
        near.append(curves.features(*traits, tail.first, tail.second))
        excess.append(tail.similarity - base)
        shares.append(1 / count_strangers(a, b))
    bare = pairings[0][0].faces.embeddings
    spread = (bare * np.roll(bare, len(bare) // 2, 0)).sum(1).std()
    softness = _SOFTNESS * max(float(spread), 1e-4)
    pairing = np.repeat(np.arange(len(near)), [len(each) for each in near])
    features, over_base = np.concatenate(near), np.concatenate(excess) / softness
    allowed, weights = np.sum(means, 0), np.ones(len(near))

    def loss(steps: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        over, each = over_base - features @ steps, (weights * shares / rate)[pairing]
        passing = (1 + np.tanh(over / 2)) / 2
        return (
            allowed @ steps + np.logaddexp(0, over) @ each,
            allowed - (passing * each) @ features,
            (features.T * (passing * (1 - passing) * each)) @ features,
        )

    steps = np.zeros(len(allowed))
    for _ in range(_REWEIGHINGS if reweigh else 1):
        steps = minimise(loss, steps, curves.lowest_steps / softness, 1 / softness)
        passed = np.bincount(pairing, over_base > features @ steps, len(near)) * shares / rate
        if passed.max() <= 1:
            break
        weights = np.minimum(weights * np.where(passed > 1, 1.1 * passed, 1), _MOST_WEIGHT)
    return curves.calibration(base, steps * softness)


def _too_covered(bare: Sample, covered: Sequence[Sample], rule: Rule) -> float | None:
    """The hidden share from which a face seldom matches its owner's bare photos."""
    assert rule.curves is not None
    in_bare = np.bincount(bare.people, minlength=max(each.people.max() for each in covered) + 1)
    hidden, passed = [], []
    for sample in (bare, *covered):
        assert sample.faces.cover is not None
        pairs = accepted_pairs(sample, bare, rule)
        own = pairs.first[sample.people[pairs.first] == bare.people[pairs.second]]
        tried = in_bare[sample.people] - np.isin(sample.photos, bare.photos)
        passed.append(np.bincount(own, minlength=len(tried))[tried > 0] / tried[tried > 0])
        hidden.append(rule.curves.hidden(sample.faces.cover)[tried > 0])
    if not passed[0].any():
        return None
    shares, success = np.concatenate(hidden), np.concatenate(passed)
    order = np.argsort(shares)
    last_good = np.cumsum(success[order] - _SELDOM * passed[0].mean()).argmax()
    return round(float(np.clip(shares[order][last_good], _LEAST_TOO_COVERED, 1)), 5)
