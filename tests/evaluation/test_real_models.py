"""What a model file brings to its scores: its calibration or threshold."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

from msml import Recognizer
from msml.evaluation import evaluate_models
from msml.models.files.calibration import Calibration
from msml.models.files.opened import open_model


def test_a_calibrated_model_is_also_scored_as_it_decides(faces, models, tmp_path):
    sets = {}
    for name in ("gallery", "sunglasses"):
        for person in sorted((faces / "rof/sunglasses").iterdir())[:5]:
            (tmp_path / name / person.name).mkdir(parents=True)
            for file in sorted((faces / "rof" / name / person.name).iterdir())[:2]:
                shutil.copy(file, tmp_path / name / person.name)
        sets[name] = sorted((tmp_path / name).glob("*/*"))
    gallery, probes = sets.values()
    same = np.array([[a.parent.name == b.parent.name for b in gallery] for a in probes])
    lines = [f"{a},{b},{int(a.parent.name == b.parent.name)}\n" for a in probes for b in gallery]
    (tmp_path / "pairs.csv").write_text("".join(lines))
    opened = open_model(models / "sface.onnx")
    calibration = Calibration(
        far=0.05, people=9, threshold=0.1, far_under_cover=0.1, threshold_under_cover=0.15
    )
    opened.save(tmp_path / "door.onnx", opened.facts.with_calibration(calibration))
    model = Recognizer.load(tmp_path / "door.onnx", device="cpu")
    decided = model.compare(probes, gallery)

    evaluation = evaluate_models(
        {"door": model},
        pairs=tmp_path / "pairs.csv",
        all_pairs=tmp_path / "gallery",
        identify=tmp_path / "gallery",
        probes=tmp_path / "sunglasses",
        threshold=0.9,
    )
    *verified, searched = (entry["conditions"][0] for entry in evaluation.results)
    for found in verified:
        assert found["calibrated_true_accepts"] == decided.same[same].mean() > found["true_accepts"]
        assert found["calibrated_false_accepts"] == pytest.approx(decided.same[~same].mean())
    named = (decided.same & same)[np.arange(10), decided.similarity.argmax(axis=1)]
    assert searched["calibrated_true_identifications"] == named.mean() > 0
    assert decided.same[~same].any() and str(evaluation).count("At the model's calibration") == 3


@pytest.mark.parametrize("kind", ["calibrated", "trained", "stated"])
def test_all_pairs_meet_a_threshold_as_it_was_fitted(faces, models, tmp_path, kind):
    for name in ("gallery", "bare"):
        for person in sorted((faces / "rof/bare").iterdir())[:6]:
            shutil.copytree(faces / "rof" / name / person.name, tmp_path / name / person.name)
    gallery, probes = (sorted((tmp_path / name).glob("*/*")) for name in ("gallery", "bare"))
    same = np.array([[a.parent.name == b.parent.name for b in gallery] for a in probes])
    opened = open_model(models / "edgeface_xs.onnx")
    model = Recognizer.load(opened)
    plain, mirrored = (model.embed(probes, f) @ model.embed(gallery, f).T for f in (False, True))
    gaps = {t: (mirrored[same] > t).sum() - (plain[same] > t).sum() for t in plain[same] + 1e-3}
    cosine = float(max(gaps, key=gaps.get))
    assert max(gaps.values()) > 0
    if kind == "calibrated":
        model.calibration = Calibration(
            far=0.05, people=9, threshold=cosine, far_under_cover=0.1, threshold_under_cover=cosine
        )
    else:
        facts = replace(opened.facts, threshold=cosine, threshold_is_stated=kind == "stated")
        opened.save(tmp_path / "m.onnx", facts)
        model = Recognizer.load(tmp_path / "m.onnx")

    sets = {"all_pairs": tmp_path / "gallery", "probes": tmp_path / "bare"}
    [found] = evaluate_models({"m": model}, **sets, far=0.1).results[0]["conditions"]
    expected = plain if kind == "stated" else mirrored
    assert found["fixed_threshold"] == cosine
    assert found["true_accepts"] == pytest.approx((expected[same] > cosine).mean())
    assert ("calibrated_true_accepts" in found) == (kind == "calibrated")
    assert found["threshold"] == pytest.approx(np.quantile(plain[~same], 0.9), abs=3e-3)
