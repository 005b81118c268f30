"""Finding what an ONNX file takes, on real recognisers whose right input is known."""

import json
import shutil

import numpy as np
import pytest
from platformdirs.macos import MacOS

from msml import Recognizer
from msml.cli import embed, evaluate, export, inspect, verify
from msml.images import read_image
from msml.inference import Embeddings
from msml.models import describe_model
from msml.models.files import scaling
from msml.models.files.calibration import Calibration
from msml.models.files.opened import open_model
from tests.models.onnx_helpers import edit, linear_recogniser, step
from tests.models.test_real_onnx import MEAN, STD, plainly

# Each as its mean and std, on pixels of 0 to 255.
KINDS = {
    "insightface": (127.5, 127.5),
    "raw": (0.0, 1.0),
    "unit": (0.0, 255.0),
    "imagenet": (MEAN, STD),
    "mean=127.5 std=255": (127.5, 255.0),
    "mean=123.675,116.28,103.53 std=1": (MEAN, 1.0),
}
TAKES = {
    "mobilefacenet": "imagenet",
    "edgeface_xs": "insightface",
    "espressif_mbf": "insightface",
    "sface": "raw",
    "face_recognition_sface_2021dec_int8bq": "raw",
}


@pytest.fixture(scope="module")
def files(faces):
    return sorted((faces / "cfp/gallery").glob("*/*"))[:2]


@pytest.fixture(scope="module")
def expected(models, files):
    return plainly(models / "mobilefacenet.onnx", np.stack(list(map(read_image, files))), MEAN, STD)


@pytest.mark.parametrize(("name", "kind"), TAKES.items())
def test_real_models_are_fed_as_their_makers_feed_them(models, name, kind):
    fed = open_model(models / f"{name}.onnx").facts.model_input
    assert (fed.pixels, fed.order_source) == (kind, "tested")


@pytest.mark.parametrize(
    ("name", "kind", "is_bgr"),
    [
        *(("mobilefacenet", kind, number % 2) for number, kind in enumerate(KINDS)),
        ("edgeface_xs", "imagenet", False),
        ("edgeface_xs", "unit", True),
        ("edgeface_xs", "insightface", True),
    ],
)
def test_other_inputs_are_found_too(models, files, tmp_path, name, kind, is_bgr):
    (mean, std), (own_mean, own_std) = KINDS[kind], KINDS[TAKES[name]]
    steps = [step("Mul", std / own_std), step("Add", (mean - own_mean) / own_std)]
    swap = [step("Gather", [2, 1, 0], axis=1)] * is_bgr
    file = edit(models / f"{name}.onnx", tmp_path / "m.onnx", *swap, *steps)
    crops = np.stack(list(map(read_image, files)))
    wanted = plainly(models / f"{name}.onnx", crops, own_mean, own_std)
    assert Recognizer.load(file).embed(crops) == pytest.approx(wanted, abs=1e-4)


def test_a_test_overrules_what_the_first_nodes_suggest(models, files, expected, tmp_path):
    file = edit(models / "mobilefacenet.onnx", tmp_path / "m.onnx", step("Div", STD))
    model = Recognizer.load(file)
    assert model.embed(files) == pytest.approx(expected, abs=1e-4)


def test_what_the_user_declares_is_not_tested(models, monkeypatch):
    monkeypatch.delattr(scaling, "_test_input")
    model = Recognizer.load(models / "mobilefacenet.onnx", model_input="unit")
    assert (model.model_input.pixels, model.model_input.source) == ("unit", "declared")


def test_a_file_is_tested_once_under_any_name(models, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    file = models / "mobilefacenet.onnx"
    first = open_model(file).facts
    [record] = (tmp_path / "cache").rglob("*.json")
    record.write_text("[cut sho")
    assert open_model(file).facts == first
    monkeypatch.delattr(scaling, "_test_input")
    assert open_model(shutil.copy(file, tmp_path / "renamed.onnx")).facts == first
    with pytest.raises(NameError):
        open_model(edit(file, tmp_path / "other.onnx", step("Neg")))


def test_the_answer_is_kept_where_the_system_keeps_caches(tmp_path, monkeypatch):
    monkeypatch.setattr("platformdirs.PlatformDirs", MacOS)
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setenv("HOME", str(tmp_path))
    open_model(linear_recogniser(tmp_path / "m.onnx", 64))
    [record] = tmp_path.rglob("*.json")
    assert record.is_relative_to(tmp_path / "Library/Caches/msml")


def test_a_cache_that_cannot_be_written_does_no_harm(models, tmp_path, monkeypatch):
    (tmp_path / "cache").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    assert open_model(models / "mobilefacenet.onnx").facts.model_input.pixels == "imagenet"


def test_a_model_that_knows_nobody_keeps_the_usual_guess(tmp_path, caplog):
    fed = open_model(linear_recogniser(tmp_path / "m.onnx", 64)).facts.model_input
    assert (fed.pixels, fed.source, fed.order_source) == ("insightface", "assumed", "assumed")
    assert "--model-input" in caplog.text


def test_the_commands_feed_it_alike(models, faces, files, expected, tmp_path, capsys):
    def printed(command, *arguments):
        command.main([*map(str, arguments), "--json"])
        return json.loads(capsys.readouterr().out)

    file = models / "mobilefacenet.onnx"
    assert export.main([str(file), str(tmp_path / "copy.onnx")]) == 0
    capsys.readouterr()
    spaces = set()
    for model in (file, tmp_path / "copy.onnx"):
        printed(embed, model, *files, "--output", tmp_path / "e.npz")
        stored = Embeddings.load(tmp_path / "e.npz")
        assert stored.embeddings == pytest.approx(expected, abs=1e-4)
        spaces.add(stored.space)
    declared = Recognizer.load(file, model_input="imagenet")
    assert spaces == {declared.space}
    similarity = printed(verify, file, *files)["similarity"]
    assert similarity == pytest.approx(declared.verify(*files).similarity, abs=1e-4)
    [scores] = printed(evaluate, file, "--all-pairs", faces / "rof/gallery/00[0-3]*")
    assert scores["model_input"] == printed(inspect, file)["model_input"] == "imagenet"


def test_a_file_that_was_calibrated_under_a_wrong_guess_is_fed_as_it_was(models, tmp_path, caplog):
    guessed = open_model(models / "mobilefacenet.onnx").as_guessed
    calibration = Calibration(
        far=0.05, people=9, threshold=0.1, far_under_cover=0.1, threshold_under_cover=0.15
    )
    guessed.save(tmp_path / "door.onnx", guessed.facts.with_calibration(calibration))
    described = describe_model(tmp_path / "door.onnx")
    assert (described["model_input"], described["calibrated_far"]) == ("insightface", 0.05)
    assert "better with 'imagenet': make it again" in caplog.text
