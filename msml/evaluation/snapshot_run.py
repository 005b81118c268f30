"""All that `msml-snapshot` does: pictures of users' inputs, and how many are called covered."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import masks
from msml.data.formats import find_records
from msml.data.inputs import open_inputs
from msml.errors import MSMLError
from msml.evaluation.embedding import Occlusion, check_seed
from msml.evaluation.protocols import Model
from msml.evaluation.snapshots import SnapshotWriter, spread
from msml.evaluation.tables import aligned_lines
from msml.files import Paths, as_paths
from msml.images import resize
from msml.inference.photos.aligner import Aligner
from msml.inference.photos.unaligned import warn_if_unaligned
from msml.metrics.intervals import share_interval
from msml.progress import track

# Taken in turn, so that even a few faces show every kind.
_KINDS = ("surgical_mask", "glasses", "hand", "scarf", "object", "polygon", "rectangle", "ellipse")
_LARGEST_SIDE = 512


@dataclass(frozen=True)
class SnapshotSummary:
    faces: int
    iou: float | None
    """Of the covered class, if the faces were covered first."""
    sheet: Path
    called_covered: float
    """The share of faces with over a tenth of the box from eyes to mouth found covered."""
    folders: dict[str, dict[str, Any]]
    """For each subfolder: `faces`, `called_covered` and its 95% `interval`."""

    def as_json(self, by_folder: bool = False) -> dict[str, Any]:
        keys = {"faces": self.faces, "iou": self.iou, "sheet": str(self.sheet)}
        folders = {"folders": self.folders} if by_folder else {}
        return {**keys, "called_covered": self.called_covered, **folders}

    def as_text(self, by_folder: bool = False) -> str:
        lines = [f"Wrote snapshots of {self.faces:,} face(s), and the contact sheet {self.sheet}."]
        if self.iou is not None:
            lines.append(f"IoU of the covered class: {self.iou:.3f}")
        lines.append(f"Called covered: {self.called_covered:.1%} of the faces")
        if by_folder:
            table = [["Folder", "Faces", "Called covered", "95% interval"]]
            for name, row in self.folders.items():
                interval = "{low:.1%} to {high:.1%}".format(**row["interval"])
                table.append([name, f"{row['faces']:,}", f"{row['called_covered']:.1%}", interval])
            lines += ["", *aligned_lines(table, text_columns=1)]
        return "\n".join(lines)


def snapshot_inputs(
    model: Model,
    inputs: Paths,
    output: str | Path,
    *,
    occlude: bool = False,
    limit: int | None = None,
    seed: int = 0,
    aligner: Aligner | None = None,
    detector: str | Path | None = None,
    model_name: str = "This model",
) -> SnapshotSummary:
    """Write the pictures of `write_snapshots` for images, folders, record sets or `.bin` files.

    Without `aligner`, `detector` serves to notice unaligned faces.
    """
    check_seed(seed)
    paths, output = as_paths(inputs), Path(output)
    images = open_inputs(paths)
    _check_apart(output, paths)
    if not model.has_segmentation:
        raise MSMLError(
            f"{model_name} has no segmentation branch, so it predicts no masks. Add one with "
            "msml-harden, and give its run folder; our ONNX exports need `msml-export --mask`."
        )
    if aligner is None:
        warn_if_unaligned(len(images), images.image, ", ".join(map(str, paths)), detector=detector)
    occlusions = [Occlusion(masks.occluder(kind), seed) for kind in _KINDS]
    chosen = spread(len(images), len(images) if limit is None else limit)
    writer = SnapshotWriter(model, output, len(chosen))
    for number, position in enumerate(track(chosen, "Snapshots", len(chosen))):
        name, face, truth = images.names[position], images.image(position), None
        if aligner is not None:
            face = aligner.face(face, name)
        if max(face.shape) > _LARGEST_SIDE:
            face = resize(face, _LARGEST_SIDE)
        if occlude:
            face, covered = occlusions[number % len(occlusions)].cover(face, position)
            truth = [covered]
        writer.add([face], [name], truth)
    writer.write_sheet()
    calls = writer.called_covered
    return SnapshotSummary(
        faces=len(chosen),
        iou=writer.overlap.iou,
        sheet=output / "sheet.png",
        called_covered=sum(calls) / len(calls),
        folders=_by_folder([images.names[position] for position in chosen], calls),
    )


def _by_folder(names: Sequence[str], calls: Sequence[bool]) -> dict[str, dict[str, Any]]:
    folders = defaultdict(list)
    for name, call in zip(names, calls, strict=True):
        folders[name.partition("/")[0] if "/" in name else "."].append(call)
    rows = {}
    for folder, own in folders.items():
        share = sum(own) / len(own)
        low, high = share_interval(share, len(own))
        interval = {"low": low, "high": high}
        rows[folder] = {"faces": len(own), "called_covered": share, "interval": interval}
    return rows


def _check_apart(output: Path, inputs: Sequence[Path]) -> None:
    for path in inputs:
        if output.resolve().is_relative_to(path.resolve()) and find_records(path) is None:
            raise MSMLError(
                f"{output} lies within the input {path}, where its pictures would be taken "
                "for faces. Give --output a folder outside it."
            )
