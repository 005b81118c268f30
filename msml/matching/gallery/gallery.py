"""`Gallery`: enrolling known people in a file, and identifying probes among them."""

import logging
import numbers
import os
from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from msml.data.inputs import AnyInput, Inputs
from msml.errors import MSMLError
from msml.files import check_replaceable
from msml.images import Picture, as_rgb
from msml.inference.decisions import Rule, ThresholdSource
from msml.inference.embedding import examine_faces
from msml.inference.embedding_file import Embeddings, is_embedding_file
from msml.inference.examination import Examination
from msml.inference.photos.aligner import Aligner, NoFaceError
from msml.inference.photos.reader import FaceReader
from msml.inference.recognizer import Faces, Recognizer, check_batch
from msml.matching.gallery.enrolment import Checks, Enroller, OnAdded
from msml.matching.gallery.exchange import read_embeddings, stored_embeddings, unit_rows
from msml.matching.gallery.results import Enrolment, JointMatch, Match, Photo, Rejection
from msml.matching.gallery.search import NOBODY_PASSES, LegacyMatcher, Matcher
from msml.matching.gallery.store import Store, clean_name

logger = logging.getLogger(__name__)

STRANGER_RATE = 0.01
Keep = str | Iterable[str]


class Gallery:
    """The embeddings of known people, in a SQLite file. Threads and processes may share it.

    Methods that take a `threshold` use that cosine in place of the model's own thresholds, and then
    keep no stranger rate. Those that enrol take `keep`, the kinds of rejection to overrule: "poor",
    "covered", "not_a_face", "unlike", "someone_else" or "all". Whatever is removed or renamed
    leaves no trace in the file.

    Args:
        path: The file.
        model: The recogniser. Listing, renaming, removing and exporting need none.
        create: Whether to make a missing file, which takes a `model`.
        same_space: Accept a model or embeddings whose embedding space is not the gallery's.
        stranger_rate: The FPIR: the share of strangers who may get a name, by default 0.01.

    Raises:
        MSMLError: The file is missing, damaged or of another embedding space. Methods also raise it
            for an unknown name, and searches for a model without a usable threshold.
    """

    def __init__(
        self,
        path: str | Path,
        model: Recognizer | None = None,
        *,
        create: bool = True,
        same_space: bool = False,
        stranger_rate: float | None = None,
    ) -> None:
        if not isinstance(path, str | os.PathLike) or not isinstance(model, Recognizer | None):
            raise MSMLError('Open a gallery as Gallery("people.db", Recognizer.load(MODEL)).')
        if stranger_rate is not None and not (
            isinstance(stranger_rate, numbers.Real) and 1e-9 <= stranger_rate < 1
        ):
            raise MSMLError(
                f"The stranger rate is a share from 1e-9 to under 1, and {stranger_rate!r:.40} is "
                "not. For 1 stranger in 100, give 0.01."
            )
        self.path, self._model, self._same_space = Path(path).expanduser(), model, same_space
        self._stranger_rate = stranger_rate
        own = None if model is None else (model.space or "", model.embedding_size)
        self._twin_spaces = model and model.guessed_space and {model.space, model.guessed_space}
        """The model's space under its right input, and under an earlier release's guess at it."""

        @lru_cache(maxsize=1)
        def check(space: str, size: int) -> None:
            if own and model:
                self._check_space("this model", own, (space, size))
                self._model = model.as_guessed() if space == model.guessed_space else model

        self._store = Store(self.path, own, create, check)

    def __enter__(self) -> "Gallery":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __len__(self) -> int:
        """The number of faces."""
        return self._store.count()

    def close(self) -> None:
        """Free its memory. It cannot be used afterwards."""
        self._store.close()

    @property
    def model(self) -> Recognizer:
        """The recogniser that it enrols and searches with."""
        if self._model is None:
            raise MSMLError("This needs a model: open the gallery as Gallery(path, model).")
        return self._model

    def add(
        self, name: str, faces: Faces, *, threshold: float | None = None, keep: Keep = ()
    ) -> Enrolment:
        """Enrol one person's crops or photos. Those that fail a check are left out and listed."""
        enroller = Enroller(self._store, self._rule(threshold), keep)
        reader = self._reader(None).choosing("all")
        return enroller.add_images(self.model, _in_memory(faces), clean_name(name), reader)

    def enroll(
        self,
        people: AnyInput,
        *,
        name: str | None = None,
        aligner: Aligner | FaceReader | None = None,
        face: str | None = None,
        threshold: float | None = None,
        keep: Keep = (),
        on_added: OnAdded | None = None,
    ) -> Enrolment:
        """Enrol many people, or one from files.

        Args:
            people: A folder per person or a record set; with `name`, an image or a folder.
            name: The one person whom all the images show.
            aligner: How photos are aligned; by default, as the model does it.
            face: "largest" or "central", of several in a photo. By default, the one that matches
                the person's other photos.
            on_added: Called with the number of new faces by name, once a batch is in the file.
        """
        reader = self._reader(aligner)
        if "all" in (face, reader.aligner.choose):
            raise MSMLError("A photo enrols one person: choose the largest or the central face.")
        usual = "central" if reader.aligner.choose == "central" else "all"
        reader = reader.choosing(face or usual)
        inputs = reader.open(people)
        source = inputs.source_of(0)
        if name is None and (source.kind == "file" or not any(inputs.people)):
            raise MSMLError(
                f"Nothing says whose faces {source.label} holds. Give a folder for each person, "
                "such as people/alice/1.jpg, or name the one person with --name."
            )
        enroller = Enroller(self._store, self._rule(threshold), keep, on_added)
        name = None if name is None else clean_name(name)
        return enroller.add_images(self.model, inputs, name, reader)

    def import_embeddings(
        self, file: str | Path | Embeddings, *, threshold: float | None = None, keep: Keep = ()
    ) -> Enrolment:
        """Enrol the .npz file of `msml-embed` or `export_embeddings`, or your own `Embeddings`."""
        label = "these embeddings" if isinstance(file, Embeddings) else str(file)
        given = file if isinstance(file, Embeddings) else Embeddings.load(file)
        theirs = given.space or None, given.embeddings.shape[1]
        if given.space and given.space == self.model.guessed_space:
            self._store.take_space_if_empty(given.space, theirs[1])
        self._check_space(label, theirs, (self._store.space, self._store.embedding_size))
        enroller = Enroller(self._store, self._rule(threshold), keep)
        if not len(given.embeddings):
            return enroller.report
        try:
            return enroller.add(*read_embeddings(given, label), given.mirrored, trusts_labels=True)
        except MemoryError:
            raise MSMLError(
                f"There is not enough memory to import {label}. Import fewer faces at a time; "
                "any that were added are then passed over."
            ) from None

    def identify(self, faces: Faces, threshold: float | None = None) -> list[Match]:
        """A match for each crop, or for the largest face of each photo."""
        return self._matcher(threshold).each(self.model.examine(faces))

    def identify_photo(
        self, photo: Picture, aligner: Aligner | None = None, threshold: float | None = None
    ) -> list[Match]:
        """A match with a box for every face in a photo, largest first. No name is given twice."""
        matcher, found = self._matcher(threshold), []
        with suppress(NoFaceError):
            found = (aligner or self.model.aligner).choosing("all").faces(photo)
        crops = [self.model.crop_sizes.squared(face.image) for face in found]
        matches = matcher.each(self.model.for_crops().examine(crops), [0] * len(found))
        return [replace(match, box=face.box) for match, face in zip(matches, found, strict=True)]

    def identify_together(
        self, frames: Faces | Examination, threshold: float | None = None
    ) -> JointMatch:
        """One answer for several crops or photos of one visitor. Better frames count more.

        Frames that show someone else or are refused do not get it, and are in its `left_out`.

        Raises:
            NoFaceError: No frame shows a face.
        """
        matcher = self._matcher(threshold)
        if isinstance(frames, Examination):
            rows = list(range(count := len(frames)))
        else:
            count = len(inputs := _in_memory(frames))
            reading = self._reader(None).read(inputs, self.model.crop_sizes)
            steps = list(examine_faces(self.model, reading))
            rows = [face.row for step, _ in steps for face in step]
            frames = Examination.join([seen for _, seen in steps] or [self.model.examine([])])
        if not rows:
            raise NoFaceError("None of the frames shows a face.")
        match = matcher.together(self._checked(frames))
        left_out = dict.fromkeys(set(range(count)) - set(rows), "no face was found")
        left_out |= {rows[place]: reason for place, reason in match.left_out.items()}
        return replace(match, left_out=dict(sorted(left_out.items())))

    def search(
        self,
        faces: Examination | np.ndarray,
        threshold: float | None = None,
        *,
        photos: Sequence[Hashable] | None = None,
    ) -> list[Match]:
        """`identify` for what `model.examine` gave, or for embeddings (N, D) of good, bare faces.

        `photos` says which photo each face is from, so that no name is given twice in one.
        """
        faces = self._checked(
            faces if isinstance(faces, Examination) else Examination(np.asarray(faces))
        )
        if photos is not None and len(photos) != len(faces):
            raise MSMLError(f"There are {len(faces)} faces, but {len(photos)} entries in `photos`.")
        return self._matcher(threshold).each(faces, photos)

    def false_matches_per_search(self, threshold: float | None = None) -> float | None:
        """How many matches a stranger is expected to have; None under a fixed threshold.

        It warns if the thresholds are so high that nobody can be named.
        """
        if self._rule(threshold).far is None:
            return None
        expected = self._matcher(threshold).false_matches()
        if not expected and len(self):
            logger.warning("Nobody in %s can be named: %s.", self.path, NOBODY_PASSES)
        return expected

    def people(self) -> dict[str, int]:
        """Each name, in order, with its number of faces."""
        return self._store.people()

    def photos(self, name: str | None = None) -> list[Photo]:
        """Each enrolled face, or one person's: its `id`, `name`, `source` and `quality`."""
        return self._store.photos(None if name is None else clean_name(name))

    def doubtful(self, threshold: float | None = None) -> list[tuple[Photo, Rejection]]:
        """The enrolled faces that enrolment would reject, each with the `kind` and `reason`."""
        with self._store.transaction():
            photos, stored = self._store.photos(), stored_embeddings(self._store)
        if stored is None:
            return []
        rule = self._rule(threshold) if self._model else Rule(threshold, None)
        stored = replace(stored, paths=[photo.source for photo in photos])
        found = Checks(*read_embeddings(stored, str(self.path)), rule).rejections
        return [(photos[row], rejection) for row, rejection in sorted(found.items())]

    def remove(self, *names: str) -> int:
        """Erase these people, with their subfolders' `NAME/...`. Gives the number of faces gone.

        A whole folder of people is named with its slash, as `sales/`.
        """
        return self._store.remove([clean_name(name) for name in names])

    def remove_photo(self, *photos: int | str | Path) -> int:
        """Erase single faces, each given by its `id` or its `source`, and give their number."""
        known, chosen = self._store.photos(), set()
        for photo in photos:
            source = None if isinstance(photo, int) else Path(photo).as_posix()
            ids = [each.id for each in known if each.id == photo or each.source == source]
            if len(ids) != 1:
                raise MSMLError(
                    f"{self.path} holds {len(ids) or 'no'} faces by the id or source {photo}, so "
                    "nothing was removed. --photos NAME lists them, with an id for each."
                )
            chosen.update(ids)
        self._store.remove_photos(sorted(chosen))
        return len(chosen)

    def rename(self, old: str, new: str) -> None:
        """Give a person a name that nobody else has."""
        self._store.rename(clean_name(old), clean_name(new), merge=False)

    def merge(self, name: str, into: str) -> None:
        """Give all of one person's faces to another."""
        self._store.rename(clean_name(name), clean_name(into), merge=True)

    def export_embeddings(self, path: str | Path, *, overwrite: bool = False) -> int:
        """Write every face to a .npz file in `msml-embed`'s format, and give their number."""
        if Path(path).suffix.lower() != ".npz" or Path(path).resolve() == self.path.resolve():
            raise MSMLError(f"Cannot write {path}: name a new file that ends in .npz.")
        check_replaceable(path, is_embedding_file, overwrite)
        if (stored := stored_embeddings(self._store)) is None:
            raise MSMLError(f"{self.path} holds no faces to export.")
        stored.save(path)
        return len(stored.embeddings)

    def at_rate(self, stranger_rate: float) -> "Gallery":
        """The same file and model, under another stranger rate."""
        return Gallery(self.path, self.model, same_space=True, stranger_rate=stranger_rate)

    def threshold_source(self, threshold: float | None = None) -> ThresholdSource | None:
        """What decides a search, as each `Match` says."""
        return self._rule(threshold).source

    def _rule(self, threshold: float | None) -> Rule:
        """The model's rule, or the estimate in place of a threshold that suits no search.

        A "given" threshold is this call's, and always holds.
        A "stated" one is the model maker's or a user's, and holds unless an FPIR is asked for.
        A "saved" one is from training's 1:1 validation, and would name many strangers.
        """
        rule = self.model.rule(threshold)
        if rule.source in (None, "saved") or (rule.source == "stated" and self._stranger_rate):
            return self.model.estimated_rule() or rule
        if rule.is_legacy and (estimate := self.model.estimated_rule()):
            return replace(rule, youth_model=estimate.impostors)
        return rule

    def _reader(self, aligner: Aligner | FaceReader | None) -> FaceReader:
        return FaceReader.of(aligner or self.model.reader)

    def _matcher(self, threshold: float | None) -> Matcher:
        rule = self._rule(threshold)
        if rule.source in (None, "saved"):
            what = "no threshold"
            if rule.source:
                what = "only the threshold that training saved, which would name many strangers"
            raise MSMLError(
                f"This model has {what}, and it tells faces apart too poorly for one to be "
                "estimated. Give it one with `msml-calibrate MODEL PEOPLE OUT`, or pass a cosine "
                "of your own as --threshold."
            )
        if self._stranger_rate is not None and rule.far is None:
            raise MSMLError(
                "A stranger rate cannot be kept under a fixed threshold. Leave out one of the two "
                "or, if that threshold is the model's own, run msml-calibrate."
            )
        matcher = LegacyMatcher if rule.is_legacy else Matcher
        return matcher(self._store.index(), rule, self._stranger_rate or STRANGER_RATE)

    def _checked(self, faces: Examination) -> Examination:
        embeddings, size = np.asarray(faces.embeddings), self.model.embedding_size
        if embeddings.dtype.kind != "f" or embeddings.shape[1:] != (size,):
            raise MSMLError(
                f"Embeddings must be floats of shape (N, {size}), and these are "
                f"{embeddings.dtype} {embeddings.shape}. For pictures, call `identify`."
            )
        return replace(faces, embeddings=unit_rows(embeddings, "the embeddings"))

    def _check_space(
        self, what: str, theirs: tuple[str | None, int], ours: tuple[str, int]
    ) -> None:
        if theirs[1] != ours[1]:
            raise MSMLError(
                f"The faces in {self.path} have {ours[1]} numbers each, and those of "
                f"{what} {theirs[1]}. Use the model that enrolled them, or start another gallery."
            )
        if {theirs[0], ours[0]} == self._twin_spaces:
            logger.warning(
                f"{self.path} is used with faces that an earlier MSML embedded, under a wrong "
                "guess at the model's pixel scaling. They still match, but fewer do. Enrol their "
                "photos again, into a new gallery."
            )
        elif (theirs[0] != ours[0] or not ours[0]) and not self._same_space:
            raise MSMLError(
                f"{self.path} is in the embedding space {ours[0] or 'of a model that names none'}, "
                f"and {what} in {theirs[0] or 'an unknown one'}, so their similarities may mean "
                "nothing. Use the model that enrolled it or a hardened copy, or start another "
                "gallery. If you know that the two embed alike, pass --same-space."
            )


def _in_memory(faces: Faces) -> Inputs:
    """A program's own pictures. One that is no picture is its mistake, and so an error."""
    pictures = list(check_batch(faces))
    for picture in pictures:
        as_rgb(picture)
    return Inputs.of_pictures(pictures)
