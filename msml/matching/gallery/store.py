"""A gallery's SQLite file: its format, its transactions, and the people and faces in it."""

import os
import secrets
import sqlite3
import threading
import time
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path, PurePath
from typing import NamedTuple
from urllib.parse import quote

import numpy as np

from msml.errors import MSMLError, choices_hint
from msml.files import clear_abandoned, fold_name
from msml.inference.examination import Examination
from msml.matching.gallery.index import BLOCK_SIZE, COVER_LEVELS, FaceBlock, GalleryIndex
from msml.matching.gallery.results import Photo
from msml.models.files.calibration import COVERS, GRID

FORMAT_VERSION = 3

_APPLICATION_ID = b"MSML"
_SECONDS_TO_WAIT = 120
# A file's times move in ticks, so one that changed this recently may change again unseen.
_TICK_NS = 50_000_000
_FACES = "faces JOIN people ON person = people.id"
_NEW_REVISION = "INSERT INTO revisions (token) VALUES (?)"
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


def clean_name(name: str) -> str:
    """One spelling for accents, which file systems disagree on, and no stray spaces."""
    if not isinstance(name, str) or not name.strip():
        raise MSMLError(f"A person's name must be some text, and {name!r:.60} is not.")
    if not name.isprintable() and any(unicodedata.category(c) in ("Cc", "Cs") for c in name):
        raise MSMLError(f"The name {name!r:.60} holds a control character, or is not UTF-8.")
    return " ".join(unicodedata.normalize("NFC", name).split())


def name_key(name: str) -> str:
    """What is the same for `Ann`, `ann` and `Ann `."""
    return " ".join(fold_name(name).split())


def address_of(path: PurePath) -> str:
    """SQLite's URI for a file that exists. It refuses `as_uri`'s host for a network share."""
    return f"file:{quote(os.fsencode(path), safe='')}?mode=rw"


class NewFace(NamedTuple):
    """Whose a face to enrol is, and where it comes from."""

    name: str
    source: str
    digest: bytes | None = None
    """Of the crop's pixels."""
    group_photo: int | None = None
    """The same for all the faces of one photo, if it has several."""


class Store:
    """Reads and changes a gallery's file, and keeps an index of it in memory up to date.

    Each transaction opens the file anew, so that a restored or replaced one is read as it is.
    `new` gives the space and embedding size for a file that is absent or still empty. `check` is
    told those of the file, at every transaction.
    """

    _index: GalleryIndex
    _signature: tuple[int, ...]
    _token: tuple[bytes] | None
    """The file's state and revision when the index was read."""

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
        self._lock = _LOCKS.setdefault(path.resolve(), threading.RLock())
        self.space, self.embedding_size, self._version = "", 0, FORMAT_VERSION
        self._is_closed = False
        self._db: sqlite3.Connection | None = None
        self._forget()
        with self._lock, self._explained():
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
            raise self._damaged("it is no SQLite file")
        with self.transaction(write=bool(new and create and not header)):
            pass

    @contextmanager
    def transaction(self, write: bool = False) -> Iterator[sqlite3.Connection]:
        """One consistent view: others and a kill see all of it or none. Transactions may nest.

        Writing brings a file of an older format up to date.
        """
        with self._lock, self._explained():
            if self._db is not None:
                yield self._db
                return
            with closing(self._connect()) as file, closing(sqlite3.connect(":memory:")) as blank:
                file.execute("BEGIN IMMEDIATE" if write else "BEGIN")
                with file:
                    self._db = self._prepare(file, blank, write)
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

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._forget()

    def count(self) -> int:
        return self._select("count(*) FROM faces")[0][0]

    def people(self) -> dict[str, int]:
        return dict(self._select(f"name, count(*) FROM {_FACES} GROUP BY name ORDER BY name"))

    def photos(self, name: str | None = None) -> list[Photo]:
        """All faces or one person's, in the order of the index."""
        with self.transaction() as db:
            people = None if name is None else set(self._require(name))
            query = f"SELECT person, faces.id, name, source, {self._quality} FROM {_FACES}"
            rows = db.execute(f"{query} ORDER BY faces.id")
            return [Photo(*row[1:]) for row in rows if people is None or row[0] in people]

    def are_mirrored(self) -> bool | None:
        kinds = {kind for (kind,) in self._select("DISTINCT mirrored FROM faces")}
        return None if None in kinds else all(kinds)

    def source_of(self, face: int) -> str:
        rows = self._select("source FROM faces WHERE id = ?", face)
        return rows[0][0] if rows else "a photo that was removed since"

    def ids_of(self, name: str) -> list[int]:
        """The ids of a name. Only a file from format 1 may have several, for several spellings."""
        with self.transaction() as db:
            key = "key" if self._version > 1 else "name_key(name)"
            query = f"SELECT id FROM people WHERE {key} = ? ORDER BY id"
            return [person for (person,) in db.execute(query, (name_key(name),))]

    def column_of(self, people: Sequence[int], column: str) -> list[bytes]:
        query = f"{column} FROM faces WHERE person = ?"
        return [value for person in people for (value,) in self._select(query, person)]

    def embeddings_of(self, people: Sequence[int]) -> np.ndarray:
        return self._matrix(self.column_of(people, "embedding"), "<f4", self.embedding_size)

    def add(
        self,
        faces: Sequence[NewFace],
        seen: Examination,
        rows: Sequence[int],
        mirrored: bool | None,
    ) -> list[str]:
        """Store these rows of `faces`, and give each one's name as the gallery spells it."""
        with self.transaction(write=True) as db:
            ids, spelling = {}, {}
            find = "SELECT id, name FROM people WHERE key = ? ORDER BY name != ?"
            insert = "INSERT INTO people (key, name) VALUES (?, ?)"
            for name in dict.fromkeys(faces[row].name for row in rows):
                values = name_key(name), name
                known = db.execute(find, values).fetchone()
                ids[name], spelling[name] = known or (db.execute(insert, values).lastrowid, name)
            db.executemany(
                "INSERT INTO faces VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
                ((ids[faces[row].name], *_as_row(faces[row], seen, row, mirrored)) for row in rows),
            )
            db.execute(_NEW_REVISION, (secrets.token_bytes(16),))
        return [spelling[faces[row].name] for row in rows]

    def remove(self, names: Sequence[str]) -> int:
        """Delete these people and those in their subfolders, all or none. Gives the faces gone.

        A folder that is nobody's own goes only if its name ends in a slash.
        """
        with self._erasing() as db:
            people: set[int] = set()
            for name in names:
                inside = f"{name_key(name).removesuffix('/')}/"
                query = "SELECT id FROM people WHERE substr(key, 1, ?) = ?"
                below = [person for (person,) in db.execute(query, (len(inside), inside))]
                own = self.ids_of(name) if below else self._require(name)
                if not own and not name.endswith("/"):
                    raise MSMLError(
                        f"{self.path} holds nobody called {name!r}, so nothing was done. "
                        f"That is a folder, with {len(below):,} name(s) in it. Give one in full, "
                        f"as --list shows it, or {name + '/'!r} to erase them all."
                    )
                people.update(below, own, self.ids_of(name.removesuffix("/")))
            query = "DELETE FROM faces WHERE person = ?"
            return db.executemany(query, [(person,) for person in people]).rowcount

    def remove_photos(self, faces: Sequence[int]) -> None:
        with self._erasing() as db:
            db.executemany("DELETE FROM faces WHERE id = ?", [(face,) for face in faces])

    def rename(self, old: str, new: str, merge: bool) -> None:
        with self._erasing() as db:
            moved = self._require(old)
            there = self._require(new) if merge else self.ids_of(new)
            if not merge and there and there != moved:
                raise MSMLError(
                    f"{self.path} already holds {new!r}. If the two are one person, "
                    "merge them, as with --merge."
                )
            kept, *others = dict.fromkeys(there + moved)
            for person in others:
                db.execute("UPDATE faces SET person = ? WHERE person = ?", (kept, person))
                db.execute("DELETE FROM people WHERE id = ?", (person,))
            if not merge:
                query = "UPDATE people SET name = ?, key = ? WHERE id = ?"
                db.execute(query, (new, name_key(new), kept))

    def index(self) -> GalleryIndex:
        """All faces and names. If the file has only grown, only what is new is read."""
        with self.transaction() as db:
            signature, token, has_grown = self._stat(), None, False
            if self._version > 1:
                newest = "SELECT token FROM revisions ORDER BY id DESC LIMIT 1"
                token = db.execute(newest).fetchone()
                query = "SELECT 1 FROM revisions WHERE token = ?"
                if self._token not in (None, token):
                    has_grown = bool(db.execute(query, self._token or ()).fetchone())
            if (signature, token) == (self._signature, self._token):
                return self._index
            if not has_grown:
                self._forget()
            self._index = self._extended(db)
            is_stable = token or abs(time.time_ns() - signature[0]) > _TICK_NS
            self._signature, self._token = signature if is_stable else (), token
            return self._index

    @property
    def _quality(self) -> str:
        return "quality" if self._version > 1 else "NULL"

    def _select(self, query: str, *values: object) -> list[tuple]:
        with self.transaction() as db:
            return db.execute(f"SELECT {query}", values).fetchall()

    def _forget(self) -> None:
        self._names: dict[int, str] = {}
        self._index = GalleryIndex([], self._names)
        self._signature, self._token = (), None

    def _require(self, name: str) -> list[int]:
        if people := self.ids_of(name):
            return people
        known = list(self.people())
        hint = choices_hint(name, known) if 0 < len(known) <= 20 else "--list shows the names."
        raise MSMLError(f"{self.path} holds nobody called {name!r}, so nothing was done. {hint}")

    @contextmanager
    def _erasing(self) -> Iterator[sqlite3.Connection]:
        """A transaction that takes something out, after which no trace of it stays."""
        with self.transaction(write=True) as db:
            yield db
            db.execute("DELETE FROM people WHERE id NOT IN (SELECT person FROM faces)")
            db.execute("DELETE FROM revisions")
            db.execute(_NEW_REVISION, (secrets.token_bytes(16),))
            self._forget()
        self._wipe()

    def _extended(self, db: sqlite3.Connection) -> GalleryIndex:
        """The index, with the faces that it lacks. Its last block is read again unless full."""
        blocks = list(self._index.blocks)
        if blocks and len(blocks[-1].ids) < BLOCK_SIZE:
            blocks.pop()
        worn = "worn" if self._version > 2 else "NULL"
        cursor = db.execute(
            f"SELECT id, person, embedding, cover, coalesce({self._quality}, 0), {worn} FROM faces "
            "WHERE id > ? ORDER BY id",
            (int(blocks[-1].ids[-1]) if blocks else 0,),
        )
        while rows := cursor.fetchmany(BLOCK_SIZE):
            blocks.append(self._block(rows))
        query = "SELECT id, name FROM people WHERE id > ? ORDER BY id"
        self._names.update(db.execute(query, (next(reversed(self._names), 0),)))
        new = blocks[len(self._index.blocks) :]
        if not all(self._names.keys() >= set(block.people.tolist()) for block in new):
            raise self._damaged("a face has no person")
        return GalleryIndex(blocks, self._names)

    def _block(self, rows: list[tuple]) -> FaceBlock:
        ids, people, embeddings, covers, quality, worn = zip(*rows, strict=True)
        cover = None
        if any(covers):
            cover = self._matrix([each or bytes(GRID**2) for each in covers], "u1", GRID**2)
        # In NumPy's own memory, whose large pages make a search faster.
        vectors = self._matrix(embeddings, "<f4", self.embedding_size).astype(np.float32)
        if not np.isfinite(vectors.sum()):
            raise self._damaged("an embedding is not finite")
        unknown = np.array([each is None for each in covers], np.float32)
        types = (np.array(worn, object)[:, None] == np.array([*COVERS, None])).astype(np.float32)
        qualities = np.array(quality, np.float32)
        return FaceBlock(np.array(ids), np.array(people), vectors, cover, unknown, qualities, types)

    def _matrix(self, blobs: Sequence[bytes], kind: str, width: int) -> np.ndarray:
        try:
            return np.frombuffer(b"".join(blobs), kind).reshape(len(blobs), width)
        except (TypeError, ValueError):
            raise self._damaged("a face has the wrong size") from None

    # The file itself.

    def _wipe(self) -> None:
        """Leave no trace of deleted rows, in the file or beside it."""
        clear_abandoned(self._absolute.parent)  # What a killed export left.
        try:
            with self._lock, self._explained(), closing(self._connect()) as db:
                # `secure_delete` zeroes rows, but not copies left when they moved between pages.
                db.execute("VACUUM")
                if db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
                    raise MSMLError(f"Another program is reading {self.path}.")
        except MSMLError as error:
            raise MSMLError(
                f"{error} The change is made, but traces may stay in the file until the next "
                "removal succeeds."
            ) from None

    def _stat(self) -> tuple[int, ...]:
        """When the file or its write-ahead log last changed, in nanoseconds, and how they stand."""
        stats = []
        for suffix in ("", "-wal"):
            with suppress(OSError):
                stats.append(Path(f"{self._absolute.resolve()}{suffix}").stat())
        facts = [(s.st_ctime_ns, s.st_mtime_ns, s.st_size, s.st_ino) for s in stats if s.st_size]
        return sum(sorted(facts, reverse=True), ()) or (0,)

    def _damaged(self, cause: str) -> MSMLError:
        return MSMLError(
            f"{self.path} is no gallery, or is damaged ({cause}). Check the order of the "
            "arguments, or restore a copy."
        )

    def _connect(self) -> sqlite3.Connection:
        if self._is_closed:
            raise MSMLError(f"Cannot use the gallery {self.path}: it is closed.")
        address = address_of(self._absolute)
        db = sqlite3.connect(address, timeout=_SECONDS_TO_WAIT, isolation_level=None, uri=True)
        # The default page of 4 KiB would hold one embedding, and waste half of the file.
        for setting in ("page_size = 32768", "secure_delete = ON", "trusted_schema = OFF"):
            db.execute(f"PRAGMA {setting}")
        return db

    def _prepare(
        self, db: sqlite3.Connection, blank: sqlite3.Connection, write: bool
    ) -> sqlite3.Connection:
        """The checked file, or the in-memory `blank` in place of an empty one that must stay so."""
        db.execute("SELECT count(*) FROM sqlite_master").fetchone()  # Undoes what a kill left.
        size = self._absolute.stat().st_size
        if not size:
            db = db if write and self._new else blank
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
            raise self._damaged("its end is cut off")
        facts = db.execute("SELECT space, embedding_size FROM gallery").fetchone()
        if facts is None:
            raise self._damaged("a row is missing")
        self._check(*facts)
        db.create_function("name_key", 1, name_key, deterministic=True)
        for upgrade in (_TO_FORMAT_2, _TO_FORMAT_3)[version - 1 :] if write else ():
            for statement in upgrade:
                db.execute(statement)
        self.space, self.embedding_size = facts
        self._version = FORMAT_VERSION if write else version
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
            raise self._damaged(str(error)) from None


def _as_row(face: NewFace, seen: Examination, row: int, mirrored: bool | None) -> tuple:
    """The columns of `faces` from `source` on. NULL stands for what is not known."""
    cover = None
    if seen.cover is not None and not np.isnan(seen.cover[row, 0]):
        cells = (seen.cover[row] * COVER_LEVELS).round().astype(np.uint8)
        cover = cells.tobytes() if cells.any() else b""
    parts = None if seen.covered_parts is None else ",".join(seen.covered_parts[row])
    source = face.source.encode("utf-8", "backslashreplace").decode()  # Any file's name.
    embedding = seen.embeddings[row].astype("<f4").tobytes()
    quality = None if seen.quality is None else float(seen.quality[row])
    worn = seen.worn[row] if seen.worn else None
    return source, face.digest, mirrored, parts, cover, embedding, quality, worn or None
