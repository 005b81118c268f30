"""A user's table that puts people or files into groups, such as by age or by camera."""

import logging
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from msml.errors import MSMLError, choices_hint
from msml.files import fold_name
from msml.tables import Row, person_in_name, read_table, whole_number

logger = logging.getLogger(__name__)

_UNLISTED = "(not listed)"
_MOST_GROUPS = 200


class GroupTable:
    """A table whose one column names people or files, and another (`column`) their group."""

    def __init__(self, path: str | Path, column: str | None = None) -> None:
        self.path = Path(path)
        rows, comments, _ = read_table(self.path)
        self._width = max((len(row.cells) for row in rows), default=0)
        if self._width < 2:
            raise MSMLError(
                f"{path} needs two columns: a person or a file, and the group that it is in."
            )
        self._rows = rows
        self._group_column: int | None = None
        if column is not None:
            header, self._group_column = self._find_header(column, comments)
            if header not in comments:
                self._rows = [row for row in rows if row.line > header.line]

    def split(self, names: Sequence[Sequence[str]], source: str) -> dict[str, np.ndarray]:
        """A boolean mask for each group. Each item comes with all its names, the best first."""
        found = self._look_up(names, source)
        counts = Counter(found)
        if len(counts) > _MOST_GROUPS:
            raise MSMLError(
                f"{self.path} makes {len(counts):,} groups, and the limit is {_MOST_GROUPS}. "
                "Choose another column with --group-by, or put its values into ranges."
            )
        if counts[_UNLISTED]:
            logger.warning(
                f"{self.path} gives no group for {counts[_UNLISTED]} of the {len(found)} in "
                f"{source}, such as '{names[found.index(_UNLISTED)][-1]}'. They are shown as "
                f"{_UNLISTED}."
            )
        groups = np.array(found, object)
        order = sorted(counts, key=lambda group: (group == _UNLISTED, fold_name(group)))
        return {group: groups == np.array(group, object) for group in order}

    def _find_header(self, column: str, comments: list[Row]) -> tuple[Row, int]:
        # A comment that is no header may well mention the column, but seldom has the rows' width.
        widths = {len(row.cells) for row in self._rows}
        fitting = [row for row in comments if len(row.cells) in widths]
        for row in (*self._rows, *reversed(fitting)):
            cells = [fold_name(cell.lstrip("#")) for cell in row.cells]
            if (name := fold_name(column.lstrip("#"))) in cells and _filled(row) > 1:
                return row, cells.index(name)
        header = max(sorted([*self._rows, *fitting]), key=_filled)
        hint = choices_hint(column, filter(None, header.cells))
        raise MSMLError(f"{self.path} has no column '{column}'. {hint}")

    def _look_up(self, names: Sequence[Sequence[str]], source: str) -> list[str]:
        """Each item's group, by the column that names most of them."""
        known = defaultdict(set)
        for name in (name for each in names for name in each):
            known[_key(name)].add(name)
        matches = {
            column: [row for row in self._rows if _key(_cell(row, column)) in known]
            for column in range(self._width)
            if column != self._group_column
        }
        named = {at: len({_cell(row, at) for row in rows}) for at, rows in matches.items()}
        if not any(named.values()):
            raise MSMLError(
                f"{self.path} names nothing in {source}. One of its columns should hold names "
                f"such as '{names[0][-1]}'."
            )
        best = [column for column, count in named.items() if count == max(named.values())]
        readings = [
            [next((listed[name] for name in each if name in listed), _UNLISTED) for each in names]
            for listed in (self._groups_by_name(matches[column], column, known) for column in best)
        ]
        if any(reading != readings[0] for reading in readings):
            raise MSMLError(
                f"Columns {best[0] + 1} and {best[-1] + 1} of {self.path} could both hold the "
                f"names in {source}. Remove one, or name the column of groups with --group-by."
            )
        return readings[0]

    def _groups_by_name(
        self, rows: list[Row], name_column: int, known: Mapping[str, set[str]]
    ) -> dict[str, str]:
        """Each name's group. A cell means the name that it spells, or else the only one like it."""
        column = self._group_column
        if column is None:
            column = self._only_other_column(rows, name_column)
        spelled_out = {row.cells[name_column] for row in rows}
        spellings: dict[str, str] = {}
        listed: dict[str, str] = {}
        for row in (row for row in rows if _cell(row, column)):
            cell, where = row.cells[name_column], f"{self.path}, line {row.line},"
            alike = known[_key(cell)]
            meant = [cell] if cell in alike else sorted(alike - spelled_out)
            if len(meant) > 1:
                raise MSMLError(
                    f"{where} has '{cell}', which could be '{meant[0]}' or '{meant[1]}'. "
                    "Spell it as one of them."
                )
            group = spellings.setdefault(_key(row.cells[column]), row.cells[column])
            if meant and (earlier := listed.setdefault(meant[0], group)) != group:
                raise MSMLError(
                    f"{where} puts '{cell}' in '{group}', and an earlier line in '{earlier}'. "
                    "Keep one of them."
                )
        return listed

    def _only_other_column(self, rows: list[Row], name_column: int) -> int:
        others = [
            at
            for at in range(self._width)
            if at != name_column and any(_cell(row, at) for row in rows)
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


def _filled(row: Row) -> int:
    """How many cells hold something. The first counts anyway, since it may head row numbers."""
    return 1 + sum(map(bool, row.cells[1:]))


def _key(name: str) -> str:
    """A name as it is compared. Spreadsheets turn the person 007 into 7 or 7.0."""
    if (number := whole_number(name)) is not None:
        return str(number)
    return " ".join(fold_name(name).split()).replace("\\", "/").removeprefix("./")
