"""The images that a command is given: files, folders, record sets and `.bin` pair files."""

import bisect
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from msml.data.pairs import load_pairs
from msml.data.records import RecordSet
from msml.data.sources import find_records
from msml.errors import MSMLError
from msml.images import find_images, read_image


class _Source(NamedTuple):
    size: int
    name: Callable[[int], str]
    image: Callable[[int], np.ndarray]


class Inputs:
    """Images by index, decoded on demand. `names` are distinct, relative POSIX paths."""

    def __init__(self, sources: Sequence[_Source]) -> None:
        self._sources = sources
        self._starts = [0, *itertools.accumulate(source.size for source in sources)]
        self.names: Sequence[str] = _Names(self)

    def __len__(self) -> int:
        return self._starts[-1]

    def image(self, index: int) -> np.ndarray:
        source, within = self._locate(index)
        return source.image(within)

    def _locate(self, index: int) -> tuple[_Source, int]:
        index = range(len(self))[index]
        number = bisect.bisect_right(self._starts, index) - 1
        return self._sources[number], index - self._starts[number]


class _Names(Sequence[str]):
    """Made on demand, since a record set may have millions."""

    def __init__(self, inputs: Inputs) -> None:
        self._inputs = inputs

    def __len__(self) -> int:
        return len(self._inputs)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        source, within = self._inputs._locate(index)
        return source.name(within)


def open_inputs(paths: Sequence[str | Path]) -> Inputs:
    """Join `paths` in order. Among several, a folder's images are named with the folder."""
    taken: set[str] = set()

    def claim(stem: str) -> str:
        numbered = (f"{stem}-{number}" for number in itertools.count(2))
        free = next(n for n in itertools.chain([stem], numbered) if n.casefold() not in taken)
        taken.add(free.casefold())
        return free

    return Inputs([_open(Path(path), claim, alone=len(paths) == 1) for path in paths])


def _open(path: Path, claim: Callable[[str], str], alone: bool) -> _Source:
    if not path.exists():
        raise MSMLError(
            f"{path} does not exist. Give an image, a folder, a record set or a .bin pair file."
        )
    if (records_path := find_records(path)) is not None:
        records, top = RecordSet(records_path), claim(_plain(records_path.stem))
        return _Source(
            len(records), lambda i: f"{top}/{records.key(i)}", lambda i: records.face(i)[0]
        )
    if path.is_dir():
        files = find_images(path)
        if not files:
            raise MSMLError(f"{path} holds no images, and no train.rec.")
        prefix = "" if alone else f"{claim(_plain(path.resolve().name))}/"
        return _Source(
            len(files),
            lambda i: prefix + files[i].relative_to(path).as_posix(),
            lambda i: read_image(files[i]),
        )
    top = claim(_plain(path.stem))
    if path.suffix.lower() == ".bin":
        pairs = load_pairs(path)
        return _Source(len(pairs.images), lambda i: f"{top}/{i}", pairs.image)
    return _Source(1, lambda _: top + path.suffix, lambda _: read_image(path))


def _plain(name: str) -> str:
    return name.lstrip(".") or "input"
