"""A model's scores on a pair file, clean or covered."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from masks import Occluder
from msml.data.pairs import PairSet
from msml.errors import MSMLError, choices_hint
from msml.evaluation.embedding import Cover, Embedded, Occlusion, Overlap, embed_images, occlusions
from msml.evaluation.protocols import Model, Share
from msml.evaluation.scores import (
    FALSE_ACCEPT_RATES,
    Figures,
    PairScores,
    check_pair_count,
    is_collapsed,
    score_pairs,
)


@dataclass(frozen=True)
class PairResult(Figures):
    """Figures averaged over the repeats."""

    similarity: np.ndarray
    """(repeats, pairs) cosines."""
    correct: np.ndarray
    """(pairs,) the share of repeats that got each pair right."""
    iou: float | None
    """Of the covered class; None if nothing is covered or the model cannot segment."""
    collapsed: bool


class PairEvaluator:
    """Scores one model on one pair file under any number of conditions.

    It keeps the clean embeddings, so make a new one when the model's weights change.
    With `share`, every process must make the same calls, and all get the same results.
    """

    def __init__(self, model: Model, pairs: PairSet, *, share: Share | None = None) -> None:
        check_pair_count(pairs)
        self.model = model
        self.pairs = pairs
        self._share = share
        seen: dict[bytes, int] = {}
        self.positions = [seen.setdefault(image, at) for at, image in enumerate(pairs.images)]
        """Where each image first occurs. All its copies are covered and embedded as one."""
        self._clean: dict[int, np.ndarray] = {}

    def evaluate(
        self,
        occluder: Occluder | None = None,
        *,
        cover: Cover = "first",
        repeats: int = 1,
        seed: int = 0,
        gallery: "PairEvaluator | None" = None,
    ) -> PairResult:
        """`gallery`, another model's evaluator for these pairs, embeds each second image."""
        if cover not in ("first", "both"):
            raise MSMLError(f"Unknown cover '{cover}'. {choices_hint(cover, ['first', 'both'])}")
        runs, overlap, collapsed = [], Overlap(), False
        for occlusion in occlusions(occluder, repeats, seed):
            first, second = self._embed_sides(occlusion, cover, gallery or self)
            runs.append(score_pairs(first.embeddings, second, self.pairs.same))
            overlap += first.overlap
            collapsed |= is_collapsed(first.embeddings) and is_collapsed(second)
        return _average(runs, overlap.iou, collapsed)

    def _embed_sides(
        self, occlusion: Occlusion | None, cover: Cover, gallery: "PairEvaluator"
    ) -> tuple[Embedded, np.ndarray]:
        second_occlusion = occlusion if cover == "both" else None
        if gallery is self and second_occlusion is occlusion:
            embeddings, overlap = self._embed(self.positions, occlusion)
            return Embedded(embeddings[0::2], overlap), embeddings[1::2]
        second = gallery._embed(self.positions[1::2], second_occlusion)
        return self._embed(self.positions[0::2], occlusion), second.embeddings

    def _embed(self, positions: list[int], occlusion: Occlusion | None) -> Embedded:
        known = self._clean if occlusion is None else {}
        overlap = Overlap()
        if missing := sorted(set(positions) - known.keys()):
            embeddings, overlap = embed_images(
                self.model, self.pairs.image, missing, self.pairs.name, occlusion, self._share
            )
            known.update(zip(missing, embeddings, strict=True))
        return Embedded(np.stack([known[position] for position in positions]), overlap)


def evaluate_pairs(
    model: Model,
    pairs: PairSet,
    *,
    occluder: Occluder | None = None,
    cover: Cover = "first",
    repeats: int = 1,
    seed: int = 0,
    gallery: Model | None = None,
    share: Share | None = None,
) -> PairResult:
    """One condition's scores. `gallery` is a second model, for the second image of each pair.

    For several conditions, a `PairEvaluator` saves embedding the clean images again.
    """
    enrolled = None if gallery is None else PairEvaluator(gallery, pairs, share=share)
    return PairEvaluator(model, pairs, share=share).evaluate(
        occluder, cover=cover, repeats=repeats, seed=seed, gallery=enrolled
    )


def _average(runs: Sequence[PairScores], iou: float | None, collapsed: bool) -> PairResult:
    fold_accuracy = np.mean([run.fold_accuracy for run in runs], axis=0)
    return PairResult(
        accuracy=float(fold_accuracy.mean()),
        spread=float(fold_accuracy.std()),
        fold_accuracy=fold_accuracy,
        auc=_mean([run.auc for run in runs]),
        eer=_mean([run.eer for run in runs]),
        tar_at_far={
            far: _mean([run.tar_at_far[far] for run in runs]) for far in FALSE_ACCEPT_RATES
        },
        threshold=float(np.mean([run.threshold for run in runs])),
        similarity=np.stack([run.similarity for run in runs]),
        correct=np.mean([run.correct for run in runs], axis=0),
        iou=iou,
        collapsed=collapsed,
    )


def _mean(values: Sequence[float | None]) -> float | None:
    defined = [value for value in values if value is not None]
    return float(np.mean(defined)) if defined else None
