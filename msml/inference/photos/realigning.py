"""The ready-made re-aligner on aligned crops: what a face wears, and how far its crop is off."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import cv2
import numpy as np

from masks import TEMPLATE
from msml.images import resize
from msml.inference.photos.alignment import TEMPLATE_SIZE, similarity_transform
from msml.models.files.model_input import ModelInput
from msml.models.onnx.protos import make_port, types
from msml.models.onnx.realigner import (
    COVER_KINDS,
    OLDEST_OPSET,
    SIDE,
    STILL,
    RealignerWriter,
    kinds_of,
)
from msml.models.onnx.runtime import open_session

_THUMBNAILS = ModelInput(height=SIDE, width=SIDE, mean=(0, 0, 0), std=(1, 1, 1))
_AT_ONCE = 64


class Placement(NamedTuple):
    """What the re-aligner makes of N crops."""

    worn: np.ndarray
    """(N,) strings from `COVER_KINDS`."""
    moves: np.ndarray
    """(N, 4): from the right crop to the given one."""
    corrections: np.ndarray
    """(N, 4): as much of that move as is worth undoing. For a bare face it is `STILL`."""


def place_faces(crops: Sequence[np.ndarray] | np.ndarray) -> Placement:
    """For uint8 RGB squares of any size, on the five-point template or near it."""
    parts = [[np.empty((0, 4), np.float32)] * 3]
    for start in range(0, len(crops), _AT_ONCE):
        small = np.stack([resize(crop, SIDE) for crop in crops[start : start + _AT_ONCE]])
        parts.append(_session().run(None, {"faces": _THUMBNAILS.feed(small)}))
    chances, moves, changes = map(np.concatenate, zip(*parts, strict=True))
    return Placement(np.array(COVER_KINDS)[kinds_of(chances)], moves, changes + STILL)


def move_matrix(move: Sequence[float] | np.ndarray, side: int) -> np.ndarray:
    """The 2×3 matrix of a move, for the pixels of a square image."""
    (a, b, x, y), centre = move, (side - 1) / 2
    turn = np.array([[a, -b], [b, a]])
    return np.column_stack([turn, centre + np.multiply((x, y), side / 2) - turn.sum(1) * centre])


def corrected_points(landmarks: np.ndarray, move: np.ndarray) -> np.ndarray:
    """Five points in the photo that give the right crop, where `landmarks` were off by `move`."""
    to_photo = cv2.invertAffineTransform(similarity_transform(landmarks))
    in_crop = cv2.transform(TEMPLATE[None].astype(float), move_matrix(move, TEMPLATE_SIZE))
    return cv2.transform(in_crop, to_photo)[0]


@cache
def _session() -> Any:
    """On one thread, since a face takes less time than waking another."""
    model = types.ModelProto(ir_version=6, opset_import=[{"version": OLDEST_OPSET}])
    graph, writer = model.graph, RealignerWriter(model.graph, _THUMBNAILS, framing=None)
    steering = writer.steer("faces")
    graph.node.extend(writer.nodes)
    graph.input.append(make_port("faces", types.TensorProto.FLOAT, ["N", 3, SIDE, SIDE]))
    for name in (steering.chances, steering.moves, steering.change):
        graph.output.add(name=name)
    return open_session(model, threads=1)
