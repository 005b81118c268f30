"""The task of finding each probe's person in a gallery, or finding that they are not in it."""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from msml.errors import MSMLError
from msml.evaluation.conditions import Condition, Occlusion
from msml.evaluation.distractors import Distractors
from msml.evaluation.people import People
from msml.evaluation.scores import mean_of_defined
from msml.evaluation.study import FixedThreshold, Study
from msml.evaluation.tasks.base import (
    CALIBRATED,
    FIXED,
    Chosen,
    Outcome,
    means,
    threshold_figures,
)
from msml.evaluation.tasks.gallery_task import GalleryTask
from msml.metrics.iou import pooled_iou
from msml.metrics.roc import (
    cmc_curve,
    fit_threshold,
    rank_1_by_distractors,
    rate_key,
    unmeasurable_rates,
)
from msml.metrics.similarity import GenuinePairs, rank_among


class _Draw(NamedTuple):
    """The searches for enrolled people, and the best match of each probe."""

    own: GenuinePairs
    people_ahead: np.ndarray
    distractors_ahead: np.ndarray
    best_other: np.ndarray
    accepted: dict[str, tuple[np.ndarray, np.ndarray | None]]
    """By the way of deciding: whether each own pair passes, and each probe's best other."""
    overlaps: np.ndarray


class _Measured(NamedTuple):
    draws: list[_Draw]
    fixed: FixedThreshold | None


class Identification(GalleryTask[_Measured]):
    """A search for each probe, among the enrolled people and any distractors.

    `each_in_turn` is MegaFace's protocol: every gallery face of the probe's person makes a search
    of its own, in which it stands alone among the distractors.
    """

    kind = "identify"
    headline = "rank_1"
    usual_rates = (1e-1, 1e-2, 1e-3)

    def __init__(
        self,
        gallery: People,
        probes: People,
        study: Study,
        distractors: Distractors | None = None,
        each_in_turn: bool = False,
    ) -> None:
        super().__init__(gallery, probes, study)
        self.flip = distractors is None or distractors.mirrored
        self._distractors, self._each_in_turn = distractors, each_in_turn
        faces = Counter(gallery.people.tolist())
        self._enrolled = np.array([faces[each] for each in probes.people]) > (self._itself >= 0)
        if not self._enrolled.any():
            raise MSMLError(f"Nobody in {probes.name} has another face in {gallery.name}.")
        self._strangers = ~self._enrolled & (not each_in_turn)
        self.count = int(self._enrolled.sum())
        self.details |= {"strangers": int(self._strangers.sum()), "gallery_people": len(faces)}

    def count_of(self, group: str) -> int:
        return int(self._enrolled[self.groups[group]].sum())

    def _measure(self, name: str, condition: Condition) -> _Measured:
        fixed = self.study.deployed_threshold(name)
        draws = [self._search(name, condition, each, fixed) for each in self.study.draws(condition)]
        if self._distractors:
            self.details |= self._distractors.details() | {"each_in_turn": self._each_in_turn}
        return _Measured(draws, fixed)

    def _search(
        self,
        name: str,
        condition: Condition,
        occlusion: Occlusion | None,
        fixed: FixedThreshold | None,
    ) -> _Draw:
        probes, gallery = self._embed_sides(name, occlusion)
        comparisons = self._compare(probes, gallery)
        found, rows = comparisons.search(), np.flatnonzero(self._enrolled)
        if self._each_in_turn:
            own = comparisons.genuine_pairs()
            people_ahead = np.zeros(len(own.probe), int)
        else:
            own = GenuinePairs(rows, found.genuine_face[rows], found.genuine_similarity[rows])
            people_ahead = found.rank[rows] - 1
            self._first_searches.setdefault((name, condition), (found, fixed[0] if fixed else None))
        blocks = self._distractors.blocks(self.study.enroller(name)) if self._distractors else ()
        distractors_ahead, best = rank_among(blocks, probes.embeddings, own)
        best = np.maximum(best, found.impostor_similarity)
        accepted: dict[str, tuple[np.ndarray, np.ndarray | None]] = {}
        if fixed:
            accepted[FIXED] = own.similarity > fixed.cosine, best > fixed.cosine
        if rule := self.study.calibrated_rule(name):
            right = probes.take(own.probe).accepted_with(gallery.take(own.face), rule)
            wrong = probes.accepted_with(gallery.take(found.impostor_face), rule)
            # Of distractors there are only embeddings, and a calibration needs more.
            accepted[CALIBRATED] = right, None if self._distractors else wrong
        return _Draw(own, people_ahead, distractors_ahead, best, accepted, probes.overlaps)

    def _summarise(self, measured: _Measured, chosen: Chosen) -> Outcome:
        draws, is_chosen = measured.draws, np.zeros(len(self._enrolled), bool)
        is_chosen[chosen] = True
        searches, strangers = is_chosen[draws[0].own.probe], is_chosen & self._strangers
        people_ahead = np.stack([draw.people_ahead[searches] for draw in draws])
        distractors_ahead = np.stack([draw.distractors_ahead[searches] for draw in draws])
        ranks = 1 + people_ahead + distractors_ahead
        right = {f"rank_{rank}": (ranks <= rank).mean(axis=0) for rank in (1, 5)}
        wrong = {}
        for way in draws[0].accepted:
            own, others = zip(*(draw.accepted[way] for draw in draws), strict=True)
            right[f"{way}true_identifications"] = (np.array(own)[:, searches] & (ranks == 1)).mean(
                0
            )
            if others[0] is not None:
                wrong[f"{way}false_matches"] = np.mean(others, axis=0)[strangers]
        named = np.where(ranks == 1, [draw.own.similarity[searches] for draw in draws], -np.inf)
        distractors = self.details.get("distractors", 0)
        entries = distractors + (1 if self._each_in_turn else self.details["gallery_people"])
        figures: dict[str, Any] = {
            **dict.fromkeys(("true_identifications", "false_matches")),
            **means(right | wrong),
            **threshold_figures(measured.fixed),
            "tpir_at_fpir": {
                rate_key(rate): mean_of_defined(
                    _identified_within(rate, scores, draw.best_other[strangers])
                    for scores, draw in zip(named, draws, strict=True)
                )
                for rate in self.rates
            },
            "unmeasurable_rates": unmeasurable_rates(self.rates, int(strangers.sum())),
            "iou": pooled_iou([draw.overlaps[is_chosen & self._enrolled] for draw in draws]),
            "cmc": cmc_curve(ranks, entries),
        }
        if distractors:
            curve = rank_1_by_distractors(people_ahead == 0, distractors_ahead, distractors)
            figures["rank_1_by_distractors"] = curve
        names = self._probes.people
        people = dict.fromkeys(right, names[draws[0].own.probe[searches]])
        return Outcome(
            figures, right | wrong, None, people | dict.fromkeys(wrong, names[strangers])
        )


def _identified_within(rate: float, named: np.ndarray, matched: np.ndarray) -> float | None:
    """The share of probes named rightly, at a threshold that `rate` of the strangers pass."""
    if len(named) == 0 or len(matched) == 0:
        return None
    return float((named > fit_threshold(matched, rate)).mean())
