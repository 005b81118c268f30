"""Other people's ONNX recognisers, run as they are and rebuilt for training."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from onnx.helper import make_node

from msml import MSMLError, Recognizer
from msml.models import load_model
from msml.models.description import describe_model
from msml.models.weights import describe_network, rebuild_network, save_weights
from tests.models.helpers import eager, harden, random_faces, tiny_network, training_output, unit
from tests.models.onnx_helpers import write_graph, write_like_insightface

FACES = random_faces(3, 32)
WEIGHT = np.random.default_rng(0).normal(size=(4, 3, 3, 3))
FORMS = {
    "folded": {},
    "unfolded": {"fold": False},
    "batch of 1": {"batch": 1},
    "batch of 2": {"batch": 2},
    "raw pixels": {"before": lambda x: (x - 127.5) * (1 / 127.5)},
    "raw pixels, divided first": {"before": lambda x: (x / 255 - 0.5) / 0.5},
    "unit length": {"after": torch.nn.functional.normalize},
}


@pytest.mark.parametrize(
    ("backbone", "form"),
    [("iresnet18", form) for form in FORMS] + [("mobilefacenet", f) for f in list(FORMS)[:2]],
)
def test_runs_and_rebuilds(backbone, form, tmp_path):
    original = tiny_network(backbone, False, blocks=[1, 2, 1, 2])
    file = write_like_insightface(tmp_path / "m.onnx", original, **FORMS[form])
    expected = eager(original, FACES)
    embeddings = pytest.approx(unit(expected.embedding), abs=1e-4)
    assert Recognizer.load(file, device="cpu").embed(FACES) == embeddings
    assert describe_model(file)["pixel_mean"] == (0 if "raw" in form else 127.5)

    rebuilt = load_model(file).network
    found = eager(rebuilt, FACES)
    assert unit(found.embedding) == embeddings
    assert rebuilt.backbone.input.std == pytest.approx([127.5] * 3)
    assert [stage.shape for stage in found.stages] == [stage.shape for stage in expected.stages]
    # MobileFaceNet's first stage has no residual sum to mark its end.
    first = int(backbone == "mobilefacenet")
    torch.testing.assert_close(found.stages[first:], expected.stages[first:], atol=1e-3, rtol=1e-3)


@pytest.fixture(scope="module")
def folded(tmp_path_factory):
    file = tmp_path_factory.mktemp("onnx") / "m.onnx"
    return write_like_insightface(file, tiny_network(segmentation=False))


def test_a_rebuilt_network_trains_and_is_saved(folded, tmp_path):
    original = load_model(folded).network
    network = harden(copy.deepcopy(original))
    assert torch.equal(eager(network, FACES).embedding, eager(original, FACES).embedding)
    output = training_output(network, FACES)
    (output.embedding[0].sum() + output.mask_logits.mean()).backward()
    assert all(parameter.grad is not None for parameter in network.parameters())
    torch.optim.SGD(network.parameters(), lr=1e-3).step()
    save_weights(tmp_path / "m.safetensors", network)

    expected = unit(eager(network.eval(), FACES).embedding)
    found = Recognizer.load(tmp_path / "m.safetensors", device="cpu").embed(FACES)
    assert found == pytest.approx(expected, abs=1e-4)


def test_a_saved_graph_cannot_ask_for_a_huge_map(folded):
    network = load_model(folded).network
    description = describe_network(network)
    description["graph"]["layers"][0]["settings"]["padding"] = [10**6, 10**6]
    with pytest.raises(MSMLError, match="layer 1 gives a map of"):
        rebuild_network(description, network.state_dict())


def small_graph(file, *middle, constants=(), **options):
    """A convolution to `c`, then `middle` from `c` to `m`, then one row a face."""
    nodes = [make_node("Conv", ["x", "w"], ["c"]), *middle, make_node("Flatten", ["m"], ["y"])]
    return write_graph(file, nodes, {"w": WEIGHT, **dict(constants)}, **options)


def convolved(faces):
    images = torch.from_numpy(faces / 127.5 - 1).permute(0, 3, 1, 2)
    return torch.nn.functional.conv2d(images, torch.from_numpy(WEIGHT))


def test_float16(tmp_path):
    file = small_graph(tmp_path / "m.onnx", make_node("Relu", ["c"], ["m"]), dtype=np.float16)
    faces = random_faces(2, 16)
    expected = pytest.approx(unit(convolved(faces).relu().flatten(1)), abs=1e-3)
    assert Recognizer.load(file, device="cpu").embed(faces) == expected
    assert unit(eager(load_model(file).network, faces).embedding) == expected


def test_a_free_batch_axis_over_a_graph_for_one_face(tmp_path):
    reshape = make_node("Reshape", ["c", "shape"], ["m"])
    file = small_graph(tmp_path / "m.onnx", reshape, constants={"shape": np.array([1, -1])})
    faces = random_faces(3, 16)
    expected = pytest.approx(unit(convolved(faces).flatten(1)), abs=1e-5)
    assert Recognizer.load(file, device="cpu").embed(faces) == expected
    assert unit(eager(load_model(file).network, faces).embedding) == expected


@pytest.mark.parametrize(
    ("operator", "inputs", "attributes"),
    [
        ("LeakyRelu", [], {"alpha": 0.3}),
        ("HardSigmoid", [], {}),
        ("Sigmoid", [], {}),
        ("Tanh", [], {}),
        ("Clip", [np.array(0.0), np.array(6.0)], {}),
        ("Sub", [np.arange(4.0).reshape(4, 1, 1)], {}),
        ("Conv", [np.ones((2, 4, 2, 2))], {"pads": [0, 0, 1, 1]}),
        ("Pad", [np.array([0, 0, 1, 0, 0, 0, 0, 2])], {}),
        ("Slice", [np.array([1]), np.array([99]), np.array([1])], {}),
        ("Concat", [], {"axis": -3}),
        ("MaxPool", [], {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4}),
        ("AveragePool", [], {"kernel_shape": [3, 3], "pads": [1] * 4}),
        ("GlobalAveragePool", [], {}),
        ("ReduceMean", [], {"axes": [2, 3], "keepdims": 0}),
        ("LpNormalization", [], {"axis": 1}),
    ],
)
def test_operators_match_onnxruntime(operator, inputs, attributes, tmp_path):
    constants = {f"k{number}": array for number, array in enumerate(inputs)}
    node = make_node(operator, ["c", *constants], ["m"], **attributes)
    file, faces = small_graph(tmp_path / "m.onnx", node, constants=constants), random_faces(3, 16)
    expected = Recognizer.load(file, device="cpu").embed(faces)
    assert unit(eager(load_model(file).network, faces).embedding) == pytest.approx(
        expected, abs=1e-5
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"outputs": ["c", "m"]}, "not a row each"),
        ({"outputs": ["m"]}, "not a row each"),
        ({"shape": ["N", 3, 16, 18]}, "square RGB"),
        ({"shape": ["N", 3, 50_000, 50_000]}, "square RGB"),
    ],
)
def test_models_that_are_no_recognisers(options, message, tmp_path):
    file = small_graph(tmp_path / "m.onnx", make_node("Relu", ["c"], ["m"]), **options)
    with pytest.raises(MSMLError, match=rf"m\.onnx.*{message}"):
        Recognizer.load(file)


@given(data=st.data())
def test_a_damaged_file_is_rebuilt_or_refused(tmp_path_factory, data):
    file = small_graph(tmp_path_factory.getbasetemp() / "m.onnx", make_node("Relu", ["c"], ["m"]))
    content = bytearray(file.read_bytes())
    content[data.draw(st.integers(0, len(content) - 1))] = data.draw(st.integers(0, 255))
    file.write_bytes(content[: data.draw(st.none() | st.integers(0, len(content)))])
    try:
        assert load_model(file).network.backbone.embedding_size > 0
    except MSMLError as error:
        assert "m.onnx" in str(error)


def test_weights_quantised_at_an_early_opset(tmp_path):
    steps, scales = np.round(WEIGHT * 30).astype(np.int8), np.array([0.01, 0.02, 0.03, 0.04])
    nodes = [
        make_node("DequantizeLinear", ["steps", "scales"], ["w"], axis=0),
        make_node("Conv", ["x", "w"], ["c"]),
        make_node("Flatten", ["c"], ["y"]),
    ]
    file = write_graph(tmp_path / "m.onnx", nodes, {"steps": steps, "scales": scales})
    weight = load_model(file).network.backbone.layers[0].weight.detach().numpy()
    assert weight == pytest.approx(steps * scales.reshape(4, 1, 1, 1), abs=1e-6)


def test_colours_swapped_by_splitting_before_the_graph_scales_them(tmp_path):
    nodes = [
        make_node("Split", ["x"], ["b", "g", "r"], axis=1),
        make_node("Concat", ["r", "g", "b"], ["rgb"], axis=1),
        make_node("Div", ["rgb", "half"], ["doubled"]),
        make_node("Sub", ["doubled", "one"], ["scaled"]),
        make_node("Conv", ["scaled", "w"], ["c"]),
        make_node("Flatten", ["c"], ["y"]),
    ]
    constants = {"w": WEIGHT, "half": np.array(127.5), "one": np.array(1.0)}
    file, faces = write_graph(tmp_path / "m.onnx", nodes, constants), random_faces(2, 16)
    expected = pytest.approx(unit(convolved(faces).flatten(1)), abs=1e-5)
    assert Recognizer.load(file, model_input="bgr").embed(faces) == expected
    assert unit(eager(load_model(file, model_input="bgr").network, faces).embedding) == expected
