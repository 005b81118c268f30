"""Landmark tables: a photo's path and five (x, y) points on each line."""

import posixpath
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from msml.errors import MSMLError
from msml.files import fold_name
from msml.tables import Row, read_rows

_COORDINATES = [f"{axis}{point}" for point in range(1, 6) for axis in "xy"]
_FILE_COLUMNS = ("file", "filename", "path", "image", "photo", "name")
_NUMBER = re.compile(r"[-+]?(\d{1,9}([.,]\d*)?|[.,]\d+)([eE][-+]?0*\d)?")
_EXPECTED = f"expected the columns file,{','.join(_COORDINATES)}"


def read_landmarks(path: Path, folder: Path, photos: Sequence[str]) -> dict[str, np.ndarray]:
    """Each row's (5, 2) points, by the photo's POSIX path within `folder`.

    A path that differs from one in `photos` only in its spelling gets the name in `photos`.
    """
    rows, columns = _find_columns(path, read_rows(path))
    known = set(photos)
    by_spelling = {fold_name(name): name for name in photos}
    root = f"{folder.absolute().as_posix()}/"
    table: dict[str, np.ndarray] = {}
    for line, cells in rows:
        file, *numbers = (cells[column] if column < len(cells) else "" for column in columns)
        if not any(numbers) and len(cells) > 1:  # A photo in which the table's maker found no face.
            continue
        for column, number in zip(_COORDINATES, numbers, strict=True):
            if not _is_number(number):
                raise MSMLError(
                    f"{path}, line {line}: {column} is {number[:40]!r}, not a number; {_EXPECTED}."
                )
        points = np.array([float(number.replace(",", ".")) for number in numbers])
        name = posixpath.normpath(file.replace("\\", "/")).removeprefix(root)
        name = name if name in known else by_spelling.get(fold_name(name), name)
        if not np.array_equal(table.setdefault(name, points.reshape(5, 2)).ravel(), points):
            raise MSMLError(f"{path}, line {line}: {file} is listed twice. Keep one of its rows.")
    if not table:
        raise MSMLError(f"{path} holds no landmarks; {_EXPECTED}.")
    return table


def _find_columns(path: Path, rows: list[Row]) -> tuple[list[Row], list[int]]:
    """The rows below any titles, and the columns of the file and the ten coordinates."""
    for start, (line, cells) in enumerate(rows):
        names = [re.sub(r"[\W_]", "", cell.lower()) for cell in cells]
        if set(_COORDINATES) <= set(names):
            others = [name for name in names if name not in _COORDINATES]
            file = next((name for name in (*_FILE_COLUMNS, *others) if name in others), None)
            if file is None:
                raise MSMLError(f"{path}, line {line}: no column names the photo; {_EXPECTED}.")
            body = [row for row in rows[start + 1 :] if row.cells != cells]
            _check_widths(path, body, len(cells))
            return body, [names.index(name) for name in (file, *_COORDINATES)]
        if sum(map(_is_number, cells)) > 2:
            _check_widths(path, rows[start:], 1 + len(_COORDINATES))
            return rows[start:], list(range(1 + len(_COORDINATES)))
    return [], []


def _check_widths(path: Path, rows: list[Row], width: int) -> None:
    for line, cells in rows:
        if any(cells[width:]):
            raise MSMLError(f"{path}, line {line}, has over {width} columns; {_EXPECTED}.")


def _is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None
