import pickle

import numpy as np
import pytest

from msml.data.sources import open_faces
from msml.errors import DamagedRecordError, MSMLError
from tests.data.builders import decode, jpeg, write_files

PEOPLE = {"ann/1.jpg": jpeg(0), "ann/trip/2.JPG": jpeg(1), "数据/café.jpg": jpeg(2)}


def test_each_top_folder_is_a_person(tmp_path, caplog):
    write_files(tmp_path, PEOPLE | {"cover.jpg": jpeg(3), "bob/.DS_Store": b""})
    faces = pickle.loads(pickle.dumps(open_faces(tmp_path)))
    assert (len(faces), faces.num_classes) == (3, 2)
    for index, label in enumerate([0, 0, 1]):
        assert faces.face(index)[1] == label
        np.testing.assert_array_equal(faces.face(index)[0], decode(jpeg(index)))
    assert "cover.jpg" in caplog.text


@pytest.mark.parametrize(
    ("names", "suspect"),
    [
        (["A-K/ann/1", "A-K/bob/1", "L-Z/lee/1"], "A-K/ann"),
        (["download/lfw/ann/1", "download/lfw/bob/1"], "download/lfw/ann"),
        (["test/1", "test/2", "test/3", "train/ann/1"], "train/ann"),
        (["sales/ana/1", "legal/bob/1"], "legal/bob"),
        (["ann/1", "ann/2", "ann/trip/3", "val/1"], None),
        (["ann/aligned/1", "bob/aligned/1"], None),
    ],
)
def test_people_a_level_deeper_are_refused(tmp_path, names, suspect):
    write_files(tmp_path, {f"{name}.jpg": b"" for name in names})
    if suspect is None:
        assert open_faces(tmp_path).num_classes == 2
        return
    with pytest.raises(MSMLError, match=f"{suspect}.*--people"):
        open_faces(tmp_path)


def test_a_flat_folder_has_no_labels(tmp_path):
    faces = open_faces(write_files(tmp_path, {"1.jpg": jpeg(0), "2.jpg": jpeg(1)}))
    assert (len(faces), faces.num_classes, faces.face(1)[1]) == (2, None, -1)


def test_a_damaged_file_is_named(tmp_path):
    faces = open_faces(write_files(tmp_path, PEOPLE | {"ann/1.jpg": jpeg(0)[:700]}))
    with pytest.raises(DamagedRecordError, match=r"1\.jpg"):
        faces.face(0)


def test_an_empty_folder_says_what_is_expected(tmp_path):
    with pytest.raises(MSMLError, match=r"holds no faces.*train\.rec.*folder of images"):
        open_faces(tmp_path)


def test_the_fingerprint_follows_content_and_not_place(tmp_path):
    def fingerprint(name, files):
        return open_faces(write_files(tmp_path / name, files)).fingerprint()

    relabelled = {name.replace("ann/trip", "bob"): data for name, data in PEOPLE.items()}
    original = fingerprint("a", PEOPLE)
    assert fingerprint("moved", PEOPLE) == original
    assert fingerprint("image", PEOPLE | {"ann/1.jpg": jpeg(9)}) != original
    assert fingerprint("label", relabelled) != original
