import json

import numpy as np
import pytest
from PIL import Image

from msml.cli.verify import main
from msml.drawn_people import draw_face
from msml.models.weights import save_weights
from tests.models.helpers import eager, tiny_network, unit

FACES = np.stack([draw_face(person, 0) for person in range(2)])
PLUGIN = "tests.models.plugin_backbone:Plain"


@pytest.fixture(autouse=True)
def images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, face in zip("ab", FACES, strict=True):
        Image.fromarray(face).save(f"{name}.png")


def test_json(capsys):
    network = tiny_network()
    save_weights("m.safetensors", network, threshold=0.9)
    assert main(["m.safetensors", "a.png", "b.png", "--json", "--device", "cpu"]) == 0
    result = json.loads(capsys.readouterr().out)
    a, b = unit(eager(network, FACES).embedding + eager(network, FACES[:, :, ::-1]).embedding)
    assert result["similarity"] == pytest.approx(a @ b, abs=1e-4)
    assert (result["same"], result["threshold"]) == (False, 0.9)
    assert len(result["covered"]) == len(result["covered_parts"]) == 2


def test_text_names_the_measure_and_the_covered_parts(capsys):
    network = tiny_network()
    # With equal maps everywhere and one positive half of the last kernel, all is covered.
    for parameter in network.segmentation.parameters():
        parameter.data.zero_()
    network.segmentation.large_kernels[4].tall_first[1].bias.data.fill_(1)
    network.segmentation.logits.weight.data[:, :2] = 1
    save_weights("m.safetensors", network, threshold=0.9)
    assert main(["m.safetensors", "a.png", "a.png"]) == 0
    advice = "Too covered to tell. Ask for another photo."
    verdict, *faces = capsys.readouterr().out.splitlines()
    assert verdict == "Too covered to tell: cosine similarity 1.000, cosine threshold 0.900."
    assert [line.partition(", ")[2] for line in faces] == [
        f"100% covered (eyes, nose, mouth). {advice}"
    ] * 2


def test_without_a_threshold_there_is_no_verdict(capsys):
    save_weights("m.safetensors", tiny_network(segmentation=False))
    assert main(["m.safetensors", "a.png", "b.png"]) == 0
    assert "No verdict" in capsys.readouterr().out
    assert main(["m.safetensors", "a.png", "b.png", "--threshold", "0.99"]) == 0
    assert capsys.readouterr().out.startswith("Different people")
    assert main(["m.safetensors", "a.png", "b.png", "--threshold", "1.348"]) == 1
    assert "cosine of 0.326" in capsys.readouterr().err


def test_a_users_backbone_needs_the_flag(capsys):
    save_weights("m.safetensors", tiny_network(PLUGIN))
    assert main(["m.safetensors", "a.png", "b.png"]) == 1
    assert f"--backbone {PLUGIN}" in capsys.readouterr().err
    assert main(["m.safetensors", "a.png", "b.png", "--backbone", PLUGIN]) == 0


def test_what_is_not_two_images_is_refused(capsys):
    save_weights("m.safetensors", tiny_network())
    for other, cause in (("absent.png", "absent.png"), (".", "one image each")):
        assert main(["m.safetensors", "a.png", other]) == 1
        assert cause in capsys.readouterr().err
