"""Reading named tensors from a file, without running any code in it."""

import pickle
import warnings
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from msml.errors import MSMLError
from msml.models.importers.inert_pickle import InertCheckpoint

# Where training checkpoints keep the network. The first is arcface_torch's.
_WRAPPER_KEYS = ("state_dict_backbone", "state_dict", "model")
_WEIGHT_TYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
_INDEX_TYPES = (torch.int64, torch.int32, torch.uint8, torch.bool)


def read_safetensors(file: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors and the metadata."""
    try:
        with safe_open(file, "pt") as opened:
            names = opened.keys()
            tensors = {name: opened.get_tensor(name) for name in names}
            return _checked(tensors), opened.metadata() or {}
    except (SafetensorError, OSError, RuntimeError, ValueError) as error:
        raise MSMLError(f"it is cut short or damaged ({error}). Copy it again.") from None


def read_checkpoint(file: Path) -> dict[str, Tensor]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            content = _unwrapped(torch.load(file, map_location="cpu", weights_only=True))
    except pickle.UnpicklingError:
        content = _weights_among_objects(file)
    except Exception:  # A damaged pickle can raise almost anything.
        raise MSMLError(
            "it is cut short, damaged or no PyTorch state dict. Copy it again."
        ) from None
    if not isinstance(content, Mapping) or not all(
        isinstance(name, str) and isinstance(value, Tensor) for name, value in content.items()
    ):
        raise MSMLError(
            "it holds more than a network's weights. For an MSML run, give the run folder."
        )
    # A view can claim any shape over a single stored number.
    if sum(tensor.numel() for tensor in content.values()) > file.stat().st_size:
        raise MSMLError("its tensors claim more numbers than the file holds.")
    return _checked(dict(content))


def _unwrapped(content: Any) -> Any:
    for key in _WRAPPER_KEYS:
        if isinstance(content, Mapping) and isinstance(content.get(key), Mapping):
            content = content[key]
    return content


def _weights_among_objects(file: Path) -> dict[Any, Tensor | None]:
    with suppress(Exception), zipfile.ZipFile(file) as archive:
        checkpoint = InertCheckpoint(archive)
        weights = {k: checkpoint.tensor(v) for k, v in _unwrapped(checkpoint.content).items()}
        if all(tensor is not None for tensor in weights.values()):
            return weights
    raise MSMLError(
        "it is damaged, or its weights are within Python objects, which could run code and are "
        "never loaded. Save the weights alone, with torch.save(model.state_dict(), ...)."
    )


def _checked(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    for name, tensor in tensors.items():
        is_dense = tensor.layout == torch.strided and not tensor.is_meta
        if not is_dense or tensor.dtype not in _WEIGHT_TYPES + _INDEX_TYPES:
            raise MSMLError(f"{name} is sparse, empty or quantised. Give the float weights.")
    return tensors
