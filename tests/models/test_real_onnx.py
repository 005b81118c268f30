"""Real recognisers, and the forms in which people have them, against plain onnxruntime."""

import json
import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx.helper import make_attribute, make_node, make_tensor_value_info

from msml import MSMLError, Recognizer
from msml.cli import inspect
from msml.data.pairs import load_pairs, write_pairs
from msml.images import read_image
from msml.models import load_model
from msml.models.files.opened import open_model
from msml.models.weights import save_weights
from tests.models.helpers import eager, harden, unit
from tests.models.onnx_helpers import edit, step, write_graph

MEAN = np.array([123.675, 116.28, 103.53]).reshape(3, 1, 1)
STD = np.array([58.395, 57.12, 57.375]).reshape(3, 1, 1)
FROM_UNIT, FROM_BGR = step("Mul", 255.0), step("Gather", [2, 1, 0], axis=1)
FROM_IMAGENET = [step("Mul", STD), step("Add", MEAN)]
FROM_NHWC = step("Transpose", perm=[0, 3, 1, 2])


@pytest.fixture(scope="module")
def people(faces):
    return np.stack([read_image(file) for file in sorted((faces / "varied").iterdir())[:40:20]])


@pytest.fixture(scope="module")
def raw(models, tmp_path_factory):
    """MobileFaceNet on raw pixels: like SFace, in a fifth of the time."""
    file = tmp_path_factory.mktemp("raw") / "raw.onnx"
    return edit(models / "mobilefacenet.onnx", file, step("Sub", MEAN), step("Div", STD))


def plainly(file, faces, mean=0, std=1):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    session = onnxruntime.InferenceSession(file, options)
    images = ((faces.transpose(0, 3, 1, 2) - mean) / std).astype(np.float32)
    feeds = [{session.get_inputs()[0].name: image[None]} for image in images]
    rows = np.concatenate([session.run(None, feed)[0] for feed in feeds])
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


@pytest.fixture(scope="module")
def expected(raw, people):
    return plainly(raw, people)


def assert_embeds(file, faces, expected, model_input=None):
    """In onnxruntime, and rebuilt with hardening's parts around it, in one space."""
    model = Recognizer.load(file, device="cpu", model_input=model_input)
    network = load_model(file, model_input=model_input).network
    assert Recognizer(network).space == model.space
    assert len(network.backbone.stage_channels) == 4
    for found in (model.embed(faces), unit(eager(harden(network), faces).embedding)):
        assert (found * expected).sum(1).min() > 0.9999
    return model


@pytest.mark.parametrize("name", ["sface", "face_recognition_sface_2021dec_int8bq"])
def test_sface(models, people, name):
    model = assert_embeds(models / f"{name}.onnx", people, plainly(models / "sface.onnx", people))
    assert (model.model_input.pixels, model.model_input.source) == ("raw", "graph")


def test_mobilefacenet(models, people):
    file = models / "mobilefacenet.onnx"
    declared = assert_embeds(file, people, plainly(file, people, MEAN, STD), "imagenet")
    tested = Recognizer.load(file)
    assert tested.model_input.source == "tested" and tested.space == declared.space


@pytest.mark.parametrize(
    ("steps", "metadata", "declared"),
    [
        ([FROM_UNIT], {"pixel_mean": "0", "pixel_std": "255.0"}, None),
        ([FROM_UNIT], {"pixel_mean": "127.5", "pixel_std": "127.5"}, "unit"),
        ([FROM_BGR], {"channel_order": "bgr"}, None),
        ([step("Slice", [-1], [-4], [1], [-1])], {}, "BGR"),
        ([FROM_BGR, *FROM_IMAGENET], {}, "imagenet,bgr"),
        (FROM_IMAGENET, {"pixel_mean": str(MEAN.ravel().tolist()), "pixel_std": str(STD.T)}, None),
    ],
)
def test_described_inputs(raw, people, expected, tmp_path, steps, metadata, declared):
    file = edit(raw, tmp_path / "m.onnx", *steps, metadata=metadata)
    assert_embeds(file, people, expected, declared)


@pytest.mark.parametrize("first", [[], [step("Sub", [1.0, 2, 3]), step("Add", [1.0, 2, 3])]])
def test_channels_last(raw, people, expected, tmp_path, first):
    file = edit(raw, tmp_path / "m.onnx", *first, FROM_NHWC, shape=["N", 112, 112, 3])
    assert assert_embeds(file, people, expected).model_input.layout == "NHWC"
    assert open_model(file).onnx.interface.input.shape == ["N", 112, 112, 3]


@pytest.mark.parametrize("mode", ["constant", "edge"])
def test_a_narrow_model_sees_the_middle_columns(raw, people, tmp_path, mode):
    widen = step("Pad", [0, 0, 0, 8] * 2, mode=mode)
    file = edit(raw, tmp_path / "m.onnx", widen, shape=[1, 3, 112, 96])
    narrow = people[:, :, 8:104]
    expected = plainly(file, narrow)
    assert assert_embeds(file, people, expected).embed(narrow) == pytest.approx(expected, abs=1e-4)
    save_weights(tmp_path / "m.safetensors", load_model(file).network)
    saved = Recognizer.load(tmp_path / "m.safetensors", device="cpu")
    assert saved.embed(narrow) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("place", [0, 1])
def test_an_embedding_beside_its_length(raw, people, expected, tmp_path, place):
    def add_length(model):
        model.graph.node.append(make_node("ReduceSumSquare", ["output0"], ["length"]))
        model.graph.output.insert(place, make_tensor_value_info("length", 1, [1, 1]))

    assert_embeds(edit(raw, tmp_path / "m.onnx", change=add_length), people, expected)


def test_old_batch_norms_that_are_not_spatial(people, models, tmp_path):
    def age(model):
        model.opset_import[0].version, model.ir_version = 8, 3
        for node in list(model.graph.node):
            if node.op_type == "BatchNormalization":
                node.attribute.append(make_attribute("spatial", 0))
            elif node.op_type == "Dropout":
                del node.input[1:]

    file = edit(models / "sface.onnx", tmp_path / "m.onnx", change=age)
    with pytest.raises(Exception, match="BatchNormalization"):
        plainly(file, people)
    assert_embeds(file, people, plainly(models / "sface.onnx", people))


def test_int8_activations_embed_but_cannot_be_rebuilt(raw, people, expected, tmp_path):
    steps = [
        step(operator, 1.0, np.uint8(0)) for operator in ("QuantizeLinear", "DequantizeLinear")
    ]
    file = edit(raw, tmp_path / "m.onnx", *steps)
    assert Recognizer.load(file).embed(people) == pytest.approx(expected, abs=1e-4)
    with pytest.raises(MSMLError, match=r"operator QuantizeLinear.*use the float file"):
        load_model(file)


def test_real_pairs_name_the_best_input(raw, faces, tmp_path, capsys):
    pairs = load_pairs(faces / "lfw/lfw_dev.bin")
    chosen = np.concatenate([np.flatnonzero(pairs.same == same)[:60:10] for same in (True, False)])
    images = [pairs.images[2 * pair + side] for pair in chosen for side in (0, 1)]
    write_pairs(tmp_path / "few.bin", images, pairs.same[chosen])
    file = edit(raw, tmp_path / "m.onnx", metadata={"pixel_mean": "0", "pixel_std": "255"})
    assert inspect.main([str(file), "--pairs", str(tmp_path / "few.bin"), "--json"]) == 0
    out, err = capsys.readouterr()
    report = json.loads(out)
    assert report["model_input"] == "unit" and report["best_model_input"] in ("raw", "raw,bgr")
    assert len(report["input_scores"]) == 14 and "indicates" not in err and "too few" in err


@pytest.fixture
def pack(raw, detector, tmp_path):
    """With the inputs and outputs of the models in InsightFace's `buffalo_l`."""
    nodes = [
        make_node("GlobalAveragePool", ["x"], ["mean"]),
        make_node("Flatten", ["mean"], ["row"]),
        make_node("MatMul", ["row", "w"], ["y"]),
    ]
    for name, side, length in [("1k3d68", 192, 3309), ("2d106det", 192, 212), ("genderage", 96, 3)]:
        weights = {"w": np.ones((3, length))}
        write_graph(tmp_path / f"{name}.onnx", nodes, weights, ("N", 3, side, side))
    shutil.copy(detector, tmp_path / "det_10g.onnx")
    shutil.copy(raw, tmp_path / "w600k_mbf.onnx")
    return tmp_path


def test_the_recogniser_in_a_pack_is_chosen(pack, people, expected, capsys):
    assert_embeds(pack, people, expected)
    assert inspect.main([str(pack)]) == 0 and "w600k_mbf.onnx" in capsys.readouterr().out
    for name in ("1k3d68", "2d106det", "genderage", "det_10g"):
        with pytest.raises(MSMLError, match=rf"{name}\.onnx: it is no face recogniser"):
            Recognizer.load(pack / f"{name}.onnx")
    shutil.copy(pack / "w600k_mbf.onnx", pack / "other.onnx")
    with pytest.raises(MSMLError, match=r"several recognisers.*other\.onnx, w600k_mbf\.onnx"):
        Recognizer.load(pack)


def test_a_weight_file_is_declared_like_its_original(raw, people, expected, tmp_path):
    file = edit(raw, tmp_path / "m.onnx", FROM_BGR, *FROM_IMAGENET)
    save_weights(tmp_path / "m.safetensors", load_model(file, model_input="unit").network)
    model = Recognizer.load(tmp_path / "m.safetensors", device="cpu", model_input="bgr imagenet")
    assert model.embed(people) == pytest.approx(expected, abs=1e-4)
    assert model.space != Recognizer.load(tmp_path / "m.safetensors").space
    assert onnx.load(file).graph.input[0].name == (
        load_model(tmp_path / "m.safetensors").network.backbone.interface.input.name
    )
