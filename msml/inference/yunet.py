"""OpenCV's YuNet: its file, and one pass of it over one view."""

import hashlib
import os
import threading
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

import cv2
import numpy as np

from msml.errors import MSMLError
from msml.hub import HubName, fetch
from msml.inference.views import View

_FILE = "face_detection_yunet_2023mar.onnx"
_ON_THE_HUB = HubName(
    "opencv/face_detection_yunet", _FILE, "3cc26e7f1014a5ee5d74a42acee58bafc9d0a310"
)
_SHA256 = "8f2383e4dd3cfbb4553ea8718107fc0423210dc964f9f4280604804ed2552fa4"
_LOWEST_SCORE = 0.3  # No face yet, but worth a closer look.
_STRIDE = 32
_CREATING = threading.Lock()


@dataclass(frozen=True, eq=False)
class Detection:
    """One face, in pixels from the top left of the photo as a viewer shows it."""

    box: tuple[float, float, float, float]
    """Left, top, width and height. It may reach beyond the photo."""
    score: float
    """From 0 to 1."""
    points: np.ndarray
    """(5, 2), in the template's order."""
    turned: int = field(default=0, kw_only=True)
    """0, 90, 180 or 270: the degrees anticlockwise that bring the face upright."""
    doubtful: bool = field(default=False, kw_only=True)
    """Whether it looks nearly as much like a face another way up."""

    @property
    def centre(self) -> np.ndarray:
        left, top, width, height = self.box
        return np.array([left + width / 2, top + height / 2])

    @property
    def size(self) -> float:
        """The side of a square with the box's area."""
        return (self.box[2] * self.box[3]) ** 0.5


class YuNet:
    """OpenCV's network serves one thread at a time, so each pass borrows an idle copy."""

    def __init__(self, path: Path) -> None:
        self._idle: dict[tuple[int, int] | None, SimpleQueue[Any]] = defaultdict(SimpleQueue)
        try:
            # From memory, since OpenCV cannot open every path on Windows.
            self._weights = np.frombuffer(path.read_bytes(), np.uint8)
            self.scan(View(np.zeros((2 * _STRIDE, 2 * _STRIDE, 3), np.uint8), np.eye(3)))
        except OSError as error:
            raise MSMLError(f"Cannot read the face detector {path}: {error.strerror}.") from None
        except cv2.error:
            raise MSMLError(f"{path} is no YuNet face detector. Use {_FILE}.") from None

    def scan(self, view: View, fixed_size: bool = False) -> list[Detection]:
        """Whatever may be a face, the surest first.

        A change of size costs as much as a small pass, so a `fixed_size` gets copies of its own.
        """
        height, width = view.pixels.shape[:2]
        idle = self._idle[(width, height) if fixed_size else None]
        try:
            network = idle.get_nowait()
        except Empty:
            network = self._new_network()
        # OpenCV pads to the stride too, but gives nonsense for a view of a single stride.
        padding = (0, max(0, 2 * _STRIDE - height), 0, max(0, 2 * _STRIDE - width))
        pixels = cv2.copyMakeBorder(view.pixels, *padding, cv2.BORDER_CONSTANT)
        network.setInputSize(pixels.shape[1::-1])
        _, rows = network.detect(cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR))
        idle.put(network)
        rows = [] if rows is None else [row for row in rows if min(row[2:4]) >= 1]
        return sorted((_detection(row, view) for row in rows), key=lambda face: -face.score)

    def _new_network(self) -> Any:
        # OpenCV 5 warns, for every network, about a device setting that we never made.
        opencv_log: Any = getattr(cv2.utils, "logging", cv2)
        with _CREATING:
            log_level = opencv_log.setLogLevel(0)
            try:
                return cv2.FaceDetectorYN.create(
                    "onnx", self._weights, np.empty(0, np.uint8), (_STRIDE, _STRIDE), _LOWEST_SCORE
                )
            finally:
                opencv_log.setLogLevel(log_level)


def _detection(row: np.ndarray, view: View) -> Detection:
    corners = view.in_photo(np.array([row[:2], row[:2] + row[2:4]]) - 0.5) + 0.5
    (left, top), (right, bottom) = np.sort(corners, axis=0).tolist()
    points = view.in_photo(row[4:14].reshape(5, 2))
    return Detection((left, top, right - left, bottom - top), float(row[14]), points)


def cached_model() -> Path | None:
    """The model's file, if it is in our own cache or the hub's. This never goes online."""
    own = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "msml", _FILE)
    if _is_genuine(own):
        return own
    from huggingface_hub import try_to_load_from_cache

    for revision in (_ON_THE_HUB.revision, "main"):
        found = try_to_load_from_cache(_ON_THE_HUB.repository, _FILE, revision=revision)
        if isinstance(found, str) and _is_genuine(Path(found)):
            return Path(found)
    return None


def fetch_model() -> Path:
    """The model's file, downloaded unless it is cached."""
    try:
        path = cached_model() or fetch(_ON_THE_HUB)
    except MSMLError as error:
        raise MSMLError(f"{error} For the face detector, that is --detector FILE.") from error
    if not _is_genuine(path):
        raise MSMLError(
            f"The face detector {path.resolve()} has the wrong SHA-256. Delete it to have it "
            "downloaded again, or pass a sound copy with --detector FILE."
        )
    return path


def _is_genuine(path: Path) -> bool:
    try:
        return hashlib.sha256(path.read_bytes()).hexdigest() == _SHA256
    except OSError:
        return False
