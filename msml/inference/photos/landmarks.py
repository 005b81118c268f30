"""Landmark tables: a photo's path and five (x, y) points on each line."""

import posixpath
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from msml.errors import MSMLError
from msml.files import fold_name
from msml.image_files import is_image_name
from msml.inference.photos.alignment import misfit
from msml.tables import Row, read_rows

_COORDINATES = [f"{axis}{point}" for point in range(1, 6) for axis in "xy"]
_NAMED_POINTS = (
    "l(eft)?eye|eyel(eft)?|le",
    "r(ight)?eye|eyer(ight)?|re",
    "nose(tip)?|nt",
    "l(eft)?mouth(corner)?|mouth(corner)?l(eft)?(corner)?|lcm",
    "r(ight)?mouth(corner)?|mouth(corner)?r(ight)?(corner)?|rcm",
)
_OTHER_SIDE = [1, 0, 2, 4, 3]
_FILE_COLUMNS = ("file", "filename", "path", "image", "photo", "name")
_NUMBER = re.compile(r"[-+]?(\d{1,9}([.,]\d*)?|[.,]\d+)([eE][-+]?0*\d)?")
_EXPECTED = f"expected the columns file,{','.join(_COORDINATES)}"


def read_landmarks(path: Path, folder: Path, photos: Sequence[str]) -> dict[str, np.ndarray]:
    """Each row's (5, 2) points, by the photo's POSIX path within `folder`.

    A path that differs from one in `photos` only in its spelling gets the name in `photos`.
    """
    rows, columns, has_sides = _find_columns(path, read_rows(path))
    known = set(photos)
    by_spelling = {fold_name(name): name for name in photos}
    root = f"{folder.absolute().as_posix()}/"
    table: dict[str, np.ndarray] = {}
    names_images = any(is_image_name(cell) for row in rows for cell in row.cells[columns[0] :][:1])
    for line, cells in rows:
        file, *numbers = (cells[column] if column < len(cells) else "" for column in columns)
        if names_images and len(cells) > 2 and not is_image_name(file):  # Such as a row of totals.
            continue
        if not any(numbers) and len(cells) > 1:  # A photo in which the table's maker found no face.
            continue
        for column, number in zip(_COORDINATES, numbers, strict=True):
            if not _is_number(number):
                raise MSMLError(
                    f"{path}, line {line}: {column} is {number[:40]!r}, not a number; {_EXPECTED}."
                )
        points = np.array([float(number.replace(",", ".")) for number in numbers]).reshape(5, 2)
        if has_sides:  # "Left" is the viewer's to some, and the person's own to others.
            with suppress(MSMLError):
                points = min(points, points[_OTHER_SIDE], key=misfit)
        name = posixpath.normpath(file.replace("\\", "/")).removeprefix(root)
        name = name if name in known else by_spelling.get(fold_name(name), name)
        if not np.array_equal(table.setdefault(name, points), points):
            raise MSMLError(f"{path}, line {line}: {file} is listed twice. Keep one of its rows.")
    if not table:
        raise MSMLError(f"{path} holds no landmarks; {_EXPECTED}.")
    return table


def _find_columns(path: Path, rows: list[Row]) -> tuple[list[Row], list[int], bool]:
    """The rows below any titles, their file and ten coordinates, and whether points are named."""
    for start, (line, cells) in enumerate(rows):
        names = [re.sub(r"[\W_]", "", cell.lower()) for cell in cells]
        named = _columns_of(names, _NAMED_POINTS)
        if columns := named or _numbered_columns(names):
            body = [row for row in rows[start + 1 :] if row.cells != cells]
            others = [name for at, name in enumerate(names) if at not in columns]
            if not others and body and len(body[0].cells) > len(cells):  # As CelebA's.
                names, others, columns = ["file", *names], ["file"], [at + 1 for at in columns]
            file = next((name for name in (*_FILE_COLUMNS, *others) if name in others), None)
            if file is None:
                raise MSMLError(f"{path}, line {line}: no column names the photo; {_EXPECTED}.")
            _check_widths(path, body, len(names))
            return body, [names.index(file), *columns], bool(named)
        if sum(map(_is_number, cells)) > 2:
            above = [cell for cell in rows[start - 1].cells if cell] if start else []
            if len(above) >= len(_COORDINATES):
                raise MSMLError(
                    f"{path}: cannot tell the points apart by the header {','.join(above):.200}; "
                    f"{_EXPECTED}."
                )
            _check_widths(path, rows[start:], 1 + len(_COORDINATES))
            return rows[start:], list(range(1 + len(_COORDINATES))), False
    return [], [], False


def _numbered_columns(names: list[str]) -> list[int] | None:
    """Points numbered from 1 or from 0. With six or more, it is unknown which five are meant."""
    word = "(p|pt|kp|lm|lmk|point|landmark)?"
    from_one, from_zero = (
        _columns_of(names, [f"{word}{number}" for number in range(first, first + 5)])
        for first in (1, 0)
    )
    return None if from_one and from_zero else from_one or from_zero


def _columns_of(names: list[str], points: Sequence[str]) -> list[int] | None:
    """Where each point's x and y are, if each is there once. `points` are patterns."""
    columns = []
    for point in points:
        for axis in "xy":
            pattern = f"{axis}({point})|({point}){axis}"
            found = [at for at, name in enumerate(names) if re.fullmatch(pattern, name)]
            if len(found) != 1:
                return None
            columns += found
    return columns


def _check_widths(path: Path, rows: list[Row], width: int) -> None:
    for line, cells in rows:
        if any(cells[width:]):
            raise MSMLError(f"{path}, line {line}, has over {width} columns; {_EXPECTED}.")


def _is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None
