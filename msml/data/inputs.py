"""The images that a command is given: files, folders, record sets and `.bin` pair files."""

import bisect
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from msml.data.formats import RecordSet, find_records
from msml.data.packing import find_stream
from msml.data.pairs import load_pairs
from msml.data.sources import open_faces
from msml.errors import DamagedRecordError, MSMLError
from msml.files import Paths, UnusedNames, as_paths
from msml.images import find_images, is_image_name, read_image


class _Source(NamedTuple):
    size: int
    name: Callable[[int], str]
    path: Callable[[int], str]
    person: Callable[[int], str]
    image: Callable[[int], np.ndarray]


class Inputs:
    """Images by index, decoded on demand.

    `names` are distinct, relative POSIX paths. `paths` say where each image is, as the user gave
    it, with `#KEY` for one within a file. `people` holds each image's folder or a record set's
    name for its class, and "" where nothing says whose it is.
    """

    def __init__(self, sources: Sequence[_Source]) -> None:
        self._sources = sources
        self._starts = [0, *itertools.accumulate(source.size for source in sources)]
        self.names: Sequence[str] = _Column(self, "name")
        self.paths: Sequence[str] = _Column(self, "path")
        self.people: Sequence[str] = _Column(self, "person")

    def __len__(self) -> int:
        return self._starts[-1]

    def image(self, index: int) -> np.ndarray:
        source, within = self._locate(index)
        return source.image(within)

    def _locate(self, index: int) -> tuple[_Source, int]:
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


def open_inputs(paths: Paths) -> Inputs:
    """Join `paths` in order. Among several, a folder's images are named with the folder."""
    given, names = as_paths(paths), UnusedNames()
    return Inputs([_open(path, names, alone=len(given) == 1) for path in given])


def _open(path: Path, names: UnusedNames, alone: bool) -> _Source:
    if not path.exists():
        raise MSMLError(
            f"{path} does not exist. Give an image, a folder, a record set or a .bin pair file."
        )
    if (records_path := find_records(path)) is not None:
        return _open_records(records_path, names.claim(_plain(records_path.stem)))
    if not is_image_name(path.name) and find_stream([path]) is not None:
        open_faces(path)  # Raises the message that says to pack it.
    if path.is_dir():
        return _open_folder(path, None if alone else names.claim(_plain(path.resolve().name)))
    top = names.claim(_plain(path.stem))
    if path.suffix.lower() == ".bin":
        pairs = load_pairs(path)
        return _Source(
            len(pairs.images),
            name=lambda i: f"{top}/{i}",
            path=lambda i: f"{path.as_posix()}#{i}",
            person=lambda _: "",
            image=pairs.image,
        )
    return _Source(
        1,
        name=lambda _: top + path.suffix,
        path=lambda _: path.as_posix(),
        person=lambda _: path.parent.name.strip("."),
        image=lambda _: read_image(path),
    )


def _open_records(path: Path, top: str) -> _Source:
    records = RecordSet(path)

    def person(index: int) -> str:
        try:
            label = records.label(index)
        except DamagedRecordError:  # Reported when the face is read.
            return ""
        if 0 <= label < len(records.people):
            return records.people[label]
        return "" if label < 0 else str(label)

    return _Source(
        len(records),
        name=lambda i: f"{top}/{records.key(i)}",
        path=lambda i: f"{path.as_posix()}#{records.key(i)}",
        person=person,
        image=lambda i: records.face(i)[0],
    )


def _open_folder(folder: Path, top: str | None) -> _Source:
    files = find_images(folder)
    if not files:
        raise MSMLError(f"{folder} holds no images, and no train.rec.")
    prefix, own_name = (f"{top}/", folder.resolve().name) if top else ("", "")
    depth = len(folder.parts)
    return _Source(
        len(files),
        name=lambda i: prefix + "/".join(files[i].parts[depth:]),
        path=lambda i: files[i].as_posix(),
        person=lambda i: "/".join(files[i].parts[depth:-1]) or own_name,
        image=lambda i: read_image(files[i]),
    )


def _plain(name: str) -> str:
    return name.lstrip(".") or "input"
