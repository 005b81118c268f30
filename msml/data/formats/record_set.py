"""Training sets in RecordIO, in the layouts of InsightFace, im2rec and the published MSML code."""

import hashlib
import json
import logging
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from msml.data.faces import FaceSet, even_sample
from msml.data.formats.recordio import MAX_LABEL, RecordReader
from msml.errors import DamagedRecordError, MSMLError
from msml.files import read_text, write_file
from msml.images import decode_image, decode_jpeg_into
from msml.terminal import track

logger = logging.getLogger(__name__)

PEOPLE_FILE = "people.json"
_FORMAT_VERSION = 1

_OCCLUDED_BELOW = 128
_LEAST_SHARE_SEEN = 0.998


class _Classes(NamedTuple):
    number: int
    labels: np.ndarray | None = None
    """Each class's stored label, in rising order. None if they are the same."""


class RecordSet(FaceSet):
    """The faces of a `.rec` file, in the order of their keys.

    Classes count from 0 in the order of the stored labels, whatever gaps those have.
    """

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self._records = RecordReader(self.path)
        self._header = _read_header(self._records)
        self._positions = _image_positions(self._records, self._header)
        self._mask_records = _open_mask_records(self.path)

    def __len__(self) -> int:
        return len(self._positions)

    @property
    def num_classes(self) -> int | None:  # type: ignore[override]
        return self._classes.number or None

    def take_labels_as_classes(self, count: int) -> None:
        """Stop renumbering, for a head of `count` classes that goes by the stored labels."""
        self._classes = _Classes(count)

    @cached_property
    def people(self) -> list[str]:
        """The people's names in class order; empty unless the set was packed with them."""
        return _read_names(self.path.parent) if self.path.name == "train.rec" else []

    def face(self, index: int) -> tuple[np.ndarray, int]:
        data, label = self.encoded(index)
        return _decode(self._records, self._positions[index], data), self._class_of(label)

    def face_into(self, index: int, target: np.ndarray) -> int:
        data, label = self.encoded(index)
        if decode_jpeg_into(data, target):
            return self._class_of(label)
        return super().face_into(index, target)

    def encoded(self, index: int) -> tuple[bytes, int]:
        """A face's image file and its label, as they were packed."""
        position = self._positions[index]
        labels, data = self._records.read(position)
        label = labels[0]
        if not label.is_integer() or abs(label) > MAX_LABEL:
            raise self._records.damaged(
                position, f"the label {label:g} is no class: a whole number up to {MAX_LABEL:,}"
            )
        return data, int(label)

    def label(self, index: int) -> int:
        return self.encoded(index)[1]

    def class_of(self, index: int) -> int:
        return self._class_of(self.label(index))

    def key(self, index: int) -> int:
        return self._records.index.key(self._positions[index])

    def describe(self, index: int) -> str:
        return self._records.describe(self._positions[index])

    def encoded_rendered(self, index: int) -> list[bytes]:
        """The image files of `rendered`, as they were packed, or none."""
        return [records.read(position)[1] for records, position in self._rendered_at(index)]

    def rendered(self, index: int) -> tuple[np.ndarray, np.ndarray] | None:
        if not (places := self._rendered_at(index)):
            return None
        face, mask = (_decode(records, at, records.read(at)[1]) for records, at in places)
        if face.shape != mask.shape:
            raise DamagedRecordError(
                f"{places[1][0].path}, key {self.key(index)}: "
                "the mask and its face in mask_out.rec differ in size."
            )
        return face, mask[..., 0] < _OCCLUDED_BELOW

    def _rendered_at(self, index: int) -> list[tuple[RecordReader, int]]:
        if self._mask_records is None:
            return []
        places = [
            (records, position)
            for records in self._mask_records
            if (position := records.index.position(self.key(index))) is not None
        ]
        return places if len(places) == 2 else []

    def fingerprint(self) -> str:
        digest = hashlib.sha256(self._records.index.digest())
        for records in self._mask_records or ():
            digest.update(records.index.digest())
        for index in even_sample(len(self)):
            with suppress(DamagedRecordError):
                data, label = self.encoded(index)
                digest.update(b"%d %d %b" % (label, len(data), data))
        return digest.hexdigest()

    def _class_of(self, label: int) -> int:
        labels = self._classes.labels
        return label if labels is None or label < 0 else int(labels.searchsorted(label))

    @cached_property
    def _classes(self) -> _Classes:
        """The classes. A stated count spares a large set one pass, if a sample bears it out."""
        sample, stated = even_sample(len(self)), _classes_in_property(self.path)
        labels = self._labels(sample)
        if len(sample) < len(self):
            count = max(labels, default=-1) + 1
            # A sample of a shuffled set may miss the last few classes.
            agrees = stated is not None and _LEAST_SHARE_SEEN * stated <= count <= stated
            count = stated if agrees and stated else count
            is_dense = 2 * len(labels) >= min(count, len(sample)) and count <= len(self)
            if is_dense and (agrees or self._header_confirms(count)):
                return _Classes(count)
            labels = self._labels(track(range(len(self)), "Counting classes", len(self)))
        if labels and labels[-1] < len(self.people):  # The names go by the stored labels.
            return _Classes(len(self.people))
        if stated not in (None, len(labels)):
            logger.warning(
                f"{self.path.with_name('property')} states {stated:,} classes, but the labels "
                f"show {len(labels):,} people, so that is the number of classes."
            )
        has_gaps = bool(labels) and labels[-1] >= len(labels)
        return _Classes(len(labels), np.array(labels) if has_gaps else None)

    def _labels(self, indices: Iterable[int]) -> list[int]:
        """The labels that these faces have, once each and in rising order."""
        found = set()
        for index in indices:
            with suppress(DamagedRecordError):  # Reported when the face is read.
                found.add(self.label(index))
        return sorted(label for label in found if label >= 0)

    def _header_confirms(self, classes: int) -> bool:
        """Whether the header's second label is the class count, or the end of as many keys."""
        return self._header is not None and self._header[1] in (classes, len(self) + 1 + classes)


def find_records(path: Path) -> Path | None:
    """The `.rec` file that `path` stands for, if it means a record set, even a broken one."""
    if path.is_dir():
        has_records = (path / "train.rec").exists() or (path / "train.idx").exists()
        return path / "train.rec" if has_records else None
    if path.suffix == ".idx":
        return path.with_suffix(".rec")
    return path if path.suffix.lower() == ".rec" else None


def write_names(folder: Path, people: list[str], held_out: list[str]) -> None:
    """Write `people.json`, which names the classes of the record set in `folder`."""
    listing = {"format_version": _FORMAT_VERSION, "people": people, "held_out": held_out}
    # Bytes of a file name that are not UTF-8 become JSON escapes, and so survive.
    write_file(folder / PEOPLE_FILE, json.dumps(listing, indent=1, ensure_ascii=False) + "\n")


def _read_names(folder: Path) -> list[str]:
    """The people's names in class order, if the set in `folder` was packed with them."""
    path = folder / PEOPLE_FILE
    if not path.is_file():
        return []
    try:
        listing = json.loads(read_text(path))
        if listing["format_version"] != _FORMAT_VERSION:
            raise MSMLError(f"{path} is in a newer format. Upgrade MSML.")
        return [str(name) for name in listing["people"]]
    except (ValueError, KeyError, TypeError, RecursionError):
        raise MSMLError(f"{path} is damaged. Delete it to go on without names.") from None


def _decode(records: RecordReader, position: int, data: bytes) -> np.ndarray:
    try:
        return decode_image(data)
    except MSMLError as error:
        raise records.damaged(position, error) from None


def _read_header(records: RecordReader) -> tuple[float, ...] | None:
    """The two labels of key 0, if that record describes the set and is no face."""
    if records.index.key(0) != 0:
        return None
    try:
        labels, payload = records.read(0)
    except DamagedRecordError as error:
        raise MSMLError(f"{error} That record gives the set's layout, so copy it again.") from None
    if len(labels) == 2 and (not payload or labels[0] == float(np.float32(len(records.index)))):
        return labels
    return None


def _image_positions(records: RecordReader, header: tuple[float, ...] | None) -> range:
    """The places in the index that hold faces, and not the header or a person's key range."""
    index = records.index
    if header is None:
        # InsightFace lists key 0 after the images, so an index that is cut short has no header.
        if records.has_unlisted_tail():
            logger.warning(
                "%s holds more than the %d records in its index, which may be cut short.",
                records.path,
                len(index),
            )
        return range(len(index))
    end = _exact_end(records, header[0]) if 2 <= header[0] <= 2 * len(index) else None
    if end is None or index.position(end - 1) != end - 1:
        raise MSMLError(
            f"The header of {records.path} promises {header[0] - 1:,.0f} images, from key 1, but "
            f"{records.path.stem}.idx does not list them. Copy or pack the set again."
        )
    return range(1, end)


def _exact_end(records: RecordReader, stored_end: float) -> int:
    """The first key after the images, which float32 rounds in sets of over 2²⁴ faces."""
    slack = int(np.spacing(np.float32(stored_end))) // 2
    for key in range(int(stored_end) - slack, int(stored_end) + slack):
        position = records.index.position(key)
        if position is None or not records.read(position)[1]:
            return key
    return int(stored_end) + slack


def _open_mask_records(path: Path) -> tuple[RecordReader, RecordReader] | None:
    """The records of faces in rendered face masks, and of their masks, if the set has them."""
    faces, masks = path.with_name("mask_out.rec"), path.with_name("mask.rec")
    if path.name != "train.rec" or not (faces.exists() or masks.exists()):
        return None
    for present, needed in ((faces, masks), (masks, faces)):
        if not needed.exists():
            raise MSMLError(f"{present} needs {needed.name} beside it. Add that, or move it away.")
    return RecordReader(faces), RecordReader(masks)


def _classes_in_property(records_path: Path) -> int | None:
    path = records_path.with_name("property")
    if records_path.name != "train.rec" or not path.is_file():
        return None
    classes = read_text(path).partition(",")[0].strip()
    if not (classes.isdecimal() and len(classes) < 10 and 0 < int(classes) <= MAX_LABEL + 1):
        raise MSMLError(
            f"{path} must start with 'classes,height,width', such as '93431,112,112'. "
            "Correct it, or delete it to have the classes counted."
        )
    return int(classes)
