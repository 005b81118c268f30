"""Known people in one file, and who a face is."""

import hashlib
import logging
import os
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from msml.data.inputs import open_inputs
from msml.errors import MSMLError
from msml.files import UnusedNames
from msml.images import Picture, as_rgb
from msml.inference.decisions import Examined, Rule
from msml.inference.embedding_file import Embeddings
from msml.inference.photos.aligner import Aligner, NoFaceError
from msml.inference.recognizer import Faces, Recognizer, check_faces
from msml.matching.reading import read_faces
from msml.matching.results import CoveredFace, Enrolment, LookAlike, Match
from msml.matching.search import search
from msml.matching.store import COVER_LEVELS, Entry, Store
from msml.models.files.calibration import GRID
from msml.progress import track

logger = logging.getLogger(__name__)

_FACES_PER_COMMIT = 64
_EMBEDDINGS_PER_COMMIT = 8192
# Looking for look-alikes compares every new face with every other.
_MOST_PAIRS_TO_CHECK = 2 * 10**9
# For warnings alone, with a model that has no threshold: far above a usable model's strangers.
_PLAINLY_ALIKE = 0.6


class _NewFace(NamedTuple):
    name: str
    source: str
    image: np.ndarray


class Gallery:
    """Embeddings of known people in a SQLite file, which is made if `model` is given.

    Listing, removing and exporting need no model. `same_space` vouches for a model, or a file of
    embeddings, whose embedding space is not the gallery's. Threads may share a gallery, and
    processes its file.
    """

    def __init__(
        self,
        path: str | Path,
        model: Recognizer | None = None,
        *,
        create: bool = True,
        same_space: bool = False,
    ) -> None:
        if not isinstance(path, str | os.PathLike) or not isinstance(model, Recognizer | None):
            raise MSMLError('Open a gallery as Gallery("people.db", Recognizer.load(MODEL)).')
        self.path, self._model, self._same_space = Path(path).expanduser(), model, same_space
        space = None if model is None else (model.space, model.embedding_size)
        self._store = Store(self.path, space, create)
        try:
            if space:
                self._check_space("this model", *space)
        except MSMLError:
            self.close()
            raise

    def __enter__(self) -> "Gallery":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __len__(self) -> int:
        """The number of faces."""
        return self._store.count()

    def close(self) -> None:
        self._store.close()

    @property
    def model(self) -> Recognizer:
        if self._model is None:
            raise MSMLError("This needs a model: open the gallery as Gallery(path, model).")
        return self._model

    def people(self) -> dict[str, int]:
        """Each name, in order, with its number of faces."""
        return self._store.people()

    def remove(self, *names: str) -> int:
        """Erase these people from the file, and give the number of faces that went."""
        return self._store.remove([_clean_name(name) for name in names])

    def add(self, name: str, faces: Faces, *, threshold: float | None = None) -> Enrolment:
        """Add one person's aligned faces. `threshold` says what counts as matching another."""
        name, report = _clean_name(name), Enrolment()
        new = (
            _NewFace(name, str(face) if isinstance(face, str | Path) else f"face {i}", as_rgb(face))
            for i, face in enumerate(check_faces(faces))
        )
        self._add_faces(new, report, threshold, None)
        return report

    def enroll(
        self,
        people: str | Path,
        *,
        name: str | None = None,
        aligner: Aligner | None = None,
        threshold: float | None = None,
        on_added: Callable[[Counter[str]], object] | None = None,
    ) -> Enrolment:
        """Add a folder per person or a record set; with `name`, one person's image or folder.

        Photos need an `aligner`. Images that are unreadable or show no face are skipped.
        `on_added` is told of each batch of faces once it is safely in the file.
        """
        inputs, report = open_inputs([people]), Enrolment()
        if aligner is not None and aligner.choose == "all":
            raise MSMLError("A photo enrols one person: choose the largest or the central face.")
        if name is None and (
            inputs.paths[:1] == [Path(people).as_posix()] or not any(inputs.people)
        ):
            raise MSMLError(
                f"Nothing says whose faces {people} holds. Give a folder for each person, such as "
                "people/alice/1.jpg, or name the one person with --name."
            )
        name = None if name is None else _clean_name(name)

        def faces() -> Iterator[_NewFace]:
            rows, paths = range(len(inputs)), inputs.paths
            found = read_faces(rows, inputs.image, paths.__getitem__, aligner, self.model.face_size)
            for row, result in enumerate(track(found, "Enrolling", len(rows))):
                if isinstance(result, MSMLError):
                    report.note_skipped(str(result))
                    continue
                try:
                    person = name or _clean_name(inputs.people[row])
                except MSMLError as error:
                    report.note_skipped(f"{paths[row]} is in no named person's folder. {error}")
                    continue
                yield _NewFace(person, paths[row], result[0].image)

        self._add_faces(faces(), report, threshold, on_added)
        return report

    def _add_faces(
        self,
        faces: Iterator[_NewFace],
        report: Enrolment,
        threshold: float | None,
        on_added: Callable[[Counter[str]], object] | None,
    ) -> None:
        rule = self._warning_rule(threshold)
        while batch := list(islice(faces, _FACES_PER_COMMIT)):
            digests = [hashlib.sha256(face.image.data).digest() for face in batch]
            new = [
                i for i, face in enumerate(batch) if not self._store.holds(face.name, digests[i])
            ]
            report.already_there += len(batch) - len(new)
            seen = self.model.examine([batch[i].image for i in new])
            entries = [
                Entry(
                    batch[i].name,
                    batch[i].source,
                    seen.embeddings[row],
                    digests[i],
                    True,
                    None if seen.cover is None else seen.cover[row],
                    None if seen.covered_parts is None else seen.covered_parts[row],
                )
                for row, i in enumerate(new)
            ]
            self._commit(entries, report, rule, on_added)

    def import_embeddings(
        self, file: str | Path | Embeddings, *, threshold: float | None = None
    ) -> Enrolment:
        """Add what `msml-embed` or `export_embeddings` wrote."""
        label = "these embeddings" if isinstance(file, Embeddings) else str(file)
        given = file if isinstance(file, Embeddings) else Embeddings.load(file)
        count, size = given.embeddings.shape
        self._check_space(label, given.space, size)
        if not all(given.people):
            raise MSMLError(
                f"Nothing in {label} says whose face {given.names[list(given.people).index('')]} "
                "is. Embed a folder for each person."
            )
        names = [_clean_name(person) for person in given.people]
        lengths = np.sqrt(np.einsum("ij,ij->i", given.embeddings, given.embeddings, dtype=float))
        if not lengths.all():
            raise MSMLError(f"Some rows of {label} are all zeros, and so no faces.")
        if given.cover is not None and not _is_cover(given.cover):
            raise MSMLError(f"The `cover` in {label} must be {GRID**2} shares for each face.")
        report, rule = Enrolment(), self._warning_rule(threshold)
        if given.mirrored is False:
            logger.warning("Thresholds expect embeddings made with --flip, unlike %s.", label)
        if given.cover is None and rule.curves:
            logger.warning("Nothing in %s says what is covered, so the faces count as bare.", label)
        check = count * (count + len(self)) <= _MOST_PAIRS_TO_CHECK
        if not check:
            logger.warning("There are too many faces to check whether they match each other.")
        starts = range(0, count, _EMBEDDINGS_PER_COMMIT)
        for start in track(starts, "Importing", len(starts)):
            entries = [
                Entry(
                    names[i],
                    given.paths[i] or given.names[i],
                    _unit(given.embeddings[i], lengths[i]),
                    None,
                    given.mirrored,
                    None if given.cover is None else given.cover[i],
                    None,
                )
                for i in range(count)[start : start + _EMBEDDINGS_PER_COMMIT]
            ]
            self._commit(entries, report, rule if check else None, None)
        return report

    def export_embeddings(self, path: str | Path) -> int:
        """Write every face in `msml-embed`'s format, and give their number."""
        if Path(path).suffix.lower() != ".npz" or Path(path).resolve() == self.path.resolve():
            raise MSMLError(f"Cannot write {path}: name a new file that ends in .npz.")
        with self._store.transaction():
            blocks, faces = self._store.blocks(), self._store.describe_all()
        if not faces:
            raise MSMLError(f"{self.path} holds no faces to export.")
        people, sources, mirrored, known = zip(*faces, strict=True)
        cover = None
        if any(known):
            cells = [
                np.zeros((len(block.ids), GRID**2), np.uint8)
                if block.cover is None
                else block.cover
                for block in blocks
            ]
            cover = np.concatenate(cells) / np.float32(COVER_LEVELS)
        Embeddings(
            np.concatenate([block.embeddings for block in blocks]),
            names=list(map(UnusedNames().claim, sources)),
            paths=sources,
            people=people,
            space=self._store.space,
            mirrored=None if None in mirrored else all(mirrored),
            cover=cover,
        ).save(path)
        return len(faces)

    def _commit(
        self,
        entries: Sequence[Entry],
        report: Enrolment,
        rule: Rule | None,
        on_added: Callable[[Counter[str]], object] | None,
    ) -> None:
        is_new = self._store.add(entries) if entries else []
        added = [entry for entry, new in zip(entries, is_new, strict=True) if new]
        report.already_there += len(entries) - len(added)
        if not added:
            return
        counts = Counter(entry.name for entry in added)
        report.added.update(counts)
        if on_added:
            on_added(counts)
        for entry in added:
            if entry.covered_parts:
                report.note_covered(CoveredFace(entry.source, entry.name, (*entry.covered_parts,)))
        for pair in self._look_alikes(added, rule) if rule else ():
            report.note_look_alike(pair)

    def _look_alikes(self, entries: Sequence[Entry], rule: Rule) -> list[LookAlike]:
        bare = np.zeros(GRID**2, np.float32)
        embeddings = np.stack([entry.embedding for entry in entries])
        cover = np.stack([bare if entry.cover is None else entry.cover for entry in entries])
        with self._store.transaction():
            blocks = self._store.blocks()
            own = np.array([self._store.person_id(entry.name) or -1 for entry in entries])
        best = search(blocks, embeddings, cover, rule, own)
        others = self._store.describe(np.where(best.margin > 0, best.face, -1))
        return [
            LookAlike(entry.source, entry.name, other[1], other[0], float(similarity))
            for entry, other, similarity in zip(entries, others, best.similarity, strict=True)
            if other
        ]

    def _warning_rule(self, threshold: float | None) -> Rule:
        rule = self.model.rule(threshold)
        return rule if rule.threshold is not None else Rule(_PLAINLY_ALIKE, "given")

    def identify(self, faces: Faces, threshold: float | None = None) -> list[Match]:
        """Who each aligned face is. `threshold`, a cosine, replaces the model's own."""
        rule = self._rule(threshold)
        return self._search(self.model.examine(faces), rule)

    def identify_photo(
        self, photo: Picture, aligner: Aligner | None = None, threshold: float | None = None
    ) -> list[Match]:
        """Who is in a photo, with their boxes; by default every face, the largest first."""
        try:
            found = (aligner or Aligner(choose="all")).faces(photo)
        except NoFaceError:
            found = []
        matches = self.identify([face.image for face in found], threshold)
        return [replace(match, box=face.box) for match, face in zip(matches, found, strict=True)]

    def search(self, faces: Examined | np.ndarray, threshold: float | None = None) -> list[Match]:
        """`identify` for what `model.examine` gave, or for embeddings (N, D) of bare faces."""
        embeddings = np.asarray(faces.embeddings if isinstance(faces, Examined) else faces)
        size = self.model.embedding_size
        if embeddings.dtype.kind != "f" or embeddings.shape[1:] != (size,):
            raise MSMLError(
                f"Embeddings must be floats of shape (N, {size}), and these are "
                f"{embeddings.dtype} {embeddings.shape}. For pictures, call `identify`."
            )
        lengths = np.linalg.norm(embeddings.astype(float), axis=1, keepdims=True)
        if not (np.isfinite(lengths).all() and lengths.all()):
            raise MSMLError("Some embeddings are NaN, infinite or all zeros.")
        faces = faces if isinstance(faces, Examined) else Examined(embeddings)
        unit = (embeddings / lengths).astype(np.float32)
        return self._search(replace(faces, embeddings=unit), self._rule(threshold))

    def _search(self, faces: Examined, rule: Rule) -> list[Match]:
        best = search(self._store.blocks(), faces.embeddings, faces.cover_or_bare(), rule)
        known = self._store.describe(np.where(best.margin > 0, best.face, -1))
        hopeless = rule.too_covered(faces)
        return [
            Match(
                name=face[0] if face else None,
                similarity=float(best.similarity[i]) if best.face[i] >= 0 else None,
                threshold=float(best.threshold[i]) if best.face[i] >= 0 else None,
                threshold_source=rule.source,
                covered=None if faces.covered is None else float(faces.covered[i]),
                covered_parts=None if faces.covered_parts is None else faces.covered_parts[i],
                too_covered=None if hopeless is None else bool(hopeless[i]),
            )
            for i, face in enumerate(known)
        ]

    def false_matches_per_search(self, threshold: float | None = None) -> float | None:
        """How many enrolled faces a stranger passes, on average; None without a calibration."""
        far = self.model.rule(threshold).far
        return None if far is None else far * len(self)

    def _rule(self, threshold: float | None) -> Rule:
        rule = self.model.rule(threshold)
        if rule.threshold is None:
            raise MSMLError(
                "This model has no threshold, so it cannot tell a stranger from someone it knows. "
                "Give it one with msml-calibrate, or pass a cosine as --threshold."
            )
        return rule

    def _check_space(self, what: str, space: str | None, size: int) -> None:
        store = self._store
        if store.space is None:
            return
        if size != store.embedding_size:
            raise MSMLError(
                f"The faces in {self.path} have {store.embedding_size} numbers each, and those of "
                f"{what} {size}. Use the model that enrolled them, or start another gallery."
            )
        if space != store.space and not self._same_space:
            raise MSMLError(
                f"{self.path} is in the embedding space {store.space}, and {what} in "
                f"{space or 'an unknown one'}, so their similarities would mean nothing. Use the "
                "model that enrolled it or a hardened copy, or start another gallery. If you know "
                "that the two embed alike, pass --same-space."
            )


def _is_cover(cover: np.ndarray) -> bool:
    is_grid = cover.dtype.kind == "f" and cover.shape[1:] == (GRID**2,)
    return is_grid and bool(cover.min(initial=0) >= 0 and cover.max(initial=0) <= 1)


def _unit(embedding: np.ndarray, length: float) -> np.ndarray:
    """Untouched if it already is, so that an exported gallery comes back bit for bit."""
    return (embedding if abs(length - 1) < 1e-6 else embedding / length).astype(np.float32)


def _clean_name(name: str) -> str:
    """One spelling for accents, which file systems disagree on."""
    if not isinstance(name, str) or not name.strip():
        raise MSMLError(f"A person's name must be some text, and {name!r:.60} is not.")
    if not name.isprintable() and any(unicodedata.category(c) in ("Cc", "Cs") for c in name):
        raise MSMLError(f"The name {name!r:.60} holds a control character, or is not UTF-8.")
    return unicodedata.normalize("NFC", name)
