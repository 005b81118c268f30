"""A recogniser simple enough that tests know the right answer, and people for it."""

import cv2
import numpy as np

from msml import Recognizer
from msml.images import write_image
from msml.inference.photos.alignment import Placement
from msml.inference.runners.base import Runner
from msml.models.files.calibration import GRID, Calibration, CoverCurves, ImpostorTail, QualityCurve
from msml.models.files.model_input import ModelInput

SIDE = 56
_COVER = (40, 90, 200)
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
    quality=QualityCurve(knots=(0.25, 1), rise=(0, 0)),
    tail=ImpostorTail(start=0.3, slope=0.04),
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
        covered = (faces[..., 0] != faces[..., 2]) | (faces[..., 1] == 0)  # Skin is grey.
        grey = np.where(covered, 0, faces[..., 1].astype(np.float32))
        level = grey.sum((1, 2), keepdims=True) / (~covered).sum((1, 2), keepdims=True).clip(1)
        pixels = np.where(covered, -40, grey - level)
        cells = pixels.reshape(-1, GRID, 4, GRID, 4).mean((2, 4), dtype=np.float32)
        return cells.reshape(len(faces), -1), covered.astype(np.float32) if with_mask else None


def place_toys(faces):
    """In place of the re-aligner, which knows only real faces."""
    covered = (faces[..., 0] != faces[..., 2]) | (faces[..., 1] == 0)
    return Placement(np.where(covered.mean((1, 2)) > 0.05, "other", "bare"), None, None)


def toy_model(calibration=CALIBRATION, has_segmentation=True, space="pixels"):
    runner = PixelRunner(has_segmentation)
    runner.space = space
    return Recognizer(runner, calibration=calibration)


def face(person, photo=0, hidden_rows=0):
    """`hidden_rows` are 28ths of the side, from the chin."""
    rng = np.random.default_rng([2, person, photo])
    look = np.random.default_rng([1, person]).normal(128, 35, (GRID, GRID))
    look += rng.normal(0, 15, (GRID, GRID))
    grey = cv2.resize(look, (SIDE, SIDE), interpolation=cv2.INTER_LANCZOS4)
    grey += rng.normal(0, 4, grey.shape)
    image = np.dstack([grey.clip(1, 255).astype(np.uint8)] * 3)
    image[SIDE - 2 * hidden_rows :] = _COVER
    return image


def blurred(image, pixels=6):
    """`pixels` are those of a crop of 112."""
    return cv2.GaussianBlur(image, (0, 0), pixels * len(image) / 112)


def write_people(folder, names, photos=2):
    for person, name in enumerate(names):
        for photo in range(photos):
            write_image(folder / str(name) / f"{photo}.png", face(person, photo))
    return folder
