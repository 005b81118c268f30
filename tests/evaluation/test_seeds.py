"""Runs that differ only in their seed are one row, with a mean and a deviation."""

import csv
import json
import shutil

import numpy as np
import pytest

from msml import Recognizer
from msml.cli.evaluate import main
from msml.data.pairs import write_pairs
from msml.evaluation import evaluate_models
from msml.evaluation.study import Study
from msml.images import encode_jpeg
from msml.metrics.intervals import Difference, with_seed_noise
from msml.provenance import Provenance, Versions
from tests.evaluation.fakes import PixelModel, portrait, write_people
from tests.training.tiny import resume, run


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seeds")
    sides = [(n, 0, n + n % 2, 1) for n in range(40)]
    faces = [portrait(*side, noise=60) for a, b, c, d in sides for side in ((a, b), (c, d))]
    write_pairs(folder / "pairs.bin", list(map(encode_jpeg, faces)), [True, False] * 20)
    common = [f"data.validation={folder / 'pairs.bin'}", "data.check_alignment=false"]
    common += ["occlusion.enabled=false", "train.max_steps=15"]
    for name, settings in {
        "plain-0": [],
        "plain-1": ["seed=1", "train.log_every=2", "train.keep_checkpoints=1", "data.workers=null"],
        "plain-2": ["seed=2", "train.max_steps=1"],
        "slow": ["seed=3", "train.lr=1"],
        "fewer": ["seed=4", "data.synthetic.images=41"],
        "longer": ["seed=5", "train.lr=0", "train.validate_every=1", "train.max_steps=3"],
        "shorter": ["seed=6", "train.lr=0", "train.validate_every=1", "train.max_steps=2"],
        "stretched": ["seed=7", "train.epochs=4", "train.max_steps=1"],
    }.items():
        assert run(folder / name, *common, *settings) == 0
    for name, seed in {"plain-2": 2, "stretched": 7}.items():
        assert resume(folder / name, *common, f"seed={seed}") == 0
    shutil.copytree(folder / "plain-0", folder / "copy")
    return folder


def test_seeds_are_one_row_of_every_table_and_chart(folder, monkeypatch, capsys):
    monkeypatch.chdir(folder)
    words = ["plain-0", "slow", "plain-1", "plain-2", "--pairs", "pairs.bin", "--block", "0.5"]
    assert main([*words, "--no-align", "--output", "report"]) == 0
    printed, results = (
        capsys.readouterr().out,
        json.loads((folder / "report/results.json").read_text()),
    )
    assert [each["seed_group"] for each in results] == ["plain", None, "plain", "plain"]
    assert [each["provenance"]["seed"] for each in results] == [0, 3, 1, 2]
    own = [each["conditions"][1]["accuracy"] for each in results if each["seed_group"]]
    mean, std = np.mean(own), np.std(own, ddof=1)
    assert std > 0
    over_seeds = results[0]["conditions"][1]["over_seeds"]
    assert over_seeds == pytest.approx({"mean": mean, "std": std, "count": 3})
    for text in (printed, (folder / "report/report.html").read_text("utf-8")):
        assert f"{mean:.2%} ± {std:.2%}" in text and "plain (3 seeds)" in text
        assert "plain-0 (seed 0), plain-1 (seed 1) and plain-2 (seed 2), with train.lr=2.0." in text
    latex = (folder / "report/pairs-headline.tex").read_text("ascii")
    assert rf"{100 * mean:.2f}\% $\pm$ {100 * std:.2f}\%" in latex and "plain-" not in latex
    with (folder / "report/pairs-sweep.csv").open(encoding="utf-8-sig") as file:
        [point] = (r for r in csv.DictReader(file) if "plain" in r["model"] and r["block"] == "0.5")
    drawn = [float(point[key]) for key in ("low", "accuracy", "high")]
    assert drawn == pytest.approx([mean - std, mean, mean + std])


@pytest.mark.parametrize(
    "names",
    [
        ("plain-0", "slow"),
        ("plain-0", "fewer"),
        ("plain-0", "stretched"),
        ("longer", "shorter"),
        ("plain-0", "copy"),
        ("plain-0", "plain-0/model.safetensors"),
        ("plain-0", "plain-1/model.safetensors"),
    ],
)
def test_other_runs_are_never_grouped(folder, names):
    models = {name: Recognizer.load(folder / name) for name in names}
    assert list(Study(names, models).seed_groups) == list(names)


def test_the_best_weights_say_how_far_their_run_came(folder):
    made = Recognizer.load(folder / "longer").provenance
    lines = map(json.loads, (folder / "longer/metrics.jsonl").read_text().splitlines())
    scores = [line["pairs/clean/accuracy"] for line in lines if line["kind"] == "validation"]
    assert (made.step, made.last_step, made.is_best) == (np.argmax(scores) + 1, 3, True)


def trained(seed, lr, version="1"):
    model = PixelModel()
    versions = {0: Versions(msml=version)}
    model.provenance = Provenance(seed=seed, settings={"lr": lr}, versions=versions)
    return model


@pytest.mark.parametrize(
    ("names", "labels", "expected"),
    [
        ("r18-0 r18-1 r50-0 r50-1", {}, ["r18", "r50"]),
        ("x/a/seed0 x/a/seed1 x/b/seed2 x/b/seed3", {}, ["a", "b"]),
        ("s0/gate s1/gate s0/fm s1/fm", {"gate": "Ours", "s1/fm": "FM"}, ["Ours", "FM"]),
        ("run1 run2 run3 run4", {}, ["run1 + run2", "run3 + run4"]),
        ("a b c d", {"a": "Ours", "b": "Ours"}, ["Ours", "c + d"]),
    ],
)
def test_a_group_has_a_name_of_its_own(tmp_path, monkeypatch, names, labels, expected):
    monkeypatch.chdir(tmp_path)
    write_people(tmp_path / "faces", range(6), [0, 1])
    models = {name: trained(at, at // 2, str(at // 3)) for at, name in enumerate(names.split())}
    for name in models:
        (tmp_path / name).mkdir(parents=True)
    evaluation = evaluate_models(models, identify="faces", all_pairs="faces", labels=labels)
    assert [each["seed_group"] for each in evaluation.results[:4:2]] == expected
    assert str(evaluation).count("trained under different versions") == 2  # Once for each task.


def test_the_noise_of_seeds_widens_an_interval():
    # The standard error is 0.1 / √3, and Student's t for two degrees of freedom is 4.303.
    wide = with_seed_noise(Difference(0.2, 0.1, 0.3), [0.5, 0.6, 0.7], [0.4])
    margin = np.hypot(0.1, 0.4303 / 3**0.5)
    assert wide == pytest.approx((0.2, 0.2 - margin, 0.2 + margin))
