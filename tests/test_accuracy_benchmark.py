"""The command behind docs/results.md, and the scores that it stored."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from benchmarks.accuracy.__main__ import _parser, main
from benchmarks.accuracy.models import (
    AUGMENTED,
    BRANCHLESS,
    DISTILLED,
    LITE,
    LONGER,
    MODELS,
    PLAIN,
)
from benchmarks.accuracy.runs import finished, slowest_over_augmented
from msml import MSMLError
from msml.data.pairs import write_pairs
from tests.data.builders import encode, jpeg, write_files
from tests.training.tiny import TINY, metrics, people

ROOT = Path(__file__).parent.parent
SCORES = ROOT / "benchmarks/accuracy/scores"


def stored(folder=SCORES, *flags):
    return _parser().parse_args(["--scores", str(folder), *flags])


@pytest.fixture
def command(tmp_path):
    people(tmp_path / "data", [0, 1, 2, 3] * 2)
    pictures = {"real/masked/a.jpg": jpeg(0), "real/bare/a.jpg": jpeg(1)}
    cutout = encode(np.full((8, 8, 4), 255, np.uint8), "PNG")
    write_files(tmp_path, {**pictures, "cutouts/a.png": cutout})
    write_pairs(tmp_path / "real/pairs.bin", map(jpeg, range(40)), [True, False] * 10)
    paths = {name: name for name in ("data", "cutouts", "runs", "scores")}
    paths |= {"pairs": "real/pairs.bin", "real-masks": "real"}
    return [
        *(f"--{flag}={tmp_path / path}" for flag, path in paths.items()),
        *("--config", TINY, "--seeds", "1", "--set", "distillation.teacher=clean"),
    ]


def test_it_trains_what_is_missing_and_counts_the_teachers_time(tmp_path, command, capsys):
    assert main([*command, "--longer", "2", "--models", BRANCHLESS, LONGER, PLAIN]) == 0
    runs = tmp_path / "runs"
    assert metrics(runs / "augmented-for-longer-0")[-1]["epoch"] == 6
    assert "embedding_distillation" not in metrics(runs / "augmented-for-longer-0")[-1]
    distilled = metrics(runs / "augmented-and-distilled-0")[-1]
    assert "embedding_distillation" in distilled and "consensus" not in distilled
    assert not (runs / "augmented-and-distilled-0/teacher").exists()

    # A teacher that was slow shows in its student's time.
    log = runs / "plain-0/metrics.jsonl"
    log.write_text(json.dumps({"samples": 5000, "faces_per_second": 1}))
    path = tmp_path / "scores/augmented-and-distilled-0.json"
    before = json.loads(path.read_text())
    path.unlink()
    shutil.rmtree(runs / "augmented-for-longer-0")
    assert main([*command, "--models", BRANCHLESS, LONGER]) == 0
    after = json.loads(path.read_text())
    assert after["seconds"] > 5000 and after["correct"] == before["correct"]
    assert not (runs / "augmented-for-longer-0").exists()
    clean = 100 * after["correct"]["clean"].count("1") / 20
    assert f"| {BRANCHLESS} | 1 | {clean:.1f} |" in capsys.readouterr().out


@pytest.mark.parametrize("flag", ["--pairs", "--cutouts", "--real-masks"])
def test_a_missing_test_set_is_refused_before_training(tmp_path, command, capsys, flag):
    others = [word for word in command if not word.startswith(f"{flag}=")]
    assert main([*others, flag, str(tmp_path / "absent"), "--models", PLAIN]) == 1
    assert str(tmp_path / "absent") in capsys.readouterr().err
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    "change", [["--set", "train.lr=1"], ["--data", "other"], ["--pairs", "other.bin"]]
)
def test_scores_from_other_settings_are_not_reused(change):
    with pytest.raises(MSMLError, match="Choose other --scores"):
        finished(stored(SCORES, *change), PLAIN, 0)


@pytest.mark.parametrize(("device", "factor"), [("CPU", 5), ("GPU", 3)])
def test_the_longer_run_matches_the_slowest_model_on_its_device(tmp_path, device, factor):
    times = {AUGMENTED: (10, "CPU"), LITE: (30, "CPU"), DISTILLED: (50, device)}
    for model, (seconds, where) in times.items():
        name = f"{model.replace(' ', '-')}-0.json"
        scores = json.loads((SCORES / name).read_text()) | {"seconds": seconds, "device": where}
        (tmp_path / name).write_text(json.dumps(scores))
    assert slowest_over_augmented(stored(tmp_path), 0) == factor


@pytest.mark.parametrize("seed", range(3))
def test_every_run_is_stored_under_its_present_recipe_and_at_equal_time(seed):
    runs = {model: finished(stored(), model, seed) for model in MODELS}
    assert all(runs.values())
    factor = slowest_over_augmented(stored(), seed)
    assert runs[LONGER]["epochs"] >= round(factor * runs[AUGMENTED]["epochs"])


def test_the_docs_show_the_stored_table():
    table, page = (
        path.read_text("utf-8") for path in (SCORES / "table.md", ROOT / "docs/results.md")
    )
    assert table.partition("\n\n")[0] in page
