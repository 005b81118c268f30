"""What every way of scoring offers: pairs, all pairs, identification and IJB."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from msml.evaluation.conditions import Condition
from msml.evaluation.embedding import predict_covered
from msml.evaluation.protocols import Model
from msml.evaluation.scores import mean_of_defined
from msml.evaluation.study import Study
from msml.metrics.roc import Roc, rate_key, unmeasurable_rates

SAMPLE_SIZE = 16
MISTAKES_OF_A_KIND = 3
Chosen = np.ndarray | slice
"""Some of a task's pairs or probes, as a boolean mask, or all of them."""
Measured = TypeVar("Measured")


class SeenFace(NamedTuple):
    """A face as a model got it, with what that model takes to be covered."""

    name: str
    face: np.ndarray
    predicted: np.ndarray | None

    @classmethod
    def by(cls, model: Model, name: str, face: np.ndarray) -> "SeenFace":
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
    """One model under one condition."""

    figures: dict[str, Any]
    trials: dict[str, np.ndarray]
    """For some of the figures, the value for each pair or probe, of which it is the mean."""
    roc: Roc | None = None
    people: Mapping[str, np.ndarray] = field(default_factory=dict)
    """Whose each trial is, for the figures whose intervals draw people."""
    groups: Mapping[str, "Outcome"] = field(default_factory=dict)


class Task(ABC, Generic[Measured]):
    kind: str
    """The JSON key of its source, after the flag of `msml-eval` that asks for it."""
    headline: str
    """The figure by which models are compared."""
    headline_label: str
    counted: str
    """What `count` counts."""

    def __init__(self, study: Study, source: Path, count: int) -> None:
        self.study = study
        self.source = self.title = str(source)
        self.count = count
        self.details: dict[str, Any] = {}
        """Further keys of its JSON objects."""
        self.groups: Mapping[str, np.ndarray] = {}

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
    """Averaged over the repeats; None without curves."""
    return {
        "auc": mean_of_defined(roc.auc for roc in curves),
        "eer": mean_of_defined(roc.eer for roc in curves),
        "tar_at_far": {
            rate_key(rate): mean_of_defined(roc.true_accepts_at(rate) for roc in curves)
            for rate in rates
        },
        "unmeasurable_rates": unmeasurable_rates(rates, strangers),
    }
