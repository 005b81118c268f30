"""OpenCV's YuNet face detector: its file, and one run of it over one view of a photo."""

import hashlib
import itertools
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from msml.errors import MSMLError
from msml.hub import HubName, fetch
from msml.models.onnx.graph import types
from msml.models.onnx.runtime import open_session, runtime
from msml.parallel import is_worker

MIN_SCORE = 0.6  # OpenCV's default, 0.9, misses many faces in masks.
LOWEST_SCORE = 0.3  # No face yet, but worth a closer look.
_FILE = "face_detection_yunet_2023mar.onnx"
_ON_THE_HUB = HubName(
    "opencv/face_detection_yunet", _FILE, "3cc26e7f1014a5ee5d74a42acee58bafc9d0a310"
)
_SHA256 = "8f2383e4dd3cfbb4553ea8718107fc0423210dc964f9f4280604804ed2552fa4"
_STRIDES = (8, 16, 32)
_OUTPUTS = [f"{part}_{stride}" for part in ("cls", "obj", "bbox", "kps") for stride in _STRIDES]
_MOST_OVERLAP, _MOST_FACES = 0.3, 5000  # As in OpenCV.
_MOST_THREADS, _LARGEST_ON_ONE_THREAD = 4, 256
_TILE_OVERLAP = 128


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
        """The (x, y) of the box's middle."""
        left, top, width, height = self.box
        return np.array([left + width / 2, top + height / 2])

    @property
    def size(self) -> float:
        """The side of a square with the box's area."""
        return (self.box[2] * self.box[3]) ** 0.5


class YuNet:
    """The network in onnxruntime, which runs it faster than OpenCV does. Threads may share one."""

    def __init__(self, path: Path) -> None:
        runtime()  # Its absence is no fault of the file.
        try:
            self._session = cache(partial(_open_session, path.read_bytes()))
            self.scan(View(np.zeros((1, 1, 3), np.uint8), np.eye(3)))
        except OSError as error:
            raise MSMLError(f"Cannot read the face detector {path}: {error.strerror}.") from None
        except Exception:  # The errors of protobuf and onnxruntime share no narrower base.
            raise MSMLError(f"{path} is no YuNet face detector. Use {_FILE}.") from None

    def scan(self, view: "View") -> list[Detection]:
        """Whatever may be a face, the surest first."""
        height, width = view.pixels.shape[:2]
        is_alone = is_worker() or max(height, width) <= _LARGEST_ON_ONE_THREAD
        session, port = self._session(1 if is_alone else min(cv2.getNumThreads(), _MOST_THREADS))
        # It takes BGR, in sides that are two or more whole strides.
        padded = [max(2, -(-side // _STRIDES[-1])) * _STRIDES[-1] for side in (height, width)]
        fed = np.zeros((1, 3, *padded), np.float32)
        fed[0, ::-1, :height, :width] = cv2.split(view.pixels)
        rows = _decode(session.run(_OUTPUTS, {port: fed}), *padded)
        boxes, scores = rows[:, :4].astype(int).tolist(), rows[:, 14].tolist()
        kept = cv2.dnn.NMSBoxes(boxes, scores, LOWEST_SCORE, _MOST_OVERLAP, top_k=_MOST_FACES)
        return [_detection(row, view) for row in rows[list(kept)] if min(row[2:4]) >= 1]


def _open_session(content: bytes, threads: int) -> tuple[Any, str]:
    """A session for photos of any size, and the name of its input."""
    model = types.ModelProto.FromString(content)
    # The file fixes a size, which its layers do not need.
    model.graph.ClearField("value_info")
    for port in (model.graph.input[0], *model.graph.output):
        port.type.tensor_type.ClearField("shape")
    return open_session(model, threads=threads, any_size=True), model.graph.input[0].name


def _decode(maps: list[np.ndarray], height: int, width: int) -> np.ndarray:
    """A row for each candidate face: left, top, width, height, five points and the score.

    The maps have a row for each cell of each stride, and measure from that cell, in strides.
    """
    is_face, is_object, boxes, points = (
        np.concatenate(maps[at : at + 3], 1)[0] for at in range(0, len(maps), 3)
    )
    scores = np.sqrt(is_face * is_object)
    cells = np.flatnonzero(scores >= LOWEST_SCORE)
    starts = np.cumsum([0, *(height * width // stride**2 for stride in _STRIDES)])
    levels = starts.searchsorted(cells, "right") - 1
    strides = np.take(_STRIDES, levels)
    places = np.stack(np.divmod(cells - starts[levels], width // strides)[::-1], 1)
    sizes = np.exp(boxes[cells, 2:])
    measures = [places + boxes[cells, :2] - sizes / 2, sizes, np.tile(places, 5) + points[cells]]
    return np.hstack([strides[:, None] * np.hstack(measures), scores[cells]], dtype=np.float32)


def _detection(row: np.ndarray, view: "View") -> Detection:
    corners = view.in_photo(np.array([row[:2], row[:2] + row[2:4]]) - 0.5) + 0.5
    (left, top), (right, bottom) = np.sort(corners, axis=0).tolist()
    points = view.in_photo(row[4:14].reshape(5, 2))
    return Detection((left, top, right - left, bottom - top), float(row[14]), points)


def cached_model() -> Path | None:
    """The model's file, if it is in our own cache or the hub's. This never goes online."""
    if _has_known_hash(own := _own_copy()):
        return own
    from huggingface_hub import try_to_load_from_cache

    for revision in (_ON_THE_HUB.revision, "main"):
        found = try_to_load_from_cache(_ON_THE_HUB.repository, _FILE, revision=revision)
        if isinstance(found, str) and _has_known_hash(Path(found)):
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
    if not _has_known_hash(path):
        raise NoDetectorError(
            f"The face detector {path.resolve()} has the wrong SHA-256. Delete it to have it "
            "downloaded again, or pass a sound copy with --detector FILE."
        )
    return path


def _own_copy() -> Path:
    """Where a user may put the model's file. The manual names the same place on every system."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "msml", _FILE)


def _has_known_hash(path: Path) -> bool:
    try:
        return hashlib.sha256(path.read_bytes()).hexdigest() == _SHA256
    except OSError:
        return False


class View(NamedTuple):
    """A shrunk, cut or turned picture of a photo, with the mapping back to the photo's pixels."""

    pixels: np.ndarray
    to_photo: np.ndarray
    """A 3×3 matrix for (x, y, 1), where whole numbers are the middles of pixels."""

    @property
    def zoom(self) -> float:
        """Its pixels for each of the photo's."""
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
    halvings = 0
    while photo.shape[0] >= 2 * height and photo.shape[1] >= 2 * width:
        # Exact halving is several times faster than any other ratio.
        even = photo[: photo.shape[0] // 2 * 2, : photo.shape[1] // 2 * 2]
        photo = cv2.resize(even, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
        halvings += 1
    across, down = photo.shape[1] / width * 2**halvings, photo.shape[0] / height * 2**halvings
    if photo.shape[:2] != (height, width):
        # What is left is less than a halving, for which this still reads every pixel.
        photo = cv2.resize(photo, (width, height), interpolation=cv2.INTER_LINEAR)
    return View(
        photo, np.array([[across, 0, (across - 1) / 2], [0, down, (down - 1) / 2], [0, 0, 1]])
    )


def close_view(photo: np.ndarray, centre: np.ndarray, extent: float, side: int) -> View:
    """A square of `side` pixels that shows `extent` of the photo's. Beyond the photo is black."""
    zoom, size = side / extent, np.array(photo.shape[1::-1])
    corner = centre - extent / 2
    left, top = np.clip(corner, 0, size - 1).astype(int).tolist()
    right, bottom = np.clip(corner + extent + 2, 1, size).astype(int).tolist()
    part = photo[top:bottom, left:right]
    # A warp reads only four pixels for each that it writes, so it must not shrink by much.
    part, to_part = whole_view(part, round(max(part.shape[:2]) * (zoom if zoom < 0.7 else 1)))
    to_part[:2, 2] += left, top
    to_photo = np.array([[1 / zoom, 0, corner[0]], [0, 1 / zoom, corner[1]], [0, 0, 1]])
    matrix = np.linalg.solve(to_photo, to_part)[:2]
    return View(cv2.warpAffine(part, matrix, (side, side)), to_photo)


def _starts(length: int, side: int) -> range:
    return range(0, max(1, length - _TILE_OVERLAP), side - _TILE_OVERLAP)
