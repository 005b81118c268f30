"""Fitting an `ImpostorModel` to faces that are bare, occluded and degraded.

A *condition* is one such treatment of the faces. `fit_calibration` has the steps.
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
from msml.inference.decisions import Rule, occlusion_types
from msml.inference.estimate import RISE_WHEN_OCCLUDED, usual_tail
from msml.inference.examination import Examination
from msml.metrics.intervals import Rate, resampled_rate
from msml.metrics.roc import ImpostorScores
from msml.metrics.similarity import similarity_blocks
from msml.models.files.calibration import (
    COVERS,
    TAIL_FAR,
    Calibration,
    CoverRise,
    ImpostorModel,
    ImpostorTail,
    as_numbers,
)

BARE, REAL_COVER, LARGE_BLOCK = "bare", "real cover", "large block"
PEOPLE_FOR_A_RISE = 25
Treatment = Callable[[np.ndarray, np.random.Generator], np.ndarray]

_KINDS = ("surgical_mask", "glasses", "scarf", "hand", "object", "worn_mask", "sunglasses", "worn")
_PAIRS_IN_A_TAIL, _WIDEST_TAIL, _SPAN_OF_A_SLOPE, _FACES_FOR_THE_SPREAD = 100, 0.3, 5, 2000
# A normal distribution has this share of its values so many σ above its mean.
_HIGH_SHARE, _HIGH_SIGMAS = 0.02, 2.054
# The grids to search: the rise for poor faces in σ, and the squared norm of `CoverRise.direction`.
_RISES_WHEN_POOR, _GAINS = (1.5, 2, 2.5, 3, 3.5), (0, 0.5, 1, 1.5, 2, 3)
# Multiples of the FAR. A condition may reach the first, as the worst of many does by chance.
# Beyond the second, every threshold is raised.
_SLACK, _WORST = 1.5, 2
# In σ: the part of a heavy tail that a search corrects itself, by its cohort normalisation.
_TAIL_LEFT_TO_SEARCH = 0.35
_PAIRS_AT_ONCE, _RESAMPLES = 1 << 21, 400


class LabelledFaces(NamedTuple):
    """Faces under one condition, with the number of each one's person and source photo."""

    faces: Examination
    people: np.ndarray
    photos: np.ndarray

    def take(self, rows: np.ndarray) -> "LabelledFaces":
        return LabelledFaces(self.faces.take(rows), self.people[rows], self.photos[rows])


def fit_calibration(
    sets: Mapping[str, LabelledFaces], far: float, estimate: ImpostorModel | None = None
) -> Calibration:
    """The terms of `Rule`'s formula that keep `far` under each condition of `sets`.

    Few sets hold children, so the rise for young faces is the `estimate`'s.
    """
    # 1. The cohort, and the σ of bare impostor scores as their highest suggest it.
    bare, pairings = sets[BARE], pairings_of(sets)
    few = bare.take(np.arange(min(len(bare.people), _FACES_FOR_THE_SPREAD)))
    scores = (few.faces.embeddings @ few.faces.embeddings.T)[few.people[:, None] != few.people]
    mean, usual = bare.faces.embeddings.mean(0), float(scores.mean())
    high = np.quantile(scores, 1 - _HIGH_SHARE)
    spread = float(np.clip((high - scores.mean()) / _HIGH_SIGMAS, 0, 1))
    # The estimate's tail is in its own σ, which a set of photos may fall short of.
    spread = max(spread, estimate.spread if estimate else 0)
    young, flat = estimate.young if estimate else (), ImpostorTail(start=0, slope=0)
    model = ImpostorModel(
        mean=as_numbers(mean), spread=spread, margin=0, tail=flat, poor=0, covers={}, young=young
    )

    # 2. The margin, from the tail of bare impostors. Then the least rises that keep the FAR.
    model.tail = _fit_tail(bare, _rule_of(model, far))
    model.margin = model.tail.threshold(far)
    occluded = [each for name, each in sets.items() if is_occlusion(name)]
    model.covers = {kind: _fit_cover(kind, occluded, model, far) for kind in COVERS}
    degraded = [each for name, each in sets.items() if name in _DEGRADATIONS]
    for rise in _RISES_WHEN_POOR:
        model.poor = rise * spread
        rule = _rule_of(model, far)
        if all(_false_accepts(each, each, rule) <= _SLACK * far for each in degraded):
            break

    # 3. More margin if a condition is still far over the FAR, and the tail for a search.
    needs = (_offset(a, b, rule, _WORST * far) for name, _, a, b in pairings if name != LARGE_BLOCK)
    lacking, tail = max(0, *needs), model.tail
    if estimate:  # It behaves like the recognisers that `usual_tail` was measured on.
        known = usual_tail(spread)
        start = max(known.start, tail.start - _TAIL_LEFT_TO_SEARCH * spread)
        tail = ImpostorTail(start=start, slope=known.slope)
        model.probe_offsets = estimate.probe_offsets
    # These faces are part of the mean, and so closer to it than new ones will be.
    self_bias = max(float(mean @ mean) - usual, 0)
    model.margin = model.margin + lacking + self_bias
    model.tail = ImpostorTail(start=min(tail.start + self_bias, 1), slope=tail.slope)

    # 4. Plain thresholds, for programs that take one cosine.
    calibration = model.as_calibration(usual, far, len(np.unique(bare.people)))
    alike = (a for name, count, a, _ in pairings if count == 2 and is_occlusion(name))
    under_cover = [_offset(each, each, Rule(0, "given"), far) for each in alike]
    plain = Rule(calibration.threshold, "given")
    calibration.threshold_under_cover = min(max([calibration.threshold, *under_cover]), 1)
    calibration.far_under_cover = max(_false_accepts(a, b, plain) for *_, a, b in pairings)
    return calibration


def _rule_of(model: ImpostorModel, far: float) -> Rule:
    return Rule(0, "calibrated", model.as_calibration(0, far, people=2))


def _fit_tail(faces: LabelledFaces, rule: Rule) -> ImpostorTail:
    """The tail of impostor scores above `rule`'s thresholds.

    It goes through two quantiles with many pairs above them, so that neither chance nor a few
    people who come twice move it much.
    """
    assert rule.far is not None
    enough = 2 * _PAIRS_IN_A_TAIL / _count_impostors(faces, faces)
    far = max(min(max(10 * rule.far, enough), _WIDEST_TAIL), rule.far)
    low, high = (_offset(faces, faces, rule, each) for each in (far, far / _SPAN_OF_A_SLOPE))
    slope = min((high - low) / math.log(_SPAN_OF_A_SLOPE), 1)
    start = low + slope * math.log(far / TAIL_FAR)
    return ImpostorTail(start=min(max(start, -1), 1), slope=slope)


def _fit_cover(
    kind: str, occluded: Sequence[LabelledFaces], model: ImpostorModel, far: float
) -> CoverRise:
    """The least rise that keeps the FAR under each condition whose faces seem to wear `kind`."""
    # Real masks and sunglasses are more alike than the drawn ones, which so get no slack.
    rule, groups, rate = _rule_of(model, far), [], far * (_SLACK if kind == "other" else 1)
    for each in occluded:
        wearing = occlusion_types(each.faces)[:, COVERS.index(kind)] > 0
        group = each.take(wearing & rule.usable(each.faces))
        if len(set(group.people)) >= PEOPLE_FOR_A_RISE:
            groups.append(group)
    if not groups:
        return CoverRise(level=RISE_WHEN_OCCLUDED[kind] * model.spread)
    shifts = np.array([each.faces.embeddings.mean(0) for each in groups]) - model.mean
    direction = np.linalg.norm(shifts, axis=1) @ shifts  # The largest shifts count most.
    direction /= max(np.linalg.norm(direction), 1e-9)
    typical = np.mean([(each.faces.embeddings @ direction).clip(0).mean() ** 2 for each in groups])
    tried = []
    for gain in _GAINS:
        rise = CoverRise(level=0, direction=as_numbers(direction * gain**0.5) if gain else ())
        rule = _rule_of(model.model_copy(update={"covers": {kind: rise}}), far)
        needs = [_fit_tail(each, rule).threshold(rate) for each in groups]
        needs += [_offset(each, each, rule, _WORST * far) for each in groups]
        rise.level = float(np.clip(max(needs), 0, 2))
        tried.append((rise.level + gain * typical, rise))
    return min(tried, key=lambda each: each[0])[1]


# All pairs between two sets of faces.


def pairings_of(
    sets: Mapping[str, LabelledFaces],
) -> list[tuple[str, int, LabelledFaces, LabelledFaces]]:
    """Each condition, how many of a pair's faces are under it, and the two sides of those pairs."""
    both = [(name, 2 * (name != BARE), each, each) for name, each in sets.items()]
    one = [(name, 1, each, sets[BARE]) for name, each in sets.items() if is_occlusion(name)]
    return [each for each in both + one if _count_impostors(*each[2:])]


def accepted_pairs(a: LabelledFaces, b: LabelledFaces, rule: Rule) -> np.ndarray:
    """The rows (2, K) in `a` and `b` of the pairs of two different photos that `rule` accepts."""
    blocks = [np.argwhere(by > 0) + np.array([rows.start, 0]) for rows, by in _above(a, b, rule)]
    pairs = np.concatenate([np.empty((0, 2), int), *blocks]).T
    return pairs[:, a.photos[pairs[0]] != b.photos[pairs[1]]]


def error_rates(
    accepted: np.ndarray, a: LabelledFaces, b: LabelledFaces
) -> tuple[Rate, Rate | None]:
    """The FAR and the TAR of `accepted_pairs`; the TAR is None if nobody has two photos.

    Pairs share faces, and look-alikes match in all their photos, so the intervals are
    bootstrapped over people and not pairs.
    """
    in_a, in_b = _photos_of_each(a, b)
    count = len(in_a)
    draws = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), _RESAMPLES)
    times = np.vstack([np.ones(count), draws])  # The first row is the sample itself.
    first, second = a.people[accepted[0]], b.people[accepted[1]]
    same = first == second

    codes, hits = np.unique(first[~same] * count + second[~same], return_counts=True)
    one, other = np.divmod(codes, count)
    false = np.array([(row[one] * row[other]) @ hits for row in times])
    impostors = (times @ in_a) * (times @ in_b) - times**2 @ (in_a * in_b)
    people_pairs = np.count_nonzero(in_a) * (np.count_nonzero(in_b) - 1) // 2
    far = resampled_rate(false, impostors, max(int(people_pairs), 1))
    genuine = in_a * in_b - np.bincount(a.people[np.isin(a.photos, b.photos)], minlength=count)
    if not genuine.any():
        return far, None
    true = times @ np.bincount(first[same], minlength=count)
    return far, resampled_rate(true, times @ genuine, int(np.count_nonzero(genuine)))


def _false_accepts(a: LabelledFaces, b: LabelledFaces, rule: Rule) -> float:
    first, second = accepted_pairs(a, b, rule)
    return int((a.people[first] != b.people[second]).sum()) / max(_count_impostors(a, b), 1)


def _offset(a: LabelledFaces, b: LabelledFaces, rule: Rule, far: float) -> float:
    """What to add to all of `rule`'s thresholds, so that these pairs have that FAR."""
    scores = ImpostorScores(far, _count_impostors(a, b))
    for rows, above in _above(a, b, rule):
        scores.add(above[a.people[rows, None] != b.people])
    return scores.threshold(far)


def _above(a: LabelledFaces, b: LabelledFaces, rule: Rule) -> Iterator[tuple[slice, np.ndarray]]:
    """A few rows of `a` at a time, and how far each pair is above its threshold; -2 if refused."""
    traits, others = rule.traits(a.faces), rule.traits(b.faces)
    usable, others_usable = rule.usable(a.faces), rule.usable(b.faces)
    size = max(1, _PAIRS_AT_ONCE // max(len(b.people), 1))
    for rows, similarity in similarity_blocks(traits.embeddings, others.embeddings, size):
        above = similarity - rule.thresholds(traits.take(rows), others)
        yield rows, np.where(usable[rows, None] & others_usable, above, -2)


def _count_impostors(a: LabelledFaces, b: LabelledFaces) -> int:
    in_a, in_b = _photos_of_each(a, b)
    return len(a.people) * len(b.people) - int(in_a @ in_b)


def _photos_of_each(a: LabelledFaces, b: LabelledFaces) -> tuple[np.ndarray, np.ndarray]:
    count = max(a.people.max(initial=0), b.people.max(initial=0)) + 1
    return np.bincount(a.people, minlength=count), np.bincount(b.people, minlength=count)


# The conditions.


def choose_conditions(without: Iterable[str], cutouts: str | Path | None) -> dict[str, Treatment]:
    """The occlusions and degradations to apply, by name."""
    optional = {kind: _occlusion(kind) for kind in _KINDS}
    optional["shapes"] = _occlusion("mix", weights={"rectangle": 1, "ellipse": 1, "polygon": 1})
    optional["block"] = partial(_block, 0.2, 0.4)
    conditions = optional | {LARGE_BLOCK: partial(_block, 0.4, 0.8)} | _DEGRADATIONS
    for name in [without] if isinstance(without, str) else without:
        if name not in optional:
            raise MSMLError(f"Cannot leave out '{name}'. {choices_hint(name, list(optional))}")
        conditions.pop(name, None)
    if cutouts is not None:
        try:
            conditions["cutouts"] = _occlusion("cutouts", folder=cutouts)
        except ValueError as error:
            raise MSMLError(str(error)) from None
    return conditions


def is_occlusion(condition: str) -> bool:
    return condition != BARE and condition not in _DEGRADATIONS


def _occlusion(kind: str, **options: object) -> Treatment:
    occlude = masks.occluder(kind, **options)
    return lambda face, rng: occlude(face, rng)[0]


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


_DEGRADATIONS: dict[str, Treatment] = {
    "blur": _blur,
    "motion": _motion,
    "few pixels": _small,
    "compression": _compressed,
    "noise": _noise,
    "faint": _faint,
}
