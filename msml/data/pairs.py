"""Verification pairs, from a `.bin` file or a list of files."""

import pickle
import pickletools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any, BinaryIO

import numpy as np

from msml.data.faces import LazyList
from msml.data.pair_lists import read_pair_list
from msml.errors import DamagedRecordError, MSMLError
from msml.files import atomic_path, nearby_hint
from msml.images import MAX_FACE_PIXELS, MAX_PHOTO_PIXELS, decode_image, read_image_bytes

_LIST_SUFFIXES = (".txt", ".csv", ".tsv", ".lst", ".list")
PAIR_SUFFIXES = (".bin", *_LIST_SUFFIXES)
FOLDS = 10
# A shuffled list passes this chi-square, for each degree of freedom, once in 1,000.
_MOST_UNEVEN = 3.1


@dataclass(eq=False)
class PairSet:
    """Genuine and impostor pairs. Pair `i` is images `2i` and `2i + 1`, which stay encoded."""

    name: str
    path: Path
    images: Sequence[bytes] = field(repr=False)
    same: np.ndarray = field(repr=False)
    """Boolean, (n,): whether each pair shows one person."""
    files: Sequence[Path] = field(default=(), repr=False)
    """Where each image came from, for a pair list."""
    own_folds: np.ndarray | None = field(default=None, repr=False)
    """Each pair's fold, for a list that states it."""

    @property
    def folds(self) -> np.ndarray:
        """Each pair's fold, (n,), from 0."""
        if self.own_folds is not None and len(np.unique(self.own_folds)) == FOLDS:
            return self.own_folds
        return cut_folds(self.same)

    @property
    def has_both_kinds(self) -> bool:
        """Whether there are genuine and impostor pairs, as an accuracy and a threshold need."""
        return bool(self.same.any() and not self.same.all())

    def image(self, index: int) -> np.ndarray:
        """An image as uint8 RGB (H, W, 3). A damaged one raises `DamagedRecordError`."""
        limit = MAX_PHOTO_PIXELS if self.files else MAX_FACE_PIXELS
        try:
            return decode_image(self.images[index], limit)
        except MSMLError as error:
            source = f" ({self.files[index]})" if self.files else ""
            raise DamagedRecordError(f"{self.path}, image {index}{source}: {error}.") from None


def load_pairs(
    path: str | Path, images: str | Path | None = None, *, lazy: bool = False
) -> PairSet:
    """Read verification pairs.

    Args:
        path: A `.bin` file, a pair list, or a folder that holds `pairs.txt` or `pairs.bin`.
        images: The folder of a list's files, if that is not the list's own.
        lazy: Read each of a list's files only when it is asked for.

    Raises:
        MSMLError: If the file is missing, damaged or ambiguous, or a listed image is missing.
    """
    path = Path(path).expanduser()
    if path.is_dir():
        path = _pair_file_in(path)
    if not path.exists():
        raise MSMLError(f"The pair file {path} does not exist.{nearby_hint(path)}")
    files: list[Path] = []
    labels: list[int] = []
    encoded: Sequence[bytes]
    if path.suffix.lower() in _LIST_SUFFIXES:
        files, labels = read_pair_list(path, None if images is None else Path(images).expanduser())
        same = np.array(labels, bool)
        read_once = cache(read_image_bytes)
        encoded = LazyList(read_image_bytes, files) if lazy else list(map(read_once, files))
    else:
        encoded, same = _read_pair_pickle(path)
    _check_counts(path, len(encoded), len(same))
    # Every list is called pairs.txt, so its folder says more.
    name = path.resolve().parent.name if files and path.stem.lower() == "pairs" else path.stem
    pairs = PairSet(name, path, encoded, same, files)
    if set(labels) == set(range(FOLDS + 1)):  # CALFW labels each genuine pair with its fold.
        pairs.own_folds = np.array(labels) - 1
        pairs.own_folds[~same] = _in_order(int((~same).sum()), FOLDS)
    return pairs


def write_pairs(path: str | Path, images: Iterable[bytes], same: Iterable[bool]) -> None:
    """Write a `.bin` that InsightFace reads too: two encoded images for each flag."""
    path = Path(path)
    encoded, flags = [bytes(image) for image in images], [bool(flag) for flag in same]
    _check_counts(path, len(encoded), len(flags))
    with atomic_path(path) as partial, partial.open("wb") as file:
        pickle.dump((encoded, flags), file, protocol=4)


def cut_folds(same: np.ndarray, count: int = FOLDS) -> np.ndarray:
    """Each pair's fold: in order, as in LFW, unless that is more uneven than a shuffle would be.

    Then each kind is dealt out in turn. Otherwise a fold of genuine pairs would be scored at a
    threshold that was fitted mostly to impostors.
    """
    same = np.asarray(same, bool)
    folds = _in_order(len(same), count)
    if len(same) <= count or same.all() or not same.any():
        return folds
    sizes, share = np.bincount(folds), same.mean()
    uneven = ((np.bincount(folds, same) - share * sizes) ** 2 / sizes).sum() / (share * (1 - share))
    if uneven > min(_MOST_UNEVEN * (count - 1), 0.75 * len(same)):  # It is at most their number.
        folds[np.argsort(same, kind="stable")] = np.arange(len(same)) % count
    return folds


def _in_order(pairs: int, count: int) -> np.ndarray:
    return np.repeat(np.arange(count), pairs // count + (np.arange(count) < pairs % count))


def _pair_file_in(folder: Path) -> Path:
    entries = {entry.name.lower(): entry for entry in folder.iterdir()}
    names = ("pairs.txt", "pairs.bin", "pairs.csv", "pairs_cplfw.txt", "pairs_calfw.txt")
    for name in filter(entries.get, names):
        return entries[name]
    hint = nearby_hint(folder, PAIR_SUFFIXES)
    raise MSMLError(f"{folder} holds no pairs.txt. Give a .bin file or a pair list.{hint}")


def _check_counts(path: Path, images: int, pairs: int) -> None:
    if images != 2 * pairs:
        raise MSMLError(f"{path} has {pairs} pairs, which need {2 * pairs} images, not {images}.")
    if pairs == 0:
        raise MSMLError(f"{path} has no pairs.")


# The pickle in a `.bin` file.


_ALLOWED_OPCODES = """
    PROTO FRAME STOP MARK POP NONE NEWTRUE NEWFALSE INT BININT BININT1 BININT2 LONG LONG1
    STRING BINSTRING SHORT_BINSTRING BINBYTES SHORT_BINBYTES BINBYTES8
    UNICODE BINUNICODE SHORT_BINUNICODE BINUNICODE8
    EMPTY_LIST LIST APPEND APPENDS EMPTY_TUPLE TUPLE TUPLE1 TUPLE2 TUPLE3
    GET BINGET LONG_BINGET PUT BINPUT LONG_BINPUT MEMOIZE GLOBAL STACK_GLOBAL REDUCE BUILD
"""
_INTEGER_TYPES = ("b1", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8")


def _read_pair_pickle(path: Path) -> tuple[list[bytes], np.ndarray]:
    """The encoded images of a `.bin`, and its flags as a boolean array."""
    try:
        with path.open("rb") as file:
            content = _Unpickler(file, path.stat().st_size).load()
        images, flags = _sequence(content)
        return [_image_bytes(image) for image in _sequence(images)], _booleans(flags)
    except OSError as error:
        raise MSMLError(f"Cannot read {path}: {error.strerror}.") from None
    except _RefusedError as error:
        raise MSMLError(
            f"{path} is no pair file, or is damaged: it holds {error}. Nothing in it was run."
        ) from None
    except Exception:  # A damaged pickle can raise nearly any type.
        raise MSMLError(
            f"{path} is cut short, damaged or no pair file: expected a pickle of "
            "(images, same). Copy it again."
        ) from None


class _Unpickler(pickle._Unpickler):
    """Reads a pickle from anywhere safely: it builds only lists, tuples, numbers and strings.

    The NumPy names that pair files use lead to inert stand-ins, so nothing is imported or called.
    It is the Python unpickler, since the C one allocates whatever a length or memo index asks for.
    """

    def __init__(self, file: BinaryIO, size: int) -> None:
        bounded: Any = SimpleNamespace(
            read=lambda count: file.read(min(count, size)), readline=file.readline
        )
        super().__init__(bounded, encoding="bytes")
        self._bytes_left = size
        known = pickle._Unpickler.dispatch
        allowed = _ALLOWED_OPCODES.split()
        handlers = {
            ord(opcode.code): known[ord(opcode.code)] if opcode.name in allowed else _refuse
            for opcode in pickletools.opcodes
        }
        handlers[pickle.BYTEARRAY8[0]] = known[pickle.BINBYTES8[0]]
        vars(self)["dispatch"] = handlers

    def find_class(self, module: str, name: str) -> Callable[..., Any]:
        stand_ins: dict[str, Callable[..., Any]] = {
            "_codecs.encode": lambda text, _encoding: self._to_bytes(text),
            "numpy.dtype": lambda *args: _Dtype(*args),
            "numpy.ndarray": lambda *_: None,
            "numpy.core.multiarray._reconstruct": lambda *_: _Array(),
            "numpy.core.multiarray.scalar": lambda dtype, data: _Array(data, dtype),
            "numpy.core.numeric._frombuffer": lambda data, dtype, *_: _Array(data, dtype),
        }
        stand_in = stand_ins.get(f"{module}.{name}".replace("numpy._core.", "numpy.core."))
        if stand_in is None:
            raise _RefusedError(f"a reference to {f'{module}.{name}'[:80]!r}")
        return stand_in

    def _to_bytes(self, text: str) -> bytes:
        self._bytes_left -= len(text)
        if self._bytes_left < 0:
            raise _RefusedError("more data than its own size")
        return text.encode("latin-1")


class _RefusedError(Exception):
    """The file asks for something that no pair file needs."""


class _Dtype:
    def __init__(self, code: str | bytes, *_flags: object) -> None:
        self.code = code.decode("ascii") if isinstance(code, bytes) else code
        if self.code not in _INTEGER_TYPES:
            raise _RefusedError("an array of something other than bytes, booleans or integers")

    def __setstate__(self, _state: object) -> None:
        """Nothing in the state matters for bytes, or for flags that are 0 or 1."""


class _Array:
    """An array's bytes. The shape that the file claims is never used."""

    def __init__(self, data: bytes = b"", dtype: _Dtype | None = None) -> None:
        self.data, self.dtype = data, dtype

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        *_, self.dtype, _fortran_order, self.data = state


def _refuse(_unpickler: object) -> None:
    raise _RefusedError("something other than lists of images and flags")


def _sequence(value: object) -> list[Any] | tuple[Any, ...]:
    if not isinstance(value, list | tuple):
        raise TypeError
    return value


def _image_bytes(image: Any) -> bytes:
    if isinstance(image, _Array) and image.dtype and image.dtype.code == "u1":
        image = image.data
    if not isinstance(image, bytes):
        raise _RefusedError("an image that is not the bytes of an image file")
    return image


def _numbers(array: Any) -> np.ndarray:
    return np.frombuffer(array.data, array.dtype.code)


def _booleans(flags: object) -> np.ndarray:
    if isinstance(flags, _Array):
        numbers = _numbers(flags)
    else:
        values = [_numbers(f).item() if isinstance(f, _Array) else f for f in _sequence(flags)]
        if not all(isinstance(value, int) for value in values):
            raise _RefusedError("flags that are not true or false")
        numbers = np.array(values, np.int64)
    if ((numbers != 0) & (numbers != 1)).any():
        raise _RefusedError("flags that are not true or false")
    return numbers != 0
