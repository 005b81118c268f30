import copy
import json
import pathlib

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from msml import MSMLError
from msml.models import load_model
from msml.models.description import describe_model
from msml.models.files.formats import looks_like_model
from msml.models.weights import save_weights
from tests.models.helpers import (
    PARITY,
    eager,
    harden,
    parity_recipe,
    random_faces,
    tiny_network,
    unit,
)


@pytest.fixture(scope="module")
def mobile():
    return parity_recipe.state_dict("insightface-mbf")


def saved(content, folder, **options):
    torch.save(content, folder / "backbone.pth", **options)
    return folder / "backbone.pth"


def test_a_run_folder_prefers_its_best_model(tmp_path):
    assert not looks_like_model(tmp_path)
    with pytest.raises(MSMLError, match=r"holds no model.*best\.safetensors"):
        load_model(tmp_path)
    for name, threshold in (("model", 0.1), ("best", 0.2)):
        save_weights(tmp_path / f"{name}.safetensors", tiny_network(), threshold=threshold)
        assert load_model(tmp_path).threshold == threshold
    assert looks_like_model(tmp_path)
    described = json.loads(json.dumps(describe_model(tmp_path)))
    assert described["file"].endswith("best.safetensors")
    assert (described["input_size"], described["masking_stages"]) == (32, [1, 2, 3, 4])


@pytest.mark.parametrize("form", ["prefix", "half", "wrapped", "old", "safetensors", "uncounted"])
def test_common_forms_of_a_checkpoint(form, mobile, tmp_path):
    content = {
        "prefix": {f"module.{name}": tensor for name, tensor in mobile.items()},
        "half": {name: tensor.half() for name, tensor in mobile.items()},
        "wrapped": {"epoch": 3, "state_dict_backbone": mobile},
        "uncounted": {name: t for name, t in mobile.items() if "num_batches" not in name},
    }.get(form, mobile)
    file = saved(content, tmp_path, _use_new_zipfile_serialization=form != "old")
    if form == "safetensors":
        safetensors.torch.save_file(mobile, file)
    weight = load_model(file).network.backbone.embedding.project[1].weight
    assert weight.dtype == torch.float32
    torch.testing.assert_close(weight, mobile["features.layers.2.weight"], atol=1e-3, rtol=0)


def test_a_checkpoint_can_be_hardened_and_saved(mobile, tmp_path):
    original, faces = load_model(saved(mobile, tmp_path)).network, random_faces(1)
    save_weights(tmp_path / "hard.safetensors", harden(copy.deepcopy(original)))
    hardened = eager(load_model(tmp_path / "hard.safetensors").network, faces)
    assert hardened.mask_logits is not None
    assert unit(hardened.embedding) == pytest.approx(unit(eager(original, faces).embedding))


def test_partial_and_padded_checkpoints_name_the_keys(mobile, tmp_path):
    content = mobile | {"extra.weight": torch.zeros(1), "features.layers.3.bias": torch.zeros(3)}
    del content["conv_sep.layers.0.weight"]
    with pytest.raises(MSMLError) as caught:
        load_model(saved(content, tmp_path))
    assert "Missing: conv_sep.layers.0.weight" in str(caught.value)
    assert "features.layers.3.bias is [3], not [512]" in str(caught.value)
    assert "Not part of it: extra.weight" in str(caught.value)


def test_a_lost_block_is_not_taken_for_a_shallower_network(tmp_path):
    shapes = json.loads((PARITY / "models/insightface-r18.json").read_text())["shapes"]
    content = {name: torch.zeros(1) for name in shapes if not name.startswith("layer4.1.")}
    with pytest.raises(MSMLError, match=r"Missing: layer4\.1\.bn1"):
        load_model(saved(content, tmp_path))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"encoder.weight": torch.zeros(2)}, r"encoder\.weight.*not those"),
        ({"frb.conv1.weight": torch.zeros(2)}, r"config\.yaml is missing"),
        ({"conv_sep.weight": torch.zeros(1).expand(10**6, 10**6)}, "claim more"),
        ([1, 2], "more than a network's weights"),
    ],
)
def test_unusable_checkpoints(content, message, tmp_path):
    with pytest.raises(MSMLError, match=rf"backbone\.pth.*{message}"):
        load_model(saved(content, tmp_path))


def test_a_checkpoint_runs_no_code(tmp_path):
    class TouchesAFile:
        def __reduce__(self):
            return pathlib.Path.touch, (tmp_path / "ran",)

    with pytest.raises(MSMLError, match="could run code"):
        load_model(saved({"conv1.weight": TouchesAFile()}, tmp_path))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "no model at"), (b"", "is no model"), (b"version https://git-lfs.", "git lfs pull")],
)
def test_files_that_are_no_model(content, message, tmp_path):
    if content is not None:
        (tmp_path / "m.pth").write_bytes(content)
    with pytest.raises(MSMLError, match=message):
        load_model(tmp_path / "m.pth")


@given(
    cut=st.integers(0, 2000), at=st.integers(0, 2000), byte=st.integers(0, 255), old=st.booleans()
)
def test_damaged_checkpoints_are_refused(tmp_path_factory, cut, at, byte, old):
    tensors = {"conv_sep.layers.0.weight": torch.ones(4, 4), "conv_sep.bias": torch.ones(4)}
    file = saved(tensors, tmp_path_factory.getbasetemp(), _use_new_zipfile_serialization=not old)
    content = bytearray(file.read_bytes())
    content[at % len(content)] = byte
    file.write_bytes(content[: 2000 - cut])
    with pytest.raises(MSMLError, match=r"backbone\.pth"):
        load_model(file)
