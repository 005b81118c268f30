"""The task of telling whether two faces show one person, on a pair file."""

import logging
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from msml.data.faces import spread
from msml.data.pairs import PairSet
from msml.evaluation.conditions import AS_GIVEN, Condition
from msml.evaluation.groups import names_of_file
from msml.evaluation.pair_evaluator import (
    PairResult,
    embed_pairs,
    first_positions,
    score_draws,
    warn_if_inverted,
)
from msml.evaluation.scores import FALSE_ACCEPT_RATES
from msml.evaluation.study import FixedThreshold, Study
from msml.evaluation.tasks.base import (
    CALIBRATED,
    FIXED,
    MISTAKES_OF_A_KIND,
    SAMPLE_SIZE,
    Chosen,
    Mistake,
    Outcome,
    ScoringTask,
    SeenFace,
    means,
    roc_figures,
    threshold_figures,
)
from msml.metrics.iou import pooled_iou
from msml.metrics.roc import mean_curve, roc_curve

logger = logging.getLogger(__name__)


class _Measured(NamedTuple):
    result: PairResult
    overlaps: np.ndarray
    fixed: FixedThreshold | None
    accepted: dict[str, np.ndarray]
    """By the way of deciding: the share of the repeats in which each pair is accepted."""


class PairVerification(ScoringTask[_Measured]):
    kind = "pairs"
    headline = "accuracy"
    usual_rates = FALSE_ACCEPT_RATES

    def __init__(
        self, pairs: PairSet, study: Study, left_out: list[dict[str, Any]] | None = None
    ) -> None:
        """`left_out` lists the pairs of the file that `pairs` lacks, if it was aligned."""
        super().__init__(study, str(pairs.path), len(pairs.same))
        self._pairs = pairs
        self._positions = first_positions(pairs)
        self._embedders = {
            name: study.embedder(name, pairs.image, pairs.name, flip=True) for name in study.models
        }
        self._measured: dict[tuple[str, Condition], _Measured] = {}
        absent = [each["pair"] for each in left_out or ()]
        self._numbers = np.setdiff1d(np.arange(self.count + len(absent)), absent).tolist()
        if left_out is not None:
            self.details["left_out"] = left_out
        if study.groups is not None:
            names = [names_of_file(file) for file in pairs.files[0::2]]
            self.groups = study.groups.split(
                names or [[str(number)] for number in self._numbers], self.source
            )
        if not pairs.has_both_kinds:
            logger.warning(
                "%s has only pairs of %s, so it gives no accuracy and no threshold. "
                "Accepts are counted at --threshold, or at the model's own.",
                self.source,
                "one person" if pairs.same[0] else "strangers",
            )

    def sample(self) -> list[np.ndarray]:
        return [self._pairs.image(at) for at in spread(2 * self.count, SAMPLE_SIZE)]

    def mistakes(self, name: str, condition: Condition) -> list[Mistake]:
        """The most confident false rejects and false accepts of the first repeat."""
        result, _, fixed, _ = self._measure(name, condition)
        threshold = fixed.cosine if fixed and result.threshold is None else result.threshold
        if threshold is None:
            return []
        similarity, same = result.similarity[0], self._pairs.same
        wrong = np.flatnonzero((similarity > threshold) != same)
        wrong = wrong[np.argsort(-abs(similarity[wrong] - threshold), kind="stable")]
        return [
            Mistake(
                kind, float(similarity[at]), self._as_seen(name, condition, at), self._numbers[at]
            )
            for kind in (True, False)
            for at in wrong[same[wrong] == kind][:MISTAKES_OF_A_KIND].tolist()
        ]

    def _measure(self, name: str, condition: Condition) -> _Measured:
        if (name, condition) in self._measured:
            return self._measured[name, condition]
        study, enroller = self.study, self.study.enroller(name)
        embedders = self._embedders[name], self._embedders[enroller]
        draws = [
            embed_pairs(*embedders, self._positions, occlusion, study.covered_side)
            for occlusion in study.draws(condition)
        ]
        result = score_draws(draws, self._pairs)
        if condition is AS_GIVEN and name == enroller:
            warn_if_inverted(self._pairs, result)
        if result.collapsed and condition is AS_GIVEN:
            logger.warning(
                "%s gives nearly the same embedding for every face of %s. It has collapsed, "
                "or is not trained.",
                name,
                self.source,
            )
        fixed = study.deployed_threshold(name)
        if fixed is None and (name, condition) != (enroller, AS_GIVEN):
            fixed = self._measure(enroller, AS_GIVEN).fixed
        elif fixed is None and result.threshold is not None:
            fixed = FixedThreshold(result.threshold, "pairs")
        accepted = {FIXED: (result.similarity > fixed.cosine).mean(axis=0)} if fixed else {}
        if rule := study.calibrated_rule(name):
            verdicts = [draw.first.accepted_with(draw.second, rule) for draw in draws]
            accepted[CALIBRATED] = np.mean(verdicts, axis=0)
        overlaps = np.sum([draw.overlaps for draw in draws], axis=0)
        self._measured[name, condition] = _Measured(result, overlaps, fixed, accepted)
        return self._measured[name, condition]

    def _summarise(self, measured: _Measured, chosen: Chosen) -> Outcome:
        result, same = measured.result, self._pairs.same[chosen]
        curves = [roc for repeat in result.similarity if (roc := roc_curve(repeat[chosen], same))]
        images = np.unique(np.reshape(self._positions, (-1, 2))[chosen])
        trials = {}
        for way, accepted in measured.accepted.items():
            trials[f"{way}true_accepts"] = accepted[chosen][same]
            trials[f"{way}false_accepts"] = accepted[chosen][~same]
        figures = {
            **dict.fromkeys(("accuracy", "spread", "true_accepts", "false_accepts")),
            "threshold": result.threshold,
            **roc_figures(curves, self.rates, int((~same).sum())),
            "iou": pooled_iou(measured.overlaps[images]),
            **threshold_figures(measured.fixed),
            **means(trials),
        }
        if curves:
            trials["accuracy"] = result.correct[chosen]
            if isinstance(chosen, slice):
                figures["accuracy"], figures["spread"] = result.accuracy, result.spread
            else:  # A group lies unevenly over the folds, and has no spread.
                figures["accuracy"] = float(result.correct[chosen].mean())
        return Outcome(figures, trials, mean_curve(curves))

    def _as_seen(self, name: str, condition: Condition, pair: int) -> list[SeenFace]:
        study, files, seen = self.study, self._pairs.files, []
        occlusion = study.draws(condition)[0]
        names = _told_apart(*files[2 * pair : 2 * pair + 2]) if files else None
        for side, model in enumerate([name, study.enroller(name)]):
            position = self._positions[2 * pair + side]
            drawn = occlusion if side == 0 or study.covered_side != "first" else None
            file = names[side] if names else f"image {2 * self._numbers[pair] + side}"
            seen.append(
                SeenFace.by(study.models[model], file, self._pairs.image(position), drawn, position)
            )
        return seen


def _told_apart(first: Path, second: Path) -> list[str]:
    """Each file with its folder, and with as many more as it takes for the two to differ."""
    depths = range(2, max(len(first.parts), len(second.parts)) + 1)
    depth = next((at for at in depths if first.parts[-at:] != second.parts[-at:]), 2)
    return [Path(*file.parts[-depth:]).as_posix() for file in (first, second)]
