"""ONNX operators as our layers. `OPERATORS`, at the end, has a function for each.

It gets the trace, the node's inputs in order and its attributes by name. An input is a `Value` if
it depends on the image, and otherwise an array.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from itertools import accumulate
from typing import Any

import numpy as np

from msml.models.onnx.tracing import Trace, Value, require

_COLOURS = 3
_BELOW_ANY_FEATURE = -6e4  # Float16 holds it.
_FIRST_OPSET_WITH_SOFTMAX_ON_ONE_AXIS = 13

# Operators that only move numbers about


def _unchanged(trace: Trace, x: Value, *_: Any, **__: Any) -> Value:
    """Also serves for reshaping, since every result is given the shape that onnxruntime found."""
    return x


def _transpose(trace: Trace, x: Value, perm: list[int] | None = None) -> Value:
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


def _concat(trace: Trace, *inputs: Any, axis: int) -> Value:
    inputs, [axis] = trace.arrange(inputs, [axis])
    return trace.add("join", *inputs, **_axis_setting(axis))


def _gather(trace: Trace, x: Value, indices: Any, axis: int = 0) -> Value:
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
        return _concat(trace, *(_gather(trace, x, [place], axis) for place in places), axis=axis)
    return trace.add("take", x, axis=axis, indices=places)


def _slice(
    trace: Trace, x: Value, starts: Any, ends: Any, axes: Any = None, steps: Any = None
) -> Value:
    axes = range(len(starts)) if axes is None else axes
    steps = [1] * len(starts) if steps is None else steps
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        shape = list(x.shape)
        places = range(shape[axis])[int(start) : int(end) : int(step)]
        if places != range(shape[axis]):
            shape[axis] = len(places)
            x = _gather(trace, x, list(places), int(axis))
            x = x if trace.is_at_start(x) else replace(x, shape=tuple(shape))
    return x


def _split(trace: Trace, x: Value, *_: Any, axis: int = 0, **__: Any) -> list[Value]:
    sizes = [shape[axis] for shape in trace.result_shapes]
    spans = zip(accumulate(sizes), sizes, strict=True)
    return [_gather(trace, x, range(end - size, end), axis) for end, size in spans]


def _tile(trace: Trace, x: Value, _: Any) -> Value:
    """Serves for Expand too."""
    [wanted] = trace.result_shapes
    shape = [1] * (len(wanted) - len(x.shape)) + list(x.shape)
    for axis, size in enumerate(wanted):
        if shape[axis] != size:
            x = _gather(trace, replace(x, shape=tuple(shape)), np.arange(size), axis)
            shape[axis] = size
    return x


def _pad(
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


def _space_to_depth(trace: Trace, x: Value, blocksize: int) -> Value:
    _, channels, height, width = x.shape
    blocks = (1, channels, height // blocksize, blocksize, width // blocksize, blocksize)
    return trace.add("permute", trace.view(x, blocks), axes=[0, 3, 5, 1, 2, 4])


def _resize(trace: Trace, x: Value, *_: Any, mode: bytes = b"nearest", **attributes: Any) -> Value:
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


# Operators that compute


def _window(x: Value, kernel: Any, attributes: dict[str, Any]) -> tuple[list[int], list[int]]:
    """Strides, and padding as top, left, bottom, right."""
    require(len(x.shape) == 4 and x.shape[0] == 1, "it does not take one map a face")
    strides, rule = attributes.get("strides", [1, 1]), attributes.get("auto_pad", b"")
    if not rule.startswith(b"SAME"):
        return strides, attributes.get("pads", [0, 0, 0, 0])
    span = (np.array(kernel) - 1) * attributes.get("dilations", 1)
    total = (span - (np.array(x.shape[2:]) - 1) % strides).clip(0)
    before = (total + (rule == b"SAME_LOWER")) // 2
    return strides, [*before.tolist(), *(total - before).tolist()]


def _conv(trace: Trace, x: Value, weight: Any, bias: Any = None, **attributes: Any) -> Value:
    stride, (top, left, bottom, right) = _window(x, weight.shape[2:], attributes)
    if (top, left) != (bottom, right):
        x, top, left = trace.add("pad", x, sides=[left, right, top, bottom]), 0, 0
    return trace.add(
        "conv",
        x,
        weights={"weight": weight, "bias": bias},
        inputs=x.shape[1],
        outputs=weight.shape[0],
        kernel=list(weight.shape[2:]),
        stride=stride,
        padding=[top, left],
        dilation=attributes.get("dilations", [1, 1]),
        groups=attributes.get("group", 1),
        bias=bias is not None,
    )


def _pool(kind: str, trace: Trace, x: Value, kernel_shape: Any, **attributes: Any) -> Value:
    stride, (top, left, bottom, right) = _window(x, kernel_shape, attributes)
    settings = {"kernel": kernel_shape, "stride": stride}
    settings["round_up"] = bool(attributes.get("ceil_mode"))
    if kind == "mean_pool":
        settings["count_padding"] = bool(attributes.get("count_include_pad"))
    if (top, left) == (bottom, right):
        return trace.add(kind, x, padding=[top, left], **settings)

    def pooled(maps: Any) -> Value:
        value = _BELOW_ANY_FEATURE if kind == "max_pool" else None
        padded = trace.add("pad", maps, sides=[left, right, top, bottom], value=value)
        return trace.add(kind, padded, padding=[0, 0], **settings)

    if settings.get("count_padding", True):
        return pooled(x)
    share_inside = pooled(np.ones((1, 1, *x.shape[2:]))).example.numpy()
    return trace.add("div", pooled(x), share_inside)


def _linear(trace: Trace, x: Value, weight: Any, bias: Any) -> Value:
    [x], _ = trace.arrange([x], [-1])
    outputs, inputs = weight.shape
    if bias is not None:
        bias = np.broadcast_to(np.ravel(bias), outputs)
    kind, weights = "linear" if len(x.shape) == 2 else "dense", {"weight": weight, "bias": bias}
    return trace.add(
        kind, x, weights=weights, inputs=inputs, outputs=outputs, bias=bias is not None
    )


def _gemm(trace: Trace, x: Value, weight: Any, bias: Any = None, **attributes: Any) -> Value:
    require(isinstance(weight, np.ndarray), "its weights are computed from the image")
    require(not attributes.get("transA"), "it takes columns, and not rows")
    weight = attributes.get("alpha", 1) * (weight if attributes.get("transB") else weight.T)
    return _linear(trace, x, weight, None if bias is None else attributes.get("beta", 1) * bias)


def _matmul(trace: Trace, a: Any, b: Any) -> Value:
    if isinstance(b, np.ndarray) and b.ndim == 2:
        return _linear(trace, a, b.T, None)
    require(len(b.shape) > 1, "it multiplies by a vector")
    return trace.add("matmul", *trace.arrange([a, b], [-2, -1])[0])


def _einsum(trace: Trace, *operands: Any, equation: bytes) -> Value:
    """Only a product of two, each axis of which is shared, summed over or kept."""
    left, right, result = equation.decode().replace(" ", "").replace("->", ",").split(",")
    shared = [axis for axis in result if axis in left and axis in right]
    rows, columns = ([a for a in result if a not in other] for other in (right, left))
    summed = [axis for axis in left if axis not in result]
    sizes = dict(zip(left + right, operands[0].shape + operands[1].shape, strict=True))

    def ordered(x: Any, axes: Any, *groups: Any) -> Any:
        order = [axes.index(axis) for group in groups for axis in group]
        x = _transpose(trace, x, order) if isinstance(x, Value) else x.transpose(order)
        return trace.view(x, (1, *(int(np.prod([sizes[a] for a in group])) for group in groups)))

    a = ordered(operands[0], left, shared, rows, summed)
    product = trace.add("matmul", a, ordered(operands[1], right, shared, summed, columns))
    axes = shared + rows + columns
    product = trace.view(product, (1, *(sizes[axis] for axis in axes)))
    return trace.add("permute", product, axes=[0, *(axes.index(axis) + 1 for axis in result)])


def _softmax(trace: Trace, x: Value, axis: int | None = None) -> Value:
    if trace.opset < _FIRST_OPSET_WITH_SOFTMAX_ON_ONE_AXIS:
        first = 1 if axis is None else axis
        x, axis = replace(x, shape=(*x.shape[:first], int(np.prod(x.shape[first:])))), -1
    [x], [axis] = trace.arrange([x], [-1 if axis is None else axis])
    return trace.add("softmax", x, axis=axis)


def _attention(
    trace: Trace, query: Value, key: Value, value: Value, bias: Any = None, **attributes: Any
) -> Value:
    require(len(query.shape) == 4 and query.shape[0] == 1, "its heads are not on an axis")
    query = trace.add("mul", query, np.array(attributes.get("scale", query.shape[-1] ** -0.5)))
    scores = trace.add("matmul", query, trace.add("permute", key, axes=[0, 1, 3, 2]))
    scores = scores if bias is None else trace.add("add", scores, bias)
    return trace.add("matmul", trace.add("softmax", scores, axis=3), value)


def _batch_norm(trace: Trace, x: Value, *arrays: Any, epsilon: float = 1e-5, **_: Any) -> Value:
    require(x.shape[0] == 1, "it does not take one row or map a face")
    weights = dict(zip(("weight", "bias", "running_mean", "running_var"), arrays, strict=True))
    kind = "batch_norm_2d" if len(x.shape) == 4 else "batch_norm_1d"
    return trace.add(kind, x, weights=weights, channels=x.shape[1], eps=epsilon)


def _layer_norm(
    trace: Trace, x: Value, scale: Any, bias: Any = None, axis: int = -1, **attributes: Any
) -> Value:
    shape, eps = x.shape[axis:], attributes.get("epsilon", 1e-5)
    [x], _ = trace.arrange([x], range(-len(shape), 0))
    weights = {
        "weight": np.ones(shape) * scale,
        "bias": np.zeros(shape) + (0 if bias is None else bias),
    }
    weights = {name: array.reshape(shape) for name, array in weights.items()}
    return trace.add("layer_norm", x, weights=weights, shape=list(shape), eps=eps)


def _instance_norm(trace: Trace, x: Value, scale: Any, bias: Any, epsilon: float = 1e-5) -> Value:
    rows = trace.view(x, (*x.shape[:2], int(np.prod(x.shape[2:]))))
    standard = _layer_norm(trace, rows, 1, epsilon=epsilon)
    return trace.add("add", trace.add("mul", standard, scale[:, None]), bias[:, None])


def _prelu(trace: Trace, x: Value, slope: Any) -> Value:
    by_channel = (slope.size,) + (1,) * (len(x.shape) - 2)
    if slope.size == 1 or (x.shape[0] == 1 and slope.shape[-len(by_channel) :] == by_channel):
        return trace.add("prelu", x, weights={"weight": slope.ravel()}, channels=slope.size)
    [x, slope], _ = trace.arrange([x, slope])
    positive = trace.add("relu", x)
    return trace.add("add", positive, trace.add("mul", trace.add("sub", x, positive), slope))


def _arithmetic(kind: str, trace: Trace, a: Any, b: Any) -> Value:
    if kind in ("add", "mul") and isinstance(a, np.ndarray):
        a, b = b, a
    per_channel = (3,) if trace.is_channels_last else (3, 1, 1)
    is_per_channel = isinstance(b, np.ndarray) and (
        b.size == 1 or (b.size == 3 and b.shape[-len(per_channel) :] == per_channel)
    )
    if trace.is_at_start(a) and is_per_channel and (kind in ("add", "sub") or b.min() > 0):
        return _rescale_input(kind, trace, b.ravel())
    if kind == "add" and isinstance(b, np.ndarray) and b.shape == a.shape[-1:]:
        step = trace.step_of(a)
        if step and step.layer.kind == "dense" and b.shape == step.weights["weight"].shape[:1]:
            bias = b + np.asarray(step.weights.get("bias", 0))
            return _linear(trace, step.operands[0], step.weights["weight"], bias)
    return _elementwise(kind, trace, a, b)


def _rescale_input(kind: str, trace: Trace, operand: np.ndarray) -> Value:
    mean, std = np.array(trace.spec.mean), np.array(trace.spec.std)
    if kind in ("add", "sub"):
        mean = mean + std * operand * (1 if kind == "sub" else -1)
    else:
        std = std * operand if kind == "div" else std / operand
    return trace.restart(replace(trace.spec, mean=tuple(mean.tolist()), std=tuple(std.tolist())))


def _elementwise(kind: str, trace: Trace, *inputs: Any, **settings: Any) -> Value:
    shape = np.broadcast_shapes(*(each.shape for each in inputs))
    return replace(trace.add(kind, *trace.arrange(inputs)[0], **settings), shape=shape)


def _across(kind: str, trace: Trace, *inputs: Any) -> Value:
    return reduce(partial(_elementwise, kind, trace), inputs)


def _reduce(kind: str, trace: Trace, x: Value, axes: Any = None, **_: Any) -> Value:
    [x], axes = trace.arrange([x], range(len(x.shape)) if axes is None else axes)
    if kind == "mean" and len(x.shape) == 4 and sorted(axes) == [2, 3]:
        return trace.add("global_pool", x)
    return trace.add(kind, x, **{} if kind == "length" and axes == [1] else {"axes": axes})


def _normalise(trace: Trace, x: Value, axis: int = -1, p: int = 2) -> Value:
    require(p == 2, "it is no Euclidean norm")
    [x], axes = trace.arrange([x], [axis])
    return trace.add("div", x, _reduce("length", trace, x, axes))


def _clip(trace: Trace, x: Value, min: Any = None, max: Any = None) -> Value:
    low, high = (
        None if v is None or not np.isfinite(v) else np.ravel(v).item() for v in (min, max)
    )
    return trace.add("clip", x, low=low, high=high)


def _power(trace: Trace, x: Value, exponent: Any) -> Value:
    return trace.add("power", x, exponent=float(np.ravel(exponent).item()))


_OF_EACH_NUMBER = {
    "Abs": "abs",
    "Erf": "erf",
    "Exp": "exp",
    "Greater": "greater",
    "HardSwish": "hard_swish",
    "Log": "log",
    "Mish": "mish",
    "Neg": "negate",
    "Reciprocal": "reciprocal",
    "Relu": "relu",
    "Sigmoid": "sigmoid",
    "Softplus": "softplus",
    "Sqrt": "sqrt",
    "Tanh": "tanh",
    "Where": "where",
}
_KEEP_NUMBERS = ("Cast", "Dropout", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")

OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: partial(_elementwise, kind) for name, kind in _OF_EACH_NUMBER.items()},
    **{name: partial(_arithmetic, name.lower()) for name in ("Add", "Sub", "Mul", "Div")},
    **dict.fromkeys(_KEEP_NUMBERS, _unchanged),
    "Attention": _attention,
    "AveragePool": partial(_pool, "mean_pool"),
    "BatchNormalization": _batch_norm,
    "Clip": _clip,
    "Concat": _concat,
    "Conv": _conv,
    "Einsum": _einsum,
    "Elu": lambda trace, x, alpha=1.0: trace.add("elu", x, scale=alpha),
    "Expand": _tile,
    "Gather": _gather,
    "Gelu": lambda trace, x, approximate=b"none": trace.add(
        "gelu", x, approximate=approximate.decode()
    ),
    "Gemm": _gemm,
    "GlobalAveragePool": lambda trace, x: _reduce("mean", trace, x, range(2, len(x.shape))),
    "GlobalMaxPool": lambda trace, x: _reduce("largest", trace, x, range(2, len(x.shape))),
    "HardSigmoid": lambda trace, x, alpha=0.2, beta=0.5: trace.add(
        "hard_sigmoid", x, slope=alpha, offset=beta
    ),
    "InstanceNormalization": _instance_norm,
    "LayerNormalization": _layer_norm,
    "LeakyRelu": lambda trace, x, alpha=0.01: trace.add("leaky_relu", x, slope=alpha),
    "Less": lambda trace, a, b: _elementwise("greater", trace, b, a),
    "LpNormalization": _normalise,
    "MatMul": _matmul,
    "Max": partial(_across, "max"),
    "MaxPool": partial(_pool, "max_pool"),
    "Min": partial(_across, "min"),
    "Pad": _pad,
    "Pow": _power,
    "PRelu": _prelu,
    "ReduceL2": partial(_reduce, "length"),
    "ReduceMax": partial(_reduce, "largest"),
    "ReduceMean": partial(_reduce, "mean"),
    "ReduceSum": partial(_reduce, "sum"),
    "ReduceSumSquare": lambda trace, x, *axes, **attributes: _reduce(
        "sum", trace, _elementwise("mul", trace, x, x), *axes, **attributes
    ),
    "Resize": _resize,
    "Slice": _slice,
    "Softmax": _softmax,
    "SpaceToDepth": _space_to_depth,
    "Split": _split,
    "Sum": partial(_across, "add"),
    "Tile": _tile,
    "Transpose": _transpose,
}
