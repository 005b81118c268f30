"""Opening a graph in onnxruntime."""

import logging
import os
import sys
from contextlib import redirect_stdout
from functools import cache
from typing import Any

import numpy as np

from msml.errors import MSMLError
from msml.parallel import usable_cores

logger = logging.getLogger(__name__)

_FATAL_ONLY = 4
_LARGE_WEIGHT = 2**14
_IMAGES_FOR_A_CALLER = 16
_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_OLDEST = (1, 19)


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
) -> Any:
    """A session on the CPU, or on the GPU of that number, where `exact` forbids TF32.

    `weights` are those that `split_off_weights` has taken from the model. `few_faces` saves time
    at the start, at a cost for large batches.
    """
    options = runtime().SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    options.intra_op_num_threads = threads or _thread_count()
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
