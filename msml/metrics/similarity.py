"""Cosine similarity: embeddings of unit length, and every probe against a whole gallery."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from msml.errors import MSMLError
from msml.metrics.roc import ImpostorScores, Roc, count_cosines, roc_of_counts

HEADLINE_RATE = 1e-3
_SCORES_AT_ONCE = 1 << 22
Decide = Callable[[slice, np.ndarray], np.ndarray]
"""From some rows of the probes, and their cosines with the gallery, to the accepted pairs."""


def row_lengths(rows: np.ndarray) -> np.ndarray:
    """The Euclidean length of each row of (N, D), as (N,) float64."""
    # In float64, where the squares of an untrained network's outputs cannot overflow.
    return np.sqrt(np.einsum("nd,nd->n", rows, rows, dtype=np.float64))


def unit_length(rows: np.ndarray) -> np.ndarray:
    """The rows of (N, D) scaled to a length of 1, as float32. A row of zeros stays so."""
    scaled = np.empty(rows.shape, np.float32)
    return np.divide(rows, np.maximum(row_lengths(rows), 1e-30)[:, None], out=scaled)


def centroid_of(embeddings: np.ndarray) -> np.ndarray:
    """The mean of (N, D), at unit length."""
    total = embeddings.sum(0)
    return total / max(float(np.linalg.norm(total)), 1e-9)


def normalized(embeddings: np.ndarray) -> np.ndarray:
    """`unit_length` for scoring: keeps the rows' precision, and refuses NaN and infinity."""
    lengths = np.linalg.norm(embeddings, axis=1, keepdims=True)
    if not np.isfinite(lengths).all():
        raise MSMLError(
            "The model gives embeddings that are not finite. Its weights are damaged, "
            "or it overflows in reduced precision: try an earlier checkpoint, or float32."
        )
    return embeddings / np.maximum(lengths, 1e-12)


def row_blocks(count: int, size: int) -> list[slice]:
    """Slices that cut `count` rows into blocks of at most `size`."""
    return [slice(start, start + size) for start in range(0, count, size)]


def similarity_blocks(
    probes: np.ndarray, gallery: np.ndarray, size: int
) -> Iterator[tuple[slice, np.ndarray]]:
    """Blocks of `size` probes (N, D), each with its cosines (size, M) to the gallery (M, D)."""
    return ((rows, probes[rows] @ gallery.T) for rows in row_blocks(len(probes), size))


class Search(NamedTuple):
    """What each probe finds in the gallery. A similarity is −∞ where there is no such face."""

    rank: np.ndarray
    """Its person's place, from 1, among people ranked by their best face. Ties count against it."""
    genuine_face: np.ndarray
    """The gallery row of its own person's most similar face."""
    genuine_similarity: np.ndarray
    impostor_face: np.ndarray
    """The gallery row of anyone else's most similar face."""
    impostor_similarity: np.ndarray


class GenuinePairs(NamedTuple):
    """Pairs of a probe and a gallery face of the same person, by their rows."""

    probe: np.ndarray
    face: np.ndarray
    similarity: np.ndarray


@dataclass(frozen=True)
class AllPairScores:
    """What `score_all_pairs` finds. Rates are None without both genuine and impostor pairs."""

    tar: float | None
    """The TAR at a FAR of 1e-3, from 0 to 1."""
    threshold: float | None
    """The cosine that gives it."""
    tar_at_far: dict[float, float | None]
    """The TAR at the FARs 1e-2, 1e-3 and 1e-4."""
    same_similarity: np.ndarray
    """The cosine of each genuine pair."""
    same_probe: np.ndarray
    """The probe's row in each genuine pair."""
    strangers: int
    """The number of impostor pairs."""
    roc: Roc | None = field(default=None, repr=False)


class AllAgainstAll:
    """Every probe against every gallery face, a block of rows at a time.

    It takes embeddings (N, D) and (M, D), of any length, with the person of each row. `itself`
    gives for each probe the gallery row of the very same image, or -1. Such a pair is neither
    genuine nor impostor.
    """

    def __init__(
        self,
        probes: np.ndarray,
        probe_people: ArrayLike,
        gallery: np.ndarray,
        gallery_people: ArrayLike,
        itself: np.ndarray | None = None,
    ) -> None:
        people = [np.asarray(probe_people), np.asarray(gallery_people)]
        counts = [len(probes), len(gallery)]
        if probes.shape[1:] != gallery.shape[1:] or counts != list(map(len, people)) or 0 in counts:
            raise MSMLError(
                f"Cannot compare embeddings of shapes {probes.shape} and {gallery.shape}, of "
                f"{len(people[0])} and {len(people[1])} people. Each row needs one person."
            )
        numbers = np.unique(np.concatenate(people), return_inverse=True)[1]
        self._probe_people, self._gallery_people = np.split(numbers, [len(probes)])
        self._probes, self._gallery = map(normalized, (probes, gallery))
        self._itself = np.full(len(probes), -1) if itself is None else itself

    def search(self) -> Search:
        order = np.argsort(self._gallery_people, kind="stable")
        starts = np.unique(self._gallery_people[order], return_index=True)[1]
        parts = []
        for _, similarity, genuine, impostor in self._blocks():
            own, other = (np.where(kind, similarity, -np.inf) for kind in (genuine, impostor))
            best = own.max(axis=1)
            ahead = np.maximum.reduceat(other[:, order], starts, axis=1) >= best[:, None]
            parts.append((1 + ahead.sum(1), own.argmax(1), best, other.argmax(1), other.max(1)))
        return Search(*map(np.concatenate, zip(*parts, strict=True)))

    def genuine_pairs(self) -> GenuinePairs:
        parts = [
            (rows.start + genuine.nonzero()[0], genuine.nonzero()[1], similarity[genuine])
            for rows, similarity, genuine, _ in self._blocks()
        ]
        return GenuinePairs(*map(np.concatenate, zip(*parts, strict=True)))

    def impostors(self, far: float) -> tuple[ImpostorScores, np.ndarray]:
        """The impostor scores that give thresholds for FARs up to `far`, and a histogram of all."""
        scores = ImpostorScores(far, len(self._probes) * len(self._gallery))
        counts = count_cosines(np.empty(0))
        for _, similarity, _, impostor in self._blocks():
            scores.add(cosines := similarity[impostor])
            counts += count_cosines(cosines)
        return scores, counts

    def scores(self, rates: Sequence[float], headline_rate: float) -> AllPairScores:
        """The TAR at each FAR of `rates`. `tar` and `threshold` are for `headline_rate`."""
        genuine, (impostors, counts) = self.genuine_pairs(), self.impostors(max(rates))
        roc = roc_of_counts(count_cosines(genuine.similarity), counts)
        thresholds = {far: impostors.threshold(far) for far in rates if roc}
        tar_at_far = {
            far: float((genuine.similarity > thresholds[far]).mean()) if roc else None
            for far in rates
        }
        return AllPairScores(
            tar=tar_at_far[headline_rate],
            threshold=thresholds.get(headline_rate),
            tar_at_far=tar_at_far,
            same_similarity=genuine.similarity,
            same_probe=genuine.probe,
            strangers=impostors.count,
            roc=roc,
        )

    def accepts(self, decide: Decide) -> tuple[np.ndarray, np.ndarray]:
        """Whether each of `genuine_pairs` is accepted, and each probe's number of false accepts."""
        true, false = [], []
        for rows, similarity, genuine, impostor in self._blocks():
            accepted = decide(rows, similarity)
            true.append(accepted[genuine])
            false.append((accepted & impostor).sum(axis=1))
        return np.concatenate(true), np.concatenate(false)

    def _blocks(self) -> Iterator[tuple[slice, np.ndarray, np.ndarray, np.ndarray]]:
        """Rows of probes, their cosines, and masks of the genuine and the impostor pairs."""
        size = max(1, _SCORES_AT_ONCE // len(self._gallery))
        for rows, similarity in similarity_blocks(self._probes, self._gallery, size):
            impostor = self._probe_people[rows, None] != self._gallery_people
            genuine = ~impostor & (self._itself[rows, None] != np.arange(len(self._gallery)))
            yield rows, similarity.clip(-1, 1, out=similarity), genuine, impostor


def rank_among(
    distractors: Iterable[np.ndarray], probes: np.ndarray, pairs: GenuinePairs
) -> tuple[np.ndarray, np.ndarray]:
    """How many distractors score at least as high as each pair, and each probe's best score.

    The distractors come in blocks of unit embeddings, and none is kept.
    """
    probes = normalized(probes)
    ahead, best = np.zeros(len(pairs.probe), np.int64), np.full(len(probes), -np.inf)
    lowest = np.full(len(probes), np.inf, np.float32)
    np.minimum.at(lowest, pairs.probe, pairs.similarity)
    # Cosines span 2, so 4 × probe + cosine sorts by probe and then by cosine.
    places = 4.0 * pairs.probe + pairs.similarity
    for block in distractors:
        for some in row_blocks(len(block), max(1, _SCORES_AT_ONCE // len(probes))):
            similarity = (probes @ block[some].T).clip(-1, 1)
            best = np.maximum(best, similarity.max(axis=1))
            rows, columns = np.nonzero(similarity >= lowest[:, None])
            rivals = np.sort(4.0 * rows + similarity[rows, columns])
            ahead += rivals.searchsorted(4.0 * pairs.probe + 2) - rivals.searchsorted(places)
    return ahead, best
