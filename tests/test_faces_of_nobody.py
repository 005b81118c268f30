"""The faces that come with the package, and the command that makes them."""

from importlib.resources import files

import numpy as np
import pytest

from msml import Recognizer
from msml.assets import children_of_nobody, faces_of_nobody
from msml.inference.photos.aligner import Aligner
from msml.inference.photos.alignment import misfit
from tools import faces_of_nobody as tool


@pytest.fixture(scope="module")
def sources(faces, detector):
    """FairFace's come first, and are each of another person."""
    return tool.aligned_faces(faces / "open", detector)


def test_they_are_200_faces_on_the_template(detector):
    nobody = faces_of_nobody()
    assert (nobody.shape, nobody.dtype) == ((200, 112, 112, 3), np.uint8)
    red, _, blue = nobody[:, 60:80, 40:72].mean((0, 1, 2))
    assert red > blue + 20
    found = [Aligner(detector).faces(face)[0] for face in nobody[::25]]
    assert max(misfit(face.points) for face in found) < 4


def test_none_is_closer_to_a_source_photo_than_real_strangers_are(sources, models):
    model = Recognizer.load(models / "mobilefacenet.onnx", model_input="imagenet")
    model.align = False
    real, nobody = model.embed(sources), model.embed(faces_of_nobody())
    between = real[:540] @ real.T
    np.fill_diagonal(between, -1)
    strangers, made = between.max(1), (nobody @ real.T).max(1)
    assert made.max() < np.quantile(strangers, 0.95) and made.mean() < strangers.mean()
    blends = sources[:30].reshape(10, 3, 112, 112, 3).mean(1).astype(np.uint8)
    assert (model.embed(blends) @ real.T).max() > np.quantile(strangers, 0.95)


def test_nor_is_any_child_closer_to_a_source_than_other_children_are(faces, detector, models):
    model = Recognizer.load(models / "mobilefacenet.onnx").for_crops()
    young = tool.photos_by_age(faces / "open", faces / "open/fairface-ages.csv")
    real = model.embed(tool.aligned_faces([*young[0], *young[1]], detector))
    strangers = (real @ real.T - 2 * np.eye(len(real))).max(1)
    made = (model.embed(children_of_nobody()) @ real.T).max(1)
    assert made.max() < np.quantile(strangers, 0.95) and made.mean() < strangers.mean()


def test_all_of_them_fit_in_a_megabyte():
    sheets = [each for each in files("msml.assets").iterdir() if each.name.endswith(".jpg")]
    assert len(sheets) == 2 and sum(len(each.read_bytes()) for each in sheets) < 1e6


def test_the_command_refuses_a_few_photos(faces, detector, tmp_path, capsys):
    photos = str(min((faces / "mfr2/photos").iterdir()))
    with pytest.raises(SystemExit):
        tool.main([photos, str(tmp_path / "sheet.jpg"), "--detector", str(detector)])
    assert "300 photos or more" in capsys.readouterr().err and not any(tmp_path.iterdir())
