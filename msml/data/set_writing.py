"""Writing a new record set in InsightFace's layout: all of its files, or none."""

import bisect
import itertools
import os
import shutil
import tempfile
from array import array
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

from filelock import FileLock, Timeout

from msml.data.formats.people_file import PEOPLE_FILE
from msml.data.formats.recordio import write_records
from msml.errors import MSMLError
from msml.images import decode_image

PAIRS_FILE = "pairs.bin"
_RENDERED = ("mask_out.rec", "mask.rec")
# train.rec comes last, because it is what marks a folder as a record set.
_SET_FILES = (
    PEOPLE_FILE,
    *_RENDERED,
    "mask_out.idx",
    "mask.idx",
    "property",
    "train.idx",
    "train.rec",
)
_STAGING_PREFIX = ".partial-"
_LOCK_FILE = ".msml-pack.lock"


class SetWriter:
    """Takes images in any order of their classes. `new_record_set` makes one."""

    def __init__(self, folder: Path, files: ExitStack) -> None:
        self.folder = folder
        """Where the set's other files are to be written."""
        self.images = 0
        self.classes = 0
        self._open = cache(lambda name: files.enter_context(write_records(folder / name)))
        self._records = self._open("train.rec")
        self._first_image = b""
        # Each person's first key, for as long as the classes have only risen.
        self._first_keys: array[int] | None = array("q")

    def add(self, labels: Sequence[int], images: Sequence[bytes]) -> None:
        """One or more encoded images, and their classes, which are -1 in a set without labels."""
        key = self.images + 1
        if len(images) == 1:
            self._records.write(key, labels[0], images[0])
        else:
            self._records.write_many(key, labels, images)
        self._first_image = self._first_image or images[0]
        if labels[0] < self.classes - 1 or sorted(labels) != list(labels):
            self._first_keys = None
        if self._first_keys is not None:
            new = (label for label in dict.fromkeys(labels) if label >= self.classes)
            self._first_keys.extend(key + bisect.bisect_left(labels, label) for label in new)
        self.images += len(images)
        self.classes = max(self.classes, max(labels) + 1)

    def add_rendered(self, key: int, label: int, images: Sequence[bytes]) -> None:
        """A face in a rendered mask, and which pixels that covers. Keys count faces from 1."""
        for name, image in zip(_RENDERED, images, strict=True):
            self._open(name).write(key, label, image)

    def finish(self) -> None:
        """Write the header, and a range of keys for each person if their images lie together."""
        if not self.images:
            raise MSMLError("There are no images to pack.")
        end, first_keys = self.images + 1, self._first_keys or ()
        self._records.write(0, (end, end + len(first_keys)))
        for key, keys in enumerate(itertools.pairwise(itertools.chain(first_keys, [end])), end):
            self._records.write(key, keys)
        if self.classes:
            height, width, _ = decode_image(self._first_image).shape
            (self.folder / "property").write_text(f"{self.classes},{height},{width}\n")


@contextmanager
def new_record_set(folder: Path, with_pairs: bool = False) -> Iterator[SetWriter]:
    """Write in a hidden folder, and move the files to `folder` once all are whole."""
    names = (PAIRS_FILE, *_SET_FILES) if with_pairs else _SET_FILES
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with _only_writer(folder):
            for abandoned in folder.glob(f"{_STAGING_PREFIX}*"):
                shutil.rmtree(abandoned, ignore_errors=True)
            for name in reversed(names):
                if (folder / name).exists():
                    raise MSMLError(
                        f"{folder / name} already exists. Choose another folder, or delete it."
                    )
            with tempfile.TemporaryDirectory(prefix=_STAGING_PREFIX, dir=folder) as temporary:
                staging = Path(temporary)
                with ExitStack() as files:
                    writer = SetWriter(staging, files)
                    yield writer
                    writer.finish()
                _publish([staging / name for name in names if (staging / name).exists()], folder)
    except OSError as error:
        raise MSMLError(f"Cannot write to {folder}: {error.strerror}.") from error


@contextmanager
def _only_writer(folder: Path) -> Iterator[None]:
    """Replacing each file safely is not enough: two writers could leave half a set each.

    The system frees a killed writer's lock, so whatever is staged once we hold it is abandoned.
    """
    lock = FileLock(folder / _LOCK_FILE)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise MSMLError(
            f"Another msml-pack is writing to {folder}. Wait for it, or choose another folder."
        ) from None
    try:
        yield
    finally:
        with suppress(OSError):  # Windows refuses, and deletes the file on release.
            (folder / _LOCK_FILE).unlink()
        lock.release()


def _publish(files: list[Path], folder: Path) -> None:
    for file in files:
        with file.open("rb+") as opened:
            os.fsync(opened.fileno())
    for file in files:
        file.replace(folder / file.name)
