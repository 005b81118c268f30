"""`hf://` names, served from a prepared cache with the hub's client offline."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from huggingface_hub import constants

from msml import MSMLError, Recognizer, hub
from msml.models.files.formats import find_model_file
from tests.models.onnx_helpers import linear_recogniser

COMMIT = "a" * 40
WEIGHTS = Path(__file__).parent / "fixtures/weights/format1.safetensors"


@pytest.fixture
def repository(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    def fill(*names, content=None):
        """As the hub's client lays it out: each file is a link to a blob."""
        root = tmp_path / "models--acme--faces"
        (root / "refs").mkdir(parents=True, exist_ok=True)
        (root / "refs/main").write_text(COMMIT)
        for name in names:
            link, blob = root / "snapshots" / COMMIT / name, root / "blobs" / name.encode().hex()
            for each in (link, blob):
                each.parent.mkdir(parents=True, exist_ok=True)
            blob.write_bytes((content or WEIGHTS).read_bytes())
            link.symlink_to(blob)

    return fill


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        ("hf://a/b", ("a/b", None, None)),
        ("hf://a/b/", ("a/b", None, None)),
        ("hf://a/b@v1", ("a/b", None, "v1")),
        (Path("hf://a/b/c/d.onnx@refs/pr/2"), ("a/b", "c/d.onnx", "refs/pr/2")),
        ("hf://a/b@v1/c/d.onnx", ("a/b", "c/d.onnx", "v1")),
        ("hf://models/a/b@refs/pr/2/d.onnx", ("a/b", "d.onnx", "refs/pr/2")),
        ("hf://a/b@fix%2Fone/c/", ("a/b", "c", "fix/one")),
        ("hf://a/b/m@2x.onnx", ("a/b", "m@2x.onnx", None)),
        ("hf://a/b/m@2x.onnx@v1.0", ("a/b", "m@2x.onnx", "v1.0")),
        ("hf://a/b@v1/m@2x.onnx", ("a/b", "m@2x.onnx", "v1")),
        ("hf://a/b/r50@112/m.PTH", ("a/b", "r50@112/m.PTH", None)),
        ("hf://a/b/c@v1.x", ("a/b", "c", "v1.x")),
        ("hf://models/b", ("models/b", None, None)),
    ],
)
def test_names(name, parts):
    assert hub.is_hub_name(name) and hub.parse_hub_name(name) == (*parts, "model")
    assert hub.parse_hub_name(str(hub.HubName(*parts)))[:3] == parts


@pytest.mark.parametrize(
    "name", ["hf://", "hf://a", "hf://a/b@", "hf://a/b@v1/..", "hf://a/b/../c"]
)
def test_bad_names(name):
    with pytest.raises(MSMLError, match="OWNER/NAME"):
        find_model_file(name)


@pytest.mark.parametrize(
    "rest", ["", "/w/m.safetensors", f"@{COMMIT}", "/w/m.safetensors@main", "@main/w"]
)
def test_a_cached_model_loads_offline(repository, rest):
    repository("w/m.safetensors", "wrapper.py")
    assert Recognizer.load(f"hf://acme/faces{rest}").space == Recognizer.load(WEIGHTS).space


def test_the_float_file_is_chosen_and_doubt_is_listed(repository):
    repository("sface.onnx", "sface_int8.onnx", "sface_int8bq.onnx")
    assert find_model_file("hf://acme/faces").name == "sface.onnx"
    repository("other.onnx")
    with pytest.raises(MSMLError, match=r"hf://acme/faces/FILE.*other\.onnx, sface\.onnx"):
        find_model_file("hf://acme/faces")


@pytest.mark.parametrize("name", ["acme/other", "acme/faces/gone.onnx", "acme/faces@v2"])
def test_what_cannot_be_fetched_is_named(repository, name):
    repository("m.onnx")
    with pytest.raises(MSMLError, match=f"Cannot fetch hf://{name}"):
        find_model_file(f"hf://{name}")


def test_a_checkpoint_comes_with_its_settings_and_without_code(repository, monkeypatch):
    repository("model.safetensors", "config.json", "pretrained_model/model.yaml", "wrapper.py")
    fetch, asked = hub.fetch, []
    monkeypatch.setattr(hub, "fetch", lambda place: asked.append(place.file) or fetch(place))
    find_model_file("hf://acme/faces")
    assert asked == ["model.safetensors", "config.json", "pretrained_model/model.yaml"]


@pytest.mark.parametrize(
    ("recogniser", "others"),
    [
        ("glintr100.onnx", ["scrfd_10g_bnkps.onnx", "1k3d68.onnx", "2d106det.onnx"]),
        ("recognition/model.onnx", ["detection/model.onnx", "recognition/model.armnn"]),
    ],
)
def test_only_the_recogniser_of_a_pack_is_fetched(repository, monkeypatch, recogniser, others):
    repository(recogniser, *others)
    fetch, asked = hub.fetch, []
    monkeypatch.setattr(hub, "fetch", lambda place: asked.append(place.file) or fetch(place))
    file = find_model_file("hf://models/acme/faces@main")
    assert asked == [recogniser]
    assert find_model_file(str(file).removesuffix(recogniser)) == file


def test_a_pack_with_unknown_names_is_looked_into(repository, tmp_path):
    repository("a.onnx", content=linear_recogniser(tmp_path / "age.onnx", 3))
    repository("b.onnx", content=linear_recogniser(tmp_path / "faces.onnx", 64))
    assert find_model_file("hf://acme/faces").name == "b.onnx"


def test_weights_beside_the_graph_are_fetched_and_read_through_links(
    repository, tmp_path, monkeypatch
):
    whole, split = linear_recogniser(tmp_path / "whole.onnx", 64), tmp_path / "split.onnx"
    onnx.save(onnx.load(whole), split, save_as_external_data=True, location="weights")
    repository("onnx/m.onnx", content=split)
    repository("onnx/weights", content=tmp_path / "weights")
    fetch, asked = hub.fetch, []
    monkeypatch.setattr(hub, "fetch", lambda place: asked.append(place.file) or fetch(place))
    faces = np.random.default_rng(0).integers(0, 256, (2, 16, 16, 3), np.uint8)
    found, expected = (Recognizer.load(each) for each in ("hf://acme/faces/onnx/m.onnx", whole))
    assert asked == ["onnx/m.onnx", "onnx/weights"] and found.space == expected.space
    assert np.array_equal(found.embed(faces), expected.embed(faces))
