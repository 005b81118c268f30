"""From photos to the aligned faces that models take."""

import copy
import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from threading import Lock
from typing import TypeVar, cast

import numpy as np

from msml.errors import MSMLError, choices_hint
from msml.images import Picture, as_rgb
from msml.inference.photos.alignment import (
    TEMPLATE_SIZE,
    align_face,
    corrected_points,
    place_faces,
    template_points,
)
from msml.inference.photos.detector import MIN_SCORE, Detection, FaceDetector, check_search
from msml.inference.photos.yunet import NoDetectorError as NoDetectorError
from msml.inference.photos.yunet import cached_model
from msml.models.onnx.realigner import STILL
from msml.parallel import map_in_threads

logger = logging.getLogger(__name__)

T = TypeVar("T")
CHOICES = ("largest", "central", "all")
_LOADING = Lock()


class NoFaceError(MSMLError):
    """A photo is sound, but shows no face that the detector can find."""


@dataclass(frozen=True, eq=False)
class AlignedFace(Detection):
    """A face's place in its photo, and its crop."""

    image: np.ndarray
    """uint8 RGB, on the template."""
    faces_in_photo: int
    """How many were found, chosen or not."""
    worn: str
    """One of "bare", "sunglasses", "mask" or "other"."""


@dataclass
class _Shared:
    """What an aligner and its copies find out once."""

    detector: FaceDetector | None
    absence: str = ""
    warnings: set[str] = field(default_factory=set)


class Aligner:
    """Finds and aligns the `largest` face, the most `central` one or `all`. Threads may share one.

    `detector` is a `FaceDetector` or its file; without one, it is fetched when it is first needed.
    `smallest_face` and `detector_score` are `FaceDetector`'s `smallest_face` and `score`.
    The `insightface` `template` differs from the `scaled` one at 128 pixels and its multiples.
    A cover misleads the detector, so a covered face is cut again where the re-aligner says that it
    belongs, unless `realign` is off. Its `points` stay the detector's.
    """

    def __init__(
        self,
        detector: FaceDetector | str | Path | None = None,
        choose: str = "largest",
        size: int = TEMPLATE_SIZE,
        *,
        smallest_face: int | None = None,
        detector_score: float | None = None,
        template: str = "scaled",
        realign: bool = True,
    ) -> None:
        template_points(size, template)
        self.choose, self.size, self.template = _checked(choose), size, template
        self.realign = realign
        self._search = smallest_face, MIN_SCORE if detector_score is None else detector_score
        check_search(*self._search)
        if not isinstance(detector, FaceDetector):
            detector = FaceDetector(detector, *self._search) if detector else None
        elif (smallest_face, detector_score) != (None, None):
            raise MSMLError("Give smallest_face and score to the FaceDetector itself.")
        self._shared = _Shared(detector)

    @property
    def detector(self) -> FaceDetector:
        """Downloaded if need be, or else `NoDetectorError`."""
        shared = self._shared
        with _LOADING:
            if shared.detector is None:
                if shared.absence and not cached_model():  # Or each thread would wait for the hub.
                    raise NoDetectorError(shared.absence)
                try:
                    shared.detector = FaceDetector(None, *self._search)
                except NoDetectorError as error:
                    shared.absence = str(error)
                    raise
        return shared.detector

    def detector_at_hand(self) -> FaceDetector | None:
        """None where it would have to be downloaded."""
        return self.detector if self._shared.detector or cached_model() else None

    def warn_once(self, message: str) -> None:
        if message not in self._shared.warnings:
            self._shared.warnings.add(message)
            logger.warning("%s", message)

    def choosing(self, choose: str) -> "Aligner":
        """An aligner like this one that takes another choice of faces."""
        other = copy.copy(self)
        other.choose = _checked(choose)
        return other

    def without_realigning(self) -> "Aligner":
        """An aligner like this one that cuts every face by the detector's points."""
        other = copy.copy(self)
        other.realign = False
        return other

    def for_model(self, side: int) -> "Aligner":
        """An aligner like this one for a model of this size, which InsightFace's template needs."""
        if self.template == "scaled" or self.size != TEMPLATE_SIZE:
            return self
        template_points(side, self.template)
        other = copy.copy(self)
        other.size = side
        return other

    def faces(self, photo: Picture, name: str | None = None) -> list[AlignedFace]:
        """The chosen faces, largest first, or NoFaceError. `name` is for messages."""
        pixels = as_rgb(photo)
        chosen = found = self.detector.detect(pixels, wanted=self.choose)
        if not found:
            raise NoFaceError(
                f"No face found in {name or _name_of(photo)}. Leave it out, or give its landmarks "
                "to msml-align."
            )
        if self.choose == "largest":
            chosen = found[:1]
        elif self.choose == "central":
            middle = np.array(pixels.shape[1::-1]) / 2
            chosen = [min(found, key=lambda face: np.hypot(*(face.centre - middle)))]
        crops = [align_face(pixels, each.points) for each in chosen]
        faces = []
        for each, crop, worn, _, move in zip(chosen, crops, *place_faces(crops), strict=True):
            is_moved = self.realign and (move != STILL).any()
            if is_moved or (self.size, self.template) != (TEMPLATE_SIZE, "scaled"):
                points = corrected_points(each.points, move) if is_moved else each.points
                crop = align_face(pixels, points, self.size, self.template)
            faces.append(
                AlignedFace(**vars(each), image=crop, faces_in_photo=len(found), worn=str(worn))
            )
        return faces

    def face(self, photo: Picture, name: str | None = None) -> np.ndarray:
        """One crop, or NoFaceError. Whatever needs a look is logged as a warning."""
        face = self.faces(photo, name)[0]
        if note := self.note_on(face, name or _name_of(photo)):
            logger.warning("%s", note)
        return face.image

    def note_on(self, face: AlignedFace, name: str) -> str | None:
        """What to tell the user, if this may be the wrong person or the wrong way up."""
        notes = [f"{name}: cannot tell for sure which way up the face is."] * face.doubtful
        if face.faces_in_photo > 1 and self.choose != "all":
            which = "most central" if self.choose == "central" else "largest"
            notes.insert(0, f"{name} shows {face.faces_in_photo} faces; using the {which}.")
        return " ".join(notes) or None

    def each(
        self,
        items: Iterable[T],
        read: Callable[[T], Picture] | None = None,
        name: Callable[[T], str] | None = None,
    ) -> Iterator[list[AlignedFace] | MSMLError]:
        """`faces` for many photos, in order, on all cores and in bounded memory.

        The items are photos, or whatever `read` turns into one; it is called from several
        threads. A photo that is unreadable or shows no face gives its error instead of raising it.
        """

        def work(item: T) -> list[AlignedFace] | MSMLError:
            try:
                photo = read(item) if read else cast(Picture, item)
                return self.faces(photo, name(item) if name else None)
            except NoDetectorError:
                raise
            except MSMLError as error:
                return type(error)(*error.args)  # Without the traceback, which holds the photo.

        return map_in_threads(work, items)


def _checked(choose: str) -> str:
    if choose not in CHOICES:
        raise MSMLError(f"Cannot choose the face {choose!r}. {choices_hint(choose, CHOICES)}")
    return choose


def _name_of(photo: Picture) -> str:
    return str(photo) if isinstance(photo, str | Path) else "the photo"
