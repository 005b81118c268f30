"""AdaFace's and CVLface's files as they circulate. test_parity.py has their plain cases."""

import argparse
import collections
import enum
import json
import pathlib
import sys
import types

import numpy as np
import pytest
import safetensors.torch
import torch

from msml import MSMLError
from msml.models import load_model
from msml.models.importers.checkpoints import import_checkpoint
from msml.models.importers.tensors import read_checkpoint
from msml.models.weights import save_weights
from tests.models.helpers import PARITY, eager, parity_recipe

FACES = parity_recipe.images(3, 112)


@pytest.fixture(scope="module")
def adaface():
    return parity_recipe.state_dict("adaface-ir18")


@pytest.fixture(scope="module")
def cvlface():
    return parity_recipe.state_dict("cvlface-ir18")


def assert_embeds_as(case, network, faces=FACES):
    expected = np.load(PARITY / "models" / f"{case}.npz")["embedding"]
    error = np.abs(eager(network, faces).embedding.numpy() - expected).max()
    assert error <= 1e-4 * np.abs(expected).max()


def save_like_lightning(state, file, **options):
    """With objects of a package that is then gone, and one that would make a file if it ran."""
    package = types.ModuleType("absent_lightning")
    for name, base in {"AttributeDict": dict, "Checkpoint": object, "Stages": list}.items():
        setattr(package, name, type(name, (base,), {"__module__": package.__name__}))
    package.Mode = enum.Enum("Mode", ["FIT"], module=package.__name__)
    callback = package.Checkpoint()
    callback.best = torch.tensor(0.9)

    class TouchesAFile:
        def __reduce__(self):
            return pathlib.Path.touch, (file.with_name("ran"),)

    content = {
        "epoch": 25,
        "callbacks": {package.Checkpoint: {"score": np.float64(0.99), "self": callback}},
        "state_dict": collections.OrderedDict(state),
        "optimizer_states": [{"state": collections.defaultdict(dict, {0: torch.ones(3)})}],
        "lr_schedulers": [{"milestones": collections.Counter([12, 20])}],
        "hyper_parameters": package.AttributeDict(
            args=argparse.Namespace(arch="ir_18"), stages=package.Stages([1, package.Mode.FIT])
        ),
        "other": [TouchesAFile(), np.arange(3), {1, 2}, b"\xff"],
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, package.__name__, package)
        torch.save(content, file, **options)
    return file


def test_a_lightning_file_loads_without_running_and_stays_bgr_when_saved(adaface, tmp_path):
    network = load_model(save_like_lightning(adaface, tmp_path / "adaface.ckpt")).network
    assert not (tmp_path / "ran").exists()
    assert_embeds_as("adaface-ir18", network)
    save_weights(tmp_path / "ours.safetensors", network)
    assert_embeds_as("adaface-ir18", load_model(tmp_path / "ours.safetensors").network)
    assert not any(p.requires_grad for p in network.backbone.embedding.output_norm.parameters())


@pytest.mark.parametrize("protocol", [2, 4])
def test_tensors_among_objects_keep_their_types_and_views(tmp_path, protocol):
    whole = torch.arange(24.0).view(4, 6)
    state = {
        "view": whole[1:, ::2].T,
        "same storage": whole[2],
        "half": whole.half(),
        "bfloat": whole.bfloat16(),
        "count": torch.tensor(7),
        "parameter": torch.nn.Parameter(whole + 1),
    }
    file = save_like_lightning(state, tmp_path / "m.ckpt", pickle_protocol=protocol)
    torch.testing.assert_close(read_checkpoint(file), state, rtol=0, atol=0)
    assert not (tmp_path / "ran").exists()


def test_a_damaged_lightning_file_is_refused(tmp_path):
    weight = torch.arange(64.0)
    file = save_like_lightning({"weight": weight}, tmp_path / "m.ckpt")
    data = file.read_bytes()
    for damaged in (data[: len(data) // 2], data.replace(weight.numpy().tobytes(), bytes(256))):
        file.write_bytes(damaged)
        with pytest.raises(MSMLError, match="damaged"):
            read_checkpoint(file)


def test_cvlface_from_the_hub_follows_its_config(cvlface, tmp_path):
    wrapped = {f"model.{name}": tensor for name, tensor in cvlface.items()}
    safetensors.torch.save_file(wrapped, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"conf": {"color_space": "BGR"}}))
    assert_embeds_as("cvlface-ir18", load_model(tmp_path).network, FACES[..., ::-1])


@pytest.mark.parametrize("prefix", ["", "net.net.", "module.model.net.net."])
def test_only_adafaces_own_prefix_means_bgr(cvlface, tmp_path, prefix):
    state = {prefix + name.removeprefix("net."): tensor for name, tensor in cvlface.items()}
    assert_embeds_as("cvlface-ir18", import_checkpoint(tmp_path / "m.pt", state))


@pytest.mark.parametrize(
    ("name", "text", "order"),
    [
        ("model.yaml", "\ufeffcolor_space: 'bgr'\r\n", "BGR"),
        ("config.yaml", "models:\n  color_space: BGR\n", "BGR"),
        ("config.yaml", "color_space: RGB\n", "RGB"),
    ],
)
def test_cvlface_takes_its_channel_order_from_yaml(cvlface, tmp_path, name, text, order):
    (tmp_path / name).write_text(text, encoding="utf-8")
    assert import_checkpoint(tmp_path / "model.pt", cvlface).backbone.input.channel_order == order


def test_configs_that_disagree_are_refused(cvlface, tmp_path):
    (tmp_path / "model.yaml").write_text("color_space: BGR")
    (tmp_path / "config.yaml").write_text("color_space: RGB")
    with pytest.raises(MSMLError, match=r"BGR in .*model\.yaml and RGB in .*config\.yaml"):
        import_checkpoint(tmp_path / "model.pt", cvlface)


def test_lost_and_unknown_layers_are_named(adaface, tmp_path):
    state = {name: tensor for name, tensor in adaface.items() if ".body.7." not in name}
    state["model.body.0.res_layer.se_block.fc1.weight"] = torch.ones(4, 64, 1, 1)
    with pytest.raises(MSMLError, match=r"(?s)Missing: model\.body\.7.*Not part.*se_block"):
        import_checkpoint(tmp_path / "m.ckpt", state)
