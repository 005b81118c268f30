"""The runners, which compute a model's outputs: onnxruntime, PyTorch, bfloat16 and CUDA."""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from msml.errors import MSMLError
from msml.inference.runners.base import Runner
from msml.plugins import needs_full_install

if TYPE_CHECKING:
    from msml.models.files.opened import OpenedModel


def open_runner(
    model: OpenedModel,
    *,
    device: object = None,
    exact: bool = False,
    bfloat16: bool = False,
) -> Runner:
    """The fastest runner of `model` on `device`, which is a name or a `torch.device`.

    `exact` and `bfloat16` are as in `Recognizer.load`. For ONNX, only `bfloat16` imports PyTorch.
    """
    if exact and bfloat16:
        raise MSMLError("exact=True asks for float32, so leave out bfloat16=True.")
    name = "auto" if device is None else str(device).lower()
    runner: Runner
    if model.onnx is not None:
        from msml.inference.runners.onnx import OnnxRunner

        # A `torch.device` is where a run's networks lie, and the run can go on without this one.
        insists = isinstance(device, str) and name != "auto"
        runner = OnnxRunner(model.onnx, name, exact, insists)
    else:
        from msml.inference.runners.cuda import CudaRunner
        from msml.inference.runners.pytorch import FoldedRunner, choose_device

        place = choose_device(name)
        if place.type == "cuda":
            runner = CudaRunner(model.network(), place, exact)
        else:
            runner = FoldedRunner(model.network(), place)
    if bfloat16 and runner.is_on_cpu:
        with needs_full_install("bfloat16"):
            from msml.inference.runners.pytorch import in_bfloat16
        runner = in_bfloat16(runner, model)
    runner.facts, runner.file = model.facts, model.file
    with suppress(OSError):  # The space covers the weights, and the size tells a hardened copy.
        runner.origin = f"{model.facts.space} {model.embedding_size} {model.file.stat().st_size}"
    if model.as_guessed:
        runner.as_guessed = partial(
            open_runner, model.as_guessed, device=device, exact=exact, bfloat16=bfloat16
        )
    return runner
