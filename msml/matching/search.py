"""Finding each probe's best match among stored faces, at about the cost of a matrix product."""

from collections.abc import Sequence

import numpy as np

from msml.inference.decisions import Rule
from msml.matching.store import COVER_LEVELS, Block

_PROBES_AT_ONCE = 512
_PAIRS_AT_ONCE = 16384


class Best:
    """For each probe, the face that is furthest above its own threshold, or least below it."""

    def __init__(self, count: int) -> None:
        self.face = np.full(count, -1)
        """Its id; -1 where there was nothing to compare with."""
        self.similarity = np.full(count, -np.inf)
        self.threshold = np.zeros(count)

    @property
    def margin(self) -> np.ndarray:
        return self.similarity - self.threshold

    def offer(
        self, probes: np.ndarray, faces: np.ndarray, similarity: np.ndarray, threshold: np.ndarray
    ) -> None:
        """Keep the best of a list of pairs, in which a probe may come many times."""
        margin = similarity - threshold
        order = np.argsort(-margin, kind="stable")
        firsts = order[np.unique(probes[order], return_index=True)[1]]
        better = firsts[margin[firsts] > self.margin[probes[firsts]]]
        winners = probes[better]
        self.face[winners] = faces[better]
        self.similarity[winners], self.threshold[winners] = similarity[better], threshold[better]


def search(
    blocks: Sequence[Block],
    embeddings: np.ndarray,
    cover: np.ndarray,
    rule: Rule,
    except_people: np.ndarray | None = None,
) -> Best:
    """`except_people` gives, for each probe, a person whose faces do not count."""
    best = Best(len(embeddings))
    against_bare = rule.thresholds(cover, np.zeros((1, cover.shape[1]), np.float32))[:, 0]
    lowest = against_bare
    if rule.curves is not None:
        lowest = (rule.threshold + rule.curves.least_rise(cover)).clip(-1, 1)
    for start in range(0, len(embeddings), _PROBES_AT_ONCE):
        part = slice(start, start + _PROBES_AT_ONCE)
        probes = np.arange(len(embeddings))[part]
        for block in blocks:
            similarity = embeddings[part] @ block.embeddings.T
            if except_people is not None:
                similarity[except_people[part, None] == block.people] = -np.inf
            nearest = similarity.argmax(1)
            highest = similarity[probes - start, nearest]
            # Thresholds cost more than similarities, so only faces that could win get one.
            rows = np.flatnonzero(highest > lowest[part] + best.margin[part])
            if not len(rows):
                continue
            if rule.curves is None or block.cover is None:
                best.offer(probes, block.ids[nearest], highest, against_bare[part])
                continue
            _offer(best, rule, cover, block, probes[rows], nearest[rows], highest[rows])
            needed = (lowest[part] + best.margin[part])[rows, None].astype(np.float32)
            within, columns = np.divmod(np.flatnonzero(similarity[rows] >= needed), len(block.ids))
            rows = rows[within]
            _offer(best, rule, cover, block, probes[rows], columns, similarity[rows, columns])
    best.similarity[best.face >= 0] = best.similarity[best.face >= 0].clip(-1, 1)
    return best


def _offer(
    best: Best,
    rule: Rule,
    cover: np.ndarray,
    block: Block,
    probes: np.ndarray,
    columns: np.ndarray,
    similarity: np.ndarray,
) -> None:
    assert block.cover is not None
    for start in range(0, len(probes), _PAIRS_AT_ONCE):
        part = slice(start, start + _PAIRS_AT_ONCE)
        others = block.cover[columns[part]] / np.float32(COVER_LEVELS)
        threshold = rule.thresholds(cover[probes[part]], others, paired=True)
        best.offer(probes[part], block.ids[columns[part]], similarity[part], threshold)
