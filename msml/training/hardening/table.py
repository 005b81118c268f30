"""Hardening's closing tables: the original beside the hardened model, for each kind of cover."""

from collections.abc import Callable

from msml.printing import format_table
from msml.training.hardening.judge import HELD_OUT, REAL, Judgement
from msml.training.validation import table

_COSINE, _PERCENT = "{:.3f}".format, "{:.1%}".format
_Columns = dict[str, tuple[str, Callable[[float], str]]]


def _in_a_thousand(share: float) -> str:
    return f"{1000 * share:.1f}"


_REAL_COLUMNS: _Columns = {
    "true_accepts": ("accepted", _PERCENT),
    "false_accepts": ("strangers in 1,000", _in_a_thousand),
    "true_accepts_refitted": ("accepted, refitted to 1 in 1,000", _PERCENT),
}
_DRAWN_COLUMNS: _Columns = {
    "cosine": ("cosine to own face", _COSINE),
    "true_accepts": ("accepted", _PERCENT),
    "false_accepts": ("strangers in 1,000", _in_a_thousand),
    "false_accepts_both_covered": ("if both covered", _in_a_thousand),
}
_LABELS = {"covered": "all covered", "other": "other cover", "clean": "bare"}


def closing_tables(judgement: Judgement, held_out: int, is_original_threshold: bool) -> str:
    whose = "the original's" if is_original_threshold else "fitted to 1 bare stranger in 1,000"
    parts = [
        f"Original → hardened, with matches at a cosine of {judgement.threshold:.3f} ({whose})."
    ]
    real = _table(judgement, REAL, _REAL_COLUMNS)
    if real:
        parts.append(f"Your real photos, against those that the original enrolled:\n{real}")
    parts.append(
        f"Drawn covers, with a detector's errors simulated, on {held_out} held-out faces:\n"
        f"{_table(judgement, HELD_OUT, _DRAWN_COLUMNS)}"
    )
    parts.append(
        "Those covers are drawn, and each face is matched to its own photo, so real covers gain "
        + ("less." if real else "less. --real FOLDER measures them on your own photos.")
    )
    if (called := judgement.hardened[f"{HELD_OUT}/clean"].get("called_covered")) is not None:
        parts.append(f"{called:.1%} of the held-out faces are called covered as they are.")
    pair_files = {
        column: {name: row for name, row in scores.items() if not name.startswith((HELD_OUT, REAL))}
        for column, scores in {
            "original": judgement.original,
            "hardened": judgement.hardened,
        }.items()
    }
    if all(pair_files.values()):
        parts.append(table(pair_files))
    return "\n".join([*parts, *judgement.switched_off])


def _table(judgement: Judgement, source: str, columns: _Columns) -> str:
    rows = []
    for name, after in judgement.hardened.items():
        if name.startswith(f"{source}/"):
            kind, before = name.partition("/")[2], judgement.original[name]
            label = _LABELS.get(kind, kind.replace("_", " "))
            cells = [
                None if old is None or new is None else f"{show(old)} → {show(new)}"
                for key, (_, show) in columns.items()
                for old, new in [(before.get(key), after.get(key))]
            ]
            rows.append([f"{label} ({after['photos']:,})" if "photos" in after else label, *cells])
    return format_table(["", *(title for title, _ in columns.values())], rows) if rows else ""
