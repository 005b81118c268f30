"""The folder of `msml-eval --output`: the page, the results, and charts and tables for a paper."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from msml.errors import MSMLError
from msml.evaluation.reporting.charts import CHART_KEYS, CSV_START, charts
from msml.evaluation.reporting.labels import KINDS, Labels
from msml.evaluation.reporting.tables import TABLE_KEYS, tables
from msml.evaluation.reporting.text import LATEX_START, as_latex, results_as_csv, results_of
from msml.evaluation.scoreboard import Scoreboard
from msml.files import check_replaceable, check_writable, write_file
from msml.plugins import require_extra

# What a file of ours holds near its start, or a PDF near its end.
_MARKS = {
    "report.html": b'<meta name="generator" content="MSML ',
    "results.json": b'"format_version": 1,\n    "model": ',
    "results.csv": b"format_version,model,",
    ".csv": ",".join(CSV_START).encode(),
    ".tex": LATEX_START.encode(),
    ".pdf": b"/Creator (msml-eval)",
}
_MARK_WITHIN = 1 << 16


class ReportFolder:
    """A folder that is checked before the work. Only an earlier report in it is replaced."""

    def __init__(self, folder: Path, overwrite: bool) -> None:
        require_extra("matplotlib", "plots")
        self._folder = folder = folder.expanduser()
        self.page = folder / "report.html"
        try:
            check_writable(self.page)
        except MSMLError as error:
            raise MSMLError(
                f"Cannot write into {folder}. {error} Give --output another folder."
            ) from None
        self._possible = ["report.html", "results.json", "results.csv"]
        for kind in KINDS:
            self._possible += [_name(kind, key, ".tex") for key in TABLE_KEYS]
            self._possible += [
                _name(kind, key, end) for key in CHART_KEYS for end in (".pdf", ".csv")
            ]
        for name in self._possible:
            check_replaceable(folder / name, _is_ours, overwrite)

    def write(self, boards: Sequence[Scoreboard], labels: Labels) -> None:
        # These need matplotlib and Jinja.
        from msml.evaluation.reporting.drawing import draw
        from msml.evaluation.reporting.page import DrawnChart, render_page

        results = results_of(boards, labels)
        written = set()

        def write(name: str, content: bytes | str) -> None:
            write_file(self._folder / name, content)
            written.add(name)

        write("results.json", json.dumps(results, indent=2, allow_nan=False) + "\n")
        write("results.csv", results_as_csv(results))
        drawn: list[list[DrawnChart]] = []
        for board in boards:
            kind, models = board.tasks[0].kind, [labels.rows[name] for name in board.names]
            for table in tables(board, labels):
                write(_name(kind, table.key, ".tex"), as_latex(table))
            drawn.append([])
            for chart in charts(board, labels):
                svg, pdf = draw(chart, models)
                write(_name(kind, chart.key, ".pdf"), pdf)
                write(_name(kind, chart.key, ".csv"), chart.as_csv())
                drawn[-1].append(DrawnChart(chart.caption, svg))
        write("report.html", render_page(boards, labels, drawn))
        # An earlier report's chart would seem to belong to this one.
        for path in (self._folder / name for name in self._possible if name not in written):
            with suppress(OSError):
                if _is_ours(path):
                    path.unlink()


def _name(kind: str, key: str, suffix: str) -> str:
    return f"{kind.replace('_', '-')}-{key}{suffix}"


def _is_ours(path: Path) -> bool:
    with path.open("rb") as file:
        if path.suffix == ".pdf":
            file.seek(max(0, path.stat().st_size - _MARK_WITHIN))
        return (_MARKS.get(path.name) or _MARKS[path.suffix]) in file.read(_MARK_WITHIN)
