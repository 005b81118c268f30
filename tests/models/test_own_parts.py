"""A user's own FM operator and segmentation branch: their contracts, and the rule of trust."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from msml import MSMLError, Recognizer
from msml.config import load_config
from msml.models import Network, describe_model, load_model, save_weights
from msml.training import plan_training
from tests.models.helpers import random_faces, tiny_network
from tests.models.plugin_backbone import Plain
from tests.training.tiny import TINY, run
from tools import profile_flops

OPERATOR, DESIGN = "model.masking.operator", "model.segmentation.design"
BROKEN = {
    "alone": lambda first, second: first,
    "swapped": lambda first, second: (second, first),
    "no_second": lambda first, second: (first, None),
    "flat_second": lambda first, second: (first, second[:, 0]),
    "small_second": lambda first, second: (first, second[..., :3]),
    "short_first": lambda first, second: (first[1:], second),
    None: lambda *both: both,
}


class Shift(nn.Module):
    def __init__(self, channels, map_channels, fault=None):
        super().__init__()
        self.mask, self.fault = nn.Conv2d(map_channels, 1, 1), fault

    def forward(self, features, segmentation_map):
        mask = self.mask(segmentation_map)
        return BROKEN[self.fault](features + mask, mask)


class ReadsBeforeItsNorm(nn.Module):
    def __init__(self, channels, map_channels):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(channels, channels, 1), nn.BatchNorm2d(channels))

    def forward(self, features, segmentation_map):
        return features + self.body[0](features), self.body(features)


class OneScale(nn.Module):
    def __init__(self, spec, fault=None, map_channels=(5, 5, 5, 5)):
        super().__init__()
        self.find, self.fault = nn.Conv2d(spec.channels, 5, 1), fault
        self.map_channels = map_channels

    def forward(self, images):
        found = self.find(images)
        return BROKEN[self.fault]([found] * 4, found[:, :2])


SHIFT, ONE_SCALE = f"{__name__}:Shift", f"{__name__}:OneScale"
BOTH = [f"{OPERATOR}={SHIFT}", f"{DESIGN}={ONE_SCALE}"]


def test_the_forward_pass_is_stage_fm_stage_fm_and_shows_its_masks_only_if_asked():
    network = Network(load_config(TINY, [*BOTH, "model.masking.stages=[1,3]"]).model).eval()
    images, backbone = torch.randn(2, 3, 16, 16), network.backbone
    found, features, masks = network.segmentation.find(images), backbone.stem(images), {}
    for number, stage in enumerate(backbone.stages, 1):
        features = stage(features)
        if number in (1, 3):
            resized = nn.functional.interpolate(found, features.shape[2:], mode="bilinear")
            masks[number] = network.masking[str(number)].mask(resized)
            features = features + masks[number]
    output, plain = network(images, by_stage=True), network(images)
    torch.testing.assert_close(output.embedding, backbone.embedding(features))
    torch.testing.assert_close(output.mask_logits, found[:, :2])
    torch.testing.assert_close(output.fm_masks, masks)
    torch.testing.assert_close(output.segmentation_maps, dict.fromkeys((1, 2, 3, 4), found))
    assert torch.equal(plain.embedding, output.embedding)
    assert not plain.fm_masks and not plain.segmentation_maps


@pytest.mark.parametrize("fault", [name for name in BROKEN if name])
@pytest.mark.parametrize(("section", "name"), [("masking", SHIFT), ("segmentation", ONE_SCALE)])
def test_a_wrong_result_is_refused_by_the_plan(section, name, fault):
    with pytest.raises(MSMLError, match=rf"'{name}' must return \(.*It returned"):
        plan_training(load_config(TINY, [*BOTH, f"model.{section}.options={{fault: {fault}}}"]))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ([f"{OPERATOR}=publishd"], "'publishd' is unknown.*published"),
        ([f"{OPERATOR}=json:JSONDecoder"], "subclass of torch.nn.Module"),
        ([f"{OPERATOR}=torch.nn:ReLU"], r"built as ReLU\(channels, map_channels\)"),
        ([*BOTH, "model.masking.options={wide: 2}"], "wide=2"),
        ([*BOTH, "model.segmentation.options={map_channels: [5]}"], "each of the 4 stages"),
        ([*BOTH, "model.segmentation.options={map_channels: [5,5,5,4]}"], r"\[5, 5, 5, 4\]"),
        (["model.masking.options={wide: 2}"], "not for 'published'"),
        ([BOTH[0], f"{DESIGN}=features"], "brings its own operators"),
    ],
)
def test_a_part_that_cannot_be_built_is_refused(settings, message):
    with pytest.raises(MSMLError, match=message):
        plan_training(load_config(TINY, settings))


def test_ones_own_operator_is_not_dropped_for_that_of_the_init_model(tmp_path):
    save_weights(file := tmp_path / "m.safetensors", tiny_network())
    with pytest.raises(MSMLError, match="brings its own branches"):
        plan_training(load_config(TINY, [BOTH[0], f"init={file}"]))


def test_they_train_in_every_stage_around_a_trained_graph(tmp_path):
    start = Path(__file__).parents[1] / "fixtures/converters/onnxsim.onnx"
    settings = ("pretraining.length=0.3", "train.max_steps=2", "train.precision=bfloat16")
    assert run(tmp_path, *BOTH, *settings, flags=["--init", start]) == 0
    pretrained, whole = (
        load_model(folder, trust=[SHIFT, ONE_SCALE]).network
        for folder in (tmp_path / "segmentation", tmp_path)
    )
    assert torch.equal(pretrained.segmentation.find.weight, whole.segmentation.find.weight)
    assert not torch.equal(pretrained.masking["1"].mask.weight, whole.masking["1"].mask.weight)


def test_their_checks_compile_into_one_graph():
    network, images = Network(load_config(TINY, BOTH).model).eval(), torch.randn(2, 3, 16, 16)
    compiled = torch.compile(network, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(images, by_stage=True), network(images, by_stage=True))


def test_a_file_imports_only_the_parts_that_the_user_names(tmp_path, monkeypatch):
    for module in ("own_gate", "own_branch"):
        (tmp_path / f"{module}.py").write_text(f"from {__name__} import OneScale, Shift")
    monkeypatch.syspath_prepend(tmp_path)
    names = ["own_branch:OneScale", "own_gate:Shift"]
    network = Network(load_config(TINY, [f"{DESIGN}={names[0]}", f"{OPERATOR}={names[1]}"]).model)
    save_weights(file := tmp_path / "m.safetensors", network)
    del sys.modules["own_gate"], sys.modules["own_branch"]
    for keywords, needed in [
        ({}, ",".join(names)),
        ({"backbone": "other:Net"}, ",".join(names)),
        ({"trust": [names[0], "own_gate:OneScale"]}, names[1]),
    ]:
        with pytest.raises(MSMLError, match=f"pass --trust {needed} "):
            load_model(file, **keywords)
    assert describe_model(file)["own_parts"] == names
    assert not {"own_gate", "own_branch"} & set(sys.modules)
    faces = random_faces(2)
    embeddings = Recognizer.load(file, trust=names, device="cpu").embed(faces)
    np.testing.assert_allclose(embeddings, Recognizer(network).embed(faces), atol=1e-5)


def test_an_operator_runs_as_it_was_written_once_loaded(tmp_path):
    name, faces = f"{__name__}:ReadsBeforeItsNorm", random_faces(2)
    network = tiny_network(masking={"operator": name})
    save_weights(file := tmp_path / "m.safetensors", network)
    embeddings = Recognizer.load(file, trust=[name], device="cpu").embed(faces)
    np.testing.assert_allclose(embeddings, Recognizer(network).embed(faces), atol=1e-4)


def test_their_cost_is_counted(capsys):
    assert profile_flops.main(["--config", TINY, "--json", "--set", *BOTH]) == 0
    macs = json.loads(capsys.readouterr().out)["macs"]
    assert (macs["masking"], macs["segmentation"]) == (5 * (64 + 16 + 4 + 1), 3 * 5 * 16 * 16)


class SkipsItsNorm(Plain):
    def forward(self, images, after_stage):
        for index, (convolution, norm, activation) in enumerate(self.stages):
            before_norm = convolution(images)
            images = after_stage(index, activation(norm(before_norm)) + before_norm)
        return self.embedding(images)


def test_a_backbone_runs_as_it_was_written_once_loaded(tmp_path):
    name, faces = f"{__name__}:SkipsItsNorm", random_faces(2)
    network = tiny_network(name, segmentation=False)
    save_weights(file := tmp_path / "m.safetensors", network)
    embeddings = Recognizer.load(file, trust=[name], device="cpu").embed(faces)
    np.testing.assert_allclose(embeddings, Recognizer(network).embed(faces), atol=1e-4)
