"""`msml-calibrate`: calibrating a recogniser on the user's photos, and saving it."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from msml.data.inputs import AnyInput, Inputs
from msml.errors import MSMLError
from msml.files import check_replaceable, check_writable, fold_name
from msml.images import resize
from msml.inference.decisions import Rule, wear_of
from msml.inference.embedding import examine_faces
from msml.inference.examination import Examined
from msml.inference.photos.aligner import Aligner
from msml.inference.photos.reader import Face, FaceReader
from msml.inference.recognizer import Recognizer
from msml.matching.calibration.fit import (
    BARE,
    PEOPLE_FOR_A_RISE,
    REAL_COVER,
    Condition,
    Sample,
    accepted_pairs,
    choose_conditions,
    error_rates,
    fit_calibration,
    pairings_of,
)
from msml.metrics.intervals import Rate
from msml.models.files.calibration import Calibration, describe_rate
from msml.models.files.opened import Model, OpenedModel, open_model, written_by
from msml.terminal import track

# The people to calibrate on: how many it takes, which photos, and who is filed twice.

LOWEST_FAR, HIGHEST_FAR = 1e-6, 0.1
# The rule of three: with fewer expected false accepts, seeing none would prove nothing.
_LEAST_EXPECTED_ACCEPTS = 3
_MOST_PAIRS = 20_000
_ROWS_AT_ONCE = 1024


def people_needed(far: float) -> int:
    """The fewest people whose pairs can show a false-accept rate of `far`."""
    if not LOWEST_FAR <= far <= HIGHEST_FAR:
        raise MSMLError(
            f"The false-accept rate must be from {LOWEST_FAR:g} to {HIGHEST_FAR:g}, and {far:g} "
            "is not. For 1 stranger in 1,000, give 1e-3."
        )
    return math.ceil(0.5 + math.sqrt(0.25 + 2 * _LEAST_EXPECTED_ACCEPTS / far))


def require_people(count: int, far: float, which: str = "", slack: float = 0) -> None:
    """`slack` is the share that may be missing, for those whom we left out ourselves."""
    needed = people_needed(far)
    if count >= needed * (1 - slack):
        return
    way_out = "Add people"
    if count >= people_needed(HIGHEST_FAR):
        reach = _LEAST_EXPECTED_ACCEPTS / math.comb(count, 2)
        step = 10.0 ** math.floor(math.log10(reach))
        way_out += f", or ask for a rate of {math.ceil(reach / step) * step:g} or more"
    raise MSMLError(
        f"A false-accept rate of {describe_rate(far)} needs at least {needed:,} people, and "
        f"there are {count:,}{which}. {way_out}."
    )


def draw_rows(inputs: Inputs, people: int, photos: int) -> list[list[int]]:
    """Up to so many named people, and for each the rows of up to so many of their photos."""
    rows_of = defaultdict(list)
    for row in track(range(len(inputs)), "Listing", len(inputs)):
        if person := inputs.people[row]:
            rows_of[fold_name(person).strip()].append(row)
    rng, everyone = np.random.default_rng(0), list(rows_of.values())
    # Those with a second photo first, since only they show true accepts.
    order = sorted(rng.permutation(len(everyone)), key=lambda person: len(everyone[person]) < 2)
    return [rng.permutation(everyone[person])[:photos].tolist() for person in order[:people]]


def untangle(
    embeddings: np.ndarray, people: np.ndarray, names: Sequence[str], is_bare: np.ndarray
) -> tuple[np.ndarray, np.ndarray, list[tuple[str, str]]]:
    """Mend a filing in which one person passes for two strangers, and so raises every threshold.

    Gives each photo's person anew, whether it is someone else's photo, and who was merged.
    `people` numbers them from 0, as `names` lists them. Only bare faces count as evidence.
    """
    sums = np.zeros((len(names), embeddings.shape[1]), np.float32)
    np.add.at(sums, people[is_bare], embeddings[is_bare])
    centres = sums / np.linalg.norm(sums, axis=1, keepdims=True).clip(1e-9)
    rest = sums[people] - embeddings
    to_own = (embeddings * rest).sum(1) / np.linalg.norm(rest, axis=1).clip(1e-3)
    has_others = is_bare & (np.bincount(people, is_bare)[people] > 1)

    first, second = np.random.default_rng(0).choice(people[is_bare], (2, _MOST_PAIRS))
    low, usual, high = np.quantile(
        (centres[first] * centres[second]).sum(1)[first != second], [0.16, 0.5, 0.84]
    )
    spread = (high - low) / 2
    # Far beyond strangers, and as alike as most photos of one person.
    as_own = np.quantile(to_own[has_others], 0.1) if has_others.any() else 1
    plain = np.clip(as_own, usual + 4 * spread, usual + 5 * spread)
    # `frontal/ana` and `profile/ana` need less proof.
    last_names = np.unique([name.rpartition("/")[2] for name in names], return_inverse=True)[1]

    links = []
    for start in range(0, len(names), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        needed = np.where(last_names[rows, None] == last_names, usual + 2 * spread, plain)
        links.append(np.argwhere(centres[rows] @ centres.T > needed) + np.array([start, 0]))
    one, other = np.concatenate(links).T
    merged = np.arange(len(names))
    for a, b in zip(one[one < other], other[one < other], strict=True):
        merged[merged == merged[b]] = merged[a]

    misfiled = []
    for start in range(0, len(people), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        is_other = merged[people[rows], None] != merged
        nearest = np.where(is_other, embeddings[rows] @ centres.T, -1).max(1)
        misfiled.append(nearest > np.maximum(plain, to_own[rows]))
    doubles = [(names[a], names[b]) for a, b in zip(one, other, strict=True) if a < b]
    return merged[people], np.concatenate(misfiled) & is_bare, doubles


# Calibrating a recogniser on the user's people, under drawn covers and in poor pictures.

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


# Writing a model with its calibration.

_WRITER = "msml-calibrate"


def check_output(
    model: OpenedModel,
    output: str | Path,
    overwrite: bool = False,
    backbone: str | None = None,
    trust: Sequence[str] = (),
) -> None:
    """Fail now, and not after calibrating, where `save_calibrated` would."""
    if Path(output).suffix.lower() != model.copy_suffix:
        raise MSMLError(
            f"Cannot write {output}: calibrating {model} gives a {model.copy_suffix} file, so end "
            "the name with that. msml-export converts it afterwards, and keeps the calibration."
        )

    def is_calibrated_copy(path: Path) -> bool:
        other = open_model(path, backbone=backbone, trust=trust)
        return (
            other.facts.calibration is not None
            and written_by(path) in (_WRITER, None)
            and other.has_segmentation == model.has_segmentation
            and other.facts.space == model.fed(other.facts.model_input).facts.space
        )

    check_replaceable(output, is_calibrated_copy, overwrite)
    check_writable(output)


def save_calibrated(
    model: Model,
    output: str | Path,
    calibration: Calibration,
    *,
    backbone: str | None = None,
    trust: Sequence[str] = (),
    model_input: str | None = None,
    overwrite: bool = False,
) -> None:
    """Copy `model` with `calibration`. Of an ONNX file, only the metadata changes.

    Without `overwrite`, it replaces nothing but a calibrated copy of the same model.
    """
    opened = open_model(model, backbone=backbone, trust=trust, model_input=model_input)
    facts = opened.facts.with_calibration(calibration)
    check_output(opened, output, overwrite, backbone, trust)
    opened.save(output, facts, _WRITER)
