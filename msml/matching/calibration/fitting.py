"""Fitting a calibration to samples of faces: the tail of bare strangers, and what raises it."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from msml.inference.decisions import Rule, wear_of
from msml.inference.estimate import USUAL_RISES, usual_tail
from msml.matching.calibration.conditions import BARE, LARGE_BLOCK, is_cover
from msml.matching.calibration.pairs import Sample, count_strangers, false_accepts, rise_needed
from msml.models.files.calibration import (
    COVERS,
    TAIL_RATE,
    Calibration,
    CoverRise,
    Strangers,
    StrangerTail,
    as_numbers,
    spread_of,
)

PEOPLE_FOR_A_RISE = 25
_PAIRS_IN_A_TAIL, _WIDEST_TAIL, _SPAN_OF_A_SLOPE, _FACES_FOR_THE_SPREAD = 100, 0.3, 5, 2000
# What is tried: in spreads for poor faces, and as factors for the likeness of two covers.
_RISES_WHEN_POOR, _GAINS = (1.5, 2, 2.5, 3, 3.5), (0, 0.5, 1, 1.5, 2, 3)
# The worst of many rows is over the rate by chance alone, so it may be by the first factor. Beyond
# the second, every threshold rises.
_SLACK, _WORST_ROW = 1.5, 2
# In spreads: as much of a heavy tail as a search makes up for, from the gallery itself.
_MADE_UP_FOR = 0.5


def pairings_of(samples: Mapping[str, Sample]) -> list[tuple[str, int, Sample, Sample]]:
    """Each condition, how many of a pair's faces are under it, and the two sides of those pairs."""
    bare = samples[BARE]
    both = [(name, 2 * (name != BARE), each, each) for name, each in samples.items()]
    one = [(name, 1, each, bare) for name, each in samples.items() if is_cover(name)]
    return [each for each in both + one if count_strangers(*each[2:])]


def rule_of(strangers: Strangers, far: float) -> Rule:
    return Rule(0, "calibrated", strangers.as_calibration(0, far, people=2))


def fit_calibration(
    samples: Mapping[str, Sample], far: float, estimate: Strangers | None = None
) -> Calibration:
    """From `samples`, BARE among them. Few hold children, so `estimate` says how to tell those."""
    bare, pairings = samples[BARE], pairings_of(samples)
    few = bare.take(np.arange(min(len(bare.people), _FACES_FOR_THE_SPREAD)))
    pairs = (few.faces.embeddings @ few.faces.embeddings.T)[few.people[:, None] != few.people]
    mean, usual, spread = bare.faces.embeddings.mean(0), float(pairs.mean()), spread_of(pairs)
    # The estimate's tail is in its own spread, which a set of photos may fall short of.
    spread = max(spread, estimate.spread if estimate else 0)
    strangers = Strangers(
        mean=as_numbers(mean),
        spread=spread,
        margin=0,
        tail=StrangerTail(start=0, slope=0),
        poor=0,
        covers={},
        young=estimate.young if estimate else (),
    )

    def changed(**values: object) -> Strangers:
        return strangers.model_copy(update=values)

    tail = _fit_tail(bare, rule_of(strangers, far))
    strangers = changed(tail=tail, margin=tail.threshold(far))
    covered = [each for name, each in samples.items() if is_cover(name)]
    strangers = changed(covers={kind: _fit_cover(kind, covered, strangers, far) for kind in COVERS})
    spoiled = [each for name, each in samples.items() if name != BARE and not is_cover(name)]
    for rise in _RISES_WHEN_POOR:
        strangers = changed(poor=rise * spread)
        rule = rule_of(strangers, far)
        if all(false_accepts(each, each, rule) <= _SLACK * far for each in spoiled):
            break

    usual_rows = (each for each in pairings if each[0] != LARGE_BLOCK)
    lacking = max(0, *(rise_needed(a, b, rule, _WORST_ROW * far) for *_, a, b in usual_rows))
    if estimate:  # The model is of the kind whose tail in a search we know.
        known = usual_tail(spread)
        start = max(known.start, tail.start - _MADE_UP_FOR * spread)
        tail = StrangerTail(start=start, slope=known.slope)
    # These faces are part of the mean, and so closer to it than new ones will be.
    own_part = max(float(mean @ mean) - usual, 0)
    strangers = changed(
        margin=strangers.margin + lacking + own_part,
        tail=StrangerTail(start=min(tail.start + own_part, 1), slope=tail.slope),
    )
    calibration = strangers.as_calibration(usual, far, len(np.unique(bare.people)))
    alike = (a for name, count, a, _ in pairings if count == 2 and is_cover(name))
    under_cover = [rise_needed(each, each, Rule(0, "given"), far) for each in alike]
    plain = Rule(calibration.threshold, "given")
    calibration.threshold_under_cover = min(max([calibration.threshold, *under_cover]), 1)
    calibration.far_under_cover = max(false_accepts(a, b, plain) for *_, a, b in pairings)
    return calibration


def _fit_tail(sample: Sample, rule: Rule) -> StrangerTail:
    """Of strangers' similarities above `rule`'s thresholds.

    It goes through two quantiles with many pairs above them, so that neither chance nor a few
    people who come twice move it much.
    """
    assert rule.far is not None
    enough = 2 * _PAIRS_IN_A_TAIL / count_strangers(sample, sample)
    rate = max(min(max(10 * rule.far, enough), _WIDEST_TAIL), rule.far)
    low, high = (rise_needed(sample, sample, rule, r) for r in (rate, rate / _SPAN_OF_A_SLOPE))
    slope = min((high - low) / math.log(_SPAN_OF_A_SLOPE), 1)
    start = low + slope * math.log(rate / TAIL_RATE)
    return StrangerTail(start=min(max(start, -1), 1), slope=slope)


def _fit_cover(kind: str, covered: Sequence[Sample], strangers: Strangers, far: float) -> CoverRise:
    """The rise that keeps the rate under each condition that looks like `kind`, and is least."""
    # Real masks and sunglasses are more alike than the drawn ones, which so get no slack.
    rule, groups, rate = rule_of(strangers, far), [], far * (_SLACK if kind == "other" else 1)
    for sample in covered:
        wearing = wear_of(sample.faces)[:, COVERS.index(kind)] > 0
        group = sample.take(wearing & rule.can_judge(sample.faces))
        if len(set(group.people)) >= PEOPLE_FOR_A_RISE:
            groups.append(group)
    if not groups:
        return CoverRise(level=USUAL_RISES[kind] * strangers.spread)
    centres = np.array([each.faces.embeddings.mean(0) for each in groups]) - strangers.mean
    # The conditions that move faces furthest count most.
    direction = np.linalg.norm(centres, axis=1) @ centres
    direction /= max(np.linalg.norm(direction), 1e-9)
    typical = np.mean([(each.faces.embeddings @ direction).clip(0).mean() ** 2 for each in groups])
    tried = []
    for gain in _GAINS:
        rise = CoverRise(level=0, direction=as_numbers(direction * gain**0.5) if gain else ())
        rule = rule_of(strangers.model_copy(update={"covers": {kind: rise}}), far)
        needs = [_fit_tail(each, rule).threshold(rate) for each in groups]
        needs += [rise_needed(each, each, rule, _WORST_ROW * far) for each in groups]
        level = float(np.clip(max(needs), 0, 2))
        tried.append((level + gain * typical, rise.model_copy(update={"level": level})))
    return min(tried, key=lambda each: each[0])[1]
