"""The task of telling whether two faces show one person, on a pair file."""

import logging

import numpy as np

from msml.data.pairs import PairSet
from msml.evaluation.comparison import Mistake, Outcome, Study
from msml.evaluation.conditions import CLEAN, Condition
from msml.evaluation.embedding import Occlusion, predict_covered
from msml.evaluation.pairs import PairEvaluator, PairResult
from msml.evaluation.roc import roc_curve
from msml.evaluation.scores import rates_at

logger = logging.getLogger(__name__)
_MISTAKES_OF_A_KIND = 3


class Verification:
    kind = "pairs"
    headline = "accuracy"

    def __init__(self, pairs: PairSet, study: Study) -> None:
        self.source = str(pairs.path)
        self.count = len(pairs.same)
        self._pairs = pairs
        self._study = study
        self._evaluators = {
            name: PairEvaluator(model, pairs) for name, model in study.models.items()
        }
        self._results: dict[tuple[str, str], PairResult] = {}

    def outcome(self, name: str, condition: Condition) -> Outcome:
        result, same = self._result(name, condition), self._pairs.same
        if result.collapsed and condition is CLEAN:
            logger.warning(
                "%s gives nearly the same embedding for every face of %s. It has collapsed, "
                "or is not trained.",
                name,
                self.source,
            )
        fixed = self._fixed_threshold(self._study.gallery or name)
        accepted = (result.similarity > fixed).mean(axis=0)
        roc = roc_curve(result.similarity.ravel(), np.tile(same, len(result.similarity)))
        figures = {
            "accuracy": result.accuracy,
            "spread": result.spread,
            "threshold": result.threshold,
            "auc": result.auc,
            "eer": result.eer,
            "tar_at_far": {f"{far:.0e}": tar for far, tar in result.tar_at_far.items()},
            "iou": result.iou,
            "fixed_threshold": fixed,
            **rates_at(result.similarity, same, fixed)._asdict(),
        }
        trials = {
            "accuracy": result.correct,
            "true_accepts": accepted[same],
            "false_accepts": accepted[~same],
        }
        return Outcome(figures, trials, roc.thinned() if roc else None)

    def mistakes(self, name: str, condition: Condition) -> list[Mistake]:
        """The most confident false rejects and false accepts of the first repeat."""
        result, same = self._result(name, condition), self._pairs.same
        similarity = result.similarity[0]
        wrong = np.flatnonzero((similarity > result.threshold) != same)
        wrong = wrong[np.argsort(-abs(similarity[wrong] - result.threshold), kind="stable")]
        return [
            Mistake(pair, kind, float(similarity[pair]), *self._as_seen(name, condition, pair))
            for kind in (True, False)
            for pair in wrong[same[wrong] == kind][:_MISTAKES_OF_A_KIND].tolist()
        ]

    def _result(self, name: str, condition: Condition) -> PairResult:
        study, key = self._study, (name, condition.name)
        if key not in self._results:
            self._results[key] = self._evaluators[name].evaluate(
                condition.occluder,
                cover=study.cover,
                repeats=study.repeats,
                seed=study.seed,
                gallery=self._evaluators[study.gallery or name],
            )
        return self._results[key]

    def _fixed_threshold(self, name: str) -> float:
        """As deployed, or else as it would be set today: on clean pairs."""
        deployed = self._study.thresholds.get(name)
        return self._result(name, CLEAN).threshold if deployed is None else deployed

    def _as_seen(
        self, name: str, condition: Condition, pair: int
    ) -> tuple[list[np.ndarray], list[np.ndarray | None]]:
        study, faces, predicted = self._study, [], []
        for side, model in enumerate([study.models[name], study.models[study.gallery or name]]):
            position = self._evaluators[name].positions[2 * pair + side]
            face = self._pairs.image(position)
            if condition.occluder is not None and (side == 0 or study.cover == "both"):
                face, _ = Occlusion(condition.occluder, study.seed).cover(face, position)
            faces.append(face)
            predicted.append(predict_covered(model, [face])[0] if model.has_segmentation else None)
        return faces, predicted
