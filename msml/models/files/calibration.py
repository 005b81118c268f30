"""A calibration: a model of the impostor score distribution, as a model file stores it.

`Rule` in `inference/decisions.py` has the formula that turns it into a threshold. A *rise* is
an offset to that threshold, for two faces that are both occluded, poor or young.
"""

import json
import math
from collections.abc import Mapping
from functools import lru_cache
from itertools import pairwise
from statistics import NormalDist
from typing import Annotated, Any, Literal, get_args

import numpy as np
from pydantic import Field, model_validator

from msml.config.section import Section, parse_section
from msml.errors import MSMLError

FORMAT_VERSION = 3
METADATA_KEY = "calibration"
GRID = 14
"""A face's *cover* is its occlusion map: the occluded share of GRID × GRID cells, in a row."""
_Cover = Literal["sunglasses", "mask", "other"]
COVERS: tuple[_Cover, ...] = get_args(_Cover)
"""The types of occlusion, in the order of the columns of a one-hot `occlusion_type`."""
LEAST_QUALITY = 0.25
"""A face of lower quality is refused as too poor."""
USUAL_FAR = 1e-3
"""The default FAR, which a fixed threshold is also taken to keep."""
TAIL_FAR = 0.01
"""The FAR at the start of an `ImpostorTail`."""

# From this quality up, impostors score no higher than in perfect pictures.
_GOOD_QUALITY = 0.9
# The rise for two young faces is σ · clip(gain · (youth − from), 0, most).
_YOUNG_FROM, _YOUNG_GAIN, _YOUNG_MOST = 1.4, 2.2, 3.5
# The younger of the two counts for less, so that an adult who looks young in a mask is spared.
_WEIGHT_OF_THE_YOUNGER = 0.35
# For each of COVERS: how much younger it makes a face look.
_YOUTH_OFFSET = np.array([0, 0.6, 0])

_Share = Annotated[float, Field(ge=0, le=1)]
_Cosine = Annotated[float, Field(ge=-1, le=1)]
_Vector = tuple[Annotated[float, Field(ge=-1e3, le=1e3)], ...]


class ImpostorTail(Section):
    """The highest impostor scores of bare faces, as an exponential tail."""

    start: _Cosine
    """The threshold for TAIL_FAR."""
    slope: float = Field(ge=0, le=1)
    """The rise in threshold that divides the FAR by e."""
    reach: float | None = None
    """Format 2: the impostor score 3σ above the mean, among the people that it was fitted on."""

    @classmethod
    def guess(cls, threshold: float, far: float = USUAL_FAR) -> "ImpostorTail":
        """The tail through one threshold and its FAR, if impostor scores are normal around 0."""
        slope = min(abs(threshold) / NormalDist().inv_cdf(min(far, 0.1)) ** 2, 0.1)
        start = threshold + slope * math.log(far / TAIL_FAR)
        return cls(start=min(max(start, -1), 1), slope=slope)

    def threshold(self, far: float) -> float:
        return self.start + self.slope * math.log(TAIL_FAR / far)


class CoverRise(Section):
    """How much higher impostors score when both faces have one kind of occlusion."""

    level: float = Field(ge=0, le=2)
    direction: _Vector = ()
    """If given, max(a · direction, 0) · max(b · direction, 0) is added for embeddings a and b."""


class ImpostorModel(Section):
    """A recogniser's impostor scores, relative to each face's cohort mean. All are cosines."""

    mean: _Vector = Field(min_length=1)
    """The cohort's mean embedding."""
    spread: float = Field(ge=0, le=1)
    """σ, the standard deviation of impostor scores."""
    margin: float = Field(ge=-2, le=2)
    """How far above their cohort mean a pair of good, bare adults is accepted."""
    tail: ImpostorTail
    """Of the scores less the cohort mean. A search takes its margin from this."""
    poor: float = Field(ge=0, le=2)
    """The rise where both faces have LEAST_QUALITY."""
    covers: dict[_Cover, CoverRise]
    probe_offsets: tuple[_Share, _Share, _Share] = (0.2, 0.2, 0)
    """In σ, for each of COVERS: how much lower such a probe scores against a bare gallery."""
    young: _Vector = ()
    """A face's product with this says how young it looks, in adults' standard deviations."""

    @model_validator(mode="after")
    def _check_sizes(self) -> "ImpostorModel":
        vectors = (self.young, *(each.direction for each in self.covers.values()))
        if any(len(each) not in (0, len(self.mean)) for each in vectors):
            raise ValueError("`young` and each `direction` must be as long as `mean`")
        return self

    def _project(self, embeddings: np.ndarray, axes: int | slice) -> np.ndarray:
        if embeddings.shape[1] != len(self.mean):
            raise MSMLError("This calibration is of another model. Calibrate this one.")
        covers = (self.covers[kind].direction if kind in self.covers else () for kind in COVERS)
        return embeddings @ _as_columns(self.mean, self.young, *covers)[:, axes]

    def cohort_mean(self, embeddings: np.ndarray) -> np.ndarray:
        """Each face's mean impostor score (N,), which is its product with `mean`."""
        return self._project(embeddings, 0)

    def rise_when_poor(self, quality: np.ndarray) -> np.ndarray:
        return np.interp(quality, (LEAST_QUALITY, _GOOD_QUALITY), (self.poor, 0))

    def youth(self, embeddings: np.ndarray, occlusion_type: np.ndarray) -> np.ndarray:
        """How young each face looks (N,), in adults' standard deviations."""
        return self._project(embeddings, 1) - occlusion_type @ _YOUTH_OFFSET

    def rise_when_young(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """For two faces' `youth`. Children are alike to a model that learnt from adults."""
        youth = np.minimum(first, second) + _WEIGHT_OF_THE_YOUNGER * np.abs(first - second)
        return self.spread * (_YOUNG_GAIN * (youth - _YOUNG_FROM)).clip(0, _YOUNG_MOST)

    def occlusion_factors(self, embeddings: np.ndarray, occlusion_type: np.ndarray) -> np.ndarray:
        """A row for each face. The product of two faces' rows is the rise for their occlusions.

        Two different types get the lesser of their levels, since they are sometimes confused.
        """
        levels = np.array([self.covers[k].level if k in self.covers else 0 for k in COVERS])
        # A column for each step up in level, shared by the types of that level or more.
        steps = np.sort(levels)
        shared = occlusion_type @ (levels[:, None] >= steps) * np.diff(steps, prepend=0) ** 0.5
        along = self._project(embeddings, slice(2, None)).clip(0)
        return np.column_stack([shared, occlusion_type * along]).astype(np.float32)

    def as_calibration(self, usual: float, far: float, people: int) -> "Calibration":
        """A calibration of it, with plain thresholds for faces whose cohort mean is `usual`."""
        highest = max((each.level for each in self.covers.values()), default=0)
        threshold, under_cover, start = np.clip(
            usual + np.array([self.margin, self.margin + highest, self.tail.start]), -1, 1
        ).tolist()
        return Calibration(
            far=far,
            people=people,
            threshold=threshold,
            far_under_cover=far,
            threshold_under_cover=under_cover,
            tail=ImpostorTail(start=start, slope=self.tail.slope),
            strangers=self,
        )


class CoverCurves(Section):
    """Formats 1 and 2: the rise by the occluded share, linear between knots."""

    weights: tuple[_Share, ...] = Field(min_length=GRID**2, max_length=GRID**2)
    """What each cell matters to this model. They sum to 1, and weigh a cover into a share."""
    knots: tuple[_Share, ...] = Field(min_length=2)
    each: tuple[float, ...]
    """The change for each face's own hidden share. It may fall, as impostor scores do."""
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


class QualityCurve(Section):
    """Format 2: how far the threshold rises as the better of two faces gets poorer."""

    knots: tuple[_Share, ...] = Field(min_length=2)
    """Qualities, from the lowest. The curve is linear between them."""
    rise: tuple[Annotated[float, Field(ge=0)], ...]
    lengths: tuple[float, float] | None = None
    """The embedding norms that stand for LEAST_QUALITY and for a quality of 1."""

    @model_validator(mode="after")
    def _check_curve(self) -> "QualityCurve":
        if len(self.rise) != len(self.knots):
            raise ValueError("`rise` needs a value for each knot")
        if any(b <= a for each in (self.knots, self.lengths or ()) for a, b in pairwise(each)):
            raise ValueError("`knots` and `lengths` must rise")
        return self

    def quality_of(self, lengths: np.ndarray) -> np.ndarray:
        """Quality from embedding norms, which most recognisers make small for a poor face."""
        if self.lengths is None:
            return np.ones(len(lengths))
        return np.interp(lengths, self.lengths, (LEAST_QUALITY, 1))

    def rise_at(self, quality: np.ndarray) -> np.ndarray:
        return np.interp(quality, self.knots, self.rise).astype(np.float32)


class Calibration(Section):
    """What `msml-calibrate` adds to a model. Its plain thresholds are for other programs."""

    format_version: int = Field(default=FORMAT_VERSION, ge=1)
    far: float = Field(gt=0, lt=1)
    """The FAR that it keeps."""
    people: int = Field(ge=2)
    """How many people it was fitted on."""
    space: str | None = None
    """The embedding space that it holds for."""
    threshold: _Cosine
    """For two good, bare faces of the usual kind."""
    far_under_cover: _Share
    """The worst FAR that was measured for `threshold` alone, under any condition."""
    threshold_under_cover: _Cosine
    """The one threshold that keeps `far` under any occlusion."""
    cover: CoverCurves | None = None
    quality: QualityCurve | None = None
    tail: ImpostorTail | None = None
    """None in format 1."""
    strangers: ImpostorModel | None = None
    """The impostor model, which thresholds follow since format 3, in place of the two curves."""

    def impostor_tail(self) -> ImpostorTail:
        return self.tail or ImpostorTail.guess(self.threshold, self.far)

    def quality_curve(self) -> QualityCurve:
        """The fitted curve, or else one that divides the FAR of the poorest faces by 20."""
        rise = math.log(20) * self.impostor_tail().slope
        return self.quality or QualityCurve(knots=(LEAST_QUALITY, 0.85), rise=(rise, 0))


def as_numbers(vector: np.ndarray) -> tuple[float, ...]:
    return tuple(vector.astype(float).round(5).tolist())


@lru_cache(maxsize=8)
def _as_columns(*vectors: tuple[float, ...]) -> np.ndarray:
    return np.array([each or (0,) * len(vectors[0]) for each in vectors], np.float32).T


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
