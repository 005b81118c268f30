"""One trained model's scores, on people and occluders that it has never seen."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import masks
from msml import Recognizer
from msml.data import load_pairs
from msml.evaluation import PairEvaluator
from msml.evaluation.roc import roc_curve
from msml.images import find_images
from msml.inference.coverage import covered_share

BLOCKS = {f"block {percent}": percent / 100 for percent in range(10, 100, 10)}


class TestSets(NamedTuple):
    pairs: Path
    cutouts: Path
    real_masks: Path
    """A folder with a pair file, and aligned faces in `masked/` and `bare/`."""


def score(model: Recognizer, sets: TestSets, seed: int) -> dict[str, Any]:
    """`correct` has a 0 or 1 for every pair, so that models can be compared pair by pair."""
    occluders = {
        "clean": None,
        **{name: masks.occluder("block", share=share) for name, share in BLOCKS.items()},
        "cut-outs": masks.occluder("cutouts", folder=sets.cutouts),
        "our occluders": masks.occluder("mix"),
    }
    evaluator = PairEvaluator(model, load_pairs(sets.pairs))
    results = {name: evaluator.evaluate(each, seed=seed) for name, each in occluders.items()}
    real_pairs = load_pairs(min(sets.real_masks.glob("*.bin")))
    results["real masks"] = PairEvaluator(model, real_pairs).evaluate()
    return {
        "correct": {
            name: "".join(map(str, result.correct.astype(int))) for name, result in results.items()
        },
        "iou": {name: results[name].iou for name in ("our occluders", "cut-outs")},
        "mask_auc": _masked_or_bare_auc(model, sets.real_masks),
    }


def _masked_or_bare_auc(model: Recognizer, folder: Path) -> float | None:
    if not model.has_segmentation:
        return None
    masked, bare = (find_images(folder / name) for name in ("masked", "bare"))
    shares = np.array([covered_share(mask) for mask in model.segment(masked + bare)])
    roc = roc_curve(shares, np.arange(len(shares)) < len(masked))
    return None if roc is None else roc.auc
