"""The ONNX operators that only move numbers about, as our layers."""

from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np

from msml.models.onnx.tracing import Trace, Value, require

_COLOURS = 3


def unchanged(trace: Trace, x: Value, *_: Any, **__: Any) -> Value:
    """Also serves for reshaping, since every result is given the shape that onnxruntime found."""
    return x


def transpose(trace: Trace, x: Value, perm: list[int] | None = None) -> Value:
    perm = perm or list(range(len(x.shape)))[::-1]
    if trace.is_at_start(x) and perm == ([0, 3, 1, 2] if trace.is_channels_last else [0, 2, 3, 1]):
        trace.is_channels_last = not trace.is_channels_last
        return trace.restart(trace.spec)
    if perm[0] == 0 and x.shape[0] == 1:
        return trace.add("permute", x, axes=perm)
    long = [axis for axis, size in enumerate(x.shape) if size > 1]
    order = [long.index(axis) + 1 for axis in perm if axis in long]
    x = trace.view(x, (1, *(x.shape[axis] for axis in long)))
    return x if order == sorted(order) else trace.add("permute", x, axes=[0, *order])


def _axis_setting(axis: int) -> dict[str, Any]:
    return {} if axis == 1 else {"axis": axis}


def concat(trace: Trace, *inputs: Any, axis: int) -> Value:
    inputs, [axis] = trace.arrange(inputs, [axis])
    return trace.add("join", *inputs, **_axis_setting(axis))


def gather(trace: Trace, x: Value, indices: Any, axis: int = 0) -> Value:
    require(not isinstance(indices, Value), "its indices are computed from the image")
    places = (np.ravel(indices) % x.shape[axis]).tolist()
    colours = 3 if trace.is_channels_last else 1
    if trace.is_at_start(x) and axis % 4 == colours and places == [2, 1, 0]:
        spec, is_rgb = trace.spec, trace.spec.channel_order == "RGB"
        swapped = replace(spec, mean=spec.mean[::-1], std=spec.std[::-1])
        return trace.restart(replace(swapped, channel_order="BGR" if is_rgb else "RGB"))
    [x], [axis] = trace.arrange([x], [axis])
    start, end = places[0], places[-1] + 1
    if places == list(range(start, end)):
        return trace.add("slice", x, start=start, end=end, **_axis_setting(axis))
    if len(places) == _COLOURS:
        return concat(trace, *(gather(trace, x, [place], axis) for place in places), axis=axis)
    return trace.add("take", x, axis=axis, indices=places)


def slice_(
    trace: Trace, x: Value, starts: Any, ends: Any, axes: Any = None, steps: Any = None
) -> Value:
    axes = range(len(starts)) if axes is None else axes
    steps = [1] * len(starts) if steps is None else steps
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        shape = list(x.shape)
        places = range(shape[axis])[int(start) : int(end) : int(step)]
        if places != range(shape[axis]):
            shape[axis] = len(places)
            x = gather(trace, x, list(places), int(axis))
            x = x if trace.is_at_start(x) else replace(x, shape=tuple(shape))
    return x


def split(trace: Trace, x: Value, *_: Any, axis: int = 0, **__: Any) -> list[Value]:
    sizes = [shape[axis] for shape in trace.result_shapes]
    spans = zip(accumulate(sizes), sizes, strict=True)
    return [gather(trace, x, range(end - size, end), axis) for end, size in spans]


def tile(trace: Trace, x: Value, _: Any) -> Value:
    """Serves for Expand too."""
    [wanted] = trace.result_shapes
    shape = [1] * (len(wanted) - len(x.shape)) + list(x.shape)
    for axis, size in enumerate(wanted):
        if shape[axis] != size:
            x = gather(trace, replace(x, shape=tuple(shape)), np.arange(size), axis)
            shape[axis] = size
    return x


def pad(
    trace: Trace,
    x: Value,
    pads: Any,
    value: Any = None,
    axes: Any = None,
    mode: bytes = b"constant",
) -> Value:
    rank = len(x.shape)
    margins = np.zeros((rank, 2), int)
    margins[slice(None) if axes is None else axes] = np.reshape(pads, (2, -1)).T
    require(x.shape[0] == 1 and not margins[0].any(), "it pads the batch")
    first = 2 if rank == 4 and not margins[1].any() else 1
    sides = margins[first:][::-1].ravel().tolist()
    if mode != b"constant":
        return trace.add("pad", x, sides=sides, mode=mode.decode().replace("edge", "replicate"))
    return trace.add("pad", x, sides=sides, **{"value": np.ravel(value).item()} if value else {})


def space_to_depth(trace: Trace, x: Value, blocksize: int) -> Value:
    _, channels, height, width = x.shape
    blocks = (1, channels, height // blocksize, blocksize, width // blocksize, blocksize)
    return trace.add("permute", trace.view(x, blocks), axes=[0, 3, 5, 1, 2, 4])


def resize(trace: Trace, x: Value, *_: Any, mode: bytes = b"nearest", **attributes: Any) -> Value:
    [shape] = trace.result_shapes
    require(shape[:2] == x.shape[:2], "it resizes the channels")
    if mode == b"nearest":
        return trace.add("resize", x, size=list(shape[2:]), mode="nearest")
    require(mode == b"linear", "it is neither bilinear nor nearest")
    if attributes.get("coordinate_transformation_mode") == b"align_corners":
        return trace.add("resize", x, size=list(shape[2:]), align_corners=True)
    is_square = not trace.spare_columns and shape[-1] == shape[-2]
    if trace.is_at_start(x) and is_square and not trace.spec.per_image:
        return trace.restart(replace(trace.spec, size=shape[-1]))
    return trace.add("resize", x, size=list(shape[2:]))
