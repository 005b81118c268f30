"""The report's charts, as SVG. Their legend is in the page, where any model name can be shown."""

import io
import math
from collections.abc import Sequence
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from msml.evaluation.comparison import Comparison

# Okabe and Ito's palette, which colour-blind readers can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_WIDTH, _NARROW_WIDTH, _PANELS_ACROSS = 11, 4, 5
_STYLE: dict[Any, Any] = {
    "axes.grid": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlesize": 10,
    "figure.constrained_layout.use": True,
    "font.size": 9,
    "grid.color": "#e6e9ee",
    "svg.hashsalt": "msml",
}


def colour(model: int) -> str:
    return _COLOURS[model % len(_COLOURS)]


def occlusion_chart(comparison: Comparison, narrow: bool = False) -> bytes | None:
    """The headline figure with its interval: a line over the blocks, and dots for the rest.

    The `narrow` form is for a phone.
    """
    headline = comparison.task.headline
    if comparison.entries[0][headline] is None:
        return None
    conditions = comparison.entries[0]["conditions"]
    blocks = [at for at, row in enumerate(conditions) if row["block"] is not None]
    named = [0, *(at for at, row in enumerate(conditions) if row["block"] is None)]
    panels = [(_draw_sweep, blocks)] if len(blocks) > 1 else []
    if len(named) > 1 or not panels:
        panels.append((_draw_named, named))
    with rc_context(_STYLE):
        figure = Figure(figsize=(_NARROW_WIDTH, 2.8 * len(panels)) if narrow else (_WIDTH, 3.8))
        shape = (len(panels), 1) if narrow else (1, len(panels))
        grid = figure.subplots(*shape, sharey=True, squeeze=False)
        for axes, (draw, chosen) in zip(grid.ravel(), panels, strict=True):
            models = [[entry["conditions"][at] for at in chosen] for entry in comparison.entries]
            draw(axes, models, headline)
        for axes in grid[:, 0]:
            axes.set_ylabel(comparison.task.headline_label)
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        return _svg(figure)


def roc_chart(comparison: Comparison) -> bytes | None:
    """A panel per condition; None for a task without ROC curves."""
    outcomes = [comparison.outcomes[entry["model"]] for entry in comparison.entries]
    if outcomes[0][0].roc is None:
        return None
    names = [row["condition"] for row in comparison.entries[0]["conditions"]]
    down = math.ceil(len(names) / _PANELS_ACROSS)
    across = math.ceil(len(names) / down)
    smallest_rate = min(max(1 / comparison.task.count, 1e-6), 1e-2)
    with rc_context(_STYLE):
        figure = Figure(figsize=(_WIDTH, 1 + 2.2 * down))
        grid = figure.subplots(down, across, sharey=True, squeeze=False).ravel()
        for at, (axes, name) in enumerate(zip(grid, names, strict=False)):
            for model, results in enumerate(outcomes):
                if roc := results[at].roc:
                    axes.step(roc.false_accepts, roc.true_accepts, where="post", c=colour(model))
            axes.set(title=name, xscale="log", xlim=(smallest_rate, 1), ylim=(0, 1.01))
            axes.yaxis.set_major_formatter(PercentFormatter(1))
            axes.minorticks_off()
        for unused in grid[len(names) :]:
            unused.remove()
        figure.supxlabel("False-accept rate", size=9)
        figure.supylabel("True-accept rate", size=9)
        return _svg(figure)


def _draw_sweep(axes: Axes, models: Sequence[Sequence[dict[str, Any]]], headline: str) -> None:
    for model, rows in enumerate(models):
        shares = [row["block"] for row in rows]
        low, high = ([row["interval"][end] for row in rows] for end in ("low", "high"))
        axes.fill_between(shares, low, high, color=colour(model), alpha=0.15, linewidth=0)
        axes.plot(shares, [row[headline] for row in rows], "o-", c=colour(model), markersize=4)
    axes.set_xlabel("Share of the image under a block")
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))


def _draw_named(axes: Axes, models: Sequence[Sequence[dict[str, Any]]], headline: str) -> None:
    for model, rows in enumerate(models):
        shift = 0.4 * ((model + 0.5) / len(models) - 0.5)
        places = [at + shift for at in range(len(rows))]
        low, high = ([row["interval"][end] for row in rows] for end in ("low", "high"))
        axes.vlines(places, low, high, color=colour(model))
        axes.plot(places, [row[headline] for row in rows], "o", c=colour(model), markersize=5)
    names = [row["condition"].replace("_", "\n") for row in models[0]]
    axes.set_xticks(range(len(names)), names)
    axes.set_xlim(-0.5, len(names) - 0.5)
    axes.grid(False, axis="x")


def _svg(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None})
    return buffer.getvalue()
