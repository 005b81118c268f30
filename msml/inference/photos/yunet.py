"""OpenCV's YuNet face detector: its file, and one pass of it over one view of a photo."""

import hashlib
import itertools
import os
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

import cv2
import numpy as np

from msml.errors import MSMLError
from msml.hub import HubName, fetch
from msml.parallel import is_worker

# Shrunk, cut and turned views of a photo, which know the way back to its pixels.

_TILE_OVERLAP = 128


class View(NamedTuple):
    pixels: np.ndarray
    to_photo: np.ndarray
    """A 3×3 matrix for (x, y, 1), where whole numbers are the middles of pixels."""

    @property
    def zoom(self) -> float:
        return 1 / float(np.hypot(*self.to_photo[0, :2]))

    def in_photo(self, points: np.ndarray) -> np.ndarray:
        return points @ self.to_photo[:2, :2].T + self.to_photo[:2, 2]

    def turned(self, quarters: int) -> "View":
        """Turned anticlockwise."""
        pixels, to_photo = self
        for _ in range(quarters):
            to_photo = to_photo @ [[0, -1, pixels.shape[1] - 1], [1, 0, 0], [0, 0, 1]]
            pixels = cv2.rotate(pixels, cv2.ROTATE_90_COUNTERCLOCKWISE)
        return View(pixels, to_photo)

    def shrunk(self, longest_side: int) -> "View":
        pixels, to_self = whole_view(self.pixels, longest_side)
        return View(pixels, self.to_photo @ to_self)

    def tiles(self, side: int) -> Iterator["View"]:
        """Overlapping parts of at most `side` pixels; only the view itself if it is that small."""
        height, width = self.pixels.shape[:2]
        for top, left in itertools.product(_starts(height, side), _starts(width, side)):
            pixels = self.pixels[top : top + side, left : left + side]
            yield View(pixels, self.to_photo @ [[1, 0, left], [0, 1, top], [0, 0, 1]])


def whole_view(photo: np.ndarray, longest_side: int) -> View:
    """The photo, shrunk or enlarged."""
    zoom = longest_side / max(photo.shape[:2])
    width, height = (max(1, round(side * zoom)) for side in photo.shape[1::-1])
    return _resized(photo, width, height)


def close_view(photo: np.ndarray, centre: np.ndarray, reach: float, side: int) -> View:
    """A square of `side` pixels that shows `reach` of the photo's. Beyond the photo it is black."""
    zoom, size = side / reach, np.array(photo.shape[1::-1])
    corner = centre - reach / 2
    left, top = np.clip(corner, 0, size - 1).astype(int).tolist()
    right, bottom = np.clip(corner + reach + 2, 1, size).astype(int).tolist()
    part = photo[top:bottom, left:right]
    # A warp reads only four pixels for each that it writes, so it must not shrink by much.
    part, to_part = whole_view(part, round(max(part.shape[:2]) * (zoom if zoom < 0.7 else 1)))
    to_part[:2, 2] += left, top
    to_photo = np.array([[1 / zoom, 0, corner[0]], [0, 1 / zoom, corner[1]], [0, 0, 1]])
    matrix = np.linalg.solve(to_photo, to_part)[:2]
    return View(cv2.warpAffine(part, matrix, (side, side)), to_photo)


def _starts(length: int, side: int) -> range:
    return range(0, max(1, length - _TILE_OVERLAP), side - _TILE_OVERLAP)


def _resized(image: np.ndarray, width: int, height: int) -> View:
    halvings = 0
    while image.shape[0] >= 2 * height and image.shape[1] >= 2 * width:
        # Exact halving is several times faster than any other ratio.
        even = image[: image.shape[0] // 2 * 2, : image.shape[1] // 2 * 2]
        image = cv2.resize(even, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
        halvings += 1
    across, down = image.shape[1] / width * 2**halvings, image.shape[0] / height * 2**halvings
    if image.shape[:2] != (height, width):
        # What is left is less than a halving, for which this still reads every pixel.
        image = cv2.resize(image, (width, height), interpolation=cv2.INTER_LINEAR)
    return View(
        image, np.array([[across, 0, (across - 1) / 2], [0, down, (down - 1) / 2], [0, 0, 1]])
    )


# Two ways to run YuNet on RGB pixels, with the same results. Threads may share either.
#
# Each gives a row for a face: left, top, width, height, five points and the score.

STRIDE = 32
_STRIDES = (8, 16, STRIDE)
_OUTPUTS = [f"{part}_{stride}" for part in ("cls", "obj", "bbox", "kps") for stride in _STRIDES]
LOWEST_SCORE = 0.3  # No face yet, but worth a closer look.
_MOST_OVERLAP, _MOST_FACES = 0.3, 5000  # As in OpenCV.
_CREATING = threading.Lock()


class OpenCvPass:
    """OpenCV's network serves one thread at a time, so each pass borrows an idle copy."""

    def __init__(self, content: bytes) -> None:
        self._idle: SimpleQueue[Any] = SimpleQueue()
        self._weights = np.frombuffer(content, np.uint8)

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        try:
            network = self._idle.get_nowait()
        except Empty:
            network = self._new_network()
        network.setInputSize(pixels.shape[1::-1])
        _, rows = network.detect(cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR))
        self._idle.put(network)
        return np.empty((0, 15), np.float32) if rows is None else rows

    def _new_network(self) -> Any:
        # OpenCV 5 warns, for every network, about a device setting that we never made.
        opencv_log: Any = getattr(cv2.utils, "logging", cv2)
        with _CREATING:
            log_level = opencv_log.setLogLevel(0)
            try:
                return cv2.FaceDetectorYN.create(
                    "onnx", self._weights, np.empty(0, np.uint8), (STRIDE, STRIDE), LOWEST_SCORE
                )
            finally:
                opencv_log.setLogLevel(log_level)


class OnnxRuntimePass:
    """Faster, for the one release of YuNet whose outputs it knows."""

    def __init__(self, content: bytes, threads: int = 1) -> None:
        from msml.models.onnx import graph as protos
        from msml.models.onnx.runtime import runtime

        model = protos.types.ModelProto.FromString(content)
        # The file fixes a size, which its layers do not need.
        model.graph.ClearField("value_info")
        for port in (model.graph.input[0], *model.graph.output):
            port.type.tensor_type.ClearField("shape")
        options = runtime().SessionOptions()
        options.intra_op_num_threads = threads
        # Waiting threads would take the cores from the recogniser, which runs next.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        options.enable_mem_pattern = False  # It would keep a plan for every size of photo.
        self._input = model.graph.input[0].name
        self._session = runtime().InferenceSession(
            model.SerializeToString(), options, ["CPUExecutionProvider"]
        )

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        height, width = pixels.shape[:2]
        fed = np.zeros((1, 3, height + -height % STRIDE, width + -width % STRIDE), np.float32)
        fed[0, ::-1, :height, :width] = cv2.split(pixels)
        maps = self._session.run(_OUTPUTS, {self._input: fed})
        parts = (np.concatenate(maps[at : at + 3], 1)[0] for at in range(0, len(maps), 3))
        rows = _candidates(*fed.shape[2:], *parts)
        boxes, scores = rows[:, :4].astype(int).tolist(), rows[:, 14].tolist()
        kept = cv2.dnn.NMSBoxes(boxes, scores, LOWEST_SCORE, _MOST_OVERLAP, top_k=_MOST_FACES)
        return rows[list(kept)]


def _candidates(
    height: int,
    width: int,
    is_face: np.ndarray,
    is_object: np.ndarray,
    boxes: np.ndarray,
    points: np.ndarray,
) -> np.ndarray:
    """The maps have a row for each cell of each stride, and measure from that cell, in strides."""
    scores = np.sqrt(is_face * is_object)
    cells = np.flatnonzero(scores >= LOWEST_SCORE)
    starts = np.cumsum([0, *(height * width // stride**2 for stride in _STRIDES)])
    levels = starts.searchsorted(cells, "right") - 1
    strides = np.take(_STRIDES, levels)
    places = np.stack(np.divmod(cells - starts[levels], width // strides)[::-1], 1)
    sizes = np.exp(boxes[cells, 2:])
    measures = [places + boxes[cells, :2] - sizes / 2, sizes, np.tile(places, 5) + points[cells]]
    return np.hstack([strides[:, None] * np.hstack(measures), scores[cells]], dtype=np.float32)


# OpenCV's YuNet: its file, and one pass of it over one view.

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
