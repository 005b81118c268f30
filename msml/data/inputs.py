"""The images that a command's INPUT arguments name, as one sequence.

An INPUT is an image, a folder, a pattern such as `ar/*/*-08.bmp`, a list of paths, a record set
or a pair file.
"""

import bisect
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np

from msml.data.faces import FaceSet, LazyList
from msml.data.formats import FolderSet, RecordSet, find_records, find_stream
from msml.data.pairs import PairSet, load_pairs
from msml.data.sources import open_faces, person_name
from msml.errors import DamagedRecordError, MSMLError
from msml.files import Paths, UnusedNames, as_paths, fold_name, nearby_hint, read_text
from msml.image_files import (
    is_image_name,
    is_media_name,
    is_video_name,
    list_media,
    no_images_hint,
    unread_paths,
    warn_of_unread,
    why_not_read,
)
from msml.images import Picture, as_rgb, read_image

_LIST_SUFFIXES = (".txt", ".lst", ".list")
_WILDCARD = re.compile(r"[*?[]")


@dataclass(frozen=True, eq=False)
class OpenedInput:
    """One INPUT, with its path as `label`. Its functions take an image's index within it."""

    kind: Literal["file", "folder", "packed", "memory"]
    label: str
    size: int
    image: Callable[[int], np.ndarray]
    name: Callable[[int], str]
    path: Callable[[int], str]
    person: Callable[[int], str] = lambda _: ""
    unread: Sequence[str] = ()


class Inputs:
    """Images by index, decoded on demand.

    `names` are distinct, relative POSIX paths. `paths` say where each image is, as the user gave
    it, with `#KEY` for one within a file. `people` holds each image's folder or a record set's
    name for its class, and "" where nothing says whose it is. `unread` holds the paths of
    what is no image, such as videos, raw photos and empty folders.
    """

    def __init__(self, sources: Sequence[OpenedInput]) -> None:
        self._sources = sources
        self._starts = [0, *itertools.accumulate(source.size for source in sources)]
        self.names, self.paths, self.people = map(self._column, ("name", "path", "person"))
        self.unread = [path for source in sources for path in source.unread]

    @classmethod
    def of_pictures(cls, pictures: Iterable[Picture]) -> "Inputs":
        """A program's own arrays, paths, Pillow images or bytes."""
        given = list(pictures)

        def path(i: int) -> str:
            return str(given[i]) if isinstance(given[i], str | Path) else f"face {i}"

        return cls([OpenedInput("memory", "", len(given), lambda i: as_rgb(given[i]), str, path)])

    def __len__(self) -> int:
        return self._starts[-1]

    def image(self, index: int) -> np.ndarray:
        source, within = self._locate(index)
        return source.image(within)

    def source_of(self, index: int) -> OpenedInput:
        return self._locate(index)[0]

    def by_source(self) -> Iterator[tuple[OpenedInput, range]]:
        """Each INPUT that has images, and their indices."""
        for source, start in zip(self._sources, self._starts, strict=False):
            if source.size:
                yield source, range(start, start + source.size)

    def _column(self, field: str) -> Sequence[str]:
        def cell(index: int) -> str:
            source, within = self._locate(index)
            return getattr(source, field)(within)

        return LazyList(cell, range(len(self)))  # A record set may have millions.

    def _locate(self, index: int) -> tuple[OpenedInput, int]:
        index = range(len(self))[index]
        number = bisect.bisect_right(self._starts, index) - 1
        return self._sources[number], index - self._starts[number]


AnyInput = Paths | Inputs | FaceSet | PairSet


def open_inputs(paths: AnyInput, ignore: Sequence[str] = ()) -> Inputs:
    """List the images of one or more INPUTs, in order, without decoding them.

    Args:
        paths: Images, folders, patterns, lists, record sets and pair files, or a set that is open.
            Among several paths, a folder's images are named with the folder.
        ignore: Patterns for files and subfolders to pass over.

    Raises:
        MSMLError: If a path does not exist, is damaged, or holds no images.
    """
    if isinstance(paths, Inputs):
        return paths
    if isinstance(paths, PairSet):
        return Inputs([_of_pairs(paths, paths.name)])
    if isinstance(paths, RecordSet):
        return Inputs([_of_records(paths, UnusedNames())])
    if isinstance(paths, FaceSet):
        return Inputs([_of_face_set(paths)])
    given, names = as_paths(paths), UnusedNames()
    inputs = Inputs([_open(path, names, len(given) == 1, ignore) for path in given])
    if inputs.unread and not len(inputs):
        raise MSMLError(why_not_read(inputs.unread[0]))
    return inputs


def _open(path: Path, names: UnusedNames, alone: bool, ignore: Sequence[str]) -> OpenedInput:
    of_files = partial(_of_files, path, None if alone else names)
    if is_selection(path):
        return of_files(*(_listed(path) if path.is_file() else _matching(path, ignore)))
    if not path.exists():
        raise MSMLError(
            f"{path} does not exist. Give an image, a folder, a record set or a .bin pair file."
            + nearby_hint(path)
        )
    if (records_path := find_records(path)) is not None:
        return _of_records(RecordSet(records_path), names)
    if not is_image_name(path.name) and find_stream(path) is not None:
        open_faces(path)  # Raises the message that says to pack it.
    if path.is_dir():
        files = list_media(path, ignore)
        # Among several people's folders, one that gives nothing does not stop the rest.
        if not any(map(is_image_name, files)) and (alone or not any(map(is_media_name, files))):
            hint = no_images_hint(path, files)
            raise MSMLError(f"{path} holds no images, and no train.rec.{hint}")
        return of_files(path, files)
    if is_video_name(path.name):
        return of_files(path.parent, [path.name])
    top = _claim(names, path.stem)
    if path.suffix.lower() == ".bin":
        return _of_pairs(load_pairs(path), top)
    return OpenedInput(
        "file",
        str(path),
        1,
        image=lambda _: read_image(path),
        name=lambda _: top + path.suffix,
        path=lambda _: path.as_posix(),
        person=lambda _: path.parent.name.strip("."),
    )


def _of_files(
    given: Path, names: UnusedNames | None, folder: Path, listed: list[str]
) -> OpenedInput:
    files = list(filter(is_image_name, listed))
    if files or names:
        warn_of_unread(folder, listed)
    own_name = folder.resolve().name if names else ""
    prefix = f"{_claim(names, own_name)}/" if names else ""
    return OpenedInput(
        "folder",
        str(given),
        len(files),
        image=lambda i: read_image(folder / files[i]),
        name=lambda i: prefix + files[i],
        path=lambda i: (folder / files[i]).as_posix(),
        person=lambda i: files[i].rpartition("/")[0] or own_name,
        unread=unread_paths(folder, listed),
    )


def _of_pairs(pairs: PairSet, top: str) -> OpenedInput:
    files = pairs.files
    return OpenedInput(
        "folder" if files else "packed",
        str(pairs.path),
        len(pairs.images),
        image=pairs.image,
        name=lambda i: f"{top}/{i}",
        path=lambda i: files[i].as_posix() if files else f"{pairs.path.as_posix()}#{i}",
    )


def _of_records(records: RecordSet, names: UnusedNames) -> OpenedInput:
    top = _claim(names, records.path.stem)
    return replace(
        _of_face_set(records),
        name=lambda i: f"{top}/{records.key(i)}",
        path=lambda i: f"{records.path.as_posix()}#{records.key(i)}",
    )


def _of_face_set(faces: FaceSet) -> OpenedInput:
    label_of = faces.label if isinstance(faces, RecordSet) else faces.class_of

    def person(index: int) -> str:
        with suppress(DamagedRecordError):  # Reported when the face is read.
            if (label := int(label_of(index))) >= 0:
                return person_name(faces, label)
        return ""

    return OpenedInput(
        "folder" if isinstance(faces, FolderSet) else "packed",
        str(getattr(faces, "path", "The set of faces")),
        len(faces),
        image=lambda i: faces.face(i)[0],
        name=str,
        path=faces.describe,
        person=person,
    )


def _claim(names: UnusedNames, stem: str) -> str:
    return names.claim(stem.lstrip(".") or "input")


# Patterns and lists.


def is_selection(path: Path) -> bool:
    """Whether `path` is a pattern, or a list of image files."""
    if os.path.lexists(path):
        return path.suffix.lower() in _LIST_SUFFIXES and path.is_file()
    return _WILDCARD.search(str(path)) is not None


def folder_of(pattern: Path) -> Path:
    """The part of a pattern before its first wildcard. Any other path is given back as it is."""
    root = Path()
    for part in pattern.parts:
        if _WILDCARD.search(part) and not (root / part).exists():
            break
        root /= part
    return root


def _matching(pattern: Path, ignore: Sequence[str]) -> tuple[Path, list[str]]:
    """A pattern's folder, and the files within it that match."""
    root = folder_of(pattern)
    wanted = [fold_name(part) for part in pattern.parts[len(root.parts) :]]
    found = list_media(root, ignore=ignore) if root.is_dir() else []
    files = [name for name in found if _matches(name.split("/"), wanted)]
    if not files:
        raise MSMLError(
            f"No image matches {pattern}. `*` stays within a folder, and `**` does not."
        )
    return root, files


def _matches(parts: Sequence[str], wanted: Sequence[str]) -> bool:
    """Whether a path's parts fit a pattern's. One that ends at a folder takes all within it."""
    if not wanted or not parts:
        return not wanted
    if wanted[0] == "**":
        return any(_matches(parts[skip:], wanted[1:]) for skip in range(len(parts)))
    return fnmatchcase(fold_name(parts[0]), wanted[0]) and _matches(parts[1:], wanted[1:])


def _listed(path: Path) -> tuple[Path, list[str]]:
    """The folder that a list's files share, and their paths within it."""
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
    return root, [file.relative_to(root).as_posix() for file in dict.fromkeys(files)]
