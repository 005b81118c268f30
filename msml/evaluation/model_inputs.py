"""Scoring each usual kind of input on real pairs, for the user to check what a model is fed."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from msml.data.pairs import PairSet
from msml.errors import MSMLError
from msml.evaluation.scores import check_pair_count, score_pairs
from msml.inference import Recognizer
from msml.inference.runners import open_runner
from msml.models.files import facts
from msml.models.files.model_input import ModelInput
from msml.models.files.opened import Model, OpenedModel, open_model
from msml.models.files.scaling import usual_scalings
from msml.terminal import at_level, track

logger = logging.getLogger(__name__)

_MOST_PAIRS_OF_A_KIND, _ENOUGH_PAIRS = 150, 100


class InputScore(NamedTuple):
    model_input: str
    separation: float
    """How far genuine cosines lie above impostor ones, in standard deviations.

    It tells inputs apart on a few hundred pairs, where their accuracies are all but equal.
    """
    accuracy: float


def rank_model_inputs(
    model: Model,
    pairs: PairSet,
    *,
    model_input: str | None = None,
    backbone: str | None = None,
    trust: Sequence[str] = (),
    device: str | None = None,
) -> list[InputScore]:
    """Score the usual pixel scalings and channel orders on up to 300 of `pairs`, best first.

    `model` and the keywords are those of `Recognizer.load`. Raises `MSMLError` if there are fewer
    than ten pairs, or fewer than two genuine or impostor ones.
    """
    check_pair_count(pairs)
    chosen = _sample(pairs)
    if len(chosen) < _ENOUGH_PAIRS:
        logger.warning(f"{len(chosen)} pairs are too few to rank inputs that score alike.")
    faces = [pairs.image(2 * pair + side) for side in (0, 1) for pair in chosen]
    same, scores = pairs.same[chosen], []
    model = open_model(model, model_input=model_input, backbone=backbone, trust=trust)
    kinds = _kinds(model)
    with at_level(logging.ERROR, facts.logger):  # Leaving the threshold's input is the point.
        for kind, fed in track(kinds.items(), "Trying inputs", len(kinds)):
            loaded = Recognizer(open_runner(model.fed(fed), device=device)).for_crops()
            first, second = np.split(loaded.embed(faces), 2)
            separation = _separation((first * second).sum(1), same)
            accuracy = score_pairs(first, second, same).accuracy
            assert accuracy is not None  # The sample has pairs of both kinds.
            scores.append(InputScore(kind, separation, accuracy))
    return sorted(scores, key=lambda score: -score.separation)


def _sample(pairs: PairSet) -> np.ndarray:
    """Genuine and impostor pairs, in an order that mixes them in every fold."""
    rng = np.random.default_rng(0)
    kinds = [rng.permutation(np.flatnonzero(pairs.same == same)) for same in (True, False)]
    if min(map(len, kinds)) < 2:
        raise MSMLError(f"{pairs.path} needs pairs of one person and pairs of strangers.")
    return rng.permutation(np.concatenate([kind[:_MOST_PAIRS_OF_A_KIND] for kind in kinds]))


def _kinds(model: OpenedModel) -> dict[str, ModelInput]:
    in_use = model.facts.model_input
    orders = (in_use.declared({"channel_order": order}) for order in ("RGB", "BGR"))
    return {each.pixels: each for fed in orders for each in usual_scalings(model.onnx, fed)}


def _separation(cosines: np.ndarray, same: np.ndarray) -> float:
    spread = np.sqrt((cosines[same].var() + cosines[~same].var()) / 2)
    return float((cosines[same].mean() - cosines[~same].mean()) / max(spread, 1e-6))
