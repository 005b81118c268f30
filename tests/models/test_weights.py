import contextlib
import errno
import json
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from msml import MSMLError, Recognizer
from msml.models import load_model
from msml.models.description import describe_model
from msml.models.weights import describe_network, rebuild_network, save_weights
from tests.models.helpers import eager, random_faces, tiny_network

FIXTURES = Path(__file__).parents[1] / "fixtures/weights"


@pytest.fixture(scope="module")
def network():
    return tiny_network()


@pytest.fixture
def file(tmp_path):
    return tmp_path / "m.safetensors"


def write_with_header(file, network, model=(), **entries):
    header = describe_network(network) | entries
    header["model"].update(model)
    tensors = {name: tensor.contiguous() for name, tensor in network.state_dict().items()}
    safetensors.torch.save_file(tensors, file, {"msml": json.dumps(header)})


def test_round_trip_is_exact_and_draws_no_random_numbers(network, file):
    save_weights(file, network, threshold=np.float32(0.25))
    random_state = torch.get_rng_state()
    loaded, faces = load_model(file), random_faces(2)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert loaded.threshold == 0.25
    assert loaded.network.config == network.config
    assert not any(layer.training for layer in loaded.network.modules())
    assert torch.equal(eager(loaded.network, faces).embedding, eager(network, faces).embedding)


def test_equal_weights_give_equal_bytes_in_any_memory_layout(network, file, tmp_path):
    save_weights(file, network, threshold=0.3)
    twin = tiny_network()
    save_weights(tmp_path / "twin", twin.to(memory_format=torch.channels_last), threshold=0.3)
    assert file.read_bytes() == (tmp_path / "twin").read_bytes()


@pytest.mark.parametrize("name", ["format1", "format1-graph", "format1-lite", "format1-separable"])
def test_files_of_format_1_keep_their_embeddings(name):
    expected = np.load(FIXTURES / "format1.npz")
    model = Recognizer.load(FIXTURES / f"{name}.safetensors", device="cpu")
    assert model.threshold == 0.25
    assert model.embed(expected["faces"]) == pytest.approx(expected[name], abs=1e-4)


def test_a_file_of_format_2_keeps_its_space_and_calibration():
    expected = np.load(FIXTURES / "format1.npz")
    model = Recognizer.load(FIXTURES / "format2-calibrated.safetensors", device="cpu")
    assert model.calibration.threshold == 0.4
    assert Recognizer.load(FIXTURES / "format1-graph.safetensors").space == model.calibration.space
    assert model.embed(expected["faces"]) == pytest.approx(expected["format1-graph"], abs=1e-4)


def test_non_finite_weights_never_replace_a_good_file(file):
    network = tiny_network()
    save_weights(file, network)
    before = file.read_bytes()
    network.backbone.stem[1].running_var[0] = float("nan")
    with pytest.raises(MSMLError, match=r"m\.safetensors was not written.*stem\.1\.running_var"):
        save_weights(file, network)
    assert file.read_bytes() == before
    write_with_header(file, network)
    with pytest.raises(MSMLError, match="NaN"):
        load_model(file)


def test_a_full_disk_keeps_the_old_file(network, file, monkeypatch):
    file.write_text("old")

    def fill(path, data):
        path.write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fill)
    with pytest.raises(MSMLError, match=r"m\.safetensors: No space"):
        save_weights(file, network)
    assert [path.read_text() for path in file.parent.iterdir()] == ["old"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 5, "novelty": 1}, "format 5.*Upgrade MSML"),
        ({"cosine_threshold": 1.348}, "cosine"),
        ({"model": {"width": "wide"}}, "model.width"),
        ({"preprocessing": {"size": 32, "mean": [0], "std": [1]}}, "preprocessing"),
        # Over 500 GB, were it ever allocated.
        ({"model": {"width": 16, "blocks": [128] * 4}}, "Wrong shape"),
        ({"model": {"backbone": "timm:hf-hub:someone/model"}}, "--backbone"),
        ({"model": {"backbone": "timm:local-dir:."}}, "--backbone"),
    ],
)
def test_bad_headers_are_refused(network, file, change, message):
    write_with_header(file, network, **change)
    with pytest.raises(MSMLError, match=rf"(?s)m\.safetensors.*{message}"):
        load_model(file)


def test_a_file_imports_nothing_by_itself(network, file, monkeypatch):
    (file.parent / "named_by_file.py").write_text("")
    monkeypatch.syspath_prepend(file.parent)
    write_with_header(file, network, model={"backbone": "named_by_file:Net"})
    with pytest.raises(MSMLError, match="--backbone named_by_file:Net"):
        load_model(file)
    assert describe_model(file)["backbone"] == "named_by_file:Net"
    assert "named_by_file" not in sys.modules


def test_rebuilding_asks_timm_for_no_download(monkeypatch):
    import timm

    network = tiny_network("timm:test_resnet", False, width=1, blocks=None)
    description = describe_network(network)
    description["model"]["pretrained"] = True
    create, asked = timm.create_model, set()

    def record(name, pretrained, **settings):
        asked.add(pretrained)
        return create(name, False, **settings)

    monkeypatch.setattr(timm, "create_model", record)
    rebuild_network(description, network.state_dict())
    assert asked == {False}


@pytest.fixture(scope="module", params=["format1", "format1-graph"])
def whole(request, tmp_path_factory):
    content = (FIXTURES / f"{request.param}.safetensors").read_bytes()
    return content, tmp_path_factory.mktemp("damaged") / "m.safetensors"


@given(data=st.data())
def test_a_cut_file_is_refused(whole, data):
    content, file = whole
    file.write_bytes(content[: data.draw(st.integers(0, len(content) - 1))])
    with pytest.raises(MSMLError, match=r"m\.safetensors"):
        load_model(file)


@given(data=st.data())
def test_a_corrupt_file_runs_or_is_refused(whole, data):
    content, file = bytearray(whole[0]), whole[1]
    # Changed digits keep the JSON valid, and so reach the checks behind the parser.
    digits = [at for at in range(content.index(b'"dtype"')) if chr(content[at]).isdigit()]
    change = st.tuples(st.sampled_from(digits), st.sampled_from(b"0123456789")) | st.tuples(
        st.integers(0, len(content) - 1), st.integers(0, 255)
    )
    for at, byte in data.draw(st.lists(change, min_size=1, max_size=3)):
        content[at] = byte
    file.write_bytes(content)
    with contextlib.suppress(MSMLError):
        assert len(Recognizer.load(file, device="cpu").embed(random_faces(1))) == 1
