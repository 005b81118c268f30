"""Starting from a trained model: the rates suit it, and the best model is never a worse one."""

import shutil

import numpy as np
import pytest

from msml import Recognizer
from msml.cli.train import main
from msml.config import load_config, loading
from msml.data import open_faces
from msml.data.pairs import write_pairs
from msml.models import Network
from msml.models.weights import save_weights
from msml.training import plan_training, train
from tests.data.builders import encode, noise
from tests.training.tiny import TINY, assert_identical, metrics, resume, run

NOISE = ("data.root=null", "data.synthetic={images: 512, classes: 4, size: 32}")


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """A model without branches, beside pairs of which it gets all the clean ones right."""
    folder = tmp_path_factory.mktemp("plain")
    model = load_config(TINY, ["model.segmentation.enabled=false"]).model
    save_weights(folder / "m.safetensors", Network(model))
    faces = [noise(seed, 4, 4).repeat(8, 0).repeat(8, 1) for seed in range(40)]
    images = [faces[at] for n in range(20) for at in (n, n, n, n + 20)]
    write_pairs(folder / "p.bin", map(encode, images), [True, False] * 20)
    return folder / "m.safetensors"


@pytest.mark.parametrize("recipe", ["small", "lite", "ms1m", "ms1m-lite", "paper-ms1m", None])
def test_a_recipe_for_new_models_takes_rates_for_a_trained_one(plain, tmp_path, recipe):
    (tmp_path / "own.yaml").write_text("seed: 1")
    config = load_config(recipe or tmp_path / "own.yaml", [*NOISE, "train.batch_size=512"])
    config.init = str(plain)
    stage = plan_training(config).stages[-1]
    assert (stage.rates["recognition"], stage.rates["masking"]) == (0.001, 0.01)
    assert stage.config.model.masking.identity_start and stage.config.train.freeze_batch_norm


@pytest.mark.parametrize(
    ("recipe", "settings", "rate"), [("webface", [], 0.01), ("small", ["train.lr=0.8"], 0.8)]
)
def test_rates_that_were_meant_for_it_stay(plain, caplog, recipe, settings, rate):
    config = load_config(recipe, [*NOISE, "train.batch_size=512", f"init={plain}", *settings])
    assert plan_training(config).stages[-1].rates["recognition"] == rate
    assert ("may ruin" in caplog.text) == (rate > 0.1)


def test_a_real_recogniser_survives_the_first_steps_of_small(tmp_path, faces, models):
    original = models / "mobilefacenet.onnx"
    settings = [f"init={original}", "init_input=imagenet", f"data.root={faces / 'lfw'}"]
    settings += ["data.validation=[]", "data.check_alignment=false", "train.batch_size=4"]
    settings += ["train.accumulate=2", "train.warmup_epochs=0", "train.max_steps=2"]
    tuned = Recognizer.load(train(load_config("small", settings), tmp_path).weights)
    shown = [open_faces(faces / "lfw").face(index)[0] for index in (0, 1000, 2000, 3000)]
    before = Recognizer.load(original, model_input="imagenet").embed(shown)
    assert (tuned.embed(shown) * before).sum(1).min() > 0.98


@pytest.mark.parametrize("bare", [True, False])
def test_those_rates_last_through_a_resume_in_any_stage(plain, tmp_path, monkeypatch, bare):
    monkeypatch.setattr(loading, "RECIPES", tmp_path)
    shutil.copy(TINY, tmp_path / "mine.yaml")
    settings = ("data.synthetic.images=8", "train.epochs=1", "pretraining.length=1")
    options = {"config": "mine", "flags": ["--init", plain]}
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    assert run(whole, *settings, **options) == 0
    assert run(broken, *settings, "train.max_steps=0", **options) == 0
    shutil.rmtree(broken / "checkpoints")  # As if it had stopped in the branch's stage.
    options["flags"].append("--resume")
    assert (main(["--resume", str(broken)]) if bare else run(broken, *settings, **options)) == 0
    assert metrics(broken)[0]["lr/recognition"] == pytest.approx(0.001 * 4 / 512)
    assert_identical(whole, broken)


def test_a_run_that_began_at_the_recipes_rates_goes_on_at_them(plain, tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "RECIPES", tmp_path)
    shutil.copy(TINY, tmp_path / "mine.yaml")
    folder, flags = tmp_path / "run", ["--init", plain]
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("msml.training.run.for_trained_model", lambda config, _: config)
        assert run(folder, "train.max_steps=1", config="mine", flags=flags) == 0
    assert run(folder, "train.max_steps=6", config="mine", flags=[*flags, "--resume"]) == 0
    assert metrics(folder)[-1]["lr/recognition"] == pytest.approx(2 * 4 / 512)
    assert not load_config(folder / "config.yaml").train.freeze_batch_norm


def test_the_best_model_is_the_start_until_one_is_as_good(plain, tmp_path, monkeypatch, capsys):
    start, folder = shutil.copy(plain, tmp_path / "start.safetensors"), tmp_path / "run"
    qualities = iter([0.9, 0.6, 0.9])
    monkeypatch.setattr("msml.training.tasks.base.mean_quality", lambda *_, **__: next(qualities))
    settings = (f"data.validation={plain.with_name('p.bin')}", "train.checkpoint_every=1")
    assert run(folder, *settings, "train.max_steps=0", flags=["--init", start]) == 0
    start.unlink()
    assert resume(folder, *settings, "train.max_steps=2") == 0
    assert "No validation has been as good as" in capsys.readouterr().err
    original, best, shown = Recognizer.load(plain), Recognizer.load(folder), [noise(1)]
    assert np.array_equal(best.embed(shown), original.embed(shown)) and best.space == original.space
    assert resume(folder, *settings, "train.max_steps=3") == 0
    latest = Recognizer.load(folder / "model.safetensors")
    assert Recognizer.load(folder).space == latest.space != original.space
