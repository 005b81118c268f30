"""The user's own pictures of things, with transparent backgrounds."""

import math
import os
from pathlib import Path

import cv2
import numpy as np

from masks.compose import paste_sprite
from masks.faces import Occluded, check_face
from masks.placement import loose_pose

_SUFFIXES = (".png", ".webp", ".tif", ".tiff")
_LONGEST_SIDE = 256
_OWN_COLOURS = np.eye(3, dtype=np.float32)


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
