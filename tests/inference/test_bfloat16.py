"""bfloat16 on a CPU. Where the CPU lacks it, PyTorch computes the same numbers slowly."""

import numpy as np
import pytest

import masks
from msml import MSMLError, Recognizer
from msml.cli.embed import main
from msml.image_files import find_images
from msml.images import read_image, write_image
from msml.inference.runners import pytorch as bfloat16_runner
from msml.models.weights import save_weights
from tests.models.helpers import random_faces, tiny_network
from tests.models.onnx_helpers import write_like_insightface

FACES = random_faces(2)


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    file = tmp_path_factory.mktemp("bfloat16") / "model.safetensors"
    save_weights(file, tiny_network())
    return file


@pytest.fixture
def native(monkeypatch):
    monkeypatch.setattr(bfloat16_runner, "cpu_has_bfloat16", lambda: True)
    # An untrained network is more sensitive than a real one.
    monkeypatch.setattr(bfloat16_runner, "LEAST_COSINE_TO_FLOAT32", 0.98)


def both(file):
    return [Recognizer.load(file, device="cpu", bfloat16=wanted) for wanted in (False, True)]


@pytest.mark.parametrize("kind", ["weights", "onnx"])
def test_it_is_close_to_float32_and_in_the_same_space(native, weights, tmp_path, kind):
    file = weights
    if kind == "onnx":
        file = write_like_insightface(tmp_path / "m.onnx", tiny_network())
    exact, reduced = both(file)
    found, expected = reduced.embed(FACES), exact.embed(FACES)
    assert found.dtype == np.float32 and reduced.space == exact.space
    assert np.abs(found - expected).max() > 1e-4 and (found * expected).sum(1).min() > 0.98
    if kind == "weights":
        np.testing.assert_allclose(reduced.segment(FACES), exact.segment(FACES), atol=0.1)


def test_sface_keeps_its_embeddings_under_a_flat_cover(models, faces, monkeypatch):
    monkeypatch.setattr(bfloat16_runner, "cpu_has_bfloat16", lambda: True)
    block, rng = masks.occluder("block", share=0.3), np.random.default_rng(1)
    covered = [block(read_image(file), rng)[0] for file in find_images(faces / "mfr2/bare")[:3]]
    exact, reduced = (model.embed(covered) for model in both(models / "sface.onnx"))
    assert np.abs(exact - reduced).max() > 1e-4 and (exact * reduced).sum(1).min() > 0.9993


def test_a_model_that_it_harms_runs_in_float32(native, weights, monkeypatch, caplog):
    monkeypatch.setattr(bfloat16_runner, "LEAST_COSINE_TO_FLOAT32", 0.9999999)
    exact, reduced = both(weights)
    for _ in range(2):
        np.testing.assert_array_equal(reduced.embed(FACES), exact.embed(FACES))
    assert caplog.text.count("bfloat16 fails this model") == 1


def test_a_graph_that_cannot_be_rebuilt_runs_in_float32(native, tmp_path, caplog):
    file = write_like_insightface(tmp_path / "m.onnx", tiny_network(), after=lambda x: x.sin())
    exact, reduced = both(file)
    np.testing.assert_array_equal(reduced.embed(FACES), exact.embed(FACES))
    assert "Running in float32" in caplog.text


def test_the_flag_says_when_the_cpu_lacks_it(weights, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(bfloat16_runner, "cpu_has_bfloat16", lambda: False)
    write_image(face := tmp_path / "face.png", FACES[0])
    words = [weights, face, "--output", tmp_path / "e.npz", "--device", "cpu", "--bfloat16"]
    assert main([*map(str, words)]) == 0
    assert "this CPU has no bfloat16" in capsys.readouterr().err


def test_it_is_not_exact(weights):
    with pytest.raises(MSMLError, match="leave out bfloat16"):
        Recognizer.load(weights, exact=True, bfloat16=True)
