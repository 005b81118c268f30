"""Finding the pixel scaling and channel order of an ONNX file that does not declare them.

A recogniser tells well-lit faces apart under most scalings. But only under its own does it still
match very dark and very pale probes to their gallery faces, so that is what is tried.
"""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from msml.assets import faces_of_nobody
from msml.files import cached
from msml.images import resize
from msml.models.files.model_input import SCALINGS, ModelInput, parse_declaration
from msml.models.onnx.session import OnnxFile

_CACHE_FOLDER = "model-inputs-1"
"""Count it up with any change to the trials or the faces."""
_UNNAMED_SCALINGS = ("mean=127.5 std=255", "mean=123.675,116.28,103.53 std=1")
_FIRST_FACES, _ALL_FACES, _FACES_FOR_ORDER = 4, 12, 8
_CONTRAST = 0.3
# Of `_Trial.genuine_score`. A model's own scaling leads the next by 0.04 to 0.13.
_DROPPED_IF_BEHIND_BY, _LEAST_LEAD = 0.15, 0.015
# Of `_Trial.separation`. Real models reach 6 to 12, and untrained ones about 1.
_LEAST_SEPARATION = 2.5
# Real models lean to red by 0.55 to 0.85.
_LEAST_LEAN = 0.2


class _Trial(NamedTuple):
    """A model's embeddings of some faces under one input."""

    fed: ModelInput
    embeddings: np.ndarray
    """(N, 3, D): each gallery face, and as probes its mirror image, dark and pale."""

    @property
    def genuine_score(self) -> float:
        """The genuine cosine, on a scale from the impostors' mean (0) to identical (1)."""
        genuine, impostor = self._cosines()
        return float(((genuine - impostor.mean(1)) / (1 - impostor.mean(1)).clip(1e-3)).mean())

    @property
    def separation(self) -> float:
        """The genuine cosine's z-score among the impostors', for the worse of the two lights."""
        genuine, impostor = self._cosines()
        return float(((genuine - impostor.mean(1)) / impostor.std(1).clip(1e-3)).min())

    def _cosines(self) -> tuple[np.ndarray, np.ndarray]:
        cosines = self.embeddings[:, 1:].transpose(1, 0, 2) @ self.embeddings[:, 0].T
        is_genuine = np.eye(len(self.embeddings), dtype=bool)
        return cosines[:, is_genuine].mean(1), cosines[:, ~is_genuine]


def usual_scalings(model: OnnxFile | None, fed: ModelInput) -> list[ModelInput]:
    """`fed`, and then the other scalings that recognisers take, in its channel order."""
    if model is not None and model.interface.input.type == "uint8":
        return [fed]
    words = [*SCALINGS, *_UNNAMED_SCALINGS]
    if len(fed.mean) == 1:
        words = [word for word in words if word != "imagenet" and "," not in word]
    rgb, kinds = fed.declared({"channel_order": "RGB"}), {fed.pixels: fed}
    for word in words:
        kind = rgb.declared(parse_declaration(word))
        kind = kind.declared({"channel_order": fed.channel_order})
        kinds.setdefault(kind.pixels, kind)
    return list(kinds.values())


def resolve_input(model: OnnxFile) -> ModelInput:
    """The model's input, with its undeclared parts found by test, or else still assumed.

    The answer is kept in MSML's cache, by the graph's content.
    """
    key = hashlib.sha256(f"{model.space} {model.interface.model_dump_json()}".encode())
    for node in model.graph.graph.node:  # The space covers the weights.
        key.update(node.SerializeToString())
    return cached(
        _CACHE_FOLDER, key.hexdigest(), lambda: _test_input(model), ModelInput.model_validate
    )


def _test_input(model: OnnxFile) -> ModelInput:
    guess = model.model_input
    faces = np.stack([resize(face, guess.height) for face in faces_of_nobody()[:_ALL_FACES]])
    is_open = guess.source in ("assumed", "graph")
    # `per-image` would always win, as it undoes the light. The others come close to it.
    kinds = (
        [fed for fed in usual_scalings(model, guess) if not fed.per_image] if is_open else [guess]
    )
    if (best := _best_scaling(model, kinds, faces)) is None:
        return guess
    source = guess.source if best is guess and guess.source != "assumed" else "tested"
    best = best.model_copy(update={"source": source, "order_source": guess.order_source})
    if guess.order_source != "assumed":
        return best
    lean = _lean_to_red(model.fed(best), faces[:_FACES_FOR_ORDER])
    if abs(lean) < _LEAST_LEAN:
        return best
    is_rgb = (best.channel_order == "RGB") == (lean > 0)
    return best.declared({"channel_order": "RGB" if is_rgb else "BGR"}, "tested")


def _best_scaling(
    model: OnnxFile, kinds: Sequence[ModelInput], faces: np.ndarray
) -> ModelInput | None:
    """The best of `kinds`, or the first of those that tie. None if none tells the faces apart."""
    mirrored = _CONTRAST * faces[:, :, ::-1]
    pictures = np.stack([faces, mirrored, mirrored + 255 * (1 - _CONTRAST)], 1).astype(np.uint8)
    first, rest = pictures[:_FIRST_FACES], pictures[_FIRST_FACES:]
    trials = [_Trial(fed, _embed(model.fed(fed), first)) for fed in kinds]
    least = max(trial.genuine_score for trial in trials) - _DROPPED_IF_BEHIND_BY
    trials = [
        _Trial(trial.fed, np.concatenate([trial.embeddings, _embed(model.fed(trial.fed), rest)]))
        for trial in trials
        if trial.genuine_score >= least
    ]
    least = max(trial.genuine_score for trial in trials) - _LEAST_LEAD
    for trial in trials:
        if trial.genuine_score >= least and trial.separation >= _LEAST_SEPARATION:
            return trial.fed
    return None


def _lean_to_red(model: OnnxFile, faces: np.ndarray) -> float:
    """With one face in the red channel and another in the blue, how much more the first is seen.

    Red holds more of a photo's brightness, and far more of skin's, so recognisers rely on it.
    """
    one = faces.mean(3)
    other = np.roll(one, 1, 0)
    other = other + (one - other).mean((1, 2), keepdims=True)
    mixed = np.stack([one, (one + other) / 2, other.clip(0, 255)], 3)
    pictures = np.stack([np.stack([one] * 3, 3), mixed, mixed[..., ::-1]], 1)
    grey, in_red, in_blue = _embed(model, pictures.clip(0, 255).astype(np.uint8)).swapaxes(0, 1)
    return float(((in_red - in_blue) * (grey - np.roll(grey, 1, 0))).sum(1).mean())


def _embed(model: OnnxFile, pictures: np.ndarray) -> np.ndarray:
    """(N, K, side, side, 3) to unit embeddings (N, K, D). Those that overflow become zeros."""
    rows = model.run(np.concatenate(pictures))[0].astype(np.float64)
    rows[~np.isfinite(rows).all(1)] = 0
    rows /= np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-30)
    return rows.reshape(*pictures.shape[:2], -1)
