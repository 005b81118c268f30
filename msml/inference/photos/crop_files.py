"""The JPEGs of `msml-align`. A comment in each says what it was made from, so a run can resume."""

import json
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from msml.errors import MSMLError
from msml.files import write_file
from msml.images import encode_jpeg, read_image

_VERSION_KEY, _VERSION = "msml_align", 1
_JPEG_NOISE = 6  # Mean grey levels. Two faces differ by tens.


class Stamp(NamedTuple):
    source: str
    """A digest of the photo's file and the settings."""
    faces: int
    turned: bool
    doubtful: bool
    worn: tuple[str, ...] = ()
    """What each chosen face wears. Earlier releases left this out."""


def write_crop(path: Path, crop: np.ndarray, stamp: Stamp, overwrite: bool) -> None:
    """Write a crop. Another picture of that name is an error, unless `overwrite`."""
    if path.exists() and not overwrite:
        if not _holds(path, crop):
            raise MSMLError(
                f"{path} already exists, and is another picture. Choose another folder, or add "
                "--overwrite."
            )
        if read_stamp(path) is None:
            return
    comment = json.dumps({_VERSION_KEY: _VERSION, **stamp._asdict()})
    write_file(path, encode_jpeg(crop, comment=comment))


def read_stamp(path: Path) -> Stamp | None:
    """None for a file that is missing or no crop of ours."""
    with suppress(Exception), Image.open(path, formats=["JPEG"]) as image:
        fields = json.loads(image.info["comment"])
        if fields.pop(_VERSION_KEY) == _VERSION:
            image.load()  # A copy may be cut short.
            return Stamp(**fields | {"worn": tuple(fields.get("worn", ()))})
    return None


def _holds(path: Path, crop: np.ndarray) -> bool:
    try:
        found = read_image(path)
    except MSMLError:
        return False
    return found.shape == crop.shape and np.abs(found - crop.astype(int)).mean() < _JPEG_NOISE
