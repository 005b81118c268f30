"""Users' small tables, such as pair lists and landmarks, however they were saved."""

import csv
import re
from pathlib import Path
from typing import NamedTuple

from msml.errors import MSMLError
from msml.files import read_text


class Row(NamedTuple):
    line: int
    cells: list[str]


def read_rows(path: Path) -> list[Row]:
    """The rows that hold anything, split at tabs, semicolons, commas, bars or else spaces."""
    lines = read_text(path).split("\n")
    filled = [re.sub(r'"[^"]*"', "x", line.strip()) for line in lines if line.strip()]
    delimiter = next(
        (mark for mark in "\t;,|" if 2 * sum(mark in line for line in filled) > len(filled)), " "
    )
    if delimiter == " ":
        lines = [line.replace("\t", " ") for line in lines]
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [
            Row(reader.line_num, [cell.strip() for cell in cells])
            for cells in reader
            if cells and not re.match(r"sep=.?$|#(\s|$)", cells[0])
        ]
    except csv.Error as error:
        raise MSMLError(f"{path}, line {reader.line_num}, is no row of a table: {error}.") from None
    return [row for row in rows if any(row.cells)]


def whole_number(cell: str) -> int | None:
    """Spreadsheets may write 4 as 4.0 or 4,0, and NumPy as 4.000e+00."""
    if not re.fullmatch(r"\d{1,9}([.,]0+|([.,]\d{0,30})?[eE][-+]?0{0,2}\d)?", cell):
        return None
    number = float(cell.replace(",", "."))
    return int(number) if number.is_integer() else None


def person_in_name(stem: str) -> str | None:
    """`Ann_Lee` for the file `Ann_Lee_0012`."""
    match = re.fullmatch(r"(.*[^_ -])(?:[_ -]+\d+|[_ ]?\(\d+\))", stem)
    return match[1] if match else None
