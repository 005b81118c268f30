"""`FaceSet`, which every training set is, and the containers that large sets are built on."""

import hashlib
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.context import get_spawning_popen
from multiprocessing.heap import BufferWrapper
from typing import Any, TypeVar

import numpy as np

from msml.errors import DamagedRecordError
from msml.images import resize

T = TypeVar("T")

UNLABELLED = -1
_SAMPLE_SIZE = 8192
_DECODED_SAMPLE_SIZE = 256


class FaceSet(ABC):
    """Aligned faces by index, from 0.

    A set of your own defines `__len__` and `face`, and sets `num_classes` if it has labels. It must
    be picklable, so that loader workers can have it.
    """

    num_classes: int | None = None
    """The number of people, or None where the faces have no labels."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def face(self, index: int) -> tuple[np.ndarray, int]:
        """The face at `index` as uint8 RGB (H, W, 3), and its class from 0, or -1 without labels.

        Raises:
            DamagedRecordError: If this face cannot be read.
        """

    def face_into(self, index: int, target: np.ndarray) -> int:
        """Write a face into `target`, uint8 (S, S, 3), resized to fit, and return its class."""
        face, label = self.face(index)
        target[...] = resize(face, len(target))
        return label

    def class_of(self, index: int) -> int:
        """A face's class alone. Override it if that can be had without decoding the face."""
        return self.face(index)[1]

    def describe(self, index: int) -> str:
        """Where a face is stored, for messages: 'data/train.rec, key 5'."""
        return f"face {index} of {type(self).__name__}"

    def rendered(self, index: int) -> tuple[np.ndarray, np.ndarray] | None:
        """The face in a rendered face mask and its bool (H, W) mask, if the set has them."""
        return None

    def fingerprint(self) -> str:
        """A digest of the faces and labels, by which a resumed run knows its data."""
        digest = hashlib.sha256(str(len(self)).encode())
        for index in even_sample(len(self), _DECODED_SAMPLE_SIZE):
            with suppress(DamagedRecordError):
                face, label = self.face(index)
                digest.update(face.tobytes() + str(int(label)).encode())
        return digest.hexdigest()


class Subset(FaceSet):
    """Some of another set's faces. `classes`, in rising order, are renumbered from 0."""

    def __init__(
        self, whole: FaceSet, indices: np.ndarray, classes: np.ndarray | None = None
    ) -> None:
        self._whole, self._indices, self._classes = whole, indices, classes
        self.num_classes = whole.num_classes if classes is None else len(classes)

    def __len__(self) -> int:
        return len(self._indices)

    def face(self, index: int) -> tuple[np.ndarray, int]:
        face, label = self._whole.face(int(self._indices[index]))
        return face, self._renumbered(label)

    def face_into(self, index: int, target: np.ndarray) -> int:
        return self._renumbered(self._whole.face_into(int(self._indices[index]), target))

    def describe(self, index: int) -> str:
        return self._whole.describe(int(self._indices[index]))

    def rendered(self, index: int) -> tuple[np.ndarray, np.ndarray] | None:
        return self._whole.rendered(int(self._indices[index]))

    def fingerprint(self) -> str:
        return f"{self._whole.fingerprint()}-{zlib.crc32(self._indices.tobytes()):08x}"

    def _renumbered(self, label: int) -> int:
        return label if self._classes is None else int(self._classes.searchsorted(label))


def even_sample(count: int, most: int = _SAMPLE_SIZE) -> list[int]:
    """Up to `most` of `count` indices, evenly spaced, with the first and the last."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(int).tolist()


def spread(count: int, limit: int) -> list[int]:
    """Up to `limit` of `count` indices, each the first of an equal stretch."""
    kept = min(count, limit)
    return [step * count // kept for step in range(kept)]


class SharedArray:
    """A 1-D array that is never written to, and never copied for a worker.

    Forked workers share the parent's pages as they are. For spawned ones, the array moves once
    into nameless shared memory, which the system frees even when the run is killed. That is the
    memory behind `multiprocessing.RawArray`, which itself cannot be made during pickling.
    """

    def __init__(self, values: np.ndarray) -> None:
        self.values = values
        self._memory: BufferWrapper | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        if get_spawning_popen() is None:
            return SharedArray, (self.values,)
        if self._memory is None:
            self._memory = BufferWrapper(self.values.nbytes)
            shared = np.frombuffer(self._memory.create_memoryview(), self.values.dtype)
            shared[:] = self.values
            self.values = shared
        return _attach, (self._memory, self.values.dtype)


def _attach(memory: BufferWrapper, dtype: np.dtype) -> SharedArray:
    array = SharedArray(np.frombuffer(memory.create_memoryview(), dtype))
    array._memory = memory
    return array


class LazyList(Sequence[T]):
    """`function` of each of `items`, worked out whenever it is asked for."""

    def __init__(self, function: Callable[[Any], T], items: Sequence[Any]) -> None:
        self._function, self._items = function, items

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return list(map(self._function, self._items[index]))
        return self._function(self._items[index])
