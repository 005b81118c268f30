"""Naming the faces in many images, and drawing the names on copies."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from msml.data.inputs import Inputs
from msml.errors import MSMLError
from msml.images import write_image
from msml.inference.photos.aligner import Aligner
from msml.matching.gallery import Gallery
from msml.matching.reading import read_faces
from msml.matching.results import Match
from msml.progress import track

_IMAGES_PER_SEARCH = 256
_KNOWN, _UNKNOWN, _TOO_COVERED = "#1a7f4b", "#4a5568", "#b45309"
# Pillow's own font lacks most accented letters.
_FONTS = ("DejaVuSans.ttf", "NotoSans-Regular.ttf", "Arial Unicode.ttf", "arial.ttf")
_LEAST_FONT_SIZE = 11


def identify_inputs(
    gallery: Gallery,
    inputs: Inputs,
    aligner: Aligner | None = None,
    threshold: float | None = None,
    output: Path | None = None,
) -> Iterator[list[Match] | MSMLError]:
    """For each image its faces' matches, or why it has none. `output` gets labelled copies."""
    gallery.identify([], threshold)  # A missing threshold shows before the long part.
    rows, size = range(len(inputs)), gallery.model.face_size
    found = read_faces(rows, inputs.image, inputs.paths.__getitem__, aligner, size)
    numbered = enumerate(track(found, "Identifying", len(rows)))
    while batch := list(islice(numbered, _IMAGES_PER_SEARCH)):
        crops = [face.image for _, faces in batch if isinstance(faces, list) for face in faces]
        matches = iter(gallery.identify(crops, threshold))
        for row, faces in batch:
            if isinstance(faces, MSMLError):
                yield faces
                continue
            named = [replace(next(matches), box=face.box) for face in faces]
            if output is not None:
                name = inputs.names[row]
                suffix = "" if name.lower().endswith((".jpg", ".jpeg", ".png")) else ".jpg"
                write_image(output / (name + suffix), draw_matches(inputs.image(row), named))
            yield named


def check_output_folder(output: Path, sources: Sequence[Path]) -> None:
    """Refuse a folder in which the copies could replace the photos, or later be taken for them."""
    if output.exists() and not output.is_dir():
        raise MSMLError(f"{output} is a file, and --output takes a folder.")
    target = output.resolve()
    for source in map(Path.resolve, sources):
        if target.is_relative_to(source) or (source.is_relative_to(target) and source.is_dir()):
            raise MSMLError(f"{output} overlaps the input {source}. Choose a folder apart from it.")
        if source.parent == target:
            raise MSMLError(f"The copy in {output} would replace {source}. Choose another folder.")


def draw_matches(photo: np.ndarray, matches: Sequence[Match]) -> np.ndarray:
    """A copy with a frame and a label on each face. A match without a box frames all of it."""
    canvas = Image.fromarray(photo)
    draw = ImageDraw.Draw(canvas)
    for match in reversed(matches):  # The largest face's label on top.
        left, top, width, height = match.box or (0, 0, canvas.width - 1, canvas.height - 1)
        colour = _KNOWN if match.name else _TOO_COVERED if match.too_covered else _UNKNOWN
        size = max(_LEAST_FONT_SIZE, round(width / 9))
        draw.rectangle((left, top, left + width, top + height), None, colour, max(2, size // 7))
        text = _label(match)
        room = 0.94 * canvas.width / draw.multiline_textbbox((0, 0), text, _font(size))[2]
        size = max(1, int(size * min(room, 1)))
        font, pad = _font(size), size // 4
        _, _, across, down = draw.multiline_textbbox((0, 0), text, font, spacing=1)
        across, down = across + 2 * pad, down + 2 * pad
        x = max(0, min(left, canvas.width - across))
        y = max(0, min(top + height, canvas.height - down))
        draw.rectangle((x, y, x + across, y + down), colour)
        draw.multiline_text((x + pad, y + pad), text, "white", font, spacing=1)
    return np.asarray(canvas)


def _label(match: Match) -> str:
    label = match.name or ("too covered" if match.too_covered else "unknown")
    if match.similarity is not None:
        label += f" {match.similarity:.2f}"
    return f"{label}\n({', '.join(match.covered_parts)})" if match.covered_parts else label


@lru_cache(maxsize=64)
def _font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    for name in _FONTS:
        try:
            return ImageFont.truetype(name, size)
        except OSError:
            continue
    return ImageFont.load_default(size)
