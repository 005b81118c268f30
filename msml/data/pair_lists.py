"""LFW-style pair lists: `name n1 n2` for one person, and `name1 n1 name2 n2` for two."""

import logging
import math
import re
from functools import cache
from pathlib import Path

from msml.errors import MSMLError
from msml.images import find_images
from msml.tables import fold_name, read_rows

logger = logging.getLogger(__name__)

_NUMBER = re.compile(r"(\d{1,9})(?:[.,]0+)?")  # Spreadsheets may write 4 as 4.0.


def read_pair_list(path: Path) -> tuple[list[Path], list[bool]]:
    """Two image files for each pair, from people's folders beside the list, and who is the same."""
    photos = _Photos(path.parent)
    files: list[Path] = []
    same: list[bool] = []
    promised = None
    for line, cells in read_rows(path):
        cells = [cell for cell in cells if cell]
        pair = _parse_pair(cells) or _parse_pair(" ".join(cells).split())
        if pair is None:
            counts = [_number(cell) for cell in " ".join(cells).split()]
            if not same and len(counts) <= 2 and None not in counts:
                promised = 2 * math.prod(count or 0 for count in counts)
            elif same or (len(cells) > 1 and any(count is not None for count in counts)):
                raise MSMLError(
                    f"{path}, line {line}: expected 'name n1 n2' or 'name1 n1 name2 n2', "
                    f"got {' '.join(cells)[:80]!r}."
                )
            continue  # Counts, a title or column names, above the first pair.
        found = [photos.find(name, number, f"{path}, line {line}") for name, number in pair]
        files += found
        same.append(found[0].parent == found[1].parent)
    if same and promised not in (None, len(same), 2 * len(same)):
        logger.warning("%s announces %d pairs but lists %d.", path, promised, len(same))
    return files, same


def _number(cell: str) -> int | None:
    match = _NUMBER.fullmatch(cell)
    return int(match[1]) if match else None


def _parse_pair(cells: list[str]) -> list[tuple[str, int]] | None:
    if len(cells) == 3:
        cells = [cells[0], cells[1], cells[0], cells[2]]
    if len(cells) != 4:
        return None
    first, second = _number(cells[1]), _number(cells[3])
    return None if first is None or second is None else [(cells[0], first), (cells[2], second)]


class _Photos:
    """Finds `name/name_0001.jpg`, in any letter case and with any image suffix."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._folders = {entry.name: entry for entry in sorted(root.iterdir()) if entry.is_dir()}
        self._folded_folders = {fold_name(name): folder for name, folder in self._folders.items()}
        self._images_by_stem = cache(
            lambda folder: {
                fold_name(file.stem): file for file in find_images(folder) if file.parent == folder
            }
        )

    def find(self, name: str, number: int, place: str) -> Path:
        stem = f"{name}_{number:04d}"
        folder = self._folders.get(name) or self._folded_folders.get(fold_name(name))
        file = self._images_by_stem(folder).get(fold_name(stem)) if folder else None
        if file is None:
            raise MSMLError(
                f"{place}: {self._root / name / stem}.jpg does not exist. "
                "The people's folders must lie beside the list."
            )
        return file
