"""A scoreboard's answer in words: which model is better, where, by how much, and how surely."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import NamedTuple

from msml.evaluation.conditions import AS_GIVEN
from msml.evaluation.reporting.labels import (
    Labels,
    counted,
    headline_in_words,
    listed,
    names_its_sets,
)
from msml.evaluation.scoreboard import Case, Scoreboard
from msml.metrics.intervals import Difference
from msml.metrics.roc import rate_key

_HARMS = {
    "false_accepts": "accepts more strangers",
    "false_accepts_both_covered": "accepts more strangers with both faces",
    "false_matches": "gives more strangers a name",
}
_THRESHOLD_SOURCES = {
    "given": "as you gave it",
    "calibrated": "as calibrated",
    "saved": "as saved with the model",
    "bare_faces": "fitted on {bare}",
    "gallery": "fitted on the strangers within the gallery",
}
_MOST_NAMED, _MOST_LISTED = 3, 4


class _Change(NamedTuple):
    case: Case
    change: Difference
    value: float
    other_value: float


class _Directions(NamedTuple):
    up: list[_Change]
    down: list[_Change]
    unclear: list[_Change]


def verdict(board: Scoreboard, labels: Labels) -> list[str]:
    """Its paragraphs: each model beside the first, each beside itself on bare faces, and notes."""
    writer, (first, *others) = _Writer(board, labels), board.names
    if all(figures[board.headline] is None for figures in board.figures.values()):
        paragraphs = ["These pairs are all of one kind, so they cannot say how good a model is."]
    else:
        paragraphs = [each for name in others for each in writer.against_first(name, first)]
        if not others or any(task.baseline is not task for task in board.tasks):
            paragraphs += [writer.against_bare(name) for name in board.names]
    paragraphs += [*map(writer.at_calibration, board.names), *writer.notes()]
    paragraphs += map(writer.seeds, labels.groups)
    return list(filter(None, paragraphs))


class _Writer:
    def __init__(self, board: Scoreboard, labels: Labels) -> None:
        self._board, self._labels = board, labels
        is_search = board.headline == "rank_1"
        self._right = "true_identifications" if is_search else "true_accepts"

    def against_first(self, name: str, first: str) -> list[str]:
        """A model can lead at a refitted threshold, and gain nothing at the deployed one."""
        board, ours, theirs = self._board, self._labels.rows[name], self._labels.rows[first]

        def changes(key: str) -> _Directions:
            return self._changes(key, name, lambda case: (first, case))

        better, worse, unclear = changes(board.headline)
        if not (better or worse or unclear):
            return [f"There are too few {counted(board)} to tell {ours} from {theirs}."]
        sentences = [
            f"{ours} is {word} than {theirs} {self._by_how_much(chosen)} That is beyond noise."
            for word, chosen in (("better", better), ("worse", worse))
            if chosen
        ]
        if unclear:
            where, gap = self._where(unclear), _gap(unclear)
            sentences.append(
                f"The difference {where}, {gap}, is within noise."
                if sentences
                else f"neither {ours} nor {theirs} is better beyond noise: {where} they differ "
                f"by {gap}."
            )
        fixed = changes(self._right)
        verb = "names" if board.headline == "rank_1" else "accepts"
        at_fixed = [
            f"{ours} {verb} {word} of the right people {self._by_how_much(chosen)}"
            for word, chosen in (("more", fixed.up), ("fewer", fixed.down))
            if chosen
        ]
        gained = {each.case for each in better}
        if vanished := [each for each in fixed.unclear if each.case in gained]:
            at_fixed.append(
                f"{ours} has no gain beyond noise {self._where(vanished)}: the difference is "
                f"{_gap(vanished)}."
            )
        for key, harm in _HARMS.items():
            if harmed := changes(key).up:
                at_fixed.append(f"{ours} {harm} {self._where(harmed)}.")
        paragraphs = [f"Judged by {headline_in_words(board)}, {' '.join(sentences)}"]
        if at_fixed:
            opening = "At the fixed threshold, which a deployed system keeps,"
            paragraphs.append(f"{opening} {' There, '.join(at_fixed)}")
        return paragraphs

    def against_bare(self, name: str) -> str:
        board, sentences = self._board, []
        for case in dict.fromkeys(case.bare for case in board.cases):
            figures, where = board.figures[name, case], self._where_cases([case])
            if interval := figures["interval"]:
                noise = f", and noise allows {interval['low']:.1%} to {interval['high']:.1%}"
                if deviations := figures.get("deviations"):
                    noise = f", with a deviation of {deviations[board.headline]:.1%} between seeds"
                measure = f" {headline_in_words(board)}{noise}" * (len(board.names) == 1)
                sentences.append(
                    f"O{where[1:]}, {self._labels.rows[name]} reaches "
                    f"{figures[board.headline]:.1%}{measure}."
                )
        rises, drops, unclear = self._changes(board.headline, name, lambda case: (name, case.bare))
        fixed = self._changes(self._right, name, lambda case: (name, case.bare))
        for opening, chosen in (
            ("It drops", drops),
            ("It rises", rises),
            ("At the fixed threshold it drops", fixed.down),
        ):
            if chosen:
                sentences.append(f"{opening} {self._by_how_much(chosen, 'to {0:.1%}')}")
        if unclear:
            sentences.append(f"The change {self._where(unclear)} is within noise.")
        return " ".join(sentences)

    def at_calibration(self, name: str) -> str:
        """The worst of the strangers' rates, beside the promise."""
        board, rule = self._board, self._board.study.calibrated_rule(name)
        rates = [
            (rate, " with both faces" * key.endswith("covered"), case)
            for case in board.cases
            for key in ("calibrated_false_accepts", "calibrated_false_accepts_both_covered")
            if (rate := board.figures[name, case].get(key)) is not None
        ]
        if not (rule and rule.far and rates):
            return ""
        worst, both, case = max(rates, key=lambda each: each[0])
        return (
            f"{self._labels.rows[name]} is calibrated to accept {1000 * rule.far:.3g} in 1,000 "
            f"strangers. At its calibration it accepts {'up to ' * (len(rates) > 1)}"
            f"{1000 * worst:.1f} in 1,000,{both} {self._where_cases([case])}."
        )

    def seeds(self, first: str) -> str:
        """Which runs a group is of, and what sets them apart from the other runs."""
        study, labels = self._board.study, self._labels
        made = {name: study.provenance(name) for name in study.seed_groups[first]}
        runs = listed([f"{labels.models[name]} (seed {each.seed})" for name, each in made.items()])
        others = [study.traits(n) for n in self._board.names if study.provenance(n).settings]
        own = [
            f"{key}={value}"
            for key, value in study.traits(first).items()
            if any(other.get(key, value) != value for other in others)
        ]
        shown = [*own[:_MOST_LISTED], *["more"] * (len(own) > _MOST_LISTED)]
        text = f"{labels.rows[first]} is the mean of {runs}"
        text += f", with {listed(shown)}." if own else "."
        versions = dict.fromkeys(str(v) for each in made.values() for v in each.versions.values())
        if len(versions) > 1:
            text += f" They were trained under different versions: {'; '.join(versions)}."
        return text

    def notes(self) -> list[str]:
        board, notes = self._board, []
        rows = [board.figures[name, board.cases[0]] for name in board.names]
        sources = {row.get("fixed_threshold_source") for row in rows}
        if (
            len(board.tasks) > 1
            and board.tasks[0].kind != "pairs"
            and sources <= {*_THRESHOLD_SOURCES}
        ):
            bare = self._labels.sets[board.tasks[0].baseline.set_name]
            said = [
                f"{row['fixed_threshold']:.3f}, "
                + _THRESHOLD_SOURCES[row["fixed_threshold_source"]].format(bare=bare)
                for row in rows
            ]
            each = "; ".join(
                f"for {self._labels.rows[name]} {text}"
                for name, text in zip(board.names, said, strict=True)
            )
            text = f"a cosine of {said[0]}" if len(set(said)) == 1 else each
            notes.append(f"The fixed threshold is the same for every set: {text}.")
        rate = board.tasks[0].details.get("far")
        if rate and any(
            rate_key(rate) in row["unmeasurable_rates"] for row in board.figures.values()
        ):
            notes.append("There are too few strangers to measure that rate of false accepts.")
        if left_out := left_out_lines(board):
            what = "pair(s)" if board.tasks[0].kind == "pairs" else "photo(s)"
            notes.append(f"{len(left_out):,} {what} are left out, since no face was found.")
        return notes

    def _changes(
        self, key: str, name: str, since: Callable[[Case], tuple[str, Case]]
    ) -> _Directions:
        board, found = self._board, _Directions([], [], [])
        for case in board.cases:
            own, other = (name, case), since(case)
            if own != other and (change := board.change(key, own, other, board.study.seed_groups)):
                way = (
                    found.up if change.low > 0 else found.down if change.high < 0 else found.unclear
                )
                way.append(
                    _Change(case, change, board.figures[own][key], board.figures[other][key])
                )
        return found

    def _by_how_much(
        self, changes: Sequence[_Change], values: str = "{0:.1%} against {1:.1%}"
    ) -> str:
        def amount(each: _Change) -> str:
            return f"by {_points(each)} points ({values.format(each.value, each.other_value)})"

        if len(changes) <= _MOST_NAMED:
            return listed([f"{self._where([each])} {amount(each)}" for each in changes]) + "."
        largest = max(changes, key=lambda each: abs(each.change.difference))
        return f"{self._where(changes)}: most {self._where([largest])}, {amount(largest)}."

    def _where(self, changes: Sequence[_Change]) -> str:
        return self._where_cases([each.case for each in changes])

    def _where_cases(self, cases: Sequence[Case]) -> str:
        board, sets = self._board, self._labels.sets
        if len(cases) > _MOST_LISTED and len(board.tasks) * len(board.study.fills) > 1:
            return f"in {len(cases)} of the {len(board.cases)} sets and conditions"
        given = [sets[task.set_name] for task, condition in cases if condition is AS_GIVEN]
        places = []
        if given:
            places.append(f"on {listed(given) if names_its_sets(board) else 'the faces as given'}")
        drawn = (case for case in cases if case.condition is not AS_GIVEN)
        for task, own in groupby(drawn, key=lambda case: case.task):
            conditions = [case.condition for case in own]
            blocks = [each.name.removeprefix("block ") for each in conditions if each.block]
            covers = [each.name.replace("_", " ") for each in conditions if each.block is None]
            if blocks:
                covers.insert(0, f"{'blocks' if blocks[1:] else 'a block'} of {listed(blocks)}")
            places.append(
                f"on {sets[task.set_name]} " * (len(board.tasks) > 1) + f"under {listed(covers)}"
            )
        return " and ".join(places)


def left_out_lines(board: Scoreboard) -> list[str]:
    lines = (
        (f"pair {each['pair']}: " if "pair" in each else "") + ", ".join(each["files"])
        for task in board.tasks
        for each in task.details.get("left_out", ())
    )
    return list(dict.fromkeys(lines))


def _gap(changes: Sequence[_Change]) -> str:
    largest = max(changes, key=lambda each: abs(each.change.difference))
    is_bound = len(changes) > 1 and largest.change.difference != 0
    return f"{'at most ' * is_bound}{_points(largest)} points"


def _points(each: _Change) -> str:
    points = 100 * abs(each.change.difference)
    return f"{points:.2f}" if 0 < points < 0.1 else f"{points:.1f}"
