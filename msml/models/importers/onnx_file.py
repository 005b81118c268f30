"""An ONNX recogniser under onnxruntime, and what its input expects."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
import torch

from msml.errors import MSMLError
from msml.models.preprocessing import InputSpec
from msml.models.weights import check_threshold
from msml.plugins import require_extra

logger = logging.getLogger(__name__)

FORMAT_KEY, FORMAT_VERSION = "msml_format", "1"
THRESHOLD_KEY = "cosine_threshold"
MASKING_KEY = "masking_stages"
MASK_OUTPUT = "covered"

_INPUT_TYPES = {
    "tensor(float)": np.float32,
    "tensor(float16)": np.float16,
    "tensor(double)": np.float64,
    "tensor(uint8)": np.uint8,
}
_LARGEST_SIDE = _LARGEST_FIXED_BATCH = 1024
_FATAL_ONLY = 4


class OnnxFile:
    """Hides how recognisers differ: in batch size, number type and who scales the pixels."""

    def __init__(self, file: Path, device: torch.device | None = None) -> None:
        self._session = _open_session(file, device)
        self.metadata: dict[str, str] = self._session.get_modelmeta().custom_metadata_map
        is_ours = FORMAT_KEY in self.metadata
        if is_ours and self.metadata[FORMAT_KEY] != FORMAT_VERSION:
            raise MSMLError("it was exported in a newer format than this MSML reads. Upgrade MSML.")
        self.threshold = check_threshold(self.metadata.get(THRESHOLD_KEY))
        inputs, outputs = self._session.get_inputs(), self._session.get_outputs()
        self._outputs = [output.name for output in outputs]
        self.has_mask = is_ours and MASK_OUTPUT in self._outputs
        if len(inputs) != 1 or len(outputs) != 1 + self.has_mask:
            raise MSMLError(
                f"it has {len(inputs)} inputs and {len(outputs)} outputs, and a recogniser has "
                "one of each. In an InsightFace pack, choose the recognition model."
            )
        self.input_name = inputs[0].name
        self._fixed_batch, side = _batch_and_side(inputs[0])
        self._type = _INPUT_TYPES[inputs[0].type]
        is_raw = self._type is np.uint8 or (not is_ours and _scales_pixels(file, self.input_name))
        self.input = InputSpec(side, (0.0,) * 3, (1.0,) * 3) if is_raw else InputSpec(side)
        self.embedding_size = self._probe()

    def run(self, faces: np.ndarray, with_mask: bool = False) -> list[np.ndarray]:
        """uint8 RGB faces (N, side, side, 3) to float32 embeddings and, if asked, masks."""
        images = faces.transpose(0, 3, 1, 2).astype(np.float32, order="C")
        images -= self.input.mean[0]
        images /= self.input.std[0]
        step = self._fixed_batch or len(images)
        if len(images) % step:
            images = np.pad(images, [(0, -len(images) % step), (0, 0), (0, 0), (0, 0)], "edge")
        names = self._outputs[: 1 + with_mask]
        batches = [
            self._session.run(names, {self.input_name: batch.astype(self._type, copy=False)})
            for batch in np.split(images, len(images) // step)
        ]
        results = [np.concatenate(parts, dtype=np.float32) for parts in zip(*batches, strict=True)]
        if len(results[0]) != len(images) or results[0].shape[2:] not in ((), (1, 1)):
            raise MSMLError(f"it gives {results[0].shape} for {len(images)} faces, not a row each")
        results[0] = results[0].reshape(len(images), -1)
        return [result[: len(faces)] for result in results]

    def _probe(self) -> int:
        faces = np.zeros((2, self.input.size, self.input.size, 3), np.uint8)
        # Some files declare a free batch axis over a graph that was traced for one face.
        for batch in [self._fixed_batch] if self._fixed_batch else [None, 1]:
            self._fixed_batch = batch
            try:
                return self.run(faces)[0].shape[1]
            except Exception as error:  # onnxruntime's errors share no narrower base.
                failure = error
        raise MSMLError(f"it does not run as a face recogniser: {failure!s:.300}.")


def _open_session(file: Path, device: torch.device | None) -> Any:
    runtime = require_extra("onnxruntime", "onnx")
    options = runtime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    # Unlike PyTorch, onnxruntime would ignore OMP_NUM_THREADS.
    options.intra_op_num_threads = torch.get_num_threads()
    providers: list[Any] = ["CPUExecutionProvider"]
    if device is not None and device.type == "cuda":
        if "CUDAExecutionProvider" in runtime.get_available_providers():
            providers.insert(0, ("CUDAExecutionProvider", {"device_id": device.index or 0}))
        else:
            logger.warning("%s runs on the CPU: the GPU needs onnxruntime-gpu.", file)
    try:
        return runtime.InferenceSession(str(file), options, providers, enable_fallback=False)
    except Exception as error:  # onnxruntime's errors share no narrower base.
        raise MSMLError(
            f"it is damaged, or onnxruntime cannot run it: {str(error).strip():.300}"
        ) from None


def _batch_and_side(declared: Any) -> tuple[int | None, int]:
    shape = [size if isinstance(size, int) and size > 0 else None for size in declared.shape]
    if len(shape) == 4 and declared.type in _INPUT_TYPES:
        batch, channels, height, width = shape
        side = height or 112
        is_sane = side <= _LARGEST_SIDE and (batch or 1) <= _LARGEST_FIXED_BATCH
        if channels in (3, None) and height == width and is_sane:
            return batch, side
    raise MSMLError(
        f"its input is {declared.type} {declared.shape}, and a recogniser's is square RGB faces, "
        "[N, 3, side, side]. Export it again in that layout."
    )


def read_graph(file: Path) -> tuple[Any, dict[str, np.ndarray]]:
    """The ONNX model, and its constants by name."""
    onnx = require_extra("onnx", "onnx")
    try:
        model = onnx.load(file, format="protobuf")
        tensors = {tensor.name: tensor for tensor in model.graph.initializer}
        for node in model.graph.node:
            if node.op_type == "Constant" and node.attribute[0].name == "value":
                tensors[node.output[0]] = node.attribute[0].t
        return model, {name: onnx.numpy_helper.to_array(each) for name, each in tensors.items()}
    except Exception as error:  # protobuf and onnx raise many types.
        raise MSMLError(f"it is damaged ({error!s:.200}). Copy it again.") from None


def _scales_pixels(file: Path, name: str) -> bool:
    """Whether the graph starts with arithmetic that only makes sense on pixels of 0 to 255."""
    model, constants = read_graph(file)
    gain = 1.0
    for node in model.graph.node:
        if name not in node.input or node.op_type == "Shape":
            continue
        sizes = [float(np.abs(constants[each]).mean()) for each in node.input if each in constants]
        if node.op_type in ("Add", "Sub") and sizes:
            if sizes[0] > 10 * gain:
                return True
        elif node.op_type in ("Mul", "Div") and sizes and sizes[0]:
            gain *= sizes[0] if node.op_type == "Mul" else 1 / sizes[0]
        elif node.op_type == "BatchNormalization" and len(sizes) == 4:
            return sizes[2] > 10 * gain
        elif node.op_type not in ("Cast", "Identity", "Resize"):
            break
        name = node.output[0]
    return gain < 0.05
