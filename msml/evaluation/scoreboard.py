"""The scores of all models on the sets of one kind of task, and how they differ."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from statistics import fmean, stdev
from typing import Any, NamedTuple

import numpy as np

from msml.evaluation.conditions import AS_GIVEN, Condition
from msml.evaluation.tasks.base import Outcome, ScoringTask
from msml.metrics.intervals import (
    Difference,
    effective_count,
    paired_interval,
    share_interval,
    unpaired_interval,
    with_seed_noise,
)
from msml.metrics.roc import mean_curve
from msml.provenance import present_versions

FORMAT_VERSION = 1
_Seeds = Mapping[str, Sequence[str]]
"""The models that a name stands for, where that is not just itself."""


class Case(NamedTuple):
    """One set of faces under one condition."""

    task: ScoringTask[Any]
    condition: Condition

    @property
    def bare(self) -> "Case":
        """The case from which this one's drop is measured."""
        return Case(self.task.baseline, AS_GIVEN)


class Scoreboard:
    """Every model's outcome in every case, under identical occlusions.

    `figures` has an entry for each group of seeds, with its means, under the name of its first.
    """

    def __init__(self, tasks: Sequence[ScoringTask[Any]]) -> None:
        self.tasks = tasks
        self.study = study = tasks[0].study
        self.headline = tasks[0].headline
        self.cases = [Case(task, condition) for task in tasks for condition in study.conditions]
        self.names = list(study.seed_groups)
        self.has_seeds = len(self.names) < len(study.names)
        self._outcomes = {
            (name, Case(task, condition)): task.outcome(name, condition)
            for name in dict.fromkeys([*study.names, study.original])
            for condition in study.conditions
            for task in tasks
        }
        self.figures = {
            (name, case): self._figures(name, case, study.seed_groups)
            for name in self.names
            for case in self.cases
        }
        """Each outcome as a JSON object."""

    def entry(self, task: ScoringTask[Any], name: str) -> dict[str, Any]:
        """The JSON object of one model on one set."""
        study, model = self.study, self.study.models[name]
        first = next(first for first, seeds in study.seed_groups.items() if name in seeds)
        rows = []
        for each in study.conditions:
            case = Case(task, each)
            shown = self.figures[first, case]
            row = self._figures(name, case, {}) if self.has_seeds else shown
            rows.append(
                {"condition": each.name, "block": each.block, "block_fill": each.fill} | row
            )
            if "deviations" in shown:
                mean, std = shown[self.headline], shown["deviations"][self.headline]
                count = len(study.seed_groups[first])
                rows[-1]["over_seeds"] = {"mean": mean, "std": std, "count": count}
        rule = study.calibrated_rule(name)
        return {
            "format_version": FORMAT_VERSION,
            "model": name,
            "model_file": str(getattr(model, "file", None) or "") or None,
            "step": study.provenance(name).step,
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
            "versions": present_versions().model_dump(),
            "provenance": study.provenance(name).model_dump(mode="json"),
            "conditions": rows,
        }

    def outcome(self, name: str, case: Case) -> Outcome:
        """The mean over the seeds of the group that `name` is the first of."""
        return _mean(self._seeds(name, case, self.study.seed_groups, None))

    def change(
        self,
        key: str,
        of: tuple[str, Case],
        since: tuple[str, Case],
        seeds: _Seeds,
        group: str | None = None,
    ) -> Difference | None:
        """One model and case's figure minus another's; None where there are too few trials."""
        ours, theirs = self._seeds(*of, seeds, group), self._seeds(*since, seeds, group)
        if (
            not (ours and theirs)
            or min(len(each.trials.get(key, ())) for each in ours + theirs) < 2
        ):
            return None
        by_seed = [np.array([each.trials[key] for each in side]) for side in (ours, theirs)]
        a, b = (side.mean(axis=0) for side in by_seed)
        if of[1].task is since[1].task:
            change = paired_interval(a, b, ours[0].people.get(key))
        else:
            change = unpaired_interval(a, b, ours[0].people[key], theirs[0].people[key])
        a, b = (side.mean(axis=1) for side in by_seed)
        return with_seed_noise(change, *([a - b] if of[0] == since[0] else [a, b]))

    def _seeds(self, name: str, case: Case, seeds: _Seeds, group: str | None) -> list[Outcome]:
        wholes = [self._outcomes[each, case] for each in seeds.get(name, [name])]
        if group is None:
            return wholes
        return [whole.groups[group] for whole in wholes if group in whole.groups]

    def _figures(
        self, name: str, case: Case, seeds: _Seeds, group: str | None = None
    ) -> dict[str, Any]:
        outcomes = self._seeds(name, case, seeds, group)
        outcome = _mean(outcomes)

        def changes(since: tuple[str, Case]) -> dict[str, dict[str, float]] | None:
            if since == (name, case):
                return None
            found = {k: self.change(k, (name, case), since, seeds, group) for k in outcome.trials}
            return {key: each._asdict() for key, each in found.items() if each is not None}

        figures = {
            **outcome.figures,
            "interval": _interval(outcome, self.headline),
            "versus_first": changes((self.names[0], case)),
            "versus_bare": changes((name, case.bare)),
            "won_back": self._won_back(name, case, seeds, group),
        }
        if outcomes[1:]:
            figures["deviations"] = _combined([each.figures for each in outcomes], stdev)
        if outcome.groups:
            figures["groups"] = {
                each: {"count": case.task.count_of(each), **self._figures(name, case, seeds, each)}
                for each in outcome.groups
            }
        return figures

    def _won_back(self, name: str, case: Case, seeds: _Seeds, group: str | None) -> float | None:
        """The share of the original's loss that is recovered; None unless it exceeds noise."""
        original = self.study.original
        lost = self.change(self.headline, (original, case.bare), (original, case), seeds, group)
        gained = self.change(self.headline, (name, case), (original, case), seeds, group)
        if name == original or lost is None or gained is None or lost.low <= 0:
            return None
        return gained.difference / lost.difference


def _mean(seeds: Sequence[Outcome]) -> Outcome:
    """The first's trials stay, since `change` takes each seed's own."""
    if len(seeds) == 1:
        return seeds[0]
    figures = _combined([each.figures for each in seeds], fmean)
    roc = mean_curve([each.roc for each in seeds if each.roc])
    return replace(seeds[0], figures=figures, roc=roc)


def _combined(values: Sequence[Any], statistic: Callable[[Sequence[float]], float]) -> Any:
    """Figure by figure. Counts and words are the same for all, and a figure needs every seed."""
    if None in values:
        return None
    if isinstance(values[0], Mapping):
        return {key: _combined([each.get(key) for each in values], statistic) for key in values[0]}
    return statistic([*map(float, values)]) if isinstance(values[0], float) else values[0]


def _interval(outcome: Outcome, headline: str) -> dict[str, float] | None:
    if outcome.figures[headline] is None:
        return None
    count = effective_count(outcome.trials[headline], outcome.people.get(headline))
    low, high = share_interval(outcome.figures[headline], count)
    return {"low": low, "high": high}
