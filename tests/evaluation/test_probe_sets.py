"""Bare and covered probes in one comparison: its threshold, its verdict and its files."""

import csv
import json
import re
from pathlib import Path

import numpy as np
import pytest

from msml import MSMLError
from msml.evaluation import evaluate_models
from msml.images import write_image
from msml.metrics.intervals import paired_interval, unpaired_interval
from tests.evaluation.fakes import PixelModel, pixel_embedding, portrait, score, write_people

PEOPLE = 60


class Unmasking(PixelModel):
    def embed(self, faces, flip=False):
        return super().embed([np.where(face == 255, 128, face) for face in faces], flip)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("sets")
    write_people(root / "gallery", range(PEOPLE), [0])
    write_people(root / "bare", range(PEOPLE), [1, 2])
    for person in range(PEOPLE):
        for take in (3, 4):
            face = portrait(person, take)
            face[24:] = 255
            write_image(root / f"masks/person{person}/{take}.png", face)
    return root


@pytest.fixture(autouse=True)
def beside_the_sets(root, monkeypatch):
    monkeypatch.chdir(root)


def fixed(entries):
    return {entry["conditions"][0]["fixed_threshold"] for entry in entries}


def test_the_fixed_threshold_is_the_models_own_or_the_bare_faces_whatever_the_order():
    masks, bare = entries = score(all_pairs="gallery", probes=["masks", "bare"])
    assert fixed(entries) == {bare["threshold"]} != {masks["threshold"]}
    saved = {"model": PixelModel(threshold=0.4)}
    assert fixed(score(saved, all_pairs="gallery", probes=["masks", "bare"])) == {0.4}
    assert fixed(score(saved, all_pairs="gallery", probes="masks", threshold=0.5)) == {0.5}


def test_without_bare_probes_the_gallerys_strangers_give_the_threshold():
    gallery = np.array([pixel_embedding(portrait(person, 0), False) for person in range(PEOPLE)])
    strangers = np.sort((gallery @ gallery.T)[np.triu_indices(PEOPLE, 1)])
    evaluation = evaluate_models({"model": PixelModel()}, all_pairs="gallery", probes="masks")
    assert [*fixed(evaluation.results)] == pytest.approx([strangers[-2]])  # 1 of 1,770 may pass.
    reached = f"model reaches {evaluation.results[0]['tar']:.1%} TAR at FAR 1e-3 on masks."
    assert reached in str(evaluation) and "clean" not in str(evaluation)


def test_sets_stand_side_by_side_with_the_drop_from_bare():
    models = {"old": PixelModel(), "new": Unmasking()}
    evaluation = evaluate_models(models, all_pairs="gallery", probes=["masks", "bare"])
    text, (old_masks, _, old_bare, _) = str(evaluation), evaluation.results
    drop = old_bare["tar"] - old_masks["tar"]
    alone = evaluate_models({"old": PixelModel()}, all_pairs="gallery", probes=["masks", "bare"])
    assert f"It drops on masks, by {100 * drop:.1f} points" in str(alone)
    assert re.search(rf"\nold +{old_masks['tar']:.2%} \(.*\) +{old_bare['tar']:.2%} \(", text)
    assert old_masks["conditions"][0]["versus_bare"]["tar"]["difference"] == pytest.approx(-drop)
    blocks = text.split("\n\n")
    assert len(blocks) == len({block.partition("\n")[2] or block for block in blocks})


@pytest.mark.parametrize(
    ("threshold", "words"),
    [(0.5, "recognises more genuine probes on masks"), (0.8, "no gain beyond noise on masks")],
)
def test_the_verdict_says_whether_a_gain_holds_at_the_fixed_threshold(threshold, words):
    models = {"old": PixelModel(threshold=threshold), "new": Unmasking()}
    text = str(evaluate_models(models, all_pairs="gallery", probes="masks", gallery="old"))
    assert "new is better than old on masks" in text
    assert words in text.partition("At the fixed threshold")[2]


def test_an_unpaired_interval_on_the_same_people_is_the_paired_one():
    a, b = np.random.default_rng(0).random((2, 40))
    assert unpaired_interval(a, b, range(40), range(40)) == pytest.approx(paired_interval(a, b))
    apart = unpaired_interval(a, b, range(40), range(40, 80))
    error = np.sqrt((a.var() + b.var()) / 40)
    assert apart.high - apart.difference == pytest.approx(1.96 * error, rel=0.01)


def test_charts_and_tables_for_a_paper_hold_the_results_under_their_labels(tmp_path):
    labels = {"model": "[R&D]_1", "masks": "Real masks"}
    sets = {"all_pairs": "gallery", "probes": ["bare", "masks"], "labels": labels}
    (tmp_path / "notes.csv").write_text("mine")
    bare, masks = score(**sets, blocks=[0.3], fill=["black", "white"], output=tmp_path)
    assert [row["condition"] for row in bare["conditions"][1:]] == [
        "block 30% black",
        "block 30% white",
    ]

    def points(chart, **wanted):
        assert (tmp_path / f"all-pairs-{chart}.pdf").read_bytes().startswith(b"%PDF")
        text = (tmp_path / f"all-pairs-{chart}.csv").read_text("utf-8-sig")
        return [row for row in csv.DictReader(text.splitlines()) if wanted.items() <= row.items()]

    white = points("sweep", panel="bare", series="white block", model="[R&D]_1")
    assert [float(row["tar"]) for row in white] == [bare["tar"], bare["conditions"][2]["tar"]]
    [at_headline] = points("roc", panel="Real masks", series="", false_accepts="0.001")
    assert float(at_headline["true_accepts"]) == masks["tar"]
    latex = (tmp_path / "all-pairs-fixed-threshold.tex").read_text()
    assert r"{}[R\&D]\_1 " in latex and "Real masks" in latex and r"\toprule" in latex

    score(**sets, output=tmp_path)
    assert not list(tmp_path.glob("*sweep*")) and (tmp_path / "notes.csv").read_text() == "mine"


@pytest.mark.parametrize("name", ["results.json", "results.csv", "report.html", "pairs-roc.pdf"])
def test_a_file_of_the_users_is_not_replaced_by_a_report(tmp_path, name):
    (tmp_path / name).write_text(json.dumps({"model": "mine"}))
    model = PixelModel()
    with pytest.raises(MSMLError, match="--overwrite"):
        score({"model": model}, all_pairs="gallery", probes="bare", output=tmp_path)
    assert not model.seen and "mine" in (tmp_path / name).read_text()


def test_models_go_by_the_least_of_their_paths_that_tells_them_apart():
    names = ["runs/a/best.safetensors", "runs/b/best.safetensors", "runs/a/model.safetensors"]
    names += ["zoo/sface.onnx", "zoo/x.onnx", "zoo/x.safetensors"]
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()
    entries = score(dict.fromkeys([*names, "w/ FM v1.5"], PixelModel()), all_pairs="bare")
    labels = ["a/best", "b/best", "a", "sface", "x.onnx", "x.safetensors", "w/ FM v1.5"]
    assert [entry["model_label"] for entry in entries] == labels
