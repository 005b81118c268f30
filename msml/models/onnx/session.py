"""An ONNX recogniser in onnxruntime: what it takes, what it gives, and running it."""

import copy
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

import cv2
import numpy as np

from msml.errors import MSMLError
from msml.models.files.facts import (
    FORMAT_KEY,
    FORMAT_VERSION,
    SPACE_KEY,
    Interface,
    hash_arrays,
    space_of,
)
from msml.models.files.model_input import ModelInput, overrule, parse_declaration, read_declaration
from msml.models.onnx.graph import constants_of, inner_weights, read_graph
from msml.models.onnx.ports import (
    NoRecognizerError,
    choose_embedding,
    geometry_of,
    read_port,
    scales_pixels,
)
from msml.models.onnx.runtime import (
    callers_for,
    loop_over_faces,
    open_session,
    replace_prelus,
    split_off_weights,
)

logger = logging.getLogger(__name__)

MASKING_KEY = "masking_stages"
MASK_OUTPUT = "covered"
INNER_MASK_KEY = "covered_tensor"
"""Names the mask inside a file whose outputs must stay those of its original."""

# Of a probability, or of an embedding's largest number. Float32 noise is a tenth of this.
_TUNING_TOLERANCE = 1e-4
_IMAGES_THAT_REPAY_TUNING = 500
_KEEP_VALUES = {"Identity", "Cast", "Clip", "Reshape", "Flatten", "Squeeze", "Unsqueeze"}

Role = Literal["embedding", "length", "mask", None]


class OnnxFile:
    """A recogniser's graph in onnxruntime, whatever its batch size, layout, type and scaling."""

    graph: Any
    """The mended ONNX model. Copy it before any change."""
    model_input: ModelInput
    """What it is fed. `stated_input` is what the file itself says, or leaves to be assumed."""
    interface: Interface
    space: str
    callers: int
    """How many threads have to call `run` at once to use all the cores."""

    def __init__(
        self, file: Path, *, model_input: str | None = None, images: int | None = None
    ) -> None:
        """`images` is how many images are about to be embedded, if that is known.

        A few would not repay the second session that `tuned` opens. For them, the first session
        has its PRelus replaced, and `tuned` does nothing.
        """
        self._few_faces = images is not None and images < _IMAGES_THAT_REPAY_TUNING
        self.callers = callers_for(images)
        declaration = parse_declaration(model_input)
        model, constants = read_graph(file)
        self.file, self.graph = file, model
        self.metadata: dict[str, str] = {each.key: each.value for each in model.metadata_props}
        is_ours = FORMAT_KEY in self.metadata
        if is_ours and self.metadata[FORMAT_KEY] != FORMAT_VERSION:
            raise MSMLError("it was exported in a newer format than this MSML reads. Upgrade MSML.")
        self._outputs = [read_port(output) for output in model.graph.output]
        names = [output.name for output in self._outputs]
        mask = (
            MASK_OUTPUT if is_ours and MASK_OUTPUT in names else self.metadata.get(INNER_MASK_KEY)
        )
        # Another tool may since have renamed or removed an inner mask.
        self._mask = (
            mask if mask and any(mask in node.output for node in model.graph.node) else None
        )
        self.has_mask, self.loops_over_faces = self._mask is not None, False
        self._session = self._open(constants, self._few_faces)
        if len(model.graph.input) != 1:
            raise NoRecognizerError(f"it has {len(model.graph.input)} inputs, and not one")
        self._port = read_port(model.graph.input[0])

        in_file = read_declaration(self.metadata, declaration)
        self._fixed_batch, geometry = geometry_of(self._port, in_file | declaration)
        stated = ModelInput(**geometry)
        if self._port.type == "uint8" or (not is_ours and scales_pixels(model, constants)):
            stated = stated.declared({"scaling": "raw"}, "graph")
        self.stated_input = stated.as_in(self.metadata, in_file | geometry)

        lengths, side = self._row_lengths(names), stated.height
        if is_ours:
            self._embedding = max(lengths, key=lengths.__getitem__)
        else:
            self._embedding = choose_embedding(model, constants, lengths, side)
        self.embedding_size = lengths[self._embedding]
        weights = (
            array for array in (*constants.values(), *inner_weights(model)) if array.dtype != object
        )
        self._origin = self.metadata.get(SPACE_KEY) or hash_arrays(weights)
        self.stated_space = self.metadata.get(SPACE_KEY) or space_of(
            self._origin, self.stated_input
        )
        self._set_input(overrule(self.stated_input, declaration, file))

    def _open(self, constants: dict[str, np.ndarray], few_faces: bool) -> Any:
        with _exposed(self.graph, self._mask):
            model, weights = split_off_weights(self.graph, constants)
        if few_faces and replace_prelus(model, constants):
            with suppress(MSMLError):
                return self._on_cpu(model, weights=weights, few_faces=True)
            return self._open(constants, few_faces=False)
        return self._on_cpu(model, weights=weights, few_faces=few_faces)

    def _on_cpu(self, model: Any, **options: Any) -> Any:
        return open_session(model, threads=1 if self.callers > 1 else None, **options)

    def fed(self, model_input: ModelInput) -> "OnnxFile":
        """The same session, fed other pixels."""
        other = copy.copy(self)
        other._set_input(model_input)
        return other

    def _set_input(self, fed: ModelInput) -> None:
        if self._port.type == "uint8" and not fed.has_pixels_of(fed.declared({"scaling": "raw"})):
            raise MSMLError(
                f"its input is uint8, which cannot hold '{fed.pixels}' pixels. "
                "Declare it with --model-input raw."
            )
        is_as_stated = fed.has_pixels_of(self.stated_input)
        self.model_input = fed
        self.space = self.stated_space if is_as_stated else space_of(self._origin, fed)
        self.interface = Interface(
            input=self._port, outputs=self._outputs, embedding=self._embedding, model_input=fed
        )

    def run(self, faces: np.ndarray, with_mask: bool = False) -> list[np.ndarray]:
        """uint8 RGB faces (N, side, side, 3) to float32 embeddings and, if asked, masks."""
        names = [self._embedding, *([self._mask] if with_mask and self._mask else [])]
        try:
            batches = self._run_batches(self.model_input.feed(faces), names)
        except Exception as error:  # onnxruntime's errors share no narrower base.
            raise MSMLError(f"onnxruntime fails on these faces: {error!s:.300}") from error
        results = [np.concatenate(parts, dtype=np.float32) for parts in zip(*batches, strict=True)]
        results[0] = results[0].reshape(-1, self.embedding_size)
        if with_mask:
            results[1] = self._on_the_square_face(results[1])
        return [result[: len(faces)] for result in results]

    def on_gpu(self, number: int, exact: bool) -> "OnnxFile":
        """The same in a session on that GPU, or an error that says why there can be none."""
        other = copy.copy(self)
        with _exposed(self.graph, self._mask):
            other._session, other.callers = open_session(self.graph, number, exact), 1
        other.run(noise_faces(2, self.model_input.height))  # cuDNN is loaded only now.
        return other

    def tuned(self) -> "OnnxFile":
        """The same in a form that is faster on a CPU, if there is one that gives its results."""
        if self._few_faces:
            return self
        with _exposed(self.graph, self._mask):
            model = copy.deepcopy(self.graph)
        fed, outputs = self.model_input, [self._embedding, *filter(None, [self._mask])]
        faces, other = noise_faces(2, fed.height), copy.copy(self)
        changed = replace_prelus(model, constants_of(model))
        shape = list(fed.feed(faces).shape[1:])
        if self._fixed_batch == 1 and loop_over_faces(model, shape, outputs):
            other._fixed_batch, other.loops_over_faces = None, True
        elif not changed:
            return self
        try:
            other._session = self._on_cpu(model)
            results = [each.run(faces, self.has_mask) for each in (other, self)]
            for found, wanted in zip(*results, strict=True):
                limit = _TUNING_TOLERANCE * (np.abs(wanted).max() if wanted.ndim == 2 else 1)
                if not np.abs(found - wanted).max() <= limit:
                    raise MSMLError("a faster form gives other results.")
        except (MSMLError, ValueError) as error:
            logger.debug("%s runs as it is written: %s", self.file, error)
            return self
        return other

    def _on_the_square_face(self, masks: np.ndarray) -> np.ndarray:
        """Masks as (N, side, side). Columns that a narrow model does not see count as visible."""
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

    def _row_lengths(self, names: list[str]) -> dict[str, int]:
        """The length of each output that has one row for each face."""
        side = self.stated_input.height
        # Some files declare a free batch axis over a graph that was traced for one face.
        for batch in [self._fixed_batch] if self._fixed_batch else [None, 1]:
            self._fixed_batch, count = batch, batch or 2
            images = self.stated_input.feed(np.zeros((count, side, side, 3), np.uint8))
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


@contextmanager
def _exposed(model: Any, tensor: str | None) -> Iterator[None]:
    """For the time being, make an inner tensor an output."""
    outputs = model.graph.output
    count = len(outputs)
    if tensor and all(output.name != tensor for output in outputs):
        outputs.add(name=tensor)
    try:
        yield
    finally:
        del outputs[count:]


def output_roles(file: OnnxFile) -> dict[str, Role]:
    """What each output holds, by name and in order. None is one that only this graph can give."""
    makers = {name: node for node in file.graph.graph.node for name in node.output}

    def role_of(name: str) -> Role:
        if name == file.interface.embedding:
            return "embedding"
        if name == MASK_OUTPUT and file.has_mask:
            return "mask"
        node = makers.get(name)
        while node is not None and node.op_type in _KEEP_VALUES:
            node = makers.get(node.input[0])
        return "length" if node is not None and node.op_type in ("ReduceL2", "Sqrt") else None

    return {port.name: role_of(port.name) for port in file.interface.outputs}


def noise_faces(count: int, side: int) -> np.ndarray:
    """Fixed noise as uint8 faces (count, side, side, 3), on which to compare two networks."""
    rng = np.random.default_rng(0)
    coarse = rng.integers(0, 224, (count, 8, 8, 3), dtype=np.uint8)
    smooth = np.stack([cv2.resize(face, (side, side)) for face in coarse])
    return smooth + rng.integers(0, 32, smooth.shape, dtype=np.uint8)
