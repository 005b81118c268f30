"""Two ways to run YuNet on BGR pixels, with the same results. Threads may share either.

Each gives a row for a face: left, top, width, height, five points and the score.
"""

import threading
from collections import defaultdict
from queue import Empty, SimpleQueue
from typing import Any

import cv2
import numpy as np

STRIDE = 32
_STRIDES = (8, 16, STRIDE)
_OUTPUTS = [f"{part}_{stride}" for stride in _STRIDES for part in ("cls", "obj", "bbox", "kps")]
LOWEST_SCORE = 0.3  # No face yet, but worth a closer look.
_MOST_OVERLAP, _MOST_FACES = 0.3, 5000  # As in OpenCV.
_CREATING = threading.Lock()


class OpenCvPass:
    """OpenCV's network serves one thread at a time, so each pass borrows an idle copy."""

    def __init__(self, content: bytes) -> None:
        self._idle: dict[tuple[int, int] | None, SimpleQueue[Any]] = defaultdict(SimpleQueue)
        self._weights = np.frombuffer(content, np.uint8)

    def __call__(self, pixels: np.ndarray, fixed_size: bool = False) -> np.ndarray:
        """A change of size costs as much as a small pass, so a `fixed_size` has its own copies."""
        size = pixels.shape[1], pixels.shape[0]
        idle = self._idle[size if fixed_size else None]
        try:
            network = idle.get_nowait()
        except Empty:
            network = self._new_network()
        network.setInputSize(size)
        _, rows = network.detect(pixels)
        idle.put(network)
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
    """Faster on a whole photo, but its libraries take a while to import."""

    def __init__(self, content: bytes, threads: int = 1) -> None:
        import onnxruntime

        from msml.models.onnx import protos

        model = protos.types.ModelProto.FromString(content)
        # The file fixes a size, which its layers do not need.
        model.graph.ClearField("value_info")
        for port in (model.graph.input[0], *model.graph.output):
            port.type.tensor_type.ClearField("shape")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        # Waiting threads would take the cores from the recogniser, which runs next.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        options.enable_mem_pattern = False  # It would keep a plan for every size of photo.
        self._input = model.graph.input[0].name
        self._session = onnxruntime.InferenceSession(
            model.SerializeToString(), options, ["CPUExecutionProvider"]
        )

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        height, width = pixels.shape[:2]
        fed = np.zeros((1, 3, height + -height % STRIDE, width + -width % STRIDE), np.float32)
        fed[0, :, :height, :width] = pixels.transpose(2, 0, 1)
        maps = [each[0] for each in self._session.run(_OUTPUTS, {self._input: fed})]
        rows = np.concatenate(
            [
                _candidates(stride, fed.shape[3] // stride, *maps[4 * level : 4 * level + 4])
                for level, stride in enumerate(_STRIDES)
            ]
        )
        boxes, scores = rows[:, :4].astype(int).tolist(), rows[:, 14].tolist()
        kept = cv2.dnn.NMSBoxes(boxes, scores, LOWEST_SCORE, _MOST_OVERLAP, top_k=_MOST_FACES)
        return rows[list(kept)]


def _candidates(
    stride: int,
    columns: int,
    is_face: np.ndarray,
    is_object: np.ndarray,
    boxes: np.ndarray,
    points: np.ndarray,
) -> np.ndarray:
    """The maps have a row for each cell, and measure from that cell, in strides."""
    scores = np.sqrt(is_face.clip(0, 1) * is_object.clip(0, 1))
    cells = np.flatnonzero(scores >= LOWEST_SCORE)
    places = np.stack([cells % columns, cells // columns], 1).astype(np.float32)
    sizes = np.exp(boxes[cells, 2:])
    measures = [places + boxes[cells, :2] - sizes / 2, sizes, np.tile(places, 5) + points[cells]]
    return np.hstack([stride * np.hstack(measures), scores[cells]])
