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
from msml.tables import Row, Table, column_names, read_table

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
# How NumPy, pandas, R, spreadsheets and databases write a number that is not there.
_MISSING = re.compile(r"[-+]?(nan|inf)|#?n/?a|<na>|none|null|-|", re.IGNORECASE)
_EXPECTED = f"expected the columns file,{','.join(_COORDINATES)}"


def read_landmarks(path: Path, folder: Path, photos: Sequence[str]) -> dict[str, np.ndarray]:
    """Each row's (5, 2) points, by the photo's POSIX path within `folder`.

    A path that differs from one in `photos` only in its spelling gets the name in `photos`. A
    photo whose row lacks a point, because the table's maker found no face, is left out.
    """
    rows, columns, has_sides = _find_columns(path, read_table(path))
    known = set(photos)
    by_spelling = {fold_name(name): name for name in photos}
    root = f"{folder.absolute().as_posix()}/"
    table: dict[str, np.ndarray] = {}
    names_images = any(is_image_name(cell) for row in rows for cell in row.cells[columns[0] :][:1])
    fault = None
    for line, cells in rows:
        file, *numbers = (cells[column] if column < len(cells) else "" for column in columns)
        if names_images and len(cells) > 2 and not is_image_name(file):  # Such as a row of totals.
            continue
        if not any(numbers) and len(cells) > 1:
            continue
        if odd := [at for at, number in enumerate(numbers) if not _is_number(number)]:
            is_cut = len(cells) <= max(columns) and len(odd) < len(numbers)
            wrong = [at for at in odd if is_cut or not _MISSING.fullmatch(numbers[at])]
            at = (wrong or odd)[0]
            fault = MSMLError(
                f"{path}, line {line}: {_COORDINATES[at]} is {numbers[at][:40]!r}, not a number; "
                f"{_EXPECTED}."
            )
            if wrong:
                raise fault
            continue
        points = np.array([float(number.replace(",", ".")) for number in numbers]).reshape(5, 2)
        if has_sides:  # "Left" is the viewer's to some, and the person's own to others.
            with suppress(MSMLError):
                points = min(points, points[_OTHER_SIDE], key=misfit)
        name = posixpath.normpath(file.replace("\\", "/")).removeprefix(root)
        name = name if name in known else by_spelling.get(fold_name(name), name)
        if not np.array_equal(table.setdefault(name, points), points):
            raise MSMLError(f"{path}, line {line}: {file} is listed twice. Keep one of its rows.")
    if not table:
        raise fault or MSMLError(f"{path} holds no landmarks; {_EXPECTED}.")
    return table


def _find_columns(path: Path, table: Table) -> tuple[list[Row], list[int], bool]:
    """The rows below any titles, their file and ten coordinates, and whether points are named."""
    rows = table.rows
    first = next((at for at, row in enumerate(rows) if _holds_points(row)), None)
    if first is None:
        return [], [], False
    titles = rows[:first]
    headers = [*titles, *table.comments_above(rows[first])]
    for header in headers:
        names = column_names(header)
        named = _columns_of(names, _NAMED_POINTS)
        if columns := named or _numbered_columns(names):
            body = [row for row in rows if row.line > header.line and row.cells != header.cells]
            width = len(rows[first].cells)
            if len(names) == len(columns) < width:  # As CelebA's, which has no name for the file.
                names, columns = ["file", *names], [at + 1 for at in columns]
            others = [at for at in range(len(names)) if at not in columns]
            if not others:
                raise MSMLError(
                    f"{path}, line {header.line}: no column names the photo; {_EXPECTED}."
                )
            _check_widths(path, body, len(names))
            return body, [_file_column(others, names, rows[first]), *columns], bool(named)
    for header in headers:
        names = list(filter(None, column_names(header)))
        is_like_one = sum(bool(re.search(r"^[xy]|[xy]\d*$", name)) for name in names) >= len(
            _COORDINATES
        )
        if is_like_one or (
            header in titles[-1:] and sum(map(bool, header.cells)) >= len(_COORDINATES)
        ):
            raise MSMLError(
                f"{path}: cannot tell the points apart by the header "
                f"{','.join(header.cells):.200}; {_EXPECTED}."
            )
    _check_widths(path, rows[first:], 1 + len(_COORDINATES))
    return rows[first:], list(range(1 + len(_COORDINATES))), False


def _holds_points(row: Row) -> bool:
    """Or says that there are none."""
    cells = list(filter(None, row.cells))
    return sum(bool(_is_number(cell) or _MISSING.fullmatch(cell)) for cell in cells) > 2


def _file_column(others: list[int], names: list[str], first: Row) -> int:
    """The column with an image's name in it, or else the one that is headed most like it."""
    headed = [at for name in _FILE_COLUMNS for at in others if names[at] == name] + others
    return next((at for at in headed if any(map(is_image_name, first.cells[at:][:1]))), headed[0])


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
