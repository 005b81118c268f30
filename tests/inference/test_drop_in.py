"""`msml-export --like`: the file is called as its original is, by the code that ran that one."""

import os
import subprocess

import cv2
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper
from torch import nn
from torch.nn.functional import normalize

import masks
from msml import MSMLError, Recognizer
from msml.cli.export import main
from msml.drawn_people import draw_face
from msml.image_files import find_images
from msml.images import read_image, write_image
from msml.inference.exporting.export import export
from msml.models import load_model
from msml.models.hardening.adapters import block_shapes
from msml.models.weights import save_weights
from msml.training import harden
from tests.cli.test_export import INSIGHTFACE
from tests.conftest import ROOT
from tests.matching.toys import CALIBRATION
from tests.models.helpers import eager, random_faces, stirred, tiny_network, unit, with_repairs
from tests.models.onnx_helpers import write_like_insightface
from tests.models.transformers import vit, write_with_pytorch

OPENCV = """
import sys, cv2, numpy as np
assert cv2.__version__.startswith("4.")
model = cv2.FaceRecognizerSF.create(sys.argv[1], "")
np.save(sys.argv[3], np.vstack([model.feature(f[..., ::-1].copy()) for f in np.load(sys.argv[2])]))
"""
OPENCV_SCALED = """
import sys, cv2, numpy as np
net, rows = cv2.dnn.readNet(sys.argv[1]), []
for face in np.load(sys.argv[2]):
    net.setInput(cv2.dnn.blobFromImage(face, 1 / 127.5, mean=(127.5,) * 3))
    rows.append(net.forward())
np.save(sys.argv[3], np.vstack(rows))
"""


@pytest.fixture
def judge(required, tmp_path):
    def embed(name, code, file, faces):
        default = f".venv-{name}/bin/python"
        python = ROOT / os.environ.get(f"MSML_{name.upper()}_PYTHON", default)
        required(python.exists(), f"no {python}; run `make judges`")
        np.save(tmp_path / "faces.npy", faces)
        files = [file, tmp_path / "faces.npy", tmp_path / "out.npy"]
        subprocess.run([python, "-c", code, *files], check=True, cwd=tmp_path)
        return unit(np.load(tmp_path / "out.npy"))

    return embed


def ports(file):
    session = onnxruntime.InferenceSession(file)
    return [(p.name, p.shape, p.type) for p in (*session.get_inputs(), *session.get_outputs())]


def test_sface_is_hardened_and_runs_where_it_did(models, faces, judge, tmp_path):
    sface, output, bare = models / "sface.onnx", tmp_path / "hard.onnx", faces / "mfr2/bare"
    settings = ["train.steps=9", "train.max_steps=3", "train.batch_size=2", "train.lr=0.2"]
    settings.append("train.segmentation_lr=0")  # An untrained finder leaves the repairs on.
    trial = harden(sface, find_images(bare)[::4], output, settings=settings)
    assert main([str(trial.run), str(output), "--like", str(sface)]) == 0

    face = read_image(find_images(bare)[1])
    shown = np.stack([face, masks.occluder("block")(face, np.random.default_rng(0))[0]])
    trained, original, exported = map(Recognizer.load, (trial.run, sface, output))
    expected = trained.embed(shown)
    assert abs(expected[1] - original.embed(shown)[1]).max() > 2e-3
    opencv = cv2.FaceRecognizerSF.create(str(output), "")
    for found in (
        unit(np.vstack([opencv.feature(each[..., ::-1].copy()) for each in shown])),
        judge("opencv4", OPENCV, output, shown),
        [judge("insightface", INSIGHTFACE, output, shown[1:])[0]],
    ):
        assert found[-1] == pytest.approx(expected[1], abs=2e-4)
    assert ports(output) == ports(sface)
    assert exported.space == original.space
    assert abs(exported.segment(shown) - trained.segment(shown)).max() < 1e-3
    onnx.checker.check_model(output, full_check=True)


def test_a_transformer_trains_and_becomes_a_drop_in(judge, tmp_path):
    original = write_with_pytorch(tmp_path / "vit.onnx", vit(img_size=112, patch_size=16), 112)
    faces, output = np.stack([draw_face(person, 0) for person in range(40)]), tmp_path / "out.onnx"
    for number, face in enumerate(faces):
        write_image(tmp_path / f"faces/{number}.png", face)
    settings = ["train.steps=9", "train.max_steps=3", "train.batch_size=2", "train.lr=0.2"]
    settings.append("train.segmentation_lr=0")
    trial = harden(original, tmp_path / "faces", output, model_input="raw", settings=settings)
    export(trial.run, output, like=original)

    shown = random_faces(2)
    expected = Recognizer.load(trial.run).embed(shown)
    assert abs(expected - Recognizer.load(original, model_input="raw").embed(shown)).max() > 1e-3
    assert ports(output) == ports(original)
    opencv = cv2.FaceRecognizerSF.create(str(output), "")
    for found in (
        Recognizer.load(output).embed(shown),
        unit(np.vstack([opencv.feature(each[..., ::-1].copy()) for each in shown])),
        judge("opencv4", OPENCV, output, shown),
    ):
        assert found == pytest.approx(expected, abs=2e-4)


def test_a_plain_export_of_a_hardened_model_keeps_its_promises(judge, tmp_path):
    """Its norm is bounded from below only, which is a form that OpenCV crashes on."""
    backbone, weights = tiny_network(segmentation=False, input_size=112), tmp_path / "m.safetensors"
    original = write_like_insightface(tmp_path / "t.onnx", backbone, after=normalize)
    network = load_model(original).network
    places = list(block_shapes(network.backbone))[-3:-1]
    network = stirred(with_repairs(network, places=places, width=16))
    network.add_realigner().kind.bias[2] = 99  # Every face is moved, as if in a mask.
    save_weights(weights, network, calibration=CALIBRATION)
    export(weights, tmp_path / "m.onnx")
    faces = random_faces(7)
    expected = eager(network, faces)
    found = judge("opencv4", OPENCV_SCALED, tmp_path / "m.onnx", faces)
    assert found == pytest.approx(unit(expected.embedding), abs=2e-4)
    before, after = (
        Recognizer.load(file).compare(faces, faces).threshold
        for file in (weights, tmp_path / "m.onnx")
    )
    assert abs(before - CALIBRATION.threshold).max() > 0.01
    assert after == pytest.approx(before, abs=1e-3)

    assert main([str(tmp_path / "m.onnx"), str(tmp_path / "mask.onnx"), "--mask"]) == 0
    feed = {"faces": (faces.transpose(0, 3, 1, 2) / 127.5 - 1).astype(np.float32)}
    [covered] = onnxruntime.InferenceSession(tmp_path / "mask.onnx").run(["covered"], feed)
    assert covered == pytest.approx(Recognizer(network).segment(faces), abs=1e-3)


def test_ports_keep_names_that_the_exporter_gives_to_inner_values(tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 4, 4, 4), nn.Flatten(), nn.Linear(64, 16), nn.Tanh())
    original = onnx.load(write_with_pytorch(tmp_path / "t.onnx", model, 16))
    graph = original.graph
    graph.input[0].name = graph.node[0].input[0] = "conv2d"
    graph.output[0].name = graph.node[-1].output[0] = "linear"
    onnx.save(original, file := tmp_path / "t.onnx")
    export(file, tmp_path / "m.onnx", like=file, model_input="per-image")
    assert ports(tmp_path / "m.onnx") == ports(file)
    feed = {"conv2d": np.random.default_rng(0).normal(size=(2, 3, 16, 16)).astype(np.float32)}
    before, after = (
        onnxruntime.InferenceSession(each).run(None, feed) for each in (file, tmp_path / "m.onnx")
    )
    assert after[0] == pytest.approx(before[0], abs=1e-4)


def theirs(path, shape, kind=TensorProto.FLOAT, second=None, **metadata):
    """A linear recogniser of 16 numbers, of unit length if a `second` output is made from them."""
    weight = np.random.default_rng(0).normal(size=(np.prod(shape[1:]), 16)).astype(np.float32)
    nodes = [
        helper.make_node("Cast", ["in"], ["float"], to=TensorProto.FLOAT),
        helper.make_node("Flatten", ["float"], ["flat"]),
        helper.make_node("MatMul", ["flat", "weight"], ["long" if second else "out"]),
    ]
    outputs = [helper.make_tensor_value_info("out", TensorProto.FLOAT, [shape[0], 16])]
    if second:
        nodes.append(helper.make_node(second, ["long"], ["norm"], axes=[1]))
        nodes.append(helper.make_node("Div", ["long", "norm"], ["out"]))
        outputs.insert(0, helper.make_tensor_value_info("norm", TensorProto.FLOAT, [shape[0], 1]))
    takes = [helper.make_tensor_value_info("in", kind, shape)]
    graph = helper.make_graph(
        nodes, "g", takes, outputs, [numpy_helper.from_array(weight, "weight")]
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
    helper.set_model_props(model, metadata)
    onnx.save(model, path)
    return path


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    network = tiny_network(segmentation=False)
    path = tmp_path_factory.mktemp("ours") / "ours.safetensors"
    save_weights(path, network)
    return path, network


def test_any_model_takes_on_an_unusual_interface(ours, tmp_path, caplog):
    metadata = {"channel_order": "BGR", "licence": "theirs", "cosine_threshold": "0.3"}
    original = theirs(
        tmp_path / "t.onnx", ["n", 112, 96, 3], TensorProto.UINT8, "ReduceL2", **metadata
    )
    export(ours[0], tmp_path / "m.onnx", like=original)
    assert ports(tmp_path / "m.onnx") == ports(original)
    session, faces = onnxruntime.InferenceSession(tmp_path / "m.onnx"), random_faces(3)
    length, embedding = session.run(None, {"in": faces[:, :, 8:104, ::-1].copy()})
    faces[:, :, :8] = faces[:, :, 104:] = 0
    expected = eager(ours[1], faces).embedding.numpy()
    assert embedding == pytest.approx(unit(expected), abs=1e-4)
    assert length[:, 0] == pytest.approx(np.linalg.norm(expected, axis=1), rel=1e-4)
    kept = session.get_modelmeta().custom_metadata_map
    assert kept["licence"] == "theirs" and "cosine_threshold" not in kept
    assert "Enrol every face again" in caplog.text


def test_a_branch_that_resizes_its_maps_loads_in_opencv_4(judge, tmp_path):
    network = tiny_network(masking={"stages": [2], "blocks": 0})
    config = network.config.model_copy(deep=True)
    config.segmentation.design = "lite"
    network = type(network)(config, network.backbone).eval()
    save_weights(tmp_path / "m.safetensors", network)
    original = theirs(tmp_path / "t.onnx", [1, 3, 112, 112])
    export(tmp_path / "m.safetensors", tmp_path / "m.onnx", like=original, like_input="raw")
    faces = random_faces(2)
    expected = unit(eager(network, faces).embedding)
    assert judge("opencv4", OPENCV, tmp_path / "m.onnx", faces) == pytest.approx(expected, abs=1e-3)


def test_a_declared_input_is_carried_on(models, faces, tmp_path, caplog):
    original, weights = models / "mobilefacenet.onnx", tmp_path / "m.safetensors"
    network = stirred(with_repairs(load_model(original, model_input="imagenet").network), -9)
    save_weights(weights, network)
    export(weights, tmp_path / "m.onnx", like=original)
    assert "Enrol" not in caplog.text
    face = read_image(find_images(faces / "mfr2/bare")[0])[None]
    fed = (face - [123.675, 116.28, 103.53]) / [58.395, 57.12, 57.375]
    feed = {"input0": fed.transpose(0, 3, 1, 2).astype(np.float32)}
    before, after = (
        onnxruntime.InferenceSession(f).run(None, feed) for f in (original, tmp_path / "m.onnx")
    )
    assert after[0] == pytest.approx(before[0], abs=1e-3)
    assert Recognizer.load(tmp_path / "m.onnx").model_input.pixels == "imagenet"


def test_an_output_that_no_other_model_can_give_is_refused(ours, tmp_path):
    original = theirs(tmp_path / "t.onnx", [1, 3, 112, 112], second="ReduceMean")
    with pytest.raises(MSMLError, match=r"'norm'.*neither the embedding nor its length"):
        export(ours[0], tmp_path / "m.onnx", like=original, like_input="raw")
    with pytest.raises(MSMLError, match="being read"):
        export(ours[0], original, like=original)
    assert [path.name for path in tmp_path.iterdir()] == ["t.onnx"]
