"""Several models on one task, under identical occlusions."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from msml.evaluation.task import Outcome, Task
from msml.metrics.intervals import Difference, effective_count, paired_interval, share_interval

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Comparison:
    task: Task[Any]
    entries: list[dict[str, Any]]
    """One JSON object per model."""
    outcomes: dict[str, list[Outcome]]
    """By model, in the order of the conditions."""


class _Yardsticks(NamedTuple):
    """What a model's outcome under one condition is set beside."""

    first: Outcome
    original_clean: Outcome
    original: Outcome


def compare(task: Task[Any]) -> Comparison:
    study = task.study
    original = study.gallery or study.names[0]
    outcomes = {
        name: [task.outcome(name, condition) for condition in study.conditions]
        for name in dict.fromkeys([*study.names, original])
    }
    entries = []
    for name in study.names:
        rows = []
        for at, condition in enumerate(study.conditions):
            yardsticks = _Yardsticks(
                outcomes[study.names[0]][at], outcomes[original][0], outcomes[original][at]
            )
            figures = _figures(task, outcomes[name][at], yardsticks)
            rows.append({"condition": condition.name, "block": condition.block, **figures})
        entries.append(_entry(task, name, rows))
    return Comparison(task, entries, outcomes)


def difference(figure: str, outcome: Outcome, other: Outcome) -> Difference | None:
    """`outcome`'s figure minus `other`'s; None where there are too few trials."""
    if min(len(each.trials.get(figure, ())) for each in (outcome, other)) < 2:
        return None
    return paired_interval(outcome.trials[figure], other.trials[figure], outcome.people.get(figure))


def _entry(task: Task[Any], name: str, rows: list[dict[str, Any]]) -> dict[str, Any]:
    clean = {key: rows[0][key] for key in (task.headline, "threshold") if key in rows[0]}
    settings = ("gallery", "cover", "fill", "repeats", "seed")
    return {
        "format_version": FORMAT_VERSION,
        "model": name,
        task.kind: task.source,
        "count": task.count,
        **clean,
        **{key: getattr(task.study, key) for key in settings},
        **task.details,
        "conditions": rows,
    }


def _figures(task: Task[Any], outcome: Outcome, yardsticks: _Yardsticks) -> dict[str, Any]:
    figures = {
        **outcome.figures,
        "interval": _interval(outcome, task.headline),
        "versus_first": _differences(outcome, yardsticks.first),
        "won_back": _won_back(task.headline, outcome, yardsticks),
    }
    if outcome.groups:
        figures["groups"] = {
            group: {
                "count": task.count_of(group),
                **_figures(task, own, _Yardsticks(*(each.groups[group] for each in yardsticks))),
            }
            for group, own in outcome.groups.items()
        }
    return figures


def _interval(outcome: Outcome, headline: str) -> dict[str, float] | None:
    if outcome.figures[headline] is None:
        return None
    count = effective_count(outcome.trials[headline], outcome.people.get(headline))
    low, high = share_interval(outcome.figures[headline], count)
    return {"low": low, "high": high}


def _differences(outcome: Outcome, first: Outcome) -> dict[str, dict[str, float]] | None:
    if outcome is first:
        return None
    found = {figure: difference(figure, outcome, first) for figure in outcome.trials}
    return {figure: each._asdict() for figure, each in found.items() if each is not None}


def _won_back(headline: str, outcome: Outcome, yardsticks: _Yardsticks) -> float | None:
    """The share of the original's loss that is recovered; None unless that loss exceeds noise."""
    lost = difference(headline, yardsticks.original_clean, yardsticks.original)
    gained = difference(headline, outcome, yardsticks.original)
    if outcome is yardsticks.original or lost is None or gained is None or lost.low <= 0:
        return None
    return gained.difference / lost.difference
