"""Rewriting the forms that PyTorch exports and OpenCV cannot read."""

from typing import Any

import numpy as np
from onnxscript import ir, rewriter
from onnxscript.rewriter.pattern import RewriteRule, RewriteRuleClassBase

_RESIZE_ATTRIBUTES = {"mode", "coordinate_transformation_mode", "nearest_mode"}
_BACKWARDS = [-1, -(2**63), -1]  # Start, end and step.


def make_portable(model: Any) -> None:
    """Change `model`, which is in onnxscript's form, and keep its results."""
    rules = [
        RewriteRule(_slice, _mirror_by_product, _is_mirroring),
        RewriteRule(_clip_from_below, _clip_on_both_sides),
        RewriteRule(_halved_first, _halved_last),
        _PlainResize.rule(),
    ]
    rewriter.rewrite(model, rules)


def _constant(op: Any, array: np.ndarray) -> Any:
    return op.Constant(value=ir.tensor(array))


def _number(value: Any) -> Any:
    tensor = ir.convenience.get_const_tensor(value)
    return tensor.numpy().item() if tensor is not None and tensor.size == 1 else None


def _slice(op: Any, x: Any, start: Any, end: Any, axis: Any, step: Any) -> Any:
    return op.Slice(x, start, end, axis, step)


def _is_mirroring(_: Any, x: Any, start: Any, end: Any, axis: Any, step: Any) -> bool:
    return [*map(_number, (start, end, step))] == _BACKWARDS and _number(axis) == 3


def _mirror_by_product(op: Any, x: Any, **_: Any) -> Any:
    """OpenCV 4 misreads a Slice that runs backwards, and onnxruntime gathers columns slowly."""
    mirror = np.eye(x.shape[3], dtype=np.float32)[::-1].copy()
    return op.MatMul(x, _constant(op, mirror))


def _clip_from_below(op: Any, x: Any, low: Any) -> Any:
    return op.Clip(x, low)


def _clip_on_both_sides(op: Any, x: Any, low: Any) -> Any:
    """OpenCV crashes on a Clip that leaves out its upper bound."""
    return op.Clip(x, low, _constant(op, np.array(np.finfo(np.float32).max)))


def _halved_first(op: Any, x: Any, curve: Any) -> Any:
    return op.Mul(x, op.Mul(0.5, curve))


def _halved_last(op: Any, x: Any, curve: Any) -> Any:
    """OpenCV crashes on a GELU whose factors are in PyTorch's new order."""
    return op.Mul(op.Mul(x, curve), _constant(op, np.array(0.5, np.float32)))


class _PlainResize(RewriteRuleClassBase):
    """OpenCV 4 knows Resize only with constant scales and its oldest attributes."""

    def pattern(self, op: Any, x: Any) -> Any:
        return op.Resize(x, _allow_other_inputs=True, _outputs=["resized"])

    def check(self, _: Any, x: Any, resized: Any) -> Any:
        node = resized.producer()
        return len(node.inputs) > 3 or not node.attributes.keys() <= _RESIZE_ATTRIBUTES

    def rewrite(self, op: Any, x: Any, resized: Any) -> Any:
        before, after = x.shape[2:], resized.shape[2:]
        ratios = np.divide(after, before).astype(np.float32)
        # Sizes are rounded down, so a ratio must not be rounded down too.
        ratios = np.where(ratios.astype(float) * before < after, np.nextafter(ratios, 1e9), ratios)
        given = resized.producer().attributes
        kept = {name: given[name] for name in given if name in _RESIZE_ATTRIBUTES}
        return op.Resize(x, None, _constant(op, np.array([1, 1, *ratios], np.float32)), **kept)
