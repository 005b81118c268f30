"""The lists of IJB-B and IJB-C, in InsightFace's layout."""

import os
import warnings
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from msml.errors import MSMLError
from msml.files import check_text_size, nearby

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
    """Templates are numbered from 0 here, whatever their numbers in the files."""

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


def read_ijb_lists(root: Path) -> IjbLists:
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
    while len(lines) > 1:
        half = len(lines) // 2
        if _parses(lines[:half], kind):
            before, lines = before + half, lines[half:]
        else:
            lines = lines[:half]
    return f"{path}, line {before + 1}: cannot read {''.join(lines).strip()[:120]!r}"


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
