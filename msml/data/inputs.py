"""The images that a command is given: files, folders, patterns, lists, record sets and pair
files.
"""

import bisect
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from msml.data.faces import FaceSet
from msml.data.formats import FolderSet, RecordSet, find_records, find_stream
from msml.data.pairs import PairSet, load_pairs
from msml.data.sources import open_faces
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

# Some files of a folder, chosen by a pattern such as `ar/*/*-08.bmp`, or by a list of paths.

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


# The images that a command is given: files, folders, patterns, lists, record sets and pairs.


@dataclass(frozen=True, eq=False)
class Source:
    """One INPUT. Its functions take an image's index within it."""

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

    def __init__(self, sources: Sequence[Source]) -> None:
        self._sources = sources
        self._starts = [0, *itertools.accumulate(source.size for source in sources)]
        self.names: Sequence[str] = _Column(self, "name")
        self.paths: Sequence[str] = _Column(self, "path")
        self.people: Sequence[str] = _Column(self, "person")
        self.unread = [path for source in sources for path in source.unread]

    @classmethod
    def of_pictures(cls, pictures: Iterable[Picture]) -> "Inputs":
        """A program's own arrays, paths, Pillow images or bytes."""
        given = list(pictures)

        def path(i: int) -> str:
            return str(given[i]) if isinstance(given[i], str | Path) else f"face {i}"

        return cls([Source("memory", "", len(given), lambda i: as_rgb(given[i]), str, path)])

    def __len__(self) -> int:
        return self._starts[-1]

    def image(self, index: int) -> np.ndarray:
        source, within = self._locate(index)
        return source.image(within)

    def source_of(self, index: int) -> Source:
        return self._locate(index)[0]

    def by_source(self) -> Iterator[tuple[Source, range]]:
        """Each INPUT that has images, and their indices."""
        for source, start in zip(self._sources, self._starts, strict=False):
            if source.size:
                yield source, range(start, start + source.size)

    def _locate(self, index: int) -> tuple[Source, int]:
        index = range(len(self))[index]
        number = bisect.bisect_right(self._starts, index) - 1
        return self._sources[number], index - self._starts[number]


class _Column(Sequence[str]):
    """Made on demand, since a record set may have millions."""

    def __init__(self, inputs: Inputs, field: str) -> None:
        self._inputs, self._field = inputs, field

    def __len__(self) -> int:
        return len(self._inputs)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        source, within = self._inputs._locate(index)
        return getattr(source, self._field)(within)


AnyInput = Paths | Inputs | FaceSet | PairSet


def open_inputs(paths: AnyInput, ignore: Sequence[str] = ()) -> Inputs:
    """Join `paths` in order. Among several, a folder's images are named with the folder.

    Within folders, whatever matches a pattern in `ignore` is passed over.
    """
    if isinstance(paths, Inputs):
        return paths
    if isinstance(paths, PairSet):
        return Inputs([_of_pairs(paths, paths.name)])
    if isinstance(paths, FaceSet):
        return Inputs([_of_face_set(paths)])
    given, names = as_paths(paths), UnusedNames()
    inputs = Inputs([_open(path, names, len(given) == 1, ignore) for path in given])
    if inputs.unread and not len(inputs):
        raise MSMLError(why_not_read(inputs.unread[0]))
    return inputs


def _open(path: Path, names: UnusedNames, alone: bool, ignore: Sequence[str]) -> Source:
    if is_selection(path):
        return _of_files(path, select_files(path, ignore), None if alone else names)
    if not path.exists():
        raise MSMLError(
            f"{path} does not exist. Give an image, a folder, a record set or a .bin pair file."
            + nearby_hint(path)
        )
    if (records_path := find_records(path)) is not None:
        return _of_records(RecordSet(records_path), names.claim(_plain(records_path.stem)))
    if not is_image_name(path.name) and find_stream([path]) is not None:
        open_faces(path)  # Raises the message that says to pack it.
    if is_video_name(path.name) and not path.is_dir():
        return _of_files(path, Selection(path.parent, [path.name]), None if alone else names)
    if path.is_dir():
        files = list_media(path, ignore)
        # Among several people's folders, one that gives nothing does not stop the rest.
        if not any(map(is_image_name, files)) and (alone or not any(map(is_media_name, files))):
            hint = no_images_hint(path, files)
            raise MSMLError(f"{path} holds no images, and no train.rec.{hint}")
        return _of_files(path, Selection(path, files), None if alone else names)
    top = names.claim(_plain(path.stem))
    if path.suffix.lower() == ".bin":
        return _of_pairs(load_pairs(path), top)
    return Source(
        "file",
        str(path),
        1,
        image=lambda _: read_image(path),
        name=lambda _: top + path.suffix,
        path=lambda _: path.as_posix(),
        person=lambda _: path.parent.name.strip("."),
    )


def _of_files(given: Path, selection: Selection, names: UnusedNames | None) -> Source:
    folder, files = selection.root, list(filter(is_image_name, selection.names))
    if files or names:
        warn_of_unread(folder, selection.names)
    own_name = folder.resolve().name if names else ""
    prefix = f"{names.claim(_plain(own_name))}/" if names else ""
    return Source(
        "folder",
        str(given),
        len(files),
        image=lambda i: read_image(folder / files[i]),
        name=lambda i: prefix + files[i],
        path=lambda i: (folder / files[i]).as_posix(),
        person=lambda i: files[i].rpartition("/")[0] or own_name,
        unread=unread_paths(folder, selection.names),
    )


def _of_pairs(pairs: PairSet, top: str) -> Source:
    files = pairs.files
    return Source(
        "folder" if files else "packed",
        str(pairs.path),
        len(pairs.images),
        image=pairs.image,
        name=lambda i: f"{top}/{i}",
        path=lambda i: files[i].as_posix() if files else f"{pairs.path.as_posix()}#{i}",
    )


def _of_records(records: RecordSet, top: str) -> Source:
    def person(index: int) -> str:
        try:
            return _person(records.label(index), records.people)
        except DamagedRecordError:  # Reported when the face is read.
            return ""

    return Source(
        "packed",
        str(records.path),
        len(records),
        image=lambda i: records.face(i)[0],
        name=lambda i: f"{top}/{records.key(i)}",
        path=lambda i: f"{records.path.as_posix()}#{records.key(i)}",
        person=person,
    )


def _of_face_set(faces: FaceSet) -> Source:
    if isinstance(faces, RecordSet):
        return _of_records(faces, _plain(faces.path.stem))
    is_folder = isinstance(faces, FolderSet)
    label = getattr(faces, "label", lambda i: faces.face(i)[1])
    return Source(
        "folder" if is_folder else "packed",
        str(getattr(faces, "path", "The set of faces")),
        len(faces),
        image=lambda i: faces.face(i)[0],
        name=str,
        path=faces.describe,
        person=lambda i: _person(int(label(i)), getattr(faces, "people", ())),
    )


def _person(label: int, people: Sequence[str]) -> str:
    return "" if label < 0 else people[label] if label < len(people) else str(label)


def _plain(name: str) -> str:
    return name.lstrip(".") or "input"
