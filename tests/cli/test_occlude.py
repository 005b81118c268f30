import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import masks
from msml.cli.occlude import main
from msml.inference import Aligner

COLOUR = (200, 120, 40)


def save(path, colour=COLOUR):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (40, 40), colour).save(path)


def read(path):
    with Image.open(path) as image:
        return np.array(image)


def files(folder):
    return {p.relative_to(folder).as_posix(): p.read_bytes() for p in folder.rglob("*.*")}


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(tmp_path / "in/ann/1.png")
    save(tmp_path / "in/bob/1.png")


def test_black_in_the_mask_is_what_was_covered(tmp_path):
    assert main(["in", "out", "--share", "0.25", "--fill", "white"]) == 0
    for name in ("ann/1", "bob/1"):
        face, mask = (read(tmp_path / f"out/{name}_{end}.png") for end in ("face", "gt_occ"))
        assert (mask == 0).sum() == 400
        assert (face[mask == 0] == 255).all()
        assert (face[mask != 0] == COLOUR).all()
        assert set(mask.ravel()) == {0, 255}


def test_the_seed_decides_and_a_limit_only_shortens(tmp_path):
    for options in (["a"], ["b", "--limit", "1"], ["c", "--seed", "1"]):
        assert main(["in", *options, "--kind", "hand"]) == 0
    a, b, c = (files(tmp_path / name) for name in "abc")
    assert b == {name: a[name] for name in ("ann/1_face.png", "ann/1_gt_occ.png")}
    assert a["ann/1_face.png"] not in (a["bob/1_face.png"], c["ann/1_face.png"])


def test_names_that_would_meet_are_kept_apart(tmp_path):
    for shade, name in enumerate(["a.png", "A.bmp", "a-2.png", "a.b.png"]):
        save(tmp_path / "alike" / name, (shade, 0, 0))
    assert main(["alike", "out", "--kind", "none"]) == 0
    faces = list((tmp_path / "out").glob("*_face.png"))
    assert sorted(read(path)[0, 0, 0] for path in faces) == [0, 1, 2, 3]
    assert len({path.name.lower() for path in faces}) == 4


def test_one_image_with_cutouts(tmp_path):
    (tmp_path / "things").mkdir()
    Image.new("RGBA", (30, 30), (0, 255, 0, 255)).save(tmp_path / "things/card.png")
    assert main(["in/ann/1.png", "in/ann", "--cutouts", "things"]) == 0
    face, mask = (read(tmp_path / f"in/ann/1_{end}.png") for end in ("face", "gt_occ"))
    assert tuple(np.median(face[mask == 0], axis=0)) == (0, 255, 0)


def test_only_its_own_pictures_are_replaced(tmp_path, capsys):
    assert main(["in", "out"]) == main(["in", "out", "--seed", "1"]) == 0
    save(tmp_path / "out/bob/1_face.png")
    before = files(tmp_path / "out")
    assert main(["in", "out"]) == 1
    assert "--overwrite" in capsys.readouterr().err and files(tmp_path / "out") == before
    assert main(["in", "out", "--overwrite"]) == 0


def test_a_photo_is_aligned_before_it_is_covered(tmp_path, faces, detector):
    photo = faces / "mfr2/photos/0000/001.jpg"
    assert main([str(photo), "out", "--kind", "none", "--detector", str(detector)]) == 0
    assert (read(tmp_path / "out/001_face.png") == Aligner(detector).face(photo)).all()


def test_a_record_set(tmp_path, formats):
    assert main([str(formats / "insightface"), "out", "--limit", "3"]) == 0
    assert len(files(tmp_path / "out")) == 6


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("in in", "inside the input"),
        ("in in/covered", "inside the input"),
        ("in .", "inside the input"),
        ("in in/ann/1.png", "must be a folder"),
        ("absent out", "does not exist"),
        ("in out --kind crown", "surgical_mask"),
        ("in out --kind scarf --share 0.2", "--share goes with --kind block"),
        ("in out --share 20", "from 0 to 1"),
        ("in out --kind cutouts", "--cutouts DIR"),
        ("in out --cutouts in", "No cut-outs"),
    ],
)
def test_a_mistake_gets_one_message_and_writes_nothing(argv, message, tmp_path, capsys):
    save(tmp_path / "in/in/1.png")  # With OUT ".", its results would land in INPUT.
    before = files(tmp_path)
    assert main(argv.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert files(tmp_path) == before


def test_help_lists_every_kind_without_loading_numpy(pytestconfig):
    script = "import sys; sys.modules['numpy'] = None; import msml.cli.occlude as m; m.main(['-h'])"
    text = subprocess.check_output([sys.executable, "-c", script], cwd=pytestconfig.rootpath)
    assert [kind for kind in masks.KINDS if kind not in text.decode()] == []
