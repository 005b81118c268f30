"""Finding faces and their five landmarks, with OpenCV's YuNet."""

import hashlib
import http.client
import logging
import os
import urllib.request
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from msml.errors import MSMLError
from msml.files import atomic_path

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


class FaceDetector:
    """YuNet, from `model` or else from the user's cache, which is filled on first use."""

    def __init__(self, model: str | Path | None = None) -> None:
        path = Path(model) if model else _cached_model()
        # OpenCV 5 warns, for every detector, about a device setting that we never made.
        opencv_log: Any = getattr(cv2.utils, "logging", cv2)
        log_level = opencv_log.setLogLevel(0)
        try:
            # From memory, since OpenCV cannot open every path on Windows.
            weights = np.frombuffer(path.read_bytes(), np.uint8)
            self._network = cv2.FaceDetectorYN.create(
                "onnx", weights, np.empty(0, np.uint8), (_STRIDE, _STRIDE), _MIN_SCORE
            )
            self._detect(np.zeros((2 * _STRIDE, 2 * _STRIDE, 3), np.uint8), 1)
        except OSError as error:
            raise MSMLError(f"Cannot read the face detector {path}: {error.strerror}.") from None
        except cv2.error:
            raise MSMLError(f"{path} is no YuNet face detector. Use {_URL}") from None
        finally:
            opencv_log.setLogLevel(log_level)

    def find(self, photo: np.ndarray) -> np.ndarray:
        """The (x, y) landmarks of each face in an RGB photo, (faces, 5, 2), largest face first."""
        scales = (min(1, side / max(photo.shape[:2])) for side in _LONGEST_SIDES)
        for scale in dict.fromkeys(scales):
            landmarks = self._detect(photo, scale)
            if len(landmarks):
                landmarks[0] = self._refine(photo, landmarks[0], scale)
                break
        return landmarks

    def _refine(self, photo: np.ndarray, landmarks: np.ndarray, scale: float) -> np.ndarray:
        """Look again at the scale that suits this face: on large ones the points drift."""
        span = np.ptp(landmarks, axis=0).max()
        if scale * span < 1.5 * _BEST_LANDMARK_SPAN:
            return landmarks
        again = self._detect(photo, _BEST_LANDMARK_SPAN / span)
        return next((face for face in again if abs(face - landmarks).mean() < span / 2), landmarks)

    def _detect(self, photo: np.ndarray, scale: float) -> np.ndarray:
        full_size = np.array(photo.shape[1::-1])
        width, height = np.maximum(1, np.round(full_size * scale)).astype(int).tolist()
        view = cv2.resize(photo, (width, height), interpolation=cv2.INTER_AREA)
        self._network.setInputSize((width, height))
        _, faces = self._network.detect(cv2.cvtColor(view, cv2.COLOR_RGB2BGR))
        if faces is None:
            return np.empty((0, 5, 2))
        faces = faces[np.argsort(-faces[:, 2] * faces[:, 3], kind="stable")]
        return (faces[:, 4:14].reshape(-1, 5, 2) + 0.5) * full_size / (width, height) - 0.5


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
