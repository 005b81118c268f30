"""The task of finding each probe's person in a gallery, or finding that they are not in it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from msml.evaluation.conditions import Condition
from msml.evaluation.embedding import Overlap, pooled_iou
from msml.evaluation.gallery_task import GalleryTask
from msml.evaluation.people import People
from msml.evaluation.scores import mean_of_defined
from msml.evaluation.search import Search, search_gallery
from msml.evaluation.study import Study
from msml.evaluation.task import Chosen, Outcome
from msml.metrics.roc import rate_key, threshold_within, unmeasurable_rates

FALSE_MATCH_RATES = (1e-1, 1e-2, 1e-3)


class _Measured(NamedTuple):
    searches: list[Search]
    overlaps: list[Sequence[Overlap]]
    fixed_threshold: float | None


class Identification(GalleryTask[_Measured]):
    kind = "identify"
    headline = "rank_1"
    headline_label = "Rank-1"
    counted = "probes"
    flip = True

    def __init__(self, gallery: People, probes: People, study: Study) -> None:
        super().__init__(gallery, probes, study)
        self._enrolled = np.isin(probes.people, gallery.people)
        self.count = int(self._enrolled.sum())
        self.details["strangers"] = len(probes.people) - self.count

    def count_of(self, group: str) -> int:
        return int(self._enrolled[self.groups[group]].sum())

    def _measure(self, name: str, condition: Condition) -> _Measured:
        measured = _Measured([], [], self.study.deployed_threshold(name))
        for occlusion in self.study.draws(condition):
            probes, gallery = self._embed_sides(name, occlusion)
            measured.searches.append(
                search_gallery(
                    probes.embeddings, self._probes.people, gallery, self._gallery.people
                )
            )
            measured.overlaps.append(probes.overlaps)
        self._first_searches[name, condition.name] = measured.searches[0], measured.fixed_threshold
        return measured

    def _summarise(self, measured: _Measured, chosen: Chosen) -> Outcome:
        probes = np.arange(len(self._enrolled))[chosen]
        enrolled, strangers = probes[self._enrolled[probes]], probes[~self._enrolled[probes]]
        searches, fixed = measured.searches, measured.fixed_threshold
        ranks = np.stack([found.rank[enrolled] for found in searches])
        own = np.stack([found.own_similarity[enrolled] for found in searches])
        named = np.where(ranks == 1, own, -np.inf)
        matched = np.stack([found.other_similarity[strangers] for found in searches])
        trials = {f"rank_{rank}": (ranks <= rank).mean(axis=0) for rank in (1, 5)}
        if fixed is not None:
            trials["true_identifications"] = (named > fixed).mean(axis=0)
            trials["false_matches"] = (matched > fixed).mean(axis=0)
        figures: dict[str, Any] = {
            "true_identifications": None,
            "false_matches": None,
            **{key: float(hits.mean()) if len(hits) else None for key, hits in trials.items()},
            "fixed_threshold": fixed,
            "tpir_at_fpir": {
                rate_key(rate): mean_of_defined(
                    _identified_within(rate, *repeat) for repeat in zip(named, matched, strict=True)
                )
                for rate in FALSE_MATCH_RATES
            },
            "unmeasurable_rates": unmeasurable_rates(FALSE_MATCH_RATES, len(strangers)),
            "iou": pooled_iou(repeat[at] for repeat in measured.overlaps for at in enrolled),
        }
        return Outcome(figures, trials)


def _identified_within(rate: float, named: np.ndarray, matched: np.ndarray) -> float | None:
    """The share of probes named rightly, at a threshold that `rate` of the strangers pass."""
    if len(named) == 0 or len(matched) == 0:
        return None
    return float((named > threshold_within(rate, np.sort(matched)[::-1], len(matched))).mean())
