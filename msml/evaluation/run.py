"""All that `msml-eval` does, as one call."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from msml.errors import MSMLError
from msml.evaluation.conditions import CoveredSide, Occluders, build_conditions
from msml.evaluation.distractors import Distractors
from msml.evaluation.embedding import Model
from msml.evaluation.groups import GroupTable
from msml.evaluation.reporting.labels import Labels
from msml.evaluation.reporting.tables import as_text, results_of
from msml.evaluation.scoreboard import Scoreboard
from msml.evaluation.sets import Exclusions, SetReader, open_people, open_sides
from msml.evaluation.study import Study
from msml.evaluation.tasks.base import ScoringTask
from msml.evaluation.tasks.gallery import AllPairs, GalleryTask, Identification
from msml.evaluation.tasks.ijb import Ijb, IjbWeights, check_images, read_ijb_lists
from msml.evaluation.tasks.pairs import PairVerification
from msml.files import Paths, as_paths
from msml.inference.photos.aligner import Aligner
from msml.inference.photos.reader import FaceReader
from msml.plugins import require_extra

logger = logging.getLogger(__name__)

_FACES_TO_CHECK_SPACES = 16


@dataclass(frozen=True)
class Evaluation:
    """The scores of `evaluate_models`. As a string, it is what `msml-eval` prints."""

    _boards: Sequence[Scoreboard]
    _labels: Labels

    @property
    def results(self) -> list[dict[str, Any]]:
        """What `msml-eval --json` prints: an object for each set and model."""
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
    """Score and compare models under the same occlusions, as `msml-eval` does.

    At least one of `pairs`, `all_pairs`, `identify` and `ijb` is needed.

    Args:
        models: The models by name. Each is compared with the first.
        pairs: `.bin` files or pair lists, for verification in ten folds.
        images: The folder of a pair list's files, if they are not beside it.
        all_pairs: A gallery, against whose every face each probe is verified.
        identify: A gallery, in which each probe's person is searched for.
        probes: Sets of probes; a list among them is one set of image files. By default, the
            probes are all but each person's first face in the gallery.
        people_from_names: Take people from file names such as `ann_1.jpg`, and not from folders.
        distractors: Images or files of `msml-embed`, to search among too.
        each_in_turn: Follow MegaFace, where each gallery face stands alone among the distractors.
        exclude: Lists of images to leave out of the gallery, probes and distractors.
        ijb: Folders of IJB-B or IJB-C.
        ijb_weights: Whether a template weights each embedding by its "length", or as a "unit".
        aligner: An `Aligner` aligns every image. By default, only photos are aligned.
        detector: YuNet's ONNX file, for that default.
        blocks: Shares of the image, from 0 to 1. Each is a condition with a block of that size.
        occluders: Kinds such as "scarf", or a mapping from names to occluders of your own.
        cutouts: A folder of RGBA pictures to paste on the faces.
        fill: One or more of "black", "white" and "noise", for the blocks.
        cover: Occlude the "first" face (the probe), "both", or both as "published".
        repeats: How many draws of each occluder to average.
        seed: Of those draws.
        gallery: The model that embeds every gallery: a name in `models`, or a name and a model.
        same_space: Vouch that its embeddings, or the distractors', suit the models.
        threshold: The cosine at which accepts are counted, in place of the model's own.
        far: The FARs to report. The first is the headline's.
        groups: A table that puts people or files into groups, by which figures are split.
        group_by: Its column of groups, if it has more than two columns.
        labels: Names to show, by model or set.
        output: A folder for the report, with its results, charts and tables.
        overwrite: Also replace files there that are not an earlier report's.

    Raises:
        MSMLError: If an argument or a file cannot be used. All are checked before any scoring.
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
    if output is not None:
        require_extra("matplotlib", "plots")
        from msml.evaluation.reporting.report import ReportFolder

        report = ReportFolder(Path(output), overwrite)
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

    reader = SetReader(study.models.values(), aligner, detector)
    excluded = Exclusions(as_paths(exclude))
    open_set = cache(lambda given: open_people(given, reader, people_from_names, excluded))
    pair_files = [reader.pairs(path, images) for path in _distinct(pairs)]
    verified = open_sides(all_pairs, probes, open_set)
    if each_in_turn and identify and not probes:
        probes = identify
    searched = open_sides(identify, probes, open_set)
    ijb_sets = [check_images(read_ijb_lists(root)) for root in _distinct(ijb)]

    known = [people for sides in searched for people in sides]
    sources = _distinct(distractors)
    crowd = Distractors(sources, study, reader, excluded, known) if sources else None
    excluded.check_used()
    by_kind: list[Sequence[ScoringTask]] = [
        [PairVerification(*each, study) for each in pair_files],
        _side_by_side([AllPairs(*sides, study) for sides in verified]),
        _side_by_side([Identification(*sides, study, crowd, each_in_turn) for sides in searched]),
        [Ijb(lists, study, ijb_weights) for lists in ijb_sets],
    ]
    by_kind = [tasks for tasks in by_kind if tasks]
    shown = Labels(study, [task for tasks in by_kind for task in tasks], labels or {})
    if gallery:
        study.check_spaces(by_kind[0][0].sample(_FACES_TO_CHECK_SPACES))
    boards = [Scoreboard(tasks) for tasks in by_kind]
    if output is not None:
        report.write(boards, shown)
        logger.info("Wrote %s, with its tables, charts and results beside it.", report.page)
    return Evaluation(boards, shown)


def _side_by_side(tasks: Sequence[GalleryTask]) -> Sequence[GalleryTask]:
    for task in tasks:
        task.alongside = tasks
    return tasks


def _distinct(paths: Paths) -> list[Path]:
    """Each once, however it is spelled."""
    first: dict[Path, Path] = {}
    for path in as_paths(paths):
        first.setdefault(path.resolve(), path)
    return list(first.values())
