"""Photos to embeddings on two cores, beside a plain loop of OpenCV's YuNet and SFace.

python -m benchmarks.photos PHOTOS SFACE DETECTOR [--count N]
"""

import argparse
import io
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from benchmarks import plain_photos
from benchmarks.timing import Row, on_threads, row, side_by_side
from msml.data.inputs import open_inputs
from msml.images import decode_image, encode_jpeg, find_images, read_image, resize, write_image
from msml.inference import Aligner, Recognizer, embed_inputs

_CORES = 2
_PEER = "a plain loop of YuNet and SFace"
_TARGET = "at least 1.5"


def measure(photos: Path, sface: Path, detector: Path, count: int = 400) -> list[Row]:
    """`photos` are small portraits. They are used as they are, and set in larger frames."""
    portraits = [read_image(file) for file in find_images(photos)]
    rows = [_decoding(portraits)]
    with _two_cores():
        for frame in (None, (640, 480), (1920, 1080)):
            # The plain loop searches every pixel, so fewer large photos take as long.
            number = count // 8 if frame == (1920, 1080) else count
            with tempfile.TemporaryDirectory() as folder:
                for index, portrait in enumerate(islice(cycle(portraits), number)):
                    write_image(Path(folder, f"{index:05}.jpg"), _framed(portrait, frame))
                rows += _embedding(Path(folder), sface, detector)
    return rows


def _embedding(folder: Path, sface: Path, detector: Path) -> list[Row]:
    files = find_images(folder)
    height, width = read_image(files[0]).shape[:2]
    work = f"{len(files)} photos of {width}×{height} to embeddings"
    model, aligner = Recognizer.load(sface, device="cpu"), Aligner(detector)
    networks = plain_photos.load(sface, detector)
    loaded: dict[str, Callable[[], object]] = {
        "ours": lambda: embed_inputs(model, open_inputs([folder]), aligner=aligner, skipped={}),
        "plain": partial(plain_photos.embed, folder, *networks),
    }
    ours = ["msml.cli.embed", sface, folder, "--align", "--detector", detector, "--skip-failed"]
    commands: dict[str, Callable[[], object]] = {
        "ours": partial(_run, *ours, "--device", "cpu", "--output", folder / "ours.npz"),
        "plain": partial(_run, plain_photos.__name__, sface, detector, folder),
    }
    rows = []
    for how, contenders in (("models loaded", loaded), ("the whole command", commands)):
        seconds = side_by_side(contenders, repeats=3)
        result = row(f"{work}, {how}", _PEER, seconds["plain"] / seconds["ours"], _TARGET)
        rows.append(result | {"photos_per_second": len(files) / seconds["ours"]})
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


def _run(*arguments: object) -> None:
    environment = os.environ | {"OMP_NUM_THREADS": str(_CORES)}
    command = [sys.executable, "-m", *map(str, arguments)]
    subprocess.run(command, check=True, capture_output=True, env=environment)


@contextmanager
def _two_cores() -> Iterator[None]:
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(cores)[:_CORES])
    try:
        with on_threads(_CORES):
            yield
    finally:
        os.sched_setaffinity(0, cores)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("photos", "sface", "detector"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--count", type=int, default=400)
    for result in measure(**vars(parser.parse_args())):
        print(f"{result['work']}: {result['ratio']} times as fast as {result['beside']}")


if __name__ == "__main__":
    main()
