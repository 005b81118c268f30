"""Thresholds that keep a false-accept rate, and how a model file stores them."""

import json
import math
from collections.abc import Mapping
from itertools import pairwise
from statistics import NormalDist
from typing import Annotated, Any

import numpy as np
from pydantic import Field, model_validator

from msml.config.section import Section, parse_section
from msml.errors import MSMLError

FORMAT_VERSION = 2
METADATA_KEY = "calibration"
GRID = 14
"""A face's *cover* is the covered share of each cell of a GRID × GRID grid, in one row."""
LEAST_QUALITY = 0.25
"""A face of lower quality is too poor to judge."""
TAIL_RATE = 0.01
_PEOPLE_FOR_A_REACH = 8

_Share = Annotated[float, Field(ge=0, le=1)]
_Cosine = Annotated[float, Field(ge=-1, le=1)]


class CoverCurves(Section):
    """How far the threshold rises with what is hidden. The curves are straight between knots."""

    weights: tuple[_Share, ...] = Field(min_length=GRID**2, max_length=GRID**2)
    """What each cell matters to this model. They sum to 1, and weigh a cover into a share."""
    knots: tuple[_Share, ...] = Field(min_length=2)
    each: tuple[float, ...]
    """The change for each face's own hidden share. It may fall, as strangers' scores do."""
    lesser: tuple[float, ...]
    """The rise for the lesser of the two faces' hidden shares."""
    both: tuple[float, ...]
    """The rise for the share that is hidden in the same place on both."""
    too_covered: _Share | None = None
    """The hidden share above which the true person seldom passes."""

    @model_validator(mode="after")
    def _check_curves(self) -> "CoverCurves":
        rising = (self.knots, self.lesser, self.both)
        if any(len(curve) != len(self.knots) or curve[0] for curve in (*rising, self.each)):
            raise ValueError("each curve needs a value for each knot, starting from 0")
        if any(after < before for curve in rising for before, after in pairwise(curve)):
            raise ValueError("`knots`, `lesser` and `both` must not fall")
        return self

    def hidden(self, cover: np.ndarray) -> np.ndarray:
        """The weighted share (N,) of each cover (N, GRID²)."""
        return cover @ np.asarray(self.weights, np.float32)

    def rise(self, cover: np.ndarray, others: np.ndarray, paired: bool = False) -> np.ndarray:
        """What is added to the bare faces' threshold: (N, M), or (N,) for `paired` rows."""
        first, second = self.hidden(cover), self.hidden(others)
        if paired:
            both = self.hidden(cover * others)
        else:
            first, both = first[:, None], (cover * np.asarray(self.weights, np.float32)) @ others.T
        rise = np.interp(both, self.knots, self.both)
        rise += np.interp(first, self.knots, self.each)
        rise += np.interp(second, self.knots, self.each)
        rise += np.minimum(*(np.interp(side, self.knots, self.lesser) for side in (first, second)))
        return rise

    def least_rise(self, cover: np.ndarray) -> np.ndarray:
        """A bound (N,) below each face's rise against any other face."""
        return np.interp(self.hidden(cover), self.knots, self.each) + min(self.each)


class QualityCurve(Section):
    """How far the threshold rises as the better of two faces gets poorer."""

    knots: tuple[_Share, ...] = Field(min_length=2)
    """Qualities, from the lowest. The curve is straight between them."""
    rise: tuple[Annotated[float, Field(ge=0)], ...]
    lengths: tuple[float, float] | None = None
    """The lengths of an embedding that stand for LEAST_QUALITY and for a quality of 1."""

    @model_validator(mode="after")
    def _check_curve(self) -> "QualityCurve":
        if len(self.rise) != len(self.knots):
            raise ValueError("`rise` needs a value for each knot")
        if any(b <= a for each in (self.knots, self.lengths or ()) for a, b in pairwise(each)):
            raise ValueError("`knots` and `lengths` must rise")
        return self

    def quality_of(self, lengths: np.ndarray) -> np.ndarray:
        """Most recognisers give a shorter embedding for a face that they see less of."""
        if self.lengths is None:
            return np.ones(len(lengths))
        return np.interp(lengths, self.lengths, (LEAST_QUALITY, 1))

    def rise_at(self, quality: np.ndarray) -> np.ndarray:
        return np.interp(quality, self.knots, self.rise).astype(np.float32)


class StrangerTail(Section):
    """The highest similarities of bare strangers, as an exponential tail."""

    start: _Cosine
    """The similarity that a share TAIL_RATE of them pass."""
    slope: float = Field(ge=0, le=1)
    """The rise in threshold that lets in e times fewer."""
    reach: float | None = None
    """`reach_of` the people that it was fitted on."""

    @classmethod
    def guess(cls, threshold: float, rate: float) -> "StrangerTail":
        """From one threshold and its rate, as if the similarities were normal around 0."""
        slope = min(abs(threshold) / NormalDist().inv_cdf(min(rate, 0.1)) ** 2, 0.1)
        start = threshold + slope * math.log(rate / TAIL_RATE)
        return cls(start=min(max(start, -1), 1), slope=slope)

    def threshold(self, rate: float) -> float:
        return self.start + self.slope * math.log(TAIL_RATE / rate)


class Calibration(Section):
    """What `msml-calibrate` adds to a model. Thresholds are cosines."""

    format_version: int = Field(default=FORMAT_VERSION, ge=1)
    far: float = Field(gt=0, lt=1)
    """The share of pairs of strangers that may be accepted."""
    people: int = Field(ge=2)
    """How many people it was fitted on."""
    space: str | None = None
    """The embedding space that it holds for."""
    threshold: _Cosine
    """For two good, bare faces."""
    far_under_cover: _Share
    """The worst rate that was measured for `threshold` without the help of masks."""
    threshold_under_cover: _Cosine
    """The threshold that keeps `far` under cover without masks."""
    cover: CoverCurves | None = None
    """None for a model that gives no masks."""
    quality: QualityCurve | None = None
    """None in format 1, as is `tail`."""
    tail: StrangerTail | None = None

    def stranger_tail(self) -> StrangerTail:
        return self.tail or StrangerTail.guess(self.threshold, self.far)

    def quality_curve(self) -> QualityCurve:
        """Where none was fitted, one that lets in 20 times fewer of the poorest strangers."""
        rise = math.log(20) * self.stranger_tail().slope
        return self.quality or QualityCurve(knots=(LEAST_QUALITY, 0.85), rise=(rise, 0))


def reach_of(embeddings: np.ndarray, people: np.ndarray, side: int = 0) -> float:
    """How alike these people are: three deviations above their strangers' mean similarity.

    Unlike a high quantile, a few people show it. `side` of -1 errs low. Of too few, it is -1.
    """
    count = len(np.unique(people))
    if count < _PEOPLE_FOR_A_REACH:
        return -1
    strangers = (embeddings @ embeddings.T)[people[:, None] != people]
    usual = strangers.clip(None, np.quantile(strangers, 0.98))  # Not one person under two names.
    return float(usual.mean() + usual.std() * (3 + side / 2 / math.sqrt(count)))


def describe_rate(rate: float) -> str:
    """A share in words, such as '1 in 1,000'."""
    if rate > 0.1:
        return f"{100 * rate:.0f} in 100"
    return f"1 in {float(f'{1 / rate:.3g}'):,.0f}" if rate else "no"


def parse_calibration(values: Any) -> Calibration | None:
    """The calibration that a file holds as JSON values, if any."""
    if values is None:
        return None
    version = values.get("format_version") if isinstance(values, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise MSMLError(
            f"its calibration is in format {version}, and this MSML reads up to format "
            f"{FORMAT_VERSION}. Upgrade MSML."
        )
    calibration = parse_section(Calibration, values, "its calibration is damaged")
    return calibration.model_copy(update={"format_version": FORMAT_VERSION})


def calibration_to_metadata(calibration: Calibration | None) -> dict[str, str]:
    """ONNX metadata. Programs that know only `cosine_threshold` get the one for bare faces."""
    if calibration is None:
        return {}
    return {
        METADATA_KEY: calibration.model_dump_json(),
        "cosine_threshold": repr(calibration.threshold),
    }


def calibration_from_metadata(metadata: Mapping[str, str]) -> Calibration | None:
    try:
        return parse_calibration(json.loads(metadata.get(METADATA_KEY, "null")))
    except (ValueError, RecursionError):
        raise MSMLError("its calibration is damaged. Copy the file again.") from None
