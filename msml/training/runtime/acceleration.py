"""How a step is computed: its precision, its kernels, compiling, and the reuse of memory."""

import ctypes
import logging
import os
import platform
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from msml.config.run import TrainConfig
from msml.errors import MSMLError
from msml.inference.runners.pytorch import cpu_has_bfloat16
from msml.training.storage.checkpoints import Manifest

logger = logging.getLogger(__name__)

# A trial of a few steps should not wait minutes for the compiler.
_EAGER_STEPS = 50
_STEPS_THAT_REPAY_COMPILING = 2000
_WORKSPACE = "CUBLAS_WORKSPACE_CONFIG"
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # From malloc.h.


def choose_precision(config: TrainConfig, device: torch.device, resumed: Manifest | None) -> str:
    """The name of the dtype to train in. A resumed run keeps its own on the same kind of device."""
    wanted: str = config.precision
    on_cpu = device.type == "cpu"
    if wanted == "auto" and resumed is not None and resumed.device == device.type:
        wanted = resumed.precision or wanted
    elif wanted == "auto" and resumed is not None and resumed.device is None and on_cpu:
        wanted = "float32"  # Checkpoints that name no precision had this on a CPU.
    native = cpu_has_bfloat16() if on_cpu else torch.cuda.get_device_capability(device)[0] >= 8
    if wanted == "auto":
        return "bfloat16" if native else "float32" if on_cpu else "float16"
    if wanted != "bfloat16" or native:
        return wanted
    if on_cpu:
        logger.warning("This CPU has no bfloat16, so train.precision=float32 would be far faster.")
        return wanted
    logger.warning("This GPU has no bfloat16, so training uses float16.")
    return "float16"


@contextmanager
def chosen_kernels(deterministic: bool) -> Iterator[None]:
    """Apply `train.deterministic`, and afterwards put back PyTorch's process-wide switches."""
    cudnn = torch.backends.cudnn
    with ExitStack() as stack:
        for switch in ("benchmark", "deterministic"):
            stack.callback(setattr, cudnn, switch, getattr(cudnn, switch))
        if deterministic:
            stack.callback(
                torch.use_deterministic_algorithms,
                torch.are_deterministic_algorithms_enabled(),
                warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
            )
            if _WORKSPACE not in os.environ:
                os.environ[_WORKSPACE] = ":4096:8"
                stack.callback(os.environ.pop, _WORKSPACE, None)
            torch.use_deterministic_algorithms(True)
            cudnn.benchmark, cudnn.deterministic = False, True
        try:
            yield
        except RuntimeError as error:
            kernel, found, _ = str(error).partition(" does not have a deterministic implementation")
            if not (deterministic and found):
                raise
            raise MSMLError(
                f"PyTorch has no deterministic {kernel} on this device. Set "
                "train.deterministic=false, or train.device=cpu."
            ) from None


def first_compiled_step(config: TrainConfig, scheduled_steps: int) -> int | None:
    """The step from which training is compiled, or None for never.

    It depends on the schedule alone, so that a resumed run computes as an unbroken one does.
    """
    if config.compile is not None:
        return 0 if config.compile else None
    return _EAGER_STEPS if scheduled_steps >= _STEPS_THAT_REPAY_COMPILING else None


def compiler_works(device: torch.device) -> bool:
    try:
        torch.compile(lambda values: values.sin() + 1)(torch.zeros(8, device=device))
    except Exception as error:  # A missing toolchain shows up as many kinds of error.
        reason = str(error).strip().partition("\n")[0]
        logger.warning(f"torch.compile cannot run here, so training goes on without it: {reason}")
        return False
    return True


@contextmanager
def keeping_freed_memory(device: torch.device) -> Iterator[None]:
    """While a CPU trains, make glibc keep freed memory, and afterwards give that memory back.

    Otherwise every step returns its feature maps to the system, and faults them in again. Blocks
    above 256 MB still go back, since the gaps between them would cost gigabytes.
    """
    if device.type != "cpu" or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    for largest in (32 << 20, 256 << 20):  # Before 2.35, glibc refuses the second.
        libc.mallopt(_M_MMAP_THRESHOLD, largest)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        # The limits that glibc reaches by itself in a process with large arrays.
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 64 << 20)
        libc.malloc_trim(0)
