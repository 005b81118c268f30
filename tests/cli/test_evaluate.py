import base64
import csv
import io
import json
import sys
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from msml import Recognizer
from msml.cli import evaluate
from msml.data.pairs import load_pairs, write_pairs
from msml.evaluation import score_pairs
from tests.evaluation.fakes import (
    PixelModel,
    pair_images,
    pixel_embedding,
    save_tiny_model,
    write_ijb,
    write_people,
)

ODD_NAME = "=1+<script>$x$"


class Robust(PixelModel):
    """Paints a black block grey, which its embedding ignores."""

    def embed(self, faces, **options):
        return super().embed([np.where(face == 0, 128, face) for face in faces], **options)


class Narrow(PixelModel):
    def embed(self, faces, flip=False):
        return super().embed(faces, flip)[:, :7]


@pytest.fixture(autouse=True)
def pairs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_pairs("dev.bin", *pair_images(200))
    return load_pairs("dev.bin")


@pytest.fixture
def models(monkeypatch):
    models = {
        "original": PixelModel(has_segmentation=False, threshold=0.2),
        "robust": Robust(threshold=0.9),
        "narrow": Narrow(),
        ODD_NAME: Robust(),
    }
    monkeypatch.setattr(evaluate, "load_recognizer", lambda name, args, **_: models[name])
    return models


@pytest.fixture
def run(capsys):
    def scores(arguments):
        assert evaluate.main([*arguments.split(), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return scores


def test_a_saved_model_is_scored_as_its_embeddings_are(run, pairs):
    save_tiny_model("model.safetensors")
    [entry] = run("model.safetensors --pairs dev.bin --block 0.4")
    faces = [pairs.image(index) for index in range(400)]
    embeddings = Recognizer.load("model.safetensors").embed(faces, flip=True)
    expected = score_pairs(embeddings[0::2], embeddings[1::2], pairs.same)
    assert (entry["model"], entry["pairs"]) == ("model.safetensors", "dev.bin")
    assert entry["accuracy"] == pytest.approx(expected.accuracy, abs=0.01)
    assert entry["conditions"][0]["auc"] == pytest.approx(expected.auc, abs=1e-3)
    assert 0 <= entry["conditions"][1]["iou"] <= 1


def test_one_object_per_model_and_file_with_conditions_inside(run, models):
    write_pairs("small.bin", *pair_images(10))
    write_pairs("other.bin", *pair_images(12))
    Path("things").mkdir()
    Image.new("RGBA", (20, 20), "red").save("things/box.png")
    entries = run(
        "original robust --pairs small.bin other.bin "
        "--sweep --block 0.4 0.25 --occluder scarf --cutouts things"
    )
    assert [(entry["pairs"], entry["model"]) for entry in entries] == [
        (file, model) for file in ("small.bin", "other.bin") for model in ("original", "robust")
    ]
    blocks = [f"block {share}%" for share in (10, 20, 25, 30, 40, 50, 60, 70, 80, 90)]
    conditions = entries[0]["conditions"]
    assert [row["condition"] for row in conditions] == ["clean", *blocks, "scarf", "cutouts"]
    assert entries[0]["accuracy"] == conditions[0]["accuracy"]


def test_probes_are_matched_against_the_originals_gallery(run, models, pairs):
    options = "--pairs dev.bin --gallery original --block 0.3 --repeats 2"
    original, robust = (entry["conditions"] for entry in run(f"original robust {options}"))
    embeddings = np.array([pixel_embedding(pairs.image(index)) for index in range(400)])
    accepted = (embeddings[0::2] * embeddings[1::2]).sum(axis=1) > 0.2
    assert robust[0]["fixed_threshold"] == 0.2
    assert robust[0]["true_accepts"] == accepted[pairs.same].mean()
    assert robust[0]["false_accepts"] == accepted[~pairs.same].mean()

    gain = robust[1]["accuracy"] - original[1]["accuracy"]
    lost = original[0]["accuracy"] - original[1]["accuracy"]
    change = robust[1]["versus_first"]["accuracy"]
    assert 0 < change["low"] < change["difference"] == pytest.approx(gain)
    assert robust[1]["won_back"] == pytest.approx(gain / lost)
    assert robust[0]["won_back"] is original[1]["won_back"] is original[1]["versus_first"] is None

    [alone] = run(f"robust {options} --threshold 0.5")
    assert alone["conditions"][1]["won_back"] == robust[1]["won_back"]
    assert alone["conditions"][1]["true_accepts"] < robust[1]["true_accepts"]


def test_a_fill_given_twice_gives_both(run, models):
    [entry] = run("original --pairs dev.bin --block 0.3 --fill black --fill white")
    [white] = run("original --pairs dev.bin --block 0.3 --fill white")
    black, second = entry["conditions"][1:]
    assert (black["block_fill"], second["block_fill"]) == ("black", "white")
    assert black["auc"] != second["auc"] == white["conditions"][1]["auc"]


def test_the_table_shows_the_same_figures(run, models, capsys):
    [entry] = run("original --pairs dev.bin")
    assert evaluate.main(["original", "--pairs", "dev.bin"]) == 0
    text = capsys.readouterr().out
    assert f"{entry['accuracy']:.2%}" in text
    assert "Cosine threshold" in text


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text.append(data)


def test_output_holds_the_figures_and_keeps_names_as_text(run, models):
    write_people(Path("people"), range(6), range(2))
    write_ijb(Path("ijb"), "ijbb")
    entries = run(
        f"original {ODD_NAME} --pairs dev.bin --identify people --ijb ijb --block 0.3 --output out"
    )
    assert json.loads(Path("out/results.json").read_text()) == entries
    assert [entry["count"] for entry in entries] == [200, 200, 6, 6, 28, 28]

    rows = list(csv.DictReader(Path("out/results.csv").read_text("utf-8-sig").splitlines()))
    assert [row["model"] for row in rows] == (["original"] * 2 + [f"'{ODD_NAME}"] * 2) * 3
    assert float(rows[3]["accuracy"]) == entries[1]["conditions"][1]["accuracy"]
    assert float(rows[4]["rank_1"]) == entries[2]["rank_1"]
    assert float(rows[8]["tar_at_far.1e-04"]) == entries[4]["tar"]

    page = Page(Path("out/report.html").read_text("utf-8"))
    assert ODD_NAME in page.text
    assert not any(str(Path.cwd()).encode() in file.read_bytes() for file in Path("out").iterdir())
    assert r"=1+\ensuremath{<}script\ensuremath{>}\$x\$" in Path("out/ijb-scores.tex").read_text()
    opening = [text.strip() for text in page.text if text.strip()][2:5]
    assert f"{ODD_NAME} is better than original under block 30%" in " ".join(opening)
    assert any(text.startswith("person") and text.endswith("/1.png") for text in page.text)
    assert not {"script", "link"} & {tag for tag, _ in page.tags}
    images = [attributes for tag, attributes in page.tags if tag == "img"]
    assert all(image["src"].startswith("data:image/") for image in images)
    assert (
        sum("svg" in image["src"][:20] for image in images)
        == len(list(Path("out").glob("*.pdf")))
        == 6
    )
    *_, probe, enrolled, probe_mask, _ = (
        np.array(Image.open(io.BytesIO(base64.b64decode(image["src"].partition(",")[2]))))
        for image in images
        if "jpeg" in image["src"][:20] and "image " in image["alt"]
    )
    block = probe.max(axis=2) < 12
    assert block.mean() > 0.2 > (enrolled.max(axis=2) < 12).mean()
    assert probe_mask[block, 0].mean() > 80


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "Nothing to score"),
        ("--pairs dev.bin absent.bin", "absent.bin"),
        ("--pairs dev.bin six.bin", "six.bin has 6 pairs, too few for 10 folds"),
        ("--pairs pairs.txt", "Ann_0001.jpg"),
        ("--pairs dev.bin --threshold 1.348", "cosine of 0.326"),
        ("--pairs dev.bin --block 40", "from 0 to 1"),
        ("--pairs dev.bin --occluder scraf", "scarf"),
        ("--pairs dev.bin --occluder cutouts", "--cutouts DIR"),
        ("--pairs dev.bin --cutouts absent", "absent"),
        ("--pairs dev.bin --seed -1", "seed"),
        ("--pairs dev.bin --probes faces", "--identify"),
        ("--pairs dev.bin --group-by age", "--groups TABLE"),
        ("--pairs pairs.txt --images absent", "absent is no folder"),
        ("--pairs dev.bin --gallery narrow", "gallery model narrow of 7"),
        ("--ijb ijb --detector yunet.onnx", "--detector has no effect"),
        ("--pairs dev.bin --far 5", "between 0 and 1"),
        ("--pairs dev.bin --label orignal=a", "Did you mean 'original'"),
        ("robust --pairs dev.bin --label original=robust", "Two are labelled 'robust'"),
        ("--pairs dev.bin --distractors faces", "--identify"),
        ("--pairs dev.bin --output dev.bin", "Cannot write into dev.bin"),
    ],
)
def test_mistakes_are_named_before_the_long_work(models, capsys, arguments, message):
    write_pairs("six.bin", *pair_images(6))
    Path("pairs.txt").write_text("Ann 1 2\nAnn 1 Bob 1\n")
    assert evaluate.main(["original", *arguments.split()]) == 1
    output = capsys.readouterr()
    assert message in output.err
    assert output.out == ""
    assert len(models["original"].seen) <= 16


def test_a_missing_plots_extra_is_named_before_the_long_work(models, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert evaluate.main(["original", "--pairs", "dev.bin", "--output", "out"]) == 1
    assert "'plots' extra" in capsys.readouterr().err
    assert not models["original"].seen
