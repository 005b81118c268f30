"""The interface of a scoring task, and the records that it gives."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from msml.errors import MSMLError
from msml.evaluation.conditions import Condition, Occlusion
from msml.evaluation.embedding import fitted, predict_occluded
from msml.evaluation.scores import mean_of_defined
from msml.evaluation.study import FixedThreshold, Study
from msml.metrics.roc import Roc, rate_key, unmeasurable_rates

Chosen = np.ndarray | slice
"""Some of a task's pairs or probes, as a boolean mask, or all of them."""


class SeenFace(NamedTuple):
    """A face as a model got it, with the occlusion mask that the model predicts, if any."""

    name: str
    face: np.ndarray
    predicted: np.ndarray | None
    set_name: str | None = None
    """Its set, if the faces of its pair are from two."""


class Mistake(NamedTuple):
    """A false reject of a genuine pair (`same`), or a false accept of an impostor pair."""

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
    """Each trial's person, for the figures whose intervals count a person as one draw."""
    groups: Mapping[str, "Outcome"] = field(default_factory=dict)


class ScoringTask(ABC):
    """One set of faces, and the protocol by which models are scored on it."""

    kind: str
    """The JSON key of its source, after the flag of `msml-eval` that asks for it."""
    headline: str
    """The key of the figure by which models are compared."""
    usual_rates: Sequence[float]
    """The FARs that are reported unless the user chooses."""
    usual_headline_rate: float | None = None
    """For a headline that is a TAR, its FAR."""
    mistakes_of_a_kind = 3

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
    def baseline(self) -> "ScoringTask":
        """The task whose faces, as given, count as the clean ones for this one's."""
        return self

    def outcome(self, name: str, condition: Condition) -> Outcome:
        """Score the model `name` on the whole set, and on each group."""
        summarise = self._measure(name, condition)
        groups = {group: summarise(chosen) for group, chosen in self.groups.items()}
        return replace(summarise(slice(None)), groups=groups)

    def count_of(self, group: str) -> int:
        return int(self.groups[group].sum())

    def mistakes(self, name: str, condition: Condition) -> list[Mistake]:
        """The worst errors of an outcome that has been asked for already."""
        return []

    @abstractmethod
    def sample(self, count: int) -> list[np.ndarray]:
        """Up to `count` of its faces, spread over the set."""

    @abstractmethod
    def _measure(self, name: str, condition: Condition) -> Callable[[Chosen], Outcome]:
        """Run the models, and return a function that scores any part of the set."""

    def _on_gallery(self, occlusion: Occlusion | None) -> Occlusion | None:
        """What the gallery wears while the probes wear `occlusion`."""
        return None if self.study.covered_side == "first" else occlusion

    def _as_seen(
        self, name: str, condition: Condition, *pair: tuple[str, np.ndarray, int]
    ) -> list[SeenFace]:
        """A probe and a gallery face in the first repeat, from their names, crops and positions."""
        study, seen = self.study, []
        occlusion = study.draws(condition)[0]
        sides = (name, occlusion), (study.enroller(name), self._on_gallery(occlusion))
        for (embedder, drawn), (file, crop, position) in zip(sides, pair, strict=True):
            model = study.models[embedder]
            face = drawn.apply(fitted(model, crop), position)[0] if drawn else fitted(model, crop)
            predicted = predict_occluded(model, [face])[0] if model.has_segmentation else None
            seen.append(SeenFace(file, face, predicted))
        return seen

    def _roc_figures(self, curves: Sequence[Roc], impostor_pairs: int) -> dict[str, Any]:
        """AUC, EER and TARs, averaged over the repeats' curves. Without curves they are None."""
        return {
            "auc": mean_of_defined(roc.auc for roc in curves),
            "eer": mean_of_defined(roc.eer for roc in curves),
            "tar_at_far": {
                rate_key(far): mean_of_defined(roc.true_accepts_at(far) for roc in curves)
                for far in self.rates
            },
            "stranger_pairs": impostor_pairs,
            "unmeasurable_rates": unmeasurable_rates(self.rates, impostor_pairs),
        }

    @staticmethod
    def _threshold_figures(fixed: FixedThreshold | None) -> dict[str, Any]:
        cosine, source, *_ = fixed or (None, None)
        return {"fixed_threshold": cosine, "fixed_threshold_source": source}


def means(trials: Mapping[str, np.ndarray]) -> dict[str, float | None]:
    return {key: float(values.mean()) if len(values) else None for key, values in trials.items()}
