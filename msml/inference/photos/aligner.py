"""From photos to the aligned faces that models take."""

import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar, cast

import numpy as np

from msml.errors import MSMLError, choices_hint
from msml.images import Picture, as_rgb
from msml.inference.photos.alignment import TEMPLATE_SIZE, align_face
from msml.inference.photos.detector import Detection, FaceDetector
from msml.parallel import map_in_threads

logger = logging.getLogger(__name__)

T = TypeVar("T")
CHOICES = ("largest", "central", "all")
MAX_SIZE = 4096


class NoFaceError(MSMLError):
    """A photo is sound, but shows no face that the detector can find."""


@dataclass(frozen=True, eq=False)
class AlignedFace(Detection):
    """A face's place in its photo, and its crop."""

    image: np.ndarray
    """uint8 RGB, on the template."""
    faces_in_photo: int
    """How many were found, chosen or not."""


class Aligner:
    """Finds and aligns the `largest` face, the most `central` one or `all`. Threads may share one.

    `detector` is a `FaceDetector`, or its file.
    """

    def __init__(
        self,
        detector: FaceDetector | str | Path | None = None,
        choose: str = "largest",
        size: int = TEMPLATE_SIZE,
    ) -> None:
        if choose not in CHOICES:
            raise MSMLError(f"Cannot choose the face {choose!r}. {choices_hint(choose, CHOICES)}")
        check_size(size)
        self.detector = detector if isinstance(detector, FaceDetector) else FaceDetector(detector)
        self.choose, self.size = choose, size

    def faces(self, photo: Picture, name: str | None = None) -> list[AlignedFace]:
        """The chosen faces, largest first, or NoFaceError. `name` is for messages."""
        pixels = as_rgb(photo)
        chosen = found = self.detector.detect(pixels)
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
        return [
            AlignedFace(
                **vars(each),
                image=align_face(pixels, each.points, self.size),
                faces_in_photo=len(found),
            )
            for each in chosen
        ]

    def face(self, photo: Picture, name: str | None = None) -> np.ndarray:
        """One crop, or NoFaceError. Whatever needs a look is logged as a warning."""
        face = self.faces(photo, name)[0]
        self.warn_about(face, name or _name_of(photo))
        return face.image

    def warn_about(self, face: AlignedFace, name: str) -> None:
        """Log it if this may be the wrong person, or the wrong way up."""
        if face.faces_in_photo > 1 and self.choose != "all":
            which = "most central" if self.choose == "central" else "largest"
            logger.warning("%s shows %d faces; using the %s.", name, face.faces_in_photo, which)
        if face.doubtful:
            logger.warning("%s: cannot tell for sure which way up the face is.", name)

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
            except MSMLError as error:
                return type(error)(*error.args)  # Without the traceback, which holds the photo.

        return map_in_threads(work, items)


def check_size(size: int) -> None:
    if not 1 <= size <= MAX_SIZE:
        raise MSMLError(f"A crop's size must be from 1 to the limit of {MAX_SIZE}, not {size}.")


def _name_of(photo: Picture) -> str:
    return str(photo) if isinstance(photo, str | Path) else "the photo"
