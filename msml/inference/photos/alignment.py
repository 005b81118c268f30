"""Warping a face onto the five-point template, and the re-aligner's correction of that crop."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import cv2
import numpy as np

from masks import TEMPLATE
from msml.errors import MSMLError, choices_hint
from msml.images import resize
from msml.models.files.model_input import ModelInput
from msml.models.onnx.graph import make_port, types
from msml.models.onnx.realigner import (
    COVER_KINDS,
    OLDEST_OPSET,
    SIDE,
    STILL,
    RealignerWriter,
    kinds_of,
)
from msml.models.onnx.runtime import open_session

TEMPLATE_SIZE = 112
_TEMPLATES = ("scaled", "insightface")
_MAX_SIZE = 4096
# Root mean square, in template pixels. A full profile is about 15 off, and unrelated points 23.
_WORST_FIT = 20
_OUT_OF_ORDER = 5  # A profile's points may cross by a few pixels.
_THUMBNAILS = ModelInput(height=SIDE, width=SIDE, mean=(0, 0, 0), std=(1, 1, 1))
_AT_ONCE = 64


def template_points(size: int, template: str = "scaled") -> np.ndarray:
    """Where the five points lie in a crop of this size."""
    if not 1 <= size <= _MAX_SIZE:
        raise MSMLError(f"A crop's size must be from 1 to the limit of {_MAX_SIZE}, not {size}.")
    if template not in _TEMPLATES:
        raise MSMLError(f"There is no template '{template}'. {choices_hint(template, _TEMPLATES)}")
    if template == "scaled" or size % TEMPLATE_SIZE == 0:
        return TEMPLATE * (size / TEMPLATE_SIZE)
    if size % 128:
        raise MSMLError(f"InsightFace cuts only multiples of 112 or 128 pixels, and not {size}.")
    return (TEMPLATE + np.array([8, 0])) * (size / 128)


def align_face(
    photo: np.ndarray, landmarks: np.ndarray, size: int = TEMPLATE_SIZE, template: str = "scaled"
) -> np.ndarray:
    """The face at five landmarks, as a uint8 RGB crop (size, size, 3), black beyond the photo.

    Args:
        photo: A uint8 RGB array (H, W, 3).
        landmarks: (5, 2) pixels, as x and y: the eyes, the nose tip and the mouth's corners.
        size: The crop's side in pixels.
        template: "scaled", or "insightface", which differs at 128 pixels and its multiples.

    Raises:
        MSMLError: The landmarks are not five finite points, or there is no such size or template.
    """
    landmarks = np.asarray(landmarks, np.float64)
    matrix = similarity_transform(landmarks, size, template)
    shrink = int(1 / np.hypot(*matrix[0, :2]))
    if shrink >= 2:
        # A warp reads only four pixels for each that it writes, so a large face would alias.
        part, corner = _part_in_crop(photo, matrix, size, shrink)
        if min(part.shape[:2]) >= shrink:
            photo = cv2.resize(
                part, None, fx=1 / shrink, fy=1 / shrink, interpolation=cv2.INTER_AREA
            )
            matrix = similarity_transform((landmarks - corner + 0.5) / shrink - 0.5, size, template)
    return cv2.warpAffine(photo, matrix, (size, size))


def _part_in_crop(
    photo: np.ndarray, matrix: np.ndarray, size: int, step: int
) -> tuple[np.ndarray, np.ndarray]:
    """As much of the photo as the crop shows, cut at multiples of `step`, and its (x, y)."""
    corners = [[0, 0, size, size], [0, size, 0, size], [1, 1, 1, 1]]
    reached = cv2.invertAffineTransform(matrix) @ corners // step
    start = (reached.min(axis=1) - 2).clip(0).astype(int) * step
    end = (reached.max(axis=1) + 3).clip(0).astype(int) * step
    return photo[start[1] : end[1], start[0] : end[0]], start


def similarity_transform(
    landmarks: np.ndarray, size: int = TEMPLATE_SIZE, template: str = "scaled"
) -> np.ndarray:
    """The 2×3 matrix that turns, scales and shifts `landmarks` closest to the template."""
    if landmarks.shape != (5, 2) or not np.isfinite(landmarks).all():
        raise MSMLError("the landmarks must be five finite (x, y) points")
    # As complex numbers, a turn with a scale is one factor, and least squares is one division.
    source = landmarks @ (1, 1j)
    target = template_points(size, template) @ (1, 1j)
    centred = source - source.mean()
    if centred.std() < 1:
        raise MSMLError("the landmarks all lie within a pixel or two; give them in pixels")
    factor = np.vdot(centred, target) / np.vdot(centred, centred)
    shift = target.mean() - factor * source.mean()
    return np.array(
        [[factor.real, -factor.imag, shift.real], [factor.imag, factor.real, shift.imag]]
    )


def _on_template(landmarks: np.ndarray) -> np.ndarray:
    matrix = similarity_transform(landmarks)
    return landmarks @ matrix[:, :2].T + matrix[:, 2]


def misfit(landmarks: np.ndarray) -> float:
    """How far the aligned points lie from the template's: the root mean square, in its pixels."""
    return float(np.sqrt(((_on_template(landmarks) - TEMPLATE) ** 2).sum(axis=1).mean()))


def check_landmarks(photo: np.ndarray, landmarks: np.ndarray) -> None:
    """Refuse points that are in the wrong order, or belong to another picture."""
    placed = _on_template(landmarks)
    centre = landmarks.mean(axis=0)
    height, width = photo.shape[:2]
    if not (0 <= centre[0] < width and 0 <= centre[1] < height):
        raise MSMLError(f"the landmarks lie outside the upright photo, which is {width}×{height}")
    across, down = placed.T
    eyes, nose, mouth = down[:2].max(), down[2], down[3:].min()
    crossings = (across[0] - across[1], across[3] - across[4], eyes - nose, nose - mouth)
    if misfit(landmarks) > _WORST_FIT or max(crossings) > _OUT_OF_ORDER or eyes >= mouth:
        raise MSMLError(
            "the landmarks form no face; the order is the eye at image left, the other eye, "
            "the nose tip, the mouth corner at image left and the other one"
        )


class Placement(NamedTuple):
    """What the re-aligner says of N crops: what each face wears, and how far its crop is off.

    A move (a, b, x, y) scales and turns by the complex factor a + bi, and shifts by half-sides.
    """

    worn: np.ndarray
    """(N,) strings from `COVER_KINDS`."""
    moves: np.ndarray
    """(N, 4): from the right crop to the given one."""
    corrections: np.ndarray
    """(N, 4): as much of that move as is worth undoing. For a bare face it is `STILL`."""


def place_faces(crops: Sequence[np.ndarray] | np.ndarray) -> Placement:
    """Run the re-aligner on uint8 RGB squares of any size, on the template or near it."""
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
    """The re-aligner, on one thread, since a face takes less time than waking another."""
    model = types.ModelProto(ir_version=6, opset_import=[{"version": OLDEST_OPSET}])
    graph, writer = model.graph, RealignerWriter(model.graph, _THUMBNAILS, framing=None)
    steering = writer.steer("faces")
    graph.node.extend(writer.nodes)
    graph.input.append(make_port("faces", types.TensorProto.FLOAT, ["N", 3, SIDE, SIDE]))
    for name in (steering.chances, steering.moves, steering.change):
        graph.output.add(name=name)
    return open_session(model, threads=1)
