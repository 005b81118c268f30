"""The list of people whom two sets share: `msml-inspect` writes it, and `msml-pack` reads it."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from msml.data.formats import find_records, find_stream
from msml.data.sources import StoredSet
from msml.errors import MSMLError
from msml.files import Paths, as_paths, fold_name
from msml.tables import column_names, read_table, whole_number

Person = tuple[int, int]
"""The number of a set, and a label in it."""
_COLUMNS = ("set", "person", "otherset", "otherperson")


class SharedPerson(NamedTuple):
    """A row of the list. `face` and `other_face` say where a face of each can be seen."""

    set: str
    person: str
    other_set: str
    other_person: str
    similarity: float
    face: str
    other_face: str


def read_shared_people(
    lists: Paths, sets: Sequence[StoredSet], need_both: bool = False
) -> list[list[Person]]:
    """For each row, those of its two people who are in `sets`. A row must have one, or both."""
    numbers = {file.resolve(): n for n, each in enumerate(sets) for file in each.files}

    @cache
    def number_of(text: str, folder: Path) -> int | None:
        path = folder / Path(text.replace("\\", "/")).expanduser()
        stream = find_stream([path])
        return numbers.get((find_records(path) or (stream.files[0] if stream else path)).resolve())

    labels = cache(lambda number: _Labels(sets[number]))
    rows = []
    for path in as_paths(lists):
        for line, cells in _rows(path):
            row = []
            for text, name in (cells[:2], cells[2:]):
                if text and name and (number := number_of(text, path.parent)) is not None:
                    if (label := labels(number).find(name)) is None:
                        raise MSMLError(
                            f"{path}, line {line}: {sets[number].path} has nobody called {name!r}, "
                            "or several. Correct the name, or delete the line."
                        )
                    row.append((number, label))
            if len(row) < 1 + need_both:
                raise MSMLError(
                    f"{path}, line {line}, must name {'two people' if need_both else 'a person'} "
                    f"of the sets being packed, but has {', '.join(cells)}. Its paths start from "
                    "the list's folder. Correct or delete the line, or pack those sets."
                )
            rows.append(row)
    return rows


def _rows(path: Path) -> list[tuple[int, list[str]]]:
    """Each line below the header, with its cells in the order of `_COLUMNS`."""
    table = read_table(path)
    for header in sorted(table.rows + table.comments):
        if {"set", "person"} <= set(names := column_names(header)):
            rows = [row for row in table.rows if row.line > header.line]
            named = [
                (row.line, dict(zip(names, row.cells, strict=False)))
                for row in rows
                if column_names(row) != names  # As when two lists are put together.
            ]
            return [(line, [cells.get(name, "") for name in _COLUMNS]) for line, cells in named]
    raise MSMLError(
        f"{path} is no list of people. It needs a header with the columns 'set' and 'person', "
        "and for joining 'other_set' and 'other_person', as msml-inspect --output writes it."
    )


class _Labels:
    """Finds a person by name, even after a spreadsheet has made 45 of 0000045."""

    def __init__(self, people: StoredSet) -> None:
        self._labels: dict[object, list[int]] = {}
        for label in people.counts:
            for key in self._keys(people.name(label)):
                self._labels.setdefault(key, []).append(label)

    def find(self, name: str) -> int | None:
        keys = (*self._keys(name), *self._keys(name.removeprefix("'")))
        found = next(filter(None, map(self._labels.get, keys)), [])
        return found[0] if len(found) == 1 else None

    @staticmethod
    def _keys(name: str) -> list[object]:
        """From the strictest to the loosest."""
        written = name.strip().encode(errors="backslashreplace")
        number = whole_number(name.strip())
        return [written, fold_name(written.decode()) if number is None else number]
