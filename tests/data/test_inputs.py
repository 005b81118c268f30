from pathlib import Path

import numpy as np
import pytest

from msml.data.inputs import open_inputs
from msml.data.pairs import load_pairs, write_pairs
from msml.data.sources import open_faces
from msml.errors import MSMLError
from msml.evaluation.tasks.ijb import read_ijb_lists
from msml.models.files.formats import find_model_file
from tests.data.builders import decode, encode, jpeg, write_files, write_record_set


def test_red_is_channel_0_from_every_source(tmp_path):
    red = encode(np.full((16, 16, 3), (255, 0, 0), np.uint8))
    write_files(tmp_path, {"red.jpg": red, "people/ann/1.jpg": red})
    write_record_set(tmp_path / "set", [("ann", [red])])
    write_pairs(tmp_path / "dev.bin", [red, red], [True])
    inputs = open_inputs([tmp_path / name for name in ("red.jpg", "people", "set", "dev.bin")])
    assert list(inputs.names) == ["red.jpg", "people/ann/1.jpg", "train/1", "dev/0", "dev/1"]
    for index in range(5):
        assert (inputs.image(index) == (254, 0, 0)).all()


def test_one_folder_is_named_from_within_and_read_on_demand(tmp_path):
    inputs = open_inputs([write_files(tmp_path, {"ann/1.jpg": b"damaged", "bob/1.jpg": jpeg(1)})])
    assert inputs.names[:] == ["ann/1.jpg", "bob/1.jpg"]
    np.testing.assert_array_equal(inputs.image(1), decode(jpeg(1)))


def test_one_path_needs_no_list(tmp_path, monkeypatch):
    monkeypatch.chdir(write_files(tmp_path, {"ab/ann/1.jpg": jpeg(0), "a/2.jpg": jpeg(1)}))
    assert open_inputs("ab").names[:] == open_inputs(tmp_path / "ab").names[:] == ["ann/1.jpg"]


def test_names_never_clash_or_lead_upwards(tmp_path, monkeypatch):
    monkeypatch.chdir(write_files(tmp_path, {"a/x.jpg": jpeg(0), "b/X.jpg": jpeg(1)}) / "a")
    inputs = open_inputs(["x.jpg", "../b/X.jpg", ".", "../a"])
    assert list(inputs.names) == ["x.jpg", "X-2.jpg", "a/x.jpg", "a-2/x.jpg"]


@pytest.mark.parametrize(("name", "message"), [("gone", "does not exist"), ("", "no images")])
def test_an_input_without_images_is_refused(tmp_path, name, message):
    with pytest.raises(MSMLError, match=message):
        open_inputs([tmp_path / name])


def test_systems_folders_and_the_users_patterns_are_passed_over(tmp_path):
    tops = ["ann", "#recycle/bob", "@Recycle", "$Recycle.Bin", "ann/@eaDir", "ann/Old 2", "x/y"]
    write_files(tmp_path, {f"{top}/1.jpg": b"" for top in tops})
    assert open_inputs(tmp_path).people[:] == ["ann", "ann/Old 2", "x/y"]
    assert open_inputs(tmp_path, ignore=["old*", "x/y/"]).people[:] == ["ann"]


@pytest.mark.parametrize(
    "given", ["ar [1]/*/*-0[89].BMP", "ar [1]/**/*-08.bmp", "lists/probes.txt"]
)
def test_some_files_are_chosen_by_a_pattern_or_a_list(tmp_path, given):
    files = {f"ar [1]/{who}/m-0{n}.bmp": b"" for who in ("ann", "bob") for n in (1, 8)}
    listed = '\ufeff# Sunglasses\r\n../ar [1]/ann/m-08.bmp\r\n\r\n"..\\ar [1]\\bob\\m-08.bmp"'
    write_files(tmp_path, files | {"lists/probes.txt": listed.encode()})
    inputs = open_inputs(tmp_path / given)
    assert (inputs.names[:], inputs.people[:]) == (["ann/m-08.bmp", "bob/m-08.bmp"], ["ann", "bob"])


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("*/*.png", "No image matches"),
        ("list.txt", "line 2.*gone"),
        ("a.mp4", "is a video.*examples/door_camera.py"),
    ],
)
def test_a_choice_of_nothing_is_refused(tmp_path, given, message):
    write_files(tmp_path, {"a/1.jpg": b"", "list.txt": b"a/1.jpg\na/gone.jpg", "a.mp4": b""})
    with pytest.raises(MSMLError, match=message):
        open_inputs(tmp_path / given)


STRAYS = ["ann/2.DNG", "ann/scan.pdf", "bo/1.CR3", "cy/IMG_7", "di/notes.txt", "old/1.nef"]
NOTES = ["README", "ann/1.5pt", "ann/Thumbs.db", "ann/a.xmp", "pairs.bin"]


def test_whatever_may_be_somebodys_picture_is_listed_as_not_read(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(write_files(tmp_path, dict.fromkeys(["ann/1.jpg", *STRAYS, *NOTES], b"")))
    inputs = open_inputs(".", ignore=["*.nef"])
    assert inputs.names[:] == ["ann/1.jpg"]
    assert inputs.unread == ["ann/2.DNG", "ann/scan.pdf", "bo/1.CR3", "cy/IMG_7", "di/"]
    assert "give no image: bo, cy, di." in caplog.text
    assert open_inputs(["ann", "bo"]).unread == ["ann/2.DNG", "ann/scan.pdf", "bo/1.CR3"]
    with pytest.raises(MSMLError, match=r"1\.CR3 is a raw photo.*JPEG"):
        open_inputs("bo")


def test_a_training_set_names_the_people_that_it_loses(tmp_path, caplog):
    faces = open_faces(write_files(tmp_path, dict.fromkeys(["ann/1.jpg", *STRAYS, *NOTES], b"")))
    assert faces.people == ["ann"]
    assert "ann/2.DNG" in caplog.text and "give no image: bo, cy, di, old." in caplog.text


@pytest.mark.parametrize(
    ("opener", "given", "meant"),
    [
        *((opener, "sets/a", "sets/a/faces.rec") for opener in (open_faces, open_inputs)),
        *((opener, "sets", "sets/a/faces.rec") for opener in (open_faces, open_inputs)),
        (open_faces, "sets/a/property", "sets/a/faces.rec"),
        (open_faces, "sets/a/faces", "sets/a/faces.rec"),
        (open_inputs, "tests", "tests/lfw.bin"),
        (open_inputs, "test", "tests"),
        (find_model_file, "runs", "runs/a/r50.pth"),
        (find_model_file, "runs/a/r50", "runs/a/r50.pth"),
        (read_ijb_lists, "ijb", "ijb/IJBC"),
        (load_pairs, "tests", "tests/lfw.bin"),
        (load_pairs, "tests/LFW", "tests/lfw.bin"),
    ],
)
def test_what_lies_one_step_away_is_named(tmp_path, monkeypatch, opener, given, meant):
    files = ["sets/a/faces.rec", "sets/a/faces.idx", "sets/a/property", "tests/lfw.bin"]
    files += ["runs/a/r50.pth", "ijb/IJBC/meta/a.txt"]
    monkeypatch.chdir(write_files(tmp_path, dict.fromkeys(files, b"")))
    with pytest.raises(MSMLError, match=rf"Did you mean {meant}\?"):
        opener(Path(given))


@pytest.mark.parametrize("opener", [open_inputs, load_pairs])
def test_a_list_of_3_gb_is_refused_unread(tmp_path, opener):
    with (tmp_path / "list.txt").open("wb") as file:
        file.truncate(3 << 30)
    with pytest.raises(MSMLError, match=r"list\.txt is over the limit of 512 MiB"):
        opener(tmp_path / "list.txt")
