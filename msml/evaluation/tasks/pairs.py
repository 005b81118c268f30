"""`--pairs`: verification of the listed pairs of a file, by LFW's ten-fold protocol."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from msml.data.faces import spread
from msml.data.pairs import PairSet
from msml.evaluation import scores
from msml.evaluation.conditions import AS_GIVEN, Condition
from msml.evaluation.groups import names_of_file
from msml.evaluation.sets import LeftOutFiles
from msml.evaluation.study import FixedThreshold, Study
from msml.evaluation.tasks.base import Chosen, Mistake, Outcome, ScoringTask, means
from msml.metrics.iou import pooled_iou
from msml.metrics.roc import mean_curve, roc_curve

logger = logging.getLogger(__name__)


class PairVerification(ScoringTask):
    """`left_out` lists the pairs of the file that `pairs` lacks, if it was aligned."""

    kind = "pairs"
    headline = "accuracy"
    usual_rates = scores.FALSE_ACCEPT_RATES

    def __init__(self, pairs: PairSet, left_out: LeftOutFiles, study: Study) -> None:
        super().__init__(study, str(pairs.path), len(pairs.same))
        self._pairs = pairs
        self._positions = scores.first_positions(pairs)
        self._results: dict[tuple[str, Condition], scores.PairResult] = {}
        absent = [each["pair"] for each in left_out or ()]
        self._numbers = np.setdiff1d(np.arange(self.count + len(absent)), absent).tolist()
        if left_out is not None:
            self.details["left_out"] = left_out
        if study.groups is not None:
            names = [names_of_file(file) for file in pairs.files[0::2]]
            numbers = [[str(number)] for number in self._numbers]
            self.groups = study.groups.split(names or numbers, self.source)
        if not pairs.has_both_kinds:
            logger.warning(
                "%s has only pairs of %s, so it gives no accuracy and no threshold. "
                "Accepts are counted at --threshold, or at the model's own.",
                self.source,
                "one person" if pairs.same[0] else "strangers",
            )

    def sample(self, count: int) -> list[np.ndarray]:
        return [self._pairs.image(at) for at in spread(2 * self.count, count)]

    def mistakes(self, name: str, condition: Condition) -> list[Mistake]:
        """The most confident false rejects and false accepts of the first repeat."""
        result, fixed = self._results[name, condition], self._fixed_threshold(name)
        threshold = fixed.cosine if fixed and result.threshold is None else result.threshold
        if threshold is None:
            return []
        similarity, same, mistakes = result.similarity[0], self._pairs.same, []
        wrong = np.flatnonzero((similarity > threshold) != same)
        wrong = wrong[np.argsort(-abs(similarity[wrong] - threshold), kind="stable")]
        for kind in (True, False):
            for at in wrong[same[wrong] == kind][: self.mistakes_of_a_kind].tolist():
                sides = zip(self._names(at), self._positions[2 * at : 2 * at + 2], strict=True)
                faces = [(file, self._pairs.image(position), position) for file, position in sides]
                seen = self._as_seen(name, condition, *faces)
                mistakes.append(Mistake(kind, float(similarity[at]), seen, self._numbers[at]))
        return mistakes

    def _measure(self, name: str, condition: Condition) -> Callable[[Chosen], Outcome]:
        draws = self._embed(name, condition)
        result = self._results[name, condition] = scores.score_draws(draws, self._pairs)
        if condition is AS_GIVEN and name == self.study.enroller(name):
            scores.warn_if_inverted(self._pairs, result)
        if condition is AS_GIVEN and result.collapsed:
            logger.warning(
                f"{name} gives nearly the same embedding for every face of {self.source}. "
                "It has collapsed, or is not trained."
            )
        fixed = self._fixed_threshold(name)
        # By the prefix of their figures: the share of the repeats in which each pair is accepted.
        accepted = {"": (result.similarity > fixed.cosine).mean(axis=0)} if fixed else {}
        if rule := self.study.calibrated_rule(name):
            decisions = [draw.first.accepted_with(draw.second, rule) for draw in draws]
            accepted["calibrated_"] = np.mean(decisions, axis=0)
        overlaps = np.sum([draw.overlaps for draw in draws], axis=0)
        return partial(self._summarise, result, overlaps, fixed, accepted)

    def _embed(self, name: str, condition: Condition) -> list[scores.PairDraw]:
        study, images = self.study, (self._pairs.image, self._pairs.name)
        probes, gallery = (study.embedder(each, *images) for each in (name, study.enroller(name)))
        return [
            scores.embed_pairs(probes, gallery, self._positions, occlusion, study.covered_side)
            for occlusion in study.draws(condition)
        ]

    def _fixed_threshold(self, name: str) -> FixedThreshold | None:
        """The deployed one, or else the one that fits the gallery model's clean pairs."""
        if deployed := self.study.deployed_threshold(name):
            return deployed
        if (clean := (self.study.enroller(name), AS_GIVEN)) not in self._results:
            self._results[clean] = scores.score_draws(self._embed(*clean), self._pairs)
        cosine = self._results[clean].threshold
        return None if cosine is None else FixedThreshold(cosine, "pairs")

    def _summarise(
        self,
        result: scores.PairResult,
        overlaps: np.ndarray,
        fixed: FixedThreshold | None,
        accepted: dict[str, np.ndarray],
        chosen: Chosen,
    ) -> Outcome:
        same, trials = self._pairs.same[chosen], {}
        curves = [roc for repeat in result.similarity if (roc := roc_curve(repeat[chosen], same))]
        images = np.unique(np.reshape(self._positions, (-1, 2))[chosen])
        for prefix, shares in accepted.items():
            trials[f"{prefix}true_accepts"] = shares[chosen][same]
            trials[f"{prefix}false_accepts"] = shares[chosen][~same]
        figures = {
            **dict.fromkeys(("accuracy", "spread", "true_accepts", "false_accepts")),
            "threshold": result.threshold,
            **self._roc_figures(curves, int((~same).sum())),
            "iou": pooled_iou(overlaps[images]),
            **self._threshold_figures(fixed),
            **means(trials),
        }
        if curves:
            trials["accuracy"] = result.correct[chosen]
            if isinstance(chosen, slice):
                figures["accuracy"], figures["spread"] = result.accuracy, result.spread
            else:  # A group lies unevenly over the folds, and has no spread.
                figures["accuracy"] = float(result.correct[chosen].mean())
        return Outcome(figures, trials, mean_curve(curves))

    def _names(self, pair: int) -> list[str]:
        """A pair's files, each with its folder, or as many folders as tell the two apart."""
        if not self._pairs.files:
            return [f"image {2 * self._numbers[pair] + side}" for side in (0, 1)]
        first, second = (file.parts for file in self._pairs.files[2 * pair : 2 * pair + 2])
        depths = range(2, max(len(first), len(second)) + 1)
        depth = next((at for at in depths if first[-at:] != second[-at:]), 2)
        return [Path(*parts[-depth:]).as_posix() for parts in (first, second)]
