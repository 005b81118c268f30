"""Choosing where a model runs."""

import torch

from msml.errors import MSMLError


def choose_device(name: str | torch.device | None) -> torch.device:
    """The named device if it is here; without a name, the GPU if there is one."""
    if name is None or name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    present = ["cpu"]
    if torch.cuda.is_available():
        present += ["cuda", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if torch.backends.mps.is_available():
        present.append("mps")
    if str(name).lower() not in present:
        raise MSMLError(f"There is no device '{name}' here. Choose from: {', '.join(present)}.")
    return torch.device(str(name).lower())


def cpu_has_bfloat16() -> bool:
    """Instructions of its own. Without them, bfloat16 convolutions are many times slower."""
    return torch.cpu._is_avx512_bf16_supported()
