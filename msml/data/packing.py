"""Writing record sets in InsightFace's layout, with the people's names."""

import itertools
import json
import logging
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from msml.data.folders import FolderSet
from msml.data.holdout import choose_people, draw_pairs
from msml.data.pairs import write_pairs
from msml.data.recordio import MAX_RECORD_BYTES, write_records
from msml.errors import MSMLError
from msml.files import read_text
from msml.images import decode_image
from msml.progress import track

logger = logging.getLogger(__name__)

_NAMES_FILE = "people.json"
_NAMES_VERSION = 1
# train.rec comes last, because it is what marks a folder as a record set.
_SET_FILES = (_NAMES_FILE, "property", "train.idx", "train.rec")


@dataclass(frozen=True)
class PackSummary:
    images: int
    classes: int
    held_out_people: int
    pairs: int


def pack_folders(folders: str | Path, out: str | Path, holdout: float | None = None) -> PackSummary:
    """Pack a folder per person as it is encoded. A `holdout` share goes to `pairs.bin` instead."""
    people = _files_by_person(Path(folders))
    held_out: dict[str, list[Path]] = {}
    pair_files: list[Path] = []
    same: list[bool] = []
    if holdout is not None:
        names = list(people)
        chosen = choose_people([len(files) for files in people.values()], holdout)
        held_out = {names[person]: people.pop(names[person]) for person in chosen}
        pair_files, same = draw_pairs(list(held_out.values()))
    read = _CheckedReader()
    with _new_files(Path(out), ("pairs.bin", *_SET_FILES) if same else _SET_FILES) as staging:
        if same:
            images = {file: read(file) for file in dict.fromkeys(pair_files)}
            write_pairs(staging / "pairs.bin", (images[file] for file in pair_files), same)
        tracked = track(people.items(), "Packing", len(people))
        _write_set(staging, ((name, map(read, files)) for name, files in tracked), list(held_out))
    return PackSummary(sum(map(len, people.values())), len(people), len(held_out), len(same))


def write_record_set(folder: str | Path, people: Iterable[tuple[str, Iterable[bytes]]]) -> None:
    """Pack each person's name and encoded images. Nothing is overwritten or left half done."""
    with _new_files(Path(folder), _SET_FILES) as staging:
        _write_set(staging, people, held_out=[])


def read_names(folder: Path) -> list[str]:
    """The people's names in class order, if the set in `folder` was packed with them."""
    path = folder / _NAMES_FILE
    if not path.is_file():
        return []
    try:
        listing = json.loads(read_text(path))
        if listing["format_version"] != _NAMES_VERSION:
            raise MSMLError(f"{path} is in a newer format. Upgrade MSML.")
        return [str(name) for name in listing["people"]]
    except (ValueError, KeyError, TypeError, RecursionError):
        raise MSMLError(f"{path} is damaged. Delete it to go on without names.") from None


def _files_by_person(root: Path) -> dict[str, list[Path]]:
    if not root.is_dir():
        raise MSMLError(f"{root} is no folder. Give one that holds a folder for each person.")
    faces = FolderSet(root)
    if not faces.people:
        raise MSMLError(
            f"The images in {root} are not sorted by person. Put them in a folder for each, "
            f"such as {root / 'alice' / '001.jpg'}."
        )
    groups = itertools.groupby(range(len(faces)), faces.label)
    return {faces.people[label]: list(map(faces.file, indices)) for label, indices in groups}


class _CheckedReader:
    """Reads image files, so that a bad one stops the packing and not the training."""

    def __init__(self) -> None:
        self._first_shape: tuple[int, ...] = ()
        self._warned = False

    def __call__(self, file: Path) -> bytes:
        try:
            if file.stat().st_size >= MAX_RECORD_BYTES:
                raise MSMLError(f"it is over the limit of {MAX_RECORD_BYTES >> 20} MiB")
            data = file.read_bytes()
            height, width, _ = shape = decode_image(data).shape
        except (MSMLError, OSError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            raise MSMLError(f"Cannot pack {file}: {cause}. Replace or remove it.") from None
        self._first_shape = self._first_shape or shape
        if not self._warned and (height != width or shape != self._first_shape):
            self._warned = True
            logger.warning(
                "%s is %d×%d, but aligned faces are square and of one size. "
                "If these are photos, run msml-align first.",
                file,
                width,
                height,
            )
        return data


def _write_set(
    folder: Path, people: Iterable[tuple[str, Iterable[bytes]]], held_out: list[str]
) -> None:
    names: list[str] = []
    key_ranges = []
    key, first_image = 1, b""
    with write_records(folder / "train.rec") as writer:
        for name, images in people:
            first_key = key
            for image in images:
                writer.write(key, len(names), image)
                first_image = first_image or image
                key += 1
            if key > first_key:
                names.append(name)
                key_ranges.append((first_key, key))
        if not names:
            raise MSMLError("There are no images to pack.")
        writer.write(0, (key, key + len(names)))
        for identity_key, key_range in enumerate(key_ranges, key):
            writer.write(identity_key, key_range)
    height, width, _ = decode_image(first_image).shape
    (folder / "property").write_text(f"{len(names)},{height},{width}\n")
    listing = {"format_version": _NAMES_VERSION, "people": names, "held_out": held_out}
    text = json.dumps(listing, indent=1, ensure_ascii=False) + "\n"
    # Bytes of a file name that are not UTF-8 become JSON escapes, and so survive.
    (folder / _NAMES_FILE).write_text(text, encoding="utf-8", errors="backslashreplace")


@contextmanager
def _new_files(folder: Path, names: Sequence[str]) -> Iterator[Path]:
    """Yield a hidden folder to write `names` in, and move them to `folder` once all are whole."""
    for name in reversed(names):
        if (folder / name).exists():
            raise MSMLError(f"{folder / name} already exists. Choose another folder, or delete it.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as temporary:
            staging = Path(temporary)
            yield staging
            for name in names:
                with (staging / name).open("rb+") as file:
                    os.fsync(file.fileno())
            for name in names:
                (staging / name).replace(folder / name)
    except OSError as error:
        raise MSMLError(f"Cannot write to {folder}: {error.strerror}.") from error
