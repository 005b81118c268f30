"""ONNX operators as our layers. Each takes a node's inputs in order, and attributes by name."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from msml.models.onnx.tracing import Trace, Value, require


def _window(x: Value, attributes: dict[str, Any]) -> tuple[list[int], list[int]]:
    """Strides, and padding as top, left, bottom, right."""
    require(len(x.shape) == 4, "it is not two-dimensional")
    require(attributes.get("auto_pad", b"NOTSET") in (b"NOTSET", b"VALID"), "it uses auto_pad")
    return attributes.get("strides", [1, 1]), attributes.get("pads", [0, 0, 0, 0])


def _conv(trace: Trace, x: Value, weight: Any, bias: Any = None, **attributes: Any) -> Value:
    stride, (top, left, bottom, right) = _window(x, attributes)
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
    stride, pads = _window(x, attributes)
    require(pads[:2] == pads[2:], "its padding is uneven")
    settings: dict[str, Any] = {"round_up": bool(attributes.get("ceil_mode"))}
    if kind == "mean_pool":
        settings["count_padding"] = bool(attributes.get("count_include_pad"))
    return trace.add(kind, x, kernel=kernel_shape, stride=stride, padding=pads[:2], **settings)


def _gemm(trace: Trace, x: Value, weight: Any, bias: Any = None, **attributes: Any) -> Value:
    require(isinstance(weight, np.ndarray), "it multiplies two feature maps")
    require(len(x.shape) == 2 and not attributes.get("transA"), "it does not take one row a face")
    weight = attributes.get("alpha", 1) * (weight if attributes.get("transB") else weight.T)
    outputs, inputs = weight.shape
    if bias is not None:
        bias = attributes.get("beta", 1) * np.broadcast_to(bias.ravel(), outputs)
    weights = {"weight": weight, "bias": bias}
    return trace.add(
        "linear", x, weights=weights, inputs=inputs, outputs=outputs, bias=bias is not None
    )


def _batch_norm(trace: Trace, x: Value, *arrays: Any, epsilon: float = 1e-5, **_: Any) -> Value:
    weights = dict(zip(("weight", "bias", "running_mean", "running_var"), arrays, strict=True))
    kind = "batch_norm_2d" if len(x.shape) == 4 else "batch_norm_1d"
    return trace.add(kind, x, weights=weights, channels=x.shape[1], eps=epsilon)


def _prelu(trace: Trace, x: Value, slope: Any) -> Value:
    return trace.add("prelu", x, weights={"weight": slope.ravel()}, channels=slope.size)


def _arithmetic(kind: str, trace: Trace, a: Any, b: Any) -> Value:
    if kind in ("add", "mul") and isinstance(a, np.ndarray):
        a, b = b, a
    per_channel = (3,) if trace.is_channels_last else (3, 1, 1)
    is_per_channel = isinstance(b, np.ndarray) and (
        b.size == 1 or (b.size == 3 and b.shape[-len(per_channel) :] == per_channel)
    )
    if not (trace.is_at_start(a) and is_per_channel and (kind in ("add", "sub") or b.min() > 0)):
        return trace.add(kind, a, b)
    mean, std, operand = np.array(trace.spec.mean), np.array(trace.spec.std), b.ravel()
    if kind in ("add", "sub"):
        mean = mean + std * operand * (1 if kind == "sub" else -1)
    else:
        std = std * operand if kind == "div" else std / operand
    return trace.restart(replace(trace.spec, mean=tuple(mean.tolist()), std=tuple(std.tolist())))


def _resize(
    trace: Trace, x: Value, _: Any = None, scales: Any = None, sizes: Any = None, **attributes: Any
) -> Value:
    require(attributes.get("mode") == b"linear", "it is not bilinear")
    shape = [int(size) for size in (scales * x.shape if sizes is None else sizes)]
    require(shape[-3:-2] in ([], [x.shape[1]]), "it resizes the channels")
    if trace.is_at_start(x) and not trace.spare_columns and shape[-1] == shape[-2]:
        return trace.restart(replace(trace.spec, size=shape[-1]))
    return trace.add("resize", x, size=shape[-2:])


def _transpose(trace: Trace, x: Value, perm: list[int]) -> Value:
    require(perm[0] == 0, "it mixes the faces of a batch")
    if trace.is_at_start(x) and perm == ([0, 3, 1, 2] if trace.is_channels_last else [0, 2, 3, 1]):
        trace.is_channels_last = not trace.is_channels_last
        return trace.restart(trace.spec)
    return trace.add("permute", x, axes=perm)


def _gather(trace: Trace, x: Value, indices: Any, axis: int = 0) -> Value:
    colours = 3 if trace.is_channels_last else 1
    if trace.is_at_start(x) and axis % 4 == colours and indices.tolist() == [2, 1, 0]:
        spec, is_rgb = trace.spec, trace.spec.channel_order == "RGB"
        swapped = replace(spec, mean=spec.mean[::-1], std=spec.std[::-1])
        return trace.restart(replace(swapped, channel_order="BGR" if is_rgb else "RGB"))
    require(axis == 1 and indices.shape == (3,), "it does not reorder the colours")
    starts = indices % x.shape[1]
    return trace.add("join", *(_slice(trace, x, [start], [start + 1], [1]) for start in starts))


def _reshaped(trace: Trace, x: Value, shape: tuple[int, ...]) -> Value:
    require(shape[0] == 1, "it mixes the faces of a batch")
    return x if shape == x.shape else trace.add("reshape", x, shape=list(shape[1:]))


def _reshape(trace: Trace, x: Value, shape: Any, **_: Any) -> Value:
    # The first entry is the batch size, whatever number the file was traced with.
    rest = [int(size) or x.shape[axis] for axis, size in enumerate(shape)][1:]
    return _reshaped(trace, x, np.empty(x.shape, bool).reshape(1, *rest).shape)


def _flatten(trace: Trace, x: Value, axis: int = 1) -> Value:
    require(axis == 1, "it does not keep one row a face")
    return _reshaped(trace, x, (1, x.example.numel()))


def _change_axes(change: Any, trace: Trace, x: Value, axes: Any) -> Value:
    return _reshaped(trace, x, change(np.empty(x.shape, bool), tuple(axes)).shape)


def _mean(trace: Trace, x: Value, axes: Any, keepdims: int = 1, **_: Any) -> Value:
    require(sorted(axis % 4 for axis in axes) == [2, 3], "it is no mean over rows and columns")
    pooled = trace.add("global_pool", x)
    return pooled if keepdims else _flatten(trace, pooled)


def _length(trace: Trace, x: Value, axes: Any, keepdims: int = 1, **_: Any) -> Value:
    require([axis % len(x.shape) for axis in axes] == [1] and keepdims, "it is not per face")
    return trace.add("length", x)


def _normalise(trace: Trace, x: Value, axis: int = -1, p: int = 2) -> Value:
    require(p == 2, "it is no Euclidean norm")
    return trace.add("div", x, _length(trace, x, [axis]))


def _clip(trace: Trace, x: Value, min: Any = None, max: Any = None) -> Value:
    low, high = (None if v is None or not np.isfinite(v) else float(v) for v in (min, max))
    return trace.add("clip", x, low=low, high=high)


def _concat(trace: Trace, *inputs: Value, axis: int) -> Value:
    require(axis % len(inputs[0].shape) == 1, "it does not join channels")
    return trace.add("join", *inputs)


def _slice(trace: Trace, x: Value, starts: Any, ends: Any, axes: Any, steps: Any = (1,)) -> Value:
    if list(steps) == [-1]:
        indices = np.arange(x.shape[axes[0]])[int(starts[0]) : int(ends[0]) : -1]
        return _gather(trace, x, indices, axes[0])
    require(list(axes) == [1] and list(steps) == [1], "it does not take a run of channels")
    start, end, _ = slice(int(starts[0]), int(ends[0])).indices(x.shape[1])
    return trace.add("slice", x, start=start, end=end)


def _split(
    trace: Trace, x: Value, split: Any = None, axis: int = 0, num_outputs: int = 2
) -> list[Value]:
    sizes = [x.shape[1] // num_outputs] * num_outputs if split is None else split
    spans = zip(accumulate(sizes), sizes, strict=True)
    return [_slice(trace, x, [end - size], [end], [axis]) for end, size in spans]


def _pad(trace: Trace, x: Value, pads: Any, value: Any = None, mode: bytes = b"constant") -> Value:
    sides = [int(pads[index]) for index in (3, 7, 2, 6)]
    if mode != b"constant":
        return trace.add("pad", x, sides=sides, mode=mode.decode().replace("edge", "replicate"))
    if pads[1] or pads[5]:
        sides += [int(pads[1]), int(pads[5])]
    return trace.add("pad", x, sides=sides, **{"value": np.ravel(value).item()} if value else {})


def _unchanged(trace: Trace, x: Value, *_: Any, **__: Any) -> Value:
    return x


def _plain(kind: str, trace: Trace, *inputs: Value) -> Value:
    return trace.add(kind, *inputs)


OPERATORS: dict[str, Callable[..., Any]] = {
    "Add": partial(_arithmetic, "add"),
    "AveragePool": partial(_pool, "mean_pool"),
    "BatchNormalization": _batch_norm,
    "Cast": _unchanged,
    "Clip": _clip,
    "Concat": _concat,
    "Conv": _conv,
    "Div": partial(_arithmetic, "div"),
    "Dropout": _unchanged,
    "Expand": _unchanged,  # The arithmetic that follows broadcasts by itself.
    "Flatten": _flatten,
    "Gather": _gather,
    "Gemm": _gemm,
    "GlobalAveragePool": partial(_plain, "global_pool"),
    "HardSigmoid": lambda trace, x, alpha=0.2, beta=0.5: trace.add(
        "hard_sigmoid", x, slope=alpha, offset=beta
    ),
    "HardSwish": partial(_plain, "hard_swish"),
    "Identity": _unchanged,
    "LeakyRelu": lambda trace, x, alpha=0.01: trace.add("leaky_relu", x, slope=alpha),
    "LpNormalization": _normalise,
    "MatMul": _gemm,
    "Max": partial(_plain, "max"),
    "MaxPool": partial(_pool, "max_pool"),
    "Mul": partial(_arithmetic, "mul"),
    "Pad": _pad,
    "PRelu": _prelu,
    "ReduceL2": _length,
    "ReduceMean": _mean,
    "Relu": partial(_plain, "relu"),
    "Reshape": _reshape,
    "Resize": _resize,
    "Shape": lambda trace, x, start=0, end=None: np.array(x.shape[start:end], np.int64),
    "Sigmoid": partial(_plain, "sigmoid"),
    "Slice": _slice,
    "Split": _split,
    "Squeeze": partial(_change_axes, np.squeeze),
    "Sub": partial(_arithmetic, "sub"),
    "Tanh": partial(_plain, "tanh"),
    "Transpose": _transpose,
    "Unsqueeze": partial(_change_axes, np.expand_dims),
}
