"""What was stored while MobileFaceNet was still fed a guess, `insightface`, for its `imagenet`.

The fixture is what msml-enroll and `msml-embed --flip` of commit 9e2cfeb made of the first three
faces of nobody, as the people `0`, `1` and `2`.
"""

import json
import shutil
from pathlib import Path

import pytest

from msml import MSMLError, Recognizer
from msml.assets import faces_of_nobody
from msml.cli import identify
from msml.images import write_image
from msml.inference.exporting.export import export
from msml.matching import Gallery
from msml.models.files.opened import open_model
from msml.training.hardening.repairs import _as_the_run_began
from msml.training.storage.run_folder import RunFolder

FIXTURES = Path(__file__).parents[1] / "fixtures"
FACES = faces_of_nobody()[:4]
ADVICE = "Enrol their photos again"


@pytest.fixture
def stored(tmp_path):
    shutil.unpack_archive(FIXTURES / "stored-under-a-guess.tar.xz", tmp_path)
    return tmp_path


@pytest.fixture(scope="module")
def file(models):
    return models / "mobilefacenet.onnx"


@pytest.fixture(scope="module")
def model(file):
    return Recognizer.load(file)


def assert_names(gallery, least):
    matches = gallery.identify(FACES, threshold=0.5)
    assert [match.name for match in matches] == ["0", "1", "2", None]
    assert min(match.similarity for match in matches[:3]) > least


def test_a_gallery_is_fed_as_it_was_enrolled(stored, model, caplog):
    with Gallery(stored / "people.db", model) as gallery:
        assert_names(gallery, 0.9999)
        assert gallery.model.model_input.pixels == "insightface"
    assert model.model_input.pixels == "imagenet" and caplog.text.count(ADVICE) == 1


def test_so_it_is_by_the_command(stored, file, capsys):
    write_image(stored / "probe.png", FACES[1])
    paths = [str(path) for path in (file, stored / "people.db", stored / "probe.png")]
    assert identify.main([*paths, "--threshold", "0.9999", "--json"]) == 0
    out, err = capsys.readouterr()
    assert json.loads(out)[0]["name"] == "1" and ADVICE in err


def test_a_declared_input_is_not_overruled(stored, file):
    with pytest.raises(MSMLError, match="embedding space"):
        Gallery(stored / "people.db", Recognizer.load(file, model_input="unit"))


def test_an_embedding_file_starts_a_gallery_in_its_own_space(stored, model):
    with Gallery(stored / "new.db", model) as gallery:
        gallery.import_embeddings(stored / "faces.npz")
        assert_names(gallery, 0.9999)


def test_or_joins_one_that_is_fed_rightly(stored, model, caplog):
    with Gallery(stored / "new.db", model) as gallery:
        gallery.add("other", faces_of_nobody()[9:10])
        assert not caplog.text
        gallery.import_embeddings(stored / "faces.npz")
        assert_names(gallery, 0.9)
        assert gallery.model is model and ADVICE in caplog.text


@pytest.mark.parametrize(("name", "is_drop_in"), [("m.safetensors", False), ("m.onnx", True)])
def test_old_and_new_galleries_take_a_copy(stored, file, model, caplog, name, is_drop_in):
    export(file, stored / "first.safetensors", threshold=0.5)
    export(stored / "first.safetensors", stored / name, like=file if is_drop_in else None)
    copy = Recognizer.load(stored / name)
    with Gallery(stored / "new.db", model) as gallery:
        for number in range(3):
            gallery.add(str(number), FACES[number : number + 1])
    with Gallery(stored / "new.db", copy) as gallery:
        assert_names(gallery, 0.9999)
    assert ADVICE not in caplog.text
    with Gallery(stored / "people.db", copy) as gallery:
        assert_names(gallery, 0.9)
    assert ADVICE in caplog.text


def test_a_hardening_goes_on_as_it_began(file, tmp_path, caplog):
    began, folder = open_model(file, model_input="insightface"), RunFolder(tmp_path)
    export(began, folder.latest_weights)
    assert _as_the_run_began(open_model(file), folder).facts.space == began.facts.space
    assert "another --output" in caplog.text
