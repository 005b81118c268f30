"""`msml-snapshot`: pictures of the occlusion that a model's segmentation branch finds."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, cast

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

import masks
from msml.data.faces import spread
from msml.errors import MSMLError
from msml.evaluation.conditions import occlusions
from msml.evaluation.embedding import Model, predict_occluded
from msml.evaluation.sets import SetReader
from msml.files import Paths, UnusedNames, check_outside
from msml.images import check_own_pictures, resize, write_image
from msml.inference import Recognizer
from msml.inference.examination import is_called_covered
from msml.inference.photos.aligner import Aligner
from msml.inference.photos.reader import FaceReader
from msml.metrics.intervals import share_interval
from msml.metrics.iou import count_overlap, pooled_iou
from msml.terminal import format_table, printable

_TILE, _GAP, _MARGIN, _CORNER = 140, 10, 28, 10
_TITLE_HEIGHT, _LABEL_WIDTH, _CAPTION_HEIGHT = 48, 108, 56
_COLUMNS, _MIN_WIDTH = 8, 480
_PAPER, _INK, _MUTED, _EDGE = "#f6f7f9", "#1b2430", "#5f6b7a", "#d3d8e0"
_HIGHLIGHT = (255, 45, 120)
_SHEET_FACES, _STEM_BYTES = 24, 180
_MADE_BY = "msml-snapshot"
_PICTURES = ("face", "seg", "overlay", "gt_occ")
# Taken in turn, so that even a few faces show every kind.
_KINDS = ("surgical_mask", "glasses", "hand", "scarf", "object", "polygon", "rectangle", "ellipse")


class _Shown(NamedTuple):
    """A face on a sheet, with masks that are true where it is occluded."""

    name: str
    face: np.ndarray
    predicted: np.ndarray
    truth: np.ndarray | None


@dataclass(frozen=True)
class SnapshotSummary:
    """What `snapshot_inputs` wrote and found."""

    faces: int
    iou: float | None
    """Of the occluded class, if the faces were occluded first."""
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
        """What `msml-snapshot --json` prints. `by_folder` adds `folders`."""
        keys = {"faces": self.faces, "iou": self.iou, "sheet": str(self.sheet)}
        found = {"called_covered": self.called_covered, "left_out": list(self.left_out)}
        keys |= {"stages": str(self.stages)} if self.stages else {}
        return keys | found | ({"folders": self.folders} if by_folder else {})

    def as_text(self, by_folder: bool = False) -> str:
        """What `msml-snapshot` prints. `by_folder` adds a table of the subfolders."""
        lines = [f"Wrote snapshots of {self.faces:,} face(s), and the contact sheet {self.sheet}."]
        if self.stages:
            lines.append(f"Each stage's segmentation map and FM mask are in {self.stages}.")
        lines += [f"Left out: {printable(reason)}" for reason in self.left_out]
        if self.iou is not None:
            lines.append(f"IoU of the covered class: {self.iou:.3f}")
        lines.append(f"Called covered: {self.called_covered:.1%} of the faces")
        if by_folder:
            interval = "{low:.1%} to {high:.1%}".format_map
            rows = [
                [name, row["faces"], f"{row['called_covered']:.1%}", interval(row["interval"])]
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
    """Write the pictures of `write_snapshots` for image files, as `msml-snapshot` does.

    Args:
        model: A model with a segmentation branch.
        inputs: Images, folders, patterns, lists, record sets or `.bin` files.
        output: The folder to write into, which must lie outside the inputs.
        occlude: Draw occluders on the faces first, and measure the IoU.
        by_stage, overwrite: As for `write_snapshots`.
        limit: Take only this many faces, spread over the input.
        seed: Of the occluders.
        aligner: An `Aligner` aligns every image. By default, only photos are aligned.
        detector: YuNet's ONNX file, for that default.
        model_name: What errors call the model.

    Raises:
        MSMLError: If the model cannot segment, no input gives a face, or a file is in the way.
    """
    draws = [occlusions(masks.occluder(kind), 1, seed)[0] for kind in _KINDS] if occlude else [None]
    reader = SetReader([model], aligner, detector)
    images = reader.reader.open(inputs)
    check_outside(output, inputs)
    if not model.has_segmentation:
        raise MSMLError(
            f"{model_name} has no segmentation branch, so it predicts no masks. "
            "msml-harden adds one."
        )
    chosen = spread(len(images), len(images) if limit is None else limit)
    reading = reader.read(images, chosen, "Snapshots")
    numbers = {row: number for number, row in enumerate(chosen)}

    def faces() -> Iterator[tuple[int, np.ndarray, np.ndarray | None]]:
        for face in reading:
            number = numbers[face.row]
            draw = draws[number % len(draws)]
            image, truth = draw.apply(face.image, face.row) if draw else (face.image, None)
            yield number, image, truth
        if len(reading.left_out) >= len(chosen) + len(images.unread) > 0:
            raise reading.left_out[-1].error()

    names = [images.names[at] for at in chosen]
    _, iou, calls = _write_pictures(model, names, faces(), Path(output), overwrite, by_stage)
    return SnapshotSummary(
        faces=len(calls),
        iou=iou,
        sheet=Path(output, "sheet.png"),
        called_covered=sum(calls.values()) / len(calls),
        folders=_by_folder(names, calls),
        left_out=[each.reason for each in reading.left_out],
        stages=Path(output, "stages.png") if by_stage else None,
    )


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
    """Write each face with its predicted mask and overlay, and a contact sheet, `sheet.png`.

    Args:
        model: A model with a segmentation branch.
        faces: Aligned uint8 RGB faces (H, W, 3).
        names: A name for each face, from which its files are named.
        folder: Where the pictures go.
        truth: A boolean (H, W) mask for each face, true where it is occluded.
        overwrite: Also replace files that are not earlier snapshots.
        by_stage: Add `stages.png`, with each stage's FM mask. This needs a `Recognizer`.

    Returns:
        The contact sheet, as uint8 RGB.

    Raises:
        MSMLError: If there are no faces, or another file is in the way.
    """
    numbered = ((at, face, None if truth is None else truth[at]) for at, face in enumerate(faces))
    return _write_pictures(model, names, numbered, Path(folder), overwrite, by_stage)[0]


def _write_pictures(
    model: Model,
    names: Sequence[str],
    faces: Iterable[tuple[int, np.ndarray, np.ndarray | None]],
    folder: Path,
    overwrite: bool,
    by_stage: bool,
) -> tuple[np.ndarray, float | None, dict[int, bool]]:
    """Each face comes with its number among `names`, and its true mask if that is known.

    Returns the contact sheet, the IoU, and by number whether each face is called covered.
    """
    unused = UnusedNames()
    stems = [unused.claim(_plain_stem(name)) for name in names]
    files = (folder / f"{stem}_{kind}.png" for stem in stems for kind in _PICTURES)
    check_own_pictures([folder / "sheet.png", folder / "stages.png", *files], _MADE_BY, overwrite)
    look_inside = cast(Recognizer, model).by_stage if by_stage else None
    if look_inside:  # A model that cannot do it is refused before anything is written.
        look_inside([np.zeros((112, 112, 3), np.uint8)])
    for_sheet, overlaps, calls = set(spread(len(names), _SHEET_FACES)), [], {}
    shown: list[_Shown] = []
    for number, face, truth in faces:
        [predicted] = predict_occluded(model, [face])
        if number in for_sheet or not shown:
            shown.append(_Shown(names[number], face, predicted, truth))
        calls[number] = is_called_covered(predicted)
        pictures = [face, _mask_image(predicted), overlay(face, predicted)]
        if truth is None:
            # An earlier run's truth would seem to belong to this face.
            (folder / f"{stems[number]}_gt_occ.png").unlink(missing_ok=True)
        else:
            pictures.append(_mask_image(truth))
            overlaps.append(count_overlap([predicted], [truth]))
        for kind, picture in zip(_PICTURES, pictures, strict=False):
            write_image(folder / f"{stems[number]}_{kind}.png", picture, _MADE_BY)
    if not shown:
        raise MSMLError("There are no faces to take snapshots of.")
    shown = shown[:_SHEET_FACES]
    if look_inside:
        stages = _stage_sheet(shown, *look_inside([each.face for each in shown]))
        write_image(folder / "stages.png", stages, _MADE_BY)
    else:  # An earlier model's would seem to belong to this one.
        (folder / "stages.png").unlink(missing_ok=True)
    sheet = _contact_sheet(shown)
    write_image(folder / "sheet.png", sheet, _MADE_BY)
    return sheet, pooled_iou(overlaps), calls


def _plain_stem(name: str) -> str:
    plain = re.sub(r"[^\w-]+", "_", re.sub(r"\.[A-Za-z]{3,4}$", "", name)).strip("_")
    return plain.encode()[-_STEM_BYTES:].decode(errors="ignore") or "face"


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


def _mask_image(occluded: np.ndarray) -> np.ndarray:
    """Black where occluded and white where visible, as in `mask.rec`."""
    return np.where(occluded, 0, 255).astype(np.uint8)


def overlay(face: np.ndarray, occluded: np.ndarray) -> np.ndarray:
    """The face with its occluded part tinted and outlined."""
    inside = cv2.erode(occluded.astype(np.uint8), np.ones((3, 3), np.uint8))
    opacity = (occluded - 0.6 * inside)[..., None]
    return (face * (1 - opacity) + opacity * _HIGHLIGHT).round().astype(np.uint8)


def _contact_sheet(snapshots: Sequence[_Shown]) -> np.ndarray:
    """A column per face: the face, the prediction, and the truth where it is known."""
    labels = ["Face", "Overlay", "Predicted"]
    if snapshots[0].truth is not None:
        labels.append("Truth")
    step = _TILE + _GAP
    band_height = len(labels) * step + _CAPTION_HEIGHT
    bands = [snapshots[start : start + _COLUMNS] for start in range(0, len(snapshots), _COLUMNS)]
    width = max(_MIN_WIDTH, 2 * _MARGIN + _LABEL_WIDTH + len(bands[0]) * step - _GAP)
    sheet = Image.new("RGB", (width, _MARGIN + _TITLE_HEIGHT + len(bands) * band_height), _PAPER)
    draw = ImageDraw.Draw(sheet)
    _write(draw, (_MARGIN, _MARGIN + 10), "What the model finds covered", 24, _INK, "lm")
    for number, band in enumerate(bands):
        top = _MARGIN + _TITLE_HEIGHT + number * band_height
        for row, label in enumerate(labels):
            _write(draw, (_MARGIN, top + row * step + _TILE // 2), label, 18, _MUTED, "lm")
        for column, snapshot in enumerate(band):
            _draw_column(sheet, snapshot, _MARGIN + _LABEL_WIDTH + column * step, top)
    return np.array(sheet)


def _draw_column(sheet: Image.Image, snapshot: _Shown, left: int, top: int) -> None:
    face = resize(snapshot.face, _TILE)
    predicted = resize(_mask_image(snapshot.predicted), _TILE)
    tiles = [face, overlay(face, predicted < 128), predicted]
    figures = f"{snapshot.predicted.mean():.0%} covered"
    if snapshot.truth is not None:
        tiles.append(resize(_mask_image(snapshot.truth), _TILE))
        if (iou := pooled_iou(count_overlap([snapshot.predicted], [snapshot.truth]))) is not None:
            figures += f", IoU {iou:.2f}"
    for tile in tiles:
        _paste(sheet, tile, left, top)
        top += _TILE + _GAP
    draw, middle = ImageDraw.Draw(sheet), left + _TILE // 2
    _write(draw, (middle, top + 6), _shorten(snapshot.name, 14), 14, _INK, "mm")
    _write(draw, (middle, top + 24), figures, 13, _MUTED, "mm")


def _stage_sheet(
    snapshots: Sequence[_Shown], maps: Mapping[int, np.ndarray], masks: Mapping[int, np.ndarray]
) -> np.ndarray:
    """A row per face, with each stage's segmentation map and FM mask, from arrays (N, C, h, w).

    A tile shows the mean magnitude over the channels. Each column has one scale for all faces.
    """
    faces = [resize(each.face, _TILE) for each in snapshots]
    found = [resize(_mask_image(each.predicted), _TILE) < 128 for each in snapshots]
    columns = {"Face": (faces, ""), "Found covered": (list(map(overlay, faces, found)), "")}
    for title, stages in ("Map S", maps), ("FM mask M", masks):
        columns |= {f"{title}{stage}": _heat_maps(values) for stage, values in stages.items()}
    step, top = _TILE + _GAP, _MARGIN + _TITLE_HEIGHT + _CAPTION_HEIGHT
    size = (2 * _MARGIN + len(columns) * step - _GAP, top + len(faces) * step - _GAP + _MARGIN)
    sheet = Image.new("RGB", size, _PAPER)
    draw = ImageDraw.Draw(sheet)
    _write(draw, (_MARGIN, _MARGIN), "Inside the network, by stage", 24, _INK, "lm")
    legend = "Mean magnitude over the channels, from dark to bright within each column's range"
    _write(draw, (_MARGIN, _MARGIN + 28), legend, 15, _MUTED, "lm")
    for column, (title, (tiles, scale)) in enumerate(columns.items()):
        left = _MARGIN + column * step
        _write(draw, (left + _TILE // 2, top - 36), title, 18, _INK, "mm")
        _write(draw, (left + _TILE // 2, top - 15), scale, 13, _MUTED, "mm")
        for row, tile in enumerate(tiles):
            _paste(sheet, tile, left, top + row * step)
    return np.array(sheet)


def _heat_maps(values: np.ndarray) -> tuple[list[np.ndarray], str]:
    """A tile for each face, and the range of their colours."""
    magnitudes = np.abs(values).mean(1)
    low, high = magnitudes.min(), magnitudes.max()
    levels = np.round(255 * (magnitudes - low) / (high - low or 1)).astype(np.uint8)
    cells = (cv2.resize(each, (_TILE, _TILE), interpolation=cv2.INTER_NEAREST) for each in levels)
    tiles = [cv2.applyColorMap(each, cv2.COLORMAP_VIRIDIS)[..., ::-1] for each in cells]
    return tiles, f"{low:.3g} to {high:.3g}"


def _paste(sheet: Image.Image, tile: np.ndarray, left: int, top: int) -> None:
    sheet.paste(_EDGE, (left - 1, top - 1), _rounded(_TILE + 2))
    sheet.paste(Image.fromarray(tile), (left, top), _rounded(_TILE))


def _rounded(side: int) -> Image.Image:
    scale = 4  # Pillow does not smooth the edges of shapes.
    shape = Image.new("L", (side * scale, side * scale))
    corner = side * scale - 1
    ImageDraw.Draw(shape).rounded_rectangle((0, 0, corner, corner), _CORNER * scale, fill=255)
    return shape.reduce(scale)


def _shorten(name: str, size: int) -> str:
    """Keep the end, which tells files of one folder apart."""
    font, text = ImageFont.load_default(size), name
    while font.getlength(text) > _TILE:
        name = name[1:]
        text = f"...{name}"
    return text


def _write(
    draw: ImageDraw.ImageDraw, at: tuple[int, int], text: str, size: int, colour: str, anchor: str
) -> None:
    draw.text(at, text, fill=colour, font=ImageFont.load_default(size), anchor=anchor)
