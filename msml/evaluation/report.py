"""The files of `msml-eval --output`: JSON, CSV and a page that needs nothing beside it."""

import base64
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from msml import __version__
from msml.evaluation import plots
from msml.evaluation.comparison import FORMAT_VERSION, Comparison, Mistake, Study
from msml.evaluation.sheet import overlay
from msml.evaluation.tables import HEADLINES, tables, title, write_csv
from msml.files import atomic_path
from msml.images import encode_jpeg, resize

_THUMBNAIL = 112


def write_report(folder: Path, study: Study, comparisons: Sequence[Comparison]) -> None:
    entries = [entry for comparison in comparisons for entry in comparison.entries]
    _write_text(folder / "results.json", json.dumps(entries, indent=2, allow_nan=False) + "\n")
    write_csv(folder / "results.csv", comparisons)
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
        legend=[(name, plots.colour(model)) for model, name in enumerate(study.names)],
        sections=[_section(study, comparison) for comparison in comparisons],
    )
    _write_text(folder / "report.html", page)


def _section(study: Study, comparison: Comparison) -> dict[str, Any]:
    task, roc = comparison.task, plots.roc_chart(comparison)
    mistakes = {
        (name, condition.name): [_card(mistake) for mistake in task.mistakes(name, condition)]
        for name in study.names
        for condition in study.conditions
    }
    return {
        "title": title(comparison),
        "headline": HEADLINES[task.headline],
        "chart": _data_url("svg+xml", plots.occlusion_chart(comparison)),
        "roc": roc and _data_url("svg+xml", roc),
        "tables": tables(comparison),
        "mistakes": {where: cards for where, cards in mistakes.items() if cards},
    }


def _card(mistake: Mistake) -> dict[str, Any]:
    sides = zip(mistake.faces, mistake.predicted, strict=True)
    return {
        **mistake._asdict(),
        "faces": [_thumbnail(face) for face in mistake.faces],
        "predicted": [
            None if mask is None else _thumbnail(overlay(face, mask)) for face, mask in sides
        ],
    }


def _thumbnail(face: np.ndarray) -> str:
    return _data_url("jpeg", encode_jpeg(resize(face, _THUMBNAIL), quality=80))


def _data_url(kind: str, data: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"


def _write_text(path: Path, text: str) -> None:
    with atomic_path(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="replace")
