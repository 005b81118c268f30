"""The user's own photos: real occlusions to test on, and crops that show a framing."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from msml.data.faces import spread
from msml.errors import MSMLError
from msml.files import fold_name
from msml.images import resize
from msml.inference.photos.alignment import move_matrix, place_faces
from msml.inference.photos.framing import CropSizes
from msml.inference.photos.reader import FaceReader
from msml.inference.runners.base import export_size
from msml.models.files.model_input import ModelInput
from msml.models.onnx.realigner import Move

logger = logging.getLogger(__name__)

GALLERY = "gallery"
_MOST_REAL_PHOTOS = 4000
# Folders that say what their photos are.
_SET_NAMES = {
    **dict.fromkeys((GALLERY, "enrolled"), GALLERY),
    **dict.fromkeys(("bare", "clean", "neutral", "unmasked"), "bare"),
    **dict.fromkeys(("mask", "masks", "masked"), "mask"),
    "sunglasses": "sunglasses",
    **dict.fromkeys(("other", "hand", "hands", "scarf", "scarves"), "other"),
}
_FEWEST_FRAMED, _MOST_FRAMED, _ROUNDS = 12, 300, 4
_UNDO = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
# Of the median crop from the median move. Aligned crops are 0.04 to 0.1 from it.
_LOOSEST_FRAMING = 0.16
# The logarithm of a zoom, and a shift in half sides, beyond which a face fills no crop.
_LARGEST_ZOOM, _LARGEST_SHIFT = 0.4, 0.4


class RealPhotos(NamedTuple):
    """Aligned photos of people, bare and really covered."""

    faces: list[np.ndarray]
    people: np.ndarray
    kinds: np.ndarray
    """For each, `GALLERY` or one of `COVER_KINDS`."""

    @property
    def enrolled(self) -> np.ndarray:
        """Which are the gallery: those called so, or else a person's bare ones, or else all."""
        if GALLERY in self.kinds:
            return self.kinds == GALLERY
        is_bare = self.kinds == "bare"
        return is_bare | ~np.isin(self.people, self.people[is_bare])


def crop_sizes(fed: ModelInput) -> CropSizes:
    """The image sizes that count as crops for a model with this input."""
    narrow = (fed.height, fed.width) if fed.width < fed.height else None
    return CropSizes((export_size(fed.height),), narrow)


def read_real_photos(folder: str | Path, reader: FaceReader, sizes: CropSizes) -> RealPhotos:
    """Read a folder per person, which may have a level of folders for sets such as `masks`.

    Photos are cropped by the detector alone, as the caller of a hardened file crops them. Where no
    folder says what they wear, the ready-made re-aligner does, which no run can change.
    """
    reader = replace(reader, aligner=reader.aligner.choosing("largest").without_realigning())
    inputs = reader.open(folder)
    if len(inputs) > _MOST_REAL_PHOTOS:
        raise MSMLError(
            f"--real takes up to {_MOST_REAL_PHOTOS:,} photos, and got {len(inputs):,}."
        )
    reading = reader.read(inputs, sizes, description="Reading --real")
    found = [face for face in reading if face.person]
    if reading.left_out:
        logger.warning(
            f"{len(reading.left_out)} file(s) of {folder} are left out. The first: "
            f"{reading.left_out[0].reason}"
        )
    faces = [face.image for face in found]
    sets, people = sets_and_people([face.person for face in found])
    kinds = [
        _SET_NAMES.get(name, str(worn))
        for name, worn in zip(sets, place_faces(faces).worn, strict=True)
    ]
    real = RealPhotos(faces, np.array(people), np.array(kinds))
    enrolled = Counter(real.people[real.enrolled])
    has_mates = any(
        enrolled[person] > is_enrolled and kind != GALLERY
        for person, is_enrolled, kind in zip(people, real.enrolled, kinds, strict=True)
    )
    if len(enrolled) < 2 or not has_mates:
        raise MSMLError(
            "--real needs a folder for each of two or more people, with bare and covered photos "
            f"of them. {folder} has {len(people)} faces of {len(set(people))} people."
        )
    return real


def sets_and_people(folders: Sequence[str]) -> tuple[list[str], list[str]]:
    """Part `masks/ann` or `ann/masks` into a set and a person. `sales/ann` is one person.

    A level of folders holds sets if one has a set's name, or if most names below it recur.
    """
    paths = [tuple(map(fold_name, folder.split("/"))) for folder in folders]
    deep = {path for path in paths if len(path) > 1}
    levels = []
    for level in (0, -1):
        names, others = {path[level] for path in deep}, Counter(_without(p, level) for p in deep)
        recurs = 2 * sum(count > 1 for count in others.values()) > len(others) >= len(names)
        levels.append((len(names & _SET_NAMES.keys()), recurs, level))
    named, recurs, level = max(levels)
    if not (named or recurs):
        return [""] * len(paths), ["/".join(path) for path in paths]
    sets = [path[level] if len(path) > 1 else "" for path in paths]
    return sets, ["/".join(_without(path, level) or path) for path in paths]


def _without(path: tuple[str, ...], level: int) -> tuple[str, ...]:
    return path[1:] if level == 0 else path[:-1]


def measure_framing(crops: str | Path, reader: FaceReader, sizes: CropSizes) -> Move:
    """The move from the five-point template to a caller's upright framing, from bare crops."""
    inputs = reader.open(crops)
    faces = [face.image for face in reader.read(inputs, sizes, spread(len(inputs), _MOST_FRAMED))]
    faces = [
        face for face, worn in zip(faces, place_faces(faces).worn, strict=True) if worn == "bare"
    ]
    if len(faces) < _FEWEST_FRAMED:
        raise MSMLError(
            f"--framing needs {_FEWEST_FRAMED} or more bare faces, and {crops} has {len(faces)}. "
            "Give some dozens of the crops that your program feeds to the model."
        )
    zoom, x, y = 1.0, 0.0, 0.0
    for _ in range(_ROUNDS):  # The re-aligner underrates a large move, and is exact near none.
        matrix, side = move_matrix((zoom, 0, x, y), len(faces[0])), len(faces[0])
        undone = [
            cv2.warpAffine(resize(face, side), matrix, (side, side), flags=_UNDO) for face in faces
        ]
        moves = place_faces(undone).moves
        more, _, right, down = usual = np.median(moves, 0).tolist()
        zoom, x, y = zoom * more, x + zoom * right, y + zoom * down
    is_loose = np.median(np.linalg.norm(moves - usual, axis=1)) > _LOOSEST_FRAMING
    if is_loose or abs(np.log(zoom)) > _LARGEST_ZOOM or np.hypot(x, y) > _LARGEST_SHIFT:
        raise MSMLError(
            f"The pictures in {crops} are not aligned crops that a face fills. --framing needs "
            "the very crops that your program feeds to the model, and not the photos."
        )
    return zoom, 0.0, x, y
