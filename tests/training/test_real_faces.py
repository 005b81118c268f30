"""Brief training on real faces: long enough to see learning, with a very narrow model."""

import re

import numpy as np
import pytest

import masks
from msml import Recognizer
from msml.cli import export
from msml.data import load_pairs, open_faces
from msml.data.pairs import write_pairs
from msml.evaluation import evaluate_pairs
from msml.images import write_image
from tests.data.builders import write_record_set
from tests.training.tiny import DISTIL, metrics, run

NARROW = ("model.input_size=28", "model.width=0.125", "model.embedding_size=64", "model.dropout=0")
BRIEF = ("train.batch_size=32", "train.log_every=10", "train.warmup_epochs=0.5")
BLOCK = masks.occluder("block", share=0.3)


@pytest.fixture(scope="module")
def some(faces, tmp_path_factory):
    """60 people for training, and 400 pairs of others."""
    folder, whole, people = tmp_path_factory.mktemp("some"), open_faces(faces / "lfw"), {}
    for index in range(len(whole)):
        jpeg, label = whole.encoded(index)
        people.setdefault(str(label), []).append(jpeg)
    write_record_set(folder, sorted(people.items(), key=lambda person: -len(person[1]))[:60])
    pairs = load_pairs(faces / "lfw/lfw_dev.bin")
    chosen = np.random.default_rng(0).choice(len(pairs.same), 400, replace=False)
    images = [pairs.images[2 * pair + side] for pair in chosen for side in (0, 1)]
    write_pairs(folder / "pairs.bin", images, pairs.same[chosen])
    return folder


def test_all_three_losses_are_at_work(some, tmp_path):
    settings = (f"data.root={some}", *NARROW, *BRIEF, "train.epochs=5")
    assert run(tmp_path, *settings, config="small", flags=["--occ"]) == 0
    lines, [scores] = metrics(tmp_path), metrics(tmp_path, "validation")
    assert lines[-1]["cross_entropy"] < 0.85 * lines[0]["cross_entropy"]
    assert lines[-1]["consensus"] < 0.7 * lines[0]["consensus"]
    assert 0 < lines[-1]["embedding_distillation"] < 0.8 * lines[0]["embedding_distillation"]
    assert scores["pairs/covered/iou"] > 0.4


def test_distilling_a_folded_onnx_file_on_unlabelled_faces(some, tmp_path, capsys):
    plain, onnx, hardened = (tmp_path / name for name in ("plain", "plain.onnx", "hardened"))
    settings = (f"data.root={some}", *NARROW, *BRIEF, "train.epochs=6")
    assert run(plain, *settings, config="small", flags=["--no-occ"]) == 0
    assert export.main([str(plain), str(onnx)]) == 0
    source, pairs = open_faces(some), load_pairs(some / "pairs.bin")
    for index in range(len(source)):
        write_image(tmp_path / f"photos/{index}.jpg", source.face(index)[0])
    original, unseen = Recognizer.load(onnx), [pairs.image(index) for index in range(100)]

    def cosines(model, shown):
        return (model.embed(shown) * original.embed(unseen)).sum(1)

    settings = (f"data.root={tmp_path / 'photos'}", *BRIEF, "train.epochs=5")
    options = {"config": DISTIL, "flags": ["--occ", "--init", onnx]}
    assert run(tmp_path / "start", *settings, "train.max_steps=0", **options) == 0
    assert cosines(Recognizer.load(tmp_path / "start"), unseen).min() >= 0.999

    assert run(hardened, *settings, "train.max_steps=20", **options) == 0
    onnx.rename(tmp_path / "gone.onnx")
    assert run(hardened, *settings, config=DISTIL, flags=["--resume"]) == 0
    table = capsys.readouterr().err.rpartition("before")[2]
    before, after = re.search(r"covered: cosine to the original +(\S+) +(\S+)", table).groups()
    assert float(after) > float(before)

    model, rng = Recognizer.load(hardened), np.random.default_rng(0)
    assert model.has_segmentation and model.threshold == original.threshold
    covered = [BLOCK(face, rng)[0] for face in unseen]
    assert cosines(model, unseen).mean() > 0.9
    assert cosines(model, covered).mean() > cosines(original, covered).mean() + 0.1
    ours, theirs = (
        evaluate_pairs(m, pairs, occluder=BLOCK, gallery=original, repeats=3)
        for m in (model, original)
    )
    assert ours.auc > theirs.auc
