"""A comparison's answer in words: which model is better, where, by how much, and how surely."""

from collections.abc import Sequence
from typing import NamedTuple

from msml.evaluation.comparison import Comparison, difference
from msml.evaluation.conditions import CLEAN, Condition
from msml.evaluation.task import Outcome
from msml.metrics.intervals import Difference

_IN_WORDS = {
    "Accuracy": "accuracy",
    "Rank-1": "rank-1 identification",
    "TAR at 1e-03": "true accepts at 1 false accept in 1,000",
    "TAR at 1e-04": "true accepts at 1 false accept in 10,000",
}
# A model can lead at a refitted threshold, and yet do harm at the deployed one.
_HARMS = {
    "true_accepts": ("turns away more of the right people", False),
    "true_identifications": ("names fewer of the right people", False),
    "false_accepts": ("accepts more strangers", True),
    "false_accepts_both_covered": ("accepts more strangers with both faces", True),
    "false_matches": ("gives more strangers a name", True),
}
_MOST_NAMED = 3


class _Change(NamedTuple):
    condition: Condition
    change: Difference
    value: float
    other_value: float


def verdict(comparison: Comparison) -> list[str]:
    """A paragraph for each model that is set beside the first, or for the only one."""
    task = comparison.task
    first, *others = task.study.names
    if comparison.entries[0][task.headline] is None:
        paragraphs = ["These pairs are all of one kind, so they cannot say how good a model is."]
    elif others:
        paragraphs = [_against_first(comparison, name, first) for name in others]
    else:
        paragraphs = [_alone(comparison, first)]
    unmeasurable = comparison.entries[0]["conditions"][0]["unmeasurable_rates"]
    if task.headline_label.removeprefix("TAR at ") in unmeasurable:
        paragraphs.append("There are too few strangers to measure that rate of false accepts.")
    if left_out := task.details.get("left_out"):
        what = "pair(s)" if "pair" in left_out[0] else "photo(s)"
        paragraphs.append(f"{len(left_out):,} {what} are left out, since no face was found.")
    return paragraphs


def _against_first(comparison: Comparison, name: str, first: str) -> str:
    task, ours, theirs = comparison.task, comparison.outcomes[name], comparison.outcomes[first]
    figure = _IN_WORDS[task.headline_label]
    changes = _changes(comparison, task.headline, ours, theirs)
    if not changes:
        return f"There are too few {task.counted} to tell {name} from {first}."
    better, worse, unclear = _by_direction(changes)
    sentences = [
        f"{name} is {word} than {first} {_by_how_much(chosen)} That is beyond noise."
        for word, chosen in (("better", better), ("worse", worse))
        if chosen
    ]
    if unclear:
        largest = max(unclear, key=lambda each: abs(each.change.difference))
        is_bound = len(unclear) > 1 and largest.change.difference != 0
        gap = f"{'at most ' * is_bound}{_points(largest)} points"
        sentences.append(
            f"The difference {_where(unclear)}, {gap}, is within noise."
            if sentences
            else f"neither {name} nor {first} is better beyond noise: {_where(unclear)} "
            f"they differ by {gap}."
        )
    for rate, (harm, is_harm_up) in _HARMS.items():
        up, down, _ = _by_direction(_changes(comparison, rate, ours, theirs))
        if harmed := up if is_harm_up else down:
            sentences.append(f"At the fixed threshold, {name} {harm} {_where(harmed)}.")
    return f"Judged by {figure}, {' '.join(sentences)}"


def _alone(comparison: Comparison, name: str) -> str:
    task, outcomes = comparison.task, comparison.outcomes[name]
    clean = comparison.entries[0]["conditions"][0]
    sentences = [
        f"On the faces as given, {name} reaches {clean[task.headline]:.1%} "
        f"{_IN_WORDS[task.headline_label]}, and noise allows "
        f"{clean['interval']['low']:.1%} to {clean['interval']['high']:.1%}."
    ]
    changes = _changes(comparison, task.headline, outcomes, [outcomes[0]] * len(outcomes))[1:]
    better, worse, unclear = _by_direction(changes)
    for word, chosen in (("worse", worse), ("better", better)):
        if chosen:
            sentences.append(f"It is {word} {_by_how_much(chosen)} That is beyond noise.")
    if unclear:
        sentences.append(f"The change {_where(unclear)} is within noise.")
    return " ".join(sentences)


def _changes(
    comparison: Comparison, figure: str, ours: Sequence[Outcome], theirs: Sequence[Outcome]
) -> list[_Change]:
    rows = zip(comparison.task.study.conditions, ours, theirs, strict=True)
    return [
        _Change(condition, change, own.figures[figure], other.figures[figure])
        for condition, own, other in rows
        if (change := difference(figure, own, other))
    ]


def _by_direction(changes: Sequence[_Change]) -> tuple[list[_Change], ...]:
    """Those that are surely up, surely down, and within noise."""
    return (
        [each for each in changes if each.change.low > 0],
        [each for each in changes if each.change.high < 0],
        [each for each in changes if each.change.low <= 0 <= each.change.high],
    )


def _by_how_much(changes: Sequence[_Change]) -> str:
    def amount(each: _Change) -> str:
        return f"by {_points(each)} points ({each.value:.1%} against {each.other_value:.1%})"

    if len(changes) <= _MOST_NAMED:
        return _and([f"{_where([each])} {amount(each)}" for each in changes]) + "."
    largest = max(changes, key=lambda each: abs(each.change.difference))
    return f"{_where(changes)}: most {_where([largest])}, {amount(largest)}."


def _points(each: _Change) -> str:
    points = 100 * abs(each.change.difference)
    return f"{points:.2f}" if 0 < points < 0.1 else f"{points:.1f}"


def _where(changes: Sequence[_Change]) -> str:
    conditions = [each.condition for each in changes]
    blocks = [each.name.removeprefix("block ") for each in conditions if each.block]
    covers = [each.name.replace("_", " ") for each in conditions if each.block is None]
    if blocks:
        covers.insert(0, f"{'a block' if len(blocks) == 1 else 'blocks'} of {_and(blocks)}")
    places = ["on the faces as given"] if CLEAN in conditions else []
    return " and ".join([*places, f"under {_and(covers)}"] if covers else places)


def _and(words: Sequence[str]) -> str:
    return words[0] if len(words) == 1 else f"{', '.join(words[:-1])} and {words[-1]}"
