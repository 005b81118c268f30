"""The folder of `msml-eval --output`: the page, the results, and its charts and tables as files."""

import base64
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np

from msml.errors import MSMLError
from msml.evaluation.reporting.charts import CHART_KEYS, CSV_START, charts
from msml.evaluation.reporting.labels import KINDS, Labels
from msml.evaluation.reporting.tables import (
    LATEX_START,
    TABLE_KEYS,
    as_latex,
    results_as_csv,
    results_of,
    tables,
)
from msml.evaluation.reporting.verdict import left_out_lines, verdict
from msml.evaluation.scoreboard import FORMAT_VERSION, Scoreboard
from msml.evaluation.snapshots import overlay
from msml.evaluation.tasks.base import Mistake
from msml.files import check_replaceable, check_writable, write_file
from msml.images import encode_jpeg, resize
from msml.plugins import require_extra
from msml.provenance import present_versions

# The report as one page that needs nothing beside it.

_THUMBNAIL = 112
_PIXELS_PER_POINT = 2  # A chart is drawn for print, and its 8-point text is small on a screen.


class DrawnChart(NamedTuple):
    caption: str
    svg: bytes


def render_page(
    boards: Sequence[Scoreboard], labels: Labels, charts: Sequence[Sequence[DrawnChart]]
) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("report.html.jinja").render(
        versions=present_versions(),
        format_version=FORMAT_VERSION,
        study=boards[0].study,
        labels=labels,
        kinds={board.tasks[0].kind for board in boards},
        sections=[_section(*each, labels) for each in zip(boards, charts, strict=True)],
    )


def _section(board: Scoreboard, charts: Sequence[DrawnChart], labels: Labels) -> dict[str, Any]:
    mistakes = {
        f"{labels.models[name]}, {labels.case(board, case)}": case.task.mistakes(
            name, case.condition
        )
        for name in board.study.names
        for case in board.cases
    }
    return {
        "title": labels.title(board),
        "charts": [
            {"caption": caption, "url": _data_url("svg+xml", svg), "width": _width(svg)}
            for caption, svg in charts
        ],
        "tables": tables(board, labels),
        "verdict": verdict(board, labels),
        "left_out": left_out_lines(board),
        "mistakes": {
            where: [_card(each, labels) for each in found]
            for where, found in mistakes.items()
            if found
        },
    }


def _width(svg: bytes) -> int:
    return round(_PIXELS_PER_POINT * float(re.findall(rb'width="([\d.]+)pt"', svg)[0]))


def _card(mistake: Mistake, labels: Labels) -> dict[str, Any]:
    faces = [
        {
            "name": name if set_name is None else f"{labels.sets[set_name]}: {name}",
            "image": _thumbnail(face),
            "predicted": None if predicted is None else _thumbnail(overlay(face, predicted)),
        }
        for name, face, predicted, set_name in mistake.faces
    ]
    return {**mistake._asdict(), "faces": faces}


def _thumbnail(face: np.ndarray) -> str:
    return _data_url("jpeg", encode_jpeg(resize(face, _THUMBNAIL), quality=80))


def _data_url(kind: str, data: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"


# The folder of `msml-eval --output`: the page, the results, and charts and tables for a paper.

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
