"""An ONNX recogniser under onnxruntime, and what its input expects."""

import copy
import logging
import platform
from collections import Counter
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
from msml.models.onnx.graph import (
    NodeWriter,
    constants_of,
    inner_weights,
    inputs_of,
    make_port,
    nodes_behind,
    read_graph,
    types,
)
from msml.models.onnx.ports import (
    NoRecognizerError,
    choose_embedding,
    geometry_of,
    read_port,
    scales_pixels,
)
from msml.models.onnx.runtime import callers_for, open_session, split_off_weights

# Stand-in faces, for checking that two forms of a network agree.


def probe_faces(count: int, side: int) -> np.ndarray:
    """uint8 RGB (count, side, side, 3): smooth patches under fine noise, always the same."""
    rng = np.random.default_rng(0)
    coarse = rng.integers(0, 224, (count, 8, 8, 3), dtype=np.uint8)
    smooth = np.stack([cv2.resize(face, (side, side)) for face in coarse])
    return smooth + rng.integers(0, 32, smooth.shape, dtype=np.uint8)


# Rewriting a graph, in memory, into the same function in a form that onnxruntime runs faster.

# onnxruntime keeps maps in blocks of channels only on x86, and only for such widths.
_MACHINES_WITH_BLOCKS = ("x86_64", "amd64")
_CHANNELS_DIVIDE_BY = 4
_FIRST_OPSET_WITH_SCAN = 9
_TREAT_ROWS_ALIKE = {"BatchNormalization", "Identity", "LpNormalization"}


def replace_prelus(model: Any, constants: dict[str, np.ndarray]) -> bool:
    """Write each PRelu after a convolution as operators that work on blocks of channels.

    onnxruntime's own PRelu is not vectorised, and has every map reordered before and after it.
    That is half of SFace's time. Says whether anything changed.
    """
    graph = model.graph
    if platform.machine().lower() not in _MACHINES_WITH_BLOCKS:
        return False
    makers = {name: node for node in graph.node for name in node.output}
    uses = Counter(name for node in graph.node for name in inputs_of(node))
    uses.update(output.name for output in graph.output)

    def follows_a_convolution(name: str) -> bool:
        maker = makers.get(name)
        if maker is None or uses[name] > 1:
            return False
        is_norm = maker.op_type == "BatchNormalization"
        return follows_a_convolution(maker.input[0]) if is_norm else maker.op_type == "Conv"

    writer, changed = NodeWriter(graph, "prelu"), False
    for node in graph.node:
        is_candidate = node.op_type == "PRelu" and follows_a_convolution(node.input[0])
        slopes = _slopes(node.input[1], makers, constants) if is_candidate else None
        if slopes is None:
            writer.nodes.append(node)
        else:
            _write_prelu(writer, node.input[0], slopes)
            writer.nodes[-1].output[0], changed = node.output[0], True
    if changed:
        _replace(graph.node, writer.nodes)
    return changed


def _slopes(name: str, makers: dict[str, Any], constants: dict[str, np.ndarray]) -> Any:
    """A PRelu's slopes as a vector, if they are one number or one for each channel."""
    if name in makers and makers[name].op_type == "Identity":  # Exporters share equal weights so.
        return _slopes(makers[name].input[0], makers, constants)
    slopes = constants.get(name)
    if slopes is None or slopes.dtype != np.float32:
        return None
    by_channel = slopes.shape[-3:] == (slopes.size, 1, 1) and slopes.size % _CHANNELS_DIVIDE_BY == 0
    return slopes.ravel() if by_channel or slopes.size == 1 else None


def _write_prelu(writer: NodeWriter, maps: str, slopes: np.ndarray) -> None:
    """prelu(x) = slope · x + (1 − slope) · relu(x)"""

    def scaled(name: str, factors: np.ndarray) -> str:
        weights = factors.reshape(-1, 1, 1, 1)
        return writer.add("Conv", name, weights, group=len(factors), kernel_shape=[1, 1])

    rest = 1 - slopes
    if (slopes == slopes[0]).all():
        writer.add("LeakyRelu", maps, alpha=float(slopes[0]))
    elif (rest > 0).all():
        # A positive factor passes through relu, and onnxruntime folds it into the convolution.
        maps = writer.add("Mul", maps, rest.reshape(-1, 1, 1))
        writer.add("Add", scaled(maps, slopes / rest), writer.add("Relu", maps))
    else:
        writer.add("Add", scaled(maps, slopes), scaled(writer.add("Relu", maps), rest))


def loop_over_faces(model: Any, face_shape: list[int], outputs: list[str]) -> bool:
    """Make a graph for one face take any number, and give `outputs`, the embedding first.

    Each face still passes the convolutions alone, which keeps its maps in the cache. A last linear
    layer takes all faces together, since reading its weights is most of its time.
    """
    graph = model.graph
    opset = max(each.version for each in model.opset_import if each.domain in ("", "ai.onnx"))
    if opset < _FIRST_OPSET_WITH_SCAN:
        return False
    if any(each.HasField("g") for node in graph.node for each in node.attribute):
        return False  # Its branches would still read the names from before.
    tail = _linear_tail(graph, outputs[0])
    looped = [tail[0].input[0] if tail else outputs[0], *outputs[1:]]
    inside = nodes_behind(model, looped)
    weights_of_tail = nodes_behind(model, [name for node in tail for name in node.input[1:]])

    # A loop's body may not reuse a name from around it, and folds only its own constants.
    def inner(name: str) -> str:
        return name and f"msml.loop.{name}"

    fed, kind = graph.input[0].name, graph.input[0].type.tensor_type.elem_type
    body = types.GraphProto(
        name="one face",
        node=inside,
        input=[make_port(inner(fed), kind, [1, *face_shape])],
        output=[{"name": inner(name)} for name in looped],
    )
    for node in body.node:
        node.input[:], node.output[:] = [*map(inner, node.input)], [*map(inner, node.output)]
    needed_inside = {name for node in inside for name in node.input}
    needed_outside = {name for node in weights_of_tail + tail for name in node.input}
    for index, tensor in reversed(list(enumerate(graph.initializer))):
        if tensor.name in needed_inside:
            body.initializer.append(tensor)
            body.initializer[-1].name = inner(tensor.name)
        if tensor.name not in needed_outside:
            del graph.initializer[index]

    writer = NodeWriter(graph, "around")
    faces = writer.add("Reshape", fed, np.array([-1, 1, *face_shape], np.int64))
    stacked = writer.add("Scan", faces, body=body, num_scan_inputs=1)
    writer.nodes[-1].output[:] = [stacked if tail else looped[0], *looped[1:]]
    if tail:
        writer.add("Flatten", stacked, axis=2)
        writer.nodes[-1].output[0] = looped[0]
    _replace(graph.node, writer.nodes + weights_of_tail + tail)
    _replace(graph.output, [types.ValueInfoProto(name=name) for name in outputs])
    _replace(graph.input, [make_port(fed, kind, ["faces", *face_shape])])
    graph.ClearField("value_info")
    return True


def _linear_tail(graph: Any, embedding: str) -> list[Any]:
    """The nodes from the last linear layer on, if all of them work for any number of rows."""
    makers = {name: node for node in graph.node for name in node.output}
    tail = [makers[embedding]]
    while tail[0].op_type in _TREAT_ROWS_ALIKE and tail[0].input[0] in makers:
        tail.insert(0, makers[tail[0].input[0]])
    return tail if tail[0].op_type == "Gemm" else []


def _replace(field: Any, items: list[Any]) -> None:
    count = len(field)
    field.extend(items)
    del field[:count]


logger = logging.getLogger(__name__)

MASKING_KEY = "masking_stages"
MASK_OUTPUT = "covered"
INNER_MASK_KEY = "covered_tensor"
"""Names the mask inside a file whose outputs must stay those of its original."""

# Of a probability, or of an embedding's largest number. Float32 noise is a tenth of this.
_TUNING_TOLERANCE = 1e-4
_IMAGES_THAT_REPAY_TUNING = 500


class OnnxFile:
    """A recogniser's graph in onnxruntime, whatever its batch size, layout, type and scaling."""

    graph: Any
    """The mended ONNX model. Copy it before any change."""
    model_input: ModelInput
    """What it is fed. `stated_input` is what the file itself says, or leaves to be assumed."""
    interface: Interface
    space: str
    callers: int
    """So many threads have to call `run` at once, to use the cores."""

    def __init__(
        self, file: Path, *, model_input: str | None = None, images: int | None = None
    ) -> None:
        """`images` is how many are about to be examined, if that is known.

        For few, it starts with the part of `tuned` that needs no second session, and stays so.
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
        self._take(overrule(self.stated_input, declaration, file))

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
        other._take(model_input)
        return other

    def _take(self, fed: ModelInput) -> None:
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
        other.run(probe_faces(2, self.model_input.height))  # cuDNN is loaded only now.
        return other

    def tuned(self) -> "OnnxFile":
        """The same in a form that is faster on a CPU, if there is one that gives its results."""
        if self._few_faces:
            return self
        with _exposed(self.graph, self._mask):
            model = copy.deepcopy(self.graph)
        fed, outputs = self.model_input, [self._embedding, *filter(None, [self._mask])]
        faces, other = probe_faces(2, fed.height), copy.copy(self)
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


# What each output of an ONNX recogniser holds.

Role = Literal["embedding", "length", "mask", None]

_KEEP_VALUES = {"Identity", "Cast", "Clip", "Reshape", "Flatten", "Squeeze", "Unsqueeze"}


def output_roles(file: OnnxFile) -> dict[str, Role]:
    """By name, in order. None marks an output that only this graph can give."""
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
