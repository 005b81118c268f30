"""From photos to the aligned faces that models take."""

import copy
import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from threading import Lock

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
from msml.inference.photos.yunet import NoDetectorError, cached_model
from msml.models.onnx.realigner import STILL
from msml.parallel import map_in_threads

logger = logging.getLogger(__name__)

_CHOICES = ("largest", "central", "all")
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
    """Why the download failed."""
    warnings: set[str] = field(default_factory=set)


class Aligner:
    """Finds faces in photos and cuts them out on the template. Threads may share one.

    Args:
        detector: A `FaceDetector` or its file. By default it is fetched when first needed.
        choose: Which faces of a photo to take: "largest", "central" or "all".
        size: The crops' side in pixels.
        smallest_face: The width in pixels of the smallest face to look for.
        detector_score: The lowest score of a face, from 0.3 to 1. The default is 0.6.
        template: "scaled", or "insightface", which differs at 128 pixels and its multiples.
        realign: Whether an occluded face, which misleads the detector, is cut again where the
            re-aligner says that it belongs. Its `points` stay the detector's.

    Raises:
        MSMLError: A setting is out of range, or the detector's file cannot be used.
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
        """The detector, which is downloaded if need be. Raises `NoDetectorError` if that fails."""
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
        """The detector, or None where it would have to be downloaded."""
        return self.detector if self._shared.detector or cached_model() else None

    def warn_once(self, message: str) -> None:
        if message not in self._shared.warnings:
            self._shared.warnings.add(message)
            logger.warning("%s", message)

    def choosing(self, choose: str) -> "Aligner":
        """An aligner like this one that takes another choice of faces."""
        return self._with(choose=_checked(choose))

    def without_realigning(self) -> "Aligner":
        """An aligner like this one that cuts every face by the detector's points."""
        return self._with(realign=False)

    def for_model(self, side: int) -> "Aligner":
        """An aligner like this one for a model of this size, which InsightFace's template needs."""
        if self.template == "scaled" or self.size != TEMPLATE_SIZE:
            return self
        template_points(side, self.template)
        return self._with(size=side)

    def _with(self, **changes: object) -> "Aligner":
        other = copy.copy(self)
        vars(other).update(changes)
        return other

    def faces(self, photo: Picture, name: str | None = None) -> list[AlignedFace]:
        """The chosen faces of a photo, the largest first.

        Args:
            photo: A path, a file's bytes, a uint8 RGB array or a Pillow image.
            name: What messages call the photo.

        Raises:
            NoFaceError: The photo shows no face.
        """
        pixels = as_rgb(photo)
        chosen = found = self.detector.detect(pixels, wanted=self.choose)
        if not found:
            raise NoFaceError(
                f"No face found in {name or name_of(photo)}. Leave it out, or give its landmarks "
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
        """The crop of the first of `faces`. A doubt about the choice is logged as a warning."""
        face = self.faces(photo, name)[0]
        if note := self.note_on(face, name or name_of(photo)):
            logger.warning("%s", note)
        return face.image

    def note_on(self, face: AlignedFace, name: str) -> str | None:
        """What to tell the user, if this may be the wrong person or the wrong way up."""
        notes = [f"{name}: cannot tell for sure which way up the face is."] * face.doubtful
        if face.faces_in_photo > 1 and self.choose != "all":
            which = "most central" if self.choose == "central" else "largest"
            notes.insert(0, f"{name} shows {face.faces_in_photo} faces; using the {which}.")
        return " ".join(notes) or None

    def each(self, items: Iterable[Picture]) -> Iterator[list[AlignedFace] | MSMLError]:
        """`faces` for many photos, in order, on all cores and in bounded memory.

        A photo that is unreadable or shows no face gives its error instead of raising it.
        """

        def work(photo: Picture) -> list[AlignedFace] | MSMLError:
            try:
                return self.faces(photo)
            except NoDetectorError:
                raise
            except MSMLError as error:
                return type(error)(*error.args)  # Without the traceback, which holds the photo.

        return map_in_threads(work, items)


def _checked(choose: str) -> str:
    if choose not in _CHOICES:
        raise MSMLError(f"Cannot choose the face {choose!r}. {choices_hint(choose, _CHOICES)}")
    return choose


def name_of(photo: Picture) -> str:
    """What a message calls a photo."""
    return str(photo) if isinstance(photo, str | Path) else "the photo"
