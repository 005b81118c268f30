"""Files that show what a model's segmentation branch finds."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np

from msml.data.faces import spread
from msml.errors import MSMLError
from msml.evaluation.embedding import predict_covered
from msml.evaluation.protocols import Model
from msml.evaluation.snapshots.sheet import (
    Snapshot,
    contact_sheet,
    mask_image,
    overlay,
    stage_sheet,
)
from msml.files import UnusedNames
from msml.images import check_own_pictures, write_image
from msml.inference import Recognizer
from msml.inference.coverage import is_called_covered
from msml.metrics.overlap import count_overlap

_SHEET_FACES = 24
_STEM_BYTES = 180
_MADE_BY = "msml-snapshot"
_KINDS = ("face", "seg", "overlay", "gt_occ")


class Written(NamedTuple):
    sheet: np.ndarray
    overlaps: list[np.ndarray]
    called_covered: dict[int, bool]
    """By each face's number."""


def write_pictures(
    model: Model,
    names: Sequence[str],
    faces: Iterable[tuple[int, np.ndarray, np.ndarray | None]],
    folder: Path,
    overwrite: bool,
    by_stage: bool = False,
) -> Written:
    """Each face comes with its number among `names`, and its true mask if that is known."""
    unused = UnusedNames()
    stems = [unused.claim(_plain_stem(name)) for name in names]
    files = (folder / f"{stem}_{kind}.png" for stem in stems for kind in _KINDS)
    check_own_pictures([folder / "sheet.png", folder / "stages.png", *files], _MADE_BY, overwrite)
    look_inside = cast(Recognizer, model).by_stage if by_stage else None
    if look_inside:  # A model that cannot do it is refused before anything is written.
        look_inside([np.zeros((112, 112, 3), np.uint8)])
    for_sheet, overlaps, calls = set(spread(len(names), _SHEET_FACES)), [], {}
    shown: list[Snapshot] = []
    for number, face, truth in faces:
        [predicted] = predict_covered(model, [face])
        if number in for_sheet or not shown:
            shown.append(Snapshot(names[number], face, predicted, truth))
        calls[number] = is_called_covered(predicted)
        pictures = [face, mask_image(predicted), overlay(face, predicted)]
        if truth is None:
            # An earlier run's truth would seem to belong to this face.
            (folder / f"{stems[number]}_gt_occ.png").unlink(missing_ok=True)
        else:
            pictures.append(mask_image(truth))
            overlaps.append(count_overlap([predicted], [truth]))
        for kind, picture in zip(_KINDS, pictures, strict=False):
            write_image(folder / f"{stems[number]}_{kind}.png", picture, _MADE_BY)
    if not shown:
        raise MSMLError("There are no faces to take snapshots of.")
    shown = shown[:_SHEET_FACES]
    if look_inside:
        stages = stage_sheet(shown, *look_inside([each.face for each in shown]))
        write_image(folder / "stages.png", stages, _MADE_BY)
    else:  # An earlier model's would seem to belong to this one.
        (folder / "stages.png").unlink(missing_ok=True)
    sheet = contact_sheet(shown)
    write_image(folder / "sheet.png", sheet, _MADE_BY)
    return Written(sheet, overlaps, calls)


def write_snapshots(
    model: Model,
    faces: Sequence[np.ndarray] | np.ndarray,
    names: Sequence[str],
    folder: str | Path,
    truth: Sequence[np.ndarray] | np.ndarray | None = None,
    *,
    overwrite: bool = False,
    by_stage: bool = False,
) -> np.ndarray:
    """Write each face, its masks and an overlay, then `sheet.png`, and return that sheet as RGB.

    `truth` holds a boolean (H, W) mask per face, true where it is covered. Only earlier snapshots
    are replaced, unless `overwrite`. `by_stage` adds `stages.png`, and needs a `Recognizer`.
    """
    numbered = ((at, face, None if truth is None else truth[at]) for at, face in enumerate(faces))
    return write_pictures(model, names, numbered, Path(folder), overwrite, by_stage).sheet


def _plain_stem(name: str) -> str:
    plain = re.sub(r"[^\w-]+", "_", re.sub(r"\.[A-Za-z]{3,4}$", "", name)).strip("_")
    return plain.encode()[-_STEM_BYTES:].decode(errors="ignore") or "face"
