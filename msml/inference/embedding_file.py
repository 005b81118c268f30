"""The NumPy file of `msml-embed`: embeddings, whose they are, and what made them."""

import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from msml.errors import MSMLError
from msml.files import atomic_path

FORMAT_VERSION = 3
_TEXT_COLUMNS = ("names", "paths", "people")
_OPTIONAL_COLUMNS = ("boxes", "cover", "quality", "worn")


@dataclass(frozen=True, eq=False)
class Embeddings:
    """The embeddings of N faces, and what is known of each. `msml-embed` writes this as a file.

    Each field is an array of that name in the file, and none is pickled.

    Raises:
        MSMLError: The embeddings are not finite floats (N, D), or a field has another length.
    """

    embeddings: np.ndarray
    """(N, D) float32, of unit length."""
    names: Sequence[str] = ()
    """A distinct name for each face; by default its row's number."""
    paths: Sequence[str] = ()
    """Where its image is; "" if unknown."""
    people: Sequence[str] = ()
    """Whose it is; "" if unknown."""
    space: str | None = None
    """The model's embedding space. None for a file of version 1, which does not say."""
    mirrored: bool | None = None
    """Whether each mirror image's embedding was added. None likewise."""
    boxes: np.ndarray | None = None
    """(N, 4) float32: left, top, width and height in the photo, or NaN for a crop."""
    cover: np.ndarray | None = None
    """(N, 196) float32: the covered share of each cell of a 14×14 grid, where that is known."""
    quality: np.ndarray | None = None
    """(N,) float32: from 0 to 1, where that is known."""
    worn: Sequence[str] | np.ndarray | None = None
    """What each face wears: "bare", "sunglasses", "mask" or "other"; "" if unknown."""

    def __post_init__(self) -> None:
        try:
            object.__setattr__(self, "embeddings", np.asarray(self.embeddings))
        except ValueError:
            raise MSMLError("The rows of `embeddings` differ in length.") from None
        shape = self.embeddings.shape
        if len(shape) != 2 or self.embeddings.dtype.kind != "f":
            raise MSMLError(f"`embeddings` must be floats of shape (N, D), and is {shape}.")
        for column in _TEXT_COLUMNS:
            if not len(getattr(self, column)):
                filler = list(map(str, range(shape[0]))) if column == "names" else [""] * shape[0]
                object.__setattr__(self, column, filler)
        for column in (*_TEXT_COLUMNS, *_OPTIONAL_COLUMNS):
            values = getattr(self, column)
            if values is not None and len(values) != shape[0]:
                raise MSMLError(f"There are {shape[0]} embeddings, but {len(values)} {column}.")
        extremes = float(self.embeddings.min(initial=0)), float(self.embeddings.max(initial=0))
        if not all(abs(value) <= float(np.finfo(np.float32).max) for value in extremes):
            raise MSMLError("Some embeddings are NaN, infinite or too large for float32.")

    def save(self, path: str | Path) -> None:
        """Write a `.npz` file. A new one is private to its owner, since it identifies people."""
        arrays = {
            "format_version": FORMAT_VERSION,
            "embeddings": self.embeddings.astype(np.float32, copy=False),
            **{column: np.array(list(getattr(self, column)), str) for column in _TEXT_COLUMNS},
            "space": self.space,
            "mirrored": self.mirrored,
            **{column: getattr(self, column) for column in _OPTIONAL_COLUMNS},
        }
        known = {key: np.asarray(value) for key, value in arrays.items() if value is not None}
        with atomic_path(path, private=True) as partial, partial.open("wb") as file:
            np.savez(file, **known)  # type: ignore[arg-type]

    @classmethod
    def load(cls, path: str | Path) -> "Embeddings":
        """Read a file of any version. Raises `MSMLError` for a damaged or a foreign one."""
        try:
            with Path(path).open("rb") as file, np.lib.npyio.NpzFile(file) as arrays:
                return cls._from_arrays(arrays)
        except OSError as error:
            raise MSMLError(f"Cannot read {path}: {error.strerror}.") from None
        except MemoryError:
            raise MSMLError(f"{path} does not fit in memory. Split it into several.") from None
        except MSMLError as error:
            raise MSMLError(f"Cannot read {path}. {error}") from None
        except (KeyError, TypeError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise MSMLError(f"{path} is no file of msml-embed, or is damaged ({error}).") from None

    @classmethod
    def _from_arrays(cls, arrays: np.lib.npyio.NpzFile) -> "Embeddings":
        version = int(arrays.get("format_version", 1))
        if version > FORMAT_VERSION:
            raise MSMLError(f"Its format, version {version}, is newer than ours. Upgrade MSML.")
        names = _texts(arrays["names"])
        if version == 1:
            # A face's person is the folder in its name, unless that is a record's key: `train/17`.
            people = [name.rpartition("/")[0] if Path(name).suffix else "" for name in names]
            return cls(arrays["embeddings"], names, [""] * len(names), people, None, None)
        return cls(
            arrays["embeddings"],
            names,
            _texts(arrays["paths"]),
            _texts(arrays["people"]),
            str(arrays["space"]) if "space" in arrays else None,
            bool(arrays["mirrored"]) if "mirrored" in arrays else None,
            *map(arrays.get, _OPTIONAL_COLUMNS),
        )


def is_embedding_file(path: Path) -> bool:
    """Whether we wrote it, for `check_replaceable`. Others use `embeddings` and `names` too."""
    with path.open("rb") as file, np.lib.npyio.NpzFile(file) as arrays:
        known = {*_TEXT_COLUMNS, *_OPTIONAL_COLUMNS, "space", "mirrored"}
        return set(arrays) - known == {"format_version", "embeddings"}


def _texts(column: np.ndarray) -> list[str]:
    if column.ndim != 1:
        raise ValueError(f"a column of text has the shape {column.shape}")
    return column.astype(str).tolist()
