"""Samples for hardening, which show each face several times under different occluders."""

import math

import cv2
import numpy as np

from masks.augmentation import (
    Movement,
    apply_spot,
    random_look,
    random_movement,
    random_spot,
    with_black_margins,
    with_plain_cover,
)
from masks.faces import middle_of_face
from masks.worn import GARMENTS
from msml.data.samples import Batch, Samples
from msml.inference.photos.alignment import move_matrix
from msml.models.onnx.realigner import Move

# About the spread of YuNet's errors under occlusion: zoom, turn, and shifts in half sides.
_ERRORS = np.array([0.11, 0.13, 0.08, 0.09])
_BLACK_MARGINS, _PLAIN_COVERS, _SECOND_COVERS, _WELL_ALIGNED = 0.25, 0.3, 0.12, 0.4
# A small occlusion, or one at the edge, costs a recogniser little, and so teaches little. Most
# copies get the largest of a few random ones.
_TRIES = (1, 3, 4, 6)
_WORN = ("worn", *GARMENTS)


class OccludedCopies(Samples):
    """Batches with each face once clean and `hardening.covers` times occluded.

    `faces` and the masks have that many rows for each row of `clean`, and most of those copies are
    cropped badly, as by a detector. `labels` are the clean faces' indices in the set.
    """

    def __getitem__(self, key: tuple[int, np.ndarray]) -> Batch:
        epoch, indices = key
        skipped: list[str] = []
        used, originals, copies = [], [], []
        for wanted in indices.tolist():
            face = np.empty((self._side, self._side, 3), np.uint8)
            index, _ = self._read_or_replace(epoch, wanted, face, skipped)
            clean, occluded = self._copies(face, index, self._generator(epoch, index))
            originals.append(clean)
            copies += occluded
            used.append(index)
        faces, masks = (np.stack(arrays) for arrays in zip(*copies, strict=True))
        return Batch(faces, np.array(used), np.stack(originals), masks, None, skipped)

    def _copies(
        self, face: np.ndarray, index: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, list[tuple[np.ndarray, np.ndarray]]]:
        settings, hardening = self._config.augmentation, self._config.hardening
        movement = random_movement(self._side, settings.mirror, settings.jitter, rng)
        face = self._vary(face, index, movement, rng).clean
        margins = np.ones((self._side, self._side, 3), np.uint8)
        if rng.random() < _BLACK_MARGINS:
            margins = with_black_margins(margins, rng)
        look, spot = random_look(self._side, rng), random_spot(rng)

        def photographed(image: np.ndarray) -> np.ndarray:
            return look.apply(apply_spot(image, spot) if settings.lighting else image)

        copies = []
        for _ in range(hardening.covers):
            image, mask = self._occlude(face, index, movement, rng)
            image, mask = photographed(image) * margins, mask * margins[..., 0]
            if hardening.realigner and rng.random() > _WELL_ALIGNED:
                error = random_error(rng, rng.uniform(0.2, 0.7))
                image, mask = misplaced(image, error), misplaced(mask, error)
            copies.append((image, mask.view(bool)))
        return photographed(face) * margins, copies

    def _occlude(
        self, face: np.ndarray, index: int, movement: Movement, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        if not self._config.occlusion.enabled:
            return face, self._nothing
        kind = self._kinds[self._pick(rng)]
        if kind in _WORN:
            image, mask = self._cover(kind, face, index, movement, rng)
            return _softened(image, mask, rng), mask
        tries = [self._cover(kind, face, index, movement, rng) for _ in range(rng.choice(_TRIES))]
        middle = middle_of_face(self._side, self._side)
        image, mask = max(tries, key=lambda each: 2 * each[1].mean() + each[1][middle].mean())
        if rng.random() < _PLAIN_COVERS:
            image = with_plain_cover(image, mask, rng)
        # A rendered mask brings its own picture of the face.
        if rng.random() < _SECOND_COVERS and (second := self._kinds[self._pick(rng)]) != "rendered":
            image, more = self._cover(second, image, index, movement, rng)
            mask = mask | more
        return image, mask


def random_error(rng: np.random.Generator, severity: float) -> Move:
    """A detector's error, as the move from the right crop to the one that it makes."""
    zoom, turn, x, y = (rng.normal(0, severity, 4) * _ERRORS).tolist()
    return math.exp(zoom) * math.cos(turn), math.exp(zoom) * math.sin(turn), x, y


def misplaced(image: np.ndarray, error: Move) -> np.ndarray:
    """The crop as a detector with this error would have cut it."""
    matrix, size = move_matrix(error, len(image)), image.shape[1::-1]
    return cv2.warpAffine(image, matrix, size, borderMode=cv2.BORDER_REPLICATE)


def _softened(image: np.ndarray, mask: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """With the occluder blurred and dimmed, or its sharpness would give it away."""
    blurred = cv2.GaussianBlur(image, (3, 3), rng.uniform(0.2, 1.2))
    dimmed = cv2.convertScaleAbs(blurred, alpha=rng.uniform(0.7, 1.05))
    return cv2.copyTo(dimmed, mask.view(np.uint8), image.copy())
