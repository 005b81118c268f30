"""An ONNX recogniser under onnxruntime, and what its input expects."""

import logging
import re
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch

from msml.errors import MSMLError
from msml.models.files.interface import Interface, Port
from msml.models.files.model_input import (
    LARGEST_SIDE,
    Declaration,
    ModelInput,
    overrule,
    parse_declaration,
    read_declaration,
)
from msml.models.files.probing import probe_faces
from msml.models.onnx.graph import read_graph, read_port, scales_pixels
from msml.models.onnx.tuning import loop_over_faces, replace_prelus
from msml.models.spaces import hash_arrays, space_of
from msml.models.weights import check_threshold
from msml.plugins import require_extra

logger = logging.getLogger(__name__)

FORMAT_KEY, FORMAT_VERSION = "msml_format", "1"
THRESHOLD_KEY = "cosine_threshold"
MASKING_KEY = "masking_stages"
SPACE_KEY = "embedding_space"
MASK_OUTPUT = "covered"
INNER_MASK_KEY = "covered_tensor"
"""Names the mask inside a drop-in file, whose outputs must stay those of its original."""

_INPUT_TYPES = ("float32", "float16", "float64", "uint8")
_LARGEST_FIXED_BATCH = 1024
_FATAL_ONLY = 4
# Of a probability, or of an embedding's largest number. Float32 noise is a tenth of this.
_TUNING_TOLERANCE = 1e-4
# InsightFace's age and gender model gives 3 numbers, from a side of 96.
_MOST_ATTRIBUTES, _SMALLEST_LANDMARK_SIDE = 3, 96
# The coordinates of 68, 98 and 106 points in a plane, and of 468 and 1,103 in space.
_LANDMARK_LENGTHS = (136, 196, 212, 1404, 3309)


class NoRecognizerError(MSMLError):
    """A sound ONNX file that does another job."""

    def __init__(self, reason: str) -> None:
        super().__init__(
            f"it is no face recogniser: {reason}. For an InsightFace pack, give its folder, and "
            "the recognition model is chosen."
        )


class OnnxFile:
    """Hides how recognisers differ: in batch size, layout, number type and pixel scaling."""

    def __init__(
        self, file: Path, device: torch.device | None = None, model_input: str | None = None
    ) -> None:
        declaration = parse_declaration(model_input)
        model, constants = read_graph(file)
        self.metadata: dict[str, str] = {each.key: each.value for each in model.metadata_props}
        self._is_ours = FORMAT_KEY in self.metadata
        if self._is_ours and self.metadata[FORMAT_KEY] != FORMAT_VERSION:
            raise MSMLError("it was exported in a newer format than this MSML reads. Upgrade MSML.")
        self.threshold = check_threshold(self.metadata.get(THRESHOLD_KEY))
        outputs = [read_port(output) for output in model.graph.output]
        is_output = self._is_ours and MASK_OUTPUT in [output.name for output in outputs]
        self._mask = MASK_OUTPUT if is_output else _expose(model, self.metadata.get(INNER_MASK_KEY))
        self.has_mask, self.loops_over_faces = self._mask is not None, False
        self._file, self._session = file, open_session(model, device)
        if len(model.graph.input) != 1:
            raise NoRecognizerError(f"it has {len(model.graph.input)} inputs, and not one")
        self._port = read_port(model.graph.input[0])

        in_file = read_declaration(self.metadata, declaration)
        self._fixed_batch, geometry = _geometry(self._port, in_file | declaration)
        stated = ModelInput(**geometry)
        if self._port.type == "uint8" or (not self._is_ours and scales_pixels(model, constants)):
            stated = stated.declared({"scaling": "raw"}, "graph")
        stated = stated.declared(in_file | geometry, "metadata")
        self.model_input = overrule(stated, declaration, file)

        raw = self.model_input.declared({"scaling": "raw"})
        if self._port.type == "uint8" and not self.model_input.has_pixels_of(raw):
            raise MSMLError(
                f"its input is uint8, which cannot hold '{self.model_input.pixels}' pixels. "
                "Declare it with --model-input raw."
            )

        self._embedding, self.embedding_size = self._find_embedding(outputs)
        self.interface = Interface(
            input=self._port,
            outputs=outputs,
            embedding=self._embedding,
            model_input=self.model_input,
        )
        saved = self.metadata.get(SPACE_KEY)
        if saved and self.model_input.has_pixels_of(stated):
            self.space = saved
        else:
            weights = (array for array in constants.values() if array.dtype != object)
            self.space = space_of(saved or hash_arrays(weights), self.model_input)

    def run(
        self, faces: np.ndarray, with_mask: bool = False, model_input: ModelInput | None = None
    ) -> list[np.ndarray]:
        """uint8 RGB faces (N, side, side, 3) to float32 embeddings and, if asked, masks.

        `model_input` tries another scaling than the file's.
        """
        names = [self._embedding, *([self._mask] if with_mask and self._mask else [])]
        try:
            batches = self._run_batches((model_input or self.model_input).feed(faces), names)
        except Exception as error:  # onnxruntime's errors share no narrower base.
            raise MSMLError(f"onnxruntime fails on these faces: {error!s:.300}") from error
        results = [np.concatenate(parts, dtype=np.float32) for parts in zip(*batches, strict=True)]
        results[0] = results[0].reshape(-1, self.embedding_size)
        if with_mask:
            results[1] = self._on_the_square_face(results[1])
        return [result[: len(faces)] for result in results]

    def tune(self) -> None:
        """On a CPU, go on with a faster form of the graph, if that gives the same results."""
        if self._session.get_providers() != ["CPUExecutionProvider"]:
            return
        model, constants = read_graph(self._file)
        fed, outputs = self.model_input, [self._embedding, *filter(None, [self._mask])]
        faces = probe_faces(2, fed.height)
        _expose(model, self._mask)
        changed = replace_prelus(model, constants)
        del constants
        shape = list(fed.feed(faces).shape[1:])
        loops = self._fixed_batch == 1 and loop_over_faces(model, shape, outputs)
        if not (changed or loops):
            return
        expected, plain = self.run(faces, self.has_mask), (self._session, self._fixed_batch)
        try:
            self._session = open_session(model)
            self._fixed_batch = None if loops else self._fixed_batch
            for found, wanted in zip(self.run(faces, self.has_mask), expected, strict=True):
                limit = _TUNING_TOLERANCE * (np.abs(wanted).max() if wanted.ndim == 2 else 1)
                if not np.abs(found - wanted).max() <= limit:
                    raise MSMLError("a faster form gives other results.")
        except (MSMLError, ValueError) as error:
            logger.debug("%s runs as it is written: %s", self._file, error)
            self._session, self._fixed_batch = plain
        else:
            self.loops_over_faces = loops

    def _on_the_square_face(self, masks: np.ndarray) -> np.ndarray:
        height, width = self.model_input.height, self.model_input.width
        maps = masks.reshape(len(masks), *masks.shape[-2:])
        if maps.shape[1:] != (height, width):
            maps = np.stack([cv2.resize(each, (width, height)) for each in maps])
        spare = height - width
        return np.pad(maps, [(0, 0), (0, 0), (spare // 2, spare - spare // 2)])

    def _run_batches(self, images: np.ndarray, names: list[str]) -> list[list[np.ndarray]]:
        step = self._fixed_batch or len(images)
        if len(images) % step:
            images = np.pad(images, [(0, -len(images) % step), (0, 0), (0, 0), (0, 0)], "edge")
        images = images.astype(self._port.type, copy=False)
        return [
            self._session.run(names, {self._port.name: images[start : start + step]})
            for start in range(0, len(images), step)
        ]

    def _find_embedding(self, outputs: list[Port]) -> tuple[str, int]:
        """The name and length of the output that is an embedding."""
        lengths, side = self._row_lengths([each.name for each in outputs]), self.model_input.height
        found = [
            name for name, n in lengths.items() if n > (1 if self._is_ours else _MOST_ATTRIBUTES)
        ]
        if not found:
            raise NoRecognizerError(
                f"it gives at most {max(lengths.values())} numbers for a face, as an age or "
                "quality model does"
            )
        if len(found) > 1:
            found = [name for name in found if re.search("emb|feat", name, re.IGNORECASE)]
        if len(found) != 1:
            raise NoRecognizerError(
                f"none of its {len(outputs)} outputs is clearly the embedding. If one is, name "
                "it 'embedding'"
            )
        length = lengths[found[0]]
        if not self._is_ours and side >= _SMALLEST_LANDMARK_SIDE and length in _LANDMARK_LENGTHS:
            raise NoRecognizerError(f"it gives {length} numbers, as a landmark model does")
        return found[0], length

    def _row_lengths(self, names: list[str]) -> dict[str, int]:
        """The length of each output that has one row for each face."""
        side = self.model_input.height
        # Some files declare a free batch axis over a graph that was traced for one face.
        for batch in [self._fixed_batch] if self._fixed_batch else [None, 1]:
            self._fixed_batch, count = batch, batch or 2
            images = self.model_input.feed(np.zeros((count, side, side, 3), np.uint8))
            try:
                shapes = [np.shape(result) for result in self._run_batches(images, names)[0]]
            except Exception as error:  # onnxruntime's errors share no narrower base.
                failure = f"it does not run on {side}-pixel faces ({error!s:.300})"
                continue
            if rows := {
                name: max(shape[1:])
                for name, shape in zip(names, shapes, strict=True)
                if shape[:1] == (count,) and 1 < len(shape) <= shape[1:].count(1) + 2
            }:
                return rows
            failure = f"it gives {str(shapes)[1:-1]:.80} for {count} faces, not a row each"
        raise NoRecognizerError(failure)


def _expose(model: Any, tensor: str | None) -> str | None:
    """Make an inner tensor an output, unless another tool has since renamed or removed it."""
    if not tensor or not any(tensor in node.output for node in model.graph.node):
        return None
    if all(output.name != tensor for output in model.graph.output):
        model.graph.output.add(name=tensor)
    return tensor


def open_session(model: Any, device: torch.device | None = None) -> Any:
    runtime = require_extra("onnxruntime", "onnx")
    options = runtime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    # Unlike PyTorch, onnxruntime would ignore OMP_NUM_THREADS.
    options.intra_op_num_threads = torch.get_num_threads()
    if not any(node.op_type == "QuantizeLinear" for node in model.graph.node):
        # Only weights are quantised: turn them to floats once, and not at every call.
        options.add_session_config_entry("session.disable_quant_qdq", "1")
    providers: list[Any] = ["CPUExecutionProvider"]
    if device is not None and device.type == "cuda":
        if "CUDAExecutionProvider" in runtime.get_available_providers():
            providers.insert(0, ("CUDAExecutionProvider", {"device_id": device.index or 0}))
        else:
            logger.warning("An ONNX file runs on the CPU: the GPU needs onnxruntime-gpu.")
    try:
        content = model.SerializeToString()
        return runtime.InferenceSession(content, options, providers, enable_fallback=False)
    except Exception as error:  # onnxruntime's errors share no narrower base.
        raise MSMLError(
            f"it is damaged, or onnxruntime cannot run it: {str(error).strip():.300}"
        ) from None


def _geometry(port: Port, declared: Declaration) -> tuple[int | None, Declaration]:
    """The fixed batch size, if any, and the layout and size. Free axes are as `declared`."""
    shape = [size if isinstance(size, int) else None for size in port.shape or [None] * 4]
    if len(shape) == 4 and port.type in _INPUT_TYPES:
        is_last = shape[3] == 3 and shape[1] != 3
        layout = declared.get("layout", "NHWC" if is_last else "NCHW")
        batch, channels, height, width = (
            shape if layout == "NCHW" else [shape[axis] for axis in (0, 3, 1, 2)]
        )
        height = height or declared.get("height") or max(width or 0, 112)
        width = width or declared.get("width") or height
        geometry = {"layout": layout, "height": height, "width": width}
        if channels not in (3, None) and "layout" in declared:
            raise MSMLError(f"its input is {port.shape}, which is not colour faces as {layout}.")
        if any(declared.get(key, value) != value for key, value in geometry.items()):
            raise MSMLError(f"its input is fixed at {height}x{width}, and not as declared.")
        is_sane = width <= height <= LARGEST_SIDE and (batch or 1) <= _LARGEST_FIXED_BATCH
        if channels in (3, None) and is_sane:
            return batch, geometry
    raise NoRecognizerError(
        f"its input is {port.type} {port.shape}, and a recogniser's is upright or square RGB "
        "faces, [N, 3, height, width] or [N, height, width, 3]"
    )
