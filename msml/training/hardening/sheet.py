"""Hardening's contact sheet: found masks beside true ones, without the faces themselves."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from msml.evaluation import write_snapshots
from msml.inference import Recognizer
from msml.training.hardening.judge import DRAWN, drawn_cover

_FACE, _COVER = 160, 80


class _KnownMasks:
    """Stands in for a model, and hands out masks that were found on other pictures."""

    has_segmentation = True

    def __init__(self, masks: np.ndarray) -> None:
        self._masks = iter(masks)

    def segment(self, faces: Sequence[np.ndarray]) -> np.ndarray:
        return np.stack([next(self._masks) for _ in faces])


def draw_sheet(model: Recognizer, faces: list[np.ndarray], folder: Path) -> None:
    """Each face is shown as flat grey, so that the run folder keeps no picture of anyone."""
    shown = [drawn_cover(face, name, 0) for face, name in zip(faces, DRAWN, strict=False)]
    names = [*list(DRAWN)[: len(shown)], *["bare"] * len(shown)]
    shown += [(face, np.zeros(face.shape[:2], bool)) for face in faces[-len(shown) :]]
    found = _KnownMasks(model.segment([face for face, _ in shown]))
    truth = [cover for _, cover in shown]
    blanks = [np.dstack([np.where(cover, _COVER, _FACE).astype(np.uint8)] * 3) for cover in truth]
    write_snapshots(found, blanks, names, folder, truth, overwrite=True)  # type: ignore[arg-type]
