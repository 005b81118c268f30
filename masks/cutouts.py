"""Occluders from pictures: the user's own cut-outs, and shapes cut from another photo."""

import math
import os
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from masks.compose import Pose, enclosed, irregular_outline, loose_pose, occlude_box, paste_sprite
from masks.faces import Occluded, check_face, is_colour
from masks.garments import surgical_mask
from masks.objects import hand, held_object, sprig

_SUFFIXES = (".png", ".webp", ".tif", ".tiff")
_LONGEST_SIDE = 256
_OWN_COLOURS = np.eye(3, dtype=np.float32)

# What `paste_textured` draws, each as often as it is listed.
_DRAWINGS = (*[sprig] * 3, *[held_object] * 2, *[surgical_mask] * 2, hand)
# The others stay in the photo's colours, which are mostly those of skin and hair.
_RECOLOURED_SHARE = 0.6


class Cutouts:
    """Pastes one picture from `folder` or below, at a random place, size and angle."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        if not isinstance(folder, str | os.PathLike) or not Path(folder).is_dir():
            raise ValueError(f"Cut-outs need a folder of RGBA pictures, and '{folder}' is not one.")
        # Sorted as text, so that a seed picks the same picture on every system.
        paths = sorted(Path(folder).rglob("*"), key=Path.as_posix)
        pictures = (_read_cutout(path) for path in paths if _is_picture(path))
        self._pictures = [picture for picture in pictures if picture is not None]
        if not self._pictures:
            raise ValueError(
                f"No cut-outs in {folder}. They are pictures with an alpha channel "
                f"({', '.join(_SUFFIXES)}) that are not wholly transparent."
            )

    def __call__(self, face: np.ndarray, rng: np.random.Generator) -> Occluded:
        check_face(face)
        entry, size, *place = rng.random(6).tolist()
        picture = self._pictures[int(entry * len(self._pictures))]
        length = (0.5 + 0.4 * size) * math.sqrt(face.shape[0] * face.shape[1])
        # Warping alone would alias when it shrinks.
        picture = _shrunk(picture, length)
        pose = loose_pose(picture, face, length / max(picture.shape[:2]), place)
        return paste_sprite(face, picture, _OWN_COLOURS, pose)


def paste_patch(face: np.ndarray, source: np.ndarray, rng: np.random.Generator) -> Occluded:
    """Occlude `face` with an irregular patch of `source`, enlarged and turned.

    The two images may differ in size, and either may be grey.
    """
    check_face(face)
    check_face(source, "source")
    x, y, zoom, turn, *shape = rng.random(9).tolist()
    box, inside = enclosed(irregular_outline(shape), face)
    patch = _piece(source, face, inside.shape, 0.9 * 3**zoom, (x, y, turn))
    return occlude_box(face, box, inside, _with_channels_of(face, patch))


def paste_textured(face: np.ndarray, source: np.ndarray, rng: np.random.Generator) -> Occluded:
    """Occlude `face` with a drawn thing, hand or mask, whose surface is a piece of `source`."""
    check_face(source, "source")
    drawing, zoom, recolour, strength, *place = rng.random(7).tolist()
    drawn, covered = _DRAWINGS[int(drawing * len(_DRAWINGS))](face, rng)
    x, y, width, height = cv2.boundingRect(covered.view(np.uint8))
    if not width:
        return drawn, covered
    box = np.s_[y : y + height, x : x + width]
    piece = _piece(source, face, (height, width), 0.5 * 5**zoom, place)
    if recolour < _RECOLOURED_SHARE and is_colour(source):
        swap = np.eye(3)[rng.permutation(3)] * rng.uniform(0.5, 1)
        piece = cv2.transform(piece, swap + rng.normal(0.05, 0.2, (3, 3)))
    weight = 0.15 + 0.85 * strength
    surface = cv2.addWeighted(_with_channels_of(face, piece), weight, drawn[box], 1 - weight, 0)
    return occlude_box(face, box, covered[box], surface)


def _is_picture(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES and not path.name.startswith(".") and path.is_file()


def _read_cutout(path: Path) -> np.ndarray | None:
    """The visible part, multiplied by its opacity; None for a picture that is no cut-out."""
    try:
        encoded = np.fromfile(path, np.uint8)
    except OSError as error:
        raise ValueError(f"Cannot read the cut-out {path}: {error.strerror}.") from None
    picture = cv2.imdecode(encoded, cv2.IMREAD_UNCHANGED) if encoded.size else None
    if picture is None:
        raise ValueError(f"The cut-out {path} is damaged. Replace or remove it.")
    if picture.shape[2:] != (4,) or picture.dtype.kind != "u":
        return None
    picture = cv2.convertScaleAbs(picture, alpha=255 / (256**picture.itemsize - 1))
    x, y, width, height = cv2.boundingRect(cv2.extractChannel(picture, 3))
    if not width:
        return None
    visible = cv2.cvtColor(picture[y : y + height, x : x + width], cv2.COLOR_BGRA2RGBA)
    return _shrunk(cv2.cvtColor(visible, cv2.COLOR_RGBA2mRGBA), _LONGEST_SIDE)


def _shrunk(picture: np.ndarray, longest_side: float) -> np.ndarray:
    height, width = picture.shape[:2]
    scale = longest_side / max(height, width)
    if scale >= 1:
        return picture
    size = (max(1, round(width * scale)), max(1, round(height * scale)))
    return cv2.resize(picture, size, interpolation=cv2.INTER_AREA)


def _piece(
    source: np.ndarray, face: np.ndarray, shape: Sequence[int], zoom: float, at: Sequence[float]
) -> np.ndarray:
    """A piece of `source` at the scale of `face` times `zoom`, placed by three random numbers."""
    (down, across), (height, width), (x, y, turn) = shape, source.shape[:2], at
    scale = zoom * math.sqrt(face.shape[0] * face.shape[1] / (height * width))
    pivot = ((0.15 + 0.7 * x) * width, (0.15 + 0.7 * y) * height)
    pose = Pose(pivot, (across / 2, down / 2), (scale, scale), turn * math.tau)
    matrix = np.array(pose.affine()).reshape(2, 3)
    return cv2.warpAffine(source, matrix, (across, down), borderMode=cv2.BORDER_REFLECT)


def _with_channels_of(face: np.ndarray, piece: np.ndarray) -> np.ndarray:
    if is_colour(face) == is_colour(piece):
        return piece
    return cv2.cvtColor(piece, cv2.COLOR_GRAY2RGB if is_colour(face) else cv2.COLOR_RGB2GRAY)
