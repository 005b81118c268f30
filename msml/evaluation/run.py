"""All that `msml-eval` does, as one call."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msml.data.pairs import load_pairs
from msml.errors import MSMLError
from msml.evaluation.all_pairs import AllPairs
from msml.evaluation.comparison import Comparison, compare
from msml.evaluation.conditions import Occluders, build_conditions
from msml.evaluation.embedding import Cover, ImageReader
from msml.evaluation.groups import GroupTable
from msml.evaluation.identification import Identification
from msml.evaluation.ijb import Ijb, IjbWeights, check_images
from msml.evaluation.ijb_lists import read_ijb_lists
from msml.evaluation.people import People, match_people, open_people, split_people
from msml.evaluation.photos import align_pairs
from msml.evaluation.protocols import Model
from msml.evaluation.scores import FOLDS, check_pair_count
from msml.evaluation.study import Study
from msml.evaluation.tables import as_text
from msml.evaluation.task import Task
from msml.evaluation.verification import PairVerification
from msml.files import Paths, as_paths, check_writable
from msml.inference.photos.aligner import Aligner
from msml.inference.photos.unaligned import warn_if_unaligned
from msml.plugins import require_extra

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Evaluation:
    """As a string, it is the verdicts and tables that `msml-eval` prints."""

    _comparisons: Sequence[Comparison]

    @property
    def results(self) -> list[dict[str, Any]]:
        """The JSON objects, one for each source and model."""
        return [entry for comparison in self._comparisons for entry in comparison.entries]

    def __str__(self) -> str:
        return "\n\n".join(map(as_text, self._comparisons))


def evaluate_models(
    models: Mapping[str, Model],
    *,
    pairs: Paths = (),
    images: str | Path | None = None,
    all_pairs: str | Path | None = None,
    identify: str | Path | None = None,
    probes: Paths = (),
    people_from_names: bool = False,
    ijb: Paths = (),
    ijb_weights: IjbWeights = "length",
    aligner: Aligner | None = None,
    detector: str | Path | None = None,
    blocks: Sequence[float] = (),
    occluders: Occluders = (),
    cutouts: str | Path | None = None,
    fill: str = "black",
    cover: Cover = "first",
    repeats: int = 1,
    seed: int = 0,
    gallery: str | tuple[str, Model] | None = None,
    same_space: bool = False,
    threshold: float | None = None,
    groups: str | Path | None = None,
    group_by: str | None = None,
    output: str | Path | None = None,
) -> Evaluation:
    """Score named models under the same occlusions. Keywords are the flags of `msml-eval`.

    `occluders` are kinds, or a mapping from names to occluders of your own.
    `gallery` is the name of one of `models`, or a further name and model. Without `aligner`,
    `detector` serves to notice unaligned faces. All inputs are checked before any is scored.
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
        ("--images", images, "--pairs LIST", pairs),
        ("--group-by", group_by, "--groups TABLE", groups),
        ("--same-space", same_space, "--gallery MODEL", gallery),
    ):
        if given and not present:
            raise MSMLError(f"{flag} has no effect by itself. Add {needed}.")
    if output is not None:
        _check_output(Path(output))
    if isinstance(gallery, str):
        if gallery not in models:
            raise MSMLError(f"The gallery model '{gallery}' is none of {', '.join(models)}.")
        gallery = gallery, models[gallery]
    study = Study(
        names=list(models),
        models={**models, **dict([gallery] if gallery else [])},
        conditions=build_conditions(blocks, fill, occluders, Path(cutouts) if cutouts else None),
        gallery=gallery[0] if gallery else None,
        threshold=threshold,
        cover=cover,
        fill=fill,
        repeats=repeats,
        seed=seed,
        groups=None if groups is None else GroupTable(groups, group_by),
    )
    opener = _Opener(study, aligner, detector, people_from_names)
    tasks: list[Task[Any]] = [opener.pair_task(path, images) for path in _listed(pairs)]
    for kind, faces in ((AllPairs, all_pairs), (Identification, identify)):
        if faces:
            tasks += [kind(*sets, study) for sets in opener.sets(Path(faces), _listed(probes))]
    for root in _listed(ijb):
        check_images(lists := read_ijb_lists(root))
        tasks.append(Ijb(lists, study, ijb_weights))
    if gallery and not same_space:
        study.check_spaces(tasks[0].sample())
    comparisons = [compare(task) for task in tasks]
    if output is not None:
        from msml.evaluation.report import write_report  # It needs matplotlib.

        write_report(Path(output), study, comparisons)
        logger.info("Wrote %s, with results.json and results.csv.", Path(output, "report.html"))
    return Evaluation(comparisons)


class _Opener:
    """Opens each set once, and aligns it or checks that it is aligned."""

    def __init__(
        self, study: Study, aligner: Aligner | None, detector: str | Path | None, from_names: bool
    ) -> None:
        self._study, self._aligner = study, aligner
        self._detector, self._from_names = detector, from_names
        self._people: dict[Path, People] = {}
        self._sets: dict[Path, list[tuple[People, People]]] = {}

    def pair_task(self, path: Path, images: str | Path | None) -> PairVerification:
        pairs = load_pairs(path, images, lazy=self._aligner is not None)
        check_pair_count(pairs)
        if self._aligner is None:
            self._check_aligned(len(pairs.images), pairs.image, pairs.path)
            return PairVerification(pairs, self._study)
        pairs, left_out = align_pairs(pairs, self._aligner)
        if len(pairs.same) < FOLDS:
            raise MSMLError(
                f"Only {len(pairs.same)} pairs of {pairs.path} have both faces found, too few for "
                f"{FOLDS} folds. There is none in {left_out[0]['files'][0]}, for one."
            )
        return PairVerification(pairs, self._study, left_out)

    def sets(self, gallery: Path, probes: Sequence[Path]) -> list[tuple[People, People]]:
        """The gallery with each set of probes."""
        if gallery not in self._sets:
            enrolled = self._open(gallery)
            matched = [match_people(enrolled, self._open(path)) for path in probes]
            self._sets[gallery] = matched or [split_people(enrolled)]
        return self._sets[gallery]

    def _open(self, path: Path) -> People:
        if path not in self._people:
            people = self._people[path] = open_people(path, self._from_names, self._aligner)
            if self._aligner is None:
                self._check_aligned(len(people.positions), people.read, path)
        return self._people[path]

    def _check_aligned(self, count: int, read: ImageReader, path: Path) -> None:
        warn_if_unaligned(count, read, str(path), detector=self._detector)


def _listed(paths: Paths) -> list[Path]:
    return list(dict.fromkeys(as_paths(paths)))


def _check_output(folder: Path) -> None:
    require_extra("matplotlib", "plots")
    try:
        check_writable(folder / "report.html")
    except MSMLError as error:
        raise MSMLError(
            f"Cannot write into {folder}. {error} Give --output another folder."
        ) from None
