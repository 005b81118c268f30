"""Reading users' text files, naming new files, and writing them without leaving half of one."""

import os
import platform
import re
import secrets
import unicodedata
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path

from msml.errors import MSMLError

Paths = str | Path | Sequence[str | Path]

# Not made from the target's name, which may already be as long as a name can be.
_PARTIAL_NAME = re.compile(r"\.msml-(?P<host>\w{8})-(?P<process>\d{1,9})-\w{16}\.partial")


def as_paths(paths: Paths) -> list[Path]:
    """One path or several, so that a string is never taken for a list of letters."""
    several = [paths] if isinstance(paths, str | os.PathLike) else paths
    return [Path(path).expanduser() for path in several]


def read_text(path: Path) -> str:
    """A UTF-8 file's text, without a byte-order mark and with plain line ends."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise MSMLError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None
    except OSError as error:
        raise MSMLError(f"Cannot read {path}: {error.strerror}.") from None


def write_file(path: str | Path, content: bytes | str) -> None:
    """Write bytes, or text as UTF-8, through `atomic_path`."""
    if isinstance(content, str):
        content = content.encode("utf-8", "backslashreplace")  # File names need not be UTF-8.
    with atomic_path(path) as partial:
        partial.write_bytes(content)


@contextmanager
def atomic_path(path: str | Path) -> Iterator[Path]:
    """Yield a unique name beside `path` to write to, and move it to `path` once it is whole.

    The folder is created. Of writers that overlap, the last to finish wins. A failure leaves
    `path` as it was, and what a killed writer leaves is cleared by the next one in that folder.
    """
    path = Path(path)
    with _partial_beside(path) as partial:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)


def check_writable(path: str | Path) -> None:
    """Fail now, before any long work, where writing `path` would fail."""
    path = Path(path)
    with _partial_beside(path) as partial:
        if path.is_dir():
            raise MSMLError(f"Cannot write {path}: it is a folder.")
        partial.touch()


class UnusedNames:
    """Hands out names that differ on every file system: `a`, then `a-2`, `a-3` and so on."""

    def __init__(self) -> None:
        self._last_number: dict[str, int] = {}

    def claim(self, stem: str) -> str:
        name, key = stem, fold_name(stem)
        while fold_name(name) in self._last_number:
            self._last_number[key] += 1
            name = f"{stem}-{self._last_number[key]}"
        self._last_number[fold_name(name)] = 1
        return name


def fold_name(name: str) -> str:
    """A name without the case and the way of writing accents, which file systems may ignore."""
    return unicodedata.normalize("NFC", name).casefold()


@contextmanager
def _partial_beside(path: Path) -> Iterator[Path]:
    partial = path.parent / f".msml-{_host()}-{os.getpid()}-{secrets.token_hex(8)}.partial"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _clear_abandoned(path.parent)
        yield partial
    except OSError as error:
        raise MSMLError(f"Cannot write {path}: {error.strerror or error}.") from error
    finally:
        with suppress(OSError):
            partial.unlink()


@lru_cache(maxsize=4096)  # Once for a folder, however many files go into it.
def _clear_abandoned(folder: Path) -> None:
    if os.name != "posix":  # Elsewhere, signal 0 is no harmless question.
        return
    for partial in folder.glob(".msml-*.partial"):
        writer = _PARTIAL_NAME.fullmatch(partial.name)
        if writer and writer["host"] == _host():
            with suppress(OSError):
                try:
                    os.kill(int(writer["process"]), 0)
                except ProcessLookupError:
                    partial.unlink()


def _host() -> str:
    return f"{zlib.crc32(os.fsencode(platform.node())):08x}"
