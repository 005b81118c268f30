"""MXNet's RecordIO container: a `.rec` file of labelled records, and its `.idx`.

A record is a frame, a header with the label, and the payload, padded to four bytes. Where the data
holds the frame's magic number, it is split into parts. A line of the index is a key and an offset.
MXNet does not import beside current NumPy, so the tests compare with files that 1.9.1 wrote.
"""

import hashlib
import mmap
import os
import struct
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from msml.data.faces import SharedArray
from msml.errors import DamagedRecordError, MSMLError

MAX_RECORD_BYTES = 64 << 20
MAX_LABEL = 1 << 24  # Labels are float32, which has no odd numbers beyond this.

_MAGIC = 0xCED7230A
_MAGIC_BYTES = struct.pack("<I", _MAGIC)
_FRAME = struct.Struct("<II")  # Magic number; part flag and length.
_HEADER = struct.Struct("<IfQQ")  # Length of the label vector, scalar label, two ids.
# `_FRAME` and `_HEADER` together, for many records at once.
_RECORD_START = np.dtype(
    [("magic", "<u4"), ("length", "<u4"), ("count", "<u4"), ("label", "<f4"), ("ids", "<u8", 2)]
)
_PADDING = np.array([bytes(count) for count in range(4)], object)
_LENGTH_BITS = 29
_LENGTH_MASK = (1 << _LENGTH_BITS) - 1
_WHOLE, _FIRST, _MIDDLE, _LAST = range(4)
_MAX_LABELS_PER_RECORD = 1 << 16
_WRITE_BEHIND_BYTES = 16 << 20


class RecordReader:
    """Memory-mapped access to the records of one `.rec` file, by position in `index`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._data = _map(path)
        index_path = path.with_suffix(".idx")
        if not index_path.is_file():
            raise MSMLError(f"{path} needs its index, {index_path}. Copy that file too.")
        self.index = _RecordIndex(index_path)
        if self.index.last_offset() >= len(self._data):
            raise MSMLError(
                f"{path} is cut short: it has {len(self._data):,} bytes, but {index_path.name} "
                f"lists a record at byte {self.index.last_offset():,}. Copy both files again."
            )
        self._absolute_path = path.absolute()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_data"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._data = _map(self._absolute_path)

    def read(self, position: int) -> tuple[tuple[float, ...], bytes]:
        """A record's labels, of which there is at least one, and its payload."""
        offset = self.index.offset(position)
        flag, data = self._part(position, offset)
        if flag != _WHOLE:
            data = self._join_parts(position, offset)
        if len(data) < _HEADER.size:
            raise self.damaged(position, "the record is too short to hold a label")
        count, label, _, _ = _HEADER.unpack_from(data)
        if count == 0:
            return (label,), data[_HEADER.size :]
        start = _HEADER.size + 4 * count
        if start > len(data) or count > _MAX_LABELS_PER_RECORD:
            raise self.damaged(position, f"the record claims {count:,} labels")
        return struct.unpack_from(f"<{count}f", data, _HEADER.size), data[start:]

    def has_unlisted_tail(self) -> bool:
        """Whether the file goes on after the last record that the index lists."""
        offset = self.index.last_offset()
        try:
            flag, data = self._part(0, offset)
        except DamagedRecordError:  # Reported when that record is read.
            return False
        return flag == _WHOLE and len(self._data) - offset - len(data) >= 2 * _FRAME.size

    def describe(self, position: int) -> str:
        return f"{self.path}, key {self.index.key(position)}"

    def damaged(self, position: int, cause: object) -> DamagedRecordError:
        return DamagedRecordError(f"{self.describe(position)}: {cause}.")

    def _part(self, position: int, offset: int) -> tuple[int, bytes]:
        start = offset + _FRAME.size
        if start > len(self._data):
            raise self.damaged(position, "the file ends inside the record")
        magic, word = _FRAME.unpack_from(self._data, offset)
        length = word & _LENGTH_MASK
        if magic != _MAGIC:
            raise self.damaged(position, f"no record starts at byte {offset:,}")
        if length > MAX_RECORD_BYTES:
            raise self.damaged(position, _too_large(length))
        if start + length > len(self._data):
            raise self.damaged(position, "the file ends inside the record")
        return word >> _LENGTH_BITS, self._data[start : start + length]

    def _join_parts(self, position: int, offset: int) -> bytes:
        joined = bytearray()
        expected: tuple[int, ...] = (_FIRST,)
        while len(joined) <= MAX_RECORD_BYTES:
            flag, part = self._part(position, offset)
            if flag not in expected:
                raise self.damaged(position, "the record's parts are out of order")
            joined += part
            if flag == _LAST:
                return bytes(joined)
            joined += _MAGIC_BYTES
            offset += _FRAME.size + len(part) + -len(part) % 4
            expected = (_MIDDLE, _LAST)
        raise self.damaged(position, _too_large(len(joined)))


class _RecordIndex:
    """Byte offsets in the order of their keys. A record's place in that order is its position."""

    def __init__(self, path: Path) -> None:
        table = _read_table(path)
        keys, offsets = table[:, 0], table[:, 1]
        self._first_key = int(keys.min())
        self._keys: SharedArray | None = None
        if int(keys.max()) - self._first_key + 1 == len(keys):
            # The usual case, keys without gaps, needs no sorting and no keys in memory.
            keys -= self._first_key
            ordered = np.full(len(keys), -1, np.int64)
            ordered[keys] = offsets
            has_repeats = ordered.min() < 0
        else:
            order = keys.argsort(kind="stable")
            keys, ordered = keys[order], offsets[order]
            has_repeats = (keys[1:] == keys[:-1]).any()
            self._keys = SharedArray(keys)
        if has_repeats:
            raise MSMLError(f"{path} lists a key twice. Copy or pack the set again.")
        self._offsets = SharedArray(ordered)

    def __len__(self) -> int:
        return len(self._offsets.values)

    def offset(self, position: int) -> int:
        return self._offsets.values.item(position)

    def last_offset(self) -> int:
        return int(self._offsets.values.max())

    def key(self, position: int) -> int:
        if self._keys is None:
            return self._first_key + position
        return self._keys.values.item(position)

    def position(self, key: int) -> int | None:
        """Where `key` stands, or None if the index lacks it."""
        if self._keys is None:
            position = key - self._first_key
        else:
            position = int(self._keys.values.searchsorted(key))
        return position if 0 <= position < len(self) and self.key(position) == key else None

    def digest(self) -> bytes:
        digest = hashlib.sha256(self._offsets.values.data)
        digest.update(b"%d" % self._first_key if self._keys is None else self._keys.values.data)
        return digest.digest()


class RecordWriter:
    """Appends records, byte for byte as MXNet would. `write_records` makes one."""

    def __init__(self, records: BinaryIO, index: BinaryIO) -> None:
        self._records = records
        self._index = index
        self._sent_to_disk = 0

    def write(self, key: int, label: float | Sequence[float], payload: bytes = b"") -> None:
        """Add a record with one exact label, or with a vector that is rounded to float32."""
        if isinstance(label, Sequence):
            header = _HEADER.pack(len(label), 0, key, 0) + struct.pack(f"<{len(label)}f", *label)
        elif abs(label) > MAX_LABEL:
            raise MSMLError(
                f"The record format cannot hold the label {label:,} exactly: "
                f"labels are float32, and must not pass {MAX_LABEL:,}."
            )
        else:
            header = _HEADER.pack(0, label, key, 0)
        data = header + payload
        if len(data) > MAX_RECORD_BYTES:
            raise MSMLError(f"Cannot write key {key}: {_too_large(len(data))}.")
        self._index.write(b"%d\t%d\n" % (key, self._records.tell()))
        parts = _split_at_magic(data)
        flags = [_WHOLE] if len(parts) == 1 else [_FIRST, *[_MIDDLE] * (len(parts) - 2), _LAST]
        for flag, part in zip(flags, parts, strict=True):
            self._records.write(_FRAME.pack(_MAGIC, flag << _LENGTH_BITS | len(part)))
            self._records.write(part + bytes(-len(part) % 4))

    def write_many(self, first_key: int, labels: Sequence[int], payloads: Sequence[bytes]) -> None:
        """The bytes that `write` gives for keys from `first_key` up, in a fraction of its time."""
        count = len(payloads)
        keys, exact_labels = np.arange(first_key, first_key + count), np.array(labels)
        lengths = _HEADER.size + np.fromiter(map(len, payloads), np.int64, count)
        starts = np.zeros(count, _RECORD_START)
        starts["magic"], starts["length"], starts["label"] = _MAGIC, lengths, exact_labels
        starts["ids"][:, 0] = keys
        pieces = [b""] * (3 * count)
        pieces[0::3] = starts.view(f"V{starts.itemsize}").tolist()
        pieces[1::3] = payloads
        pieces[2::3] = _PADDING[-lengths % 4].tolist()
        data = b"".join(pieces)
        needs_parts = np.count_nonzero(np.frombuffer(data, "<u4") == _MAGIC) > count
        if (
            needs_parts
            or (lengths > MAX_RECORD_BYTES).any()
            or (abs(exact_labels) > MAX_LABEL).any()
        ):
            for key, (label, payload) in enumerate(zip(labels, payloads, strict=True), first_key):
                self.write(key, label, payload)
            return
        sizes = _FRAME.size + lengths + -lengths % 4
        offsets = self._records.tell() + sizes.cumsum() - sizes
        self._index.write(
            b"%d\t%d\n" * count % tuple(np.stack([keys, offsets], 1).ravel().tolist())
        )
        self._records.write(data)
        self._write_behind()

    def _write_behind(self) -> None:
        """Set the disk to work now, rather than wait for all of it when the file is synced."""
        waiting = self._records.tell() - self._sent_to_disk
        if waiting >= _WRITE_BEHIND_BYTES and hasattr(os, "posix_fadvise"):
            descriptor = self._records.fileno()
            os.posix_fadvise(descriptor, self._sent_to_disk, waiting, os.POSIX_FADV_DONTNEED)
            self._sent_to_disk += waiting


@contextmanager
def write_records(path: Path) -> Iterator[RecordWriter]:
    """Create the `.rec` file at `path`, and its `.idx`."""
    with path.open("wb") as records, path.with_suffix(".idx").open("wb") as index:
        yield RecordWriter(records, index)


def _read_table(path: Path) -> np.ndarray:
    expected = "Each line must hold a key, a tab and a byte offset. Copy or pack the set again."
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # An empty file, which is refused below.
            table = np.loadtxt(path, np.int64, comments=None, ndmin=2, encoding="utf-8-sig")
    except OSError as error:
        raise MSMLError(f"Cannot read {path}: {error.strerror or 'no such file'}.") from None
    except ValueError as error:
        cause = str(error).partition(";")[0].rstrip(".")[:200]
        raise MSMLError(f"{path} is damaged: {cause}. {expected}") from None
    if table.size == 0 or table.shape[1] != 2 or table.min() < 0:
        raise MSMLError(f"{path} is {'damaged' if table.size else 'empty'}. {expected}")
    return table


def _map(path: Path) -> mmap.mmap:
    try:
        with path.open("rb") as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise MSMLError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError:
        raise MSMLError(f"{path} is empty. Copy or pack the set again.") from None


def _split_at_magic(data: bytes) -> list[bytes]:
    parts, start = [], 0
    found = data.find(_MAGIC_BYTES)
    while found >= 0:
        if found % 4 == 0:
            parts.append(data[start:found])
            start = found + 4
        found = data.find(_MAGIC_BYTES, found + 4)
    return [*parts, data[start:]]


def _too_large(length: int) -> str:
    return f"the record has {length:,} bytes, over the limit of {MAX_RECORD_BYTES >> 20} MiB"
