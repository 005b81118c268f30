"""The files of `msml-eval --output`: JSON, CSV and a page that needs nothing beside it."""

import base64
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from msml import __version__
from msml.evaluation import plots, tables
from msml.evaluation.comparison import FORMAT_VERSION, Comparison
from msml.evaluation.sheet import overlay
from msml.evaluation.study import Study
from msml.evaluation.task import Mistake
from msml.evaluation.verdict import verdict
from msml.files import write_file
from msml.images import encode_jpeg, resize

_THUMBNAIL = 112


def write_report(folder: Path, study: Study, comparisons: Sequence[Comparison]) -> None:
    entries = [entry for comparison in comparisons for entry in comparison.entries]
    write_file(folder / "results.json", json.dumps(entries, indent=2, allow_nan=False) + "\n")
    tables.write_csv(folder / "results.csv", comparisons)
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = environment.get_template("report.html.jinja").render(
        version=__version__,
        format_version=FORMAT_VERSION,
        study=study,
        has_open_set=any(entry.get("strangers") for entry in entries),
        text_columns=tables.text_columns,
        has_unmeasurable=tables.has_unmeasurable,
        unmeasurable_note=tables.UNMEASURABLE_NOTE,
        legend=[(name, plots.colour(model)) for model, name in enumerate(study.names)],
        sections=[_section(study, comparison) for comparison in comparisons],
    )
    write_file(folder / "report.html", page)


def _section(study: Study, comparison: Comparison) -> dict[str, Any]:
    task = comparison.task
    charts = {
        "chart": plots.occlusion_chart(comparison),
        "narrow_chart": plots.occlusion_chart(comparison, narrow=True),
        "roc": plots.roc_chart(comparison),
    }
    mistakes = {
        (name, condition.name): [_card(mistake) for mistake in task.mistakes(name, condition)]
        for name in study.names
        for condition in study.conditions
    }
    return {
        "title": tables.title(comparison),
        "headline": task.headline_label,
        **{name: svg and _data_url("svg+xml", svg) for name, svg in charts.items()},
        "tables": tables.tables(comparison),
        "verdict": verdict(comparison),
        "left_out": tables.left_out_lines(comparison),
        "mistakes": {where: cards for where, cards in mistakes.items() if cards},
    }


def _card(mistake: Mistake) -> dict[str, Any]:
    faces = [
        {
            "name": name,
            "image": _thumbnail(face),
            "predicted": None if predicted is None else _thumbnail(overlay(face, predicted)),
        }
        for name, face, predicted in mistake.faces
    ]
    return {**mistake._asdict(), "faces": faces}


def _thumbnail(face: np.ndarray) -> str:
    return _data_url("jpeg", encode_jpeg(resize(face, _THUMBNAIL), quality=80))


def _data_url(kind: str, data: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"
