"""Catching a wrongly assumed pixel scaling, by how well a model tells drawn people apart."""

import hashlib
import json
import logging
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np

from msml.errors import MSMLError
from msml.files import write_file
from msml.images import resize
from msml.models.files.model_input import SCALINGS
from msml.models.onnx.session import OnnxFile
from msml.parallel import map_in_threads

logger = logging.getLogger(__name__)

_PEOPLE, _PICTURES = 12, 3
# Areas under the ROC curve. SFace and MobileFaceNet reach 0.999 when fed rightly, and at most
# 0.93 when fed so that strangers match. Untrained networks stay below 0.96 whatever they are fed.
_SOUND, _CONVINCING = 0.96, 0.985
_CHANCE = 0.5
_CACHE_FOLDER = "scaling-checks-2"


def check_scaling(file: Path, model: OnnxFile) -> None:
    """Refuse a model whose scaling is only assumed, if another usual one does far better."""
    if model.model_input.source != "assumed":
        return
    scores, assumed = _remembered_scores(model), model.model_input.pixels
    best = max(scores, key=scores.__getitem__)
    if scores[assumed] < _SOUND and scores[best] >= _CONVINCING:
        raise MSMLError(
            "its pixel scaling looks wrong, and strangers would match. The file does not say what "
            f"it takes. Fed '{assumed}', as is usual, it tells test faces apart with an AUC of "
            f"{scores[assumed]:.3f}, and fed '{best}' with {scores[best]:.3f}. Declare what it "
            f'takes, as in --model-input {best} (in Python, model_input="{best}"). '
            "`msml-inspect MODEL --pairs FILE` compares the usual kinds on real faces."
        )
    logger.info(
        f"{file} does not say what it takes, so '{assumed}' pixels are assumed. "
        "msml-calibrate tests that on your faces, and stores the answer."
    )


def _remembered_scores(model: OnnxFile) -> dict[str, float]:
    import platformdirs

    fed, operators = model.model_input, [node.op_type for node in model.graph.graph.node]
    # The space covers the weights and the pixels.
    key = hashlib.sha256(
        f"{model.space} {fed.layout} {fed.height}x{fed.width} {operators}".encode()
    )
    record = platformdirs.user_cache_path("msml") / _CACHE_FOLDER / f"{key.hexdigest()}.json"
    with suppress(OSError, ValueError):
        return json.loads(record.read_bytes())
    scores = _scores(model)
    with suppress(MSMLError):  # With a read-only home, the check is made each time.
        write_file(record, json.dumps(scores))
    return scores


def _scores(model: OnnxFile) -> dict[str, float]:
    """The assumed scaling's AUC and, only if that is poor, the others'."""
    scores = {}
    for fed in [model.model_input, *(model.model_input.declared({"scaling": n}) for n in SCALINGS)]:
        if fed.pixels in scores:
            continue
        people = ([resize(face, fed.height) for face in person] for person in _drawn_people())
        runs = map_in_threads(model.fed(fed).run, map(np.stack, people), model.callers)
        scores[fed.pixels] = _auc([embeddings for embeddings, *_ in runs])
        if scores[model.model_input.pixels] >= _SOUND:
            break
    return scores


@cache
def _drawn_people() -> list[list[np.ndarray]]:
    from msml.drawn_people import draw_face  # Most runs never draw, and it is slow to import.

    return [[draw_face(person, each) for each in range(_PICTURES)] for person in range(_PEOPLE)]


def _auc(by_person: list[np.ndarray]) -> float:
    """How often two pictures of one person are closer than two of strangers."""
    embeddings = np.concatenate(by_person)
    if not (np.isfinite(embeddings).all() and embeddings.any(axis=1).all()):
        return _CHANCE
    embeddings = embeddings / np.linalg.norm(embeddings.astype(np.float64), axis=1, keepdims=True)
    first, second = np.triu_indices(len(embeddings), 1)
    cosines = (embeddings @ embeddings.T)[first, second]
    same = first // _PICTURES == second // _PICTURES
    return float((cosines[same, None] > cosines[~same]).mean())
