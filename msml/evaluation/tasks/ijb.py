"""IJB-B and IJB-C, in InsightFace's layout: comparing templates, each pooled from many images."""

import os
import warnings
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np

from msml.data.faces import spread
from msml.errors import MSMLError, choices_hint
from msml.evaluation.conditions import Condition, Occlusion
from msml.evaluation.embedding import ModelOutput, run_model
from msml.evaluation.scores import mean_of_defined
from msml.evaluation.study import Study
from msml.evaluation.tasks.base import Chosen, Outcome, ScoringTask
from msml.files import check_text_size, nearby
from msml.images import read_image
from msml.inference.photos.alignment import align_face
from msml.metrics.iou import no_overlap, pooled_iou
from msml.metrics.roc import mean_curve, roc_curve
from msml.metrics.similarity import normalized
from msml.parallel import map_in_threads
from msml.terminal import track

IjbWeights = Literal["length", "unit"]
_PAIRS_AT_ONCE = 256  # Their rows stay in the processor's cache.
_FACES = "_face_tid_mid.txt"
_POINTS = "_name_5pts_score.txt"
_PAIRS = "_template_pair_label.txt"
_COLUMNS: dict[str, tuple[list[Any], str]] = {
    _FACES: (
        [("name", object), ("template", np.int64), ("medium", np.int64)],
        "a file name, its template number and its medium number",
    ),
    _POINTS: (
        [("name", object), ("points", np.float32, (5, 2)), ("score", np.float64)],
        "a file name, five x y points and a detector score",
    ),
    _PAIRS: (
        [("templates", np.int32, (2,)), ("same", np.int8)],
        "two template numbers, then 1 or 0",
    ),
}


@dataclass(frozen=True)
class IjbLists:
    """The three lists in `meta/`. Templates are numbered from 0, whatever the files say."""

    root: Path
    names: list[str]
    """Files in `loose_crop/`."""
    points: np.ndarray
    """(images, 5, 2)"""
    weights: np.ndarray
    """(images,) the detector score, divided among the images of a medium."""
    templates: np.ndarray
    """(images,)"""
    pairs: np.ndarray
    """(pairs, 2) templates."""
    same: np.ndarray
    numbers: np.ndarray
    """(templates,) each one's number in the files."""


class Ijb(ScoringTask):
    """Verification of the listed pairs of templates, as InsightFace's script does it."""

    kind = "ijb"
    headline = "tar"
    usual_rates = (1e-1, 1e-2, 1e-3, 1e-4, 1e-5, 1e-6)
    usual_headline_rate = 1e-4

    def __init__(self, lists: IjbLists, study: Study, weights: IjbWeights = "length") -> None:
        if weights not in (known := get_args(IjbWeights)):
            raise MSMLError(f"Unknown IJB weights '{weights}'. {choices_hint(weights, known)}")
        super().__init__(study, str(lists.root), len(lists.pairs))
        self.details["ijb_weights"] = weights
        self._lists = lists
        self._clean: dict[str, ModelOutput] = {}
        if study.groups is not None:
            templates = study.groups.split([[str(number)] for number in lists.numbers], self.source)
            self.groups = {group: chosen[lists.pairs[:, 0]] for group, chosen in templates.items()}

    def sample(self, count: int) -> list[np.ndarray]:
        return [_read_face(self._lists, at) for at in spread(len(self._lists.names), count)]

    def _measure(self, name: str, condition: Condition) -> Callable[[Chosen], Outcome]:
        similarities, overlaps = [], []
        for occlusion in self.study.draws(condition):
            first = second = self._templates(name, occlusion)
            gallery = self.study.enroller(name), self._on_gallery(occlusion)
            if gallery != (name, occlusion):
                second = self._templates(*gallery)
            similarities += [template_similarity(self._lists, first.embeddings, second.embeddings)]
            overlaps += [first.overlaps]
        return partial(self._summarise, similarities, np.sum(overlaps, axis=0))

    def _summarise(self, draws: list[np.ndarray], overlaps: np.ndarray, chosen: Chosen) -> Outcome:
        """`draws` has the pairs' similarities in each repeat, and `overlaps` is by template."""
        same = self._lists.same[chosen]
        curves = [roc for similarity in draws if (roc := roc_curve(similarity[chosen], same))]
        tars = [roc.true_accepts_at(self.details["far"]) for roc in curves]
        templates = chosen if isinstance(chosen, slice) else np.unique(self._lists.pairs[chosen, 0])
        figures = {
            "tar": mean_of_defined(tars),
            **self._roc_figures(curves, int((~same).sum())),
            "iou": pooled_iou(overlaps[templates]),
        }
        if not curves:
            return Outcome(figures, {})
        accepted = [_best(each[chosen][same], tar) for each, tar in zip(draws, tars, strict=True)]
        return Outcome(figures, {"tar": np.mean(accepted, axis=0)}, mean_curve(curves))

    def _templates(self, name: str, occlusion: Occlusion | None) -> ModelOutput:
        if occlusion is not None:
            return pool_templates(self._lists, self._embed(name, occlusion))
        if name not in self._clean:
            self._clean[name] = pool_templates(self._lists, self._embed(name, None))
        return self._clean[name]

    def _embed(self, name: str, occlusion: Occlusion | None) -> Iterator[ModelOutput]:
        model = self.study.models[name]
        count = len(self._lists.names)
        rows = track(range(count), self.source, count)
        # Loose crops are large, and one core cannot decode them as fast as a GPU embeds.
        faces = map_in_threads(partial(_read_face, self._lists), rows)
        if self.details["ijb_weights"] == "length":
            return run_model(model, enumerate(faces), occlusion, normalize=False)
        steps = run_model(model, enumerate(faces), occlusion)
        return (step._replace(embeddings=normalized(step.embeddings)) for step in steps)


def check_images(lists: IjbLists) -> IjbLists:
    """Find a missing picture now, rather than hours into the run."""
    missing = [name for name in lists.names if not _picture(lists, name).is_file()]
    if missing:
        raise MSMLError(
            f"{_picture(lists, missing[0])} does not exist. {len(missing)} of the "
            f"{len(lists.names)} pictures listed in {lists.root / 'meta'} are missing."
        )
    return lists


def pool_templates(lists: IjbLists, embedded: Iterable[ModelOutput]) -> ModelOutput:
    """Sum batches of images, in the order of the lists, into unit-length templates.

    An embedding's own length is part of its weight.
    """
    sums, overlaps, start = np.zeros(0), no_overlap(len(lists.numbers)), 0
    for batch in embedded:
        if start == 0:
            sums = np.zeros((len(lists.numbers), batch.embeddings.shape[1]))
        rows = slice(start, start + len(batch.embeddings))
        weighted = batch.embeddings * lists.weights[rows, None]
        np.add.at(sums, lists.templates[rows], weighted)
        np.add.at(overlaps, lists.templates[rows], batch.overlaps)
        start = rows.stop
    return ModelOutput(normalized(sums).astype(np.float32), overlaps)


def template_similarity(lists: IjbLists, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    similarity = np.empty(len(lists.pairs), np.float32)
    for start in range(0, len(similarity), _PAIRS_AT_ONCE):
        rows = slice(start, start + _PAIRS_AT_ONCE)
        left, right = lists.pairs[rows].T
        similarity[rows] = np.einsum("ij,ij->i", first[left], second[right])
    return similarity


def _picture(lists: IjbLists, name: str) -> Path:
    return lists.root / "loose_crop" / name


def _read_face(lists: IjbLists, index: int) -> np.ndarray:
    path = _picture(lists, lists.names[index])
    picture = read_image(path)
    try:
        return align_face(picture, lists.points[index])
    except MSMLError as error:
        raise MSMLError(f"Cannot align {path}: {error}") from None


def _best(scores: np.ndarray, share: float) -> np.ndarray:
    """Which scores are in the highest `share`."""
    return np.argsort(np.argsort(-scores)) < round(share * len(scores))


def read_ijb_lists(root: Path) -> IjbLists:
    """Read and check the lists in `root/meta/`. An error names the file and its faulty line."""
    paths = _find_lists(root)
    faces, points, pairs = (_read_list(paths[kind], kind) for kind in (_FACES, _POINTS, _PAIRS))
    points = _points_by_face(faces, points, paths)
    _check_points(points, paths[_POINTS])
    _check_labels(pairs["same"], paths[_PAIRS])
    numbers, templates = np.unique(faces["template"], return_inverse=True)
    media = np.column_stack([faces["template"], faces["medium"]])
    _, medium, sizes = np.unique(media, axis=0, return_inverse=True, return_counts=True)
    return IjbLists(
        root=root,
        names=faces["name"].tolist(),
        points=points["points"],
        weights=points["score"] / sizes[medium.ravel()],
        templates=templates,
        pairs=_renumber(pairs["templates"], numbers, paths),
        same=pairs["same"] == 1,
        numbers=numbers,
    )


def _find_lists(root: Path) -> dict[str, Path]:
    meta = root / "meta"
    files = {file.name.lower(): file for file in meta.iterdir()} if meta.is_dir() else {}
    sets = [name for name in ("ijbb", "ijbc") if any(name + end in files for end in _COLUMNS)]
    if len(sets) > 1:
        raise MSMLError(f"{meta} has lists of both IJB-B and IJB-C. Give each set its own folder.")
    prefix = sets[0] if sets else "ijbc"
    for end in _COLUMNS:
        if prefix + end not in files:
            near = (root.absolute().parent, *nearby(root))
            found = next((each for each in near if os.path.isdir(each / "meta")), None)  # noqa: PTH112
            raise MSMLError(
                f"{meta / (prefix + end)} does not exist. "
                "Give the folder of IJB-B or IJB-C that holds meta/ and loose_crop/."
                + (f" Did you mean {found}?" if found else "")
            )
    return {end: files[prefix + end] for end in _COLUMNS}


def _read_list(path: Path, kind: str) -> np.ndarray:
    check_text_size(path)
    try:
        rows = _parse(path, kind)
    except UnicodeDecodeError:
        raise MSMLError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None
    except ValueError:
        raise MSMLError(
            f"{_first_bad_line(path, kind)}. Expected {_COLUMNS[kind][1]}, separated by spaces."
        ) from None
    if len(rows) == 0:
        raise MSMLError(f"{path} is empty. Each line should hold {_COLUMNS[kind][1]}.")
    return rows


def _parse(lines: Path | list[str], kind: str) -> np.ndarray:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # About empty input.
        columns = np.dtype(_COLUMNS[kind][0])
        return np.loadtxt(lines, columns, comments=None, ndmin=1, encoding="utf-8-sig")


def _first_bad_line(path: Path, kind: str) -> str:
    """NumPy's own row numbers leave out blank lines, so find the line by halving."""
    before = 0
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        while (lines := file.readlines(1 << 20)) and _parses(lines, kind):
            before += len(lines)
    bad = bisect_left(range(len(lines)), True, key=lambda at: not _parses(lines[: at + 1], kind))
    text = "".join(lines[bad : bad + 1]).strip()
    return f"{path}, line {before + bad + 1}: cannot read {text[:120]!r}"


def _parses(lines: list[str], kind: str) -> bool:
    try:
        _parse(lines, kind)
    except ValueError:
        return False
    return True


def _points_by_face(faces: np.ndarray, points: np.ndarray, paths: dict[str, Path]) -> np.ndarray:
    if np.array_equal(faces["name"], points["name"]):
        return points
    rows = {name: row for row, name in enumerate(points["name"])}
    if len(rows) < len(points):
        name = Counter(points["name"]).most_common(1)[0][0]
        raise MSMLError(f"{paths[_POINTS]} lists {name} more than once. Keep one line for it.")
    try:
        return points[[rows[name] for name in faces["name"]]]
    except KeyError as error:
        raise MSMLError(
            f"{paths[_POINTS]} has no line for {error.args[0]}, which {paths[_FACES].name} lists."
        ) from None


def _check_points(points: np.ndarray, path: Path) -> None:
    scores = points["score"]
    sound = np.isfinite(points["points"]).all(axis=(1, 2)) & np.isfinite(scores) & (scores >= 0)
    if not sound.all():
        raise MSMLError(
            f"{path}: the line for {points['name'][~sound][0]} needs finite points, "
            "and a detector score of 0 or more."
        )


def _check_labels(labels: np.ndarray, path: Path) -> None:
    if len(odd := labels[(labels != 0) & (labels != 1)]):
        raise MSMLError(f"{path} has the label {odd[0]}. Use 1 for one person and 0 for two.")
    if labels.all() or not labels.any():
        raise MSMLError(f"{path} has only the label {labels[0]}. It needs pairs of both kinds.")


def _renumber(pairs: np.ndarray, numbers: np.ndarray, paths: dict[str, Path]) -> np.ndarray:
    renumbered = np.empty(pairs.shape, np.int32)
    for side, given in enumerate(pairs.T):
        found = numbers.searchsorted(given).clip(max=len(numbers) - 1)
        if len(unknown := given[numbers[found] != given]):
            raise MSMLError(
                f"{paths[_PAIRS]} names the template {unknown[0]}, "
                f"which has no image in {paths[_FACES].name}."
            )
        renumbered[:, side] = found
    return renumbered
