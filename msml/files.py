"""Files and paths: writing without leaving half a file, reading users' text, and the cache."""

import difflib
import hashlib
import json
import os
import platform
import re
import secrets
import stat
import unicodedata
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

from msml.errors import MSMLError

Paths = str | Path | Sequence[str | Path]

_MAX_TEXT_BYTES = 512 << 20

_MOST_LOOKED_AT, _MOST_SUGGESTED = 500, 4
# Not made from the target's name, which may already be as long as a name can be.
_PARTIAL_NAME = re.compile(r"\.msml-(?P<host>\w{8})-(?P<process>\d{1,9})-\w{16}\.partial")


def as_paths(paths: Paths) -> list[Path]:
    """One path or several, so that a string is never taken for a list of letters."""
    several = [paths] if isinstance(paths, str | os.PathLike) else paths
    return [Path(path).expanduser() for path in several]


# Writing.


def write_file(path: str | Path, content: bytes | str, private: bool = False) -> None:
    """Write bytes, or text as UTF-8, through `atomic_path`."""
    if isinstance(content, str):
        content = content.encode("utf-8", "backslashreplace")  # File names need not be UTF-8.
    with atomic_path(path, private) as partial:
        partial.write_bytes(content)


@contextmanager
def atomic_path(path: str | Path, private: bool = False) -> Iterator[Path]:
    """Yield a unique name beside `path` to write to, and move it to `path` once it is whole.

    The folder is created. Of writers that overlap, the last to finish wins. A failure leaves
    `path` as it was, and what a killed writer leaves is cleared by the next one in that folder.
    A file that is replaced keeps its mode. A new one follows the umask or, if `private`, is
    readable by its owner alone.
    """
    path = Path(path)
    with _partial_beside(path) as partial:
        partial.touch(0o600 if private else 0o666, exist_ok=False)
        mode = stat.S_IMODE((path if path.is_file() else partial).stat().st_mode)
        _set_mode(partial, mode | 0o600)
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        _set_mode(partial, mode)  # Some libraries put a private file of their own in its place.
        partial.replace(path)


@contextmanager
def _partial_beside(path: Path) -> Iterator[Path]:
    """A unique temporary name in the folder of `path`, which is deleted afterwards."""
    partial = path.parent / f".msml-{_host()}-{os.getpid()}-{secrets.token_hex(8)}.partial"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _clear_once(path.parent)
        yield partial
    except OSError as error:
        raise MSMLError(f"Cannot write {path}: {error.strerror or error}.") from error
    finally:
        with suppress(OSError):
            partial.unlink()


def clear_abandoned(folder: Path) -> None:
    """Delete the partial files that killed writers on this computer left in `folder`."""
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


_clear_once = lru_cache(maxsize=4096)(clear_abandoned)  # However many files go into a folder.


def _host() -> str:
    """A tag for this computer, since a process number means nothing on another."""
    return f"{zlib.crc32(os.fsencode(platform.node())):08x}"


def _set_mode(path: Path, mode: int) -> None:
    with suppress(OSError):  # FAT and some network shares have no modes.
        path.chmod(mode)


def check_writable(path: str | Path) -> None:
    """Fail now, before any long work, where writing `path` would fail."""
    path = Path(path)
    with _partial_beside(path) as partial:
        if path.is_dir():
            raise MSMLError(f"Cannot write {path}: it is a folder.")
        partial.touch()


def check_replaceable(
    path: str | Path, is_ours: Callable[[Path], object], overwrite: bool = False
) -> None:
    """Refuse to replace a file, unless it is the command's own earlier output or `overwrite`.

    If `is_ours` raises, the file is someone else's. An empty one, as from `mktemp`, is nobody's.
    """
    path = Path(path)
    if overwrite or not path.is_file() or not path.stat().st_size:
        return
    with suppress(Exception):
        if is_ours(path):
            return
    raise MSMLError(
        f"{path} exists, and is no earlier output of this command. "
        "Choose another name, or add --overwrite."
    )


def check_outside(output: str | Path, inputs: Paths) -> None:
    """Refuse an output that is an input, or lies in an input folder, to be read next time."""
    target = Path(output).expanduser().resolve()
    for source in filter(os.path.exists, as_paths(inputs)):
        if source.is_file():
            if target.exists() and target.samefile(source):
                raise MSMLError(f"{output} is one of the inputs. Choose another name.")
        elif target.is_relative_to(source.resolve()) and not (source / "train.rec").exists():
            raise MSMLError(
                f"{output} is inside the input {source}, where what is written would mix with "
                "the images. Choose an output outside it."
            )


def cached(kind: str, key: str, compute: Callable[[], Any], parse: Callable[[Any], Any]) -> Any:
    """A result from the user's cache, computed and stored there if it is missing or damaged.

    Args:
        kind: The subfolder. Give it a new number whenever the computation changes.
        key: Everything that the result depends on.
        compute: Gives the result, which is a pydantic model or None.
        parse: Turns the stored JSON values into the result again.
    """
    from platformdirs import user_cache_path

    record = user_cache_path("msml") / kind / f"{hashlib.sha256(key.encode()).hexdigest()}.json"
    with suppress(OSError, ValueError, TypeError, MSMLError):
        return parse(json.loads(record.read_bytes()))
    result = compute()
    with suppress(MSMLError):  # With a read-only home, it is computed each time.
        write_file(record, "null" if result is None else result.model_dump_json())
    return result


# Reading and naming.


def read_text(path: Path) -> str:
    """A UTF-8 file's text, without a byte-order mark and with plain line ends."""
    try:
        check_text_size(path)
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise MSMLError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None
    except OSError as error:
        raise MSMLError(f"Cannot read {path}: {error.strerror}.") from None


def check_text_size(path: Path) -> None:
    """Refuse a file that is too large to be a list or a table."""
    if path.stat().st_size > _MAX_TEXT_BYTES:
        raise MSMLError(
            f"{path} is over the limit of {_MAX_TEXT_BYTES >> 20} MiB for a list or a table. "
            "Check that it is the right file, or split it."
        )


def nearby(path: Path) -> Iterator[Path]:
    """A folder's entries, and then its subfolders'. Of a large folder, only some are given."""

    def entries(folder: Path) -> list[Path]:
        with suppress(OSError), os.scandir(folder) as listing:
            names = [entry.name for entry in islice(listing, _MOST_LOOKED_AT)]
            return [folder / name for name in sorted(names) if not name.startswith(".")]
        return []

    yield from (inner := entries(path))
    for folder in inner:
        yield from entries(folder)


def nearby_hint(path: Path, endings: tuple[str, ...] = ()) -> str:
    """A sentence such as "Did you mean ...?" to end a message about a wrong path, or nothing.

    It suggests a like name if the path does not exist, or else files with one of these `endings`
    in the folder or beside the file.
    """
    folder = path if os.path.isdir(path) else path.parent  # noqa: PTH112
    found: list[Path] = []
    if not os.path.lexists(path):
        beside = takewhile(lambda each: each.parent == folder, nearby(folder))
        names = {fold_name(key): each for each in beside for key in (each.stem, each.name)}
        alike = difflib.get_close_matches(fold_name(path.name), names, n=1, cutoff=0.8)
        found = [names[name] for name in alike]
    if not found and endings:
        found = [each for each in nearby(folder) if each.name.lower().endswith(endings)]
    shown = [str(each) for each in found if each != path][:_MOST_SUGGESTED]
    return f" Did you mean {' or '.join(shown)}?" if shown else ""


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
