"""Finding faces and their five landmarks, with OpenCV's YuNet."""

import hashlib
import http.client
import logging
import os
import threading
import urllib.request
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from msml.errors import MSMLError
from msml.files import atomic_path
from msml.images import Picture, as_rgb

logger = logging.getLogger(__name__)

_FILE = "face_detection_yunet_2023mar.onnx"
_URL = f"https://github.com/opencv/opencv_zoo/raw/main/models/face_detection_yunet/{_FILE}"
_SHA256 = "8f2383e4dd3cfbb4553ea8718107fc0423210dc964f9f4280604804ed2552fa4"
_MAX_DOWNLOAD_BYTES = 1 << 20
_TIMEOUT_SECONDS = 30
_MIN_SCORE = 0.6  # OpenCV's default, 0.9, misses many faces in masks.
# YuNet knows faces of about 10 to 300 pixels. If the first view shows none, the second finds a
# close-up and the third a distant face.
_LONGEST_SIDES = (640, 256, 1600)
_BEST_LANDMARK_SPAN = 48
_STRIDE = 32


@dataclass(frozen=True, eq=False)
class Detection:
    """One face, in pixels from the top left of the upright photo."""

    box: tuple[float, float, float, float]
    """Left, top, width and height."""
    score: float
    points: np.ndarray
    """(5, 2), in the template's order."""

    @property
    def centre(self) -> np.ndarray:
        return np.add(self.box[:2], np.divide(self.box[2:], 2))


class FaceDetector:
    """YuNet, from `model` or else from the user's cache. Threads may share one."""

    def __init__(self, model: str | Path | None = None) -> None:
        self._path = path = Path(model) if model else _cached_model()
        self._lock = threading.Lock()
        # OpenCV 5 warns, for every detector, about a device setting that we never made.
        opencv_log: Any = getattr(cv2.utils, "logging", cv2)
        log_level = opencv_log.setLogLevel(0)
        try:
            # From memory, since OpenCV cannot open every path on Windows.
            weights = np.frombuffer(path.read_bytes(), np.uint8)
            self._network = cv2.FaceDetectorYN.create(
                "onnx", weights, np.empty(0, np.uint8), (_STRIDE, _STRIDE), _MIN_SCORE
            )
            self.scan(np.zeros((2 * _STRIDE, 2 * _STRIDE, 3), np.uint8), 1)
        except OSError as error:
            raise MSMLError(f"Cannot read the face detector {path}: {error.strerror}.") from None
        except cv2.error:
            raise MSMLError(f"{path} is no YuNet face detector. Use {_URL}") from None
        finally:
            opencv_log.setLogLevel(log_level)

    @classmethod
    def at_hand(cls) -> "FaceDetector | None":
        """The cached detector, or None where it would have to be downloaded."""
        path = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "msml" / _FILE
        return cls(path) if path.is_file() and _is_genuine(path.read_bytes()) else None

    def detect(self, photo: Picture) -> list[Detection]:
        """Every face in a photo, the largest first."""
        photo = as_rgb(photo)
        scales = (min(1, side / max(photo.shape[:2])) for side in _LONGEST_SIDES)
        for scale in dict.fromkeys(scales):
            if faces := self.scan(photo, scale):
                break
        return [self._refine(photo, face, scale) for face in faces]

    def find(self, photo: Picture) -> np.ndarray:
        """Only the points of `detect`, as (faces, 5, 2)."""
        return np.array([face.points for face in self.detect(photo)]).reshape(-1, 5, 2)

    def _refine(self, photo: np.ndarray, face: Detection, scale: float) -> Detection:
        span = np.ptp(face.points, axis=0).max()
        if scale * span < 1.5 * _BEST_LANDMARK_SPAN:
            return face
        again = self.scan(photo, _BEST_LANDMARK_SPAN / span)
        return next((f for f in again if abs(f.points - face.points).mean() < span / 2), face)

    def scan(self, photo: np.ndarray, scale: float) -> list[Detection]:
        full_size = np.array(photo.shape[1::-1])
        width, height = np.maximum(1, np.round(full_size * scale)).astype(int).tolist()
        view = cv2.resize(photo, (width, height), interpolation=cv2.INTER_AREA)
        with self._lock:
            self._network.setInputSize((width, height))
            _, faces = self._network.detect(cv2.cvtColor(view, cv2.COLOR_RGB2BGR))
        if faces is None:
            return []
        zoom = full_size / (width, height)
        return [
            Detection(
                tuple((face[:4] * np.tile(zoom, 2)).tolist()),
                float(face[14]),
                (face[4:14].reshape(5, 2) + 0.5) * zoom - 0.5,
            )
            for face in faces[np.argsort(-faces[:, 2] * faces[:, 3], kind="stable")]
        ]


def _cached_model() -> Path:
    path = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "msml" / _FILE
    if not (path.is_file() and _is_genuine(path.read_bytes())):
        logger.info("Downloading the face detector to %s", path)
        model = _download()
        with atomic_path(path) as partial:
            partial.write_bytes(model)
    return path


def _download() -> bytes:
    way_out = f"Fetch {_URL} yourself, and pass it with --detector FILE."
    try:
        with urllib.request.urlopen(_URL, timeout=_TIMEOUT_SECONDS) as response:
            model = response.read(_MAX_DOWNLOAD_BYTES)
    except (OSError, http.client.HTTPException) as error:
        raise MSMLError(f"Cannot download the face detector ({error}). {way_out}") from None
    if not _is_genuine(model):
        raise MSMLError(f"The downloaded face detector has the wrong SHA-256. {way_out}")
    return model


def _is_genuine(model: bytes) -> bool:
    return hashlib.sha256(model).hexdigest() == _SHA256
