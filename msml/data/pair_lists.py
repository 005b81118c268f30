"""Pair lists in their usual forms: by name and number, by path, and two lines a pair."""

import logging
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from msml.errors import MSMLError
from msml.files import fold_name, nearby
from msml.image_files import is_image_name
from msml.tables import Row, Table, column_names, person_in_name, read_table, whole_number

logger = logging.getLogger(__name__)

_FORMS = "'name n1 n2', 'name1 n1 name2 n2', 'path1 path2 1' or two lines of 'file label'"
_LABELS = {
    **dict.fromkeys(("1", "+1", "true", "yes", "same", "match", "genuine", "positive"), True),
    **dict.fromkeys(
        ("0", "-1", "false", "no", "different", "mismatch", "impostor", "negative"), False
    ),
}
# These say what a pair is, whatever their column is headed.
_PLAIN_LABELS = ("same", "match", "genuine", "different", "mismatch", "impostor")
_WHO = "(person|people|identity|id|label)?"
_HEADINGS = {
    "same": f"(is|are)?(same|match|genuine){_WHO}",
    "different": f"(is|are)?(diff(erent|ers?)?|not?same|no[nt]?match|mismatch|impost[eo]r){_WHO}",
    "label": "label|target",
}
_PLAIN_SHARE = 0.9
_MOST_TRIED = 200
_Pair = tuple[Path, Path, int]
_Labelled = Sequence[tuple[Row, list[str], str]]


def read_pair_list(path: Path, images: Path | None = None) -> tuple[list[Path], list[int]]:
    """Two files for each pair, from `images` or beside the list, and a label: 0 for impostors."""
    if images is not None and not images.is_dir():
        raise MSMLError(f"{images} is no folder. Give --images the one that {path} refers to.")
    table = read_table(path)
    rows, photos, heading = table.rows, _Photos(images or path.parent, path), _find_heading(table)
    named = [count for row in rows if (count := len(_files_and_rest(row.cells)[0]))]
    labelled = list(_labelled_rows(rows, heading))
    if 2 * len(named) < len(rows) and len(named) < 2:
        pairs = list(_numbered_pairs(rows, photos, path))
    elif set(named) == {1} and not any(label for _, _, label in labelled):
        pairs = list(_unlabelled_pairs(labelled, photos, path))
    else:
        read = _two_line_pairs if 2 * named.count(1) > len(named) else _path_pairs
        pairs = list(read(labelled, photos, path))
        _check_not_inverted(pairs, heading, path)
    return [file for pair in pairs for file in pair[:2]], [pair[2] for pair in pairs]


class _Heading(NamedTuple):
    """The column of labels. `kind` is a key of `_HEADINGS`."""

    kind: str
    column: int
    width: int | None
    """The header's, where spaces part the cells: a row of another width has them in a path."""

    def fits(self, row: Row) -> bool:
        return len(row.cells) == self.width if self.width else len(row.cells) > self.column


def _find_heading(table: Table) -> _Heading | None:
    """The column of labels, from the nearest header above the first pair that names one."""
    rows = table.rows
    start = _first_with_files(rows)
    if start == len(rows):
        return None
    first = rows[start]
    widths = (len(first.cells), sum(map(len, _files_and_rest(first.cells))))
    for header in (*reversed(rows[:start]), *table.comments_above(first)):
        names = column_names(header)
        width = len(names) if table.delimiter == " " or not any(header.cells[1:]) else None
        if (width and width not in widths) or {"same", "or", "different"} <= set(names):
            continue  # A title.
        for kind, pattern in _HEADINGS.items():
            for at in (at for at, name in enumerate(names) if re.fullmatch(pattern, name)):
                heading = _Heading(kind, at, width)
                if not (heading.fits(first) and is_image_name(first.cells[at])):
                    return heading
    return None


def _check_not_inverted(pairs: Sequence[_Pair], heading: _Heading | None, path: Path) -> None:
    """Refuse labels that the folders or file names contradict for nearly every pair."""
    agreement = []
    for person in (lambda file: file.parent, lambda file: person_in_name(file.stem) or file):
        same = [person(a) == person(b) for a, b, is_same in pairs if is_same]
        others = [person(a) != person(b) for a, b, is_same in pairs if not is_same]
        # Two folders may as well be two conditions, such as masked and bare.
        if same and others and len({person(file) for pair in pairs for file in pair[:2]}) > 2:
            agreement.append((sum(same) / len(same), sum(others) / len(others)))
    if any(min(each) >= _PLAIN_SHARE for each in agreement):
        return
    if any(max(each) <= 1 - _PLAIN_SHARE for each in agreement):
        message = (
            f"The labels of {path} look inverted: by the files' names, its true pairs show two "
            "people, and its strangers one."
        )
        if heading is None or heading.kind != "same":
            raise MSMLError(
                f"{message} Head the column of labels 'different' if 1 means two people, or "
                "'same' if 1 means one person."
            )
        logger.warning("%s If so, head their column 'different'.", message)


def _numbered_pairs(rows: Sequence[Row], photos: "_Photos", path: Path) -> Iterator[_Pair]:
    """LFW's form: `name n1 n2` for a genuine pair, and `name1 n1 name2 n2` for an impostor one."""
    promised, count = None, 0
    for row in rows:
        cells = [cell for cell in row.cells if cell]
        pair = _parse_numbered(cells) or _parse_numbered(" ".join(cells).split())
        if pair is None:
            counts = [whole_number(cell) for cell in " ".join(cells).split()]
            if not count and len(counts) <= 2 and None not in counts:
                promised = 2 * math.prod(each or 0 for each in counts)
            elif count or (len(cells) > 1 and any(each is not None for each in counts)):
                raise _bad_row(path, row, _FORMS)
            continue  # Counts, a title or column names, above the first pair.
        (first, person), (second, other) = (photos.numbered(*face, row.line) for face in pair)
        count += 1
        yield first, second, person == other
    if count and promised not in (None, count, 2 * count):
        logger.warning("%s announces %d pairs but lists %d.", path, promised, count)


def _parse_numbered(cells: list[str]) -> list[tuple[str, int]] | None:
    if len(cells) == 3:
        cells = [cells[0], cells[1], cells[0], cells[2]]
    if len(cells) != 4:
        return None
    first, second = whole_number(cells[1]), whole_number(cells[3])
    return None if first is None or second is None else [(cells[0], first), (cells[2], second)]


def _path_pairs(rows: _Labelled, photos: "_Photos", path: Path) -> Iterator[_Pair]:
    """The form with a row for each pair: two files and a label."""
    for row, files, label in rows:
        same = _LABELS.get(label)
        if len(files) != 2 or same is None:
            raise _bad_row(
                path,
                row,
                "two image files, and 1 for one person or 0 for two (among more columns, "
                "in one headed 'label')",
            )
        yield photos.at(files[0], row.line), photos.at(files[1], row.line), same


def _two_line_pairs(rows: _Labelled, photos: "_Photos", path: Path) -> Iterator[_Pair]:
    """CPLFW's and CALFW's form, where any label but 0 means one person."""
    faces = []
    for row, files, label in rows:
        if len(files) != 1 or not (label.isdecimal() or label in _LABELS):
            raise _bad_row(
                path, row, "an image file and its pair's label, which is 0 for strangers"
            )
        faces.append((photos.at(files[0], row.line), label, row.line))
    for (first, label, line), (second, other, next_line) in zip(
        faces[0::2], faces[1::2], strict=False
    ):
        if label != other:
            raise MSMLError(
                f"{path}, lines {line} and {next_line}, make a pair, but have the labels {label} "
                f"and {other}. A line is missing, or this is no list of pairs."
            )
        yield first, second, _LABELS[label] if label in _LABELS else int(label)
    if len(faces) % 2:
        raise MSMLError(f"{path}, line {faces[-1][2]}, is half a pair. Each takes two lines.")


def _unlabelled_pairs(rows: _Labelled, photos: "_Photos", path: Path) -> Iterator[_Pair]:
    """PKU-Masked-Face's form: two lines make a pair, and the first half are of one person."""
    listed = [(photos.at(files[0], row.line), row.line) for row, files, _ in rows]
    if len(listed) % 4:
        raise MSMLError(
            f"{path} has {len(listed)} files and no labels. In such a list two lines make a pair, "
            "and half of the pairs show one person, so lines are missing. Or add the labels."
        )
    for at in range(0, len(listed), 2):
        (first, line), (second, _) = listed[at : at + 2]
        same = at < len(listed) // 2
        person, other = (re.sub(r"_[01]$", "", file.parent.name) for file in (first, second))
        if (person == other) != same:
            raise MSMLError(
                f"{path} has no labels, so the first half of its pairs must show one person and "
                f"the second half strangers. But the pair at line {line} is of {person} and "
                f"{other}. Use the whole list in its own order, or add the labels."
            )
        yield first, second, same


def _first_with_files(rows: Sequence[Row]) -> int:
    return next((at for at, row in enumerate(rows) if _files_and_rest(row.cells)[0]), len(rows))


def _labelled_rows(
    rows: Sequence[Row], heading: _Heading | None
) -> Iterator[tuple[Row, list[str], str]]:
    """Each row below any title and header, with its image files, and its label or ""."""
    for row in rows[_first_with_files(rows) :]:
        if heading and heading.fits(row):
            files, rest = list(filter(is_image_name, row.cells)), [row.cells[heading.column]]
        else:
            files, rest = _files_and_rest(row.cells)
        label = _label(rest[0]) if len(rest) == 1 else ""
        if heading and heading.kind == "different" and label not in _PLAIN_LABELS:
            label = {True: "different", False: "same", None: ""}[_LABELS.get(label)]
        yield row, files, label


def _files_and_rest(cells: Sequence[str]) -> tuple[list[str], list[str]]:
    """A row's image files and its other cells. Unquoted paths may hold spaces."""
    words = [word for cell in cells for word in cell.split()]
    if sum(map(is_image_name, words)) > sum(map(is_image_name, cells)):
        cells = words  # This row has other separators than most.
    cells = [cell for cell in cells if cell]
    files: list[str] = []
    rest: list[str] = []
    pieces: list[str] = []
    for cell in cells:
        if is_image_name(cell):
            files.append(" ".join([*pieces, cell]))
            pieces = []
        elif pieces or not (whole_number(cell) is not None or _label(cell) in _LABELS):
            pieces.append(cell)
        else:
            rest.append(cell)
    return files, rest + pieces


def _label(cell: str) -> str:
    """A label in lower case or, if it is a whole number in any notation, in plain digits."""
    sign = "-" * cell.startswith("-")
    number = whole_number(cell.removeprefix(sign))
    return cell.lower() if number is None else f"{sign if number else ''}{number}"


def _bad_row(path: Path, row: Row, expected: str) -> MSMLError:
    text = " ".join(filter(None, row.cells))
    return MSMLError(f"{path}, line {row.line}: expected {expected}, got {text[:120]!r}.")


class _Photos:
    """Finds files below a folder, in any letter case and with any image suffix."""

    def __init__(self, root: Path, listed_in: Path) -> None:
        self._root, self._list = root, listed_in
        self._subfolders = cache(
            lambda folder: {
                fold_name(entry.name): entry for entry in sorted(folder.iterdir()) if entry.is_dir()
            }
        )
        self._images = cache(self._list_images)

    def numbered(self, name: str, number: int, line: int) -> tuple[Path, str]:
        """`name/name_0001.jpg`, and whose it is."""
        stem = fold_name(f"{name}_{number:04d}")
        if (folder := self._folder([name])) and (file := self._images(folder).get(stem)):
            return file, folder.name
        if file := self._images(self._root).get(stem):
            return file, fold_name(name)
        raise self._missing(Path(name, f"{name}_{number:04d}.jpg"), line)

    def at(self, text: str, line: int) -> Path:
        given = Path(text.replace("\\", "/"))
        if file := self._find(given):
            return file
        raise self._missing(given, line)

    def _find(self, given: Path) -> Path | None:
        """A bare `name_1.jpg` may also lie in its person's folder."""
        if (self._root / given).is_file():
            return self._root / given
        places = [given.parts[:-1]]
        if len(given.parts) == 1 and (person := person_in_name(given.stem)):
            places.append((person,))
        for folder in filter(None, map(self._folder, places)):
            images = self._images(folder)
            if file := images.get(fold_name(given.name)) or images.get(fold_name(given.stem)):
                return file
        return None

    def _folder(self, parts: Sequence[str]) -> Path | None:
        folder = self._root
        for part in parts:
            if (folder / part).is_dir():
                folder /= part
            elif found := self._subfolders(folder).get(fold_name(part)):
                folder = found
            else:
                return None
        return folder

    @staticmethod
    def _list_images(folder: Path) -> dict[str, Path]:
        files = sorted(file for file in folder.iterdir() if is_image_name(file.name))
        return {fold_name(key): file for file in files for key in (file.stem, file.name)}

    def _missing(self, file: Path, line: int) -> MSMLError:
        return MSMLError(
            f"{self._list}, line {line}: {self._root / file} does not exist. If the images lie "
            f"elsewhere, give msml-eval their folder with --images DIR.{self._hint(file)}"
        )

    def _hint(self, file: Path) -> str:
        """A folder near the root that has the file."""
        above = self._root.absolute().parent
        near = (islice(nearby(folder), _MOST_TRIED) for folder in (self._root, above))
        for folder in chain(*near, [above]):
            with suppress(OSError):
                if folder.is_dir() and _Photos(folder, self._list)._find(file):
                    return f" Did you mean {folder}?"
        return ""
