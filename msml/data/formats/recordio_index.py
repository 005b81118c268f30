"""The `.idx` file of a record set: where each key's record starts."""

import hashlib
import warnings
from pathlib import Path

import numpy as np

from msml.data.sharing import SharedArray
from msml.errors import MSMLError


class RecordIndex:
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
