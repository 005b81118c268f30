"""What each chart shows: its panels and their points, which are drawn and written as CSV."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from msml.evaluation.conditions import AS_GIVEN
from msml.evaluation.reporting.labels import Labels, headline_label, uncertainty
from msml.evaluation.scoreboard import Case, Scoreboard
from msml.metrics.roc import is_measurable
from msml.tables import as_csv

CHART_KEYS = ("headline", "sweep", "roc", "cmc", "distractors")
CSV_START = ("panel", "model", "series")
_FIXED = "fixed threshold"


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
    """Those that have something to show."""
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
            + by_case(lambda *of: _fixed_point(board.figures[of]), _FIXED),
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
    """All but the blocks. A single case is left to the sweep, if there is one."""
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
    rows = ((x, board.figures[name, case]) for x, case in places)
    return [
        _point(
            x, row[board.headline], row.get("deviations", {}).get(board.headline), row["interval"]
        )
        for x, row in rows
        if row["interval"]
    ]


def _point(x: Any, y: float, deviation: float | None, interval: dict[str, float]) -> Point:
    if deviation is None:
        return Point(x, y, **interval)
    return Point(x, y, y - deviation, y + deviation)


def _roc(board: Scoreboard, name: str, case: Case) -> list[Point]:
    """At the rates that there are enough strangers to measure."""
    if (roc := board.outcome(name, case).roc) is None:
        return []
    strangers = board.figures[name, case]["stranger_pairs"]
    points = zip(roc.false_accepts.tolist(), roc.true_accepts.tolist(), strict=True)
    return [Point(*point) for point in points if is_measurable(point[0], strangers)]


def _fixed_point(figures: dict[str, Any]) -> list[Point]:
    """Where the fixed threshold lies on that curve, if it does."""
    false, true = figures.get("false_accepts"), figures.get("true_accepts")
    is_shown = false and true is not None and is_measurable(false, figures["stranger_pairs"])
    return [Point(figures["false_accepts"], figures["true_accepts"])] if is_shown else []
