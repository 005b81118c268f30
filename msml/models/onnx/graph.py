"""Reading an ONNX file's graph, mending the faults that converters leave in it, and adding nodes.

`import onnx` registers exotic number types with NumPy, which takes longer than all the rest of a
short command. So only its protobuf definitions are loaded here, as `types`.
"""

import importlib.util
import math
import sys
from collections.abc import Iterable, Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from msml.errors import MSMLError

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
_FIRST_IR_WITH_UNLISTED_WEIGHTS = 4
_LARGEST_SHAPE = 8
_KEEP_AXES = {"Add", "AveragePool", "BatchNormalization", "Identity", "MaxPool", "Mul", "Sum"}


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


def load_graph(file: Path) -> Any:
    """The ONNX model as it is written, with any weights that lie in files beside it."""
    model = _parse(file)
    for tensor in _outside_tensors(model):
        # onnx's own loader refuses links, of which the hub's cache consists.
        name, offset, length = _place_of(tensor)
        path = file.parent / name
        if not path.exists():
            path = file.resolve().parent / name
        try:
            with path.open("rb") as stream:
                stream.seek(offset)
                tensor.raw_data = stream.read(min(length or 2**62, path.stat().st_size))
        except OSError as error:
            raise MSMLError(
                f"its weights are in {name}, which has to lie beside it ({error.strerror})."
            ) from None
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")
    return model


def read_metadata(file: Path) -> dict[str, str]:
    return {each.key: each.value for each in _parse(file).metadata_props}


def weight_files(file: Path) -> list[str]:
    """The files beside a graph that hold its weights."""
    return sorted({_place_of(tensor)[0] for tensor in _outside_tensors(_parse(file))})


def read_graph(file: Path) -> tuple[Any, dict[str, np.ndarray]]:
    """The mended ONNX model, and its constants by name."""
    model = load_graph(file)
    constants = constants_of(model)
    _put_in_order(model.graph)
    _drop_false_inputs(model, constants)
    _make_batch_norms_spatial(model, constants)
    _give_slopes_their_axis(model, constants)
    return model, constants


def constants_of(model: Any) -> dict[str, np.ndarray]:
    return {name: _to_array(tensor) for name, tensor in _tensors(model).items()}


def _to_array(tensor: Any) -> np.ndarray:
    try:
        if tensor.data_type in _NUMBER_TYPES and tensor.HasField("raw_data"):
            kind = np.dtype(type_name(tensor.data_type)).newbyteorder("<")
            return np.frombuffer(tensor.raw_data, kind).reshape(tensor.dims)
        if tensor.data_type in (_FLOAT, _INT64):
            numbers = tensor.float_data if tensor.data_type == _FLOAT else tensor.int64_data
            return np.asarray(numbers, type_name(tensor.data_type)).reshape(tensor.dims)
        from onnx import numpy_helper

        return numpy_helper.to_array(tensor)
    except Exception as error:  # NumPy and onnx raise many types.
        raise _damaged(error) from None


def _parse(file: Path) -> Any:
    try:
        # NumPy asks for huge pages, and so reads a large file in half the time.
        return types.ModelProto.FromString(np.fromfile(file, np.uint8).data)
    except Exception as error:  # protobuf raises many types.
        raise _damaged(error) from None


def _damaged(error: object) -> MSMLError:
    return MSMLError(f"it is damaged ({error!s:.200}). Copy it again.")


def _tensors(model: Any) -> dict[str, Any]:
    tensors = {tensor.name: tensor for tensor in model.graph.initializer}
    for node in model.graph.node:
        if node.op_type == "Constant" and [each.name for each in node.attribute] == ["value"]:
            tensors.update(dict.fromkeys(node.output, node.attribute[0].t))
    return tensors


def inner_weights(model: Any) -> list[np.ndarray]:
    """The weights inside branches, loops and functions, without their small constants."""
    nodes = [*model.graph.node, *(node for function in model.functions for node in function.node)]
    graphs = [each.g for node in nodes for each in node.attribute if each.HasField("g")]
    tensors = [tensor for graph in graphs for tensor in _all_tensors(graph)]
    tensors += [each.t for node in nodes[len(model.graph.node) :] for each in node.attribute]
    return [_to_array(each) for each in tensors if math.prod(each.dims) > _LARGEST_SHAPE]


def _all_tensors(graph: Any) -> Iterator[Any]:
    yield from graph.initializer
    for attribute in (each for node in graph.node for each in node.attribute):
        yield attribute.t
        if attribute.HasField("g"):
            yield from _all_tensors(attribute.g)


def _outside_tensors(model: Any) -> Iterable[Any]:
    return (each for each in _all_tensors(model.graph) if each.data_location == each.EXTERNAL)


def _place_of(tensor: Any) -> tuple[str, int, int]:
    """The file, the offset and the length, which is 0 for all the rest of the file."""
    entries = {each.key: each.value for each in tensor.external_data}
    name, numbers = entries.get("location", ""), [entries.get(k, "0") for k in ("offset", "length")]
    if not all(number.isdecimal() and len(number) < 19 for number in numbers):
        raise _damaged(f"{tensor.name} has no place in {name}")
    path = PurePosixPath(name.replace("\\", "/"))
    if path.is_absolute() or ".." in path.parts or ":" in name or "\0" in name:
        raise MSMLError(f"it asks for weights in {name!r:.80}, which is outside its folder.")
    return str(path), int(numbers[0]), int(numbers[1])


def inputs_of(node: Any) -> Iterator[str]:
    """What a node reads, also within its branches or its loop."""
    yield from filter(None, node.input)
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from inputs_of(inner)


def _put_in_order(graph: Any) -> None:
    """Sort the nodes. Converting to float16 appends its casts, wherever they belong."""
    makers = {name: index for index, node in enumerate(graph.node) for name in node.output}
    needs = [{makers[name] for name in inputs_of(node) if name in makers} for node in graph.node]
    if all(max(needed, default=-1) < index for index, needed in enumerate(needs)):
        return
    try:
        order = list(TopologicalSorter(dict(enumerate(needs))).static_order())
    except CycleError:
        raise _damaged("its nodes form a circle") from None
    graph.node.extend([graph.node[index] for index in order])
    del graph.node[: len(order)]


def _drop_false_inputs(model: Any, constants: dict[str, np.ndarray]) -> None:
    """onnxruntime demands inputs that nothing uses, and cannot fold weights listed as inputs."""
    used = {name for node in model.graph.node for name in inputs_of(node)}
    for index, declared in reversed(list(enumerate(model.graph.input))):
        if declared.name in constants or declared.name not in used:
            del model.graph.input[index]
            model.ir_version = max(model.ir_version, _FIRST_IR_WITH_UNLISTED_WEIGHTS)


def _make_batch_norms_spatial(model: Any, constants: dict[str, np.ndarray]) -> None:
    """MXNet's exporter wrote `spatial=0` on layers that have one scale for each channel."""
    for node in model.graph.node:
        if node.op_type == "BatchNormalization" and all(
            constants[name].ndim == 1 for name in node.input if name in constants
        ):
            for spatial in [each for each in node.attribute if each.name == "spatial"]:
                node.attribute.remove(spatial)


def _give_slopes_their_axis(model: Any, constants: dict[str, np.ndarray]) -> None:
    """MXNet's exporter wrote a PRelu's slopes as [C], which onnxruntime lays along the width."""
    makers = {name: node for node in model.graph.node for name in node.output}
    tensors = _tensors(model)
    for node in model.graph.node:
        name = node.input[-1] if node.op_type == "PRelu" and node.input else ""
        if name not in constants or constants[name].ndim != 1:
            continue
        maker = makers.get(node.input[0])
        while maker is not None and maker.op_type in _KEEP_AXES and maker.input:
            maker = makers.get(maker.input[0])
        if maker is None or maker.op_type != "Conv":
            continue
        filters = constants.get(maker.input[1] if len(maker.input) > 1 else "")
        if filters is None or (filters.ndim == 4 and len(filters) == constants[name].size):
            constants[name] = constants[name].reshape(-1, 1, 1)
            tensors[name].dims.extend([1, 1])


def nodes_behind(model: Any, outputs: list[str]) -> list[Any]:
    """The nodes that `outputs` depend on, in order."""
    needed, nodes = set(filter(None, outputs)), []
    for node in reversed(model.graph.node):
        if needed.intersection(node.output):
            needed.update(inputs_of(node))
            nodes.append(node)
    return nodes[::-1]


def make_port(name: str, number_type: int, shape: list[int | str]) -> Any:
    axes = [{"dim_param" if isinstance(size, str) else "dim_value": size} for size in shape]
    tensor = {"elem_type": number_type, "shape": {"dim": axes}}
    return types.ValueInfoProto(name=name, type={"tensor_type": tensor})


class NodeWriter:
    """Collects new nodes for a graph, under names that it does not use."""

    def __init__(self, graph: Any, prefix: str) -> None:
        self.nodes: list[Any] = []
        self._graph, self._prefix = graph, f"msml.{prefix}"

    def add(self, operator: str, *inputs: str | np.ndarray, **attributes: Any) -> str:
        """Add a node, and name its result. Attributes are ints, lists of ints, floats or graphs."""
        names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        result = f"{self._prefix}.{len(self.nodes)}"
        node = types.NodeProto(op_type=operator, input=names, output=[result])
        fields = {int: ("i", "INT"), list: ("ints", "INTS"), float: ("f", "FLOAT")}
        for name, value in attributes.items():
            field, kind = fields.get(type(value), ("g", "GRAPH"))
            node.attribute.add(name=name, type=kind, **{field: value})
        self.nodes.append(node)
        return result

    def _constant(self, array: np.ndarray) -> str:
        name = f"{self._prefix}.constant{len(self._graph.initializer)}"
        number = next(number for number, kind in _NUMBER_TYPES.items() if kind == array.dtype.name)
        content = array.astype(array.dtype.newbyteorder("<")).tobytes()
        self._graph.initializer.add(name=name, data_type=number, dims=array.shape, raw_data=content)
        return name
