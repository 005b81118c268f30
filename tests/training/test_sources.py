"""What a run makes of its data: the classes, the crops' shape, and whose the pairs are."""

import numpy as np
import pytest

from msml.cli import pack
from msml.config import load_config
from msml.data import load_pairs, open_faces
from msml.data.formats.record_set import RecordSet, _Classes
from msml.data.pairs import write_pairs
from msml.data.samples import Samples
from msml.evaluation import PairEvaluator
from msml.training import plan_training
from tests.data.builders import decode, encode, noise, record_set, write_files
from tests.training.tiny import TINY, people, resume, run, saved_tensors


def test_staff_numbers_give_a_centre_for_each_person(tmp_path):
    data = people(tmp_path / "data", [1_000_000 + 7 * (n % 6) for n in range(12)])
    (data / "property").write_text("1000036,32,32")
    settings = (f"data.root={data}", "train.epochs=1")
    assert run(tmp_path / "run", *settings, "train.max_steps=1") == 0
    assert resume(tmp_path / "run", *settings) == 0
    assert len(saved_tensors(tmp_path / "run")["head.weight"]) == 6


def test_a_run_that_began_with_a_centre_for_each_number_keeps_them(tmp_path, monkeypatch):
    settings = (f"data.root={people(tmp_path / 'data', [3, 50] * 4)}", "train.epochs=1")
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(RecordSet, "_classes", _Classes(51))
        assert run(tmp_path / "whole", *settings) == 0
        assert run(tmp_path / "run", *settings, "train.max_steps=1") == 0
    assert resume(tmp_path / "run", *settings) == 0
    whole, resumed = (saved_tensors(tmp_path / name)["head.weight"] for name in ("whole", "run"))
    assert len(whole) == 51 and whole.equal(resumed)


@pytest.mark.parametrize(
    ("copy", "copies"),
    [
        (lambda jpeg: jpeg, 5),
        (lambda jpeg: encode(decode(jpeg), quality=70), 5),
        (lambda jpeg: encode(decode(jpeg)[:, ::-1], "PNG"), 5),
        (None, 0),
    ],
    ids=["same", "compressed again", "mirrored", "other photos"],
)
def test_training_images_in_a_pair_file_are_reported(tmp_path, faces, caplog, copy, copies):
    jpegs = [open_faces(faces / "lfw").encoded(index)[0] for index in range(80)]
    # Neighbours are mostly of one person, and only the same picture counts.
    trained, images = jpegs[::2], jpegs[1::2]
    images[:copies] = map(copy, trained[:copies]) if copy else []
    record_set(tmp_path, {key: (key % 4, jpeg) for key, jpeg in enumerate(trained)})
    write_pairs(tmp_path / "dev.bin", images, [True, False] * 10)
    plan_training(load_config(TINY, [f"data.root={tmp_path}", "data.check_alignment=false"]))
    assert ("holds training images" in caplog.text) == bool(copies)
    assert not copies or "dev.bin holds training images: 5 of the 40" in caplog.text


def test_narrow_crops_are_packed_and_then_trained_on_unstretched(tmp_path, monkeypatch):
    crops = {f"{n % 6}/{n}.png": noise(n, 112, 96) for n in range(24)}
    write_files(tmp_path / "in", {name: encode(crop, "PNG") for name, crop in crops.items()})
    data = tmp_path / "data"
    assert pack.main([str(tmp_path / "in"), str(data), "--holdout", "0.3"]) == 0
    trained, validated = [], []
    vary, evaluator = Samples._vary, PairEvaluator.__init__

    def note_face(samples, face, *rest):
        trained.append(face.copy())
        return vary(samples, face, *rest)

    def note_pairs(self, model, pairs, **options):
        validated.append(pairs.image(0))
        evaluator(self, model, pairs, **options)

    monkeypatch.setattr(Samples, "_vary", note_face)
    monkeypatch.setattr(PairEvaluator, "__init__", note_pairs)
    settings = (f"data.root={data}", "model.input_size=112", "train.max_steps=1")
    assert run(tmp_path / "run", *settings) == 0
    middles = {crop.tobytes() for crop in crops.values()}
    assert trained and all(face[:, 8:104].tobytes() in middles for face in trained)
    assert np.array_equal(validated[0][:, 8:104], load_pairs(data / "pairs.bin").image(0))
