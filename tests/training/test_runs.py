"""Whole runs, as users start them."""

import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

from msml import MSMLError, Recognizer
from msml.cli import export
from msml.cli.train import main
from msml.config import load_config
from msml.losses import MARGINS
from msml.models import Network, load_model
from msml.models.weights import save_weights
from tests.data.builders import noise
from tests.training.tiny import (
    DISTIL,
    TINY,
    assert_identical,
    metrics,
    people,
    resume,
    run,
    saved_tensors,
)

BACKBONES = ["iresnet18", "lightcnn29", "mobilefacenet", "timm:test_resnet"]
HEADS = ["softmax", *MARGINS]
FACES = [noise(seed) for seed in range(3)]


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("backbone", BACKBONES)
def test_every_backbone_and_head_trains_saves_and_loads(tmp_path, backbone, head):
    settings = [f"model.backbone={backbone}", f"head.kind={head}", "model.input_size=32"]
    settings += ["model.width=1", "model.blocks=null"] if "timm" in backbone else []
    flags = ["--occ" if HEADS.index(head) % 2 else "--no-occ"]
    assert run(tmp_path, *settings, "train.max_steps=0", flags=flags) == 0
    before = saved_tensors(tmp_path)
    assert run(tmp_path, *settings, "train.max_steps=2", flags=[*flags, "--resume"]) == 0
    after = saved_tensors(tmp_path)
    trained = [name.partition(":")[0] for name in after if ":" in name]
    kernels = [name for name in trained if after[name].ndim > 1]
    assert "head.weight" in kernels and not any(torch.equal(before[n], after[n]) for n in kernels)
    network = load_model(tmp_path).network
    assert (network.segmentation is not None) == (flags == ["--occ"])
    for name, tensor in network.state_dict().items():
        assert torch.equal(tensor, after[f"objective.network.{name}"])
    assert np.isfinite(Recognizer.load(tmp_path).embed(FACES)).all()


def test_a_run_folder_holds_what_the_manual_says(tmp_path):
    synthetic = "data.synthetic={kind: people, classes: 10, images: 40, size: 32}"
    assert run(tmp_path, synthetic, "train.validate_every=10") == 0
    assert set(os.listdir(tmp_path)) - {".lock"} == {
        *("config.yaml", "model.safetensors", "best.safetensors", "checkpoints", "metrics.jsonl"),
        *("train.log", "tensorboard", "snapshots", "pairs.bin", "plan.json"),
    }
    assert load_config(tmp_path / "config.yaml").data.num_classes == 10
    assert "synthetic" in (tmp_path / "train.log").read_text()
    assert len(list(tmp_path.glob("snapshots/*/sheet.png"))) == 3
    scores = metrics(tmp_path, "validation")
    best = max(
        scores, key=lambda s: s["synthetic/clean/accuracy"] + s["synthetic/covered/accuracy"]
    )
    assert Recognizer.load(tmp_path).threshold == best["synthetic/clean/threshold"]
    latest = Recognizer.load(tmp_path / "model.safetensors")
    assert latest.threshold == scores[-1]["synthetic/clean/threshold"]

    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    curve = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("train/loss")
    assert [point.value for point in curve] == pytest.approx([m["loss"] for m in metrics(tmp_path)])


def test_occ_false_means_false(tmp_path):
    assert run(tmp_path, "train.max_steps=1", flags=["--occ", "False"]) == 0
    assert not Recognizer.load(tmp_path).has_segmentation
    assert "consensus" not in metrics(tmp_path)[0]


def test_fine_tuning_keeps_the_backbone_and_starts_a_new_head(tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    assert run(first, f"data.root={people(tmp_path / 'a', range(25))}", "train.max_steps=3") == 0
    data = f"data.root={people(tmp_path / 'b', range(41))}"
    assert run(second, data, "train.max_steps=0", flags=["--init", first]) == 0
    old, new = saved_tensors(first), saved_tensors(second)
    assert new["head.weight"].shape == (41, 16)
    assert not any(new[name].any() for name in new if name.endswith("momentum_buffer"))
    kept = [name for name in old if name.startswith("objective.network") and ":" not in name]
    assert all(torch.equal(old[name], new[name]) for name in kept)
    assert "The head and optimiser start anew" in (second / "train.log").read_text()
    shutil.rmtree(first)
    assert resume(second, data, "train.max_steps=2") == 0


def test_fine_tuning_ends_with_a_before_and_after_table(tmp_path, capsys, monkeypatch):
    rising = iter(range(3))  # At this size, which of the two models is better is down to chance.
    monkeypatch.setattr("msml.training.tasks.base.mean_quality", lambda *_, **__: next(rising))
    synthetic = "data.synthetic={kind: people, classes: 10, images: 40, size: 32}"
    assert run(tmp_path / "plain", synthetic, "train.epochs=1", flags=["--no-occ"]) == 0
    assert (
        run(tmp_path / "tuned", synthetic, "train.epochs=1", flags=["--init", tmp_path / "plain"])
        == 0
    )
    table = capsys.readouterr().err.rpartition("before")[2]
    before, after = (metrics(tmp_path / name, "validation")[-1] for name in ("plain", "tuned"))
    for condition in ("clean", "covered"):
        key = f"synthetic/{condition}/accuracy"
        assert re.search(rf"{condition}: accuracy +{before[key]:.2%} +{after[key]:.2%}", table)


def test_any_model_can_teach(tmp_path, capsys):
    assert run(tmp_path / "teacher", "train.max_steps=3", "model.width=0.125") == 0
    assert export.main([str(tmp_path / "teacher"), str(tmp_path / "t.onnx"), "--mask"]) == 0
    losses = []
    for name in ("teacher", "t.onnx"):
        folder, teacher = tmp_path / f"from-{name}", f"distillation.teacher={tmp_path / name}"
        assert run(folder, teacher, "train.max_steps=1") == 0
        assert resume(folder, teacher, "train.max_steps=2") == 0
        losses.append([line["embedding_distillation"] for line in metrics(folder)])
    assert losses[0] == pytest.approx(losses[1], abs=1e-4)
    assert run(tmp_path / "other", teacher, "model.embedding_size=8") == 1
    assert "Set model.embedding_size" in capsys.readouterr().err


def test_the_worked_example_of_ones_own_parts(tmp_path, monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[2] / "examples")
    settings = ("train.batch_size=8", "data.validation=[]", "data.workers=0")
    whole, stopped, example = tmp_path / "whole", tmp_path / "stopped", "own_parts.yaml"
    assert run(whole, *settings, "train.max_steps=2", config=example) == 0
    assert run(stopped, *settings, "train.max_steps=1", config=example) == 0
    assert run(stopped, *settings, "train.max_steps=2", config=example, flags=["--resume"]) == 0
    assert_identical(whole, stopped)
    assert yaml.safe_load((whole / "config.yaml").read_text())["head"]["options"]["factor"]
    terms = ("strangers_apart", "mask_sparsity", "embedding_distillation")
    assert all(metrics(whole)[-1][term] > 0 for term in terms)

    parts = ["own_parts:PlainConvNet", "own_parts:Pyramid", "own_parts:Gate"]
    trust = ["--trust", ",".join(parts)]
    with pytest.raises(MSMLError, match=" ".join(trust)):
        Recognizer.load(whole)
    with pytest.raises(MSMLError, match=f"--backbone {parts[0]}"):
        Recognizer.load(whole, trust=parts[1:])
    model = Recognizer.load(whole, backbone=parts[0], trust=parts[1:])
    assert model.segment(FACES).shape == (3, 32, 32)
    for name, flags in ("m.safetensors", []), ("m.onnx", ["--mask"]):
        assert export.main([str(whole), str(tmp_path / name), *trust, *flags]) == 0
        exported = Recognizer.load(tmp_path / name, trust=() if flags else parts)
        assert exported.embed(FACES) == pytest.approx(model.embed(FACES), abs=1e-3)
    with pytest.raises(MSMLError, match="Use the run folder"):
        exported.by_stage(FACES)

    flags = ["--init", whole, "--backbone", parts[0], "--trust", ",".join(parts[1:])]
    assert run(tmp_path / "tuned", "train.max_steps=1", flags=flags[:4]) == 1
    assert run(tmp_path / "tuned", "train.max_steps=1", flags=flags) == 0
    assert main(["--resume", str(tmp_path / "tuned"), "--set", "train.max_steps=2"]) == 0


@pytest.mark.parametrize("recipe", ["small", "lite"])
def test_the_manuals_own_loop_runs_with_other_recipes(tmp_path, recipe):
    page = (Path(__file__).parents[2] / "docs/training.md").read_text(encoding="utf-8")
    code = page.partition("## Your own loop")[2].partition("```python")[2].partition("```")[0]
    code = code.replace('"ms1m"', repr(recipe))
    names = {}
    exec(code.replace('"my/faces"', repr(str(people(tmp_path, [0, 1] * 16)))), names)
    names["loss"].backward()
    for part in (names["network"].backbone, names["network"].segmentation):
        assert next(part.parameters()).grad.any()


def test_without_a_compiler_training_goes_on(tmp_path, monkeypatch, capsys):
    def refuse(*_, **__):
        raise RuntimeError("No working C++ compiler found\nand many more lines")

    monkeypatch.setattr(torch, "compile", refuse)
    assert run(tmp_path, "train.compile=true", "train.max_steps=2") == 0
    assert "goes on without it: No working C++ compiler found\n" in capsys.readouterr().err


def test_the_published_recipe_takes_real_steps_at_full_size(tmp_path, faces):
    settings = (f"data.root={faces / 'lfw'}", "train.batch_size=4", "train.max_steps=2")
    assert run(tmp_path, *settings, "data.validation=[]", flags=["--occ"], config="ms1m") == 0
    [line] = metrics(tmp_path)
    assert min(line["cross_entropy"], line["consensus"], line["embedding_distillation"]) > 0
    network = load_model(tmp_path).network
    assert sum(p.numel() for p in network.parameters()) == 24_025_600 + 4_415_104 + 11_427_504
    shutil.rmtree(tmp_path)


def test_distilling_slows_down_for_small_weights_and_resumes_at_that_rate(tmp_path):
    network = Network(load_config(TINY, ["model.segmentation.enabled=false"]).model)
    for weight in network.parameters():
        if weight.ndim > 1:
            weight.data.normal_(std=0.0005 * weight[0].numel() ** 0.5)
    save_weights(tmp_path / "m.safetensors", network)
    settings = ("data.synthetic={images: 20, size: 32}", "train.batch_size=4", "train.epochs=1")
    settings += ("train.log_every=1", "train.lr=0.128")
    options = {"config": DISTIL, "flags": ["--init", tmp_path / "m.safetensors"]}
    assert run(tmp_path / "whole", *settings, **options) == 0
    assert metrics(tmp_path / "whole")[-1]["lr/recognition"] == pytest.approx(1e-4, rel=0.2)
    assert run(tmp_path / "parts", *settings, "train.max_steps=1", **options) == 0
    options["flags"].append("--resume")
    assert run(tmp_path / "parts", *settings, "train.max_steps=2", **options) == 0
    assert main(["--resume", str(tmp_path / "parts")]) == 0
    assert_identical(tmp_path / "whole", tmp_path / "parts")
