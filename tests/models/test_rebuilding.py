"""Graphs with attention, and graphs as converters write them, against plain onnxruntime."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx.helper import make_node
from onnxruntime.transformers.float16 import convert_float_to_float16
from torch import nn

from msml.models.files.opened import open_model
from msml.models.hardening.adapters import block_shapes, run_blocks
from msml.models.hardening.support import hardening_support
from msml.models.onnx.rebuild import CannotRebuildError
from msml.models.weights import save_weights
from tests.conftest import ROOT
from tests.models.helpers import eager, random_faces, unit
from tests.models.onnx_helpers import write_graph
from tests.models.transformers import stirred_timm, vit, write_with_pytorch

CONVERTED = ROOT / "tests/fixtures/converters"
RANDOM = np.random.default_rng(0)


def opened(file):
    return open_model(file, model_input="insightface")


def plainly(file, faces):
    session = onnxruntime.InferenceSession(file)
    [port], images = session.get_inputs(), (faces / 127.5 - 1).astype(np.float32)
    images = images if port.shape[3] == 3 else images.transpose(0, 3, 1, 2)
    batch = port.shape[0] if isinstance(port.shape[0], int) else 1
    rows = [session.run(None, {port.name: x[None].repeat(batch, 0)})[0][0] for x in images]
    return unit(np.stack(rows))


def assert_rebuilt(file, like=None, tolerance=1e-4):
    """The copy takes three faces at once, whatever batch the file takes."""
    network = opened(file).network()
    faces = random_faces(3, network.backbone.input.size)
    expected = plainly(like or file, faces)
    assert np.abs(expected[0] - expected[1]).max() > 3 * tolerance
    assert unit(eager(network, faces).embedding) == pytest.approx(expected, abs=tolerance)
    return network


class SequenceFirst(nn.Module):
    """PyTorch's own attention, which merges the batch with the heads, and a flattened grid."""

    def __init__(self):
        super().__init__()
        self.patches, self.embedding = nn.Conv2d(3, 8, 9, 9), nn.Linear(9 * 8, 16)
        self.block = nn.TransformerEncoderLayer(8, 2, 16, norm_first=True)

    def forward(self, images):
        tokens = self.block(self.patches(images).flatten(2).permute(2, 0, 1))
        return self.embedding(tokens.transpose(0, 1).flatten(1))


class Squeezed(nn.Sequential):
    """The old exporter writes a `squeeze` as a branch."""

    def forward(self, images):
        return super().forward(images).squeeze(-1).squeeze(-1)


def swin():
    shape = {"img_size": 32, "window_size": 4, "embed_dim": 8, "depths": (2, 1)}
    return stirred_timm("swin_tiny_patch4_window7_224", **shape, num_heads=(2, 2))


@pytest.mark.parametrize(
    ("build", "options", "sides"),
    [
        (vit, {}, [4] * 3),
        (vit, {"opset": 14, "batch": 2}, [4] * 3),
        (vit, {"opset": 18, "dynamo": True}, [4] * 3),
        (lambda: vit(class_token=False, global_pool="avg"), {"batch": 1}, [4] * 5),
        (swin, {"batch": 1}, [8] * 4 + [4] * 2),
        (SequenceFirst, {"batch": 1}, [3] * 2),
    ],
    ids=["vit", "fixed batch", "new exporter", "no class token", "windows", "sequence first"],
)
def test_transformers_offer_their_tokens_as_maps(build, options, sides, tmp_path):
    network = assert_rebuilt(write_with_pytorch(tmp_path / "m.onnx", build(), **options))
    assert [shape[1:] for shape in block_shapes(network.backbone).values()] == [
        (side, side) for side in sides
    ]


def test_a_changed_map_goes_back_among_the_tokens(tmp_path):
    model, images = vit(reg_tokens=2), torch.randn(2, 3, 32, 32)
    file = write_with_pytorch(tmp_path / "m.onnx", model)
    save_weights(tmp_path / "m.safetensors", opened(file).network())
    backbone = open_model(tmp_path / "m.safetensors").network().backbone
    after_first_block, change = list(block_shapes(backbone))[2], torch.randn(16)

    def in_the_map(place, features):
        if place == after_first_block:
            features = features.clone()
            features[:, :, 1, 2] += change
        return features

    def in_the_tokens(_, __, tokens):
        tokens[:, 3 + 1 * 4 + 2] += change

    with torch.no_grad():
        before = model(images)
        model.blocks[0].register_forward_hook(in_the_tokens)
        assert (model(images) - before).abs().max() > 1e-2
        found = run_blocks(backbone, images, in_the_map)
        torch.testing.assert_close(found, model(images), atol=1e-4, rtol=0)


def test_edgeface(models):
    backbone = assert_rebuilt(models / "edgeface_xs.onnx").backbone
    blocks = [(32, 28, 28)] * 3 + [(64, 14, 14)] * 3 + [(100, 7, 7)] * 9 + [(192, 3, 3)] * 3
    assert list(block_shapes(backbone).values()) == blocks
    assert [layer.kind for layer in backbone.graph.layers].count("gelu") == len(blocks)


@pytest.mark.parametrize("name", ["keras", "keras-attention", "onnxsim", "float16"])
def test_files_from_converters(name):
    file, is_half = CONVERTED / f"{name}.onnx", name == "float16"
    network = assert_rebuilt(file, *[CONVERTED / "keras.onnx", 2e-3] * is_half)
    assert {shape[0] for shape in block_shapes(network.backbone).values()} == {8}
    assert hardening_support(opened(file)).kind == "inside"


def test_float16_with_its_nodes_out_of_order(tmp_path):
    model = convert_float_to_float16(onnx.load(CONVERTED / "keras.onnx"), keep_io_types=True)
    with pytest.raises(onnx.checker.ValidationError, match="topologically sorted"):
        onnx.checker.check_model(model)
    onnx.save(model, tmp_path / "m.onnx")
    assert_rebuilt(tmp_path / "m.onnx", CONVERTED / "keras.onnx", 2e-3)
    assert hardening_support(opened(tmp_path / "m.onnx")).kind == "inside"


def test_a_branch_on_a_shape(tmp_path):
    model = Squeezed(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.AdaptiveMaxPool2d(1))
    assert_rebuilt(write_with_pytorch(tmp_path / "m.onnx", model, opset=11))


def node(operator, inputs, output="m", **attributes):
    return make_node(operator, inputs.split(), [output], **attributes)


def graph_around(file, *middle, opset=18, **constants):
    """A convolution to `c`, of shape (8, 8, 8), then `middle` up to `m`, then one row a face."""
    nodes = [node("Conv", "x w", "c", strides=[2, 2]), *middle, node("Flatten", "m", "y")]
    arrays = {"w": np.random.default_rng(0).normal(size=(8, 3, 2, 2))}
    write_graph(file, nodes, arrays | {name: np.array(v) for name, v in constants.items()})
    model = onnx.load(file)
    model.opset_import[0].version = opset
    onnx.save(model, file)
    return file


WINDOW = {"kernel_shape": [3, 3], "strides": [2, 2]}
FILTERS, ROW = RANDOM.normal(size=(8, 8, 3, 3)), RANDOM.normal(size=8)
TO_LAST, TO_FIRST = {"perm": [0, 2, 3, 1]}, {"perm": [0, 3, 1, 2]}
FORMS = {
    "same upper": ([node("Conv", "c k", auto_pad="SAME_UPPER", **WINDOW)], {"k": FILTERS}),
    "same lower": ([node("Conv", "c k", auto_pad="SAME_LOWER", **WINDOW)], {"k": FILTERS}),
    "uneven max": ([node("MaxPool", "c", pads=[0, 0, 1, 1], **WINDOW)], {}),
    "uneven mean": ([node("AveragePool", "c", auto_pad="SAME_UPPER", **WINDOW)], {}),
    "sum": ([node("Relu", "c", "r"), node("Sum", "c r c")], {}),
    "norm": (
        [
            node("Mul", "c c", "squares"),
            node("ReduceSum", "squares k", "sum"),
            node("Sqrt", "sum", "norm"),
            node("Div", "c norm"),
        ],
        {"k": [1]},
    ),
    "slice without axes": ([node("Slice", "c a b")], {"a": [0, 1, 2], "b": [2**62, 5, -1]}),
    "strided slice": ([node("Slice", "c a b k s")], {"a": [1], "b": [8], "k": [-1], "s": [2]}),
    "pad with axes": ([node("Pad", "c p v k")], {"p": [1, 2, 0, 3], "v": 0.5, "k": [-1, 2]}),
    "early softmax": ([node("Softmax", "c", "s", axis=2), node("Mul", "c s")], {"opset": 11}),
    "instance norm": ([node("InstanceNormalization", "c k k")], {"k": ROW}),
    "layer norm": ([node("LayerNormalization", "c k", axis=2)], {"k": FILTERS[:, :, 0, 0]}),
    "attention": ([node("Attention", "c c c")], {"opset": 23}),
    "einsum": ([node("Einsum", "c k", equation="bchw,dc->bhdw")], {"k": FILTERS[:5, :, 0, 0]}),
    "where": ([node("Less", "c k", "low"), node("Where", "low k c")], {"k": 0.3}),
    "tile": ([node("Tile", "c k")], {"k": [1, 2, 1, 3]}),
    "space to depth": ([node("SpaceToDepth", "c", blocksize=2)], {}),
    "gelu": ([node("Gelu", "c", approximate="tanh")], {"opset": 20}),
    **{
        name: ([node(name, "c")], {})
        for name in ("Abs", "Elu", "Mish", "Softplus", "GlobalMaxPool")
    },
}


@pytest.mark.parametrize("form", FORMS)
def test_forms_of_operators(form, tmp_path):
    nodes, constants = FORMS[form]
    assert_rebuilt(graph_around(tmp_path / "m.onnx", *nodes, **constants))


def test_transposes_around_every_layer_of_a_map_with_as_many_channels_as_columns(tmp_path):
    nodes = [
        node("Transpose", "c", "last", **TO_LAST),
        node("PRelu", "last slopes", "a"),
        node("Transpose", "a", "first", **TO_FIRST),
        node("Conv", "first k", "b", pads=[1] * 4),
        node("Transpose", "b", "b_last", **TO_LAST),
        node("Add", "a b_last"),
    ]
    network = assert_rebuilt(graph_around(tmp_path / "m.onnx", *nodes, k=FILTERS, slopes=ROW))
    output = eager(network, random_faces(2, 16))
    assert torch.equal(output.stages[-1], output.embedding.view(2, 8, 8, 8).permute(0, 3, 1, 2))


def test_slopes_without_their_axes_belong_to_the_channels(tmp_path):
    old, new = (
        graph_around(tmp_path / f"{slopes.ndim}.onnx", node("PRelu", "c k"), k=slopes)
        for slopes in (ROW, ROW.reshape(8, 1, 1))
    )
    assert_rebuilt(old, like=new)


@pytest.mark.parametrize(
    ("middle", "operator"),
    [
        ([node("LRN", "c", size=3)], "LRN"),
        ([node("Pow", "k c")], "Pow"),
        ([node("Cast", "c", "whole", to=6), node("Cast", "whole", to=1)], "Cast"),
    ],
    ids=["unknown", "unusual form", "other results"],
)
def test_the_operator_that_forces_hardening_around_is_named(middle, operator, tmp_path):
    model = opened(graph_around(tmp_path / "m.onnx", *middle, k=1.1))
    with pytest.raises(CannotRebuildError, match=rf"m\.onnx.*operator {operator}"):
        model.network()
    support = hardening_support(model)
    assert (support.kind, support.operator) == ("around", operator)
