"""ONNX's message types, and the few conversions that running a model needs.

`import onnx` registers exotic number types with NumPy, which takes longer than all the rest of a
short command. So only its protobuf definitions are loaded here. The types are the same.
"""

import importlib.util
import sys
from pathlib import Path
from typing import Any

import numpy as np

_FLOAT, _INT64 = 1, 7
_NUMBER_TYPES = {
    _FLOAT: "float32",
    2: "uint8",
    3: "int8",
    6: "int32",
    _INT64: "int64",
    9: "bool",
    10: "float16",
    11: "float64",
}


def _definitions() -> Any:
    package = None if "onnx" in sys.modules else importlib.util.find_spec("onnx")
    file = Path(package.origin).with_name("onnx_ml_pb2.py") if package and package.origin else None
    spec = file and file.is_file() and importlib.util.spec_from_file_location(file.stem, file)
    if not (spec and spec.loader):
        return importlib.import_module("onnx")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


types = _definitions()
"""Has `ModelProto`, `TensorProto` and the others."""


def type_name(number: int) -> str:
    """NumPy's name for one of ONNX's element types."""
    return _NUMBER_TYPES.get(number, "an unusual type")


def to_array(tensor: Any) -> np.ndarray:
    if tensor.data_type in _NUMBER_TYPES and tensor.HasField("raw_data"):
        kind = np.dtype(type_name(tensor.data_type)).newbyteorder("<")
        return np.frombuffer(tensor.raw_data, kind).reshape(tensor.dims)
    if tensor.data_type in (_FLOAT, _INT64):
        numbers = tensor.float_data if tensor.data_type == _FLOAT else tensor.int64_data
        return np.asarray(numbers, type_name(tensor.data_type)).reshape(tensor.dims)
    from onnx import numpy_helper

    return numpy_helper.to_array(tensor)


def make_tensor(array: np.ndarray, name: str) -> Any:
    number = next(number for number, kind in _NUMBER_TYPES.items() if kind == array.dtype.name)
    content = array.astype(array.dtype.newbyteorder("<")).tobytes()
    return types.TensorProto(name=name, data_type=number, dims=array.shape, raw_data=content)


def make_node(operator: str, inputs: list[str], output: str, **attributes: Any) -> Any:
    """The attributes are whole numbers, lists of them, floats or graphs."""
    node = types.NodeProto(op_type=operator, input=inputs, output=[output])
    fields = {int: ("i", "INT"), list: ("ints", "INTS"), float: ("f", "FLOAT")}
    for name, value in attributes.items():
        field, kind = fields.get(type(value), ("g", "GRAPH"))
        node.attribute.add(name=name, type=kind, **{field: value})
    return node


def make_port(name: str, number_type: int, shape: list[int | str]) -> Any:
    axes = [{"dim_param" if isinstance(size, str) else "dim_value": size} for size in shape]
    tensor = {"elem_type": number_type, "shape": {"dim": axes}}
    return types.ValueInfoProto(name=name, type={"tensor_type": tensor})


class NodeWriter:
    """Collects nodes, under names that the graph does not use."""

    def __init__(self, graph: Any, prefix: str) -> None:
        self.nodes: list[Any] = []
        self._graph, self._prefix = graph, f"msml.{prefix}"

    def add(self, operator: str, *inputs: str | np.ndarray, **attributes: Any) -> str:
        names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        result = f"{self._prefix}.{len(self.nodes)}"
        self.nodes.append(make_node(operator, names, result, **attributes))
        return result

    def _constant(self, array: np.ndarray) -> str:
        name = f"{self._prefix}.constant{len(self._graph.initializer)}"
        self._graph.initializer.append(make_tensor(array, name))
        return name
