"""A recogniser simple enough that tests know the right answer, and people for it."""

import cv2
import numpy as np

from msml import Recognizer
from msml.images import write_image
from msml.inference.runners.base import Runner
from msml.models.files.calibration import GRID, Calibration, CoverCurves
from msml.models.files.model_input import ModelInput

SIDE = 28
_SKIN = 85
CURVES = CoverCurves(
    weights=(1 / GRID**2,) * GRID**2,
    knots=(0, 1),
    each=(0, -0.1),
    lesser=(0, 0.2),
    both=(0, 0.4),
    too_covered=0.6,
)
CALIBRATION = Calibration(
    far=1e-3,
    people=100,
    threshold=0.4,
    far_under_cover=0.02,
    threshold_under_cover=0.7,
    cover=CURVES,
)


class PixelRunner(Runner):
    """The embedding is the picture, and all cover looks the same: so covered strangers match."""

    input_size, sides, batch_size, embedding_size = SIDE, (SIDE,), 64, GRID**2
    model_input = ModelInput(height=SIDE, width=SIDE)
    space = "pixels"

    def __init__(self, has_segmentation=True):
        self.has_segmentation, self.faces_run = has_segmentation, 0

    def run(self, faces, with_mask):
        self.faces_run += len(faces)
        covered = (faces[..., 0] != faces[..., 1] ^ _SKIN) | (faces[..., 1] != faces[..., 2])
        pixels = np.where(covered, -40, faces[..., 1] - np.float32(128))
        cells = pixels.reshape(-1, GRID, 2, GRID, 2).mean((2, 4), dtype=np.float32)
        return cells.reshape(len(faces), -1), covered.astype(np.float32) if with_mask else None


def toy_model(calibration=CALIBRATION, has_segmentation=True, space="pixels"):
    runner = PixelRunner(has_segmentation)
    runner.space = space
    return Recognizer(runner, calibration=calibration)


def face(person, photo=0, hidden_rows=0):
    look = np.random.default_rng([1, person]).normal(128, 35, (GRID, GRID))
    look += np.random.default_rng([2, person, photo]).normal(0, 15, (GRID, GRID))
    grey = cv2.resize(look.clip(1, 255).astype(np.uint8), (SIDE, SIDE), interpolation=0)
    image = np.dstack([grey ^ _SKIN, grey, grey])
    image[SIDE - hidden_rows :] = 0
    return image


def write_people(folder, names, photos=2):
    for person, name in enumerate(names):
        for photo in range(photos):
            write_image(folder / str(name) / f"{photo}.png", face(person, photo))
    return folder
