"""The scores of all models on the sets of one kind of task, and how they differ."""

from collections.abc import Callable, Mapping, Sequence
from statistics import fmean, stdev
from typing import Any, NamedTuple

import numpy as np

from msml.evaluation.conditions import AS_GIVEN, Condition
from msml.evaluation.tasks.base import Outcome, ScoringTask
from msml.metrics import intervals
from msml.metrics.intervals import Difference, paired_interval
from msml.metrics.roc import Roc, mean_curve
from msml.provenance import present_versions

FORMAT_VERSION = 1
_Seeds = Mapping[str, Sequence[str]]
"""The models that a name stands for, where that is not just itself."""


class Case(NamedTuple):
    """One set of faces under one condition."""

    task: ScoringTask
    condition: Condition

    @property
    def clean(self) -> "Case":
        """The case from which this one's drop is measured."""
        return Case(self.task.baseline, AS_GIVEN)


_Row = tuple[str, Case]


class Scoreboard:
    """Every model's outcome in every case, under identical occlusions.

    `figures` has an entry for each group of seeds, with its means, under the name of its first.
    """

    def __init__(self, tasks: Sequence[ScoringTask]) -> None:
        self.tasks = tasks
        self.study = study = tasks[0].study
        self.kind, self.headline = tasks[0].kind, tasks[0].headline
        self.far: float | None = tasks[0].details.get("far")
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
        self.has_headline = any(row[self.headline] is not None for row in self.figures.values())
        lines = (
            (f"pair {each['pair']}: " if "pair" in each else "") + ", ".join(each["files"])
            for task in tasks
            for each in task.details.get("left_out", ())
        )
        self.left_out = list(dict.fromkeys(lines))
        """A line for each pair or photo in which no face was found."""

    def entry(self, task: ScoringTask, name: str) -> dict[str, Any]:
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

    def roc(self, name: str, case: Case) -> Roc | None:
        """The mean curve over the group of seeds that `name` is the first of."""
        outcomes = self._seeds(name, case, self.study.seed_groups, None)
        curves = [each.roc for each in outcomes if each.roc]
        return curves[0] if len(curves) == 1 else mean_curve(curves)

    def _change(
        self, key: str, of: _Row, since: _Row, seeds: _Seeds, group: str | None
    ) -> Difference | None:
        """One model and case's figure minus another's; None where there are too few trials."""
        ours, theirs = self._seeds(*of, seeds, group), self._seeds(*since, seeds, group)
        if not (ours and theirs) or any(len(one.trials.get(key, ())) < 2 for one in ours + theirs):
            return None
        by_seed = [np.array([each.trials[key] for each in side]) for side in (ours, theirs)]
        a, b = (side.mean(axis=0) for side in by_seed)
        if of[1].task is since[1].task:
            change = paired_interval(a, b, ours[0].people.get(key))
        else:
            change = intervals.unpaired_interval(a, b, ours[0].people[key], theirs[0].people[key])
        a, b = (side.mean(axis=1) for side in by_seed)
        return intervals.with_seed_noise(change, *([a - b] if of[0] == since[0] else [a, b]))

    def _seeds(self, name: str, case: Case, seeds: _Seeds, group: str | None) -> list[Outcome]:
        wholes = [self._outcomes[each, case] for each in seeds.get(name, [name])]
        if group is None:
            return wholes
        return [whole.groups[group] for whole in wholes if group in whole.groups]

    def _figures(
        self, name: str, case: Case, seeds: _Seeds, group: str | None = None
    ) -> dict[str, Any]:
        outcomes = self._seeds(name, case, seeds, group)
        outcome, by_seed = outcomes[0], [each.figures for each in outcomes]
        mean = _combined(by_seed, fmean) if outcomes[1:] else outcome.figures

        def changes(since: _Row) -> dict[str, dict[str, float]] | None:
            if since == (name, case):
                return None
            found = {k: self._change(k, (name, case), since, seeds, group) for k in outcome.trials}
            return {key: each._asdict() for key, each in found.items() if each is not None}

        figures = {
            **mean,
            "interval": _interval(mean[self.headline], outcome, self.headline),
            "versus_first": changes((self.names[0], case)),
            "versus_bare": changes((name, case.clean)),
            "won_back": self._won_back(name, case, seeds, group),
        }
        if outcomes[1:]:
            figures["deviations"] = _combined(by_seed, stdev)
        if outcome.groups:
            figures["groups"] = {
                each: {"count": case.task.count_of(each), **self._figures(name, case, seeds, each)}
                for each in outcome.groups
            }
        return figures

    def _won_back(self, name: str, case: Case, seeds: _Seeds, group: str | None) -> float | None:
        """The share of the original's loss that is recovered; None unless it exceeds noise."""
        original = self.study.original
        lost = self._change(self.headline, (original, case.clean), (original, case), seeds, group)
        gained = self._change(self.headline, (name, case), (original, case), seeds, group)
        if name == original or lost is None or gained is None or lost.low <= 0:
            return None
        return gained.difference / lost.difference


def _combined(values: Sequence[Any], statistic: Callable[[Sequence[float]], float]) -> Any:
    """A statistic over the seeds, for each figure that all have. Counts and words are kept."""
    if None in values:
        return None
    if isinstance(values[0], Mapping):
        return {key: _combined([each.get(key) for each in values], statistic) for key in values[0]}
    return statistic([*map(float, values)]) if isinstance(values[0], float) else values[0]


def _interval(share: float | None, outcome: Outcome, headline: str) -> dict[str, float] | None:
    if share is None:
        return None
    count = intervals.effective_count(outcome.trials[headline], outcome.people.get(headline))
    low, high = intervals.share_interval(share, count)
    return {"low": low, "high": high}
