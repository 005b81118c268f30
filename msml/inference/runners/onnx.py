"""Running an ONNX recogniser in onnxruntime."""

import copy
import logging

import numpy as np

from msml.errors import MSMLError
from msml.inference.runners.base import Runner, choose_batch_size
from msml.models.onnx.runtime import has_cuda
from msml.models.onnx.session import OnnxFile
from msml.plugins import needs_full_install

logger = logging.getLogger(__name__)

_FACES_IN_A_LOOP = 32


class OnnxRunner(Runner):
    """Runs a graph on a GPU, or in its fastest form on the CPU.

    Unless it `insists` on its device, the CPU stands in for a GPU that does not start.
    """

    def __init__(self, file: OnnxFile, device: str, exact: bool, insists: bool) -> None:
        on_gpu = _on_gpu(file, device, exact, insists)
        self.is_on_cpu = on_gpu is None
        self._file = copy.copy(on_gpu or file.tuned())
        self._file.graph = None  # The session has its own weights.
        self.model_input = file.model_input
        self.input_size = file.model_input.height
        self.embedding_size = file.embedding_size
        self.has_segmentation = file.has_mask
        self.callers = self._file.callers
        self.sides = (self.input_size,)
        self.batch_size = choose_batch_size(self.is_on_cpu, self.input_size)
        if self._file.loops_over_faces:
            self.batch_size = _FACES_IN_A_LOOP

    @property
    def space(self) -> str:
        return self._file.space

    def run(self, faces: np.ndarray, with_mask: bool) -> tuple[np.ndarray, np.ndarray | None]:
        results = self._file.run(faces, with_mask)
        return results[0], results[1] if with_mask else None


def _on_gpu(file: OnnxFile, device: str, exact: bool, insists: bool) -> OnnxFile | None:
    kind, _, number = device.partition(":")
    if device == "cpu" or (device == "auto" and not has_cuda()):
        return None
    if device != "auto" and not (kind == "cuda" and (number or "0").isdecimal()):
        raise MSMLError(
            f"There is no device '{device}' for an ONNX file. Choose from: cpu, cuda, cuda:N."
        )
    if has_cuda():
        try:
            return file.on_gpu(int(number or 0), exact)
        except MSMLError as error:
            name = "the GPU" if device == "auto" else f"'{device}'"
            fault = f"onnxruntime cannot use {name} here ({error}). Check its CUDA and cuDNN"
            if insists:
                raise MSMLError(f"{fault}, or choose cpu.") from None
            logger.warning("%s. %s runs on the CPU.", fault, file.file)
            return None
    with needs_full_install(f"Without onnxruntime-gpu, the device '{device}'"):
        from msml.inference.runners.pytorch import choose_device

    choose_device(device)
    logger.warning("An ONNX file runs on the CPU: the GPU needs onnxruntime-gpu.")
    return None
