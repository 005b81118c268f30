"""Finding out what a model should be fed, by scoring each usual kind of input on real pairs."""

import logging
from pathlib import Path
from typing import NamedTuple

import numpy as np

from msml.data.pairs import PairSet
from msml.errors import MSMLError
from msml.evaluation.scores import check_pair_count, score_pairs
from msml.inference import Recognizer
from msml.log_levels import at_level
from msml.models.description import read_model_input
from msml.models.files import model_input as declarations
from msml.models.files.formats import find_model_file
from msml.models.files.model_input import SCALINGS, ModelInput
from msml.progress import track

logger = logging.getLogger(__name__)

_MOST_PAIRS_OF_A_KIND, _ENOUGH_PAIRS = 150, 100


class InputScore(NamedTuple):
    model_input: str
    separation: float
    """How far one person's cosines lie above strangers', in standard deviations.

    It tells inputs apart on a few hundred pairs, where their accuracies are all but equal.
    """
    accuracy: float


def rank_model_inputs(
    model: str | Path,
    pairs: PairSet,
    *,
    model_input: str | None = None,
    backbone: str | None = None,
    device: str | None = None,
) -> list[InputScore]:
    """The usual inputs and the one in use, best first, on up to 300 of the pairs."""
    check_pair_count(pairs)
    chosen = _sample(pairs)
    if len(chosen) < _ENOUGH_PAIRS:
        logger.warning(f"{len(chosen)} pairs are too few to rank inputs that score alike.")
    faces = [pairs.image(2 * pair + side) for side in (0, 1) for pair in chosen]
    same, file, scores = pairs.same[chosen], find_model_file(model), []
    with at_level(logging.ERROR, declarations.logger):  # Contradicting the file is the point.
        in_use, takes_bytes = read_model_input(file, model_input=model_input, backbone=backbone)
        kinds = _kinds(in_use, takes_bytes)
        for kind in track(kinds, "Trying inputs", len(kinds)):
            order = "" if kind.endswith("bgr") else "rgb"
            declared = f"{kind} {order} {in_use.layout} {in_use.height}x{in_use.width}"
            loaded = Recognizer.load(file, device=device, backbone=backbone, model_input=declared)
            first, second = np.split(loaded.embed(faces), 2)
            separation = _separation((first * second).sum(1), same)
            accuracy = score_pairs(first, second, same).accuracy
            assert accuracy is not None  # The sample has pairs of both kinds.
            scores.append(InputScore(kind, separation, accuracy))
    return sorted(scores, key=lambda score: -score.separation)


def _sample(pairs: PairSet) -> np.ndarray:
    """Pairs of one person and of strangers, in an order that mixes them in every fold."""
    rng = np.random.default_rng(0)
    kinds = [rng.permutation(np.flatnonzero(pairs.same == same)) for same in (True, False)]
    if min(map(len, kinds)) < 2:
        raise MSMLError(f"{pairs.path} needs pairs of one person and pairs of strangers.")
    return rng.permutation(np.concatenate([kind[:_MOST_PAIRS_OF_A_KIND] for kind in kinds]))


def _kinds(in_use: ModelInput, takes_bytes: bool) -> list[str]:
    is_grey = len(in_use.mean) == 1
    scalings = (
        ["raw"] if takes_bytes else [n for n in SCALINGS if not (is_grey and n == "imagenet")]
    )
    usual = [
        in_use.declared({"scaling": scaling, "channel_order": order})
        for order in ("RGB", "BGR")
        for scaling in scalings
    ]
    return list(dict.fromkeys(each.pixels for each in (in_use, *usual)))


def _separation(cosines: np.ndarray, same: np.ndarray) -> float:
    spread = np.sqrt((cosines[same].var() + cosines[~same].var()) / 2)
    return float((cosines[same].mean() - cosines[~same].mean()) / max(spread, 1e-6))
