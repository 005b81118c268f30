"""A comparison's figures as tables: for people to read, and as CSV."""

import csv
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from msml.evaluation.comparison import Comparison
from msml.files import atomic_path

HEADLINES = {"accuracy": "Accuracy", "rank_1": "Rank-1", "tar": "TAR at 1e-04"}
_COUNTED = {"pairs": "pairs", "identify": "probes", "ijb": "template pairs"}
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")
_SHARE, _NUMBER = "{:.2%}", "{:.3f}"
_COLUMNS = {
    "spread": ("Spread", _SHARE),
    "rank_5": ("Rank-5", _SHARE),
    "auc": ("AUC", "{:.4f}"),
    "eer": ("EER", _SHARE),
    **{
        f"tar_at_far.{far}": (f"TAR at {far}", _SHARE)
        for far in ("1e-02", "1e-03", "1e-05", "1e-06")
    },
    "threshold": ("Cosine threshold", _NUMBER),
    "iou": ("IoU", _NUMBER),
}
Table = list[list[str]]


def title(comparison: Comparison) -> str:
    task = comparison.task
    return f"{task.source}: {task.count:,} {_COUNTED[task.kind]}"


def tables(comparison: Comparison) -> dict[str, Table]:
    """By caption. Each starts with its header, and leaves out what is undefined throughout."""
    headline = comparison.task.headline
    rows = list(_rows(comparison))
    scores = {
        headline: (HEADLINES[headline], _SHARE),
        "interval": ("95% interval", "{low:.2%} to {high:.2%}"),
        **_COLUMNS,
    }
    change = "{difference:+.2%} ({low:+.2%} to {high:+.2%})"
    rates = {"true_accepts": "True accepts", "false_accepts": "False accepts"}
    fixed = {
        "fixed_threshold": ("Cosine threshold", _NUMBER),
        **{key: (label, _SHARE) for key, label in rates.items()},
    }
    versus = {
        **{
            f"versus_first.{key}": (label, change)
            for key, label in {headline: HEADLINES[headline], **rates}.items()
        },
        "won_back": ("Loss won back", "{:.0%}"),
    }
    found = {
        "Scores": _table(rows, scores),
        "At a fixed threshold": _table(rows, fixed),
        "Against the first model, with paired 95% intervals": _table(rows, versus),
    }
    return {caption: table for caption, table in found.items() if len(table) > 1}


def as_text(comparison: Comparison) -> str:
    lines = [title(comparison)]
    for caption, table in tables(comparison).items():
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines += ["", caption]
        for row in table:
            cells = zip(row, widths, strict=True)
            lines.append(
                "  ".join(
                    cell.ljust(width) if column < 2 else cell.rjust(width)
                    for column, (cell, width) in enumerate(cells)
                )
            )
    return "\n".join(lines)


def write_csv(path: Path, comparisons: Sequence[Comparison]) -> None:
    """A line per model, source and condition, with nested keys joined by dots."""
    rows = [
        {key: _as_text_cell(value) for key, value in row.items() if not isinstance(value, Mapping)}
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
        shared = {key: value for key, value in entry.items() if key != "conditions"}
        for condition in entry["conditions"]:
            yield {**shared, **dict(_with_dotted_keys(condition))}


def _with_dotted_keys(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        yield prefix + key, value
        if isinstance(value, Mapping):
            yield from _with_dotted_keys(value, f"{prefix}{key}.")


def _table(rows: Sequence[dict[str, Any]], columns: Mapping[str, tuple[str, str]]) -> Table:
    keys = [key for key in columns if any(row.get(key) is not None for row in rows)]
    table = [["Model", "Condition", *(columns[key][0] for key in keys)]]
    for row in rows:
        if any(row.get(key) is not None for key in keys):
            cells = [_format(columns[key][1], row.get(key)) for key in keys]
            table.append([row["model"], row["condition"], *cells])
    return table


def _format(pattern: str, value: Any) -> str:
    if value is None:
        return "-"
    return pattern.format(**value) if isinstance(value, Mapping) else pattern.format(value)


def _as_text_cell(value: Any) -> Any:
    """A spreadsheet would run a name such as `=1+1` as a formula."""
    is_formula = isinstance(value, str) and value.lstrip(" ").startswith(_FORMULA_STARTS)
    return f"'{value}" if is_formula else value
