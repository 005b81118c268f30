"""Reading named tensors from a file, without running any code in it.

PyTorch's safe loader refuses a whole file that holds other objects too, as Lightning's do. Such a
file is unpickled with an inert stand-in for every class and function that it names, so that nothing
is imported and nothing runs.
"""

import io
import pickle
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from msml.errors import MSMLError

_STORAGE_TYPES = {
    "torch.DoubleStorage": torch.float64,
    "torch.FloatStorage": torch.float32,
    "torch.HalfStorage": torch.float16,
    "torch.BFloat16Storage": torch.bfloat16,
    "torch.LongStorage": torch.int64,
    "torch.IntStorage": torch.int32,
}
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
    """The state dict in a PyTorch file, also within a training checkpoint."""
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
        checkpoint = _InertCheckpoint(archive)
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


class _StandIn:
    """Remembers what was called, and with which arguments."""

    name: str
    arguments: tuple[Any, ...]

    def __new__(cls, *arguments: Any, **_: Any) -> "_StandIn":
        made = super().__new__(cls)
        made.arguments = arguments
        return made

    def _ignore(self, *_: Any, **__: Any) -> None:
        pass

    __setstate__ = __setitem__ = append = extend = add = _ignore

    def __call__(self, *_: Any) -> "_StandIn":
        return self


# The Python unpickler, because the C one allocates as much memory as a memo index asks for.
class _InertUnpickler(pickle._Unpickler):
    def find_class(self, module: str, name: str) -> type:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        return type("StandIn", (_StandIn,), {"name": f"{module}.{name}"})

    def persistent_load(self, storage: Any) -> Any:
        return storage


class _InertCheckpoint:
    """A file in PyTorch's zip format. A damaged one can raise any exception."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self._folder = archive.namelist()[0].partition("/")[0]
        self._storages: dict[str, bytearray] = {}
        self.content = _InertUnpickler(io.BytesIO(self._read("data.pkl"))).load()
        """Plain containers and values, with stand-ins for tensors and all other objects."""

    def tensor(self, value: Any) -> Tensor | None:
        """The tensor that a value in `content` stands for, if any. Only its own bytes are read."""
        name = value.name if isinstance(value, _StandIn) else None
        if name == "torch._utils._rebuild_parameter":
            return self.tensor(value.arguments[0])
        if name != "torch._utils._rebuild_tensor_v2":
            return None
        (_, storage_type, key, _, _), offset, shape, strides = value.arguments[:4]
        if key not in self._storages:
            self._storages[key] = bytearray(self._read(f"data/{key}"))
        numbers = torch.frombuffer(self._storages[key], dtype=_STORAGE_TYPES[storage_type.name])
        return numbers.as_strided(shape, strides, offset)

    def _read(self, name: str) -> bytes:
        entry = self._archive.getinfo(f"{self._folder}/{name}")
        if entry.compress_type != zipfile.ZIP_STORED:  # As PyTorch writes it; this bounds its size.
            raise ValueError(f"{name} is compressed")
        return self._archive.read(entry)
