"""Hardening around a graph: a re-aligner goes in front, and the original's nodes stay untouched."""

import logging
from collections.abc import Sequence

import numpy as np
import torch

from msml.errors import MSMLError
from msml.images import resize
from msml.inference.exporting.around import write_around
from msml.models.hardening.realigner import Realigner, raw_pixels
from msml.training.hardening import judging
from msml.training.hardening.judge import Judge, Judgement
from msml.training.hardening.realigning import Realign
from msml.training.opening import open_init
from msml.training.storage.checkpoints import Progress
from msml.training.tasks.base import Setup

logger = logging.getLogger(__name__)

HARDENED_GRAPH = "hardened.onnx"


class HardenAround(Realign):
    """It needs no gradient through the recogniser, so any graph that onnxruntime runs will do."""

    name = "harden around"

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        original = open_init(self.config) if setup.start is None else setup.start.opened
        if original is None or original.onnx is None:
            raise MSMLError(f"Hardening around a graph needs an ONNX file, not {self.config.init}.")
        self._original = original

    def conclude(self, progress: Progress, finished: bool) -> None:
        if not finished:
            logger.warning("This trial stopped before its end. Resume to finish.")
            return
        progress.threshold = self._original.facts.threshold
        own = self._judge_and_write(progress) if self.processes.writes else None
        judging.report(self, self.processes.gather(own)[0], progress)

    def _judge_and_write(self, progress: Progress) -> Judgement:
        original = judging.original_recognizer(self._original, self.setup)
        side = self._original.facts.model_input.height
        realigner = Realigner(raw_pixels(side)).requires_grad_(False)
        realigner.load_state_dict(self.realigner.state_dict())

        def embed(faces: Sequence[np.ndarray]) -> np.ndarray:
            images = torch.from_numpy(np.stack([resize(face, side) for face in faces]))
            placed = [
                realigner(some.float()).images for some in images.permute(0, 3, 1, 2).split(64)
            ]
            return original.embed(
                torch.cat(placed).permute(0, 2, 3, 1).clamp(0, 255).round().byte().numpy()
            )

        faces = [resize(face, side) for face in self.setup.sources.held_out]
        real = judging.read_real_photos(self.config, realigner)
        judge = Judge(original.embed, embed, realigner, has_repairs=False)
        judgement, path = judge.judge(faces, progress.threshold, real), self.setup.folder.path
        (path / HARDENED_GRAPH).unlink(missing_ok=True)
        if not judgement.faults:
            write_around(path / HARDENED_GRAPH, self._original, realigner.state_dict())
        return judgement
