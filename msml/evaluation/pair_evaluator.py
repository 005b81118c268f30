"""A model's scores on a pair file, clean or covered."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from masks import Occluder
from msml.data.pairs import PairSet
from msml.evaluation.conditions import CoveredSide, Occlusion, check_covered_side, occlusions
from msml.evaluation.embedding import Model, ModelOutput, ProcessGroup, SetEmbedder
from msml.evaluation.scores import (
    FALSE_ACCEPT_RATES,
    Figures,
    check_pair_count,
    is_collapsed,
    mean_of_defined,
    score_pairs,
)
from msml.metrics.iou import no_overlap, pooled_iou

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PairResult(Figures):
    """A pair file's figures, averaged over the repeats."""

    similarity: np.ndarray
    """(repeats, pairs) cosines."""
    correct: np.ndarray
    """(pairs,) the share of repeats that got each pair right."""
    iou: float | None
    """Of the covered class; None if nothing is covered or the model cannot segment."""
    collapsed: bool


class PairDraw(NamedTuple):
    """What the models make of a pair file under one draw of an occluder."""

    first: ModelOutput
    second: ModelOutput
    overlaps: np.ndarray
    """The probes' model's counts for each image, at the place where it first occurs."""


class PairEvaluator:
    """A scorer of one model on one pair file, under any number of conditions.

    It keeps the clean embeddings, so make a new one when the model's weights change.
    With `processes`, every process must make the same calls, and all get the same results.
    """

    def __init__(
        self, model: Model, pairs: PairSet, *, processes: ProcessGroup | None = None
    ) -> None:
        check_pair_count(pairs)
        self.model = model
        self.pairs = pairs
        self.positions = first_positions(pairs)
        self._embedder = SetEmbedder(model, pairs.image, pairs.name, processes=processes)

    def evaluate(
        self,
        occluder: Occluder | None = None,
        *,
        cover: CoveredSide = "first",
        repeats: int = 1,
        seed: int = 0,
        gallery: "PairEvaluator | None" = None,
    ) -> PairResult:
        """`gallery`, another model's evaluator for these pairs, embeds each second image."""
        check_covered_side(cover)
        embedders = self._embedder, (gallery or self)._embedder
        draws = [
            embed_pairs(*embedders, self.positions, occlusion, cover)
            for occlusion in occlusions(occluder, repeats, seed)
        ]
        result = score_draws(draws, self.pairs)
        if occluder is None:
            warn_if_inverted(self.pairs, result)
        return result


def evaluate_pairs(
    model: Model,
    pairs: PairSet,
    *,
    occluder: Occluder | None = None,
    cover: CoveredSide = "first",
    repeats: int = 1,
    seed: int = 0,
    gallery: Model | None = None,
    processes: ProcessGroup | None = None,
) -> PairResult:
    """One condition's scores. `gallery` is a second model, for the second image of each pair.

    For several conditions, a `PairEvaluator` saves embedding the clean images again.
    """
    enrolled = None if gallery is None else PairEvaluator(gallery, pairs, processes=processes)
    return PairEvaluator(model, pairs, processes=processes).evaluate(
        occluder, cover=cover, repeats=repeats, seed=seed, gallery=enrolled
    )


def warn_if_inverted(pairs: PairSet, result: PairResult) -> None:
    """A poor model scores at chance. One that is plainly below it has been given wrong labels."""
    if result.auc is None:
        return
    count, same = len(pairs.same), int(pairs.same.sum())
    error_at_chance = np.sqrt((count + 1) / (12 * same * (count - same)))
    if result.auc < 0.5 - max(0.2, 2.5 * error_at_chance):
        logger.warning(
            "The labels of %s look inverted: its strangers are more alike than its true pairs "
            "(AUC %.2f). 1 means one person, unless a list's column is headed 'different'.",
            pairs.path,
            result.auc,
        )


def first_positions(pairs: PairSet) -> list[int]:
    """Where each image first occurs. All its copies are covered and embedded as one."""
    seen: dict[bytes, int] = {}
    return [seen.setdefault(image, at) for at, image in enumerate(pairs.images)]


def embed_pairs(
    probes: SetEmbedder,
    gallery: SetEmbedder,
    positions: list[int],
    occlusion: Occlusion | None,
    covered_side: CoveredSide,
) -> PairDraw:
    if occlusion and covered_side == "published":
        occlusion = replace(occlusion, is_redrawn_on_mirror=True)
    second_occlusion = None if covered_side == "first" else occlusion
    overlaps = no_overlap(len(positions))
    if gallery is probes and second_occlusion is occlusion:
        both = probes.embed(positions, occlusion)
        overlaps[positions] = both.overlaps
        return PairDraw(both.take(slice(0, None, 2)), both.take(slice(1, None, 2)), overlaps)
    second = gallery.embed(positions[1::2], second_occlusion)
    first = probes.embed(positions[0::2], occlusion)
    overlaps[positions[0::2]] = first.overlaps
    return PairDraw(first, second, overlaps)


def score_draws(draws: Sequence[PairDraw], pairs: PairSet) -> PairResult:
    sides = [(draw.first.embeddings, draw.second.embeddings) for draw in draws]
    runs = [score_pairs(first, second, pairs.same, pairs.folds) for first, second in sides]
    fold_accuracy = np.mean([run.fold_accuracy for run in runs], axis=0)
    return PairResult(
        accuracy=float(fold_accuracy.mean()) if len(fold_accuracy) else None,
        spread=float(fold_accuracy.std()) if len(fold_accuracy) else None,
        fold_accuracy=fold_accuracy,
        auc=mean_of_defined(run.auc for run in runs),
        eer=mean_of_defined(run.eer for run in runs),
        tar_at_far={
            far: mean_of_defined(run.tar_at_far[far] for run in runs) for far in FALSE_ACCEPT_RATES
        },
        threshold=mean_of_defined(run.threshold for run in runs),
        similarity=np.stack([run.similarity for run in runs]),
        correct=np.mean([run.correct for run in runs], axis=0),
        iou=pooled_iou([draw.overlaps for draw in draws]),
        collapsed=any(all(map(is_collapsed, both)) for both in sides),
    )
