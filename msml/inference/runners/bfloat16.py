"""Running a network in bfloat16, on a CPU that has instructions for it."""

import logging
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

import masks
from msml.errors import MSMLError
from msml.inference.runners.base import Runner
from msml.inference.runners.devices import cpu_has_bfloat16
from msml.inference.runners.pytorch import (
    LEAST_COSINE_TO_FLOAT32,
    FoldedRunner,
    Results,
    forward,
    to_arrays,
    with_convolutions_in,
)
from msml.inference.runners.quick_layers import use_quick_layers
from msml.models import Network
from msml.models.files.opening import OpenedModel
from msml.models.layers import in_float32

logger = logging.getLogger(__name__)

_FACES_TO_CHECK = 8
# The first filters subtract nearly equal pixels. In real recognisers, rounding them causes most of
# the error on a flat cover. They stay in float32 as long as they are small, and so cheap.
_EXACT_CONVOLUTIONS = 3
_LARGEST_EXACT_FILTER = 64


def in_bfloat16(exact: Runner, model: OpenedModel) -> Runner:
    """A faster runner for the same `model`, or else `exact` and a line that says why."""
    if not cpu_has_bfloat16():
        logger.warning("Running in float32, since this CPU has no bfloat16.")
        return exact
    if isinstance(exact, FoldedRunner):
        return Bfloat16Runner(exact, exact)
    try:
        network = model.network()
    except MSMLError as error:
        logger.warning("Running in float32, since bfloat16 needs PyTorch. %s", error)
        return exact
    return Bfloat16Runner(exact, FoldedRunner(network, torch.device("cpu")))


def _in_float32(layer: nn.Module, features: Tensor) -> Tensor:
    with in_float32(features):
        return layer(features.float())


def _reduced(network: Network) -> Network:
    reduced = with_convolutions_in(network, torch.bfloat16)
    use_quick_layers(reduced)
    convolutions = 0
    for name, exact in network.backbone.named_modules():
        if isinstance(exact, nn.Conv2d):
            convolutions += 1
            is_small = exact.weight[0].numel() <= _LARGEST_EXACT_FILTER
            if convolutions > _EXACT_CONVOLUTIONS or not is_small:
                break
        if type(exact) in (nn.Conv2d, nn.PReLU):
            reduced.backbone.get_submodule(name).forward = partial(_in_float32, exact)
    return reduced


class Bfloat16Runner(Runner):
    """Checks its first faces against `exact`, and hands over to that if they differ."""

    def __init__(self, exact: Runner, folded: FoldedRunner) -> None:
        self._exact = exact
        self.by_stage = exact.by_stage  # type: ignore[method-assign]
        self._network = _reduced(folded.network)
        self._left_to_check, self._has_failed = _FACES_TO_CHECK, False
        self.input_size, self.sides = exact.input_size, exact.sides
        self.embedding_size, self.has_segmentation = exact.embedding_size, exact.has_segmentation
        self.batch_size, self.model_input = folded.batch_size, exact.model_input

    @property
    def space(self) -> str:
        return self._exact.space

    def run(self, faces: np.ndarray, with_mask: bool) -> tuple[np.ndarray, np.ndarray | None]:
        try:
            if self._left_to_check > 0 and not self._has_failed:
                self._check(faces[: self._left_to_check])
            if not self._has_failed:
                return to_arrays(*self._forward(faces, with_mask))
        except RuntimeError as error:
            self._give_up(str(error).splitlines()[0])
        return self._exact.run(faces, with_mask)

    def _forward(self, faces: np.ndarray, with_mask: bool) -> Results:
        with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
            return forward(self._network, torch.from_numpy(faces), with_mask)

    def _check(self, faces: np.ndarray) -> None:
        # A covered face loses several times as much as a bare one, and may come later.
        block, rng = masks.occluder("block", share=0.3), np.random.default_rng(0)
        both = np.stack([*faces, *(block(face, rng)[0] for face in faces)])
        expected = torch.from_numpy(self._exact.run(both, with_mask=False)[0])
        cosine = F.cosine_similarity(self._forward(both, with_mask=False)[0], expected).min()
        if not cosine >= LEAST_COSINE_TO_FLOAT32:
            self._give_up(f"its cosine to float32 is {cosine:.5f}")
        self._left_to_check -= len(faces)

    def _give_up(self, reason: str) -> None:
        logger.warning("Running in float32, since bfloat16 fails this model: %s.", reason)
        self._has_failed = True
