"""OpenCV's YuNet: its file, and one pass of it over one view."""

import hashlib
import os
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path

import cv2
import numpy as np

from msml.errors import MSMLError
from msml.hub import HubName, fetch
from msml.inference.photos.views import View
from msml.inference.photos.yunet_passes import LOWEST_SCORE as LOWEST_SCORE
from msml.inference.photos.yunet_passes import STRIDE, OnnxRuntimePass, OpenCvPass
from msml.parallel import is_worker

MIN_SCORE = 0.6  # OpenCV's default, 0.9, misses many faces in masks.
_FILE = "face_detection_yunet_2023mar.onnx"
_ON_THE_HUB = HubName(
    "opencv/face_detection_yunet", _FILE, "3cc26e7f1014a5ee5d74a42acee58bafc9d0a310"
)
_SHA256 = "8f2383e4dd3cfbb4553ea8718107fc0423210dc964f9f4280604804ed2552fa4"
_MOST_THREADS = 4
_LARGEST_ON_ONE_THREAD = 256


class NoDetectorError(MSMLError):
    """The face detector is needed, and is neither given, cached nor to be downloaded."""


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
    def __init__(self, path: Path) -> None:
        try:
            # From memory, since OpenCV cannot open every path on Windows.
            self._content = path.read_bytes()
            # Other releases of YuNet are left to OpenCV, which knows their outputs.
            self._in_opencv = None if _is_genuine(path) else OpenCvPass(self._content)
            if self._in_opencv:
                self.scan(View(np.zeros((2 * STRIDE, 2 * STRIDE, 3), np.uint8), np.eye(3)))
        except OSError as error:
            raise MSMLError(f"Cannot read the face detector {path}: {error.strerror}.") from None
        except cv2.error:
            raise MSMLError(f"{path} is no YuNet face detector. Use {_FILE}.") from None
        self._in_onnxruntime = cache(partial(OnnxRuntimePass, self._content))
        if not self._in_opencv:
            self._in_onnxruntime(1)  # Or each of several threads would make its own.

    def scan(self, view: View) -> list[Detection]:
        """Whatever may be a face, the surest first."""
        pixels, (height, width) = view.pixels, view.pixels.shape[:2]
        if min(height, width) < 2 * STRIDE:
            # Both pad to the stride too, but OpenCV gives nonsense for a view of a single stride.
            padding = (0, max(0, 2 * STRIDE - height), 0, max(0, 2 * STRIDE - width))
            pixels = cv2.copyMakeBorder(pixels, *padding, cv2.BORDER_CONSTANT)
        is_alone = is_worker() or max(height, width) <= _LARGEST_ON_ONE_THREAD
        threads = 1 if is_alone else min(cv2.getNumThreads(), _MOST_THREADS)
        rows = (self._in_opencv or self._in_onnxruntime(threads))(pixels)
        faces = (_detection(row, view) for row in rows if min(row[2:4]) >= 1)
        return sorted(faces, key=lambda face: -face.score)


def _detection(row: np.ndarray, view: View) -> Detection:
    corners = view.in_photo(np.array([row[:2], row[:2] + row[2:4]]) - 0.5) + 0.5
    (left, top), (right, bottom) = np.sort(corners, axis=0).tolist()
    points = view.in_photo(row[4:14].reshape(5, 2))
    return Detection((left, top, right - left, bottom - top), float(row[14]), points)


def cached_model() -> Path | None:
    """The model's file, if it is in our own cache or the hub's. This never goes online."""
    if _is_genuine(own := _own_copy()):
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
        raise NoDetectorError(
            f"Photos need the face detector. Get {_FILE} from https://huggingface.co/"
            f"{_ON_THE_HUB.repository}, and put it in {_own_copy().parent} or give it as "
            f"--detector FILE. {str(error).splitlines()[0]}"
        ) from error
    if not _is_genuine(path):
        raise NoDetectorError(
            f"The face detector {path.resolve()} has the wrong SHA-256. Delete it to have it "
            "downloaded again, or pass a sound copy with --detector FILE."
        )
    return path


def _own_copy() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "msml", _FILE)


def _is_genuine(path: Path) -> bool:
    try:
        return hashlib.sha256(path.read_bytes()).hexdigest() == _SHA256
    except OSError:
        return False
