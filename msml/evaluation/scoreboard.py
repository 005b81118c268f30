"""The scores of all models on the sets of one kind of task, and how they differ."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from msml.evaluation.conditions import AS_GIVEN, Condition
from msml.evaluation.tasks.base import Outcome, ScoringTask
from msml.metrics.intervals import (
    Difference,
    effective_count,
    paired_interval,
    share_interval,
    unpaired_interval,
)

FORMAT_VERSION = 1


class Case(NamedTuple):
    """One set of faces under one condition."""

    task: ScoringTask[Any]
    condition: Condition

    @property
    def bare(self) -> "Case":
        """The case from which this one's drop is measured."""
        return Case(self.task.baseline, AS_GIVEN)


class Scoreboard:
    """Every model's outcome in every case, under identical occlusions."""

    def __init__(self, tasks: Sequence[ScoringTask[Any]]) -> None:
        self.tasks = tasks
        self.study = study = tasks[0].study
        self.headline = tasks[0].headline
        self.cases = [Case(task, condition) for task in tasks for condition in study.conditions]
        self.outcomes = {
            (name, Case(task, condition)): task.outcome(name, condition)
            for name in dict.fromkeys([*study.names, study.original])
            for condition in study.conditions
            for task in tasks
        }
        self.figures = {
            (name, case): self._figures(name, case) for name in study.names for case in self.cases
        }
        """Each outcome as a JSON object."""

    def entry(self, task: ScoringTask[Any], name: str) -> dict[str, Any]:
        """The JSON object of one model on one set."""
        study, model = self.study, self.study.models[name]
        rows = [
            {"condition": each.name, "block": each.block, "block_fill": each.fill}
            | self.figures[name, Case(task, each)]
            for each in study.conditions
        ]
        rule = study.calibrated_rule(name)
        return {
            "format_version": FORMAT_VERSION,
            "model": name,
            task.kind: task.source,
            "count": task.count,
            **{key: rows[0][key] for key in (task.headline, "threshold") if key in rows[0]},
            "gallery": study.gallery_model,
            "cover": study.covered_side,
            "fill": " ".join(study.fills),
            "repeats": study.repeats,
            "seed": study.seed,
            "model_input": getattr(getattr(model, "model_input", None), "pixels", None),
            "calibrated_far": rule and rule.far,
            **task.details,
            "conditions": rows,
        }

    def change(
        self, key: str, of: tuple[str, Case], since: tuple[str, Case], group: str | None = None
    ) -> Difference | None:
        """One model and case's figure minus another's; None where there are too few trials."""
        own, other = self._outcome(*of, group), self._outcome(*since, group)
        if not (own and other) or min(len(each.trials.get(key, ())) for each in (own, other)) < 2:
            return None
        trials = own.trials[key], other.trials[key]
        if of[1].task is since[1].task:
            return paired_interval(*trials, own.people.get(key))
        return unpaired_interval(*trials, own.people[key], other.people[key])

    def _outcome(self, name: str, case: Case, group: str | None) -> Outcome | None:
        whole = self.outcomes[name, case]
        return whole if group is None else whole.groups.get(group)

    def _figures(self, name: str, case: Case, group: str | None = None) -> dict[str, Any]:
        outcome = self._outcome(name, case, group)
        assert outcome is not None

        def changes(since: tuple[str, Case]) -> dict[str, dict[str, float]] | None:
            if since == (name, case):
                return None
            found = {key: self.change(key, (name, case), since, group) for key in outcome.trials}
            return {key: each._asdict() for key, each in found.items() if each is not None}

        figures = {
            **outcome.figures,
            "interval": _interval(outcome, self.headline),
            "versus_first": changes((self.study.names[0], case)),
            "versus_bare": changes((name, case.bare)),
            "won_back": self._won_back(name, case, group),
        }
        if outcome.groups:
            figures["groups"] = {
                each: {"count": case.task.count_of(each), **self._figures(name, case, each)}
                for each in outcome.groups
            }
        return figures

    def _won_back(self, name: str, case: Case, group: str | None) -> float | None:
        """The share of the original's loss that is recovered; None unless it exceeds noise."""
        original = self.study.original
        lost = self.change(self.headline, (original, case.bare), (original, case), group)
        gained = self.change(self.headline, (name, case), (original, case), group)
        if name == original or lost is None or gained is None or lost.low <= 0:
            return None
        return gained.difference / lost.difference


def _interval(outcome: Outcome, headline: str) -> dict[str, float] | None:
    if outcome.figures[headline] is None:
        return None
    count = effective_count(outcome.trials[headline], outcome.people.get(headline))
    low, high = share_interval(outcome.figures[headline], count)
    return {"low": low, "high": high}
