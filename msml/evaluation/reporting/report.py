"""The folder of `msml-eval --output`: the page, the results, and its charts and tables as files."""

import base64
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from msml.errors import MSMLError
from msml.evaluation.reporting import tables
from msml.evaluation.reporting.charts import CHART_KEYS, CSV_START, charts, draw
from msml.evaluation.reporting.labels import KINDS, Labels
from msml.evaluation.reporting.verdict import verdict
from msml.evaluation.scoreboard import FORMAT_VERSION, Scoreboard
from msml.evaluation.snapshots import overlay
from msml.files import check_replaceable, check_writable, write_file
from msml.images import encode_jpeg, resize
from msml.provenance import present_versions

_THUMBNAIL = 112
_PIXELS_PER_POINT = 2  # A chart is drawn for print, and its 8-point text is small on a screen.
# What a file of ours holds near its start, or a PDF near its end.
_MARKS = {
    "report.html": b'<meta name="generator" content="MSML ',
    "results.json": b'"format_version": 1,\n    "model": ',
    "results.csv": b"format_version,model,",
    ".csv": ",".join(CSV_START).encode(),
    ".tex": tables.LATEX_START.encode(),
    ".pdf": b"/Creator (msml-eval)",
}
_MARK_WITHIN = 1 << 16


class ReportFolder:
    """A folder that is checked before the work. Only an earlier report in it is replaced."""

    def __init__(self, folder: Path, overwrite: bool) -> None:
        self._folder = folder = folder.expanduser()
        self.page = folder / "report.html"
        try:
            check_writable(self.page)
        except MSMLError as error:
            raise MSMLError(
                f"Cannot write into {folder}. {error} Give --output another folder."
            ) from None
        files = [(key, ".tex") for key in tables.TABLE_KEYS]
        files += [(key, suffix) for key in CHART_KEYS for suffix in (".pdf", ".csv")]
        self._unwritten = ["report.html", "results.json", "results.csv"]
        self._unwritten += [_name(kind, *file) for kind in KINDS for file in files]
        for name in self._unwritten:
            check_replaceable(folder / name, _is_ours, overwrite)

    def write(self, boards: Sequence[Scoreboard], labels: Labels) -> None:
        results = tables.results_of(boards, labels)
        self._write("results.json", json.dumps(results, indent=2, allow_nan=False) + "\n")
        self._write("results.csv", tables.results_as_csv(results))
        environment = jinja2.Environment(
            loader=jinja2.FileSystemLoader(Path(__file__).parent),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        environment.filters |= {"thumbnail": _thumbnail, "overlay": overlay}
        page = environment.get_template("report.html.jinja").render(
            versions=present_versions(),
            format_version=FORMAT_VERSION,
            study=boards[0].study,
            labels=labels,
            kinds={board.kind for board in boards},
            sections=[self._write_section(board, labels) for board in boards],
        )
        self._write("report.html", page)
        # An earlier report's chart would seem to belong to this one.
        for path in (self._folder / name for name in self._unwritten):
            with suppress(OSError):
                if _is_ours(path):
                    path.unlink()

    def _write_section(self, board: Scoreboard, labels: Labels) -> dict[str, Any]:
        """Write one task's tables and charts as files, and return what the page shows of it."""
        own_tables, drawn = tables.tables(board, labels), []
        for table in own_tables:
            self._write(_name(board.kind, table.key, ".tex"), tables.as_latex(table))
        for chart in charts(board, labels):
            svg, pdf = draw(chart, [labels.rows[name] for name in board.names])
            self._write(_name(board.kind, chart.key, ".pdf"), pdf)
            self._write(_name(board.kind, chart.key, ".csv"), chart.as_csv())
            width = round(_PIXELS_PER_POINT * float(re.findall(rb'width="([\d.]+)pt"', svg)[0]))
            url = _data_url("svg+xml", svg)
            drawn.append({"caption": chart.caption, "url": url, "width": width})
        return {
            "title": labels.title(board),
            "charts": drawn,
            "tables": own_tables,
            "verdict": verdict(board, labels),
            "left_out": board.left_out,
            "mistakes": {
                f"{labels.models[name]}, {labels.case(board, case)}": found
                for name in board.study.names
                for case in board.cases
                if (found := case.task.mistakes(name, case.condition))
            },
        }

    def _write(self, name: str, content: bytes | str) -> None:
        write_file(self._folder / name, content)
        self._unwritten.remove(name)


def _thumbnail(face: np.ndarray) -> str:
    return _data_url("jpeg", encode_jpeg(resize(face, _THUMBNAIL), quality=80))


def _data_url(kind: str, data: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"


def _name(kind: str, key: str, suffix: str) -> str:
    return f"{kind.replace('_', '-')}-{key}{suffix}"


def _is_ours(path: Path) -> bool:
    with path.open("rb") as file:
        if path.suffix == ".pdf":
            file.seek(max(0, path.stat().st_size - _MARK_WITHIN))
        return (_MARKS.get(path.name) or _MARKS[path.suffix]) in file.read(_MARK_WITHIN)
