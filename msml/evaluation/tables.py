"""A comparison's figures as tables: for people to read, and as CSV."""

import csv
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from msml.evaluation.comparison import Comparison
from msml.evaluation.verdict import verdict
from msml.files import atomic_path

UNMEASURABLE_NOTE = "* Too few strangers to measure this rate. A rate of 1e-03 needs 3,000."
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")
_SHARE, _NUMBER = "{:.2%}", "{:.3f}"
_CHANGE = "{difference:+.2%} ({low:+.2%} to {high:+.2%})"
_SCORES = {
    "spread": ("Spread", _SHARE),
    "rank_5": ("Rank-5", _SHARE),
    "auc": ("AUC", "{:.4f}"),
    "eer": ("EER", _SHARE),
    **{f"tar_at_far.1e-0{power}": (f"TAR at 1e-0{power}", _SHARE) for power in range(2, 7)},
    **{f"tpir_at_fpir.1e-0{power}": (f"TPIR at 1e-0{power}", _SHARE) for power in range(1, 4)},
    "threshold": ("Cosine threshold", _NUMBER),
    "iou": ("IoU", _NUMBER),
}
_AT_A_THRESHOLD = {
    "true_accepts": "True accepts",
    "false_accepts": "False accepts",
    "false_accepts_both_covered": "False accepts, both covered",
    "true_identifications": "True identifications",
    "false_matches": "False matches",
}
_LEFT_OUT_IN_TEXT = 10
Table = list[list[str]]
_Columns = Mapping[str, tuple[str, str]]


def title(comparison: Comparison) -> str:
    task = comparison.task
    strangers = task.details.get("strangers")
    more = f", and {strangers:,} of strangers" if strangers else ""
    return f"{task.title}: {task.count:,} {task.counted}{more}"


def tables(comparison: Comparison) -> dict[str, Table]:
    """By caption. Each starts with its header, and leaves out what is undefined throughout."""
    task = comparison.task
    scores = {
        task.headline: (task.headline_label, _SHARE),
        "interval": ("95% interval", "{low:.2%} to {high:.2%}"),
        **{key: column for key, column in _SCORES.items() if column[0] != task.headline_label},
    }
    fixed = {
        "fixed_threshold": ("Cosine threshold", _NUMBER),
        **{key: (label, _SHARE) for key, label in _AT_A_THRESHOLD.items()},
    }
    versus = {
        **{
            f"versus_first.{key}": (label, _CHANGE)
            for key, label in {task.headline: task.headline_label, **_AT_A_THRESHOLD}.items()
        },
        "won_back": ("Loss won back", "{:.0%}"),
    }
    kinds = {
        "Scores": scores,
        "At a fixed threshold": fixed,
        "Against the first model, with paired 95% intervals": versus,
    }
    rows = list(_rows(comparison))
    whole = [row for row in rows if "group" not in row]
    by_group = [row for row in rows if "group" in row]
    found = {caption: _table(whole, columns) for caption, columns in kinds.items()}
    for caption, columns in kinds.items():
        found[f"By group: {caption[0].lower()}{caption[1:]}"] = _table(by_group, columns)
    return {caption: table for caption, table in found.items() if len(table) > 1}


def text_columns(table: Table) -> int:
    """How many columns at the left hold names."""
    return 3 if table[0][2] == "Group" else 2


def has_unmeasurable(table: Table) -> bool:
    return any(cell.endswith("%*") for row in table for cell in row[text_columns(table) :])


def left_out_lines(comparison: Comparison) -> list[str]:
    return [
        (f"pair {each['pair']}: " if "pair" in each else "") + ", ".join(each["files"])
        for each in comparison.task.details.get("left_out", ())
    ]


def as_text(comparison: Comparison) -> str:
    lines = [title(comparison), "", *verdict(comparison)]
    left_out = left_out_lines(comparison)
    lines += [f"  {line}" for line in left_out[:_LEFT_OUT_IN_TEXT]]
    if len(left_out) > _LEFT_OUT_IN_TEXT:
        lines.append("  ... --json and --output list them all.")
    for caption, table in tables(comparison).items():
        lines += ["", caption, *aligned_lines(table, text_columns(table))]
        if has_unmeasurable(table):
            lines.append(UNMEASURABLE_NOTE)
    return "\n".join(lines)


def aligned_lines(table: Table, text_columns: int) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return [
        "  ".join(
            cell.ljust(width) if column < text_columns else cell.rjust(width)
            for column, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        for row in table
    ]


def write_csv(path: Path, comparisons: Sequence[Comparison]) -> None:
    """A line per model, source, condition and group, with nested keys joined by dots."""
    rows = [
        {key: _csv_cell(key, value) for key, value in row.items() if not isinstance(value, Mapping)}
        for comparison in comparisons
        for row in _rows(comparison)
    ]
    columns = list(dict.fromkeys(key for row in rows for key in row if key != "versus_first"))
    # The byte-order mark is how spreadsheets tell UTF-8.
    with (
        atomic_path(path) as partial,
        partial.open("w", encoding="utf-8-sig", errors="replace", newline="") as file,
    ):
        writer = csv.DictWriter(file, columns, extrasaction="ignore")
        writer.writeheader()
        writer.writerows(rows)


def _rows(comparison: Comparison) -> Iterator[dict[str, Any]]:
    for entry in comparison.entries:
        shared = _without(entry, "conditions")
        for condition in entry["conditions"]:
            yield {**shared, **dict(_with_dotted_keys(_without(condition, "groups")))}
            place = {key: condition[key] for key in ("condition", "block")}
            for group, figures in condition.get("groups", {}).items():
                yield {**shared, **place, "group": group, **dict(_with_dotted_keys(figures))}


def _without(values: Mapping[str, Any], unwanted: str) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key != unwanted}


def _with_dotted_keys(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        yield prefix + key, value
        if isinstance(value, Mapping):
            yield from _with_dotted_keys(value, f"{prefix}{key}.")


def _table(rows: Sequence[dict[str, Any]], columns: _Columns) -> Table:
    keys = [key for key in columns if any(row.get(key) is not None for row in rows)]
    names = {"model": "Model", "condition": "Condition"}
    if any("group" in row for row in rows):
        names |= {"group": "Group", "count": "Count"}
    table = [[*names.values(), *(columns[key][0] for key in keys)]]
    for row in rows:
        if any(row.get(key) is not None for key in keys):
            cells = [_cell(row, key, *columns[key]) for key in keys]
            table.append([*(str(row[key]) for key in names), *cells])
    return table


def _cell(row: Mapping[str, Any], key: str, label: str, pattern: str) -> str:
    value = row.get(key)
    if value is None:
        return "-"
    if isinstance(value, Mapping):
        return pattern.format(**value)
    is_unmeasurable = label.rpartition(" at ")[2] in row["unmeasurable_rates"]
    return pattern.format(value) + "*" * is_unmeasurable


def _csv_cell(key: str, value: Any) -> Any:
    """A spreadsheet would run a name such as `=1+1` as a formula."""
    if isinstance(value, list):
        return len(value) if key == "left_out" else " ".join(value)
    is_formula = isinstance(value, str) and value.lstrip(" ").startswith(_FORMULA_STARTS)
    return f"'{value}" if is_formula else value
