"""Reading the tensors of a PyTorch file that holds other objects too, as Lightning's do.

PyTorch's safe loader refuses such a file whole. Here, every class and function that the file names
becomes a stand-in that does nothing, so that nothing is imported and nothing runs.
"""

import io
import pickle
import zipfile
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor

_STORAGE_TYPES = {
    "torch.DoubleStorage": torch.float64,
    "torch.FloatStorage": torch.float32,
    "torch.HalfStorage": torch.float16,
    "torch.BFloat16Storage": torch.bfloat16,
    "torch.LongStorage": torch.int64,
    "torch.IntStorage": torch.int32,
}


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


class InertCheckpoint:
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
