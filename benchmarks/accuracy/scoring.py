"""One trained model's scores, on people and occluders that it has never seen."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import masks
from msml import MSMLError, Recognizer
from msml.data.pairs import PairSet, load_pairs
from msml.evaluation import PairEvaluator, check_pair_count
from msml.image_files import find_images
from msml.inference.examination import covered_share
from msml.metrics.roc import roc_curve

BLOCKS = {f"block {percent}": percent / 100 for percent in range(10, 100, 10)}


class ScoringSets(NamedTuple):
    pairs: PairSet
    cutouts: masks.Occluder
    real_pairs: PairSet
    masked: list[Path]
    bare: list[Path]


def open_sets(pairs: Path, cutouts: Path, real_masks: Path) -> ScoringSets:
    """`real_masks` holds a pair file, and aligned faces in `masked/` and `bare/`."""
    real_pairs = sorted(real_masks.glob("*.bin"))
    if not real_pairs:
        raise MSMLError(f"--real-masks: {real_masks} must be a folder with a .bin pair file.")
    try:
        occluder = masks.occluder("cutouts", folder=cutouts)
    except ValueError as error:
        raise MSMLError(f"--cutouts: {error}") from None
    masked, bare = (find_images(real_masks / name) for name in ("masked", "bare"))
    sets = ScoringSets(load_pairs(pairs), occluder, load_pairs(real_pairs[0]), masked, bare)
    check_pair_count(sets.pairs)
    check_pair_count(sets.real_pairs)
    return sets


def score(model: Recognizer, sets: ScoringSets, seed: int) -> dict[str, Any]:
    """`correct` has a 0 or 1 for every pair, so that models can be compared pair by pair."""
    occluders = {
        "clean": None,
        **{name: masks.occluder("block", share=share) for name, share in BLOCKS.items()},
        "cut-outs": sets.cutouts,
        "our occluders": masks.occluder("mix"),
    }
    evaluator = PairEvaluator(model, sets.pairs)
    results = {name: evaluator.evaluate(each, seed=seed) for name, each in occluders.items()}
    results["real masks"] = PairEvaluator(model, sets.real_pairs).evaluate()
    return {
        "correct": {
            name: "".join(map(str, result.correct.astype(int))) for name, result in results.items()
        },
        "iou": {name: results[name].iou for name in ("our occluders", "cut-outs")},
        "mask_auc": _masked_or_bare_auc(model, sets.masked, sets.bare),
    }


def _masked_or_bare_auc(model: Recognizer, masked: list[Path], bare: list[Path]) -> float | None:
    if not model.has_segmentation:
        return None
    shares = np.array([covered_share(mask) for mask in model.segment(masked + bare)])
    roc = roc_curve(shares, np.arange(len(shares)) < len(masked))
    return None if roc is None else roc.auc
