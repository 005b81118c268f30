"""A scoreboard's charts: their points, and drawing them for a paper's column or page."""

import io
import logging
import math
import textwrap
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from matplotlib import rc_context, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import get_font_names
from matplotlib.lines import Line2D

from msml.evaluation.conditions import AS_GIVEN
from msml.evaluation.reporting.labels import Labels, headline_label, uncertainty
from msml.evaluation.scoreboard import Case, Scoreboard
from msml.metrics.roc import is_measurable
from msml.tables import as_csv
from msml.terminal import at_level

logger = logging.getLogger(__name__)

CHART_KEYS = ("headline", "sweep", "roc", "cmc", "distractors")
CSV_START = ("panel", "model", "series")
# Okabe and Ito's palette, which colour-blind readers can tell apart. Markers and dashes are for
# those who print in grey.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_MARKERS = "os^Dv<>P"
_DASHES: tuple[Any, ...] = ("-", (0, (4, 1.5)), (0, (1, 1)), (0, (5, 1.5, 1, 1.5)))
_COLUMN_INCHES, _PAGE_INCHES, _MOST_ACROSS = 3.4, 7.0, 5
_LETTERS_PER_INCH = 14
_FONTS = ("DejaVu Sans", "Noto Sans CJK SC", "Noto Sans CJK JP", "PingFang SC", "Microsoft YaHei")
_STYLE: dict[Any, Any] = {
    "axes.axisbelow": True,
    "axes.grid": True,
    "axes.linewidth": 0.6,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlesize": 8,
    "figure.labelsize": 8,
    "font.size": 8,
    "grid.color": "#e3e6eb",
    "grid.linewidth": 0.5,
    "legend.frameon": False,
    "lines.linewidth": 1.2,
    "lines.markersize": 4,
    "pdf.fonttype": 42,  # Publishers refuse Type 3 fonts.
    "svg.fonttype": "none",
    "svg.hashsalt": "msml",
    "text.parse_math": False,
    "text.usetex": False,
    "xtick.labelsize": 7,
    "ytick.labelsize": 7,
}
_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


class Point(NamedTuple):
    x: float | str
    y: float
    low: float | None = None
    high: float | None = None


class Series(NamedTuple):
    panel: str
    model: str
    points: Sequence[Point]
    variant: str = ""
    """What tells it from the model's other series, such as a block's fill."""


class Chart(NamedTuple):
    """What one chart shows. It has a panel for each `panel` among its series."""

    key: str
    caption: str
    x_kind: Literal["names", "share", "rate", "count"]
    x_label: str
    y_label: str
    columns: tuple[str, str]
    """The keys of x and y in its CSV."""
    series: list[Series]

    def as_csv(self) -> str:
        rows = (
            [each.panel, each.model, each.variant, *point]
            for each in self.series
            for point in each.points
        )
        return as_csv([*CSV_START, *self.columns, "low", "high"], rows)


def charts(board: Scoreboard, labels: Labels) -> list[Chart]:
    """The charts that have something to show."""
    label, key = headline_label(board), board.headline
    has_points = any(map(_fixed_point, board.figures.values()))

    def by_case(points: Callable[[str, Case], Sequence[Point]], variant: str = "") -> list[Series]:
        return [
            Series(labels.case(board, case), labels.rows[name], points(name, case), variant)
            for name, case in board.figures
        ]

    def curve(figure: str) -> list[Series]:
        def points(name: str, case: Case) -> list[Point]:
            row = board.figures[name, case]
            deviations = row.get("deviations", {}).get(figure, {})
            return [
                _point(int(x), y, deviations.get(x), {}) for x, y in row.get(figure, {}).items()
            ]

        return by_case(points)

    found = [
        Chart(
            "headline",
            f"The models side by side, {uncertainty(board)}",
            *("names", "", label, ("faces", key)),
            _named_cases(board, labels),
        ),
        Chart(
            "sweep",
            f"{label} against occlusion, {uncertainty(board)}",
            *("share", "Share of the image under a block", label, ("block", key)),
            _sweeps(board, labels),
        ),
        Chart(
            "roc",
            "ROC curves" + ". A marker shows the fixed threshold" * has_points,
            *("rate", "False-accept rate", "True-accept rate", ("false_accepts", "true_accepts")),
            by_case(lambda *of: _roc(board, *of))
            + by_case(lambda *of: _fixed_point(board.figures[of]), "fixed threshold"),
        ),
        Chart(
            "cmc",
            "CMC curves",
            *("count", "Rank", "Identification rate", ("rank", "identified")),
            curve("cmc"),
        ),
        Chart(
            "distractors",
            "Rank-1 against the number of distractors",
            *("count", "Distractors", "Rank-1", ("distractors", "rank_1")),
            curve("rank_1_by_distractors"),
        ),
    ]
    shown = (each._replace(series=[one for one in each.series if one.points]) for each in found)
    return [chart for chart in shown if chart.series]


def _named_cases(board: Scoreboard, labels: Labels) -> list[Series]:
    """The headline for all cases but the blocks. A single case is left to a sweep."""
    cases = [case for case in board.cases if not case.condition.block]
    if len(cases) == 1 < len(board.cases):
        return []
    places = [(labels.case(board, case), case) for case in cases]
    return [Series("", labels.rows[name], _headlines(board, name, places)) for name in board.names]


def _sweeps(board: Scoreboard, labels: Labels) -> list[Series]:
    study, series = board.study, []
    for task in board.tasks:
        for fill in study.fills:
            blocks = [each for each in study.conditions if each.fill == fill]
            places = [(each.block, Case(task, each)) for each in [AS_GIVEN, *blocks] if blocks]
            panel = labels.sets[task.set_name]
            series += [
                Series(panel, labels.rows[name], _headlines(board, name, places), f"{fill} block")
                for name in board.names
            ]
    return series


def _headlines(board: Scoreboard, name: str, places: Sequence[tuple[Any, Case]]) -> list[Point]:
    rows = [(x, board.figures[name, case]) for x, case in places]
    key = board.headline
    return [
        _point(x, row[key], row.get("deviations", {}).get(key), row["interval"])
        for x, row in rows
        if row["interval"]
    ]


def _point(x: Any, y: float, deviation: float | None, interval: dict[str, float]) -> Point:
    if deviation is None:
        return Point(x, y, **interval)
    return Point(x, y, y - deviation, y + deviation)


def _roc(board: Scoreboard, name: str, case: Case) -> list[Point]:
    """The ROC, at the FARs that there are enough impostor pairs to measure."""
    if (roc := board.roc(name, case)) is None:
        return []
    impostors = board.figures[name, case]["stranger_pairs"]
    points = zip(roc.false_accepts.tolist(), roc.true_accepts.tolist(), strict=True)
    return [Point(*point) for point in points if is_measurable(point[0], impostors)]


def _fixed_point(figures: dict[str, Any]) -> list[Point]:
    """Where the fixed threshold lies on the ROC, if its FAR can be measured."""
    false, true = figures.get("false_accepts"), figures.get("true_accepts")
    is_shown = false and true is not None and is_measurable(false, figures["stranger_pairs"])
    return [Point(figures["false_accepts"], figures["true_accepts"])] if is_shown else []


def draw(chart: Chart, models: Sequence[str]) -> tuple[bytes, bytes]:
    """The chart as SVG and as PDF. A model's place in `models` chooses its colour."""
    fonts = [*(font for font in _FONTS if font in get_font_names()), "sans-serif"]
    svg, pdf = io.BytesIO(), io.BytesIO()
    with rc_context(_STYLE | {"font.family": fonts}), warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        figure = _figure(chart, models)
        with at_level(logging.WARNING, logging.getLogger("fontTools")):  # It lists every letter.
            figure.savefig(
                pdf, format="pdf", metadata={"Creator": "msml-eval", "CreationDate": None}
            )
        figure.set_layout_engine("none")  # Laying it out is most of the work.
        figure.savefig(svg, format="svg", metadata={"Date": None})
    if any("Glyph" in str(each.message) for each in said):
        logger.warning("No font has all the letters of the %s chart's PDF. Use --label.", chart.key)
    return svg.getvalue(), pdf.getvalue()


def _figure(chart: Chart, models: Sequence[str]) -> Figure:
    panels = list(dict.fromkeys(series.panel for series in chart.series))
    down = math.ceil(len(panels) / _MOST_ACROSS)
    across = math.ceil(len(panels) / down)
    names = max(len(series.points) for series in chart.series) * (chart.x_kind == "names")
    width = _PAGE_INCHES if across > 1 or names > 4 else _COLUMN_INCHES
    figure = Figure(
        figsize=(width, 0.8 + (1.8 if across < 4 else 1.5) * down), layout="constrained"
    )
    grid = figure.subplots(down, across, sharex=True, sharey=True, squeeze=False).ravel()
    fills = list(dict.fromkeys(each.variant for each in chart.series if chart.x_kind == "share"))
    for axes, panel in zip(grid, panels, strict=False):
        for series in (each for each in chart.series if each.panel == panel):
            model = models.index(series.model)
            style = _look(model, fills.index(series.variant) if fills[1:] else model)
            _plot(axes, chart, series, style, 0.5 * ((model + 0.5) / len(models) - 0.5))
        axes.set_title(_wrapped(panel, int(_LETTERS_PER_INCH * (width - 0.6) / across)))
    _set_axes(grid[0], chart)
    for at in range(len(panels), len(grid)):
        grid[at - across].tick_params(labelbottom=True)
        grid[at].remove()
    if len(panels) == 1:
        grid[0].set(xlabel=chart.x_label, ylabel=f"{chart.y_label} (%)")
    else:
        figure.supxlabel(chart.x_label)
        figure.supylabel(f"{chart.y_label} (%)")
    keys = [Line2D([], [], **_look(at, 0 if fills[1:] else at)) for at in range(len(models))]
    for key in keys if chart.x_kind == "names" else ():
        key.set_linestyle("")
    variants = fills if fills[1:] else []
    keys += [Line2D([], [], color="#555555", linestyle=_DASHES[at]) for at in range(len(variants))]
    texts = [*models, *variants]
    columns = max(1, int(width * _LETTERS_PER_INCH / (max(map(len, texts)) + 7)))
    figure.legend(keys, texts, loc="outside upper center", ncols=columns)
    return figure


def _wrapped(title: str, letters: int) -> str:
    """A long title breaks between its set and its condition, and then between words."""
    parts = title.split(", ") if len(title) > letters else [title]
    return "\n".join(textwrap.fill(part, letters) for part in parts)


def _look(model: int, dashes: int) -> dict[str, Any]:
    return {
        "color": _COLOURS[model % len(_COLOURS)],
        "marker": _MARKERS[model % len(_MARKERS)],
        "linestyle": _DASHES[dashes % len(_DASHES)],
    }


def _plot(axes: Axes, chart: Chart, series: Series, look: dict[str, Any], shift: float) -> None:
    x, y, low, high = zip(*series.points, strict=True)
    if chart.x_kind == "names":
        places = [at + shift for at in range(len(x))]
        axes.vlines(places, low, high, color=look["color"])
        axes.plot(places, y, **look)[0].set_linestyle("")
    elif chart.x_kind == "share":
        axes.fill_between(x, low, high, color=look["color"], alpha=0.13, linewidth=0)
        axes.plot(x, y, **look, markersize=3)
    elif chart.key == "distractors" or len(x) == 1:
        axes.plot(x, y, **look, zorder=3, markeredgecolor="white", markeredgewidth=0.5, ms=5)
    else:
        steps = "steps-post" if chart.x_kind == "rate" else "default"
        axes.plot(x, y, drawstyle=steps, **look)[0].set_marker("")


def _set_axes(axes: Axes, chart: Chart) -> None:
    """Set the limits and ticks, which all panels share."""
    bottom, top = axes.get_ylim()
    margin = 0.02 * (top - bottom)
    axes.set_ylim(max(bottom, -margin), min(top, 1 + margin))
    axes.yaxis.set_major_locator(ticker.MaxNLocator(6, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter(lambda share, _: f"{100 * share:.4g}")
    if chart.x_kind == "names":
        names = [str(point.x).replace(", ", ",\n") for point in chart.series[0].points]
        is_crowded = len(names) > 9 or max(len(word) for n in names for word in n.split("\n")) > 14
        slant: dict[str, Any] = {"rotation": 30, "ha": "right"} if is_crowded else {}
        axes.set_xticks(range(len(names)), names, **slant)
        axes.set_xlim(-0.5, len(names) - 0.5)
        axes.grid(False, axis="x")
    elif chart.x_kind == "share":
        axes.xaxis.set_major_formatter(lambda share, _: f"{100 * share:.4g}%")
    else:
        axes.set_xscale("log")
        axes.minorticks_off()
        axes.xaxis.set_major_locator(ticker.LogLocator(numticks=8))
        axes.xaxis.set_major_formatter(lambda value, _: _power_of_ten(value))
        if chart.x_kind == "rate":
            axes.set_xlim(right=1)


def _power_of_ten(value: float) -> str:
    power = round(math.log10(value))
    return str(10**power) if 0 <= power <= 2 else "10" + str(power).translate(_SUPERSCRIPTS)
