"""Calibrating a recogniser on the user's people, under drawn covers and in poor pictures."""

import logging
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from msml.data.inputs import AnyInput
from msml.errors import MSMLError
from msml.images import resize
from msml.inference.decisions import Rule, wear_of
from msml.inference.examining import Examined
from msml.inference.input_embedding import examine_faces
from msml.inference.photos.aligner import Aligner
from msml.inference.photos.reader import Face, FaceReader
from msml.inference.recognizer import Recognizer
from msml.matching.calibration.conditions import BARE, REAL_COVER, Condition, choose_conditions
from msml.matching.calibration.fitting import PEOPLE_FOR_A_RISE, fit_calibration, pairings_of
from msml.matching.calibration.pairs import Sample, accepted_pairs, error_rates
from msml.matching.calibration.people import (
    draw_rows,
    people_needed,
    require_people,
    untangle,
)
from msml.metrics.intervals import Rate
from msml.models.files.calibration import Calibration
from msml.progress import track

logger = logging.getLogger(__name__)

# Of one person: the photos to read, to keep bare, and to put under each condition.
_PHOTOS_READ, _PHOTOS_KEPT, _PHOTOS_CHANGED = 8, 4, 2
_ACCEPTS_IN_A_CONDITION, _FACES_IN_A_CONDITION = 30, 100
_USUAL_PEOPLE, _USUAL_PHOTOS = 300, 1000
_LARGEST_KEPT = 112
# Of the people that a rate needs, the share that our own leaving out may cost.
_SLACK = 0.1
_UNCALIBRATED = Rule(None, None)


class ConditionRates(NamedTuple):
    """One row of a calibration's report."""

    condition: str
    faces_covered: int
    """How many of a pair's two faces are under the condition."""
    false_accepts: Rate
    true_accepts: Rate | None
    too_covered: float | None
    """The share of this condition's faces that are called so."""
    too_poor: float


@dataclass(frozen=True)
class CalibrationReport:
    """A calibration, and how it does on the people that it was fitted to."""

    calibration: Calibration
    faces: int
    conditions: list[ConditionRates]
    merged: list[tuple[str, str]]
    """Names that were taken for one person."""
    left_out: list[str]
    """For each image that was not used, why."""


def calibrate(
    model: Recognizer,
    people: AnyInput,
    far: float = 1e-3,
    *,
    without: Iterable[str] = (),
    cutouts: str | Path | None = None,
    aligner: Aligner | FaceReader | None = None,
    limit: int | None = None,
) -> CalibrationReport:
    """Fit thresholds that let in a share `far` of strangers. The model is left as it is.

    `people` is any photos of many people, of whom `limit` are drawn. A folder for each, or a record
    set's labels, add the rates of true accepts.
    `without` names covers to leave out, and `cutouts` adds a folder of your own.
    """
    needed, conditions = people_needed(far), choose_conditions(without, cutouts)
    if limit is not None and limit < needed:
        raise MSMLError(f"That rate needs {needed:,} people, and the limit is {limit:,}. Raise it.")
    faces, seen, left_out = _read(model, people, FaceReader.of(aligner), far, limit)
    is_labelled = bool(faces[0].person)
    labels = [face.person or str(row) for row, face in enumerate(faces)]
    names, filed = np.unique(labels, return_inverse=True)
    is_covered = wear_of(seen).sum(1) > 0
    # Cover that is found on most faces is likelier a mistake than real.
    if len(set(filed[~is_covered])) < (1 - _SLACK) * needed:
        is_covered[:] = False
    evidence = ~is_covered if is_labelled else np.ones_like(is_covered)
    owners, misfiled, merged = untangle(seen.embeddings, filed, names.tolist(), evidence)
    left_out += [f"{faces[row].path} shows someone else." for row in np.flatnonzero(misfiled)]
    wearers = len(set(owners[is_covered]))
    if wearers < PEOPLE_FOR_A_RISE:  # One chance likeness among so few would set every threshold.
        left_out += [
            f"{faces[row].path} is covered. Real cover is not judged, since that takes "
            f"{PEOPLE_FOR_A_RISE} people in it, and not {wearers}."
            for row in np.flatnonzero(is_covered)
        ]
    if merged := merged if is_labelled else []:
        logger.warning(
            "Taking %d pair(s) of names for one person, as %s and %s.", len(merged), *merged[0]
        )
    if left_out:
        logger.warning("Leaving out %d file(s). The first: %s", len(left_out), left_out[0])

    given = Sample(seen, owners, np.arange(len(faces)))
    bare = _few_of_each(given.take(~is_covered & ~misfiled), _PHOTOS_KEPT)
    require_people(len(set(bare.people)), far, " different ones with a usable photo", slack=_SLACK)
    some = _few_of_each(bare, _PHOTOS_CHANGED if is_labelled else 1)
    wanted = max(math.ceil(math.sqrt(_ACCEPTS_IN_A_CONDITION / far)), _FACES_IN_A_CONDITION)
    drawn = np.random.default_rng(0).permutation(len(names))[some.people]
    some = some.take(np.argsort(drawn, kind="stable")[: wanted * (1 + is_labelled)])
    samples = {BARE: bare, **_under_conditions(model, faces, some, conditions)}
    if wearers >= PEOPLE_FOR_A_RISE:
        samples[REAL_COVER] = given.take(is_covered)

    estimate = model.estimated_rule()
    calibration = fit_calibration(samples, far, estimate.strangers if estimate else None)
    calibration.space = model.space
    count = sum(len(samples[name].people) for name in (BARE, REAL_COVER) if name in samples)
    rows = list(_measure(samples, Rule(calibration.threshold, "calibrated", calibration)))
    if not is_labelled:  # The faces that were taken for one person are the easy ones.
        rows = [row._replace(true_accepts=None) for row in rows]
    if calibration.threshold >= 1 or ((own := rows[0].true_accepts) and not own.value):
        logger.warning(
            f"No two photos of one person pass the threshold of {calibration.threshold:.3f}, so "
            "nobody will be named: this model does not tell these people apart at that rate. "
            "Raise --far, look for people who are filed twice, or use a stronger model."
        )
    return CalibrationReport(calibration, count, rows, merged, left_out)


def _read(
    model: Recognizer, people: AnyInput, reader: FaceReader, far: float, limit: int | None
) -> tuple[list[Face], Examined, list[str]]:
    """A draw of the faces that can be judged, and why the others cannot.

    Folders that are too few to be the people are no labels, and their faces get no `person`.
    """
    inputs, needed = reader.open(people), people_needed(far)
    drawn = draw_rows(inputs, limit or max(_USUAL_PEOPLE, 2 * needed), _PHOTOS_READ)
    rows = [row for own in drawn for row in own]
    if not (is_labelled := len(drawn) >= needed):
        require_people(len(inputs), far, " photos")
        order = np.random.default_rng(0).permutation(len(inputs))
        rows = order[: limit or max(_USUAL_PHOTOS, 2 * needed)].tolist()
    reading = reader.read(inputs, model.crop_sizes, sorted(rows))
    faces, parts, left_out = [], [], []
    for step, seen in examine_faces(model, reading):
        reasons = _UNCALIBRATED.reasons(seen)
        left_out += [
            f"{face.path} is {why}." for face, why in zip(step, reasons, strict=True) if why
        ]
        usable = [row for row, why in enumerate(reasons) if not why]
        parts.append(seen.take(usable))
        side = max(model.face_size, _LARGEST_KEPT)
        for face in (step[row] for row in usable):
            image = resize(face.image, min(len(face.image), side))
            faces.append(face._replace(image=image, person=face.person if is_labelled else ""))
    left_out += [each.reason for each in reading.left_out]
    which = f" with a usable photo. {left_out[0].removesuffix('.')}" if left_out else ""
    require_people(len({face.person or face.name for face in faces}), far, which, slack=_SLACK)
    return faces, Examined.join(parts), left_out


def _few_of_each(sample: Sample, photos: int) -> Sample:
    order = np.argsort(sample.people, kind="stable")
    in_order = sample.people[order]
    place = np.arange(len(order)) - np.searchsorted(in_order, in_order)
    return sample.take(np.sort(order[place < photos]))


def _under_conditions(
    model: Recognizer, faces: Sequence[Face], source: Sample, conditions: Mapping[str, Condition]
) -> dict[str, Sample]:
    """What a condition draws follows from its name and the face's number."""
    samples = {}
    for name in track(conditions, "Covering and embedding", len(conditions)):
        apply = conditions[name].apply
        changed = (
            faces[photo]._replace(
                image=apply(faces[photo].image, np.random.default_rng([photo, *name.encode()]))
            )
            for photo in source.photos.tolist()
        )
        seen = Examined.join(each for _, each in examine_faces(model, changed))
        samples[name] = source._replace(faces=seen)
    return samples


def _measure(samples: Mapping[str, Sample], rule: Rule) -> Iterator[ConditionRates]:
    for name, affected, a, b in pairings_of(samples):
        too_covered = rule.too_covered(a.faces)
        yield ConditionRates(
            name,
            affected,
            *error_rates(accepted_pairs(a, b, rule), a, b),
            None if too_covered is None else float(too_covered.mean()),
            float(rule.too_poor(a.faces).mean()),
        )
