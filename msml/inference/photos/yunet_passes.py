"""Two ways to run YuNet on RGB pixels, with the same results. Threads may share either.

Each gives a row for a face: left, top, width, height, five points and the score.
"""

import threading
from queue import Empty, SimpleQueue
from typing import Any

import cv2
import numpy as np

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
        from msml.models.onnx import protos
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
