import json

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from msml.cli import inspect
from msml.config import load_config
from msml.models import Network
from msml.models.cost import count_cost
from msml.models.weights import save_weights
from tests.models.helpers import tiny_network
from tools.profile_flops import main


def test_the_default_model_costs_what_the_published_one_does(capsys):
    assert main(["--json"]) == 0
    cost = json.loads(capsys.readouterr().out)
    assert {branch: round(macs / 1e9, 3) for branch, macs in cost["macs"].items()} == {
        "recognition": 2.610,
        "masking": 0.801,
        "segmentation": 0.812,
        "total": 4.223,
    }
    assert list(cost["parameters"].values()) == [24_025_600, 4_415_104, 11_427_504, 39_868_208]


@pytest.mark.parametrize("segmentation", [False, True])
@pytest.mark.parametrize("backbone", ["iresnet18", "lightcnn29", "mobilefacenet"])
def test_thop_agrees_with_pytorchs_counter(backbone, segmentation):
    network = tiny_network(backbone, segmentation)
    keys = list(network.state_dict())
    with FlopCounterMode(display=False) as counter:
        network(torch.zeros(1, network.backbone.input.channels, 32, 32))
    # The last upsampling, 4×4 from 8 channels at side 16, runs with 2 of its 4 output channels.
    folded_away = 16 * 8 * 16**2 * (4 - 2) * segmentation
    assert count_cost(network)["macs"]["total"] == counter.get_total_flops() // 2 + folded_away
    assert list(network.state_dict()) == keys


def test_table_and_mistakes(capsys):
    assert main(["--config", "demo", "--set", "model.backbone=mobilefacenet"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].startswith("mobilefacenet") and lines[-1].startswith("total")
    assert main(["--config", "absent.yaml"]) == 1
    assert "absent.yaml" in capsys.readouterr().err


@pytest.mark.parametrize("recipe", ["lite", "ms1m-lite"])
def test_lite_costs_at_most_a_tenth_more_than_its_backbone(recipe):
    macs = count_cost(Network(load_config(recipe).model))["macs"]
    assert macs["recognition"] < macs["total"] <= 1.1 * macs["recognition"]


def test_inspect_gives_the_same_costs_for_a_config_and_its_model(tmp_path, capsys):
    def report(command, *arguments):
        assert command([*map(str, arguments), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    (tmp_path / "mine.yaml").write_text("extends: demo\nmodel: {embedding_size: 24}")
    save_weights(tmp_path / "m.safetensors", Network(load_config(tmp_path / "mine.yaml").model))
    cost = report(main, "--config", tmp_path / "mine.yaml")
    assert report(inspect.main, tmp_path / "mine.yaml") == cost != report(inspect.main, "demo")
    assert report(inspect.main, "demo", "--set", "model.embedding_size=24") == cost
    model = report(inspect.main, tmp_path / "m.safetensors")
    assert (model["macs"], model["branch_parameters"]) == (cost["macs"], cost["parameters"])
    assert inspect.main([str(tmp_path / "m.safetensors"), "--set", "seed=1"]) == 1
