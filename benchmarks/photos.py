"""Photos to embeddings and to names, beside OpenCV's YuNet and SFace.

python -m benchmarks.photos PHOTOS SFACE DETECTOR [--count N]
"""

import argparse
import io
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from benchmarks import plain_photos
from benchmarks.timing import (
    Row,
    Target,
    at_least,
    computing,
    report,
    row,
    run_python,
    side_by_side,
)
from msml import Gallery
from msml.image_files import find_images
from msml.images import decode_image, encode_jpeg, read_image, resize, write_image
from msml.inference import Aligner, Embeddings, Recognizer

_PEER = "OpenCV's YuNet and SFace"
_FRAME, _SMALLEST_FACE = (1920, 1080), 80


def measure(photos: Path, sface: Path, detector: Path, count: int = 2000) -> Iterator[Row]:
    """`photos` are small portraits. They are used as they are, and set in larger frames."""
    portraits = [read_image(file) for file in find_images(photos)]
    jobs = [
        (len(portraits), None, at_least(1)),
        (count, None, at_least(1.3)),
        (len(portraits), (640, 480), None),
        (len(portraits) // 4, _FRAME, None),
    ]
    yield _decoding(portraits)
    for number, frame, target in jobs:
        with tempfile.TemporaryDirectory() as folder:
            for index, portrait in enumerate(islice(cycle(portraits), number)):
                write_image(Path(folder, f"{index:05}.jpg"), _framed(portrait, frame))
            yield _whole_command(Path(folder), sface, detector, target)
    yield from naming(portraits, sface, detector)


def _whole_command(folder: Path, sface: Path, detector: Path, target: Target | None) -> Row:
    files = find_images(folder)
    height, width = read_image(files[0]).shape[:2]
    ours = ["msml.cli.embed", sface, folder, "--detector", detector, "--skip-failed"]
    plain: list[object] = [plain_photos.__name__, sface, detector, folder]
    work = f"msml-embed on {len(files):,} photos of {width}×{height}, from start to exit"
    if (width, height) == _FRAME:
        ours += ["--smallest-face", _SMALLEST_FACE]
        plain.append(_SMALLEST_FACE)
        work += f", smallest face {_SMALLEST_FACE}"
    run = partial(run_python, "-m")
    commands: dict[str, Callable[[], object]] = {
        "ours": partial(run, *ours, "--device", "cpu", "--output", folder / "ours.npz"),
        "plain": partial(run, *plain),
    }
    seconds = computing(commands, repeats=5 if len(files) < 1000 else 1)
    result = row(work, _PEER, seconds["plain"] / seconds["ours"], target)
    return result | {"photos_per_second": len(files) / seconds["ours"]}


def naming(portraits: list[np.ndarray], sface: Path, detector: Path) -> list[Row]:
    """A door camera's frames, from pixels to names, among 20 people."""
    model = Recognizer.load(sface, device="cpu")
    aligner = Aligner(detector, "all", smallest_face=_SMALLEST_FACE)
    networks = plain_photos.load(sface, detector)
    rng = np.random.default_rng(0)
    enrolled = rng.standard_normal((20, model.embedding_size), np.float32)
    texture = rng.integers(256, size=(27, 48, 3), dtype=np.uint8)
    empty = cv2.resize(texture, _FRAME, interpolation=cv2.INTER_CUBIC)
    visitors = [empty.copy() for _ in portraits[1::20]]
    for frame, portrait in zip(visitors, portraits[1::20], strict=True):
        frame[300:620, 700:1020] = resize(portrait, 320)

    def plain(frames: list[np.ndarray]) -> list[object]:
        found = (plain_photos.embed_photo(frame, *networks, _SMALLEST_FACE) for frame in frames)
        return [(enrolled @ face).argmax() for face in found if face is not None]

    rows = []
    with tempfile.TemporaryDirectory() as folder, Gallery(Path(folder, "g.db"), model) as gallery:
        people = list(map(str, range(len(enrolled))))
        gallery.import_embeddings(
            Embeddings(enrolled, people=people, space=model.space, mirrored=True)
        )

        def ours(frames: list[np.ndarray]) -> list[object]:
            return [gallery.identify_photo(frame, aligner, threshold=0.363) for frame in frames]

        for what, frames in (("no face", [empty] * 3), ("one face", visitors)):
            in_bgr = [frame[..., ::-1].copy() for frame in frames]
            seconds = computing({"ours": partial(ours, frames), "plain": partial(plain, in_bgr)}, 9)
            work = f"A 1080p frame with {what} to names, smallest face {_SMALLEST_FACE}"
            result = row(work, _PEER, seconds["plain"] / seconds["ours"], at_least(3))
            rows.append(result | {"seconds_per_frame": seconds["ours"] / len(frames)})
    return rows


def _decoding(portraits: list[np.ndarray]) -> Row:
    """Why Pillow, which reads every other format, is not the only decoder."""
    faces = [encode_jpeg(resize(portrait, 112)) for portrait in portraits]
    seconds = side_by_side(
        {
            "ours": lambda: [decode_image(data) for data in faces],
            "Pillow": lambda: [np.asarray(Image.open(io.BytesIO(data))) for data in faces],
        }
    )
    return row("Decoding 112×112 JPEGs", "Pillow", seconds["Pillow"] / seconds["ours"], None)


def _framed(portrait: np.ndarray, frame: tuple[int, int] | None) -> np.ndarray:
    if frame is None:
        return portrait
    width, height = frame
    side = height * 2 // 3
    left, top = (width - side) // 2, (height - side) // 2
    margins = (top, height - side - top, left, width - side - left)
    return cv2.copyMakeBorder(resize(portrait, side), *margins, cv2.BORDER_REPLICATE)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("photos", "sface", "detector"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--count", type=int, default=2000)
    report(measure(**vars(parser.parse_args())))


if __name__ == "__main__":
    main()
