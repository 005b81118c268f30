"""The peer of `benchmarks.photos`: OpenCV alone, used the usual way, on two threads.

python -m benchmarks.plain_photos SFACE DETECTOR FOLDER
"""

import sys
from pathlib import Path
from typing import Any

import cv2
import numpy as np


def load(sface: Path, detector: Path) -> tuple[Any, Any]:
    return (
        cv2.FaceDetectorYN.create(str(detector), "", (320, 320), 0.6),
        cv2.FaceRecognizerSF.create(str(sface), ""),
    )


def embed_photo(photo: Any, detector: Any, recognizer: Any) -> np.ndarray | None:
    detector.setInputSize(photo.shape[1::-1])
    _, faces = detector.detect(photo)
    if faces is None:
        return None
    largest = max(faces, key=lambda face: face[2] * face[3])
    return recognizer.feature(recognizer.alignCrop(photo, largest)).ravel().copy()


def embed(folder: Path, detector: Any, recognizer: Any) -> np.ndarray:
    photos = (cv2.imread(str(file)) for file in sorted(folder.glob("*.jpg")))
    rows = (embed_photo(photo, detector, recognizer) for photo in photos)
    return np.array([row for row in rows if row is not None])


if __name__ == "__main__":
    cv2.setNumThreads(2)
    sface_file, detector_file, photos = map(Path, sys.argv[1:])
    np.save(photos / "plain.npy", embed(photos, *load(sface_file, detector_file)))
