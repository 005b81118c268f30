import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from msml.cli import embed
from msml.models.weights import save_weights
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
    monkeypatch.setattr(embed, "_FACES_PER_STEP", 2)
    arguments = ["m.safetensors", "faces", "--output", "out/e.npz", "--json", "--device", "cpu"]
    assert embed.main(arguments + ["--flip"] * flip) == 0
    assert json.loads(capsys.readouterr().out)["images"] == 3
    expected = eager(network, FACES).embedding + flip * eager(network, FACES[:, :, ::-1]).embedding
    with np.load("out/e.npz", allow_pickle=False) as arrays:
        assert arrays["names"].tolist() == NAMES
        assert arrays["embeddings"] == pytest.approx(unit(expected), abs=1e-4)


def test_a_damaged_image_leaves_the_old_output(network, capsys):
    Path("faces/d.png").write_text("no image")
    Path("e.npz").write_text("old")
    assert embed.main(["m.safetensors", "faces", "--output", "e.npz"]) == 1
    assert "d.png" in capsys.readouterr().err
    assert [path.read_text() for path in Path().glob("*e.npz*")] == ["old"]


def test_an_input_is_never_overwritten(network, capsys):
    before = Path("m.safetensors").read_bytes()
    assert embed.main(["m.safetensors", "faces", "--output", "m.safetensors"]) == 1
    assert ".npz" in capsys.readouterr().err
    Path("m.safetensors").rename("m.npz")
    assert embed.main(["m.npz", "faces", "--output", "m.npz"]) == 1
    assert "one of the inputs" in capsys.readouterr().err
    assert Path("m.npz").read_bytes() == before
