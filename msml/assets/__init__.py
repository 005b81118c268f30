"""The files that come with the package. README.md, beside them, gives their credit."""

from functools import cache
from importlib.resources import files

import numpy as np
from PIL import Image

SIDE, SHEET_COLUMNS = 112, 20


@cache
def faces_of_nobody() -> np.ndarray:
    """200 aligned faces that show no real person, as read-only uint8 RGB (200, 112, 112, 3)."""
    with (files(__name__) / "faces_of_nobody.jpg").open("rb") as file:
        sheet = np.asarray(Image.open(file))
    faces = (
        sheet.reshape(-1, SIDE, SHEET_COLUMNS, SIDE, 3).swapaxes(1, 2).reshape(-1, SIDE, SIDE, 3)
    )
    faces.flags.writeable = False
    return faces
