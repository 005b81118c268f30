"""A model's scores on a pair file, clean or covered."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from masks import Occluder
from msml.data.pairs import PairSet
from msml.errors import MSMLError, choices_hint
from msml.evaluation.embedding import (
    Cover,
    Occlusion,
    Overlap,
    embed_images,
    occlusions,
    pooled_iou,
)
from msml.evaluation.protocols import Model, ProcessGroup
from msml.evaluation.scores import (
    FALSE_ACCEPT_RATES,
    Figures,
    PairScores,
    check_pair_count,
    is_collapsed,
    mean_of_defined,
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
    overlaps: Sequence[Overlap] = field(default=(), repr=False)
    """Of the predicted and the true cover, for each image of the file, summed over the repeats."""


class PairEvaluator:
    """Scores one model on one pair file under any number of conditions.

    It keeps the clean embeddings, so make a new one when the model's weights change.
    With `processes`, every process must make the same calls, and all get the same results.
    `share` is another name for that argument.
    """

    def __init__(
        self,
        model: Model,
        pairs: PairSet,
        *,
        processes: ProcessGroup | None = None,
        share: ProcessGroup | None = None,
    ) -> None:
        check_pair_count(pairs)
        self.model = model
        self.pairs = pairs
        self._processes = processes or share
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
        runs, collapsed = [], False
        overlaps = [Overlap()] * len(self.positions)
        for occlusion in occlusions(occluder, repeats, seed):
            first, second = self._embed_sides(occlusion, cover, gallery or self, overlaps)
            runs.append(score_pairs(first, second, self.pairs.same))
            collapsed |= is_collapsed(first) and is_collapsed(second)
        return _average(runs, overlaps, collapsed)

    def _embed_sides(
        self,
        occlusion: Occlusion | None,
        cover: Cover,
        gallery: "PairEvaluator",
        overlaps: list[Overlap],
    ) -> tuple[np.ndarray, np.ndarray]:
        second_occlusion = occlusion if cover == "both" else None
        if gallery is self and second_occlusion is occlusion:
            embeddings = self._embed(self.positions, occlusion, overlaps)
            return embeddings[0::2], embeddings[1::2]
        second = gallery._embed(self.positions[1::2], second_occlusion)
        return self._embed(self.positions[0::2], occlusion, overlaps), second

    def _embed(
        self,
        positions: list[int],
        occlusion: Occlusion | None,
        overlaps: list[Overlap] | None = None,
    ) -> np.ndarray:
        """Adds to `overlaps`, at each image's first position."""
        known = self._clean if occlusion is None else {}
        if missing := sorted(set(positions) - known.keys()):
            embedded = embed_images(
                self.model, self.pairs.image, missing, self.pairs.name, occlusion, self._processes
            )
            known.update(zip(missing, embedded.embeddings, strict=True))
            if overlaps is not None:
                for position, overlap in zip(missing, embedded.overlaps, strict=True):
                    overlaps[position] += overlap
        return np.stack([known[position] for position in positions])


def evaluate_pairs(
    model: Model,
    pairs: PairSet,
    *,
    occluder: Occluder | None = None,
    cover: Cover = "first",
    repeats: int = 1,
    seed: int = 0,
    gallery: Model | None = None,
    processes: ProcessGroup | None = None,
    share: ProcessGroup | None = None,
) -> PairResult:
    """One condition's scores. `gallery` is a second model, for the second image of each pair.

    For several conditions, a `PairEvaluator` saves embedding the clean images again.
    """
    processes = processes or share
    enrolled = None if gallery is None else PairEvaluator(gallery, pairs, processes=processes)
    return PairEvaluator(model, pairs, processes=processes).evaluate(
        occluder, cover=cover, repeats=repeats, seed=seed, gallery=enrolled
    )


def _average(
    runs: Sequence[PairScores], overlaps: Sequence[Overlap], collapsed: bool
) -> PairResult:
    fold_accuracy = np.mean([run.fold_accuracy for run in runs], axis=0)
    return PairResult(
        accuracy=float(fold_accuracy.mean()) if len(fold_accuracy) else None,
        spread=float(fold_accuracy.std()) if len(fold_accuracy) else None,
        fold_accuracy=fold_accuracy,
        auc=mean_of_defined([run.auc for run in runs]),
        eer=mean_of_defined([run.eer for run in runs]),
        tar_at_far={
            far: mean_of_defined([run.tar_at_far[far] for run in runs])
            for far in FALSE_ACCEPT_RATES
        },
        threshold=mean_of_defined([run.threshold for run in runs]),
        similarity=np.stack([run.similarity for run in runs]),
        correct=np.mean([run.correct for run in runs], axis=0),
        iou=pooled_iou(overlaps),
        collapsed=collapsed,
        overlaps=overlaps,
    )
