"""A scoreboard's figures as tables, for a terminal, the page and LaTeX alike."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from msml.evaluation.reporting.labels import Labels, headline_label, listed, rate_label, uncertainty
from msml.evaluation.scoreboard import Case, Scoreboard
from msml.metrics.roc import rate_key
from msml.metrics.thresholds import strangers_needed

_WHOLE = ("headline", "scores", "fixed-threshold", "calibrated", "distractors", "versus-first")
TABLE_KEYS = (*_WHOLE, *(f"{key}-by-group" for key in _WHOLE))
_SHARE, _SMALL_SHARE, _NUMBER = "{:.2%}", "{:.3%}", "{:.3f}"
_WITH_INTERVAL = "{value:.2%} ({low:.2%} to {high:.2%})"
_OVER_SEEDS = "± is the sample standard deviation over seeds."
_CHANGE = "{difference:+.2%} ({low:+.2%} to {high:+.2%})"
_CHANGES = {_SHARE: _CHANGE, _SMALL_SHARE: _CHANGE.replace(".2%", ".3%")}
_ACCEPTS = {
    "true_accepts": ("True accepts", _SHARE),
    "false_accepts": ("False accepts", _SMALL_SHARE),
    "false_accepts_both_covered": ("False accepts, both covered", _SMALL_SHARE),
    "true_identifications": ("True identifications", _SHARE),
    "false_matches": ("False matches", _SHARE),
}
_MOST_CASES_ACROSS = 4
_Figures = Mapping[str, tuple[str, str]]
"""For each figure's key, its label and its format."""


class Table(NamedTuple):
    key: str
    caption: str
    header: list[str]
    rows: list[list[str]]
    text_columns: int
    """How many columns at the left hold names."""
    note: str | None
    """What its signs mean, if it has any."""


class _Place(NamedTuple):
    """The labels that lead to one cell."""

    model: str
    faces: str
    group: str
    figure: str


def tables(board: Scoreboard, labels: Labels) -> list[Table]:
    """Those that hold anything. Each leaves out the figures that are undefined throughout."""
    found = []
    for by_group in (False, True):
        for key, (caption, figures) in zip(_WHOLE, _contents(board, labels), strict=True):
            if cells := list(_cells(board, labels, figures, by_group)):
                texts = {place: text for place, text, _ in cells}
                notes = [_note({starred for *_, starred in cells if starred})]
                notes += [_OVER_SEEDS] * any("±" in text for text in texts.values())
                note = " ".join(filter(None, notes)) or None
                table = Table(key, caption, *_lay_out(texts, key), note)
                grouped = table._replace(key=f"{key}-by-group", caption=f"{caption}, by group")
                found.append(grouped if by_group else table)
    return found


def with_dotted_keys(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        yield prefix + key, value
        if isinstance(value, Mapping):
            yield from with_dotted_keys(value, f"{prefix}{key}.")


def _contents(board: Scoreboard, labels: Labels) -> list[tuple[str, _Figures]]:
    """The caption and figures of each of `_WHOLE`."""
    task, label = board.tasks[0], headline_label(board)
    headline = {"headline": (label, _WITH_INTERVAL)}
    rates = [rate for rate in task.rates if rate != task.details.get("far")]
    scores = {
        "count": ("Count", "{:,}"),
        "spread": ("Spread over folds" if board.has_seeds else "Spread", _SHARE),
        "rank_5": ("Rank-5", _SHARE),
        **{f"tar_at_far.{rate_key(r)}": (f"TAR at FAR {rate_label(r)}", _SHARE) for r in rates},
        **{f"tpir_at_fpir.{rate_key(r)}": (f"TPIR at FPIR {rate_label(r)}", _SHARE) for r in rates},
        "auc": ("AUC", "{:.4f}"),
        "eer": ("EER", _SHARE),
        "threshold": ("Fitted cosine", _NUMBER),
        "iou": ("IoU", _NUMBER),
    }
    sizes = next(iter(board.figures.values())).get("rank_1_by_distractors", ())
    changes = {
        f"versus_first.{board.headline}": (label, _CHANGE),
        "won_back": ("Loss won back", "{:.0%}"),
        **{
            f"versus_first.{key}": (f"{name} (fixed)", _CHANGES[share])
            for key, (name, share) in _ACCEPTS.items()
        },
    }
    over_seeds = " that include the noise of seeds" * board.has_seeds
    is_alone = len(board.cases) == 1
    first = labels.rows[board.names[0]]
    return [
        (f"{label}, {uncertainty(board)}", {} if is_alone else headline),
        ("Scores", headline | scores) if is_alone else ("Further scores", scores),
        ("At a fixed threshold", {"fixed_threshold": ("Cosine threshold", _NUMBER), **_ACCEPTS}),
        (
            "At the model's calibration",
            {f"calibrated_{key}": figure for key, figure in _ACCEPTS.items()}
            | {"calibrated_far": ("Promised false accepts", _SMALL_SHARE)},
        ),
        (
            "Rank-1 against the number of distractors",
            {f"rank_1_by_distractors.{size}": (f"{int(size):,}", _SHARE) for size in sizes},
        ),
        (f"Against {first}, with paired 95% intervals{over_seeds}", changes),
    ]


def _cells(
    board: Scoreboard, labels: Labels, figures: _Figures, by_group: bool
) -> Iterator[tuple[_Place, str, float | None]]:
    """Each one's place and text, and its rate if there are too few strangers for that."""
    for (name, case), whole in board.figures.items():
        for group, own in (whole.get("groups", {}) if by_group else {"": whole}).items():
            values = dict(with_dotted_keys(own))
            values["headline"] = own["interval"] and own["interval"] | {
                "value": own[board.headline]
            }
            deviations = dict(with_dotted_keys(own.get("deviations", {})))
            deviations["headline"] = deviations.get(board.headline)
            if "calibrated_false_accepts" in own and (rule := board.study.calibrated_rule(name)):
                values["calibrated_far"] = rule.far
            for key, (figure, pattern) in figures.items():
                if (value := values.get(key)) is not None:
                    text = _cell(pattern, value, deviations.get(key))
                    starred = None
                    if (rate := _rate_of(key, case)) in own["unmeasurable_rates"]:
                        text, starred = text.replace("%", "%*", 1), float(rate)
                    text = re.sub(r"%(?= to |\))", "", text)  # An interval has its figure's unit.
                    place = _Place(labels.rows[name], labels.case(board, case), group, figure)
                    yield place, text, starred


def _cell(pattern: str, value: Any, deviation: Any) -> str:
    if not isinstance(deviation, float):
        return pattern.format(**value) if isinstance(value, dict) else pattern.format(value)
    if isinstance(value, dict):
        pattern, value = _SHARE, value["value"]
    return f"{pattern.format(value)} ± {pattern.format(deviation)}"


def _note(rates: set[float]) -> str | None:
    if not rates:
        return None
    needs = [f"{rate_label(r)} needs {strangers_needed(r):,}" for r in sorted(rates, reverse=True)]
    return f"* Too few strangers to measure this rate. A rate of {listed(needs)}."


def _rate_of(key: str, case: Case) -> str:
    if key == "headline" and "far" in case.task.details:
        return rate_key(case.task.details["far"])
    return key.partition(".")[2]


def _lay_out(cells: Mapping[_Place, str], key: str) -> tuple[list[str], list[list[str]], int]:
    """A few sets or conditions stand side by side. Of a sweep's many, each gets a row."""
    values = [list(dict.fromkeys(axis)) for axis in zip(*cells, strict=True)]
    model, faces, _, figure = range(4)
    is_in_caption = key == "headline"
    if 1 < len(values[faces]) <= _MOST_CASES_ACROSS:
        across = faces
    else:
        across = model if is_in_caption else figure
    named = {model} if is_in_caption else {model, figure}
    down = [axis for axis in range(4) if axis != across and (axis in named or values[axis][1:])]
    titles = ["Model", "Faces", "Group", "Distractors" if key == "distractors" else "Figure"]
    rows: dict[tuple[str, ...], dict[str, str]] = {}
    for place, text in cells.items():
        rows.setdefault(tuple(place[axis] for axis in down), {})[place[across]] = text
    order = sorted(
        rows, key=lambda row: [values[a].index(v) for a, v in zip(down, row, strict=True)]
    )
    header = [titles[axis] for axis in down] + values[across]
    body = [[*row, *(rows[row].get(column, "-") for column in values[across])] for row in order]
    return header, body, len(down)
