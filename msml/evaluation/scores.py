"""Verification scores of a model on a pair file, or of embeddings that are already at hand."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from masks import Occluder
from msml.data.pairs import FOLDS, PairSet, cut_folds
from msml.errors import MSMLError
from msml.evaluation.conditions import CoveredSide, Occlusion, occlusions
from msml.evaluation.embedding import Model, ModelOutput, ProcessGroup, SetEmbedder
from msml.metrics.iou import no_overlap, pooled_iou
from msml.metrics.roc import roc_curve
from msml.metrics.similarity import HEADLINE_RATE, AllAgainstAll, AllPairScores, normalized
from msml.models.files.facts import check_threshold

logger = logging.getLogger(__name__)

FALSE_ACCEPT_RATES = (1e-1, 1e-2, 1e-3)
ALL_PAIRS_RATES = (1e-2, 1e-3, 1e-4)
_SQUARED_DISTANCES = np.arange(400) / 100  # The thresholds that InsightFace tries.
_COLLAPSED_COSINE = 0.98


@dataclass(frozen=True, kw_only=True)
class PairScores:
    """What `score_pairs` finds. Shares run from 0 to 1.

    Without both genuine and impostor pairs, accepting all or none would be right. The figures are
    then None, and `fold_accuracy` and `correct` are empty.
    """

    accuracy: float | None = None
    spread: float | None = None
    """The standard deviation of `fold_accuracy`, whose mean is `accuracy`."""
    fold_accuracy: np.ndarray = field(default_factory=lambda: np.empty(0))
    auc: float | None = None
    eer: float | None = None
    tar_at_far: dict[float, float | None]
    """The TAR at the FARs 1e-1, 1e-2 and 1e-3."""
    threshold: float | None = None
    """The mean of the folds' thresholds, as a cosine."""
    similarity: np.ndarray
    """(pairs,) cosines."""
    correct: np.ndarray = field(default_factory=lambda: np.empty(0, bool))
    """(pairs,) whether the threshold fitted on the other folds gets the pair right."""


@dataclass(frozen=True, kw_only=True)
class PairResult(PairScores):
    """A model's `PairScores` on a pair file, averaged over the repeats of an occlusion.

    `similarity` is (repeats, pairs), and `correct` is the share of repeats that got a pair right.
    """

    iou: float | None
    """Of the occluded class; None if nothing is occluded or the model cannot segment."""
    collapsed: bool
    """Whether the model gives nearly the same embedding for every face."""


class PairDraw(NamedTuple):
    """What the models make of a pair file under one draw of an occluder."""

    first: ModelOutput
    second: ModelOutput
    overlaps: np.ndarray
    """The probe model's `count_overlap` for each image, at the place where it first occurs."""


class Rates(NamedTuple):
    true_accepts: float | None
    false_accepts: float | None


class PairEvaluator:
    """A scorer of one model on one pair file, under any number of occlusions.

    It keeps the clean embeddings, so make a new one when the model's weights change.

    Args:
        model: A `Recognizer`, or anything with its `embed`, `has_segmentation` and `segment`.
        pairs: From `load_pairs`. Fewer than ten raise `MSMLError`.
        processes: A group that shares the work. All must make the same calls, for equal results.
    """

    def __init__(
        self, model: Model, pairs: PairSet, *, processes: ProcessGroup | None = None
    ) -> None:
        check_pair_count(pairs)
        self.model = model
        self.pairs = pairs
        self.positions = first_positions(pairs)
        self._embedder = SetEmbedder(model, pairs.image, pairs.name, processes)

    def evaluate(
        self,
        occluder: Occluder | None = None,
        *,
        cover: CoveredSide = "first",
        repeats: int = 1,
        seed: int = 0,
        gallery: "PairEvaluator | None" = None,
    ) -> PairResult:
        """Score the pairs, each face with its mirror image.

        Args:
            occluder: What to draw on the faces. Without one they are scored as given.
            cover: Which faces of a pair are occluded: "first", "both" or "published".
            repeats: How many draws of the occluder to average.
            seed: Of the draws, which are the same for every model.
            gallery: Another model's evaluator for these pairs, to embed each second image.

        Raises:
            MSMLError: If an argument is out of range, or an image cannot be decoded.
        """
        embedders = self._embedder, (gallery or self)._embedder
        draws = [
            embed_pairs(*embedders, self.positions, occlusion, cover)
            for occlusion in occlusions(occluder, repeats, seed, cover)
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
    """`PairEvaluator(model, pairs).evaluate(...)` in one call, where `gallery` is a model."""
    enrolled = None if gallery is None else PairEvaluator(gallery, pairs, processes=processes)
    return PairEvaluator(model, pairs, processes=processes).evaluate(
        occluder, cover=cover, repeats=repeats, seed=seed, gallery=enrolled
    )


def score_pairs(
    first: np.ndarray, second: np.ndarray, same: ArrayLike, folds: int | np.ndarray = FOLDS
) -> PairScores:
    """Score pairs of embeddings by LFW's protocol: each fold at the best threshold of the others.

    Args:
        first: (pairs, D) embeddings, of any length.
        second: (pairs, D), the other embedding of each pair.
        same: (pairs,) whether each pair is genuine.
        folds: How many folds to cut, or each pair's own, from 0, as in `PairSet.folds`.

    Raises:
        MSMLError: If shapes differ, pairs are fewer than folds, or an embedding is not finite.
    """
    same = np.asarray(same, bool)
    if not isinstance(folds, np.ndarray):
        _check_folds(len(same), folds, "The list")
        folds = cut_folds(same, folds)
    if first.shape != second.shape or len(first) != len(same):
        raise MSMLError(
            f"Cannot compare embeddings of shapes {first.shape} and {second.shape} "
            f"for {len(same)} pairs. Both need one row per pair, of the same length."
        )
    cosines = np.einsum("ij,ij->i", normalized(first), normalized(second), dtype=np.float64)
    similarity = cosines.clip(-1, 1)
    roc = roc_curve(similarity, same)
    if roc is None:
        return PairScores(similarity=similarity, tar_at_far=dict.fromkeys(FALSE_ACCEPT_RATES))
    distance = 2 - 2 * similarity
    parts = [folds == fold for fold in range(folds.max() + 1)]
    hits = np.stack([_hits_by_threshold(distance[part], same[part]) for part in parts])
    thresholds = _SQUARED_DISTANCES[(hits.sum(axis=0) - hits).argmax(axis=1)]
    correct = (distance < thresholds[folds]) == same
    fold_accuracy = np.array([correct[part].mean() for part in parts])
    return PairScores(
        accuracy=float(fold_accuracy.mean()),
        spread=float(fold_accuracy.std()),
        fold_accuracy=fold_accuracy,
        auc=roc.auc,
        eer=roc.eer,
        tar_at_far={far: roc.true_accepts_at(far) for far in FALSE_ACCEPT_RATES},
        threshold=float(1 - thresholds.mean() / 2),
        similarity=similarity,
        correct=correct,
    )


def score_all_pairs(
    probes: np.ndarray, probe_people: ArrayLike, gallery: np.ndarray, gallery_people: ArrayLike
) -> AllPairScores:
    """Verify every probe against every gallery face, from their embeddings.

    Args:
        probes: (N, D) embeddings, of any length.
        probe_people: (N,) the name or number of each probe's person.
        gallery: (M, D) embeddings, of any length.
        gallery_people: (M,) the name or number of each gallery face's person.

    Raises:
        MSMLError: If the shapes do not match, a side is empty, or an embedding is not finite.
    """
    comparisons = AllAgainstAll(probes, probe_people, gallery, gallery_people)
    return comparisons.scores(ALL_PAIRS_RATES, HEADLINE_RATE)


def rates_at(similarity: ArrayLike, same: ArrayLike, threshold: float) -> Rates:
    """The TAR and FAR at a cosine `threshold`, as `true_accepts` and `false_accepts`.

    `similarity` is (pairs,) or (repeats, pairs), and `same` (pairs,) marks the genuine pairs.
    A rate is None without pairs of its kind. A threshold that is no cosine raises `MSMLError`.
    """
    check_threshold(threshold)
    accepted, same = np.asarray(similarity) > threshold, np.asarray(same, bool)
    return Rates(
        *(float(accepted[..., kind].mean()) if kind.any() else None for kind in (same, ~same))
    )


def is_collapsed(embeddings: np.ndarray) -> bool:
    """Whether embeddings (N, D) of different images have a mean cosine of over 0.98."""
    count = len(embeddings)
    if count < 2:
        return False
    total = normalized(embeddings).sum(axis=0, dtype=np.float64)
    return bool((total @ total - count) / (count * (count - 1)) > _COLLAPSED_COSINE)


def check_pair_count(pairs: PairSet) -> None:
    """Raise `MSMLError` if a pair file is too short to be cut into ten folds."""
    _check_folds(len(pairs.same), FOLDS, str(pairs.path))


def mean_of_defined(values: Iterable[float | None]) -> float | None:
    defined = [value for value in values if value is not None]
    return float(np.mean(defined)) if defined else None


def warn_if_inverted(pairs: PairSet, result: PairResult) -> None:
    """A poor model scores at chance. One that is plainly below it has been given wrong labels."""
    if result.auc is None:
        return
    count, same = len(pairs.same), int(pairs.same.sum())
    error_at_chance = np.sqrt((count + 1) / (12 * same * (count - same)))
    if result.auc < 0.5 - max(0.2, 2.5 * error_at_chance):
        logger.warning(
            f"The labels of {pairs.path} look inverted: its impostor pairs are more alike than "
            f"its genuine ones (AUC {result.auc:.2f}). 1 means one person, unless a list's column "
            "is headed 'different'."
        )


def first_positions(pairs: PairSet) -> list[int]:
    """Where each image first occurs. All its copies are occluded and embedded as one."""
    seen: dict[bytes, int] = {}
    return [seen.setdefault(image, at) for at, image in enumerate(pairs.images)]


def embed_pairs(
    probes: SetEmbedder,
    gallery: SetEmbedder,
    positions: list[int],
    occlusion: Occlusion | None,
    covered_side: CoveredSide,
) -> PairDraw:
    """Embed the first image of each pair as a probe, and the second as its gallery."""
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
    """Score each draw by itself, and average the figures."""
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


def _check_folds(pairs: int, folds: int, source: str) -> None:
    if folds < 2:
        raise MSMLError(f"Scoring needs 2 or more folds; got {folds}.")
    if pairs < folds:
        raise MSMLError(
            f"{source} has {pairs} pairs, too few for {folds} folds. Give at least {folds} pairs."
        )


def _hits_by_threshold(distance: np.ndarray, same: np.ndarray) -> np.ndarray:
    true_accepts = np.sort(distance[same]).searchsorted(_SQUARED_DISTANCES)
    false_accepts = np.sort(distance[~same]).searchsorted(_SQUARED_DISTANCES)
    return true_accepts + (~same).sum() - false_accepts
