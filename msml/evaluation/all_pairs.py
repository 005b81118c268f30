"""The task of verifying every probe against every gallery face, as a deployed system would."""

from typing import Any, NamedTuple

import numpy as np

from msml.errors import MSMLError
from msml.evaluation.conditions import Condition
from msml.evaluation.embedding import Embedded, pooled_iou
from msml.evaluation.gallery_task import GalleryTask
from msml.evaluation.people import People
from msml.evaluation.scores import mean_of_defined
from msml.evaluation.search import (
    ALL_PAIRS_RATES,
    AllPairScores,
    count_false_accepts,
    score_all_pairs,
    search_gallery,
)
from msml.evaluation.study import Study
from msml.evaluation.task import Chosen, Outcome
from msml.metrics.roc import rate_key, unmeasurable_rates


class _Draw(NamedTuple):
    probes: Embedded
    gallery: np.ndarray
    covered_gallery: np.ndarray | None
    """Through the probes' own model, which is where covered strangers would look alike."""


class _Measured(NamedTuple):
    draws: list[_Draw]
    fixed_threshold: float


class AllPairs(GalleryTask[_Measured]):
    kind = "all_pairs"
    headline = "tar"
    headline_label = "TAR at 1e-03"
    counted = "probes"
    flip = False

    def __init__(self, gallery: People, probes: People, study: Study) -> None:
        if len({*gallery.people.tolist(), *probes.people.tolist()}) < 2:
            raise MSMLError(
                f"{gallery.path} and its probes show one person, so there are no strangers to "
                "set a threshold by. Add other people."
            )
        super().__init__(gallery, probes, study)
        self.details["gallery_faces"] = len(gallery.people)
        self._clean_thresholds: dict[str, float] = {}

    def _measure(self, name: str, condition: Condition) -> _Measured:
        study, draws = self.study, []
        for occlusion in study.draws(condition):
            probes, gallery = self._embed_sides(name, occlusion)
            covered = None
            if occlusion is not None:
                is_at_hand = study.cover == "both" and study.gallery in (None, name)
                covered = gallery if is_at_hand else self._embed_gallery(name, occlusion)
            draws.append(_Draw(probes, gallery, covered))
        sides = self._sides(draws[0].probes, draws[0].gallery)
        threshold = score_all_pairs(*sides).threshold
        self._first_searches[name, condition.name] = search_gallery(*sides), threshold
        fixed = study.threshold
        return _Measured(draws, self._clean_threshold(name) if fixed is None else fixed)

    def _summarise(self, measured: _Measured, chosen: Chosen) -> Outcome:
        draws, fixed = measured
        runs = [score_all_pairs(*self._sides(draw.probes, draw.gallery, chosen)) for draw in draws]
        trials = self._true_accepts(runs, fixed)
        names, strangers = self._probes.people[chosen], runs[0].strangers
        people = dict.fromkeys(trials, names[runs[0].same_probe])
        kinds: dict[str, list[np.ndarray | None]] = {
            "false_accepts": [draw.gallery for draw in draws],
            "false_accepts_both_covered": [draw.covered_gallery for draw in draws],
        }
        for figure, galleries in kinds.items():
            counts = [
                count_false_accepts(*self._sides(draw.probes, gallery, chosen), fixed)
                for draw, gallery in zip(draws, galleries, strict=True)
                if gallery is not None
            ]
            if counts and strangers:
                # Scaled so that the mean over probes is the share of all strangers' pairs.
                trials[figure] = np.mean(counts, axis=0) * len(names) / strangers
                people[figure] = names
        probes = np.arange(self.count)[chosen]
        figures: dict[str, Any] = {
            **dict.fromkeys(("tar", "true_accepts", "false_accepts", "false_accepts_both_covered")),
            **{figure: float(values.mean()) for figure, values in trials.items()},
            "threshold": mean_of_defined(run.threshold for run in runs),
            "fixed_threshold": fixed,
            "tar_at_far": {
                rate_key(rate): mean_of_defined(run.tar_at_far[rate] for run in runs)
                for rate in ALL_PAIRS_RATES
            },
            "unmeasurable_rates": unmeasurable_rates(ALL_PAIRS_RATES, strangers),
            "iou": pooled_iou(draw.probes.overlaps[at] for draw in draws for at in probes),
        }
        return Outcome(figures, trials, people=people)

    @staticmethod
    def _true_accepts(runs: list[AllPairScores], fixed: float) -> dict[str, np.ndarray]:
        trials = {}
        if len(runs[0].same_similarity):
            trials["true_accepts"] = np.mean([run.same_similarity > fixed for run in runs], axis=0)
        if runs[0].threshold is not None:
            trials["tar"] = np.mean([run.same_similarity > run.threshold for run in runs], axis=0)
        return trials

    def _clean_threshold(self, name: str) -> float:
        """Of the model that embeds the gallery, on its own."""
        name = self.study.gallery or name
        if name not in self._clean_thresholds:
            threshold = score_all_pairs(*self._sides(*self._embed_sides(name, None))).threshold
            assert threshold is not None  # There are pairs of both kinds.
            self._clean_thresholds[name] = threshold
        return self._clean_thresholds[name]

    def _sides(
        self, probes: Embedded, gallery: np.ndarray, chosen: Chosen = slice(None)
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        return probes.embeddings[chosen], self._probes.people[chosen], gallery, self._gallery.people
