"""Opening a graph in onnxruntime, and rewriting it in memory into a form that runs faster.

The `recognisers` benchmark needs both rewrites to meet its targets.
"""

import logging
import os
import platform
import sys
from collections import Counter
from contextlib import redirect_stdout
from functools import cache
from typing import Any

import numpy as np

from msml.errors import MSMLError
from msml.models.onnx.graph import NodeWriter, inputs_of, make_port, nodes_behind, types
from msml.parallel import usable_cores

logger = logging.getLogger(__name__)

_FATAL_ONLY = 4
_LARGE_WEIGHT = 2**14
_IMAGES_FOR_A_CALLER = 16
_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_OLDEST = (1, 19)
# onnxruntime keeps maps in blocks of channels only on x86, and only for such widths.
_MACHINES_WITH_BLOCKS = ("x86_64", "amd64")
_CHANNELS_DIVIDE_BY = 4
_FIRST_OPSET_WITH_SCAN = 9
_TREAT_ROWS_ALIKE = {"BatchNormalization", "Identity", "LpNormalization"}


@cache
def runtime() -> Any:
    """The onnxruntime module. Its builds overwrite each other, so MSML requires none of them."""
    try:
        import onnxruntime

        version = onnxruntime.__version__
    except (ImportError, AttributeError) as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "onnxruntime":
            raise MSMLError(
                "ONNX models and the face detector need onnxruntime. Run `pip install "
                "onnxruntime`, or `pip install onnxruntime-gpu` for an NVIDIA GPU."
            ) from None
        # A build may lack its libraries, and removing one of two leaves the other's folder empty.
        raise MSMLError(
            f"onnxruntime is installed, but does not start ({error!s:.200}). Run `pip uninstall "
            "onnxruntime onnxruntime-gpu`, and then `pip install onnxruntime` or another build."
        ) from None
    if tuple(map(int, version.split(".")[:2])) < _OLDEST:
        logger.warning("MSML needs onnxruntime %d.%d or later, and this is %s.", *_OLDEST, version)
    if os.environ.get("ORT_DISABLE_TELEMETRY") == "1":
        # The variable comes too late for a program that imported onnxruntime before MSML.
        onnxruntime.disable_telemetry_events()
    return onnxruntime


def has_cuda() -> bool:
    """Whether this is onnxruntime-gpu."""
    return _CUDA in runtime().get_available_providers()


def open_session(
    model: Any,
    gpu: int | None = None,
    exact: bool = False,
    weights: dict[str, Any] | None = None,
    few_faces: bool = False,
    threads: int | None = None,
    any_size: bool = False,
) -> Any:
    """A session on the CPU, or on the GPU of that number, where `exact` forbids TF32.

    `weights` are those that `split_off_weights` has taken from the model. `few_faces` saves time
    at the start, at a cost for large batches. `any_size` is for images whose sizes keep changing.
    """
    options = runtime().SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    options.intra_op_num_threads = threads or _thread_count()
    options.enable_mem_pattern = not any_size  # It would keep a plan for every size.
    # Waiting threads would take the cores from the detector, or from the caller's own work.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if not any(node.op_type == "QuantizeLinear" for node in model.graph.node):
        # Only weights are quantised: turn them to floats once, and not at every call.
        options.add_session_config_entry("session.disable_quant_qdq", "1")
    if few_faces:
        options.add_session_config_entry("session.disable_prepacking", "1")
    try:
        if weights:
            options.add_external_initializers(list(weights), list(weights.values()))
        content = model.SerializeToString()
        if gpu is None:
            session = runtime().InferenceSession(content, options, [_CPU], enable_fallback=False)
        else:
            session = _on_cuda(content, options, {"device_id": gpu, "use_tf32": int(not exact)})
    except Exception as error:  # onnxruntime's errors share no narrower base.
        cause = "it is damaged, or onnxruntime cannot run it: " if gpu is None else ""
        raise MSMLError(f"{cause}{str(error).strip():.300}") from None
    session.lent_weights = weights  # They have to live as long as it does.
    return session


def _on_cuda(content: bytes, options: Any, settings: dict[str, int]) -> Any:
    with redirect_stdout(sys.stderr):  # onnxruntime prints its complaints among our results.
        if "torch" not in sys.modules and hasattr(runtime(), "preload_dlls"):
            runtime().preload_dlls()  # CUDA's libraries, where pip has put them.
        providers = [(_CUDA, settings), _CPU]
        session = runtime().InferenceSession(content, options, providers, enable_fallback=False)
    if _CUDA not in session.get_providers():
        raise MSMLError("CUDA or cuDNN did not start")
    session.disable_fallback()  # Older releases know no `enable_fallback`.
    return session


def split_off_weights(model: Any, constants: dict[str, np.ndarray]) -> tuple[Any, dict[str, Any]]:
    """A copy of `model` without its large weights, and those. It saves serialising them."""

    def all_but(message: Any, left_out: str) -> dict[str, Any]:
        return {
            field.name: value for field, value in message.ListFields() if field.name != left_out
        }

    rest = type(model)(**all_but(model, "graph"), graph=all_but(model.graph, "initializer"))
    used, weights = {name for node in model.graph.node for name in node.input}, {}
    for tensor in model.graph.initializer:
        array = constants[tensor.name]
        if tensor.name not in used or array.dtype != np.float32 or array.size < _LARGE_WEIGHT:
            rest.graph.initializer.append(tensor)
            continue
        weights[tensor.name] = runtime().OrtValue.ortvalue_from_numpy(array)
        stub = rest.graph.initializer.add(name=tensor.name, dims=tensor.dims)
        stub.data_type, stub.data_location = tensor.data_type, tensor.EXTERNAL
        stub.external_data.add(key="location", value="memory")
    return rest, weights


def callers_for(images: int | None) -> int:
    """How many threads should each run whole faces. That beats sharing out every small layer."""
    threads = _thread_count() or usable_cores()
    return threads if (images or 0) >= _IMAGES_FOR_A_CALLER * threads else 1


def _thread_count() -> int:
    """onnxruntime's own choice, 0, would ignore the limits that the program runs under."""
    if torch := sys.modules.get("torch"):
        return torch.get_num_threads()
    if (asked := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
        return int(asked)
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 0
    return 0 if allowed == os.cpu_count() else allowed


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
