"""Reading the pickle in a `.bin` pair file, which may come from a stranger.

Only lists, tuples, numbers and strings can be built. The NumPy names that such files use lead to
inert stand-ins, so nothing is imported or called, and no length in the file is taken on trust.
"""

import pickle
import pickletools
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any, BinaryIO

import numpy as np

from msml.errors import MSMLError

_OPCODES = """
    PROTO FRAME STOP MARK POP NONE NEWTRUE NEWFALSE INT BININT BININT1 BININT2 LONG LONG1
    STRING BINSTRING SHORT_BINSTRING BINBYTES SHORT_BINBYTES BINBYTES8
    UNICODE BINUNICODE SHORT_BINUNICODE BINUNICODE8
    EMPTY_LIST LIST APPEND APPENDS EMPTY_TUPLE TUPLE TUPLE1 TUPLE2 TUPLE3
    GET BINGET LONG_BINGET PUT BINPUT LONG_BINPUT MEMOIZE GLOBAL STACK_GLOBAL REDUCE BUILD
"""
_INTEGER_TYPES = ("b1", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8")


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


# The Python unpickler, since the C one allocates whatever a length or a memo index asks for.
class _Unpickler(pickle._Unpickler):
    def __init__(self, file: BinaryIO, size: int) -> None:
        bounded: Any = SimpleNamespace(
            read=lambda count: file.read(min(count, size)), readline=file.readline
        )
        super().__init__(bounded, encoding="bytes")
        self._bytes_left = size
        known = pickle._Unpickler.dispatch
        allowed = _OPCODES.split()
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


def _refuse(_unpickler: object) -> None:
    raise _RefusedError("something other than lists of images and flags")


def read_pair_pickle(path: Path) -> tuple[list[bytes], np.ndarray]:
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
