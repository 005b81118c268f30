"""The peer of `benchmarks.photos`: OpenCV alone, used the usual way.

python -m benchmarks.plain_photos SFACE DETECTOR FOLDER [SMALLEST_FACE]
"""

import sys
from pathlib import Path
from typing import Any

import cv2
import numpy as np

_WIDTH_IN_VIEW = 32  # YuNet finds faces in masks from this width up.


def load(sface: Path, detector: Path) -> tuple[Any, Any]:
    return (
        cv2.FaceDetectorYN.create(str(detector), "", (320, 320), 0.6),
        cv2.FaceRecognizerSF.create(str(sface), ""),
    )


def embed_photo(
    photo: Any, detector: Any, recognizer: Any, smallest_face: int | None = None
) -> np.ndarray | None:
    """With `smallest_face`, the photo is searched at the same size as MSML searches it."""
    zoom = min(1, _WIDTH_IN_VIEW / (smallest_face or 1))
    view = photo if zoom == 1 else cv2.resize(photo, None, fx=zoom, fy=zoom)
    detector.setInputSize(view.shape[1::-1])
    _, faces = detector.detect(view)
    if faces is None:
        return None
    largest = max(faces, key=lambda face: face[2] * face[3]) / zoom
    return recognizer.feature(recognizer.alignCrop(photo, largest)).ravel().copy()


def embed(
    folder: Path, detector: Any, recognizer: Any, smallest_face: int | None = None
) -> np.ndarray:
    photos = (cv2.imread(str(file)) for file in sorted(folder.glob("*.jpg")))
    rows = (embed_photo(photo, detector, recognizer, smallest_face) for photo in photos)
    return np.array([row for row in rows if row is not None])


if __name__ == "__main__":
    sface_file, detector_file, photos = map(Path, sys.argv[1:4])
    smallest = int(sys.argv[4]) if sys.argv[4:] else None
    np.save(photos / "plain.npy", embed(photos, *load(sface_file, detector_file), smallest))
