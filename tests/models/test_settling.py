"""Settling an assumed pixel scaling, on real recognisers whose right input is known."""

import pytest

from msml import MSMLError, Recognizer
from msml.images import read_image
from msml.inference.runners import open_runner
from msml.models import describe_model
from msml.models.files import settling
from msml.models.files.opening import open_model
from msml.models.files.settling import settle_scaling
from tests.models.onnx_helpers import edit, linear_recogniser, step


@pytest.fixture(scope="module")
def photos(faces):
    """Two of each of 24 people: the fewest that are tried."""
    folders = sorted((faces / "cfp/frontal").iterdir())[:24]
    files = [file for folder in folders for file in sorted(folder.iterdir())[:2]]
    return list(map(read_image, files)), [file.parent.name for file in files]


@pytest.fixture(autouse=True)
def few_trials(monkeypatch):
    monkeypatch.setattr(settling, "_MOST_TRIALS", 24)


def test_people_show_that_mobilefacenet_takes_imagenet(models, photos, tmp_path, caplog):
    file = models / "mobilefacenet.onnx"
    model = settle_scaling(open_model(file), *photos)
    assert model.facts.model_input.source == "tested" and "'imagenet' is used" in caplog.text
    model.save(tmp_path / "m.onnx", model.facts)
    described = describe_model(tmp_path / "m.onnx")
    assert (described["model_input"], described["scaling_source"]) == ("imagenet", "metadata")
    assert described["embedding_space"] == open_model(file, model_input="imagenet").facts.space


def test_a_right_guess_is_confirmed(models, photos):
    guess = open_model(models / "edgeface_xs.onnx")
    facts = settle_scaling(guess, photos[0][::2]).facts
    assert (facts.space, facts.model_input.source) == (guess.facts.space, "tested")


def test_unlabelled_faces_mend_a_guess_that_would_be_refused(models, photos, tmp_path):
    takes_raw = step("Relu"), step("Sub", 114.0), step("Div", 58.0)  # Relu hides the scaling.
    file = edit(models / "mobilefacenet.onnx", tmp_path / "m.onnx", *takes_raw)
    model = Recognizer(open_runner(open_model(file), may_settle=True))
    with pytest.raises(MSMLError, match="scaling looks wrong"):
        model.embed(photos[0][:1])
    assert model.settled(photos[0][::2]).model_input.pixels == "raw"


def test_what_faces_cannot_settle_stays_as_it_is(models, photos, tmp_path):
    faces, people = photos
    untrained = open_model(linear_recogniser(tmp_path / "m.onnx", 64))
    guess = open_model(models / "mobilefacenet.onnx")
    declared = open_model(guess, model_input="unit")
    assert settle_scaling(untrained, faces, people) is untrained
    assert settle_scaling(declared, faces, people) is declared
    assert settle_scaling(guess, faces[:10], people[:10]) is guess
    assert settle_scaling(guess, faces, ["one person"] * len(faces)) is guess
