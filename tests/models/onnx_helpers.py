"""ONNX recognisers as other people make them."""

import warnings

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper


class Bare(torch.nn.Module):
    def __init__(self, backbone, before, after):
        super().__init__()
        self.backbone, self.before, self.after = backbone, before, after

    def forward(self, images):
        return self.after(self.backbone(self.before(images), lambda _, features: features))


def write_like_insightface(
    file, network, *, fold=True, batch=None, before=lambda x: x, after=lambda x: x
):
    """With PyTorch's tracing exporter at opset 11, and then with every weight's name removed."""
    side = network.backbone.input.size
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            Bare(network.backbone, before, after).eval(),
            (torch.zeros(batch or 1, 3, side, side),),
            file,
            input_names=["input.1"],
            dynamic_axes=None if batch else {"input.1": {0: "None"}},
            do_constant_folding=fold,
            opset_version=11,
            dynamo=False,
        )
    model = onnx.load(file)
    numbers = {tensor.name: f"w{n}" for n, tensor in enumerate(model.graph.initializer)}
    for tensor in model.graph.initializer:
        tensor.name = numbers[tensor.name]
    for node in model.graph.node:
        node.input[:] = [numbers.get(name, name) for name in node.input]
    onnx.save(model, file)
    return file


def write_graph(file, nodes, constants, shape=("N", 3, 16, 16), outputs=("y",), dtype=np.float32):
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    graph = helper.make_graph(
        nodes,
        "recogniser",
        [helper.make_tensor_value_info("x", kind, shape)],
        [helper.make_tensor_value_info(name, kind, None) for name in outputs],
        [
            numpy_helper.from_array(a.astype(dtype) if a.dtype.kind == "f" else a, name)
            for name, a in constants.items()
        ],
    )
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8), file
    )
    return file


def linear_recogniser(file, *lengths, after=(), output="y"):
    """Linear layers of these lengths on 16×16 faces, and then the operators `after`."""
    rng, sizes = np.random.default_rng(0), [3 * 16 * 16, *lengths]
    weights = {f"w{n}": rng.normal(size=sizes[n : n + 2]) / 30 for n in range(len(lengths))}
    steps = [["Flatten"], *(["MatMul", name] for name in weights), *([each] for each in after)]
    names = ["x", *(f"v{n}" for n in range(len(steps) - 1)), output]
    nodes = [
        helper.make_node(operator, [names[n], *constants], [names[n + 1]])
        for n, (operator, *constants) in enumerate(steps)
    ]
    return write_graph(file, nodes, weights, outputs=[output])


def edit(source, file, *steps, shape=None, metadata=(), change=lambda model: None):
    """`source` behind `steps`, which are each an operator, its constants and its attributes."""
    model = onnx.load(source)
    graph, entry = model.graph, model.graph.input[0]
    names = [f"edit{len(graph.node) + number}" for number in range(len(steps))] + [entry.name]
    for number, (operator, arrays, attributes) in enumerate(steps):
        constants = [f"{names[number]}.{place}" for place in range(len(arrays))]
        graph.initializer.extend(map(numpy_helper.from_array, arrays, constants))
        inputs, outputs = [names[number], *constants], [names[number + 1]]
        graph.node.insert(number, helper.make_node(operator, inputs, outputs, **attributes))
    entry.name = names[0]
    if shape:
        entry.CopyFrom(helper.make_tensor_value_info(entry.name, onnx.TensorProto.FLOAT, shape))
    helper.set_model_props(model, dict(metadata))
    change(model)
    onnx.save(model, file)
    return file


def step(operator, *constants, **attributes):
    arrays = [np.asarray(each) for each in constants]
    return (
        operator,
        [a.astype(np.float32) if a.dtype.kind == "f" else a for a in arrays],
        attributes,
    )
