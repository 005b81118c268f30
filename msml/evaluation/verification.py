"""The task of telling whether two faces show one person, on a pair file."""

import logging
from typing import NamedTuple

import numpy as np

from msml.data.pairs import PairSet
from msml.evaluation.conditions import CLEAN, Condition
from msml.evaluation.embedding import Occlusion, pooled_iou
from msml.evaluation.groups import names_of_file
from msml.evaluation.pairs import PairEvaluator, PairResult
from msml.evaluation.photos import LeftOut
from msml.evaluation.scores import FALSE_ACCEPT_RATES, FOLDS, rates_at
from msml.evaluation.snapshots import spread
from msml.evaluation.study import Study
from msml.evaluation.task import (
    MISTAKES_OF_A_KIND,
    SAMPLE_SIZE,
    Chosen,
    Mistake,
    Outcome,
    SeenFace,
    Task,
    roc_figures,
)
from msml.metrics.roc import roc_curve

logger = logging.getLogger(__name__)


class _Measured(NamedTuple):
    result: PairResult
    fixed_threshold: float | None


class PairVerification(Task[_Measured]):
    kind = "pairs"
    headline = "accuracy"
    headline_label = "Accuracy"
    counted = "pairs"

    def __init__(self, pairs: PairSet, study: Study, left_out: list[LeftOut] | None = None) -> None:
        """`left_out` lists the pairs of the file that `pairs` lacks, if it was aligned."""
        super().__init__(study, pairs.path, len(pairs.same))
        self._pairs = pairs
        self._evaluators = {
            name: PairEvaluator(model, pairs) for name, model in study.models.items()
        }
        self._results: dict[tuple[str, str], PairResult] = {}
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
        result, same = self._result(name, condition), self._pairs.same
        threshold = self._fixed_threshold(name) if result.threshold is None else result.threshold
        if threshold is None:
            return []
        similarity = result.similarity[0]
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
        result = self._result(name, condition)
        if result.collapsed and condition is CLEAN:
            logger.warning(
                "%s gives nearly the same embedding for every face of %s. It has collapsed, "
                "or is not trained.",
                name,
                self.source,
            )
        return _Measured(result, self._fixed_threshold(name))

    def _summarise(self, measured: _Measured, chosen: Chosen) -> Outcome:
        result, fixed = measured
        similarity, same = result.similarity[:, chosen], self._pairs.same[chosen]
        curves = [roc for repeat in similarity if (roc := roc_curve(repeat, same))]
        positions = np.reshape(self._evaluators[self.study.names[0]].positions, (-1, 2))
        figures = {
            "accuracy": None,
            "spread": None,
            "threshold": result.threshold,
            **roc_figures(curves, FALSE_ACCEPT_RATES, int((~same).sum())),
            "iou": pooled_iou(result.overlaps[at] for at in np.unique(positions[chosen])),
            "fixed_threshold": fixed,
            "true_accepts": None,
            "false_accepts": None,
        }
        trials = {}
        if curves:
            trials["accuracy"] = result.correct[chosen]
            figures["accuracy"], figures["spread"] = _over_folds(result.correct, chosen)
        if fixed is not None:
            accepted = (similarity > fixed).mean(axis=0)
            trials |= {"true_accepts": accepted[same], "false_accepts": accepted[~same]}
            figures |= rates_at(similarity, same, fixed)._asdict()
        roc = roc_curve(similarity.ravel(), np.tile(same, len(similarity)))
        return Outcome(figures, trials, roc.thinned() if roc else None)

    def _result(self, name: str, condition: Condition) -> PairResult:
        study, key = self.study, (name, condition.name)
        if key not in self._results:
            self._results[key] = self._evaluators[name].evaluate(
                condition.occluder,
                cover=study.cover,
                repeats=study.repeats,
                seed=study.seed,
                gallery=self._evaluators[study.gallery or name],
            )
        return self._results[key]

    def _fixed_threshold(self, name: str) -> float | None:
        """As deployed, or else as it would be set today: on clean pairs."""
        deployed = self.study.deployed_threshold(name)
        if deployed is not None:
            return deployed
        return self._result(self.study.gallery or name, CLEAN).threshold

    def _as_seen(self, name: str, condition: Condition, pair: int) -> list[SeenFace]:
        study, files, seen = self.study, self._pairs.files, []
        for side, model in enumerate([study.models[name], study.models[study.gallery or name]]):
            index = 2 * pair + side
            position = self._evaluators[name].positions[index]
            face = self._pairs.image(position)
            if condition.occluder is not None and (side == 0 or study.cover == "both"):
                face, _ = Occlusion(condition.occluder, study.seed).cover(face, position)
            file = (
                f"{files[index].parent.name}/{files[index].name}"
                if files
                else f"image {2 * self._numbers[pair] + side}"
            )
            seen.append(SeenFace.by(model, file, face))
        return seen


def _over_folds(correct: np.ndarray, chosen: Chosen) -> tuple[float, float | None]:
    """The accuracy and its spread. A group lies unevenly over the folds, and has no spread."""
    if not isinstance(chosen, slice):
        return float(correct[chosen].mean()), None
    folds = np.array([fold.mean() for fold in np.array_split(correct, FOLDS)])
    return float(folds.mean()), float(folds.std())
