"""`msml-calibrate`: calibrating a recogniser on the user's photos, and saving it."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from msml.data.inputs import AnyInput, Inputs
from msml.errors import MSMLError
from msml.files import check_replaceable, check_writable, fold_name
from msml.images import resize
from msml.inference.decisions import Rule, occlusion_types
from msml.inference.embedding import examine_faces
from msml.inference.examination import Examination
from msml.inference.photos.aligner import Aligner
from msml.inference.photos.reader import Face, FaceReader
from msml.inference.recognizer import Recognizer
from msml.matching.calibration import fit
from msml.metrics.intervals import Rate
from msml.metrics.similarity import similarity_blocks
from msml.models.files.calibration import USUAL_FAR, Calibration, describe_rate
from msml.models.files.opened import Model, OpenedModel, open_model, written_by
from msml.terminal import track

logger = logging.getLogger(__name__)

_LOWEST_FAR, _HIGHEST_FAR = 1e-6, 0.1
# The rule of three: with fewer expected false accepts, seeing none would prove nothing.
_LEAST_EXPECTED_ACCEPTS = 3
# Of one person: the photos to read, to keep bare, and to put under each condition.
_PHOTOS_READ, _PHOTOS_KEPT, _PHOTOS_CHANGED = 8, 4, 2
_ACCEPTS_IN_A_CONDITION, _FACES_IN_A_CONDITION = 30, 100
_USUAL_PEOPLE, _USUAL_PHOTOS, _LARGEST_KEPT = 300, 1000, 112
# Of the people that a FAR needs, the share that may be lost to unusable or misfiled photos.
_SLACK = 0.1
_MOST_PAIRS, _ROWS_AT_ONCE = 20_000, 1024
_WRITER = "msml-calibrate"


class ConditionRates(NamedTuple):
    """The FAR, the TAR and the refused shares under one condition."""

    condition: str
    faces_covered: int
    """How many of a pair's two faces are under the condition."""
    false_accepts: Rate
    true_accepts: Rate | None
    too_covered: float | None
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
    far: float = USUAL_FAR,
    *,
    without: Iterable[str] = (),
    cutouts: str | Path | None = None,
    aligner: Aligner | FaceReader | None = None,
    limit: int | None = None,
) -> CalibrationReport:
    """Fit thresholds that keep a FAR for bare, occluded and poor faces. The model stays as it is.

    Args:
        model: The recogniser.
        people: Photos of many people. A folder for each, or a record set's labels, add the TARs.
        far: The share of impostor pairs to accept, from 1e-6 to 0.1.
        without: The occluders to leave out.
        cutouts: A folder of RGBA pictures to draw as one more occlusion.
        aligner: How photos are aligned.
        limit: The most people to sample.

    Raises:
        MSMLError: There are too few usable people to show that FAR.
    """
    needed, conditions = people_needed(far), fit.choose_conditions(without, cutouts)
    if limit is not None and limit < needed:
        raise MSMLError(f"That rate needs {needed:,} people, and the limit is {limit:,}. Raise it.")
    faces, seen, left_out = _read(model, people, FaceReader.of(aligner), far, limit)

    # Set aside the occluded and misfiled photos, and merge the people who come twice.
    is_labelled = bool(faces[0].person)
    labels = [face.person or str(row) for row, face in enumerate(faces)]
    names, filed = np.unique(labels, return_inverse=True)
    is_covered = occlusion_types(seen).sum(1) > 0
    # Occlusion that is found on most faces is likelier a mistake than real.
    if len(set(filed[~is_covered])) < (1 - _SLACK) * needed:
        is_covered[:] = False
    evidence = ~is_covered if is_labelled else np.ones_like(is_covered)
    owners, misfiled, merged = _clean_labels(seen.embeddings, filed, names.tolist(), evidence)
    left_out += [f"{faces[row].path} shows someone else." for row in np.flatnonzero(misfiled)]
    wearers = len(set(owners[is_covered]))
    has_real_covers = wearers >= fit.PEOPLE_FOR_A_RISE
    if not has_real_covers:  # One chance likeness among so few would set every threshold.
        left_out += [
            f"{faces[row].path} is covered. Real cover is not judged, since that takes "
            f"{fit.PEOPLE_FOR_A_RISE} people in it, and not {wearers}."
            for row in np.flatnonzero(is_covered)
        ]
    if merged := merged if is_labelled else []:
        logger.warning(
            "Taking %d pair(s) of names for one person, as %s and %s.", len(merged), *merged[0]
        )
    if left_out:
        logger.warning("Leaving out %d file(s). The first: %s", len(left_out), left_out[0])

    # The bare faces, and a sample of them under each condition.
    given = fit.LabelledFaces(seen, owners, np.arange(len(faces)))
    bare = _few_of_each(given.take(~is_covered & ~misfiled), _PHOTOS_KEPT)
    _require_people(len(set(bare.people)), far, " different ones with a usable photo", slack=_SLACK)
    some = _few_of_each(bare, _PHOTOS_CHANGED if is_labelled else 1)
    wanted = max(math.ceil(math.sqrt(_ACCEPTS_IN_A_CONDITION / far)), _FACES_IN_A_CONDITION)
    drawn = np.random.default_rng(0).permutation(len(names))[some.people]
    some = some.take(np.argsort(drawn, kind="stable")[: wanted * (1 + is_labelled)])
    sets, photos = {fit.BARE: bare}, some.photos.tolist()
    for name in track(conditions, "Covering and embedding", len(conditions)):
        # A condition's random numbers follow from its name and the photo's number.
        rngs = ((faces[row], np.random.default_rng([row, *name.encode()])) for row in photos)
        changed = (face._replace(image=conditions[name](face.image, rng)) for face, rng in rngs)
        parts = (part for _, part in examine_faces(model, changed))
        sets[name] = some._replace(faces=Examination.join(parts))
    if has_real_covers:
        sets[fit.REAL_COVER] = given.take(is_covered)

    # Fit, and measure the result on the same faces.
    estimate = model.estimated_rule()
    calibration = fit.fit_calibration(sets, far, estimate.impostors if estimate else None)
    calibration.space = model.space
    rule, rows = Rule(calibration.threshold, "calibrated", calibration), []
    for name, affected, a, b in fit.pairings_of(sets):
        false, true = fit.error_rates(fit.accepted_pairs(a, b, rule), a, b)
        # Without labels, the faces that were taken for one person are the easy ones.
        true, too_covered = true if is_labelled else None, rule.too_covered(a.faces)
        covered = None if too_covered is None else float(too_covered.mean())
        poor = float(rule.too_poor(a.faces).mean())
        rows.append(ConditionRates(name, affected, false, true, covered, poor))
    if calibration.threshold >= 1 or ((own := rows[0].true_accepts) and not own.value):
        logger.warning(
            f"No two photos of one person pass the threshold of {calibration.threshold:.3f}, so "
            "nobody will be named: this model does not tell these people apart at that rate. "
            "Raise --far, look for people who are filed twice, or use a stronger model."
        )
    count = sum(len(sets[name].people) for name in (fit.BARE, fit.REAL_COVER) if name in sets)
    return CalibrationReport(calibration, count, rows, merged, left_out)


def check_calibrated_output(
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
    """Copy `model` to `output` with `calibration`. Of an ONNX file, only the metadata changes.

    `output` ends in .onnx for an ONNX model, and else in .safetensors. `backbone`, `trust` and
    `model_input` are as for `Recognizer.load`.

    Raises:
        MSMLError: The calibration is another model's, or `output` exists and is no calibrated copy
            of this model, unless `overwrite`.
    """
    opened = open_model(model, backbone=backbone, trust=trust, model_input=model_input)
    facts = opened.facts.with_calibration(calibration)
    check_calibrated_output(opened, output, overwrite, backbone, trust)
    opened.save(output, facts, _WRITER)


def _read(
    model: Recognizer, people: AnyInput, reader: FaceReader, far: float, limit: int | None
) -> tuple[list[Face], Examination, list[str]]:
    """A sample of the faces that are usable, and why the others are not.

    If there are fewer folders than the FAR needs people, they are not taken for labels.
    """
    inputs, needed = reader.open(people), people_needed(far)
    drawn = _sample_rows(inputs, limit or max(_USUAL_PEOPLE, 2 * needed))
    rows = [row for own in drawn for row in own]
    if not (is_labelled := len(drawn) >= needed):
        _require_people(len(inputs), far, " photos")
        order = np.random.default_rng(0).permutation(len(inputs))
        rows = order[: limit or max(_USUAL_PHOTOS, 2 * needed)].tolist()
    reading = reader.read(inputs, model.crop_sizes, sorted(rows))
    faces, parts, left_out = [], [], []
    for step, seen in examine_faces(model, reading):
        reasons = Rule(None, None).reasons(seen)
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
    _require_people(len({face.person or face.name for face in faces}), far, which, slack=_SLACK)
    return faces, Examination.join(parts), left_out


def _few_of_each(faces: fit.LabelledFaces, photos: int) -> fit.LabelledFaces:
    """The first `photos` faces of each person."""
    order = np.argsort(faces.people, kind="stable")
    in_order = faces.people[order]
    place = np.arange(len(order)) - np.searchsorted(in_order, in_order)
    return faces.take(np.sort(order[place < photos]))


def people_needed(far: float) -> int:
    """The fewest people whose pairs can show a false-accept rate of `far`."""
    if not _LOWEST_FAR <= far <= _HIGHEST_FAR:
        raise MSMLError(
            f"The false-accept rate must be from {_LOWEST_FAR:g} to {_HIGHEST_FAR:g}, and {far:g} "
            "is not. For 1 stranger in 1,000, give 1e-3."
        )
    return math.ceil(0.5 + math.sqrt(0.25 + 2 * _LEAST_EXPECTED_ACCEPTS / far))


def _require_people(count: int, far: float, which: str = "", slack: float = 0) -> None:
    """Refuse too few people. `slack` is the share that we may have left out ourselves."""
    needed = people_needed(far)
    if count >= needed * (1 - slack):
        return
    way_out = "Add people"
    if count >= people_needed(_HIGHEST_FAR):
        lowest = _LEAST_EXPECTED_ACCEPTS / math.comb(count, 2)
        step = 10.0 ** math.floor(math.log10(lowest))
        way_out += f", or ask for a rate of {math.ceil(lowest / step) * step:g} or more"
    raise MSMLError(
        f"A false-accept rate of {describe_rate(far)} needs at least {needed:,} people, and "
        f"there are {count:,}{which}. {way_out}."
    )


def _sample_rows(inputs: Inputs, people: int) -> list[list[int]]:
    """Up to so many named people, and for each the rows of some of their photos."""
    rows_of = defaultdict(list)
    for row in track(range(len(inputs)), "Listing", len(inputs)):
        if person := inputs.people[row]:
            rows_of[fold_name(person).strip()].append(row)
    rng, everyone = np.random.default_rng(0), list(rows_of.values())
    # Those with a second photo first, since only they show true accepts.
    order = sorted(rng.permutation(len(everyone)), key=lambda person: len(everyone[person]) < 2)
    return [rng.permutation(everyone[person])[:_PHOTOS_READ].tolist() for person in order[:people]]


def _clean_labels(
    embeddings: np.ndarray, people: np.ndarray, names: Sequence[str], is_bare: np.ndarray
) -> tuple[np.ndarray, np.ndarray, list[tuple[str, str]]]:
    """Find the wrong labels that make genuine pairs pass for impostors, and so raise thresholds.

    `people` indexes `names`, and only bare faces count as evidence. Gives each photo's person anew,
    whether it shows someone else, and the pairs of names that were merged.
    """
    sums = np.zeros((len(names), embeddings.shape[1]), np.float32)
    np.add.at(sums, people[is_bare], embeddings[is_bare])
    centroids = sums / np.linalg.norm(sums, axis=1, keepdims=True).clip(1e-9)
    rest = sums[people] - embeddings
    genuine = (embeddings * rest).sum(1) / np.linalg.norm(rest, axis=1).clip(1e-3)
    has_others = is_bare & (np.bincount(people, is_bare)[people] > 1)

    first, second = np.random.default_rng(0).choice(people[is_bare], (2, _MOST_PAIRS))
    low, usual, high = np.quantile(
        (centroids[first] * centroids[second]).sum(1)[first != second], [0.16, 0.5, 0.84]
    )
    spread = (high - low) / 2
    # The cosine that proves one person: far beyond impostors, and as high as most genuine scores.
    low_genuine = np.quantile(genuine[has_others], 0.1) if has_others.any() else 1
    sure = np.clip(low_genuine, usual + 4 * spread, usual + 5 * spread)
    # `frontal/ana` and `profile/ana` need less proof.
    last_names = np.unique([name.rpartition("/")[2] for name in names], return_inverse=True)[1]

    links = []
    for rows, similarity in similarity_blocks(centroids, centroids, _ROWS_AT_ONCE):
        needed = np.where(last_names[rows, None] == last_names, usual + 2 * spread, sure)
        links.append(np.argwhere(similarity > needed) + np.array([rows.start, 0]))
    one, other = np.concatenate(links).T
    merged = np.arange(len(names))
    for a, b in zip(one[one < other], other[one < other], strict=True):
        merged[merged == merged[b]] = merged[a]

    misfiled = []
    for rows, similarity in similarity_blocks(embeddings, centroids, _ROWS_AT_ONCE):
        nearest = np.where(merged[people[rows], None] != merged, similarity, -1).max(1)
        misfiled.append(nearest > np.maximum(sure, genuine[rows]))
    doubles = [(names[a], names[b]) for a, b in zip(one, other, strict=True) if a < b]
    return merged[people], np.concatenate(misfiled) & is_bare, doubles
