"""Data sets that are a series of files, which can only be read from start to end."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import ClassVar, NamedTuple

from msml.errors import MSMLError
from msml.image_files import find_images
from msml.terminal import track

# Small enough to stay in the processor's cache while it is taken apart and written.
CHUNK_BYTES = 1 << 19


class Chunk(NamedTuple):
    """Neighbouring samples of one file."""

    file: Path
    offsets: Sequence[int]
    images: Sequence[bytes]
    """Each as it is encoded."""
    labels: Sequence[int]
    """Classes, or -1 where there is none."""

    def describe(self, index: int) -> str:
        return f"{self.file}, byte {self.offsets[index]:,}"


class FaceStream(ABC):
    """A subclass says what its files are called, and reads one of them."""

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
    def read(self, file: Path) -> Iterator[Chunk]:
        """All of the file's samples. A fault raises `cut_short` or `damaged`."""

    def chunks(self, activity: str) -> Iterator[Chunk]:
        """Every sample, with `activity` as the name of the progress bar."""
        labelled: bool | None = None
        for file in track(self.files, activity, len(self.files)):
            try:
                for chunk in filter(lambda chunk: chunk.images, self.read(file)):
                    labelled = chunk.labels[0] >= 0 if labelled is None else labelled
                    _check_labels(chunk, labelled)
                    yield chunk
            except OSError as error:
                raise MSMLError(f"Cannot read {file}: {error.strerror}.") from None
        if labelled is None:
            raise MSMLError(f"{self.files[0]} holds no images, and nor does any file after it.")

    def series(self) -> dict[Path, Path]:
        """For each file, the first of its series. Each series may number its people its own way.

        A series goes on in another folder only if its numbers do, as on a second disk.
        """
        firsts: dict[tuple[Path, str], Path] = {}
        ends: dict[tuple[str, int], Path] = {}
        found = {}
        for file in self.files:
            name, number = _series(file), _number(file)
            begun = ends.get((name, number - 1), file) if number > 1 else file
            found[file] = firsts.setdefault((file.parent.resolve(), name), begun)
            ends[name, number] = found[file]
        return found

    def oddity(self) -> str | None:
        """Says so if a download has holes, or training and test files lie in one folder."""
        for before, file in zip(self.files, self.files[1:], strict=False):
            if _series(before) != _series(file):
                return f"{before} and {file.name} seem to be of different series."
            if _number(file) > _number(before) + 1:
                return f"Files seem to be missing between {before} and {file.name}."
        return None


def cut_short(file: Path, offset: int) -> MSMLError:
    return MSMLError(f"{file} is cut short: it is whole only up to byte {offset:,}. Copy it again.")


def damaged(file: Path, offset: int, cause: str, way_out: str = "Copy it again.") -> MSMLError:
    return MSMLError(f"{file}, byte {offset:,}: {cause}. {way_out}")


def no_class(file: Path, offset: int, label: object) -> MSMLError:
    cause = f"the label {label!r:.40} is no class"
    return damaged(file, offset, cause, "A class is one whole number, from 0 up.")


def _check_labels(chunk: Chunk, labelled: bool) -> None:
    lowest, highest = min(chunk.labels), max(chunk.labels)
    odd = lowest if labelled else highest
    if (odd >= 0) != labelled:
        cause = f"this image has {'no' if labelled else 'a'} class, unlike those before it"
        offset = chunk.offsets[chunk.labels.index(odd)]
        raise damaged(chunk.file, offset, cause, "Give every image a class, or none of them.")


def _series(file: Path) -> str:
    """The name without the file's own number. `site1-0.tar` and `site2-0.tar` are of two."""
    return re.sub(r"\d+(?=\D*$)", "", _stem(file))


def _number(file: Path) -> int:
    numbers = re.findall(r"\d+", _stem(file))
    return int(numbers[-1]) if numbers else 0


def _stem(file: Path) -> str:
    """Without the suffix, or the total in `train-00001-of-00064.tar` and what follows it."""
    return re.sub(r"-of-\d+.*|\.tar(\.gz)?$|\.tgz$", "", file.name)
