import json
import os
import subprocess

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx.helper import make_node, set_model_props

from msml import MSMLError, Recognizer
from msml.cli.export import main
from msml.inference.exporting import onnx_file as onnx_export
from msml.models import load_model
from msml.models.files.opened import open_model
from msml.models.weights import save_weights
from tests.conftest import ROOT
from tests.matching.toys import CALIBRATION
from tests.models.helpers import eager, random_faces, tiny_network, unit
from tests.models.onnx_helpers import write_graph, write_like_insightface
from tests.models.transformers import write_with_pytorch

INSIGHTFACE = """
import sys, numpy as np, insightface
model = insightface.model_zoo.get_model(sys.argv[1], providers=["CPUExecutionProvider"])
model.prepare(ctx_id=-1)
np.save(sys.argv[3], model.get_feat([face[..., ::-1].copy() for face in np.load(sys.argv[2])]))
"""


def export(network, folder, *flags):
    save_weights(folder / "model.safetensors", network, threshold=0.326)
    assert main([str(folder), str(folder / "m.onnx"), *flags]) == 0
    return folder / "m.onnx"


@pytest.fixture(scope="module")
def network():
    return tiny_network(masking={"stages": [2], "blocks": 0})


@pytest.fixture(scope="module")
def exported(network, tmp_path_factory):
    return export(network, tmp_path_factory.mktemp("export"))


@pytest.mark.parametrize("count", [1, 2, 7])
def test_its_metadata_is_enough_to_run_it_at_any_batch_size(exported, network, count):
    session = onnxruntime.InferenceSession(exported)
    metadata = session.get_modelmeta().custom_metadata_map
    (entry,), (result,) = session.get_inputs(), session.get_outputs()
    assert (entry.shape, result.shape) == (["batch", 3, 112, 112], ["batch", 16])
    assert (metadata["channel_order"], metadata["cosine_threshold"]) == ("RGB", "0.326")
    faces = random_faces(count, int(metadata["input_size"]))
    scaled = (faces - float(metadata["pixel_mean"])) / float(metadata["pixel_std"])
    (found,) = session.run(None, {entry.name: scaled.transpose(0, 3, 1, 2).astype(np.float32)})
    assert found == pytest.approx(eager(network, faces).embedding.numpy(), abs=1e-4)


def test_the_file_is_valid_and_holds_no_local_paths(exported):
    onnx.checker.check_model(exported, full_check=True)
    assert str(ROOT).encode() not in exported.read_bytes()
    assert sorted(path.name for path in exported.parent.iterdir()) == [
        "m.onnx",
        "model.safetensors",
    ]


def test_insightface_loads_it(exported, network, required, tmp_path):
    python = ROOT / os.environ.get("MSML_INSIGHTFACE_PYTHON", ".venv-insightface/bin/python")
    required(python.exists(), f"no {python}; set MSML_INSIGHTFACE_PYTHON")
    faces = random_faces(3)
    np.save(tmp_path / "faces.npy", faces)
    files = [exported, tmp_path / "faces.npy", tmp_path / "out.npy"]
    subprocess.run([python, "-c", INSIGHTFACE, *files], check=True, cwd=tmp_path)
    expected = eager(network, faces).embedding.numpy()
    assert np.load(tmp_path / "out.npy") == pytest.approx(expected, abs=1e-4)


def test_it_keeps_its_mask_inside_and_is_run_but_not_rebuilt(exported, network):
    model = Recognizer.load(exported, device="cpu")
    faces = random_faces(2)
    assert model.threshold == 0.326
    assert np.abs(model.segment(faces) - Recognizer(network).segment(faces)).max() < 1e-4
    with pytest.raises(MSMLError, match=r"not rebuilt.*\.safetensors"):
        load_model(exported)


def test_mask_output(network, tmp_path):
    model = Recognizer.load(export(network, tmp_path, "--mask"), device="cpu")
    faces = random_faces(2)
    assert np.abs(model.segment(faces) - Recognizer(network).segment(faces)).max() < 1e-4


def test_the_small_mask_inside_a_hardened_file_becomes_an_output(tmp_path):
    nodes = [
        make_node("Conv", ["x", "w"], ["logit"], strides=[4, 4]),
        make_node("Sigmoid", ["logit"], ["inner"]),
        make_node("Flatten", ["logit"], ["y"]),
    ]
    weights = {"w": np.random.default_rng(0).normal(size=(1, 3, 4, 4))}
    model = onnx.load(source := write_graph(tmp_path / "hardened.onnx", nodes, weights))
    set_model_props(model, {"msml_format": "1", "covered_tensor": "inner"})
    onnx.save(model, source)
    assert main([str(source), str(tmp_path / "m.onnx"), "--mask"]) == 0
    faces = random_faces(2, 16)
    feed = {"x": (faces.transpose(0, 3, 1, 2) / 127.5 - 1).astype(np.float32)}
    [covered] = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(["covered"], feed)
    assert covered == pytest.approx(open_model(source).onnx.run(faces, True)[1], abs=1e-4)


def test_a_small_grey_export_is_rebuilt_at_its_own_size(tmp_path):
    network, faces = tiny_network("lightcnn29", False), random_faces(2)
    rebuilt, threshold = load_model(export(network, tmp_path))
    assert (rebuilt.backbone.input.size, threshold) == (32, 0.326)
    expected = unit(eager(network, faces).embedding)
    assert unit(eager(rebuilt, faces).embedding) == pytest.approx(expected, abs=1e-4)


def test_a_foreign_file_with_its_own_scaling_exports_again(tmp_path, capsys):
    network, faces = tiny_network(segmentation=False), random_faces(2)
    source = write_like_insightface(
        tmp_path / "theirs.onnx", network, batch=1, before=lambda x: (x - 100) / 64
    )
    assert main([str(source), str(tmp_path / "m.onnx"), "--json"]) == 0
    printed = capsys.readouterr()
    assert json.loads(printed.out)["difference"] < 1e-4
    assert "takes 'raw' pixels" in printed.err and "--like" in printed.err
    # The backbone must see (x - 100) / 64, through preprocessing that gives (x - 127.5) / 127.5.
    expected = unit(eager(network, ((faces - 100.0) / 64 + 1) * 127.5).embedding)
    found = Recognizer.load(tmp_path / "m.onnx", device="cpu").embed(faces)
    assert found == pytest.approx(expected, abs=1e-4)


def test_a_file_that_disagrees_with_pytorch_is_not_kept(exported, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(onnx_export, "_convert_plainly", lambda *_: onnx.load(exported))
    save_weights(tmp_path / "model.safetensors", tiny_network())
    (tmp_path / "m.onnx").write_text("old")
    assert main([str(tmp_path), str(tmp_path / "m.onnx"), "--overwrite"]) == 1
    assert "differ from PyTorch's" in capsys.readouterr().err
    assert (tmp_path / "m.onnx").read_text() == "old"


def test_thresholds_are_dropped_for_another_input(exported, tmp_path, capsys):
    output = tmp_path / "m.safetensors"
    assert main([str(exported.parent), str(output), "--model-input", "imagenet"]) == 0
    assert load_model(output).threshold is None and "is dropped" in capsys.readouterr().err


def test_only_an_earlier_export_is_replaced(exported, network, tmp_path, capsys):
    for source, name in ((exported.parent, "m.safetensors"), (exported, "m.onnx")):
        words = [str(source), str(output := tmp_path / name)]
        assert main(words) == main([*words, "--threshold", "0.5"]) == 0
        model = open_model(output)
        assert model.facts.threshold == 0.5
        model.save(output, model.facts.with_calibration(CALIBRATION))
        calibrated = output.read_bytes()
        assert main(words) == 1 and "--overwrite" in capsys.readouterr().err
        assert output.read_bytes() == calibrated
        assert main([*words, "--overwrite"]) == 0 and output.read_bytes() != calibrated


def test_a_guessed_scaling_stays_a_guess(tmp_path):
    layers = [torch.nn.Conv2d(3, 4, 4, 4), torch.nn.Flatten(), torch.nn.Linear(64, 16)]
    source = write_with_pytorch(tmp_path / "theirs.onnx", torch.nn.Sequential(*layers), 16)
    assert main([str(source), str(tmp_path / "m.onnx")]) == 0
    assert open_model(tmp_path / "m.onnx").facts.model_input.source == "assumed"


def test_a_weight_file_takes_a_new_threshold(exported, tmp_path):
    output = tmp_path / "new/m.safetensors"
    assert main([str(exported.parent), str(output), "--threshold", "0.4"]) == 0
    assert load_model(output).threshold == 0.4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["m.tflite"], ".onnx or .safetensors"),
        (["best.safetensors"], "the model being read"),
        (["model.safetensors"], "weights of a training run"),
        (["m.safetensors", "--mask"], "--mask is for ONNX"),
        (["m.onnx", "--mask"], "no segmentation branch"),
        (["m.onnx", "--threshold", "1.348"], "cosine"),
    ],
)
def test_mistakes_change_nothing(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    save_weights("best.safetensors", tiny_network(segmentation=False))
    for name in ("model.safetensors", "config.yaml"):
        (tmp_path / name).write_text(name)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert main([".", *arguments]) == 1
    assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
