"""A gallery's SQLite file: its format, and transactions on whatever file is at its path now."""

import os
import sqlite3
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path, PurePath
from urllib.parse import quote

from msml.errors import MSMLError
from msml.files import clear_abandoned
from msml.matching.gallery.names import name_key

FORMAT_VERSION = 3

_APPLICATION_ID = b"MSML"
_SECONDS_TO_WAIT = 120
_FORMAT_1 = (
    "CREATE TABLE gallery (space TEXT NOT NULL, embedding_size INTEGER NOT NULL, "
    "removals INTEGER NOT NULL)",
    "CREATE TABLE people (id INTEGER PRIMARY KEY AUTOINCREMENT, name TEXT NOT NULL UNIQUE)",
    "CREATE TABLE faces (id INTEGER PRIMARY KEY AUTOINCREMENT, "
    "person INTEGER NOT NULL REFERENCES people, source TEXT NOT NULL, digest BLOB, "
    "mirrored INTEGER, covered_parts TEXT, cover BLOB, embedding BLOB NOT NULL)",
    "CREATE INDEX faces_by_person ON faces (person, digest)",
    f"PRAGMA application_id = {int.from_bytes(_APPLICATION_ID, 'big')}",
    "PRAGMA user_version = 1",
)
_TO_FORMAT_2 = (
    "ALTER TABLE faces ADD COLUMN quality REAL",
    "ALTER TABLE people ADD COLUMN key TEXT",
    "UPDATE people SET key = name_key(name)",
    "CREATE INDEX people_by_key ON people (key)",
    # A random token for each state that the file went through since anything was last taken out.
    "CREATE TABLE revisions (id INTEGER PRIMARY KEY, token BLOB NOT NULL UNIQUE)",
    "PRAGMA user_version = 2",
)
_TO_FORMAT_3 = ("ALTER TABLE faces ADD COLUMN worn TEXT", "PRAGMA user_version = 3")
# Reading a file's header drops the locks that this process holds on it, so none may be held then.
_LOCKS: dict[Path, threading.RLock] = {}


def address_of(path: PurePath) -> str:
    """SQLite's URI for a file that exists. It refuses `as_uri`'s host for a network share."""
    return f"file:{quote(os.fsencode(path), safe='')}?mode=rw"


class Database:
    """Each transaction opens the file anew, so that a restored or replaced one is read as it is.

    `new` gives the space and embedding size for a file that is absent or still empty. `check` is
    told those of the file, at every transaction.
    """

    def __init__(
        self,
        path: Path,
        new: tuple[str, int] | None,
        create: bool,
        check: Callable[[str, int], None],
    ) -> None:
        if path.is_dir():
            raise MSMLError(f"{path} is a folder, and a gallery is one file, such as people.db.")
        self.path, self._absolute, self._new, self._check = path, path.absolute(), new, check
        self.lock = _LOCKS.setdefault(path.resolve(), threading.RLock())
        self.space, self.embedding_size, self.version = "", 0, FORMAT_VERSION
        self.is_closed = False
        self._db: sqlite3.Connection | None = None
        with self.lock, self._explained():
            if new and create and not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                path.touch(0o600)
            if not path.exists():
                raise MSMLError(f"There is no gallery at {path}. msml-enroll makes one.")
            # Before SQLite opens it, which would move another program's log into that file.
            with path.open("rb") as file:
                header = file.read(72)
        if header.startswith(b"SQLite format 3\0") and header[68:] != _APPLICATION_ID:
            raise MSMLError(f"{path} is another program's database. Choose another name.")
        if header and not header.startswith(b"SQLite format 3\0"):
            raise self.damaged("it is no SQLite file")
        with self.transaction(write=bool(new and create and not header)):
            pass

    @contextmanager
    def transaction(self, write: bool = False) -> Iterator[sqlite3.Connection]:
        """One consistent view: others and a kill see all of it or none. Transactions may nest.

        Writing brings a file of an older format up to date.
        """
        with self.lock, self._explained():
            if self._db is not None:
                yield self._db
                return
            with closing(self._connect()) as file, closing(sqlite3.connect(":memory:")) as nobody:
                file.execute("BEGIN IMMEDIATE" if write else "BEGIN")
                with file:
                    self._db = self._prepare(file, nobody, write)
                    try:
                        yield self._db
                    finally:
                        self._db = None

    def take_space_if_empty(self, space: str, size: int) -> None:
        """Let a gallery without faces become one of `space`, if its embeddings have that size."""
        with self.transaction(write=True) as db:
            db.execute(
                "UPDATE gallery SET space = ? "
                "WHERE embedding_size = ? AND NOT EXISTS (SELECT * FROM faces)",
                (space, size),
            )
        with self.transaction():  # Which reads and checks it.
            pass

    def wipe(self) -> None:
        """Leave no trace of deleted rows, in the file or beside it."""
        clear_abandoned(self._absolute.parent)  # What a killed export left.
        try:
            with self.lock, self._explained(), closing(self._connect()) as db:
                # `secure_delete` zeroes rows, but not copies left when they moved between pages.
                db.execute("VACUUM")
                if db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
                    raise MSMLError(f"Another program is reading {self.path}.")
        except MSMLError as error:
            raise MSMLError(
                f"{error} The change is made, but traces may stay in the file until the next "
                "removal succeeds."
            ) from None

    def signature(self) -> tuple[int, ...]:
        """When the file or its write-ahead log last changed, in nanoseconds, and how they stand."""
        stats = []
        for suffix in ("", "-wal"):
            with suppress(OSError):
                stats.append(Path(f"{self._absolute.resolve()}{suffix}").stat())
        facts = [(s.st_ctime_ns, s.st_mtime_ns, s.st_size, s.st_ino) for s in stats if s.st_size]
        return sum(sorted(facts, reverse=True), ()) or (0,)

    def damaged(self, cause: str) -> MSMLError:
        return MSMLError(
            f"{self.path} is no gallery, or is damaged ({cause}). Check the order of the "
            "arguments, or restore a copy."
        )

    def _connect(self) -> sqlite3.Connection:
        if self.is_closed:
            raise MSMLError(f"Cannot use the gallery {self.path}: it is closed.")
        address = address_of(self._absolute)
        db = sqlite3.connect(address, timeout=_SECONDS_TO_WAIT, isolation_level=None, uri=True)
        # The default page of 4 KiB would hold one embedding, and waste half of the file.
        for setting in ("page_size = 32768", "secure_delete = ON", "trusted_schema = OFF"):
            db.execute(f"PRAGMA {setting}")
        return db

    def _prepare(
        self, db: sqlite3.Connection, nobody: sqlite3.Connection, write: bool
    ) -> sqlite3.Connection:
        """The checked file, or `nobody` in place of an empty one that we are not to fill."""
        db.execute("SELECT count(*) FROM sqlite_master").fetchone()  # Undoes what a kill left.
        size = self._absolute.stat().st_size
        if not size:
            db = db if write and self._new else nobody
            for statement in _FORMAT_1:
                db.execute(statement)
            db.execute("INSERT INTO gallery VALUES (?, ?, 0)", self._new or ("", 0))
        owner, version, page = (
            db.execute(f"PRAGMA {name}").fetchone()[0]
            for name in ("application_id", "user_version", "page_size")
        )
        if owner != int.from_bytes(_APPLICATION_ID, "big"):
            raise MSMLError(f"{self.path} is another program's database. Choose another name.")
        if version > FORMAT_VERSION:
            raise MSMLError(
                f"{self.path} is in gallery format {version}, and this MSML reads up to format "
                f"{FORMAT_VERSION}. Upgrade MSML."
            )
        if size % page:
            raise self.damaged("its end is cut off")
        facts = db.execute("SELECT space, embedding_size FROM gallery").fetchone()
        if facts is None:
            raise self.damaged("a row is missing")
        self._check(*facts)
        db.create_function("name_key", 1, name_key, deterministic=True)
        for upgrade in (_TO_FORMAT_2, _TO_FORMAT_3)[version - 1 :] if write else ():
            for statement in upgrade:
                db.execute(statement)
        self.space, self.embedding_size = facts
        self.version = FORMAT_VERSION if write else version
        return db

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise MSMLError(f"Cannot use the gallery {self.path}: {error.strerror}.") from None
        except (sqlite3.OperationalError, sqlite3.ProgrammingError) as error:
            raise MSMLError(f"Cannot use the gallery {self.path}: {error}.") from None
        except sqlite3.DatabaseError as error:
            raise self.damaged(str(error)) from None
