"""A gallery's SQLite file."""

import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from msml.errors import MSMLError
from msml.models.files.calibration import GRID

FORMAT_VERSION = 1
COVER_LEVELS = 128
"""A cell of cover is one byte, from 0 to this, which holds a count of 8×8 pixels exactly."""
BLOCK_SIZE = 8192

_APPLICATION_ID = int.from_bytes(b"MSML", "big")
_SECONDS_TO_WAIT = 120
# Rounding moves a unit embedding less than this from one runtime to the next.
_SAME_PHOTO_DISTANCE = 1e-4
_SCHEMA = (
    "CREATE TABLE gallery (space TEXT NOT NULL, embedding_size INTEGER NOT NULL, "
    "removals INTEGER NOT NULL)",
    "CREATE TABLE people (id INTEGER PRIMARY KEY AUTOINCREMENT, name TEXT NOT NULL UNIQUE)",
    "CREATE TABLE faces (id INTEGER PRIMARY KEY AUTOINCREMENT, "
    "person INTEGER NOT NULL REFERENCES people, source TEXT NOT NULL, digest BLOB, "
    "mirrored INTEGER, covered_parts TEXT, cover BLOB, embedding BLOB NOT NULL)",
    "CREATE INDEX faces_by_person ON faces (person, digest)",
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT_VERSION}",
)


class Entry(NamedTuple):
    """A face to store. None stands for what is unknown."""

    name: str
    source: str
    embedding: np.ndarray
    digest: bytes | None
    mirrored: bool | None
    cover: np.ndarray | None
    covered_parts: Sequence[str] | None


class Block(NamedTuple):
    """Stored faces as arrays, in the order in which they came."""

    ids: np.ndarray
    people: np.ndarray
    embeddings: np.ndarray
    cover: np.ndarray | None
    """uint8 (N, GRID²), or None if nothing is known to be covered."""


class Store:
    """Each change is one transaction, so other processes and a kill see all of it or none."""

    def __init__(self, path: Path, new: tuple[str, int] | None, create: bool) -> None:
        """`new` gives the space and embedding size for a file that is absent or still blank."""
        self.path = path
        self._lock = threading.RLock()
        self._blocks: list[Block] = []
        self._removals = 0
        if path.is_dir():
            raise MSMLError(f"{path} is a folder, and a gallery is one file, such as people.db.")
        with self._explained():
            if new and create:
                path.parent.mkdir(parents=True, exist_ok=True)
            elif not path.exists():
                raise MSMLError(f"There is no gallery at {path}. msml-enroll makes one.")
            self._db = sqlite3.connect(
                path.absolute(), _SECONDS_TO_WAIT, isolation_level=None, check_same_thread=False
            )
            try:
                self._prepare(new)
            except BaseException:
                self._db.close()
                raise

    def _prepare(self, new: tuple[str, int] | None) -> None:
        # The default page of 4 KiB would hold one embedding, and waste half of the file.
        for setting in ("page_size = 32768", "secure_delete = ON", "trusted_schema = OFF"):
            self._db.execute(f"PRAGMA {setting}")
        if new and self._is_blank():
            with self.transaction(write=True):
                if self._is_blank():  # Another process may have been quicker.
                    for statement in _SCHEMA:
                        self._db.execute(statement)
                    self._db.execute("INSERT INTO gallery VALUES (?, ?, 0)", new)
        self.space: str | None = None
        self.embedding_size = 0
        if self._is_blank():
            # What a first enrolment leaves when it is killed at once: a gallery of nobody.
            self._db.close()
            self._db = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
            for statement in (*_SCHEMA, "INSERT INTO gallery VALUES ('', 0, 0)"):
                self._db.execute(statement)
            return
        if self._value("PRAGMA application_id") != _APPLICATION_ID:
            raise MSMLError(f"{self.path} is another program's database. Choose another name.")
        if (version := self._value("PRAGMA user_version")) > FORMAT_VERSION:
            raise MSMLError(
                f"{self.path} is in gallery format {version}, and this MSML reads up to format "
                f"{FORMAT_VERSION}. Upgrade MSML."
            )
        self.space, self.embedding_size = self._row("SELECT space, embedding_size FROM gallery")

    def _is_blank(self) -> bool:
        return not self._value("SELECT count(*) FROM sqlite_master")

    def close(self) -> None:
        with self._lock:
            self._db.close()
            self._blocks = []

    @contextmanager
    def transaction(self, write: bool = False) -> Iterator[None]:
        """One consistent view of the file. Inside another transaction, it is part of that."""
        with self._lock, self._explained():
            if self._db.in_transaction:
                yield
                return
            self._db.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            with self._db:
                yield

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

    def _damaged(self, cause: str) -> MSMLError:
        return MSMLError(
            f"{self.path} is no gallery, or is damaged ({cause}). Check the order of the "
            "arguments, or restore a copy."
        )

    def _row(self, query: str, *values: object) -> tuple:
        row = self._db.execute(query, values).fetchone()
        if row is None:
            raise self._damaged("a row is missing")
        return row

    def _value(self, query: str, *values: object) -> int:
        return self._row(query, *values)[0]

    def count(self) -> int:
        with self.transaction():
            return self._value("SELECT count(*) FROM faces")

    def people(self) -> dict[str, int]:
        query = (
            "SELECT name, count(*) FROM people JOIN faces ON person = people.id "
            "GROUP BY name ORDER BY name"
        )
        with self.transaction():
            return dict(self._db.execute(query))

    def person_id(self, name: str) -> int | None:
        with self.transaction():
            row = self._db.execute("SELECT id FROM people WHERE name = ?", (name,)).fetchone()
        return row and row[0]

    def describe(self, faces: np.ndarray) -> list[tuple[str, str] | None]:
        """For each id, the person's name and the source; None if there is no such face."""
        query = (
            "SELECT name, source FROM faces JOIN people ON person = people.id WHERE faces.id = ?"
        )
        with self.transaction():
            return [self._db.execute(query, (face,)).fetchone() for face in faces.tolist()]

    def describe_all(self) -> list[tuple[str, str, int | None, bool]]:
        """For each face in order: name, source, whether mirrored, whether its cover is known."""
        query = (
            "SELECT name, source, mirrored, cover IS NOT NULL FROM faces "
            "JOIN people ON person = people.id ORDER BY faces.id"
        )
        with self.transaction():
            return self._db.execute(query).fetchall()

    def holds(self, name: str, digest: bytes) -> bool:
        with self.transaction():
            query = "SELECT count(*) FROM faces WHERE person = ? AND digest = ?"
            return bool(self._value(query, self.person_id(name), digest))

    def add(self, entries: Sequence[Entry]) -> list[bool]:
        """Store the faces, and say of each whether it was new."""
        with self.transaction(write=True):
            return [self._add(entry) for entry in entries]

    def _add(self, entry: Entry) -> bool:
        person = self.person_id(entry.name)
        if person is None:
            person = self._db.execute("INSERT INTO people (name) VALUES (?)", entry[:1]).lastrowid
        elif self._repeats(person, entry):
            return False
        cover = None
        if entry.cover is not None:
            cells = (entry.cover * COVER_LEVELS).round().astype(np.uint8)
            cover = cells.tobytes() if cells.any() else b""
        parts = None if entry.covered_parts is None else ",".join(entry.covered_parts)
        source = entry.source.encode("utf-8", "backslashreplace").decode()  # Any file's name.
        embedding = entry.embedding.astype("<f4").tobytes()
        self._db.execute(
            "INSERT INTO faces VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)",
            (person, source, entry.digest, entry.mirrored, parts, cover, embedding),
        )
        return True

    def _repeats(self, person: int, entry: Entry) -> bool:
        query = "SELECT digest, embedding FROM faces WHERE person = ?"
        rows = self._db.execute(query, (person,)).fetchall()
        if entry.digest and any(digest == entry.digest for digest, _ in rows):
            return True
        known = self._matrix([blob for _, blob in rows], "<f4", self.embedding_size)
        return bool((np.linalg.norm(known - entry.embedding, axis=1) < _SAME_PHOTO_DISTANCE).any())

    def remove(self, names: Sequence[str]) -> int:
        """Delete these people, all or none, and give the number of their faces."""
        with self.transaction(write=True):
            people = [(self.person_id(name),) for name in names]
            if (None,) in people:
                raise MSMLError(
                    f"{self.path} holds nobody called {names[people.index((None,))]!r}, so "
                    "nothing was removed. `msml-enroll GALLERY --list` shows the names."
                )
            removed = self._db.executemany("DELETE FROM faces WHERE person = ?", people).rowcount
            self._db.executemany("DELETE FROM people WHERE id = ?", people)
            self._db.execute("UPDATE gallery SET removals = removals + 1")
            self._blocks = []
        # `secure_delete` zeroes the rows, but not copies left behind when rows moved between pages.
        try:
            with self._lock, self._explained():
                self._db.execute("VACUUM")
        except MSMLError as error:
            raise MSMLError(
                f"{error} The people are removed, but traces may stay in the file until the next "
                "removal succeeds."
            ) from None
        return removed

    def blocks(self) -> list[Block]:
        """All faces. They stay in memory, and only what changed in the file is read again."""
        with self.transaction():
            removals = self._value("SELECT removals FROM gallery")
            if removals != self._removals:
                self._blocks, self._removals = [], removals
            blocks = self._blocks
            newest = self._value("SELECT coalesce(max(id), 0) FROM faces")
            if newest > (blocks[-1].ids[-1] if blocks else 0):
                if blocks and len(blocks[-1].ids) < BLOCK_SIZE:
                    blocks.pop()
                query = "SELECT id, person, embedding, cover FROM faces WHERE id > ? ORDER BY id"
                cursor = self._db.execute(query, (int(blocks[-1].ids[-1]) if blocks else 0,))
                while rows := cursor.fetchmany(BLOCK_SIZE):
                    blocks.append(self._block(rows))
            return list(blocks)

    def _block(self, rows: list[tuple]) -> Block:
        ids, people, embeddings, covers = zip(*rows, strict=True)
        cover = None
        if any(covers):
            cover = self._matrix([each or bytes(GRID**2) for each in covers], "u1", GRID**2)
        # In NumPy's own memory, whose large pages make a search faster.
        vectors = self._matrix(embeddings, "<f4", self.embedding_size).astype(np.float32)
        if not np.isfinite(vectors.sum()):
            raise self._damaged("an embedding is not finite")
        return Block(np.array(ids), np.array(people), vectors, cover)

    def _matrix(self, blobs: Sequence[bytes], kind: str, width: int) -> np.ndarray:
        try:
            return np.frombuffer(b"".join(blobs), kind).reshape(len(blobs), width)
        except (TypeError, ValueError):
            raise self._damaged("a face has the wrong size") from None
