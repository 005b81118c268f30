"""The margins of normalised heads, which turn cosines into logits.

θ is the angle between an embedding and its target class's centre, and each docstring gives the
target logit (`own`). Non-target logits (`rivals`) stay cosines. All logits are multiplied by s.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from msml.errors import MSMLError

# The slope of acos is infinite at ±1.
_LARGEST_COSINE = 1 - 1e-7


class BatchView(NamedTuple):
    """What an adaptive margin may learn from all processes' samples. It carries no gradient."""

    own: Tensor
    """Every sample's cosine to its target class's centre."""
    rival_sum: Callable[[Tensor], Tensor]
    """For a scale s, the batch mean of Σ exp(s·c) over the non-target cosines c."""
    lengths: Tensor
    """Every sample's embedding norm."""


class Margin(nn.Module):
    """The base class of margins. Override `own`, and keep any state to be saved in buffers.

    A subclass is built as `Class(**head.options)`. `s` is the scale that multiplies all logits.
    """

    s: Tensor
    adaptive = False

    def __init__(self, s: float = 64.0) -> None:
        super().__init__()
        self.register_buffer("s", torch.tensor(float(s)))

    def own(self, cosine: Tensor) -> Tensor:
        """The target logits (N,) before scaling, from the target cosines (N,)."""
        return cosine

    def own_by_length(self, cosine: Tensor, lengths: Tensor) -> Tensor:
        """Override this instead of `own` if the margin needs the embeddings' `lengths` (N,)."""
        return self.own(cosine)

    def rivals(self, cosines: Tensor, own: Tensor) -> Tensor:
        """The unscaled non-target logits, from `cosines` (N, C) and the target logits (N, 1)."""
        return cosines

    def start(self, num_classes: int) -> None:
        """Set any state that depends on the number of classes. The head calls this once."""

    def adapt(self, batch: BatchView) -> None:
        """Update the margin's state before a training batch's logits, if `adaptive` is set."""


def _angle(cosine: Tensor) -> Tensor:
    return cosine.clamp(-_LARGEST_COSINE, _LARGEST_COSINE).acos()


def _falling_cosine(angle: Tensor) -> Tensor:
    """cos φ, continued as −2 − cos φ past π so that the logit keeps falling."""
    return torch.where(angle > math.pi, -2 - angle.cos(), angle.cos())


def _keep_finite(state: Tensor, value: Tensor) -> None:
    # An overflowing batch is skipped, and must leave no trace here either.
    state.copy_(torch.where(value.isfinite(), value, state))


class ArcFace(Margin):
    """cos(θ + m − k(θ − a)). With k above 0, this is the paper's adaptive margin."""

    def __init__(self, s: float = 64.0, m: float = 0.48, a: float = 1.2, k: float = 0.0) -> None:
        super().__init__(s)
        self.m, self.a, self.k = float(m), float(a), float(k)

    def own(self, cosine: Tensor) -> Tensor:
        angle = _angle(cosine)
        return _falling_cosine(angle + self.m - self.k * (angle - self.a))


class CosFace(Margin):
    """cos θ − m + k(θ − a)."""

    def __init__(self, s: float = 64.0, m: float = 0.4, a: float = 1.2, k: float = 0.0) -> None:
        super().__init__(s)
        self.m, self.a, self.k = float(m), float(a), float(k)

    def own(self, cosine: Tensor) -> Tensor:
        return cosine - self.m + self.k * (_angle(cosine) - self.a)


class Combined(Margin):
    """cos(m1·θ + m2) − m3."""

    def __init__(self, s: float = 64.0, m1: float = 1.0, m2: float = 0.3, m3: float = 0.2) -> None:
        super().__init__(s)
        self.m1, self.m2, self.m3 = float(m1), float(m2), float(m3)

    def own(self, cosine: Tensor) -> Tensor:
        return _falling_cosine(self.m1 * _angle(cosine) + self.m2) - self.m3


class SphereFace(Combined):
    """cos(mθ)."""

    def __init__(self, s: float = 30.0, m: float = 1.35) -> None:
        super().__init__(s, m1=m, m2=0, m3=0)


class CurricularFace(ArcFace):
    """cos(θ + m). A non-target cosine c above it becomes c(t + c), with t an EMA of cos θ."""

    t: Tensor
    adaptive = True

    def __init__(self, s: float = 64.0, m: float = 0.5) -> None:
        super().__init__(s, m)
        self.register_buffer("t", torch.tensor(0.0))

    def rivals(self, cosines: Tensor, own: Tensor) -> Tensor:
        return torch.where(cosines > own, cosines * (self.t + cosines), cosines)

    def adapt(self, batch: BatchView) -> None:
        _keep_finite(self.t, self.t.lerp(batch.own.mean(), 0.01))


def _first_scale(num_classes: int) -> float:
    if num_classes < 3:
        raise MSMLError("An adaptive scale needs 3 classes or more. Choose another head.kind.")
    return math.sqrt(2) * math.log(num_classes - 1)


def _adapt_scale(s: Tensor, batch: BatchView) -> None:
    median = _angle(batch.own).median().clamp(max=math.pi / 4)
    scale = batch.rival_sum(s).log() / median.cos()
    # With very few classes the formula can fall to zero or below, and never recover.
    _keep_finite(s, torch.where(scale <= 0, s, scale))


class AdaCos(Margin):
    """cos θ, with s = ln(B) / cos(min(π/4, median θ)), where B is the batch's `rival_sum`."""

    adaptive = True

    def __init__(self) -> None:
        super().__init__()

    def start(self, num_classes: int) -> None:
        self.s.fill_(_first_scale(num_classes))

    def adapt(self, batch: BatchView) -> None:
        _adapt_scale(self.s, batch)


class CadFace(CurricularFace):
    """CurricularFace with AdaCos's scale."""

    def __init__(self, m: float = 0.5) -> None:
        super().__init__(m=m)

    def start(self, num_classes: int) -> None:
        self.s.fill_(_first_scale(num_classes))

    def adapt(self, batch: BatchView) -> None:
        super().adapt(batch)
        _adapt_scale(self.s, batch)


class AdaFace(Margin):
    """cos(θ − m·z) − m·(1 + z), where z is the embedding's standardised length, or quality."""

    length_mean: Tensor
    length_std: Tensor
    adaptive = True
    _EPSILON = 1e-3
    _LONGEST = 100.0

    def __init__(self, s: float = 64.0, m: float = 0.4, h: float = 0.333) -> None:
        super().__init__(s)
        self.m, self.h = float(m), float(h)
        self.register_buffer("length_mean", torch.tensor(20.0))
        self.register_buffer("length_std", torch.tensor(100.0))

    def own_by_length(self, cosine: Tensor, lengths: Tensor) -> Tensor:
        above_mean = lengths.clamp(self._EPSILON, self._LONGEST) - self.length_mean
        quality = (self.h * above_mean / (self.length_std + self._EPSILON)).clamp(-1, 1)
        angle = self._clamped(cosine).acos() - self.m * quality
        return angle.clamp(self._EPSILON, math.pi - self._EPSILON).cos() - self.m * (1 + quality)

    def rivals(self, cosines: Tensor, own: Tensor) -> Tensor:
        return self._clamped(cosines)

    def adapt(self, batch: BatchView) -> None:
        clamped = batch.lengths.clamp(self._EPSILON, self._LONGEST)
        lengths = clamped.where(batch.lengths.isfinite(), torch.nan)
        _keep_finite(self.length_mean, self.length_mean.lerp(lengths.mean(), 0.01))
        if len(lengths) > 1:
            _keep_finite(self.length_std, self.length_std.lerp(lengths.std(), 0.01))

    def _clamped(self, cosines: Tensor) -> Tensor:
        return cosines.clamp(self._EPSILON - 1, 1 - self._EPSILON)


MARGINS: dict[str, type[Margin]] = {
    "arcface": ArcFace,
    "cosface": CosFace,
    "sphereface": SphereFace,
    "combined": Combined,
    "curricularface": CurricularFace,
    "adacos": AdaCos,
    "cadface": CadFace,
    "adaface": AdaFace,
}
