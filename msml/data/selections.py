"""Some files of a folder, chosen by a pattern such as `ar/*/*-08.bmp`, or by a list of paths."""

import os
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from msml.errors import MSMLError
from msml.files import fold_name, read_text
from msml.image_files import is_media_name, list_media

_LIST_SUFFIXES = (".txt", ".lst", ".list")
_WILDCARD = re.compile(r"[*?[]")


class Selection(NamedTuple):
    root: Path
    """The folder that they are named from."""
    names: list[str]
    """POSIX paths within it. As text, a million of them take little memory."""


def is_selection(path: Path) -> bool:
    if os.path.lexists(path):
        return path.suffix.lower() in _LIST_SUFFIXES and path.is_file()
    return _WILDCARD.search(str(path)) is not None


def select_files(path: Path, ignore: Sequence[str] = ()) -> Selection:
    return _listed(path) if path.is_file() else _matching(path, ignore)


def folder_of(pattern: Path) -> Path:
    """The part of a pattern before its first wildcard. Any other path is given back as it is."""
    root = Path()
    for part in pattern.parts:
        if _WILDCARD.search(part) and not (root / part).exists():
            break
        root /= part
    return root


def _matching(pattern: Path, ignore: Sequence[str]) -> Selection:
    root = folder_of(pattern)
    wanted = [fold_name(part) for part in pattern.parts[len(root.parts) :]]
    found = list_media(root, ignore=ignore) if root.is_dir() else []
    files = [name for name in found if _matches(name.split("/"), wanted)]
    if not files:
        raise MSMLError(
            f"No image matches {pattern}. `*` stays within a folder, and `**` does not."
        )
    return Selection(root, files)


def _matches(parts: Sequence[str], wanted: Sequence[str]) -> bool:
    """A pattern that ends at a folder takes all that is in it."""
    if not wanted or not parts:
        return not wanted
    if wanted[0] == "**":
        return any(_matches(parts[skip:], wanted[1:]) for skip in range(len(parts)))
    return fnmatchcase(fold_name(parts[0]), wanted[0]) and _matches(parts[1:], wanted[1:])


def _listed(path: Path) -> Selection:
    """A path on each line, from the list's folder or else from the current one."""
    files = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        text = line.strip().strip("\"'").replace("\\", "/")
        if not text or re.match(r"#(\s|$)", text):
            continue
        places = (path.parent / text, Path(text))
        file = next(filter(os.path.isfile, places), None) if is_media_name(text) else None
        if file is None:
            raise MSMLError(
                f"{path}, line {number}: there is no image {text[:200]!r}. A list of inputs has "
                "one path on each line, from the list's folder."
            )
        files.append(Path(os.path.normpath(file)))
    if not files:
        raise MSMLError(f"{path} lists no images.")
    if len({(file.is_absolute(), file.parts.count("..")) for file in files}) > 1:
        files = [Path(os.path.abspath(file)) for file in files]  # noqa: PTH100
    root = Path(os.path.commonpath([file.parent for file in files]))
    return Selection(root, [file.relative_to(root).as_posix() for file in dict.fromkeys(files)])
