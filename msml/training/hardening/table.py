"""Hardening's before-and-after figures, in plain words."""

from collections.abc import Callable

from msml.training.storage.checkpoints import Scores
from msml.training.validation import table

HELD_OUT = "held-out faces"


def _in_a_thousand(share: float) -> str:
    return f"{1000 * share:.1f}"


_COSINE, _PERCENT = "{:.3f}".format, "{:.1%}".format
_ROWS: dict[str, tuple[str, str, Callable[[float], str]]] = {
    "Bare faces: cosine to the original's embedding": ("clean", "cosine", _COSINE),
    "Bare faces that are called covered": ("clean", "called_covered", _PERCENT),
    "Covered faces: cosine to their own bare face": ("covered", "cosine", _COSINE),
    "Covered faces that match their own bare face": ("covered", "true_accepts", _PERCENT),
    "Covered faces that match a bare stranger, in 1,000": (
        "covered",
        "false_accepts",
        _in_a_thousand,
    ),
    "Covered strangers that match each other, in 1,000": (
        "covered",
        "false_accepts_both_covered",
        _in_a_thousand,
    ),
}


def plain_table(columns: dict[str, Scores]) -> str:
    width = max(map(len, _ROWS))
    lines = [" " * (2 + width) + "".join(f"{name:>11}" for name in columns)]
    for label, (condition, key, show) in _ROWS.items():
        values = [s.get(f"{HELD_OUT}/{condition}", {}).get(key) for s in columns.values()]
        if values[-1] is not None:
            cells = ("-" if value is None else show(value) for value in values)
            lines.append(f"  {label:{width}}" + "".join(f"{cell:>11}" for cell in cells))
    pair_files = {
        column: {name: row for name, row in scores.items() if not name.startswith(HELD_OUT)}
        for column, scores in columns.items()
    }
    return "\n".join([*lines, table(pair_files)] if all(pair_files.values()) else lines)
