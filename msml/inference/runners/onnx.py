"""Running an ONNX recogniser in onnxruntime."""

from pathlib import Path

import numpy as np
import torch

from msml.inference.runners.base import Runner, choose_batch_size
from msml.models.files.calibration import calibration_from_metadata
from msml.models.loading import open_onnx

_FACES_IN_A_LOOP = 32


class OnnxRunner(Runner):
    def __init__(self, file: Path, device: torch.device, model_input: str | None = None) -> None:
        self._file = open_onnx(file, device, model_input)
        self._file.tune()
        self.model_input = self._file.model_input
        self.threshold = self._file.threshold
        self.calibration = calibration_from_metadata(self._file.metadata)
        self.input_size = self.model_input.height
        self.embedding_size = self._file.embedding_size
        self.has_segmentation = self._file.has_mask
        self.sides = (self.input_size,)
        self.batch_size = choose_batch_size(device, self.input_size)
        if self._file.loops_over_faces:
            self.batch_size = _FACES_IN_A_LOOP

    @property
    def space(self) -> str:
        return self._file.space

    def run(self, faces: np.ndarray, with_mask: bool) -> tuple[np.ndarray, np.ndarray | None]:
        results = self._file.run(faces, with_mask)
        return results[0], results[1] if with_mask else None
