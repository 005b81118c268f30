"""The task of verifying every probe against every gallery face, as a deployed system would."""

from typing import Any, NamedTuple

import numpy as np

from msml.errors import MSMLError
from msml.evaluation.conditions import Condition
from msml.evaluation.embedding import ModelOutput
from msml.evaluation.people import People
from msml.evaluation.scores import mean_of_defined
from msml.evaluation.study import FixedThreshold, Study
from msml.evaluation.tasks.base import (
    CALIBRATED,
    FIXED,
    Chosen,
    Outcome,
    means,
    roc_figures,
    threshold_figures,
)
from msml.evaluation.tasks.gallery_task import GalleryTask
from msml.inference.decisions import Rule
from msml.metrics.iou import pooled_iou
from msml.metrics.roc import mean_curve, rate_key
from msml.metrics.similarity import ALL_PAIRS_RATES, HEADLINE_RATE, AllAgainstAll, Decide


class _Draw(NamedTuple):
    probes: ModelOutput
    gallery: ModelOutput
    covered_gallery: ModelOutput | None
    """Through the probes' own model, which is where covered strangers would look alike."""


class _Measured(NamedTuple):
    draws: list[_Draw]
    mirrored: list[_Draw]
    """The same with mirror images, if a threshold or a calibration was fitted on such."""
    fixed: FixedThreshold | None
    rule: Rule | None


class AllPairs(GalleryTask[_Measured]):
    kind = "all_pairs"
    headline = "tar"
    usual_rates = ALL_PAIRS_RATES
    usual_headline_rate = HEADLINE_RATE
    flip = decides = False

    def __init__(self, gallery: People, probes: People, study: Study) -> None:
        if len({*gallery.people.tolist(), *probes.people.tolist()}) < 2:
            raise MSMLError(
                f"{gallery.name} and its probes show one person, so there are no strangers to "
                "set a threshold by. Add other people."
            )
        super().__init__(gallery, probes, study)
        self.details["gallery_faces"] = len(gallery.people)
        self._bare_thresholds: dict[str, FixedThreshold | None] = {}

    def _measure(self, name: str, condition: Condition) -> _Measured:
        study, baseline = self.study, self.baseline
        assert isinstance(baseline, AllPairs)
        fixed = study.deployed_threshold(name) or baseline._bare_threshold(study.enroller(name))
        rule, is_mirrored = study.calibrated_rule(name), bool(fixed and fixed.is_mirrored)
        draws = self._draws(name, condition, mirrored=False)
        mirrored = self._draws(name, condition, mirrored=True) if is_mirrored or rule else []
        probes, gallery, _ = (mirrored if is_mirrored else draws)[0]
        found = self._compare(probes, gallery).search()
        self._first_searches[name, condition] = found, fixed.cosine if fixed else None
        return _Measured(draws, mirrored, fixed, rule)

    def _draws(self, name: str, condition: Condition, mirrored: bool) -> list[_Draw]:
        draws = []
        for occlusion in self.study.draws(condition):
            covered = self._embed_gallery(name, occlusion, mirrored) if occlusion else None
            draws.append(_Draw(*self._embed_sides(name, occlusion, mirrored), covered))
        return draws

    def _bare_threshold(self, name: str) -> FixedThreshold | None:
        """The one that keeps the rate on these probes if they are bare, or else in the gallery."""
        if name not in self._bare_thresholds:
            probes, gallery = self._embed_sides(name, None)
            enrolled, rate = (gallery.embeddings, self._gallery.people), self.details["far"]
            is_bare = self.set_name == self.source or self.looks_bare
            pairs = self._compare(probes, gallery) if is_bare else AllAgainstAll(*enrolled * 2)
            strangers, _ = pairs.impostors(rate)
            self._bare_thresholds[name] = (
                FixedThreshold(strangers.threshold(rate), "bare_faces" if is_bare else "gallery")
                if strangers.count
                else None
            )
        return self._bare_thresholds[name]

    def _summarise(self, measured: _Measured, chosen: Chosen) -> Outcome:
        runs = [
            self._compare(draw.probes, draw.gallery, chosen).scores(self.rates, self.details["far"])
            for draw in measured.draws
        ]
        curves, strangers = [run.roc for run in runs if run.roc], runs[0].strangers
        true, false = self._accepts(measured, chosen)
        if curves:
            true["tar"] = np.mean([run.same_similarity > run.threshold for run in runs], axis=0)
        names = self._probes.people[chosen]
        # Scaled so that the mean over probes is the share of all strangers' pairs.
        false = {key: each * len(names) / strangers for key, each in false.items() if strangers}
        # Where the gallery is its own probes, each two strangers meet twice.
        distinct = strangers // 2 if (self._itself >= 0).all() else strangers
        figures: dict[str, Any] = {
            **dict.fromkeys(("tar", "true_accepts", "false_accepts", "false_accepts_both_covered")),
            **means(true | false),
            "threshold": mean_of_defined(run.threshold for run in runs),
            **threshold_figures(measured.fixed),
            **roc_figures(curves, self.rates, distinct),
            # The curve is made from a histogram, and these are exact.
            "tar_at_far": {
                rate_key(rate): mean_of_defined(run.tar_at_far[rate] for run in runs)
                for rate in self.rates
            },
            "iou": pooled_iou([draw.probes.overlaps[chosen] for draw in measured.draws]),
        }
        people = dict.fromkeys(true, names[runs[0].same_probe]) | dict.fromkeys(false, names)
        return Outcome(figures, true | false, mean_curve(curves), people)

    def _accepts(self, measured: _Measured, chosen: Chosen) -> list[dict[str, np.ndarray]]:
        """By figure: the accepts of each pair of one person, and each probe's of strangers."""
        true: dict[str, list[np.ndarray]] = {}
        false: dict[str, list[np.ndarray]] = {}
        for way, draws in _ways_to_decide(measured).items():
            for probes, *galleries in draws:
                for ending, gallery in zip(("", "_both_covered"), galleries, strict=True):
                    if gallery is None:
                        continue
                    decide = _decider(way, measured, probes.take(chosen), gallery)
                    own, others = self._compare(probes, gallery, chosen).accepts(decide)
                    false.setdefault(f"{way}false_accepts{ending}", []).append(others)
                    if not ending:
                        true.setdefault(f"{way}true_accepts", []).append(own)
        return [{key: np.mean(each, axis=0) for key, each in by.items()} for by in (true, false)]


def _ways_to_decide(measured: _Measured) -> dict[str, list[_Draw]]:
    """Each with embeddings of the kind that it was fitted on."""
    draws, mirrored, fixed, rule = measured
    ways = {FIXED: mirrored if fixed.is_mirrored else draws} if fixed else {}
    return ways | ({CALIBRATED: mirrored} if rule else {})


def _decider(way: str, measured: _Measured, probes: ModelOutput, gallery: ModelOutput) -> Decide:
    *_, fixed, rule = measured
    if way == CALIBRATED and rule:
        return lambda rows, _: probes.take(rows).accepted_with(gallery, rule, False)
    assert fixed
    return lambda _, similarity: similarity > fixed.cosine
