"""Pictures of predicted masks: overlays, a labelled contact sheet, and a sheet by stage."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from msml.images import resize
from msml.metrics.overlap import count_overlap, pooled_iou

_TILE, _GAP, _MARGIN, _CORNER = 140, 10, 28, 10
_TITLE_HEIGHT, _LABEL_WIDTH, _CAPTION_HEIGHT = 48, 108, 56
_COLUMNS, _MIN_WIDTH = 8, 480
_PAPER, _INK, _MUTED, _EDGE = "#f6f7f9", "#1b2430", "#5f6b7a", "#d3d8e0"
_HIGHLIGHT = (255, 45, 120)


@dataclass(frozen=True)
class Snapshot:
    """A face, with masks that are true where it is covered."""

    name: str
    face: np.ndarray
    predicted: np.ndarray
    truth: np.ndarray | None


def mask_image(covered: np.ndarray) -> np.ndarray:
    """Black where covered and white where visible, as in `mask.rec`."""
    return np.where(covered, 0, 255).astype(np.uint8)


def overlay(face: np.ndarray, covered: np.ndarray) -> np.ndarray:
    """The face with its covered part tinted and outlined."""
    inside = cv2.erode(covered.astype(np.uint8), np.ones((3, 3), np.uint8))
    opacity = (covered - 0.6 * inside)[..., None]
    return (face * (1 - opacity) + opacity * _HIGHLIGHT).round().astype(np.uint8)


def contact_sheet(snapshots: Sequence[Snapshot]) -> np.ndarray:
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


def _draw_column(sheet: Image.Image, snapshot: Snapshot, left: int, top: int) -> None:
    face = resize(snapshot.face, _TILE)
    predicted = resize(mask_image(snapshot.predicted), _TILE)
    tiles = [face, overlay(face, predicted < 128), predicted]
    figures = f"{snapshot.predicted.mean():.0%} covered"
    if snapshot.truth is not None:
        tiles.append(resize(mask_image(snapshot.truth), _TILE))
        if (iou := pooled_iou(count_overlap([snapshot.predicted], [snapshot.truth]))) is not None:
            figures += f", IoU {iou:.2f}"
    for tile in tiles:
        _paste(sheet, tile, left, top)
        top += _TILE + _GAP
    draw, middle = ImageDraw.Draw(sheet), left + _TILE // 2
    _write(draw, (middle, top + 6), _shorten(snapshot.name, 14), 14, _INK, "mm")
    _write(draw, (middle, top + 24), figures, 13, _MUTED, "mm")


def stage_sheet(
    snapshots: Sequence[Snapshot], maps: Mapping[int, np.ndarray], masks: Mapping[int, np.ndarray]
) -> np.ndarray:
    """A row per face, with each stage's segmentation map and FM mask, from arrays (N, C, h, w).

    A tile shows the mean magnitude over the channels. Each column has one scale for all faces.
    """
    faces = [resize(each.face, _TILE) for each in snapshots]
    found = [resize(mask_image(each.predicted), _TILE) < 128 for each in snapshots]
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
