"""Users' small tables, such as pair lists and landmarks, however they were saved."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from msml.errors import MSMLError
from msml.files import read_text

_MARKS = "\t;,|"
_COMMENT = re.compile(r"#+(\s+|$)")
_DECIMAL_COMMA = re.compile(r"(?<![^;|])\s*[-+]?\d+,\d+([eE][-+]?\d+)?\s*(?![^;|])")
_LINES_SAMPLED = 2000
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


class Row(NamedTuple):
    """A row's cells, and the number of its first line in the file, from 1."""

    line: int
    cells: list[str]


class Table(NamedTuple):
    rows: list[Row]
    comments: list[Row]
    """The lines that begin with `# `, without it. They are never data, but one may be the header:
    NumPy writes it so, and a column of row numbers is often headed `#`."""
    delimiter: str

    def comments_above(self, row: Row) -> list[Row]:
        """The comments before `row`, the nearest first."""
        return [comment for comment in reversed(self.comments) if comment.line < row.line]


def read_table(path: Path) -> Table:
    """The rows that hold anything, split at tabs, semicolons, commas, bars or else spaces."""
    lines = read_text(path).split("\n")
    delimiter = _delimiter(lines)
    if delimiter == " ":
        lines = [line.replace("\t", " ").rstrip() for line in lines]
    reader = csv.reader([*lines, ""], delimiter=delimiter, skipinitialspace=True)
    table, row, end = Table([], [], delimiter), Row(0, []), 0
    try:
        for cells in reader:
            row, end = Row(end + 1, [cell.strip() for cell in cells]), reader.line_num
            if any(row.cells) and not re.match(r"sep=.?$", row.cells[0]):
                (table.comments if _COMMENT.match(row.cells[0]) else table.rows).append(row)
    except csv.Error as error:
        raise MSMLError(f"{path}, line {end + 1}, is no row of a table: {error}.") from None
    if row.cells:  # The empty line that was added has been taken into a cell.
        raise MSMLError(f'{path}, line {row.line}, opens a quote (") that is never closed.')
    last = table.rows[-1].cells if table.rows else [""]
    for _, cells in table.comments:
        heads_numbers = len(cells) == len(last) and whole_number(last[0]) is not None
        cells[0] = _COMMENT.sub("", cells[0], 1)
        if delimiter == " " and not heads_numbers:
            del cells[0]
    return table


def column_names(header: Row) -> list[str]:
    """A header's names as lower-case letters and digits. Its separator may not be the rows'."""
    cells = header.cells
    if not any(cells[1:]) and cells:
        marks = _MARKS if any(mark in cells[0] for mark in _MARKS) else " "
        cells = re.split(f"[{marks}] *", cells[0])
    return [re.sub(r"[\W_]", "", cell.lower()) for cell in cells]


def _delimiter(lines: list[str]) -> str:
    """Of the marks that most lines hold, the one that is least like punctuation within a cell."""
    sample = (line.strip() for line in lines[:_LINES_SAMPLED])
    filled = [re.sub(r'"[^"]*"', "x", line) for line in sample if line and not _COMMENT.match(line)]
    filled = [_DECIMAL_COMMA.sub("0", x) if ";" in x or "|" in x else x for x in filled]

    def likelihood(mark: str) -> tuple[int, ...]:
        counts = Counter(line.count(mark) for line in filled if mark in line)
        [(usual, agreeing)] = counts.most_common(1)
        unspaced = sum(line.count(mark) > line.count(f"{mark} ") for line in filled)
        return mark == "\t", counts.total(), unspaced, agreeing, usual

    marks = [mark for mark in _MARKS if 2 * sum(mark in line for line in filled) > len(filled)]
    return max(marks, key=likelihood, default=" ")


def whole_number(cell: str) -> int | None:
    """The number in a cell, or None. Spreadsheets may write 4.0 or 4,0, and NumPy 4.000e+00."""
    if not re.fullmatch(r"\d{1,9}([.,]0+|([.,]\d{0,30})?[eE][-+]?0{0,2}\d)?", cell):
        return None
    number = float(cell.replace(",", "."))
    return int(number) if number.is_integer() else None


def person_in_name(stem: str) -> str | None:
    """`Ann_Lee` for the file `Ann_Lee_0012`."""
    match = re.fullmatch(r"(.*[^_ -])(?:[_ -]+\d+|[_ ]?\(\d+\))", stem)
    return match[1] if match else None


def as_csv(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """The text of a CSV file that a spreadsheet opens safely."""
    text = io.StringIO()
    csv.writer(text).writerows([_csv_cell(cell) for cell in row] for row in (header, *rows))
    return "\ufeff" + text.getvalue()  # The byte-order mark is how spreadsheets tell UTF-8.


def _csv_cell(value: Any) -> Any:
    """Quote a name such as `=1+1`, which a spreadsheet would run as a formula."""
    value = " ".join(value) if isinstance(value, list) else value
    is_formula = isinstance(value, str) and value.lstrip(" ").startswith(_FORMULA_STARTS)
    return f"'{value}" if is_formula else value
