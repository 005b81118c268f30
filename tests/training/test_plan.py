"""The plan: what it says, that the run follows it, and what a resume may change in it."""

import json
import shutil
import tarfile
from types import SimpleNamespace

import pytest
import torch

from msml.cli.train import main
from msml.config import load_config, loading
from msml.config.run import TrainConfig
from msml.data import samples
from msml.training import plan_training, run, train
from msml.training.optim import rate_factor
from msml.training.runtime import acceleration
from msml.training.tasks.base import Task
from tests.data.builders import read_files
from tests.training.tiny import TINY, arguments, assert_identical, metrics, resume
from tests.training.tiny import run as run_command

BRIEF = ("data.synthetic.images=8", "train.epochs=1")
STAGED = (*BRIEF, "pretraining.length=1", "distillation.teacher=clean", "train.batch_size=8")


def test_the_plan_is_printed_and_nothing_is_written(tmp_path, capsys):
    settings = ("data.root=null", "data.synthetic={images: 1280, classes: 10}")
    assert main(arguments(tmp_path / "run", *settings, flags=["--plan"], config="lite")) == 0
    teacher, branch, model = capsys.readouterr().out.split("  data ")[1:]
    assert "1,280 faces of 10 people, without occlusion" in teacher and "320 steps" in teacher
    assert "2,560 steps, 64 epochs, total batch 32" in branch and "segmentation 0.015" in branch
    assert "with occlusion" in model and "recognition 0.2, masking 0.2, head 0.2;" in model
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("flags", [["--plan"], []])
@pytest.mark.parametrize(
    ("setting", "named"),
    [
        ("model.backbone=iresnet19", "'iresnet19' is unknown"),
        ("model.segmentation.design=litte", "'litte' is unknown"),
        ("augmentation.transforms=[Blurr]", "Blurr"),
        ("distillation.teacher=gone.onnx", "gone.onnx"),
    ],
)
def test_what_any_stage_would_refuse_is_refused_at_once(tmp_path, capsys, setting, named, flags):
    assert run_command(tmp_path / "run", *STAGED, setting, flags=flags) == 1
    assert named in capsys.readouterr().err and not (tmp_path / "run").exists()


@pytest.mark.parametrize("recipe", ["ms1m", "ms1m-lite", "webface", "webface-lightcnn"])
def test_the_rate_of_a_large_batch_is_reached_slowly(recipe):
    settings = load_config(recipe).train
    assert rate_factor(settings, 0, 2048 / 500_000) < 0.01 and rate_factor(settings, 1, 1.01) == 1


def test_a_run_follows_its_plan_opens_things_once_and_leaves_the_config(tmp_path, monkeypatch):
    built, real = [], samples.masks.occluder
    monkeypatch.setattr(samples.masks, "occluder", lambda k, **o: built.append(k) or real(k, **o))
    opened, open_sources = [], run.open_sources
    monkeypatch.setattr(run, "open_sources", lambda *a: opened.append(1) or open_sources(*a))
    config = load_config(TINY, [*STAGED, "occlusion.mix={block: 1}"])
    before = config.model_dump()
    result = train(config, tmp_path)
    assert config.model_dump() == before and built.count("block") == len(opened) == 1
    assert result.plan == plan_training(config) and result.finished
    stored = json.loads((tmp_path / "plan.json").read_text())["stages"]
    assert [stage["task"] for stage in stored] == ["classify", "segment", "classify"]
    for stage, folder in zip(stored, ("teacher", "segmentation", ""), strict=True):
        last = metrics(tmp_path / folder)[-1]
        assert (last["step"], last["samples"]) == (stage["steps"], 8)
        assert [key[3:] for key in last if key.startswith("lr/")] == list(stage["rates"])


def test_a_staged_run_goes_on_for_more_epochs_and_a_refusal_changes_no_file(tmp_path, capsys):
    assert run_command(tmp_path, *STAGED, "train.max_steps=2") == 0
    before = read_files(tmp_path)
    assert resume(tmp_path, *STAGED, "train.epochs=2", "pretraining.lr=1") == 1
    assert resume(tmp_path, *STAGED, "train.epochs=2", "data.synthetic.images=9") == 1
    assert read_files(tmp_path) == before
    assert resume(tmp_path, *STAGED, "train.epochs=2") == 0
    assert resume(tmp_path, *STAGED, "train.epochs=3") == 0
    # The teacher was finished from the first, and the branch after the first resume.
    steps = [metrics(tmp_path / name)[-1]["step"] for name in ("teacher", "segmentation", "")]
    assert steps == [1, 8, 3]


def test_a_length_in_steps_stretches_the_schedule(tmp_path):
    settings = (*BRIEF, "train.steps=5", "train.warmup_epochs=0.4", "occlusion.enabled=false")
    assert run_command(tmp_path, *settings) == 0
    rates = [line["lr/recognition"] * 512 / (2 * 4) for line in metrics(tmp_path)]
    assert rates == pytest.approx([0.5, 1, 1, 0.75, 0.25])


def test_minutes_become_steps_once_and_the_timing_leaves_no_trace(tmp_path, monkeypatch):
    clock = iter(range(0, 1000, 10))
    monkeypatch.setattr("msml.training.timing._TOLERATED_SECONDS", 1e9)
    monkeypatch.setattr("msml.training.timing.time", SimpleNamespace(perf_counter=clock.__next__))
    timed, counted = tmp_path / "timed", tmp_path / "counted"
    assert run_command(timed, *BRIEF, "train.minutes=0.5", "train.max_steps=1") == 0
    assert json.loads((timed / "plan.json").read_text())["stages"][0]["steps"] == 3
    assert resume(timed, *BRIEF, "train.minutes=0.5") == 0
    assert run_command(counted, *BRIEF, "train.steps=3") == 0
    assert_identical(timed, counted)
    assert main(["--resume", str(timed), "--set", "train.minutes=1"]) == 0
    assert metrics(timed)[-1]["step"] == 6


def test_a_run_that_began_on_a_busy_machine_still_lasts_its_minutes(tmp_path, monkeypatch):
    busy, now = iter(range(0, 1000, 30)), [0.0]
    monkeypatch.setattr("msml.training.timing.time", SimpleNamespace(perf_counter=busy.__next__))
    monkeypatch.setattr("msml.training.loop.time", SimpleNamespace(perf_counter=lambda: now[0]))
    step = Task.step

    def in_ten_seconds(*arguments):
        now[0] += 10
        return step(*arguments)

    monkeypatch.setattr(Task, "step", in_ten_seconds)
    assert run_command(tmp_path, *BRIEF, "train.minutes=1.5", "train.max_steps=5") == 0
    assert json.loads((tmp_path / "plan.json").read_text())["stages"][0]["steps"] == 3
    for _ in range(2):
        assert main(["--resume", str(tmp_path), "--set", "train.max_steps=null"]) == 0
        assert metrics(tmp_path)[-1]["step"] == 9


def test_a_run_keeps_its_design_when_its_recipe_changes(tmp_path, monkeypatch, capsys):
    recipes, folder = tmp_path / "recipes", tmp_path / "run"
    recipes.mkdir()
    monkeypatch.setattr(loading, "RECIPES", recipes)
    for name in ("mine", "other"):
        shutil.copy(TINY, recipes / f"{name}.yaml")

    def go(*settings, config="mine"):
        flags = ["--resume"] if folder.exists() else []
        return run_command(folder, "data.synthetic.images=8", *settings, flags=flags, config=config)

    assert go("seed=1", "train.max_steps=1") == 0
    for name in ("mine", "other"):
        (recipes / f"{name}.yaml").write_text(
            "data: {synthetic: {classes: 10, size: 32}}\n"
            "pretraining: {length: 2}\ntrain: {epochs: 9, log_every: 1}"
        )
    for settings, config, named in [
        (["seed=1", "train.lr=0.1"], "mine", "train.lr was"),
        ([], "mine", "seed was 1"),
        (["seed=1"], "other", "pretraining.length was"),
    ]:
        assert go(*settings, config=config) == 1
        assert named in capsys.readouterr().err
    assert go("seed=1") == 0
    assert "keeps its own: " in capsys.readouterr().err
    assert metrics(folder)[-1]["step"] == 6 and not (folder / "segmentation").exists()


# As the runs in the archive were begun, by version 0.1.0. SIGTERM then stopped each.
COMMON = ("model.segmentation.width=0.06", "train.epochs=2", "train.batch_size=8")
LITE = (
    *("data.root=null", "data.synthetic={kind: noise, classes: 4, images: 16, size: 32}"),
    *("model.input_size=16", "model.width=0.03", "model.embedding_size=8"),
    "train.warmup_epochs=0.5",
)
HARDEN = ("data.synthetic={kind: noise, classes: 4, images: 20, size: 32}",)


@pytest.mark.parametrize(
    ("name", "recipe", "settings"),
    [
        ("lite-teacher", None, ()),
        ("lite-segmentation", "lite", (*COMMON, *LITE)),
        ("lite-model", None, ()),
        ("harden", "harden", (*COMMON, *HARDEN)),
    ],
)
def test_runs_that_the_first_release_stopped_reach_their_end(
    tmp_path, formats, name, recipe, settings
):
    with tarfile.open(formats.parent / "stopped-runs-format-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    folder = tmp_path / name
    flags = ["--config", recipe, "--set", *settings] if recipe else []
    assert main(["--resume", str(folder), *flags]) == 0
    stages = json.loads((folder / "plan.json").read_text())["stages"]
    assert stages[-1]["task"] == ("distil" if name == "harden" else "classify")
    assert metrics(folder)[-1]["step"] == 4
    assert stages[-1]["config"]["data"]["validation"] is None  # As it began, whatever the recipe.
    assert name == "harden" or metrics(folder / "segmentation")[-1]["step"] == 32


@pytest.mark.parametrize(
    ("native", "resumed", "expected"),
    [
        (True, None, "bfloat16"),
        (False, None, "float32"),
        (True, (None, None), "float32"),
        (True, ("cpu", "float32"), "float32"),
        (False, ("cpu", "bfloat16"), "bfloat16"),
        (False, ("cuda", "float16"), "float32"),
    ],
)
def test_precision_follows_the_cpu_for_a_new_run_only(monkeypatch, native, resumed, expected):
    monkeypatch.setattr(acceleration, "cpu_has_bfloat16", lambda: native)
    record = resumed and SimpleNamespace(device=resumed[0], precision=resumed[1])
    assert acceleration.choose_precision(TrainConfig(), torch.device("cpu"), record) == expected
