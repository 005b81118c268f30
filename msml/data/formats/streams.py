"""Data sets that are a series of files, which can only be read from start to end."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import ClassVar, NamedTuple

from msml.errors import MSMLError
from msml.image_files import find_images
from msml.terminal import track

# Small enough to stay in the processor's cache while it is taken apart and written.
CHUNK_BYTES = 1 << 19


class Chunk(NamedTuple):
    """Neighbouring images of one file or folder, as they are encoded, and their labels, or -1."""

    file: Path
    images: Sequence[bytes]
    labels: Sequence[int]
    describe: Callable[[int], str]
    """Says where the image at this place is stored, for messages."""
    rendered: Sequence[Sequence[bytes]] = ()
    """In a record set, each face's `encoded_rendered`."""


class FaceStream(ABC):
    """Faces in a series of files. A subclass says what its files are called, and reads one."""

    file_name: ClassVar[re.Pattern[str]]
    subfolders: ClassVar[Sequence[str]] = ("", "train")
    """Where the files may lie within the folder that a user gives."""

    def __init__(self, files: Sequence[Path]) -> None:
        self.files = list(files)

    @classmethod
    def find(cls, path: Path) -> list[Path] | None:
        """The files that `path` stands for, in the order of their numbers."""
        if not path.is_dir():
            return [path] if cls.file_name.fullmatch(path.name) and path.exists() else None
        for folder in (path / name for name in cls.subfolders):
            named = [file for file in folder.glob("[!.]*") if cls.file_name.fullmatch(file.name)]
            files = [file for file in named if not file.is_dir()]
            # An archive that was left among image files does not stand for them.
            if files and len(find_images(path)) <= len(files):
                return sorted(files, key=lambda file: (_series(file), _number(file), file.name))
        return None

    @abstractmethod
    def read(self, file: Path) -> Iterator[tuple[list[int], list[bytes], list[int]]]:
        """The byte offsets, images and labels of the file's samples, a chunk at a time."""

    def chunks(self, activity: str) -> Iterator[Chunk]:
        """Every sample, with `activity` as the name of the progress bar."""
        labelled: bool | None = None
        for file in track(self.files, activity, len(self.files)):
            try:
                for offsets, images, labels in filter(all, self.read(file)):
                    labelled = labels[0] >= 0 if labelled is None else labelled
                    _check_labels(file, offsets, labels, labelled)
                    yield Chunk(file, images, labels, partial(_describe, file, offsets))
            except OSError as error:
                raise MSMLError(f"Cannot read {file}: {error.strerror}.") from None
        if labelled is None:
            raise MSMLError(f"{self.files[0]} holds no images, and nor does any file after it.")

    def series(self) -> list["FaceStream"]:
        """A stream for each series of files, since each may number its people from 0.

        A series goes on in another folder only if its numbers do, as on a second disk.
        """
        by_folder: dict[tuple[Path, str], list[Path]] = {}
        by_number: dict[tuple[str, int], list[Path]] = {}
        for file in self.files:
            name, number = _series(file), _number(file)
            begun = by_number.get((name, number - 1), []) if number > 1 else []
            by_number[name, number] = by_folder.setdefault((file.parent.resolve(), name), begun)
            by_number[name, number].append(file)
        distinct = {files[0]: files for files in by_folder.values()}
        return [type(self)(files) for files in distinct.values()]

    def series_fault(self) -> str | None:
        """A sentence that says so, if files are missing or two series lie in one folder."""
        for before, file in zip(self.files, self.files[1:], strict=False):
            if _series(before) != _series(file):
                return f"{before} and {file.name} seem to be of different series."
            if _number(file) > _number(before) + 1:
                return f"Files seem to be missing between {before} and {file.name}."
        return None


def cut_short(file: Path, offset: int) -> MSMLError:
    return MSMLError(f"{file} is cut short: it is whole only up to byte {offset:,}. Copy it again.")


def damaged(file: Path, offset: int, cause: str, advice: str = "Copy it again.") -> MSMLError:
    return MSMLError(f"{file}, byte {offset:,}: {cause}. {advice}")


def no_class(file: Path, offset: int, label: object) -> MSMLError:
    cause = f"the label {label!r:.40} is no class"
    return damaged(file, offset, cause, "A class is one whole number, from 0 up.")


def _check_labels(file: Path, offsets: list[int], labels: list[int], labelled: bool) -> None:
    odd = min(labels) if labelled else max(labels)
    if (odd >= 0) != labelled:
        cause = f"this image has {'no' if labelled else 'a'} class, unlike those before it"
        offset = offsets[labels.index(odd)]
        raise damaged(file, offset, cause, "Give every image a class, or none of them.")


def _describe(file: Path, offsets: list[int], index: int) -> str:
    return f"{file}, byte {offsets[index]:,}"


def _series(file: Path) -> str:
    """The name without the file's own number. `site1-0.tar` and `site2-0.tar` are of two."""
    return re.sub(r"\d+(?=\D*$)", "", _stem(file))


def _number(file: Path) -> int:
    numbers = re.findall(r"\d+", _stem(file))
    return int(numbers[-1]) if numbers else 0


def _stem(file: Path) -> str:
    """Without the suffix, or the total in `train-00001-of-00064.tar` and what follows it."""
    return re.sub(r"-of-\d+.*|\.tar(\.gz)?$|\.tgz$", "", file.name)
