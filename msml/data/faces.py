"""What every training set offers, wherever its faces are stored."""

import hashlib
import zlib
from abc import ABC, abstractmethod
from contextlib import suppress
from multiprocessing.context import get_spawning_popen
from multiprocessing.heap import BufferWrapper
from typing import Any

import numpy as np

from msml.errors import DamagedRecordError
from msml.images import resize

# Large arrays that loader workers share, however the workers are started.


class SharedArray:
    """A 1-D array that is never written to, and never copied for a worker.

    Forked workers share the parent's pages as they are. For spawned ones, the array moves once
    into nameless shared memory, which the system frees even when the run is killed.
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


UNLABELLED = -1
_SAMPLE_SIZE = 8192
_DECODED_SAMPLE_SIZE = 256


class FaceSet(ABC):
    """Faces by index, from 0. Sets can be pickled, so that loader workers can have them."""

    num_classes: int | None = None
    """The number of people, or None where the faces have no labels."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def face(self, index: int) -> tuple[np.ndarray, int]:
        """A uint8 RGB face and its class, or -1 without labels. May raise DamagedRecordError."""

    def face_into(self, index: int, target: np.ndarray) -> int:
        """Write a face into the square `target`, resized to fit, and give its class."""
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
        """The face wearing a rendered mask, and which pixels are covered, if the set has them."""
        return None

    def fingerprint(self) -> str:
        """A digest that follows the faces and labels, and not the place where they are kept."""
        digest = hashlib.sha256(str(len(self)).encode())
        for index in even_sample(len(self), _DECODED_SAMPLE_SIZE):
            with suppress(DamagedRecordError):
                face, label = self.face(index)
                digest.update(face.tobytes() + str(int(label)).encode())
        return digest.hexdigest()


def even_sample(count: int, most: int = _SAMPLE_SIZE) -> list[int]:
    """Indices spread from the first to the last: all of a small set, a bounded share of others."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(int).tolist()


def spread(count: int, limit: int) -> list[int]:
    """Up to `limit` of `count` positions, in even steps from the first."""
    kept = min(count, limit)
    return [step * count // kept for step in range(kept)]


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
