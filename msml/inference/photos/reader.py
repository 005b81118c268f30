"""The one reader of faces: any INPUT as a stream of aligned faces, and what was left out."""

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import groupby, islice
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from msml.data.inputs import AnyInput, Inputs, OpenedInput, open_inputs
from msml.errors import MSMLError
from msml.image_files import is_video_name, why_not_read
from msml.images import Picture, as_rgb
from msml.inference.photos.aligner import Aligner, NoFaceError, name_of
from msml.inference.photos.folders import read_stamp
from msml.inference.photos.framing import SAMPLE, CropSizes, Framing
from msml.inference.photos.yunet import NoDetectorError
from msml.parallel import map_in_threads
from msml.terminal import track

logger = logging.getLogger(__name__)

Box = tuple[float, float, float, float]
"""Left, top, width and height in the upright photo."""
_TEMPLATE_CROPS = CropSizes()
_MOST_NOTES = 5
_IF_ALIGNED = "If it is aligned already, say so with --no-align, or model.align = False."


class Face(NamedTuple):
    """An aligned face, and where it is from."""

    image: np.ndarray
    """A uint8 RGB square that a `Recognizer` takes as it is."""
    row: int
    """Its image's index in the inputs."""
    name: str
    """Distinct: several faces from one photo end in `#1`, `#2` and so on."""
    path: str
    person: str
    """Whose its image is; "" if nothing says."""
    box: Box | None = None
    """None for an image that was taken as it is."""
    faces_in_photo: int = 1
    """How many were found, chosen or not."""


class LeftOut(NamedTuple):
    """A file that gave no face."""

    row: int | None
    """Its index in the inputs; None for a file that is no image."""
    path: str
    kind: Literal["no_face", "unreadable", "video", "no_image"]
    reason: str
    """A sentence that names the file."""

    def error(self, way_out: str = "") -> MSMLError:
        kind = NoFaceError if self.kind == "no_face" else MSMLError
        return kind(f"{self.reason} {way_out}".strip())


@dataclass(frozen=True)
class FaceReader:
    """Says which images are aligned, and how. Every `aligner=` keyword takes one.

    Args:
        aligner: What finds and cuts out the faces of photos.
        align: True aligns every image, False none, and None only those that are photos.
        ignore: Patterns for the files and folders to pass over.
    """

    aligner: Aligner = field(default_factory=Aligner)
    align: bool | None = None
    ignore: Sequence[str] = ()

    @classmethod
    def of(cls, aligner: "Aligner | FaceReader | None", choose: str = "largest") -> "FaceReader":
        """For an `aligner=` keyword: an `Aligner` aligns every image, and None only photos."""
        if isinstance(aligner, FaceReader):
            return aligner
        return cls(Aligner(choose=choose)) if aligner is None else cls(aligner, align=True)

    def choosing(self, choose: str) -> "FaceReader":
        """The same reader, taking the `largest` face, the most `central` one or `all`."""
        return replace(self, aligner=self.aligner.choosing(choose))

    def open(self, inputs: AnyInput) -> Inputs:
        """The images of any INPUT, without those that `ignore` names."""
        return open_inputs(inputs, self.ignore)

    def read(
        self,
        inputs: AnyInput,
        sizes: CropSizes = _TEMPLATE_CROPS,
        rows: Sequence[int] | None = None,
        description: str = "Reading",
    ) -> "CropStream":
        """The faces of `inputs`, or of these `rows` of them, for a model with these crop `sizes`.

        `description` labels the progress bar. Raises `MSMLError` for a packed set of photos.
        """
        return CropStream(self, self.open(inputs), sizes, rows, description)

    def crops(self, pictures: Iterable[Picture], sizes: CropSizes) -> Iterator[np.ndarray]:
        """One crop for each of a program's pictures, made on demand and in the caller's thread.

        A picture that gives none raises.
        """
        if self.align is False:
            yield from map(as_rgb, pictures)
            return
        aligner = self.aligner.for_model(sizes.sides[0])
        if self.align:
            yield from map(aligner.face, pictures)
            return
        for name, image, is_photo in self.classify(pictures, sizes):
            if is_photo:
                with _detector_needed_for(name):
                    image = aligner.face(image, name)
            yield image

    def classify(
        self, pictures: Iterable[Picture], sizes: CropSizes
    ) -> Iterator[tuple[str, np.ndarray, bool]]:
        """Each picture's name for messages, its pixels, and whether it is a photo."""
        if not isinstance(pictures, np.ndarray | Sequence):  # Its photos may not fit in memory.
            rest = iter(pictures)
            while part := list(islice(rest, SAMPLE)):
                yield from self.classify(part, sizes)
        elif len(pictures):
            framing = Framing(sizes, self.aligner, not isinstance(pictures[0], str | Path))
            with _detector_needed_for(name_of(pictures[0])):
                framing = framing.of_loose(range(len(pictures)), lambda at: as_rgb(pictures[at]))
            for picture in pictures:
                name, image = name_of(picture), as_rgb(picture)
                with _detector_needed_for(name):
                    yield name, image, framing.is_photo(image)

    def require_crops(self, inputs: AnyInput, sizes: CropSizes, way_out: str) -> None:
        """Refuse photos, for a job that cannot align them. `way_out` ends the message."""
        opened = self.open(inputs)
        for source, rows in opened.by_source() if self.align is not False else ():
            with _detector_needed_for(source.label, way_out):
                evidence = _framing_of_set(opened, rows, sizes, self.aligner).evidence
            if evidence:
                raise MSMLError(f"{source.label} is not aligned: {evidence}. {way_out}")


class CropStream:
    """Faces in the order of their images, read on all cores and in bounded memory."""

    def __init__(
        self,
        reader: FaceReader,
        inputs: Inputs,
        sizes: CropSizes,
        rows: Sequence[int] | None,
        description: str,
    ) -> None:
        self.inputs = inputs
        self.rows = range(len(inputs)) if rows is None else rows
        self.left_out: list[LeftOut] = []
        """The files that gave no face, complete once the faces have been read."""
        self._aligner, self._align = reader.aligner.for_model(sizes.sides[0]), reader.align
        self._sizes, self._description = sizes, description
        self._framings = self._framings_by_source() if reader.align is None else {}
        if reader.align:
            _ = self._aligner.detector  # Its absence should show before any long work.

    @property
    def holds_only_crops(self) -> bool:
        """Whether the inputs are known to need no aligning, and so can be used where they lie."""
        return all(self._is_among_crops(rows[0]) for _, rows in self.inputs.by_source())

    def __iter__(self) -> Iterator[Face]:
        for outcome in self.by_image():
            if not isinstance(outcome, LeftOut):
                yield from outcome

    def by_image(self) -> Iterator[list[Face] | LeftOut]:
        """For each of `rows` its chosen faces, the largest first, or why it has none."""
        self.left_out = [
            LeftOut(None, path, "video" if is_video_name(path) else "no_image", why_not_read(path))
            for path in self.inputs.unread
        ]
        notes = 0
        for outcome, note in track(self._outcomes(), self._description, len(self.rows)):
            if isinstance(outcome, LeftOut):
                self.left_out.append(outcome)
            elif note and (notes := notes + 1) <= _MOST_NOTES:
                logger.warning("%s", note)
            yield outcome
        if notes > _MOST_NOTES:
            logger.warning("So it is with %d more. msml-align lists them.", notes - _MOST_NOTES)

    def strictly(self, way_out: str = "") -> Iterator[Face]:
        """The faces, but an image that gives none is an error."""
        for outcome in self.by_image():
            if isinstance(outcome, LeftOut):
                raise outcome.error(way_out)
            yield from outcome

    def _framings_by_source(self) -> dict[OpenedInput, Framing]:
        framings = {}
        loose: dict[OpenedInput, range] = {}
        for source, rows in self.inputs.by_source():
            if source.kind in ("file", "memory"):
                loose[source] = rows
            else:
                with _detector_needed_for(source.label):
                    framing = _framing_of_set(self.inputs, rows, self._sizes, self._aligner)
                framings[source] = framing
                if framing.evidence and source.kind == "packed":
                    raise MSMLError(
                        f"{source.label} is not aligned: {framing.evidence}. Pack it again from "
                        "msml-align's crops, or add --align, or --no-align to take it as it is."
                    )
        if loose:
            all_rows = [row for rows in loose.values() for row in rows]
            first = self.inputs.paths[all_rows[0]]
            is_file = os.path.isfile(first)  # noqa: PTH113  # Path's raises for too long a name.
            with _detector_needed_for(first):
                framing = Framing(self._sizes, self._aligner, in_memory=not is_file)
                framings |= dict.fromkeys(loose, framing.of_loose(all_rows, self.inputs.image))
        return framings

    def _outcomes(self) -> Iterator[tuple[list[Face] | LeftOut, str | None]]:
        for are_crops, rows in groupby(self.rows, self._is_among_crops):
            # A crop is decoded sooner than a thread is woken.
            yield from (map if are_crops else map_in_threads)(self._read, rows)

    def _is_among_crops(self, row: int) -> bool:
        framing = self._framings.get(self.inputs.source_of(row))
        return self._align is False or bool(framing and framing.holds_only_crops)

    def _is_photo(self, image: np.ndarray, source: OpenedInput) -> bool:
        if self._align is not None or source.kind == "packed":
            return bool(self._align)
        return self._framings[source].is_photo(image)

    def _read(self, row: int) -> tuple[list[Face] | LeftOut, str | None]:
        """The image's faces, and a note if they need a look."""
        inputs = self.inputs
        name, path, person = inputs.names[row], inputs.paths[row], inputs.people[row]
        try:
            image = inputs.image(row)
            with _detector_needed_for(path):
                if not self._is_photo(image, inputs.source_of(row)):
                    return [Face(self._sizes.squared(image), row, name, path, person)], None
                found = self._aligner.faces(image, path)
        except NoDetectorError:
            raise
        except MSMLError as error:
            is_empty = isinstance(error, NoFaceError)
            return LeftOut(row, path, "no_face" if is_empty else "unreadable", str(error)), None
        faces = [
            Face(
                self._sizes.squared(face.image),
                row,
                name if len(found) == 1 else f"{name}#{number}",
                path,
                person,
                face.box,
                face.faces_in_photo,
            )
            for number, face in enumerate(found, 1)
        ]
        return faces, self._aligner.note_on(found[0], path)


def _framing_of_set(inputs: Inputs, rows: range, sizes: CropSizes, aligner: Aligner) -> Framing:
    # The crops of `msml-align` say what they are, so their size needs no detector.
    if inputs.source_of(rows[0]).kind == "folder" and read_stamp(Path(inputs.paths[rows[0]])):
        sizes = replace(sizes, sides=(*sizes.sides, len(inputs.image(rows[0]))))
    return Framing(sizes, aligner).of_set(rows, inputs.image)


@contextmanager
def _detector_needed_for(label: str, way_out: str = _IF_ALIGNED) -> Iterator[None]:
    try:
        yield
    except NoDetectorError as error:
        raise NoDetectorError(f"{label} does not seem to be aligned. {way_out} {error}") from None
