"""A scoreboard's figures as tables, for a terminal, JSON, CSV and LaTeX."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from tabulate import tabulate

from msml.evaluation.reporting.labels import Labels, headline_label, listed, rate_label, uncertainty
from msml.evaluation.reporting.verdict import verdict
from msml.evaluation.scoreboard import Case, Scoreboard
from msml.metrics.roc import impostors_needed, rate_key
from msml.tables import as_csv
from msml.terminal import format_table, printable

LATEX_START = "% msml-eval:"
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
_THRESHOLD = {
    "fixed_threshold": ("Cosine threshold", _NUMBER),
    "fixed_threshold_source": ("Its source", "{}"),
}
_MOST_CASES_ACROSS, _LEFT_OUT_SHOWN = 4, 10
_Figures = Mapping[str, tuple[str, str]]
"""For each figure's key, its label and its format."""


class ScoreTable(NamedTuple):
    """A table of figures, with its cells as text. `key` is one of `TABLE_KEYS`."""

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


def tables(board: Scoreboard, labels: Labels) -> list[ScoreTable]:
    """The tables that hold anything, the headline's first. Undefined figures are left out."""
    found = []
    for by_group in (False, True):
        for key, (caption, figures) in zip(_WHOLE, _contents(board, labels), strict=True):
            if cells := list(_cells(board, labels, figures, by_group)):
                texts = {place: text for place, text, _ in cells}
                notes = [_note({starred for *_, starred in cells if starred})]
                notes += [_OVER_SEEDS] * any("±" in text for text in texts.values())
                note = " ".join(filter(None, notes)) or None
                table = ScoreTable(key, caption, *_lay_out(texts, key), note)
                grouped = table._replace(key=f"{key}-by-group", caption=f"{caption}, by group")
                found.append(grouped if by_group else table)
    return found


def _with_dotted_keys(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        yield prefix + key, value
        if isinstance(value, Mapping):
            yield from _with_dotted_keys(value, f"{prefix}{key}.")


def _contents(board: Scoreboard, labels: Labels) -> list[tuple[str, _Figures]]:
    """The caption and figures of each of `_WHOLE`."""
    task, label = board.tasks[0], headline_label(board)
    headline = {"headline": (label, _WITH_INTERVAL)}
    rates = [rate for rate in task.rates if rate != board.far]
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
        ("At a fixed threshold", _THRESHOLD | _ACCEPTS),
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
    """Each cell's place and text, and its FAR if there are too few impostors to measure that."""
    headline_far = rate_key(board.far) if board.far else ""
    for (name, case), whole in board.figures.items():
        for group, own in (whole.get("groups", {}) if by_group else {"": whole}).items():
            values = dict(_with_dotted_keys(own))
            if own["interval"]:
                values["headline"] = {"value": own[board.headline], **own["interval"]}
            deviations = dict(_with_dotted_keys(own.get("deviations", {})))
            deviations["headline"] = deviations.get(board.headline)
            if "calibrated_false_accepts" in own and (rule := board.study.calibrated_rule(name)):
                values["calibrated_far"] = rule.far
            for key, (figure, pattern) in figures.items():
                if (value := values.get(key)) is not None:
                    text = _cell(pattern, value, deviations.get(key))
                    starred = None
                    rate = headline_far if key == "headline" else key.partition(".")[2]
                    if rate in own["unmeasurable_rates"]:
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
    needs = [f"{rate_label(r)} needs {impostors_needed(r):,}" for r in sorted(rates, reverse=True)]
    return f"* Too few impostors to measure this rate. A rate of {listed(needs)}."


def _lay_out(cells: Mapping[_Place, str], key: str) -> tuple[list[str], list[list[str]], int]:
    """The header, rows and number of name columns. Up to four cases stand side by side."""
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


def as_text(board: Scoreboard, labels: Labels) -> str:
    """What a terminal shows: the verdict, and the tables that the user needs at once."""
    lines = [labels.title(board), "", *map(printable, verdict(board, labels))]
    for name, model in board.study.models.items():
        file, step = getattr(model, "file", None), board.study.provenance(name).step
        if file and Path(name).expanduser().is_dir():  # A run's folder holds several.
            at = "" if step is None else f", from step {step:,}"
            lines.append(printable(f"{name} stands for its {file.name}{at}."))
    lines += [f"  {printable(line)}" for line in board.left_out[:_LEFT_OUT_SHOWN]]
    if len(board.left_out) > _LEFT_OUT_SHOWN:
        lines.append("  ... --json and --output list them all.")
    every = tables(board, labels)
    wanted = {
        "headline": True,
        "scores": len(board.cases) == 1 or bool({*board.study.rates} - {board.far}),
        "fixed-threshold": len(board.cases) == 1 or board.study.threshold is not None,
        "calibrated": True,
    }
    shown = [each for each in every if wanted.get(each.key.removesuffix("-by-group"))]
    for table in shown if board.has_headline else every:
        lines += ["", table.caption, format_table(table.header, table.rows, table.text_columns)]
        lines += filter(None, [table.note])
    return "\n".join(lines)


def results_of(boards: Sequence[Scoreboard], labels: Labels) -> list[dict[str, Any]]:
    """The JSON objects, with the labels that the tables show."""
    results, groups = [], boards[0].study.seed_groups
    group_of = {name: label for first, label in labels.groups.items() for name in groups[first]}
    for board in boards:
        for task in board.tasks:
            for name in board.study.names:
                entry = board.entry(task, name)
                for condition, row in zip(board.study.conditions, entry["conditions"], strict=True):
                    row["label"] = labels.case(board, Case(task, condition))
                shown = {
                    "model_label": labels.models[name],
                    "set_label": labels.sets[task.set_name],
                    "seed_group": group_of.get(name),
                }
                results.append(entry | shown)
    return results


def results_as_csv(results: Sequence[Mapping[str, Any]]) -> str:
    """A line per model, set, condition and group, with nested keys joined by dots."""
    rows = [
        {key: value for key, value in row.items() if not isinstance(value, Mapping)}
        for entry in results
        for row in _flat_rows(entry)
    ]
    keys = dict.fromkeys(key for row in rows for key in row)
    columns = [key for key in keys if key not in ("versus_first", "versus_bare")]
    return as_csv(columns, ([row.get(key) for key in columns] for row in rows))


def as_latex(table: ScoreTable) -> str:
    """A `tabular` for the booktabs package, under its caption as a comment."""
    sides = ["left" if at < table.text_columns else "right" for at in range(len(table.header))]
    header, *rows = ([printable(cell) for cell in row] for row in (table.header, *table.rows))
    for above, row in reversed(list(pairwise(rows))):
        row[0] = "" if row[0] == above[0] else row[0]
    text = tabulate(rows, header, "latex_booktabs", disable_numparse=True, colalign=sides)
    # At the start of a row, LaTeX would take these for an option of the line before.
    text = re.sub(r"(?m)^ (?=[\[*])", " {}", text).replace("|", r"\textbar{}")
    text = re.sub(r"(?<=[ (])-(?=\d+\.\d)", "$-$", text).replace("±", r"$\pm$")
    notes = [f"% {table.note.replace('±', '+-')}"] if table.note else []
    return "\n".join([f"{LATEX_START} {printable(table.caption)}", *notes, text, ""])


def _flat_rows(entry: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    shared = _without(entry, "conditions") | dict(_with_dotted_keys(entry["versions"], "versions."))
    shared["provenance.seed"] = entry["provenance"]["seed"]
    if "left_out" in shared:
        shared["left_out"] = len(shared["left_out"])
    for condition in entry["conditions"]:
        yield shared | dict(_with_dotted_keys(_without(condition, "groups")))
        place = {key: condition[key] for key in ("condition", "block", "block_fill", "label")}
        for group, figures in condition.get("groups", {}).items():
            yield shared | place | {"group": group} | dict(_with_dotted_keys(figures))


def _without(values: Mapping[str, Any], unwanted: str) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key != unwanted}
