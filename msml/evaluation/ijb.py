"""The task of IJB-B and IJB-C: comparing templates, each pooled from many images."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from msml.errors import MSMLError
from msml.evaluation.comparison import Mistake, Outcome, Study
from msml.evaluation.conditions import Condition
from msml.evaluation.embedding import (
    Embedded,
    Occlusion,
    Overlap,
    batches,
    embed_batch,
    occlusions,
)
from msml.evaluation.ijb_lists import IjbLists
from msml.evaluation.roc import Roc, roc_curve
from msml.evaluation.scores import unit_length
from msml.images import read_image
from msml.inference.alignment import align_face

FALSE_ACCEPT_RATES = (1e-1, 1e-2, 1e-3, 1e-4, 1e-5, 1e-6)
_HEADLINE_RATE = 1e-4
_PAIRS_AT_ONCE = 256  # Their rows stay in the processor's cache.


def check_images(lists: IjbLists) -> None:
    """Find a missing picture now, rather than hours into the run."""
    missing = [name for name in lists.names if not _picture(lists, name).is_file()]
    if missing:
        raise MSMLError(
            f"{_picture(lists, missing[0])} does not exist. {len(missing)} of the "
            f"{len(lists.names)} pictures listed in {lists.root / 'meta'} are missing."
        )


def pool_templates(lists: IjbLists, embedded: Iterable[Embedded]) -> Embedded:
    """Sum batches of images, in the order of the lists, into unit-length templates."""
    sums, overlap, start = np.zeros(0), Overlap(), 0
    for batch in embedded:
        if start == 0:
            sums = np.zeros((lists.templates.max() + 1, batch.embeddings.shape[1]))
        rows = slice(start, start + len(batch.embeddings))
        weighted = unit_length(batch.embeddings) * lists.weights[rows, None]
        np.add.at(sums, lists.templates[rows], weighted)
        overlap, start = overlap + batch.overlap, rows.stop
    return Embedded(unit_length(sums).astype(np.float32), overlap)


def template_similarity(lists: IjbLists, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    similarity = np.empty(len(lists.pairs), np.float32)
    for start in range(0, len(similarity), _PAIRS_AT_ONCE):
        rows = slice(start, start + _PAIRS_AT_ONCE)
        left, right = lists.pairs[rows].T
        similarity[rows] = np.einsum("ij,ij->i", first[left], second[right])
    return similarity


class Ijb:
    kind = "ijb"
    headline = "tar"

    def __init__(self, lists: IjbLists, study: Study) -> None:
        self.source = str(lists.root)
        self.count = len(lists.pairs)
        self._lists = lists
        self._study = study
        self._clean: dict[str, Embedded] = {}

    def outcome(self, name: str, condition: Condition) -> Outcome:
        study, same = self._study, self._lists.same
        curves, accepted, overlap = [], [], Overlap()
        for occlusion in occlusions(condition.occluder, study.repeats, study.seed):
            first = second = self._templates(name, occlusion)
            other = (study.gallery or name, occlusion if study.cover == "both" else None)
            if other != (name, occlusion):
                second = self._templates(*other)
            similarity = template_similarity(self._lists, first.embeddings, second.embeddings)
            roc = roc_curve(similarity, same)
            assert roc is not None  # The lists hold pairs of both kinds.
            curves.append(roc)
            accepted.append(_best(similarity[same], roc.true_accepts_at(_HEADLINE_RATE)))
            overlap += first.overlap
        trials = {"tar": np.mean(accepted, axis=0)}
        return Outcome(_figures(curves, overlap), trials, _mean_curve(curves))

    def mistakes(self, name: str, condition: Condition) -> list[Mistake]:
        return []

    def _templates(self, name: str, occlusion: Occlusion | None) -> Embedded:
        if occlusion is not None:
            return pool_templates(self._lists, self._embed(name, occlusion))
        if name not in self._clean:
            self._clean[name] = pool_templates(self._lists, self._embed(name, None))
        return self._clean[name]

    def _embed(self, name: str, occlusion: Occlusion | None) -> Iterator[Embedded]:
        # Loose crops are large, and one core cannot decode them as fast as a GPU embeds.
        with ThreadPoolExecutor() as pool:
            for batch in batches(range(len(self._lists.names)), self.source):
                faces = list(pool.map(partial(_read_face, self._lists), batch))
                yield embed_batch(self._study.models[name], faces, batch, occlusion)


def _picture(lists: IjbLists, name: str) -> Path:
    return lists.root / "loose_crop" / name


def _read_face(lists: IjbLists, index: int) -> np.ndarray:
    path = _picture(lists, lists.names[index])
    picture = read_image(path)
    try:
        return align_face(picture, lists.points[index])
    except MSMLError as error:
        raise MSMLError(f"Cannot align {path}: {error}") from None


def _best(scores: np.ndarray, share: float) -> np.ndarray:
    """Which scores are in the highest `share`."""
    return np.argsort(np.argsort(-scores)) < round(share * len(scores))


def _figures(curves: Sequence[Roc], overlap: Overlap) -> dict[str, object]:
    def tar(far: float) -> float:
        return float(np.mean([roc.true_accepts_at(far) for roc in curves]))

    return {
        "tar": tar(_HEADLINE_RATE),
        "auc": float(np.mean([roc.auc for roc in curves])),
        "eer": float(np.mean([roc.eer for roc in curves])),
        "tar_at_far": {f"{far:.0e}": tar(far) for far in FALSE_ACCEPT_RATES},
        "iou": overlap.iou,
    }


def _mean_curve(curves: Sequence[Roc]) -> Roc:
    thinned = [roc.thinned() for roc in curves]
    return Roc(thinned[0].false_accepts, np.mean([roc.true_accepts for roc in thinned], axis=0))
