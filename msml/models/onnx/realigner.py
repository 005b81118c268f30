"""The ready-made re-aligner as ONNX nodes, for any recogniser's input and without PyTorch.

An occlusion misleads the face detector, so the crop comes out zoomed, turned and shifted. The
re-aligner estimates that error, tells what is worn, and undoes the error on occluded faces only.
`models/hardening/realigner.py` is the same network in PyTorch, and a test holds the two together.

A *move* is a row (a, b, x, y). It takes the point p to (a + ib)·p + (x + iy), as complex numbers
that run from -1 to 1 across the image. A *framing* is the move from the five-point template to the
place where a caller's own crops have the face.
"""

from collections.abc import Collection, Mapping, Sequence
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from msml.models.files.model_input import ModelInput
from msml.models.onnx.graph import NodeWriter, types

#: What it tells apart, in the order of its scores. Headwear does not change the kind.
COVER_KINDS = ("bare", "sunglasses", "mask", "other")
COVERS = COVER_KINDS[1:]
STILL = (1.0, 0.0, 0.0, 0.0)
#: The sides of the thumbnail that it sees, and of its last map.
SIDE, GRID = 56, 7
DILATIONS = (1, 2, 1)
VOTE_SCALE = 0.2
#: Each ramp holds the value at which a factor is 0, and that at which it is 1.
#: Probabilities of occlusion. Below the first, a face is left exactly as it is.
COVER_RAMP = (0.2, 0.5)
#: Squared lengths of a move. A hand or an object need not mislead the detector, and under one the
#: re-aligner's own error reaches the second.
DOUBT_RAMP = (0.13**2, 0.1**2)
#: The parts of a move in which framings differ: zoom and height.
#: In a near one, the turn and sideways shift are put right.
OF_THE_FRAMING = np.array([1.0, 0, 0, 1])
#: A detector's errors lie within these limits around this change. A crop beyond them is framed
#: otherwise on purpose, as its caller's bare faces are, and moving it would part it from those.
USUAL_ERROR, ERROR_LIMITS = (0.02, 0.0, 0.0, 0.035), (0.16, 1.0, 1.0, 0.125)
# A framing that was measured is in less doubt, and aligning by the eyes alone errs further.
_LIMITS_IF_MEASURED = (0.3, 1.0, 1.0, 0.19)
#: Squared distances from the usual error, in units of the limits: for those two, and for all else.
FRAMING_RAMP, NEAR_FRAMING_RAMP = (1.0, 0.8), (2.0, 1.6)
#: Resampling blurs by a sixth of a square pixel, which costs a recogniser about a point.
SHARPENING = 0.15 * np.array([[0, -1, 0], [-1, 4, -1], [0, -1, 0]])
#: The first opset that has GatherElements.
OLDEST_OPSET = 11
_BARE_IF_OVER = 0.3

Move = tuple[float, float, float, float]


@cache
def ready_made() -> Mapping[str, np.ndarray]:
    """The weights that ship with MSML, by their names in the PyTorch module."""
    content = files("msml.assets").joinpath("realigner.safetensors").read_bytes()
    return {name: each.astype(np.float32) for name, each in safetensors.numpy.load(content).items()}


def switches(kinds: Collection[str]) -> np.ndarray:
    """1 for each of `COVER_KINDS` that is among `kinds`."""
    return np.array([kind in kinds for kind in COVER_KINDS], np.float32)


def kinds_of(chances: Any) -> Any:
    """Each face's place in `COVER_KINDS`, from an array or tensor (N, 4). In doubt, it is bare."""
    return (chances[:, 1:].argmax(1) + 1) * (chances[:, 0] < _BARE_IF_OVER)


def pixel_centres(side: int) -> np.ndarray:
    """(2, side²): the x and the y of each pixel, from -1 to 1."""
    axis = (2 * np.arange(side, dtype=np.float32) + 1) / side - 1
    return np.stack([np.tile(axis, side), np.repeat(axis, side)])


def to_rgb(fed: Any) -> tuple[np.ndarray, np.ndarray]:
    """The weights and bias of a 1×1 convolution from scaled pixels to RGB from about 0 to 1."""
    picks = np.ones((3, 1)) if len(fed.mean) == 1 else np.eye(3)
    picks = picks[::-1] if fed.channel_order == "BGR" else picks
    picks = picks / (4 if fed.per_image else 255)
    return (picks * fed.std)[:, :, None, None], picks @ fed.mean


def _stacked(rows: Sequence[Any]) -> np.ndarray:
    return np.array(np.broadcast_arrays(*rows))


def _shrinking(size: int, side: int, zoom: float, shift: float) -> np.ndarray:
    """(size, SIDE): the weights that resample one axis to a thumbnail's, and undo a framing.

    `size` pixels lie in the middle of `side`. Beyond them, the outermost go on.
    """
    centres = (2 * np.arange(2 * SIDE) + 1) / (2 * SIDE) - 1  # Two for each of the thumbnail's.
    places = (zoom * centres + shift + 1) * side / 2 - 0.5 - (side - size) // 2
    weights = (1 - np.abs(np.arange(size)[:, None] - places.clip(0, size - 1))).clip(0)
    return weights.reshape(size, SIDE, 2).mean(2)


class Steering(NamedTuple):
    """What is to be done with each crop, as the names of values in a graph."""

    moves: str
    """(N, 4): from the right crop to the given one, as estimated."""
    chances: str
    """(N, 4), for `COVER_KINDS`."""
    change: str
    """(N, 4): the part of the move that is undone, less `STILL`."""
    share: str
    """(N, 1): how far the face counts as covered."""


class RealignerWriter(NodeWriter):
    """Writes a re-aligner for images that are fed as `fed` says.

    It uses only operators that have one form from opset 11 on, and that OpenCV knows. No float
    holds a number that float16 cannot, since GPUs and NPUs round every result to that.
    """

    def __init__(
        self,
        graph: Any,
        fed: ModelInput,
        realigns: Collection[str] = COVERS,
        framing: Move | None = STILL,
    ) -> None:
        """Faces under the kinds of occlusion in `realigns` are moved into `framing`.

        That has no turn. None is for crops that are surely meant for the template, however far off.
        """
        super().__init__(graph, "realigner")
        self._weights, self._fed = ready_made(), fed
        self._realigns, self._framing = switches(realigns), framing

    def realign(self, given: str, number_type: int) -> str:
        """From the recogniser's input, of ONNX's `number_type`, to the same but re-aligned."""
        fed, is_float = self._fed, number_type == types.TensorProto.FLOAT
        images = given if is_float else self.add("Cast", given, to=types.TensorProto.FLOAT)
        if fed.layout == "NHWC":
            images = self.add("Transpose", images, perm=[0, 3, 1, 2])
        images = self._warp(images, self.steer(images))
        if number_type == types.TensorProto.UINT8:
            images = self._op("Clip", self._op("Add", images, 0.5), 0, 255)
        if fed.layout == "NHWC":
            images = self.add("Transpose", images, perm=[0, 2, 3, 1])
        return images if is_float else self.add("Cast", images, to=number_type)

    def steer(self, images: str) -> Steering:
        """From float images (N, C, H, W) to what is to be done with each."""
        op, weights = self._op, self._weights
        features = self._features(self._thumbnails(images))
        pooled = self._shaped(op("GlobalAveragePool", features), len(weights["kind.weight"].T))
        logits = op("Gemm", pooled, weights["kind.weight"], weights["kind.bias"], transB=1)
        chances, moves = op("Softmax", logits, axis=1), self._fit(features)

        change = op("Sub", moves, [STILL])
        realigns, other = self._realigns, switches(["other"])
        doubt = self._ramp(self._squared_length(change), DOUBT_RAMP)
        spared = op("Mul", doubt, op("MatMul", chances, (realigns * other)[:, None]))
        covered = op("Sub", op("MatMul", chances, realigns[:, None]), spared)
        share = self._ramp(covered, COVER_RAMP)
        if self._framing:
            limits = ERROR_LIMITS if self._framing == STILL else _LIMITS_IF_MEASURED
            stray = op("Mul", op("Sub", change, [USUAL_ERROR]), [OF_THE_FRAMING / limits])
            distance = self._squared_length(stray)
            is_framed = self._ramp(distance, FRAMING_RAMP)
            share = op("Mul", share, self._ramp(distance, NEAR_FRAMING_RAMP))
            kept = op("Add", op("MatMul", is_framed, [OF_THE_FRAMING]), [1 - OF_THE_FRAMING])
            change = op("Mul", change, kept)
        if self._framing not in (None, STILL):  # From the template's frame to the caller's.
            zoom, _, x, y = self._framing or STILL
            change = op(
                "MatMul", change, [[1, 0, -x, -y], [0, 1, y, -x], [0, 0, zoom, 0], [0, 0, 0, zoom]]
            )
        return Steering(moves, chances, op("Mul", change, share), share)

    def _thumbnails(self, images: str) -> str:
        """RGB at `SIDE` and on the template, each with a mean of 0 and a spread of 1."""
        op, height, width = self._op, self._fed.height, self._fed.width
        zoom, _, x, y = self._framing or STILL
        if (zoom, x, y) == (1, 0, 0) and width == height and height % SIDE == 0:
            step = [height // SIDE] * 2
            images = op("AveragePool", images, kernel_shape=step, strides=step)
        else:
            for size, shift in ((width, x), (height, y)):
                images = op("MatMul", images, _shrinking(size, height, zoom, shift))
                images = op("Transpose", images, perm=[0, 1, 3, 2])
        small = self._convolve(images, *to_rgb(self._fed))

        def mean(maps: str) -> str:
            return self._convolve(op("GlobalAveragePool", maps), np.full((1, 3, 1, 1), 1 / 3))

        small = op("Sub", small, mean(small))
        return op("Div", small, op("Sqrt", op("Add", mean(op("Mul", small, small)), 1e-3)))

    def _features(self, thumbnails: str) -> str:
        op, weights = self._op, self._weights

        def layer(name: str, maps: str, stride: int = 1, dilation: int = 1) -> str:
            shape = {"strides": [stride] * 2, "dilations": [dilation] * 2, "pads": [dilation] * 4}
            return self._convolve(maps, weights[f"{name}.weight"], weights[f"{name}.bias"], **shape)

        maps = layer("second", op("Relu", layer("first", thumbnails, 2)), 2)
        maps = op("Add", maps, layer("fine", op("Relu", maps)))
        maps = op("Add", layer("third", op("Relu", maps), 2), weights["position"])
        for number, dilation in enumerate(DILATIONS):
            maps = op("Add", maps, layer(f"blocks.{number}", op("Relu", maps), 1, dilation))
        return op("Relu", maps)

    def _fit(self, features: str) -> str:
        """The inverse of the move that takes the cells closest to their votes."""
        op, (x, y) = self._op, pixel_centres(GRID)
        across, down, trust = (
            self._shaped(self._convolve(features, scale * kernel[None]), GRID**2)
            for scale, kernel in zip(
                [VOTE_SCALE] * 2 + [1], self._weights["vote.weight"], strict=True
            )
        )
        trust = op("Softmax", op("Sub", trust, [2 * (x * x + y * y)]), axis=1)

        def mean(values: str) -> str:
            return op("MatMul", op("Mul", trust, values), np.ones((GRID**2, 1)))

        def product(a: str, b: str, c: str, d: str, joining: str = "Add") -> str:
            return op(joining, op("Mul", a, b), op("Mul", c, d))

        # Weighted least squares, about the means of the cells (x, y) and of their votes (u, v).
        u, v = op("Add", across, [x]), op("Add", down, [y])
        at_x, at_y, at_u, at_v = (
            op("MatMul", trust, x[:, None]),
            op("MatMul", trust, y[:, None]),
            mean(u),
            mean(v),
        )
        from_x, from_y = op("Add", op("Neg", at_x), [x]), op("Add", op("Neg", at_y), [y])
        spread = op("Add", mean(product(from_x, from_x, from_y, from_y)), 1e-6)
        a = op("Div", mean(product(from_x, u, from_y, v)), spread)
        b = op("Div", mean(product(from_y, u, from_x, v, "Sub")), spread)
        length = product(a, a, b, b)
        a, b = op("Div", a, length), op("Div", b, length)
        shift_x = op("Sub", at_x, product(a, at_u, b, at_v, "Sub"))
        shift_y = op("Sub", at_y, product(b, at_u, a, at_v))
        return op("Concat", a, b, shift_x, shift_y, axis=1)

    def _warp(self, images: str, steering: Steering) -> str:
        """Bilinear resampling. GridSample would do it, but OpenCV 4 cannot load that."""
        op, fed, whole = self._op, self._fed, types.TensorProto.INT32
        height, width, channels = fed.height, fed.width, len(fed.mean)
        count, half = height * width, height / 2
        detail = self._convolve(
            images, np.tile(SHARPENING, (channels, 1, 1, 1)), group=channels, pads=[1] * 4
        )
        detail = op("Mul", detail, np.pad(np.ones((height - 2, width - 2)), 1)[None, None])
        sharp = op("Add", images, op("Mul", detail, self._shaped(steering.share, 1, 1, 1)))
        pixels = self._shaped(sharp, channels, count)

        # Each place is a sum of its column's and its row's, and exactly its own for a still move.
        columns, rows = np.arange(width), np.arange(height)
        x, y = columns + (height - width) // 2 + 0.5 - half, rows + 0.5 - half
        cells = []
        for size, by_column, by_row in (
            (width, ([x, 0, half, 0], columns), ([0, -y, 0, 0], 0)),
            (height, ([0, x, 0, 0], 0), ([y, 0, 0, half], rows)),
        ):
            along, down = (
                op("Add", op("MatMul", steering.change, _stacked(factors)), [own])
                for factors, own in (by_column, by_row)
            )
            place = op("Add", self._shaped(along, 1, width), self._shaped(down, height, 1))
            place = op("Clip", self._shaped(place, 1, count), 0, size - 1)
            first = op("Floor", op("Clip", place, 0, size - 2))
            cells.append((op("Cast", first, to=whole), op("Sub", place, first)))
        (column, right), (row, lower) = cells
        corner = self.add("Add", self.add("Mul", row, np.array([width], np.int32)), column)
        corner = self.add("Concat", *[corner] * channels, axis=1)

        def pixel(offset: int) -> str:
            places = self.add("Add", corner, np.array([offset], np.int32)) if offset else corner
            return op("GatherElements", pixels, places, axis=2)

        def between(start: str, end: str, share: str) -> str:
            return op("Add", start, op("Mul", op("Sub", end, start), share))

        upper, below = (between(pixel(at), pixel(at + 1), right) for at in (0, width))
        return self._shaped(between(upper, below, lower), channels, height, width)

    def _op(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """Inputs that are not names are float32 constants."""
        values = (each if isinstance(each, str) else np.array(each, np.float32) for each in inputs)
        return self.add(operator, *values, **attributes)

    def _convolve(self, maps: str, kernel: np.ndarray, *bias: np.ndarray, **attributes: Any) -> str:
        return self._op("Conv", maps, kernel, *bias, kernel_shape=[*kernel.shape[2:]], **attributes)

    def _shaped(self, values: str, *shape: int) -> str:
        return self.add("Reshape", values, np.array([-1, *shape], np.int64))

    def _squared_length(self, rows: str) -> str:
        return self._op("MatMul", self._op("Mul", rows, rows), np.ones((len(STILL), 1)))

    def _ramp(self, values: str, ends: tuple[float, float]) -> str:
        """0 at the first of `ends` and 1 at the second."""
        slope = 1 / (ends[1] - ends[0])
        return self._op("Clip", self._op("Mul", self._op("Sub", values, ends[0]), slope), 0, 1)
