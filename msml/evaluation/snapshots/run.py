"""All that `msml-snapshot` does: pictures of users' inputs, and how many are called covered."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import masks
from msml.data.faces import spread
from msml.errors import MSMLError
from msml.evaluation.conditions import occlusions
from msml.evaluation.protocols import Model
from msml.evaluation.reading import SetReader
from msml.evaluation.snapshots.writer import write_pictures
from msml.files import Paths, check_outside
from msml.inference.photos.aligner import Aligner
from msml.inference.photos.reader import FaceReader
from msml.metrics.intervals import share_interval
from msml.metrics.overlap import pooled_iou
from msml.printing import format_table, printable

# Taken in turn, so that even a few faces show every kind.
_KINDS = ("surgical_mask", "glasses", "hand", "scarf", "object", "polygon", "rectangle", "ellipse")


@dataclass(frozen=True)
class SnapshotSummary:
    """What `snapshot_inputs` wrote and found."""

    faces: int
    iou: float | None
    """Of the covered class, if the faces were covered first."""
    sheet: Path
    called_covered: float
    """The share of faces with over a tenth of the box from eyes to mouth found covered."""
    folders: dict[str, dict[str, Any]]
    """For each subfolder: `faces`, `called_covered` and its 95% `interval`."""
    left_out: Sequence[str] = ()
    """Why each file that gave no face gave none."""
    stages: Path | None = None
    """The sheet by stage, if that was asked for."""

    def as_json(self, by_folder: bool = False) -> dict[str, Any]:
        keys = {"faces": self.faces, "iou": self.iou, "sheet": str(self.sheet)}
        found = {"called_covered": self.called_covered, "left_out": list(self.left_out)}
        keys |= {"stages": str(self.stages)} if self.stages else {}
        return keys | found | ({"folders": self.folders} if by_folder else {})

    def as_text(self, by_folder: bool = False) -> str:
        lines = [f"Wrote snapshots of {self.faces:,} face(s), and the contact sheet {self.sheet}."]
        if self.stages:
            lines.append(f"Each stage's segmentation map and FM mask are in {self.stages}.")
        lines += [f"Left out: {printable(reason)}" for reason in self.left_out]
        if self.iou is not None:
            lines.append(f"IoU of the covered class: {self.iou:.3f}")
        lines.append(f"Called covered: {self.called_covered:.1%} of the faces")
        if by_folder:
            cells = (
                "{faces:,}",
                "{called_covered:.1%}",
                "{interval[low]:.1%} to {interval[high]:.1%}",
            )
            rows = [
                [name, *(cell.format(**row) for cell in cells)]
                for name, row in self.folders.items()
            ]
            lines += ["", format_table(["Folder", "Faces", "Called covered", "95% interval"], rows)]
        return "\n".join(lines)


def snapshot_inputs(
    model: Model,
    inputs: Paths,
    output: str | Path,
    *,
    occlude: bool = False,
    by_stage: bool = False,
    limit: int | None = None,
    seed: int = 0,
    aligner: Aligner | FaceReader | None = None,
    detector: str | Path | None = None,
    overwrite: bool = False,
    model_name: str = "This model",
) -> SnapshotSummary:
    """Write the pictures of `write_snapshots` for any INPUT.

    An `Aligner` aligns every image, and without one only photos are aligned, by `detector`.
    """
    draws = [occlusions(masks.occluder(kind), 1, seed)[0] if occlude else None for kind in _KINDS]
    reader = SetReader.of([model], aligner, detector)
    images = reader.reader.open(inputs)
    check_outside(output, inputs)
    if not model.has_segmentation:
        raise MSMLError(
            f"{model_name} has no segmentation branch, so it predicts no masks. "
            "msml-harden adds one."
        )
    chosen = spread(len(images), len(images) if limit is None else limit)
    reading, numbers = (
        reader.read(images, chosen, "Snapshots"),
        {at: n for n, at in enumerate(chosen)},
    )

    def faces() -> Iterator[tuple[int, np.ndarray, np.ndarray | None]]:
        for face in reading:
            number = numbers[face.row]
            draw = draws[number % len(draws)]
            image, truth = draw.apply(face.image, face.row) if draw else (face.image, None)
            yield number, image, truth
        if len(reading.left_out) >= len(chosen) + len(images.unread) > 0:
            raise reading.left_out[-1].error()

    names = [images.names[at] for at in chosen]
    _, overlaps, calls = write_pictures(model, names, faces(), Path(output), overwrite, by_stage)
    return SnapshotSummary(
        faces=len(calls),
        iou=pooled_iou(overlaps),
        sheet=Path(output, "sheet.png"),
        called_covered=sum(calls.values()) / len(calls),
        folders=_by_folder(names, calls),
        left_out=[each.reason for each in reading.left_out],
        stages=Path(output, "stages.png") if by_stage else None,
    )


def _by_folder(names: Sequence[str], calls: Mapping[int, bool]) -> dict[str, dict[str, Any]]:
    folders = defaultdict(list)
    for number, call in calls.items():
        folders[names[number].partition("/")[0] if "/" in names[number] else "."].append(call)
    rows = {}
    for folder, own in folders.items():
        share = sum(own) / len(own)
        low, high = share_interval(share, len(own))
        interval = {"low": low, "high": high}
        rows[folder] = {"faces": len(own), "called_covered": share, "interval": interval}
    return rows
