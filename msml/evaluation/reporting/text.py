"""Results as text: for a terminal, and as JSON objects, CSV and LaTeX."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from tabulate import tabulate

from msml.evaluation.reporting.labels import Labels
from msml.evaluation.reporting.tables import Table, tables, with_dotted_keys
from msml.evaluation.reporting.verdict import left_out_lines, verdict
from msml.evaluation.scoreboard import Case, Scoreboard
from msml.printing import format_table, printable
from msml.tables import as_csv

LATEX_START = "% msml-eval:"
_LEFT_OUT_SHOWN = 10


def as_text(board: Scoreboard, labels: Labels) -> str:
    lines = [labels.title(board), "", *map(printable, verdict(board, labels))]
    for name, model in board.study.models.items():
        file, step = getattr(model, "file", None), board.study.provenance(name).step
        if file and Path(name).expanduser().is_dir():  # A run's folder holds several.
            at = "" if step is None else f", from step {step:,}"
            lines.append(printable(f"{name} stands for its {file.name}{at}."))
    left_out = left_out_lines(board)
    lines += [f"  {printable(line)}" for line in left_out[:_LEFT_OUT_SHOWN]]
    if len(left_out) > _LEFT_OUT_SHOWN:
        lines.append("  ... --json and --output list them all.")
    for table in tables(board, labels):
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


def as_latex(table: Table) -> str:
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
    shared = _without(entry, "conditions") | dict(with_dotted_keys(entry["versions"], "versions."))
    shared["provenance.seed"] = entry["provenance"]["seed"]
    if "left_out" in shared:
        shared["left_out"] = len(shared["left_out"])
    for condition in entry["conditions"]:
        yield shared | dict(with_dotted_keys(_without(condition, "groups")))
        place = {key: condition[key] for key in ("condition", "block", "block_fill", "label")}
        for group, figures in condition.get("groups", {}).items():
            yield shared | place | {"group": group} | dict(with_dotted_keys(figures))


def _without(values: Mapping[str, Any], unwanted: str) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key != unwanted}
