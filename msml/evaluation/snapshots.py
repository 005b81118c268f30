"""Files that show what a model's segmentation branch finds."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from msml.errors import MSMLError
from msml.evaluation.embedding import Overlap, batches, predict_covered
from msml.evaluation.protocols import Model
from msml.evaluation.sheet import Snapshot, contact_sheet, mask_image, overlay
from msml.files import UnusedNames
from msml.images import write_image
from msml.inference.coverage import is_called_covered

_SHEET_FACES = 24
_STEM_BYTES = 180


class SnapshotWriter:
    """Takes `count` faces in batches, and keeps only those that go on the contact sheet."""

    def __init__(self, model: Model, folder: str | Path, count: int) -> None:
        if count == 0:
            raise MSMLError("There are no faces to take snapshots of.")
        self.overlap = Overlap()
        self.called_covered: list[bool] = []
        self._model = model
        self._folder = Path(folder)
        self._for_sheet = set(spread(count, _SHEET_FACES))
        self._shown: list[Snapshot] = []
        self._stems = UnusedNames()

    def add(
        self,
        faces: Sequence[np.ndarray],
        names: Sequence[str],
        truth: Sequence[np.ndarray] | None = None,
    ) -> None:
        predicted = predict_covered(self._model, faces)
        if truth is not None:
            self.overlap += Overlap.of(predicted, truth)
        truths = [None] * len(faces) if truth is None else truth
        for parts in zip(names, faces, predicted, truths, strict=True):
            snapshot = Snapshot(*parts)
            if len(self.called_covered) in self._for_sheet:
                self._shown.append(snapshot)
            self.called_covered.append(is_called_covered(snapshot.predicted))
            self._write(snapshot)

    def write_sheet(self) -> np.ndarray:
        sheet = contact_sheet(self._shown)
        write_image(self._folder / "sheet.png", sheet)
        return sheet

    def _write(self, snapshot: Snapshot) -> None:
        pictures = {
            "face": snapshot.face,
            "seg": mask_image(snapshot.predicted),
            "overlay": overlay(snapshot.face, snapshot.predicted),
        }
        stem = self._stems.claim(_plain_stem(snapshot.name))
        if snapshot.truth is None:
            # An earlier run's truth would seem to belong to this face.
            (self._folder / f"{stem}_gt_occ.png").unlink(missing_ok=True)
        else:
            pictures["gt_occ"] = mask_image(snapshot.truth)
        for kind, picture in pictures.items():
            write_image(self._folder / f"{stem}_{kind}.png", picture)


def write_snapshots(
    model: Model,
    faces: Sequence[np.ndarray] | np.ndarray,
    names: Sequence[str],
    folder: str | Path,
    truth: Sequence[np.ndarray] | np.ndarray | None = None,
) -> np.ndarray:
    """Write each face, its masks and an overlay, then `sheet.png`, and return that sheet as RGB.

    `truth` holds a boolean (H, W) mask per face, true where it is covered.
    """
    writer = SnapshotWriter(model, folder, len(faces))
    for batch in batches(range(len(faces)), "Snapshots"):
        covered = None if truth is None else [truth[index] for index in batch]
        writer.add([faces[index] for index in batch], [names[index] for index in batch], covered)
    return writer.write_sheet()


def spread(count: int, limit: int) -> list[int]:
    """Up to `limit` of `count` positions, evenly spaced."""
    kept = min(count, limit)
    return [step * count // kept for step in range(kept)]


def _plain_stem(name: str) -> str:
    plain = re.sub(r"[^\w-]+", "_", re.sub(r"\.[A-Za-z]{3,4}$", "", name)).strip("_")
    return plain.encode()[-_STEM_BYTES:].decode(errors="ignore") or "face"
