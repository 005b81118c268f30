"""Calibrating a recogniser on the user's people, under drawn occluders."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

import masks
from msml.data import FaceSet, open_faces
from msml.errors import MSMLError, choices_hint
from msml.images import resize
from msml.inference.decisions import Rule
from msml.inference.photos.aligner import Aligner
from msml.inference.photos.unaligned import warn_if_unaligned
from msml.inference.recognizer import Recognizer
from msml.matching.fitting import BARE, LARGE_BLOCK, fit_calibration, people_needed, require_people
from msml.matching.pairs import Rate, View, accepted_pairs, error_rates
from msml.matching.reading import read_faces
from msml.models.files.calibration import Calibration
from msml.progress import track

logger = logging.getLogger(__name__)

_PHOTOS_PER_PERSON = 4
_USUAL_PEOPLE = 300
_FACES_PER_STEP = 64


def _block(least: float, most: float, face: np.ndarray, rng: np.random.Generator) -> tuple:
    return masks.occluder("block", share=rng.uniform(least, most))(face, rng)


OCCLUDERS: dict[str, masks.Occluder] = {
    **{
        kind: masks.occluder(kind)
        for kind in ("surgical_mask", "glasses", "scarf", "hand", "object")
    },
    "shapes": masks.occluder("mix", weights={"rectangle": 1, "ellipse": 1, "polygon": 1}),
    "block": partial(_block, 0.1, 0.4),
    LARGE_BLOCK: partial(_block, 0.4, 0.8),
}


class ConditionRates(NamedTuple):
    condition: str
    faces_covered: int
    """Of the two in a pair."""
    false_accepts: Rate
    true_accepts: Rate | None
    too_covered: float | None
    """The share of this condition's faces that are called so."""


@dataclass(frozen=True)
class CalibrationReport:
    calibration: Calibration
    faces: int
    conditions: list[ConditionRates]
    """Measured on the people that it was fitted to."""


def calibrate(
    model: Recognizer,
    people: str | Path | FaceSet,
    far: float,
    *,
    without: Iterable[str] = (),
    cutouts: str | Path | None = None,
    aligner: Aligner | None = None,
    limit: int | None = None,
) -> CalibrationReport:
    """Fit thresholds that let in a share `far` of strangers. The model is left as it is.

    `people` is a folder per person or a record set, of bare faces. Of a large set, `limit` people
    are drawn. `without` names occluders to leave out, and `cutouts` adds a folder of your own.
    """
    needed, occluders = people_needed(far), choose_occluders(without, cutouts)
    limit = max(_USUAL_PEOPLE, 2 * needed) if limit is None else limit
    if limit < needed:
        raise MSMLError(f"That rate needs {needed:,} people, and the limit is {limit:,}. Raise it.")
    source = people if isinstance(people, FaceSet) else open_faces(people)
    faces, owners, places = _read_people(source, far, limit, aligner, model.face_size)
    views = embed_views(model, faces, {BARE: masks.occluder("none"), **occluders})
    calibration = fit_calibration(views, owners, far, follow_cover=model.has_segmentation)
    calibration = calibration.model_copy(update={"space": model.space})
    _warn_of_doubles(views[BARE], owners, calibration.threshold, places)
    if calibration.cover is None:
        logger.warning(
            "This model gives no masks, so it gets one threshold. %s To get thresholds that follow "
            "cover, calibrate a model that can segment: see msml-harden and msml-export --mask.",
            calibration.describe_blindness(),
        )
    elif calibration.cover.too_covered is None:
        logger.warning(
            "No two photos of one person match, so the model will never say 'too covered to "
            "tell'. Calibrate on people with two or more photos each."
        )
    return CalibrationReport(calibration, len(faces), _measure(calibration, views, owners))


def choose_occluders(
    without: Iterable[str] = (), cutouts: str | Path | None = None
) -> dict[str, masks.Occluder]:
    occluders = dict(OCCLUDERS)
    choices = [name for name in OCCLUDERS if name != LARGE_BLOCK]
    for name in [without] if isinstance(without, str) else without:
        if name not in choices:
            raise MSMLError(f"Cannot leave out '{name}'. {choices_hint(name, choices)}")
        occluders.pop(name, None)
    if cutouts is not None:
        try:
            occluders["cutouts"] = masks.occluder("cutouts", folder=cutouts)
        except ValueError as error:
            raise MSMLError(str(error)) from None
    return occluders


def embed_views(
    model: Recognizer, faces: Sequence[np.ndarray], occluders: Mapping[str, masks.Occluder]
) -> dict[str, View]:
    """The faces under each occluder. What it draws follows from its name and the face's row."""
    pieces: dict[str, list[View]] = {name: [] for name in occluders}
    steps = [(name, at) for name in occluders for at in range(0, len(faces), _FACES_PER_STEP)]
    for name, start in track(steps, "Covering and embedding", len(steps)):
        seen = model.examine(
            occluders[name](face, np.random.default_rng([index, *name.encode()]))[0]
            for index, face in enumerate(faces[start : start + _FACES_PER_STEP], start)
        )
        pieces[name].append(View(seen.embeddings, seen.cover_or_bare()))
    return {
        name: View(*map(np.concatenate, zip(*views, strict=True))) for name, views in pieces.items()
    }


def _read_people(
    source: FaceSet, far: float, limit: int, aligner: Aligner | None, size: int
) -> tuple[list[np.ndarray], np.ndarray, list[str]]:
    """A few faces each of up to `limit` people, their owners from 0, and where they are stored."""
    if not source.num_classes:
        raise MSMLError(
            f"Nothing says whose face {source.describe(0)} is. Calibration needs a folder for "
            "each person, or a record set with labels."
        )
    label = getattr(source, "label", lambda index: source.face(index)[1])
    labels = np.fromiter(map(label, track(range(len(source)), "Listing", len(source))), int)
    rng = np.random.default_rng(0)
    known, photos = np.unique(labels[labels >= 0], return_counts=True)
    require_people(len(known), far)
    shuffled = rng.permutation(len(known))
    # Those with a second photo first, since only they show true accepts.
    chosen = known[shuffled[np.argsort(photos[shuffled] < 2, kind="stable")][:limit]]
    rows = sorted(
        int(row)
        for person in chosen
        for row in rng.permutation(np.flatnonzero(labels == person))[:_PHOTOS_PER_PERSON]
    )

    def image(row: int) -> np.ndarray:
        return source.face(row)[0]

    if aligner is None:
        warn_if_unaligned(len(rows), lambda i: image(rows[i]), "The people to calibrate on")
    faces, kept, failures = [], [], []
    found = track(read_faces(rows, image, source.describe, aligner, size), "Reading", len(rows))
    for row, result in zip(rows, found, strict=True):
        if isinstance(result, MSMLError):
            failures.append(result)
        else:
            faces.append(resize(result[0].image, size))
            kept.append(row)
    if failures:
        logger.warning("Leaving out %d image(s). The first: %s", len(failures), failures[0])
    people, owners = np.unique(labels[kept], return_inverse=True)
    require_people(len(people), far)
    return faces, owners, [source.describe(row) for row in kept]


def _warn_of_doubles(bare: View, people: np.ndarray, threshold: float, places: list[str]) -> None:
    """One person under two names raises the threshold for everyone."""
    pairs = accepted_pairs(bare, bare, lambda *_: threshold)
    own = people[pairs.first] == people[pairs.second]
    if own.all() or not own.any():
        return
    first, second, similarity = pairs.where(~own)
    worst = similarity.argmax()
    if similarity[worst] > np.median(pairs.similarity[own]):
        logger.warning(
            "%s and %s are filed as strangers, but match better than most photos of one person, "
            "at a cosine of %.3f. If they are one person, put that right and calibrate again.",
            places[first[worst]],
            places[second[worst]],
            similarity[worst],
        )


def _measure(
    calibration: Calibration, views: Mapping[str, View], people: np.ndarray
) -> list[ConditionRates]:
    rule, curves = Rule(calibration.threshold, "calibrated", calibration), calibration.cover
    rows = []
    for name, view in views.items():
        hopeless = None
        if curves and curves.too_covered is not None:
            hopeless = float((curves.hidden(view.cover) > curves.too_covered).mean())
        for count, other in ({0: view} if name == BARE else {2: view, 1: views[BARE]}).items():
            rates = error_rates(accepted_pairs(view, other, rule.thresholds), people)
            rows.append(ConditionRates(name, count, *rates, hopeless))
    return rows
