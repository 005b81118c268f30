"""The list of people whom two sets share: `msml-inspect` writes it, and `msml-pack` reads it."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from msml.data.formats import find_records, find_stream
from msml.data.sources import StoredSet, person_name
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
        """The place in `sets` of the set that a cell names."""
        path = folder / Path(text.replace("\\", "/")).expanduser()
        stream = find_stream(path)
        return numbers.get((find_records(path) or (stream.files[0] if stream else path)).resolve())

    labels = cache(lambda number: _labels_by_spelling(sets[number]))
    rows = []
    for path in as_paths(lists):
        for line, cells in _rows(path):
            row = []
            for text, name in (cells[:2], cells[2:]):
                if text and name and (number := number_of(text, path.parent)) is not None:
                    if (label := _find_label(labels(number), name)) is None:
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


def _labels_by_spelling(stored: StoredSet) -> dict[object, list[int]]:
    labels = defaultdict(list)
    for label in stored.counts:
        for spelling in _spellings(person_name(stored.faces, label)):
            labels[spelling].append(label)
    return labels


def _find_label(labels: dict[object, list[int]], name: str) -> int | None:
    """The label of the one person of this name, or None if there is nobody or several."""
    spellings = _spellings(name) + _spellings(name.removeprefix("'"))
    found = next(filter(None, map(labels.get, spellings)), [])
    return found[0] if len(found) == 1 else None


def _spellings(name: str) -> list[object]:
    """A name as it is written, and then loosely, since a spreadsheet makes 45 of 0000045."""
    written = name.strip().encode(errors="backslashreplace")
    number = whole_number(name.strip())
    return [written, fold_name(written.decode()) if number is None else number]
