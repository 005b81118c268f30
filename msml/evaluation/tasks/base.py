"""What every way of scoring offers."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from msml.errors import MSMLError
from msml.evaluation.conditions import Condition, Occlusion
from msml.evaluation.embedding import Model, fitted, predict_covered
from msml.evaluation.scores import mean_of_defined
from msml.evaluation.study import FixedThreshold, Study
from msml.metrics.roc import Roc, rate_key, unmeasurable_rates

SAMPLE_SIZE = 16
MISTAKES_OF_A_KIND = 3
FIXED, CALIBRATED = "", "calibrated_"
"""How the keys of figures begin: at the fixed threshold, and by a model's calibration."""
Chosen = np.ndarray | slice
"""Some of a task's pairs or probes, as a boolean mask, or all of them."""
Measured = TypeVar("Measured")


class SeenFace(NamedTuple):
    """A face as a model got it, with what that model takes to be covered."""

    name: str
    face: np.ndarray
    predicted: np.ndarray | None
    set_name: str | None = None
    """Where the faces of a pair are from two sets, its own."""

    @classmethod
    def by(
        cls, model: Model, name: str, face: np.ndarray, occlusion: Occlusion | None, position: int
    ) -> "SeenFace":
        face = fitted(model, face)
        if occlusion is not None:
            face, _ = occlusion.apply(face, position)
        return cls(
            name, face, predict_covered(model, [face])[0] if model.has_segmentation else None
        )


class Mistake(NamedTuple):
    """A pair on the wrong side of the threshold."""

    same: bool
    similarity: float
    faces: Sequence[SeenFace]
    pair: int | None = None
    """Its place in a pair file, from 0."""


@dataclass(frozen=True)
class Outcome:
    """The scores of one model under one condition."""

    figures: dict[str, Any]
    trials: dict[str, np.ndarray]
    """For some of the figures, the value for each pair or probe, of which it is the mean."""
    roc: Roc | None = None
    people: Mapping[str, np.ndarray] = field(default_factory=dict)
    """Whose each trial is, for the figures whose intervals draw people."""
    groups: Mapping[str, "Outcome"] = field(default_factory=dict)


class ScoringTask(ABC, Generic[Measured]):
    """One set of faces, and the question that models are asked of it."""

    kind: str
    """The JSON key of its source, after the flag of `msml-eval` that asks for it."""
    headline: str
    """The key of the figure by which models are compared."""
    usual_rates: Sequence[float]
    """The false-accept rates that are reported unless the user chooses."""
    usual_headline_rate: float | None = None
    """For a headline that is taken at a false-accept rate."""

    def __init__(self, study: Study, source: str, count: int) -> None:
        if study.covered_side == "published" and self.kind != "pairs":
            raise MSMLError("--cover published is for --pairs. For the rest, use --cover both.")
        self.study = study
        self.source = self.set_name = source
        self.count = count
        self.rates = study.rates or self.usual_rates
        self.details: dict[str, Any] = {}
        """Further keys of its JSON objects."""
        if self.usual_headline_rate:
            self.details["far"] = study.rates[0] if study.rates else self.usual_headline_rate
        self.groups: Mapping[str, np.ndarray] = {}

    @property
    def baseline(self) -> "ScoringTask[Any]":
        """The task whose faces, as given, count as the bare ones for this one's."""
        return self

    def outcome(self, name: str, condition: Condition) -> Outcome:
        measured = self._measure(name, condition)
        groups = {group: self._summarise(measured, each) for group, each in self.groups.items()}
        return replace(self._summarise(measured, slice(None)), groups=groups)

    def count_of(self, group: str) -> int:
        return int(self.groups[group].sum())

    def mistakes(self, name: str, condition: Condition) -> list[Mistake]:
        """The worst errors of an outcome that has been asked for already."""
        return []

    @abstractmethod
    def sample(self) -> list[np.ndarray]:
        """A few of its faces."""

    @abstractmethod
    def _measure(self, name: str, condition: Condition) -> Measured:
        """Run the models."""

    @abstractmethod
    def _summarise(self, measured: Measured, chosen: Chosen, /) -> Outcome: ...


def roc_figures(curves: Sequence[Roc], rates: Sequence[float], strangers: int) -> dict[str, Any]:
    """The figures of ROC curves, averaged over the repeats; None without curves."""
    return {
        "auc": mean_of_defined(roc.auc for roc in curves),
        "eer": mean_of_defined(roc.eer for roc in curves),
        "tar_at_far": {
            rate_key(rate): mean_of_defined(roc.true_accepts_at(rate) for roc in curves)
            for rate in rates
        },
        "stranger_pairs": strangers,
        "unmeasurable_rates": unmeasurable_rates(rates, strangers),
    }


def threshold_figures(fixed: FixedThreshold | None) -> dict[str, Any]:
    cosine, source, *_ = fixed or (None, None)
    return {"fixed_threshold": cosine, "fixed_threshold_source": source}


def means(trials: Mapping[str, np.ndarray]) -> dict[str, float | None]:
    return {key: float(values.mean()) if len(values) else None for key, values in trials.items()}
