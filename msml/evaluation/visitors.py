"""`msml-identify --score`: the TPIR and FPIR of a deployed gallery, under its own rule."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from msml.data.inputs import AnyInput
from msml.errors import MSMLError
from msml.files import check_replaceable, write_file
from msml.inference.embedding import examine_faces
from msml.inference.examination import Examination
from msml.inference.photos.aligner import Aligner
from msml.inference.photos.reader import FaceReader
from msml.matching.gallery.gallery import Gallery
from msml.matching.gallery.results import Match
from msml.matching.gallery.store import name_key
from msml.metrics.intervals import Rate, effective_count, share_interval
from msml.plugins import needs_full_install
from msml.terminal import format_table

logger = logging.getLogger(__name__)

RATES = (0.001, 0.003, 0.01, 0.03)
_FRAMES_OF_A_VISIT, _SAME_PHOTO = 3, 0.9999
_ALL, _NO_FACE = "all", "no face found"
_KINDS = (_ALL, "bare", "sunglasses", "mask", "other", _NO_FACE)
_CHART, _CHART_LABEL = "visitors.svg", "Strangers named"


class VisitorRates(NamedTuple):
    """Open-set identification rates of the probes (visits) with one kind of occlusion."""

    worn: str
    stranger_rate: float | None
    """The target FPIR; None under a fixed threshold."""
    visits: int
    """The number of mated probes, which are of enrolled people."""
    named: Rate | None
    """The TPIR: the share of those that get their own name."""
    misnamed: Rate | None
    """The share that get another's name."""
    strangers: int
    """The number of non-mated probes, which are of people who are not enrolled."""
    strangers_named: Rate | None
    """The measured FPIR: the share of those that get a name."""


@dataclass(frozen=True)
class VisitorScores:
    """What `score_visitors` finds: `rows` by what is worn and by rate. It prints as a table."""

    rows: list[VisitorRates]

    def __str__(self) -> str:
        def shown(rate: Rate | None) -> str | None:
            return rate and "{:.1f} ({:.1f} to {:.1f})".format(*(100 * each for each in rate))

        header = ("Wearing", "--stranger-rate", "Visits", "Named, %", "Misnamed, %")
        cells = [
            (
                row.worn,
                row.stranger_rate,
                row.visits,
                shown(row.named),
                row.misnamed and f"{100 * row.misnamed.value:.1f}",
                row.strangers,
                shown(row.strangers_named),
            )
            for row in self.rows
        ]
        return format_table((*header, "Strangers", "Strangers named, %"), cells)

    def write_chart(self, folder: str | Path, overwrite: bool = False) -> Path:
        """Write `visitors.svg` into `folder`, with TPIR against FPIR, and return its path.

        Raises `MSMLError` without visits of both enrolled people and strangers, or if another
        file is in the way and `overwrite` is false.
        """
        path = chart_path(folder, overwrite)
        from msml.evaluation.reporting.charts import Chart, Point, Series, draw

        points = defaultdict(list)
        for row in self.rows:
            if row.named and row.strangers_named and row.worn not in (_ALL, _NO_FACE):
                points[row.worn].append(Point(row.strangers_named.value, *row.named))
        if not points:
            raise MSMLError("A chart needs visits both of enrolled people and of strangers.")
        series = [Series("", worn, each) for worn, each in points.items()]
        chart = Chart("visitors", "", "share", _CHART_LABEL, "Visitors named", ("", ""), series)
        write_file(path, draw(chart, list(points))[0])
        return path


def chart_path(folder: str | Path, overwrite: bool = False) -> Path:
    """Where `write_chart` writes. It fails now, and not after scoring, if that cannot be done."""
    with needs_full_install("A chart"):
        import matplotlib  # noqa: F401
    path = Path(folder) / _CHART
    check_replaceable(path, lambda old: _CHART_LABEL in old.read_text("utf-8"), overwrite)
    return path


def score_visitors(
    gallery: Gallery,
    visitors: AnyInput,
    *,
    rates: Sequence[float] = RATES,
    threshold: float | None = None,
    together: bool = False,
    aligner: Aligner | FaceReader | None = None,
) -> VisitorScores:
    """Measure how many enrolled people a gallery names (TPIR), and how many strangers (FPIR).

    Args:
        gallery: The gallery, with its model.
        visitors: A folder of probes per person. Whoever is not enrolled under that name is a
            stranger, and a photo without a face is a miss.
        rates: The stranger rates (FPIRs) at which to search.
        threshold: One cosine for everyone, in place of the rates.
        together: Decide on three photos of a person at a time.
        aligner: An `Aligner` aligns every image. By default, only photos are aligned.

    Raises:
        MSMLError: If there is no threshold to decide by, or no visit to score.
    """
    model = gallery.model
    gallery.identify([], threshold)  # A missing threshold shows before the long part.
    reader = FaceReader.of(aligner or model.reader)
    if reader.aligner.choose == "all":
        raise MSMLError("A visit is of one person: choose the largest or the central face.")
    reading = reader.read(visitors, model.crop_sizes, description="Scoring")
    people, parts = [], [model.examine([])]
    for step, seen in examine_faces(model, reading):
        people += [face.person for face in step]
        parts.append(seen)
    faceless = []
    for each in reading.left_out:
        logger.warning("%s", each.reason)
        if each.kind == "no_face" and each.row is not None and not together:
            faceless.append(reading.inputs.people[each.row])
    faces = Examination.join(parts)
    keys, worn = list(map(name_key, people)), faces.worn or ["bare"] * len(faces)
    visits = list(_visits(keys, worn)) if together else [[row] for row in range(len(faces))]
    if not visits:
        what = "three photos of one person, wearing the same" if together else "a face"
        raise MSMLError(f"There is nothing to score: the visitors' folders do not hold {what}.")
    who = np.array([*(keys[visit[0]] for visit in visits), *map(name_key, faceless)])
    kinds = np.array([worn[visit[0]] for visit in visits] + [_NO_FACE] * len(faceless))
    is_known = np.isin(who, list(map(name_key, gallery.people())))
    if not is_known.any():
        logger.warning("No visitor's folder has an enrolled name, so all count as strangers.")
    rows: list[VisitorRates] = []
    keeps_a_rate = gallery.false_matches_per_search(threshold) is not None
    for rate in sorted(set(rates)) if keeps_a_rate else [None]:
        at_rate = gallery.at_rate(rate) if rate else gallery
        matches: list[Match] = (
            [at_rate.identify_together(faces.take(visit), threshold) for visit in visits]
            if together
            else at_rate.search(faces, threshold)
        )
        given = np.array([name_key(each.name or "") for each in matches] + [""] * len(faceless))
        rows += _by_kind(rate, who, given, kinds, is_known)
    if repeats := sum((each.similarity or 0) > _SAME_PHOTO for each in matches):
        logger.warning("%d of the visits are enrolled photos, which flatters the scores.", repeats)
    return VisitorScores(sorted(rows, key=lambda row: _KINDS.index(row.worn)))


def _by_kind(
    rate: float | None, who: np.ndarray, given: np.ndarray, kinds: np.ndarray, is_known: np.ndarray
) -> Iterator[VisitorRates]:
    """The rates for each thing worn, from each visit's true name and the name it was given."""
    for kind in (each for each in _KINDS if each in kinds or each == _ALL):
        chosen = (kinds == kind) | (kind == _ALL)
        mated, others = chosen & is_known, chosen & ~is_known
        tpir, fpir = _rate(given == who, mated, who), _rate(given != "", others, who)
        misnamed = _rate((given != who) & (given != ""), mated, who)
        yield VisitorRates(kind, rate, int(mated.sum()), tpir, misnamed, int(others.sum()), fpir)


def _visits(keys: Sequence[str], worn: Sequence[str]) -> Iterator[list[int]]:
    rows_of = defaultdict(list)
    for row, (key, kind) in enumerate(zip(keys, worn, strict=True)):
        if key:
            rows_of[key, kind].append(row)
    for rows in rows_of.values():
        for end in range(_FRAMES_OF_A_VISIT, len(rows) + 1, _FRAMES_OF_A_VISIT):
            yield rows[end - _FRAMES_OF_A_VISIT : end]


def _rate(hits: np.ndarray, among: np.ndarray, who: np.ndarray) -> Rate | None:
    """The share of hits, with an interval that allows for one person's visits being alike."""
    if not among.any():
        return None
    people = [name or f"/{row}" for row, name in enumerate(who[among])]
    share = float(hits[among].mean())
    return Rate(share, *share_interval(share, effective_count(hits[among].astype(float), people)))
