"""`msml-export --int8`."""

import json

import cv2
import numpy as np
import onnxruntime
import pytest
from onnx.helper import make_node

from msml import Recognizer
from msml.cli.export import main
from msml.image_files import find_images
from msml.images import write_image
from msml.inference.exporting.int8 import quantise, round_weights
from msml.inference.exporting.onnx_file import OnnxModel
from msml.matching import save_calibrated
from msml.models import load_model
from msml.models.files.opened import open_model
from msml.models.weights import save_weights
from tests.inference.test_around import write_original
from tests.inference.test_drop_in import ports
from tests.matching.toys import CALIBRATION
from tests.models.helpers import random_faces, tiny_network, unit
from tests.models.onnx_helpers import write_graph, write_like_insightface


def test_each_output_is_rounded_in_steps_of_its_own():
    weights = np.array([[127, -63.6, 0.4], [0, 0, 0], [0.01, -1.27, 0.506]], np.float32)
    steps, scales = round_weights(weights)
    assert steps.dtype == np.int8 and steps.tolist() == [[127, -64, 0], [0, 0, 0], [1, -127, 51]]
    assert scales.ravel() == pytest.approx([1, 1, 0.01])


def test_a_drop_in_file_is_a_third_of_the_size(models, faces, tmp_path, capsys):
    original, output = models / "mobilefacenet.onnx", tmp_path / "int8.onnx"
    files = find_images(faces / "cfp/gallery")
    (folder := tmp_path / "faces").mkdir()
    for number, file in enumerate(files[:16]):
        (folder / f"{number}.jpg").write_bytes(file.read_bytes())
    words = [original, output, "--like", original, "--int8", folder, "--model-input", "imagenet"]
    assert main([*map(str, words), "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)["cosine"]
    assert output.stat().st_size < original.stat().st_size / 3 and ports(output) == ports(original)

    before, after = Recognizer.load(original, model_input="imagenet"), Recognizer.load(output)
    expected = before.embed(files[16:24])
    cosine = (after.embed(files[16:24]) * expected).sum(1).mean()
    assert 0.999 < cosine < 0.99999 and printed["clean"] == pytest.approx(cosine, abs=3e-4)
    assert after.space == before.space == load_model(output).network.backbone.space

    network = cv2.dnn.readNetFromONNX(str(output))
    network.setInput(after.model_input.feed(cv2.imread(str(files[16]))[None, ..., ::-1]))
    assert unit(network.forward())[0] @ expected[0] > 0.998


@pytest.fixture
def export(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number, face in enumerate(random_faces(8)):
        write_image(f"faces/{number}.png", face)
    return lambda words: main(words.split())


def test_a_calibrated_drop_in_stays_one_in_8_bits_and_may_give_its_mask(export, tmp_path, capsys):
    write_like_insightface(tmp_path / "theirs.onnx", tiny_network(segmentation=False))
    save_weights("m.safetensors", network := tiny_network())
    assert export("m.safetensors both.onnx --like theirs.onnx --mask") == 0
    assert export("m.safetensors drop-in.onnx --like theirs.onnx") == 0
    save_calibrated("drop-in.onnx", "calibrated.onnx", CALIBRATION)
    int8 = "--int8 faces --no-align"
    assert export(f"calibrated.onnx small.onnx {int8} --like theirs.onnx --mask") == 0
    faces, plain = random_faces(1, network.backbone.input.size), Recognizer(network)
    feed = {ports("theirs.onnx")[0][0]: faces.transpose(0, 3, 1, 2) / np.float32(127.5) - 1}
    for file, tolerance in [("both.onnx", 1e-3), ("small.onnx", 3e-2)]:
        assert ports(file)[:-1] == ports("theirs.onnx")
        embedding, covered = onnxruntime.InferenceSession(file).run(None, feed)
        assert unit(embedding) == pytest.approx(plain.embed(faces), abs=tolerance)
        assert covered == pytest.approx(plain.segment(faces), abs=tolerance)
    assert Recognizer.load("small.onnx").calibration == CALIBRATION

    write_original("other.onnx")
    assert export(f"calibrated.onnx no.onnx {int8} --like other.onnx") == 1
    assert "Leave out --like" in capsys.readouterr().err
    assert export(f"small.onnx no.onnx {int8}") == 1
    assert "quantised or float16 already" in capsys.readouterr().err


def test_a_calibrated_graph_that_cannot_be_rebuilt_is_rounded_as_it_is(export, tmp_path):
    write_original("theirs.onnx")
    save_calibrated("theirs.onnx", "calibrated.onnx", CALIBRATION)
    assert export("calibrated.onnx small.onnx --int8 faces --no-align") == 0
    sizes = [(tmp_path / name).stat().st_size for name in ("small.onnx", "calibrated.onnx")]
    assert sizes[0] < sizes[1] / 2 and ports("small.onnx") == ports("theirs.onnx")
    before, after = map(Recognizer.load, ("calibrated.onnx", "small.onnx"))
    assert after.calibration == CALIBRATION
    assert after.embed(random_faces(2)) == pytest.approx(before.embed(random_faces(2)), abs=1e-2)


def test_thresholds_are_dropped_where_8_bits_move_the_embeddings(tmp_path, caplog):
    """One huge weight on a dead input leaves the others of its row no steps."""
    weights = np.random.default_rng(0).normal(size=(16, 4 * 8 * 8))
    weights[:, 0], filters = 600, np.eye(4, 3, -1).reshape(4, 3, 1, 1)
    nodes = [
        make_node("Conv", ["x", "filters"], ["c"], strides=[2, 2]),
        make_node("Flatten", ["c"], ["row"]),
        make_node("Gemm", ["row", "weights"], ["y"], transB=1),
    ]
    file = write_graph(tmp_path / "m.onnx", nodes, {"filters": filters, "weights": weights})
    model = open_model(file, model_input="insightface")
    exported = OnnxModel(model.onnx.graph, model.facts.with_threshold(0.4))
    result, agreement = quantise(exported, list(random_faces(8)))
    assert agreement.clean < 0.995 and result.facts.threshold is None
    assert "no threshold" in caplog.text


@pytest.mark.parametrize(
    ("name", "count", "message"), [("m.onnx", 3, "8 or more"), ("m.safetensors", 8, "is for ONNX")]
)
def test_refusals_write_nothing(tmp_path, capsys, name, count, message):
    save_weights(source := tmp_path / "source.safetensors", tiny_network())
    for number, face in enumerate(random_faces(count)):
        write_image(tmp_path / f"faces/{number}.png", face)
    assert main([str(source), str(tmp_path / name), "--int8", str(tmp_path / "faces")]) != 0
    assert message in capsys.readouterr().err and not (tmp_path / name).exists()
