"""The report as one page that needs nothing beside it."""

import base64
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np

from msml.evaluation.reporting.labels import Labels
from msml.evaluation.reporting.tables import tables
from msml.evaluation.reporting.verdict import left_out_lines, verdict
from msml.evaluation.scoreboard import FORMAT_VERSION, Scoreboard
from msml.evaluation.snapshots.sheet import overlay
from msml.evaluation.tasks.base import Mistake
from msml.images import encode_jpeg, resize
from msml.provenance import present_versions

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
