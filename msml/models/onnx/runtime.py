"""Opening a graph in onnxruntime."""

import logging
import os
import sys
from typing import Any

import onnxruntime

from msml.errors import MSMLError

logger = logging.getLogger(__name__)

_FATAL_ONLY = 4
_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"

if os.environ.get("ORT_DISABLE_TELEMETRY") == "1":
    # The variable comes too late for a program that imported onnxruntime before MSML.
    onnxruntime.disable_telemetry_events()


def has_cuda() -> bool:
    """Whether this is onnxruntime-gpu."""
    return _CUDA in onnxruntime.get_available_providers()


def runs_on_cuda(session: Any) -> bool:
    return _CUDA in session.get_providers()


def open_session(model: Any, gpu: int | None = None, exact: bool = False) -> Any:
    """A session on the CPU, or on the GPU of that number, where `exact` forbids TF32."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    options.intra_op_num_threads = _thread_count()
    if not any(node.op_type == "QuantizeLinear" for node in model.graph.node):
        # Only weights are quantised: turn them to floats once, and not at every call.
        options.add_session_config_entry("session.disable_quant_qdq", "1")
    providers: list[Any] = [_CPU]
    if gpu is not None:
        if "torch" not in sys.modules and hasattr(onnxruntime, "preload_dlls"):
            onnxruntime.preload_dlls()  # CUDA's libraries, where pip has put them.
        providers.insert(0, (_CUDA, {"device_id": gpu, "use_tf32": int(not exact)}))
    try:
        content = model.SerializeToString()
        return onnxruntime.InferenceSession(content, options, providers, enable_fallback=False)
    except Exception as error:  # onnxruntime's errors share no narrower base.
        raise MSMLError(
            f"it is damaged, or onnxruntime cannot run it: {str(error).strip():.300}"
        ) from None


def _thread_count() -> int:
    """onnxruntime's own choice, 0, would ignore the limits that the program runs under."""
    if torch := sys.modules.get("torch"):
        return torch.get_num_threads()
    if (asked := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
        return int(asked)
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 0
    return 0 if allowed == os.cpu_count() else allowed
