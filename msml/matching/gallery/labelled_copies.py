"""Copies of photos with the names drawn on them."""

import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path, PurePosixPath

import numpy as np
from PIL import Image, ImageDraw, ImageFont, features

from msml.data.inputs import Inputs
from msml.errors import MSMLError
from msml.files import UnusedNames, check_outside, check_replaceable, read_text, write_file
from msml.images import check_own_pictures, write_image
from msml.matching.gallery.results import Match
from msml.terminal import printable

_MAKER = "msml-identify"
_KEY_FILE, _KEY_HEADING = "names.txt", f"The numbers in the pictures of {_MAKER}\n"
_KNOWN, _UNKNOWN, _REFUSED = "#1a7f4b", "#4a5568", "#b45309"
# Pillow's own font lacks most accented letters.
_FONTS = ("DejaVuSans.ttf", "NotoSans-Regular.ttf", "Arial Unicode.ttf", "arial.ttf")
_LEAST_FONT_SIZE = 11
_LONGEST_STEM_BYTES = 240


class LabelledCopies:
    """A folder for a copy of each input. Nothing in it is replaced but such copies.

    A name that the font cannot show is drawn as a number, which `names.txt` explains.
    """

    def __init__(self, folder: Path, inputs: Inputs, overwrite: bool = False) -> None:
        if folder.exists() and not folder.is_dir():
            raise MSMLError(f"{folder} is a file, and --output takes a folder.")
        unused = UnusedNames()
        self._paths = [folder / _copy_name(name, unused) for name in inputs.names]
        for path, original in zip(self._paths, inputs.paths, strict=True):
            check_outside(path, original)
        check_own_pictures(self._paths, _MAKER, overwrite)
        self.key, self._inputs, self._overwrite = folder / _KEY_FILE, inputs, overwrite
        self.numbers: dict[str, int] = {}
        with suppress(MSMLError):  # Earlier copies keep their meaning.
            if (key := read_text(self.key)).startswith(_KEY_HEADING):
                earlier = re.findall(r"(?m)^#\d+ (.+)$", key)
                self.numbers = {name: number for number, name in enumerate(earlier, 1)}

    def write(self, row: int, matches: Sequence[Match]) -> None:
        labels = [self._label(match) for match in matches]
        write_image(self._paths[row], _draw(self._inputs.image(row), matches, labels), _MAKER)

    def _label(self, match: Match) -> str:
        label = "too covered" if match.too_covered else "too poor" if match.too_poor else "unknown"
        if match.name:
            label = match.name if _can_draw(match.name) else f"#{self._number(match.name)}"
        if match.similarity is not None and not (match.too_covered or match.too_poor):
            label += f" {match.similarity:.2f}"
        return f"{label}\n({', '.join(match.covered_parts)})" if match.covered_parts else label

    def _number(self, name: str) -> int:
        if name not in self.numbers:
            self.numbers[name] = len(self.numbers) + 1
            check_replaceable(
                self.key, lambda f: read_text(f).startswith(_KEY_HEADING), self._overwrite
            )
            lines = (f"#{number} {printable(each)}\n" for each, number in self.numbers.items())
            write_file(self.key, _KEY_HEADING + "".join(lines))
        return self.numbers[name]


def _copy_name(name: str, unused: UnusedNames) -> str:
    path = PurePosixPath(name)
    stem, suffix = path.stem, path.suffix
    if suffix.lower() not in (".jpg", ".jpeg", ".png"):
        stem, suffix = path.name, ".jpg"
    while len(stem.encode("utf-8", "surrogateescape")) > _LONGEST_STEM_BYTES:
        stem = stem[:-1]
    return unused.claim(str(path.parent / stem)) + suffix


def _draw(photo: np.ndarray, matches: Sequence[Match], labels: Sequence[str]) -> np.ndarray:
    """A copy with a frame and a label on each face. A match without a box frames all of it."""
    canvas = Image.fromarray(photo)
    draw = ImageDraw.Draw(canvas)
    for match, text in reversed(list(zip(matches, labels, strict=True))):  # The largest on top.
        left, top, width, height = match.box or (0, 0, canvas.width - 1, canvas.height - 1)
        is_refused = match.too_covered or match.too_poor
        colour = _KNOWN if match.name else _REFUSED if is_refused else _UNKNOWN
        size = max(_LEAST_FONT_SIZE, round(width / 9))
        draw.rectangle((left, top, left + width, top + height), None, colour, max(2, size // 7))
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


@lru_cache(maxsize=1024)
def _can_draw(name: str) -> bool:
    """Whether the font has every letter, and Pillow can lay them out."""
    is_right_to_left = any(unicodedata.bidirectional(c) in ("R", "AL") for c in name)
    if is_right_to_left and not features.check("raqm"):
        return False
    missing, *letters = (bytes(_font(20).getmask(letter)) for letter in f"\U0010ffff{name}")
    return all(shape != missing or c.isspace() for c, shape in zip(name, letters, strict=True))


@lru_cache(maxsize=64)
def _font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    for name in _FONTS:
        try:
            return ImageFont.truetype(name, size)
        except OSError:
            continue
    return ImageFont.load_default(size)
