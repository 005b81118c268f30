import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from msml.cli import embed
from msml.inference import Aligner, Embeddings, Recognizer
from msml.inference import embedding as input_embedding
from msml.models.weights import save_weights
from tests.data.builders import jpeg, write_record_set
from tests.models.helpers import eager, random_faces, tiny_network, unit

FACES = random_faces(3)
NAMES = ["a.png", "b/café.png", "c.png"]


@pytest.fixture
def network(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("faces/b").mkdir(parents=True)
    for name, face in zip(NAMES, FACES, strict=True):
        Image.fromarray(face).save(f"faces/{name}")
    network = tiny_network()
    save_weights("m.safetensors", network)
    return network


@pytest.mark.parametrize("flip", [False, True])
def test_rows_follow_the_names(network, flip, monkeypatch, capsys):
    monkeypatch.setattr(input_embedding, "_FACES_PER_STEP", 2)
    arguments = ["m.safetensors", "faces", "--output", "out/e.npz", "--json", "--device", "cpu"]
    assert embed.main(arguments + ["--flip"] * flip) == 0
    assert json.loads(capsys.readouterr().out)["images"] == 3
    expected = eager(network, FACES).embedding + flip * eager(network, FACES[:, :, ::-1]).embedding
    with np.load("out/e.npz", allow_pickle=False) as arrays:
        assert arrays["names"].tolist() == NAMES
        assert arrays["embeddings"] == pytest.approx(unit(expected), abs=1e-4)
        assert arrays["paths"].tolist() == [f"faces/{name}" for name in NAMES]
        assert arrays["people"].tolist() == ["", "b", ""]
        assert (arrays["format_version"], arrays["mirrored"]) == (3, flip)
        assert arrays["space"] == Recognizer.load("m.safetensors").space
        hidden = (Recognizer.load("m.safetensors").segment(FACES) > 0.5).mean(axis=(1, 2))
        assert arrays["cover"].mean(axis=1) == pytest.approx(hidden, abs=0.05)


def test_a_damaged_image_leaves_the_old_output(network, capsys):
    Path("faces/d.png").write_text("no image")
    Path("e.npz").write_text("old")
    assert embed.main(["m.safetensors", "faces", "--output", "e.npz", "--overwrite"]) == 1
    assert "d.png" in capsys.readouterr().err
    assert [path.read_text() for path in Path().glob("*e.npz*")] == ["old"]
    assert not list(Path().glob("*.partial"))


def test_an_input_is_never_overwritten(network, capsys):
    before = Path("m.safetensors").read_bytes()
    assert embed.main(["m.safetensors", "faces", "--output", "m.safetensors"]) == 1
    assert ".npz" in capsys.readouterr().err
    Path("m.safetensors").rename("m.npz")
    assert embed.main(["m.npz", "faces", "--output", "m.npz"]) == 1
    assert "one of the inputs" in capsys.readouterr().err
    assert Path("m.npz").read_bytes() == before


def embedded(*arguments):
    assert embed.main(["m.safetensors", *map(str, arguments), "--output", "e.npz"]) == 0
    return Embeddings.load("e.npz")


def test_the_file_says_whose_each_face_is(network):
    for person in ("alice", "bob"):
        Path(person).mkdir()
        Path(person, "1.jpg").write_bytes(jpeg(0))
    write_record_set(Path("set"), [("Zoë", [jpeg(1), jpeg(2)]), ("O'Neil", [jpeg(3)])])
    result = embedded("alice/1.jpg", "bob/1.jpg", "set")
    assert result.names == ["1.jpg", "1-2.jpg", "train/1", "train/2", "train/3"]
    assert result.people == ["alice", "bob", "Zoë", "Zoë", "O'Neil"]
    assert result.paths[:3] == ["alice/1.jpg", "bob/1.jpg", "set/train.rec#1"]
    assert embedded("alice", "bob").people == ["alice", "bob"]


def test_photos_are_aligned_and_those_without_a_face_listed(network, faces, detector, capsys):
    Path("photos/ann").mkdir(parents=True)
    one, other = (Image.open(faces / f"mfr2/photos/000{n}/000.jpg") for n in (0, 1))
    Image.fromarray(np.hstack([one, other, one])).save("photos/ann/group.png")
    one.save("photos/ann/one.png")
    Image.new("RGB", (99, 80)).save("photos/ann/wall.png")
    flags = ["photos", "--detector", str(detector)]
    assert embed.main(["m.safetensors", *flags, "--output", "e.npz"]) == 1
    assert "No face found in photos/ann/wall.png" in capsys.readouterr().err

    result = embedded(*flags, "--skip-failed", "--face", "all")
    assert "wall.png" in capsys.readouterr().out
    assert result.names == [*(f"ann/group.png#{n}" for n in (1, 2, 3)), "ann/one.png"]
    assert result.people == ["", "", "", "ann"]
    assert sorted(result.boxes[:3, 0] // 160) == [0, 1, 2]
    crop = Aligner(detector).face(one)
    assert result.embeddings[3:] == pytest.approx(
        unit(eager(network, crop[None]).embedding), abs=1e-4
    )


@pytest.mark.parametrize("theirs", [{"weights": [1]}, {"embeddings": [[1.0]], "names": ["a"]}])
def test_only_its_own_output_is_replaced(network, theirs, capsys):
    assert embedded("faces").names == embedded("faces").names
    np.savez("e.npz", **theirs)
    before = Path("e.npz").read_bytes()
    assert embed.main(["m.safetensors", "faces", "--output", "e.npz"]) == 1
    assert "--overwrite" in capsys.readouterr().err and Path("e.npz").read_bytes() == before
    assert embedded("faces", "--overwrite").names == NAMES


def test_a_video_is_listed_and_stops_nothing(network, capsys):
    Path("faces/door.mp4").touch()
    assert embedded("faces", "--json").names == NAMES
    assert list(json.loads(capsys.readouterr().out)["skipped"]) == ["faces/door.mp4"]
