"""A user's table that puts people or files into groups, such as by age or by camera."""

import logging
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from msml.errors import MSMLError, choices_hint
from msml.files import fold_name
from msml.tables import Row, person_in_name, read_rows, whole_number

logger = logging.getLogger(__name__)

UNLISTED = "(not listed)"
_MOST_GROUPS = 200


class GroupTable:
    """One column names people or files. Another, `column` if there are several, is their group."""

    def __init__(self, path: str | Path, column: str | None = None) -> None:
        self.path = Path(path)
        rows = read_rows(self.path)
        self._width = max((len(row.cells) for row in rows), default=0)
        if self._width < 2:
            raise MSMLError(
                f"{path} needs two columns: a person or a file, and the group that it is in."
            )
        self._rows = rows
        self._group_column: int | None = None
        if column is not None:
            header, self._group_column = self._find_header(column)
            self._rows = [row for row in rows if row.line > header.line]

    def split(self, names: Sequence[Sequence[str]], source: str) -> dict[str, np.ndarray]:
        """A boolean mask for each group. Each item comes with all its names, the best first."""
        keys = [[_key(name) for name in each] for each in names]
        found = self._look_up(keys, names[0][-1], source)
        counts = Counter(found)
        if len(counts) > _MOST_GROUPS:
            raise MSMLError(
                f"{self.path} makes {len(counts):,} groups, and the limit is {_MOST_GROUPS}. "
                "Choose another column with --group-by, or put its values into ranges."
            )
        if counts[UNLISTED]:
            logger.warning(
                "%s gives no group for %d of the %d in %s, such as '%s'. They are shown as %s.",
                self.path,
                counts[UNLISTED],
                len(found),
                source,
                names[found.index(UNLISTED)][-1],
                UNLISTED,
            )
        groups = np.array(found, object)
        order = sorted(counts, key=lambda group: (group == UNLISTED, fold_name(group)))
        return {group: groups == np.array(group, object) for group in order}

    def _find_header(self, column: str) -> tuple[Row, int]:
        for row in self._rows:
            cells = [fold_name(cell) for cell in row.cells]
            if fold_name(column) in cells and sum(map(bool, cells)) > 1:
                return row, cells.index(fold_name(column))
        header = max(self._rows, key=lambda row: sum(map(bool, row.cells)))
        hint = choices_hint(column, filter(None, header.cells))
        raise MSMLError(f"{self.path} has no column '{column}'. {hint}")

    def _look_up(self, keys: list[list[str]], example: str, source: str) -> list[str]:
        """Each item's group, by the column that names most of them."""
        known = {key for each in keys for key in each}
        matches = {
            column: [row for row in self._rows if _key(_cell(row, column)) in known]
            for column in range(self._width)
            if column != self._group_column
        }
        named = {at: len({_cell(row, at) for row in rows}) for at, rows in matches.items()}
        if not any(named.values()):
            raise MSMLError(
                f"{self.path} names nothing in {source}. One of its columns should hold names "
                f"such as '{example}'."
            )
        best = [column for column, count in named.items() if count == max(named.values())]
        readings = [
            [next((listed[key] for key in each if key in listed), UNLISTED) for each in keys]
            for listed in (self._groups_by_key(matches[column], column) for column in best)
        ]
        if any(reading != readings[0] for reading in readings):
            raise MSMLError(
                f"Columns {best[0] + 1} and {best[-1] + 1} of {self.path} could both hold the "
                f"names in {source}. Remove one, or name the column of groups with --group-by."
            )
        return readings[0]

    def _groups_by_key(self, rows: list[Row], key_column: int) -> dict[str, str]:
        column = self._group_column
        if column is None:
            column = self._only_other_column(rows, key_column)
        spellings: dict[str, str] = {}
        listed: dict[str, str] = {}
        for row in rows:
            if cell := _cell(row, column):
                group = spellings.setdefault(_key(cell), cell)
                if (earlier := listed.setdefault(_key(row.cells[key_column]), group)) != group:
                    raise MSMLError(
                        f"{self.path}, line {row.line}, puts '{row.cells[key_column]}' in "
                        f"'{group}', and an earlier line in '{earlier}'. Keep one of them."
                    )
        return listed

    def _only_other_column(self, rows: list[Row], key_column: int) -> int:
        others = [
            at
            for at in range(self._width)
            if at != key_column and any(_cell(row, at) for row in rows)
        ]
        if len(others) != 1:
            raise MSMLError(
                f"{self.path} has {len(others)} columns beside the names. Give the table a "
                "header, and choose the column of groups with --group-by NAME."
            )
        return others[0]


def names_of_file(file: Path, person: str | None = None) -> list[str]:
    """What a table may call an image: any end of its path, then its person."""
    parts = file.absolute().parts
    endings = [Path(*parts[start:]).as_posix() for start in range(len(parts))]
    if person is not None:
        return [*endings, person]
    return [*endings, *filter(None, [person_in_name(file.stem)]), parts[-2]]


def _cell(row: Row, column: int) -> str:
    return row.cells[column] if column < len(row.cells) else ""


def _key(name: str) -> str:
    """Spreadsheets turn the person 007 into 7 or 7.0."""
    if (number := whole_number(name)) is not None:
        return str(number)
    return " ".join(fold_name(name).split()).replace("\\", "/").removeprefix("./")
