"""Fitting a calibration: the tail of impostor scores, and its rise under occlusion and poor
quality.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

import masks
from msml.errors import MSMLError, choices_hint
from msml.inference.decisions import Rule, wear_of
from msml.inference.estimate import USUAL_RISES, usual_tail
from msml.inference.examination import Examined
from msml.metrics.intervals import Rate, resampled_rate
from msml.metrics.roc import ImpostorScores
from msml.models.files.calibration import (
    COVERS,
    TAIL_RATE,
    Calibration,
    CoverRise,
    ImpostorTail,
    Strangers,
    as_numbers,
    spread_of,
)

# The covers and the faults of a picture that a calibration draws on people's faces.

BARE = "bare"
REAL_COVER = "real cover"
"""The photos that came covered."""
LARGE_BLOCK = "large block"


class Condition(NamedTuple):
    """Something that is done to a face."""

    apply: Callable[[np.ndarray, np.random.Generator], np.ndarray]
    is_cover: bool


def _cover(kind: str, **options: object) -> Condition:
    occlude = masks.occluder(kind, **options)
    return Condition(lambda face, rng: occlude(face, rng)[0], True)


def _block(least: float, most: float, face: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return masks.occluder("block", share=rng.uniform(least, most))(face, rng)[0]


def _blur(face: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return cv2.GaussianBlur(face, (0, 0), rng.uniform(1.5, 3) * len(face) / 112)


def _motion(face: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return cv2.blur(face, (max(2, round(rng.uniform(7, 15) * len(face) / 112)), 1))


def _small(face: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A distant face in a compressed frame."""
    side = int(rng.integers(16, 33))
    small = cv2.resize(face, (side, side), interpolation=cv2.INTER_AREA)
    jpeg = cv2.imencode(".jpg", small, [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(30, 90))])[1]
    return cv2.resize(cv2.imdecode(jpeg, cv2.IMREAD_COLOR), face.shape[:2])  # type: ignore[arg-type]


def _compressed(face: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    jpeg = cv2.imencode(".jpg", face, [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(3, 10))])[1]
    return np.asarray(cv2.imdecode(jpeg, cv2.IMREAD_COLOR))


def _noise(face: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    noisy = face + rng.normal(0, rng.uniform(18, 40) * len(face) / 112, face.shape)
    return noisy.clip(0, 255).astype(np.uint8)


def _faint(face: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    contrast = rng.uniform(0.12, 0.3)
    return (face * contrast + rng.uniform(0, 140)).astype(np.uint8)


_KINDS = ("surgical_mask", "glasses", "scarf", "hand", "object", "worn_mask", "sunglasses", "worn")
CONDITIONS = {
    **{kind: _cover(kind) for kind in _KINDS},
    "shapes": _cover("mix", weights={"rectangle": 1, "ellipse": 1, "polygon": 1}),
    "block": Condition(partial(_block, 0.2, 0.4), True),
    LARGE_BLOCK: Condition(partial(_block, 0.4, 0.8), True),
    "blur": Condition(_blur, False),
    "motion": Condition(_motion, False),
    "few pixels": Condition(_small, False),
    "compression": Condition(_compressed, False),
    "noise": Condition(_noise, False),
    "faint": Condition(_faint, False),
}


def is_cover(name: str) -> bool:
    return name != BARE and (name not in CONDITIONS or CONDITIONS[name].is_cover)


def choose_conditions(
    without: Iterable[str] = (), cutouts: str | Path | None = None
) -> dict[str, Condition]:
    conditions = dict(CONDITIONS)
    choices = [name for name, each in CONDITIONS.items() if each.is_cover and name != LARGE_BLOCK]
    for name in [without] if isinstance(without, str) else without:
        if name not in choices:
            raise MSMLError(f"Cannot leave out '{name}'. {choices_hint(name, choices)}")
        conditions.pop(name, None)
    if cutouts is not None:
        try:
            conditions["cutouts"] = _cover("cutouts", folder=cutouts)
        except ValueError as error:
            raise MSMLError(str(error)) from None
    return conditions


# All pairs between two samples of faces, and error rates that respect who is in them.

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
    margins = ImpostorScores(rate, count_strangers(a, b))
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


# Fitting a calibration to samples of faces: the tail of bare strangers, and what raises it.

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
        tail=ImpostorTail(start=0, slope=0),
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
        tail = ImpostorTail(start=start, slope=known.slope)
    # These faces are part of the mean, and so closer to it than new ones will be.
    own_part = max(float(mean @ mean) - usual, 0)
    strangers = changed(
        margin=strangers.margin + lacking + own_part,
        tail=ImpostorTail(start=min(tail.start + own_part, 1), slope=tail.slope),
    )
    calibration = strangers.as_calibration(usual, far, len(np.unique(bare.people)))
    alike = (a for name, count, a, _ in pairings if count == 2 and is_cover(name))
    under_cover = [rise_needed(each, each, Rule(0, "given"), far) for each in alike]
    plain = Rule(calibration.threshold, "given")
    calibration.threshold_under_cover = min(max([calibration.threshold, *under_cover]), 1)
    calibration.far_under_cover = max(false_accepts(a, b, plain) for *_, a, b in pairings)
    return calibration


def _fit_tail(sample: Sample, rule: Rule) -> ImpostorTail:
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
    return ImpostorTail(start=min(max(start, -1), 1), slope=slope)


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
