"""The table and the plot, from whichever runs have finished."""

from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.accuracy.models import (
    AUGMENTED,
    BRANCHLESS,
    DISTILLED,
    LITE,
    LONGER,
    PLAIN,
    PUBLISHED,
)
from benchmarks.accuracy.scoring import BLOCKS
from benchmarks.timing import side_by_side
from msml import Recognizer
from msml.config import Config
from msml.evaluation import paired_interval
from msml.inference.runners.pytorch import FoldedRunner
from msml.models import Network
from msml.models.cost import count_cost
from msml.models.onnx.session import noise_faces

Runs = dict[str, list[dict[str, Any]]]
"""For each model, the scores of its seeds."""

_FIGURES = {
    "Clean": ["clean"],
    "Covered": [*list(BLOCKS)[:5], "cut-outs"],
    "40% block": ["block 40"],
    "Cut-outs": ["cut-outs"],
    "Real masks": ["real masks"],
}
_COMPARISONS = [
    (AUGMENTED, PLAIN),
    (LONGER, AUGMENTED),
    (BRANCHLESS, AUGMENTED),
    (PUBLISHED, AUGMENTED),
    (DISTILLED, PUBLISHED),
    (DISTILLED, LONGER),
    *((LITE, other) for other in (PLAIN, AUGMENTED, LONGER, BRANCHLESS, PUBLISHED)),
]


def tables(runs: Runs, configs: dict[str, Config]) -> str:
    return "\n\n".join([_accuracy(runs), _differences(runs), _costs(runs, configs)]) + "\n"


def plot(runs: Runs, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    for model, seeds in runs.items():
        accuracy = [_percent(seeds, [name]).mean() for name in ("clean", *BLOCKS)]
        axes.plot(range(0, 100, 10), accuracy, marker="o", markersize=3, label=model)
    axes.set(xlabel="Share of the probe under a black block (%)", ylabel="Accuracy (%)")
    axes.grid(alpha=0.3)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=120)


def _percent(seeds: Sequence[dict[str, Any]], conditions: Sequence[str]) -> np.ndarray:
    """(seeds, pairs): how often each pair is right, over the conditions."""
    correct = [[list(map(int, run["correct"][name])) for name in conditions] for run in seeds]
    return 100 * np.mean(correct, axis=1)


def _accuracy(runs: Runs) -> str:
    def cell(seeds: list[dict[str, Any]], conditions: list[str]) -> str:
        means = _percent(seeds, conditions).mean(1)
        return f"{means.mean():.1f}" + (f" ± {means.std(ddof=1):.1f}" if len(means) > 1 else "")

    rows = (
        [model, str(len(seeds)), *(cell(seeds, conditions) for conditions in _FIGURES.values())]
        for model, seeds in runs.items()
    )
    return _table(["Model", "Seeds", *_FIGURES], rows)


def _differences(runs: Runs) -> str:
    def cell(first: str, second: str, figure: str) -> str:
        correct = (_percent(runs[model], _FIGURES[figure]).mean(0) for model in (first, second))
        return "{:+.1f} ({:+.1f} to {:+.1f})".format(*paired_interval(*correct))

    figures = ("Clean", "Covered", "Real masks")
    rows = (
        [f"{first} − {second}", *(cell(first, second, figure) for figure in figures)]
        for first, second in _COMPARISONS
        if first in runs and second in runs
    )
    return _table(["Difference, with its 95% interval", *figures], rows)


def _costs(runs: Runs, configs: dict[str, Config]) -> str:
    def mean(values: list[float | None], digits: int) -> str:
        return "" if None in values else f"{np.mean(np.array(values)):.{digits}f}"

    networks = {model: Network(configs[model].model).eval() for model in runs}
    macs = {model: count_cost(network)["macs"]["total"] for model, network in networks.items()}
    face = noise_faces(1, 112)
    embedders = {
        model: partial(
            Recognizer(FoldedRunner(network, network.preprocess.mean.device)).embed, face
        )
        for model, network in networks.items()
    }
    latency = side_by_side(embedders, repeats=101)
    rows = (
        [
            model,
            mean([run["epochs"] for run in seeds], 0),
            ", ".join(sorted({run["device"] for run in seeds})),
            mean([run["seconds"] for run in seeds], 0),
            f"{macs[model] / 1e6:.1f}",
            f"{1000 * latency[model]:.1f}",
            *(
                mean([run["iou"][name] for run in seeds], 2)
                for name in ("our occluders", "cut-outs")
            ),
            mean([run["mask_auc"] for run in seeds], 3),
        ]
        for model, seeds in runs.items()
    )
    header = ["Model", "Epochs", "Trained on", "Training, s", "M MACs", "CPU latency, ms"]
    return _table([*header, "IoU, our occluders", "IoU, cut-outs", "Masked or bare, AUC"], rows)


def _table(header: list[str], rows: Iterable[list[str]]) -> str:
    lines = [header, ["---"] + ["--:"] * (len(header) - 1), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
