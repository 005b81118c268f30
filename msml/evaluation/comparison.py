"""Several models on one task, under identical occlusions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from msml.errors import MSMLError
from msml.evaluation.conditions import CLEAN, Condition
from msml.evaluation.embedding import Cover
from msml.evaluation.intervals import paired_interval, share_interval
from msml.evaluation.protocols import Model
from msml.evaluation.roc import Roc

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Study:
    """What is compared, and how. Models go by the names that the user gave."""

    names: Sequence[str]
    models: Mapping[str, Model]
    """Those in `names`, and the gallery model."""
    conditions: Sequence[Condition] = (CLEAN,)
    gallery: str | None = None
    thresholds: Mapping[str, float | None] = field(default_factory=dict)
    """The cosine that each model is deployed with, where known."""
    cover: Cover = "first"
    fill: str = "black"
    repeats: int = 1
    seed: int = 0

    def __post_init__(self) -> None:
        if self.gallery is None:
            return
        blank = [np.full((112, 112, 3), 255, np.uint8)]
        sizes = {name: model.embed(blank, flip=False).size for name, model in self.models.items()}
        for name, size in sizes.items():
            if size != sizes[self.gallery]:
                raise MSMLError(
                    f"{name} gives embeddings of {size} numbers, and the gallery model "
                    f"{self.gallery} of {sizes[self.gallery]}. Compare them without --gallery."
                )


class Mistake(NamedTuple):
    """A pair on the wrong side of the threshold, as the models saw it."""

    pair: int
    same: bool
    similarity: float
    faces: Sequence[np.ndarray]
    predicted: Sequence[np.ndarray | None]


@dataclass(frozen=True)
class Outcome:
    """One model under one condition."""

    figures: dict[str, Any]
    trials: dict[str, np.ndarray]
    """For some of the figures, the value for each pair or probe, of which it is the mean."""
    roc: Roc | None = None


class Task(Protocol):
    kind: str
    """The flag of `msml-eval` that asks for it, and the JSON key of its source."""
    headline: str
    """The figure by which models are compared."""
    source: str
    count: int
    """Pairs or probes."""

    def outcome(self, name: str, condition: Condition) -> Outcome: ...

    def mistakes(self, name: str, condition: Condition) -> list[Mistake]:
        """The worst errors of an outcome that has been asked for already."""


@dataclass(frozen=True)
class Comparison:
    task: Task
    entries: list[dict[str, Any]]
    """One JSON object per model."""
    outcomes: dict[str, list[Outcome]]
    """By model, in the order of the conditions."""


def compare(task: Task, study: Study) -> Comparison:
    original = study.gallery or study.names[0]
    outcomes = {
        name: [task.outcome(name, condition) for condition in study.conditions]
        for name in dict.fromkeys([*study.names, original])
    }
    entries = []
    for name in study.names:
        rows = []
        for index, condition in enumerate(study.conditions):
            outcome, first = outcomes[name][index], outcomes[study.names[0]][index]
            rows.append(
                {
                    "condition": condition.name,
                    "block": condition.block,
                    **outcome.figures,
                    "interval": _interval(outcome, task.headline),
                    "versus_first": _differences(outcome, first),
                    "won_back": _won_back(
                        task.headline, outcomes[original][0], outcomes[original][index], outcome
                    ),
                }
            )
        entries.append(_entry(task, study, name, rows))
    return Comparison(task, entries, outcomes)


def _entry(task: Task, study: Study, name: str, rows: list[dict[str, Any]]) -> dict[str, Any]:
    clean = {key: rows[0][key] for key in (task.headline, "threshold") if key in rows[0]}
    return {
        "format_version": FORMAT_VERSION,
        "model": name,
        task.kind: task.source,
        "count": task.count,
        **clean,
        **{key: getattr(study, key) for key in ("gallery", "cover", "fill", "repeats", "seed")},
        "conditions": rows,
    }


def _interval(outcome: Outcome, headline: str) -> dict[str, float]:
    low, high = share_interval(outcome.figures[headline], len(outcome.trials[headline]))
    return {"low": low, "high": high}


def _differences(outcome: Outcome, first: Outcome) -> dict[str, dict[str, float]] | None:
    if outcome is first:
        return None
    return {
        figure: paired_interval(trials, first.trials[figure])._asdict()
        for figure, trials in outcome.trials.items()
        if len(trials) > 1
    }


def _won_back(headline: str, clean: Outcome, covered: Outcome, outcome: Outcome) -> float | None:
    """The share of the original's loss that is recovered; None unless that loss exceeds noise."""
    before, after, now = (each.trials[headline] for each in (clean, covered, outcome))
    if outcome is covered or len(now) < 2:
        return None
    lost = paired_interval(before, after)
    return float(now.mean() - after.mean()) / lost.difference if lost.low > 0 else None
