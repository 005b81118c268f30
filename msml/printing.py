"""Tables and users' names as text for a terminal or a log."""

import re
from collections.abc import Iterable, Sequence

# Control characters, line breaks, and the marks that turn the direction of writing.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: object) -> str:
    """The text on one line, with escape codes spelled out so that a terminal does not obey them."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], str(text))


def format_table(
    header: Sequence[str], rows: Iterable[Sequence[object]], text_columns: int = 1
) -> str:
    """A table whose first `text_columns` hold names, and the rest figures. None is shown as `-`.

    Cells are shown as they are given, so the person `007` stays `007`.
    """
    from tabulate import tabulate  # Commands that print no table start sooner without it.

    cells = [["-" if cell is None else printable(cell) for cell in row] for row in rows]
    sides = ["left" if column < text_columns else "right" for column in range(len(header))]
    names = [printable(name) for name in header]
    return tabulate(cells, names, "plain", disable_numparse=True, colalign=sides if cells else None)
