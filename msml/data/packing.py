"""Writing record sets in InsightFace's layout, and turning them back into folders."""

import json
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from msml.data.recordio import write_records
from msml.errors import MSMLError
from msml.images import decode_image

_NAMES_FILE = "people.json"
_NAMES_VERSION = 1
# train.rec comes last, because it is what marks a folder as a record set.
_SET_FILES = (_NAMES_FILE, "property", "train.idx", "train.rec")


def write_record_set(folder: str | Path, people: Iterable[tuple[str, Iterable[bytes]]]) -> None:
    """Pack each person's name and encoded images. Nothing is overwritten or left half done."""
    with _new_files(Path(folder), _SET_FILES) as staging:
        _write_set(staging, people)


def _write_set(folder: Path, people: Iterable[tuple[str, Iterable[bytes]]]) -> None:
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
    listing = {"format_version": _NAMES_VERSION, "people": names}
    (folder / _NAMES_FILE).write_text(json.dumps(listing, indent=1) + "\n")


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
