"""The ways to run a model: onnxruntime, PyTorch, bfloat16 and CUDA."""

from msml.errors import MSMLError
from msml.inference.runners.base import Runner
from msml.inference.runners.onnx import SessionRunner
from msml.models.files.opening import OpenedGraph, OpenedModel
from msml.plugins import needs_full_install


def open_runner(
    model: OpenedModel,
    *,
    device: object = None,
    exact: bool = False,
    bfloat16: bool = False,
    few_faces: bool = False,
) -> Runner:
    """The fastest runner of `model` on `device`, which is a name or a `torch.device`.

    `exact` and `bfloat16` are as in `Recognizer.load`. `few_faces` skips preparations that pay
    only after dozens of faces. For ONNX, only `bfloat16` imports PyTorch.
    """
    if exact and bfloat16:
        raise MSMLError("exact=True asks for float32, so leave out bfloat16=True.")
    name = "auto" if device is None else str(device).lower()
    runner: Runner
    if isinstance(model, OpenedGraph):
        model.check_scaling()
        runner = SessionRunner(model.onnx, name, exact, tune=not few_faces)
    else:
        runner = _in_pytorch(model, name, exact)
    if bfloat16 and runner.is_on_cpu:
        with needs_full_install("bfloat16"):
            from msml.inference.runners.bfloat16 import in_bfloat16
        runner = in_bfloat16(runner, model)
    runner.facts = model.facts
    return runner


def _in_pytorch(model: OpenedModel, name: str, exact: bool) -> Runner:
    from msml.inference.runners.cuda import CudaRunner
    from msml.inference.runners.devices import choose_device
    from msml.inference.runners.pytorch import FoldedRunner

    device = choose_device(name)
    if device.type == "cuda":
        return CudaRunner(model.network(), device, exact)
    return FoldedRunner(model.network(), device)
