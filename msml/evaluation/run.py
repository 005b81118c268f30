"""All that `msml-eval` does, as one call."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from msml.errors import MSMLError
from msml.evaluation.conditions import CoveredSide, Occluders, build_conditions
from msml.evaluation.distractors import Distractors
from msml.evaluation.embedding import Model
from msml.evaluation.groups import GroupTable
from msml.evaluation.people import (
    Exclusions,
    People,
    match_people,
    open_people,
    split_people,
    without_probes,
)
from msml.evaluation.reporting.labels import Labels
from msml.evaluation.reporting.report import ReportFolder
from msml.evaluation.reporting.tables import as_text, results_of
from msml.evaluation.scoreboard import Scoreboard
from msml.evaluation.sets import SetReader
from msml.evaluation.study import Study
from msml.evaluation.tasks.all_pairs import AllPairs
from msml.evaluation.tasks.base import ScoringTask
from msml.evaluation.tasks.gallery_task import GalleryTask
from msml.evaluation.tasks.identification import Identification
from msml.evaluation.tasks.ijb import Ijb, IjbWeights, check_images, read_ijb_lists
from msml.evaluation.tasks.pairs import PairVerification
from msml.files import Paths, as_paths
from msml.image_files import is_image_name
from msml.inference.photos.aligner import Aligner
from msml.inference.photos.reader import FaceReader

logger = logging.getLogger(__name__)

_Sides = list[tuple[People, People]]
"""The gallery with each set of probes."""


@dataclass(frozen=True)
class Evaluation:
    """The scores of `evaluate_models`. As a string, it is what `msml-eval` prints."""

    _boards: Sequence[Scoreboard]
    _labels: Labels

    @property
    def results(self) -> list[dict[str, Any]]:
        """The JSON objects, one for each set and model."""
        return results_of(self._boards, self._labels)

    def __str__(self) -> str:
        return "\n\n".join(as_text(board, self._labels) for board in self._boards)


def evaluate_models(
    models: Mapping[str, Model],
    *,
    pairs: Paths = (),
    images: str | Path | None = None,
    all_pairs: str | Path | None = None,
    identify: str | Path | None = None,
    probes: str | Path | Sequence[Paths] = (),
    people_from_names: bool = False,
    distractors: Paths = (),
    each_in_turn: bool = False,
    exclude: Paths = (),
    ijb: Paths = (),
    ijb_weights: IjbWeights = "length",
    aligner: Aligner | FaceReader | None = None,
    detector: str | Path | None = None,
    blocks: Sequence[float] = (),
    occluders: Occluders = (),
    cutouts: str | Path | None = None,
    fill: str | Sequence[str] = "black",
    cover: CoveredSide = "first",
    repeats: int = 1,
    seed: int = 0,
    gallery: str | tuple[str, Model] | None = None,
    same_space: bool = False,
    threshold: float | None = None,
    far: float | Sequence[float] = (),
    groups: str | Path | None = None,
    group_by: str | None = None,
    labels: Mapping[str, str] | None = None,
    output: str | Path | None = None,
    overwrite: bool = False,
) -> Evaluation:
    """Score named models under the same occlusions. Keywords are the flags of `msml-eval`.

    `occluders` are kinds, or a mapping from names to occluders of your own. `gallery` is the name
    of one of `models`, or a further name and model. A list among `probes` is one set of image
    files. An `Aligner` aligns every image, and without one only photos are aligned, by `detector`.
    All inputs are checked before any is scored.
    """
    if not (models and (pairs or all_pairs or identify or ijb)):
        raise MSMLError(
            "Nothing to score. Give a model, and --pairs FILE, --all-pairs FACES, "
            "--identify FACES or --ijb DIR."
        )
    has_gallery = all_pairs or identify
    for flag, given, needed, present in (
        ("--probes", probes, "--identify FACES or --all-pairs FACES", has_gallery),
        ("--people-from-names", people_from_names, "--identify or --all-pairs", has_gallery),
        ("--exclude", exclude, "--identify or --all-pairs", has_gallery),
        ("--distractors", distractors, "--identify FACES", identify),
        ("--each-in-turn", each_in_turn, "--distractors FACES", distractors),
        ("--images", images, "--pairs LIST", pairs),
        ("--group-by", group_by, "--groups TABLE", groups),
        ("--same-space", same_space, "--gallery MODEL", gallery or distractors),
    ):
        if given and not present:
            raise MSMLError(f"{flag} has no effect by itself. Add {needed}.")
    report = None if output is None else ReportFolder(Path(output), overwrite)
    if isinstance(gallery, str):
        if gallery not in models:
            raise MSMLError(f"The gallery model '{gallery}' is none of {', '.join(models)}.")
        gallery = gallery, models[gallery]
    fills = list(dict.fromkeys([fill] if isinstance(fill, str) else fill)) or ["black"]
    study = Study(
        names=list(models),
        models={**models, **dict([gallery] if gallery else [])},
        conditions=build_conditions(blocks, fills, occluders, Path(cutouts) if cutouts else None),
        gallery_model=gallery[0] if gallery else None,
        same_space=same_space,
        threshold=threshold,
        rates=list(dict.fromkeys([far] if isinstance(far, float | int) else far)),
        covered_side=cover,
        fills=fills,
        repeats=repeats,
        seed=seed,
        groups=None if groups is None else GroupTable(groups, group_by),
    )

    reader = SetReader.of(study.models.values(), aligner, detector)
    excluded = Exclusions(as_paths(exclude))
    open_set = cache(lambda given: open_people(given, reader, people_from_names, excluded))
    pair_files = [reader.pairs(path, images) for path in _distinct(pairs)]
    verified = _sides(all_pairs, probes, open_set)
    searched = _sides(
        identify, probes or ([identify] if each_in_turn and identify else ()), open_set
    )
    ijb_sets = [check_images(read_ijb_lists(root)) for root in _distinct(ijb)]

    known = [people for sides in searched for people in sides]
    crowd = (
        Distractors(_distinct(distractors), study, reader, excluded, known) if distractors else None
    )
    excluded.check_used()
    by_kind: list[Sequence[ScoringTask[Any]]] = [
        [PairVerification(each.pairs, study, each.left_out) for each in pair_files],
        _side_by_side([AllPairs(*sides, study) for sides in verified]),
        _side_by_side([Identification(*sides, study, crowd, each_in_turn) for sides in searched]),
        [Ijb(lists, study, ijb_weights) for lists in ijb_sets],
    ]
    by_kind = [tasks for tasks in by_kind if tasks]
    shown = Labels(study, [task for tasks in by_kind for task in tasks], labels or {})
    if gallery:
        study.check_spaces(by_kind[0][0].sample())
    boards = [Scoreboard(tasks) for tasks in by_kind]
    if report is not None:
        report.write(boards, shown)
        logger.info("Wrote %s, with its tables, charts and results beside it.", report.page)
    return Evaluation(boards, shown)


def _sides(
    gallery: str | Path | None,
    probes: str | Path | Sequence[Paths],
    open_set: Callable[[tuple[Path, ...]], People],
) -> _Sides:
    if not gallery:
        return []
    enrolled = open_set(tuple(as_paths(gallery)))
    if not probes:
        return [split_people(enrolled)]
    given: dict[tuple[Path, ...], tuple[Path, ...]] = {}
    for each in [probes] if isinstance(probes, str | Path) else probes:
        paths = as_paths(each)
        are_files = all(is_image_name(path.name) and path.is_file() for path in paths)
        for one_set in [tuple(paths)] if are_files else [(path,) for path in paths]:
            given.setdefault(tuple(path.resolve() for path in one_set), one_set)
    probe_sets = [open_set(paths) for paths in given.values()]
    enrolled = without_probes(enrolled, probe_sets)
    return [match_people(enrolled, each) for each in probe_sets]


def _side_by_side(tasks: Sequence[GalleryTask[Any]]) -> Sequence[GalleryTask[Any]]:
    for task in tasks:
        task.alongside = tasks
    return tasks


def _distinct(paths: Paths) -> list[Path]:
    """Each once, however it is spelled."""
    first: dict[Path, Path] = {}
    for path in as_paths(paths):
        first.setdefault(path.resolve(), path)
    return list(first.values())
