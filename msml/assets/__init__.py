"""The files that come with the package. README.md, beside them, gives their credit."""

from functools import cache
from importlib.resources import files

import numpy as np
from PIL import Image

SIDE, SHEET_COLUMNS = 112, 20


def faces_of_nobody() -> np.ndarray:
    """200 aligned faces that show no real person, as read-only uint8 RGB (200, 112, 112, 3)."""
    return _sheet("faces_of_nobody.jpg")


def children_of_nobody() -> np.ndarray:
    """40 more: 20 infants, and 20 children of 3 to 9."""
    return _sheet("children_of_nobody.jpg")


@cache
def _sheet(name: str) -> np.ndarray:
    with (files(__name__) / name).open("rb") as file:
        sheet = np.asarray(Image.open(file))
    faces = (
        sheet.reshape(-1, SIDE, SHEET_COLUMNS, SIDE, 3).swapaxes(1, 2).reshape(-1, SIDE, SIDE, 3)
    )
    faces.flags.writeable = False
    return faces
