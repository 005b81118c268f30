"""What a terminal or a log shows: tables, users' names and progress."""

import logging
import re
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import TypeVar

T = TypeVar("T")

# Control characters, line breaks, and the marks that turn the direction of writing.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")

_SECONDS_BETWEEN_LINES = 15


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


def printable(text: object) -> str:
    """The text on one line, with escape codes spelled out so that a terminal does not obey them."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], str(text))


def track(items: Iterable[T], description: str, total: int) -> Iterator[T]:
    """Yield `items`. Long work gets a bar on a terminal, or plain lines in a log, on stderr."""
    if sys.stderr.isatty():
        from tqdm import tqdm  # Slow to import, and of no use to a log.

        yield from tqdm(items, desc=description, total=total, leave=False, delay=1)
        return
    start = reported = time.monotonic()
    for done, item in enumerate(items, 1):
        yield item
        now = time.monotonic()
        if now - reported >= _SECONDS_BETWEEN_LINES:
            reported = now
            left = timedelta(seconds=round((now - start) / done * (total - done)))
            print(f"{description}: {done / total:.0%}, {left} left", file=sys.stderr, flush=True)


@contextmanager
def at_level(level: int, *loggers: logging.Logger) -> Iterator[None]:
    """Set the loggers to `level` for a while, and then give them their own levels back."""
    before = {logger: logger.level for logger in loggers}
    for logger in loggers:
        logger.setLevel(level)
    try:
        yield
    finally:
        for logger, own_level in before.items():
            logger.setLevel(own_level)
