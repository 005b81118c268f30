"""The commands of docs/paper.md, and the published trainer's own files."""

import json
import math
import re
import shlex
from pathlib import Path

import pytest
import torch
import yaml
from torch.nn import functional as F

from msml import MSMLError
from msml.cli import evaluate
from msml.cli.train import main
from msml.config import ModelConfig, load_config
from msml.data.pairs import write_pairs
from msml.models import Network, load_model, save_weights
from msml.models.files.formats import find_model_file
from tests.evaluation.fakes import pair_images
from tests.models.helpers import PARITY, parity_recipe, tiny_network
from tests.training.tiny import metrics, people

PAGE = (Path(__file__).parents[2] / "docs/paper.md").read_text(encoding="utf-8")
COMMANDS = re.findall(r"^msml-train (.*)", PAGE, re.MULTILINE)
ABLATIONS = re.findall(r"`(\S+=\S+)`", PAGE.partition("| Experiment |")[2].partition("\n\n")[0])
NARROW = (
    *("model.input_size=16", "model.width=0.06", "model.blocks=[1,1,1,1]"),
    *("model.embedding_size=8", "model.segmentation.width=0.06", "model.segmentation.blocks=1"),
    *("train.batch_size=2", "train.max_steps=2", "train.log_every=1", "train.precision=float32"),
)


def published(case):
    return json.loads((PARITY / f"models/{case}.json").read_text())["config_yaml"]


def written(folder, values):
    (folder / "config.yaml").write_text(yaml.safe_dump(values))
    return folder / "config.yaml"


@pytest.fixture(scope="module")
def downloads(tmp_path_factory):
    """The files that the page names."""
    folder = tmp_path_factory.mktemp("downloads")
    people(folder / "faces", range(4))
    write_pairs(people(folder / "tested", range(4)) / "lfw.bin", *pair_images(10))
    for name in ("their", "iresnet50"):
        (folder / name).mkdir()
    written(folder / "their", published("msml-r18-guided") | {"dataset": "ms1m-retinaface-t2"})
    save_weights(folder / "iresnet50/backbone.pth", tiny_network("iresnet50", segmentation=False))
    weights = {
        name.replace("frb.", "module."): tensor
        for name, tensor in parity_recipe.state_dict("msml-lightcnn29").items()
        if name.startswith("frb.") and "fm_ops" not in name
    }
    weights["module.fc2.weight"] = torch.ones(9, 256)
    torch.save(
        {"epoch": 80, "arch": "LightCNN", "state_dict": weights, "prec1": 99.0},
        folder / "LightCNN_29Layers_V2_checkpoint.pth.tar",
        _use_new_zipfile_serialization=False,
    )
    return folder


def train_narrowed(arguments, output, *settings):
    return main([*arguments, "--output", str(output), "--set", *NARROW, *settings])


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command.split()[1])
def test_each_command_trains_for_two_steps(command, downloads, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(downloads)
    arguments = shlex.split(re.sub(r"--output \S+", "", re.sub(r"/data/\w+", "tested", command)))
    assert train_narrowed(arguments, tmp_path) == 0
    first, second = metrics(tmp_path)
    assert math.isfinite(second["loss"]) and second["consensus"] > 0
    assert not first["skipped_steps"] and "embedding_distillation" not in first
    # The test file in data.root is validated on, and chooses nothing.
    assert metrics(tmp_path, "validation") and find_model_file(tmp_path).name == "model.safetensors"
    if "paper-ms1m" in arguments:
        scoring = [str(tmp_path), "--pairs", "tested/lfw.bin", "--no-align"]
        assert evaluate.main(scoring) == 0
        assert "stands for its model.safetensors, from step 2." in capsys.readouterr().out
        assert evaluate.main([*scoring, "--json"]) == 0
        [result] = json.loads(capsys.readouterr().out)
        assert (result["model_file"], result["step"]) == (str(tmp_path / "model.safetensors"), 2)


def test_msml_eval_knows_the_flags_that_the_page_gives_it(monkeypatch):
    commands = re.findall(r"^msml-eval (.*)", PAGE.replace("\\\n", ""), re.MULTILINE)
    parsed = []
    monkeypatch.setattr(evaluate, "_evaluate", parsed.append)
    assert [evaluate.main(shlex.split(command)) for command in commands] == [0] * 5
    assert parsed[0].fill == ["black", "white", "noise"] and parsed[-1].each_in_turn
    assert parsed[0].cover == "published"


@pytest.mark.parametrize("setting", ABLATIONS)
def test_each_ablation_trains_something_else_than_its_baseline(setting, downloads, tmp_path):
    def losses(folder, *settings):
        if not folder.exists():
            data = f"data.root={downloads / 'faces'}"
            assert train_narrowed(["--config", "paper-ablation"], folder, data, *settings) == 0
        return [line["loss"] for line in metrics(folder)]

    own_depth = ["model.blocks=null"] if "backbone" in setting else []
    ablated = losses(tmp_path / "run", setting, *own_depth)
    assert len(ablated) == 2 and ablated != losses(downloads / "baseline")


@pytest.mark.parametrize(
    ("recipe", "expected"),
    [
        ("paper-ms1m", ("iresnet18", True, "arcface", 0.1, 25, [10, 16, 21], 0.1)),
        ("paper-webface", ("iresnet50", False, "cosface", 0.01, 40, [9, 24], 0.1)),
        ("paper-lightcnn", ("lightcnn29", False, "softmax", 0.008, 35, [14], 0.3162)),
    ],
)
def test_the_recipes_have_the_published_values(recipe, expected):
    keys = ["model.backbone", "model.masking.guided", "head.kind"]
    keys += [f"train.{key}" for key in ("lr", "epochs", "milestones", "gamma")]
    assert tuple(map(load_config(recipe).flat().get, keys)) == expected
    config = load_config(recipe)
    assert config.train.warmup_epochs == config.model.dropout == 0 and not config.train.keep_best


def test_the_runs_that_the_page_compares_differ_in_one_setting():
    configs = {}
    for words in map(shlex.split, COMMANDS):
        if words[1].startswith("paper-"):
            output = words[words.index("--output") + 1] if "--output" in words else None
            config = load_config(words[1], words[words.index("--set") + 1 :])
            configs[output or f"runs/{words[1]}"] = config.flat()
    first, second = map(configs.get, re.search(r"msml-eval (runs/\S+) (runs/\S+)", PAGE).groups())
    assert [key for key in first if first[key] != second[key]] == ["model.masking.skip"]


def test_a_published_config_starts_by_listing_what_is_not_followed(downloads, tmp_path, capsys):
    file = written(tmp_path, published("msml-r18-guided") | {"warmup": 2})
    data = f"data.root={downloads / 'faces'}"
    assert train_narrowed(["--config", str(file)], tmp_path / "run", data) == 0
    listed = re.findall(r"^  (.+?): ", capsys.readouterr().err.partition("Training")[0], re.M)
    assert listed == [
        *("peer_params.use_ori", "peer_params.use_decoder"),
        *("exp_id, output_prefix", "'warmup'", "dataset"),
    ]
    assert load_config(file).origin.not_followed[0].startswith("fp16")  # NARROW sets a precision.
    assert "peer_params.use_decoder" in (tmp_path / "run/train.log").read_text()
    assert load_model(tmp_path / "run").network.config.masking.guided


@pytest.mark.parametrize(
    ("case", "overrides", "expected"),
    [
        ("msml-r18", [], (0.1, False)),
        ("msml-r18", ["init=r18.pth"], (0.01, True)),
        ("msml-r50-add", [], (0.01, True)),
        ("msml-lightcnn29", [], (0.008, True)),
    ],
)
def test_webface_rates_go_only_to_a_trained_backbone(tmp_path, case, overrides, expected):
    config = load_config(written(tmp_path, published(case)), overrides)
    assert (config.train.lr, config.needs_init) == expected and not config.train.warmup_epochs
    assert config.model.dropout == 0 and not config.train.keep_best


def test_another_segmentation_branch_than_the_published_one_is_refused(tmp_path):
    with pytest.raises(MSMLError, match="osb_type is 'fpn'"):
        load_config(written(tmp_path, published("msml-r18") | {"osb_type": "fpn"}))


def test_an_ablation_that_the_starting_model_overrules_is_refused(downloads, tmp_path, capsys):
    save_weights(tmp_path / "whole.safetensors", tiny_network())
    arguments = ["--config", "paper-webface", "--init", str(tmp_path / "whole.safetensors")]
    settings = (f"data.root={downloads / 'faces'}", "model.segmentation.width=0.0625")
    assert train_narrowed(arguments, tmp_path / "run", *settings, "model.masking.skip=false") == 1
    assert "model.masking.skip is True, and not False" in capsys.readouterr().err


def test_iresnet200_has_the_blocks_of_insightfaces():
    with torch.device("meta"):
        backbone = Network(ModelConfig(backbone="iresnet200")).backbone
    assert [len(stage) for stage in backbone.stages] == [6, 26, 60, 6]


def test_the_lightcnn_checkpoint_computes_what_its_design_says(downloads):
    file = downloads / "LightCNN_29Layers_V2_checkpoint.pth.tar"
    weights = torch.load(file, weights_only=True)["state_dict"]

    def mfm(x, name):
        kernel, bias = (weights[f"module.{name}.filter.{part}"] for part in ("weight", "bias"))
        return torch.maximum(*F.conv2d(x, kernel, bias, padding="same").chunk(2, 1))

    def pool(x):
        return F.max_pool2d(x, 2) + F.avg_pool2d(x, 2)

    grey = torch.from_numpy(parity_recipe.images(1, 128))
    x = pool(mfm(grey.permute(0, 3, 1, 2) / 255, "conv1"))
    for run in (1, 2, 3, 4):
        for block in range(run):
            x = x + mfm(mfm(x, f"block{run}.{block}.conv1"), f"block{run}.{block}.conv2")
        x = mfm(mfm(x, f"group{run}.conv_a"), f"group{run}.conv")
        x = x if run == 3 else pool(x)
    expected = F.linear(x.flatten(1), weights["module.fc.weight"], weights["module.fc.bias"])
    network = load_model(file).network
    found = network(network.preprocess(grey.expand(-1, -1, -1, 3))).embedding
    assert (found - expected).abs().max() <= 1e-4 * expected.abs().max()
