import json
import logging
import re

import numpy as np
import onnx
import onnx.parser
import pytest

import masks
from msml import MSMLError, Recognizer
from msml.matching import calibrate, save_calibrated
from msml.matching.fitting import people_needed
from msml.matching.pairs import Pairs, error_rates
from msml.models.files.calibration import calibration_from_metadata, calibration_to_metadata
from msml.models.weights import save_weights
from tests.matching.toys import CALIBRATION, face, toy_model, write_people
from tests.models.helpers import random_faces, tiny_network

FAR = 1e-2


@pytest.fixture(scope="module")
def people(tmp_path_factory):
    return write_people(tmp_path_factory.mktemp("people"), range(60))


@pytest.fixture(scope="module")
def report(people):
    return calibrate(toy_model(None), people, FAR)


def new_faces(share):
    """Two photos each of 150 people whom the calibration never saw, and whose pairs are whose."""
    block, rng = masks.occluder("block", share=share), np.random.default_rng(1)
    owners = np.arange(300) // 2
    faces = [block(face(1000 + owner, row), rng)[0] for row, owner in enumerate(owners)]
    return faces, owners[:, None] == owners


@pytest.mark.parametrize("share", [0, 0.3, 0.5])
def test_the_rate_holds_for_new_people_where_one_threshold_fails(report, share):
    faces, same = new_faces(share)
    result = toy_model(report.calibration).compare(faces, faces)
    assert FAR / 3 < result.same[~same].mean() < 1.5 * FAR
    if share:
        assert (result.similarity[~same] > report.calibration.threshold).mean() > 5 * FAR


def test_too_covered_is_said_where_the_owner_usually_fails(report):
    model, (bare, same) = toy_model(report.calibration), new_faces(0)
    own = same & ~np.eye(len(same), dtype=bool)
    for share, hopeless in ((0, False), (0.3, False), (0.97, True)):
        result = model.compare(new_faces(share)[0], bare)
        assert (result.same[own].mean() < 0.5) == hopeless
        assert result.too_covered_each[0].mean() == pytest.approx(float(hopeless), abs=0.05)


def test_without_masks_there_is_one_threshold_and_a_warning_with_its_rate(people, report, caplog):
    with caplog.at_level(logging.WARNING, "msml"):
        blind = calibrate(toy_model(None, has_segmentation=False), people, FAR)
    calibration = blind.calibration
    assert calibration.cover is None and calibration.threshold == report.calibration.threshold
    worst = max(row.false_accepts.value for row in blind.conditions if "large" not in row.condition)
    assert calibration.far_under_cover == pytest.approx(worst) and worst > 3 * FAR
    assert "one threshold" in caplog.text and "with covered ones" in caplog.text


def test_too_few_people_are_refused_before_any_face_is_embedded(people):
    assert [people_needed(far) for far in (1e-2, 1e-3, 1e-4)] == [25, 78, 246]
    model = toy_model(None)
    with pytest.raises(MSMLError, match=r"at least 78 people, and there are 60.*0\.002 or more"):
        calibrate(model, people, 1e-3)
    for far in (0, 1, 1000, float("nan")):
        with pytest.raises(MSMLError, match="give 1e-3"):
            calibrate(model, people, far)
    with pytest.raises(MSMLError, match="a folder for each person"):
        calibrate(model, people / "0", FAR)
    with pytest.raises(MSMLError, match="Did you mean 'glasses'"):
        calibrate(model, people, FAR, without=["glases"])
    assert model._runner.faces_run == 0


def test_one_person_in_two_folders_and_a_damaged_photo_are_pointed_out(tmp_path, caplog):
    write_people(tmp_path, range(12))
    (tmp_path / "copy").mkdir()
    (tmp_path / "copy/0.png").write_bytes((tmp_path / "3/0.png").read_bytes())
    (tmp_path / "5/1.png").write_bytes(b"broken")
    with caplog.at_level(logging.WARNING, "msml"):
        report = calibrate(toy_model(None), tmp_path, 0.1, without=["hand"])
    assert report.faces == 24 and "hand" not in [row.condition for row in report.conditions]
    assert re.search(r"3.0\.png and .*copy.0\.png are filed as strangers", caplog.text)
    assert re.search(r"Leaving out 1 .*5.1\.png", caplog.text)


def test_intervals_widen_when_errors_come_from_few_people():
    people = np.arange(400) // 4

    def false_accepts(first, second):
        return error_rates(Pairs(first, second, np.ones(len(first))), people)[0]

    spread = false_accepts(np.arange(0, 128, 4), np.arange(200, 328, 4))
    clumped = false_accepts(np.repeat(np.arange(8), 4), np.tile(np.arange(8, 12), 8))
    assert spread.value == clumped.value == 32 / (400 * 396)
    assert clumped.low == 0 < spread.low and clumped.high > spread.high
    none = false_accepts(np.empty(0, int), np.empty(0, int))
    assert none == (0, 0, pytest.approx(3 / 4950))


def test_compare_follows_cover_and_embeds_each_face_once():
    model = toy_model()
    faces = [face(0), face(1, hidden_rows=14), face(2, hidden_rows=28)]
    result = model.compare(faces, [face(0, 1), face(3, hidden_rows=14)])
    assert model._runner.faces_run == 2 * 5  # Each with its mirror image.
    # 0.4, less 0.1 of each hidden share, plus 0.2 of the lesser and 0.4 of the common one.
    assert result.threshold == pytest.approx(np.array([[0.4, 0.35], [0.35, 0.6], [0.3, 0.55]]))
    assert (result.same == (result.similarity > result.threshold)).all()
    assert result.too_covered.tolist() == [[False, False], [False, False], [True, True]]
    verdict = model.verify(faces[2], face(0, 1))
    assert (verdict.too_covered, verdict.too_covered_each) == (True, (True, False))
    assert verdict.covered_parts == (("eyes", "nose", "mouth"), ())
    assert (verdict.threshold, verdict.threshold_source) == (pytest.approx(0.3), "calibrated")
    assert model.compare([], faces).similarity.shape == (0, 3)


def test_a_given_threshold_wins_and_no_calibration_changes_nothing():
    model, pair = toy_model(), (face(0, hidden_rows=14), face(1, hidden_rows=14))
    assert model.threshold == 0.4
    given = model.verify(*pair, threshold=0.1)
    model.threshold = 0.1
    assert given == model.verify(*pair) and (given.same, given.threshold_source) == (True, "given")
    model.threshold = None
    assert model.verify(*pair).threshold_source == "calibrated"
    plain = toy_model(None).verify(*pair)
    assert (plain.same, plain.threshold, plain.too_covered) == (None, None, None)


def test_a_calibrated_file_without_masks_says_what_it_cannot_do(caplog):
    model = toy_model(has_segmentation=False)
    with caplog.at_level(logging.WARNING, "msml"):
        results = [model.verify(face(0, hidden_rows=14), face(1)) for _ in range(2)]
    assert (results[0].threshold, results[0].threshold_source) == (0.4, "calibrated_for_bare")
    assert caplog.text.count("up to 1 in 50 with covered ones") == 1


def test_a_weight_file_keeps_its_calibration_until_it_is_fed_otherwise(tmp_path, caplog):
    plain, out = tmp_path / "m.safetensors", tmp_path / "c.safetensors"
    save_weights(plain, tiny_network(), threshold=0.9)
    before = Recognizer.load(plain)
    calibration = CALIBRATION.model_copy(update={"space": before.space})
    save_calibrated(plain, out, calibration)
    after = Recognizer.load(out)
    assert (after.calibration, after.threshold, after.space) == (calibration, 0.4, before.space)
    assert (after.embed(random_faces(2)) == before.embed(random_faces(2))).all()
    with caplog.at_level(logging.WARNING, "msml"):
        assert Recognizer.load(out, model_input="unit").calibration is None
    assert "calibration" in caplog.text
    with pytest.raises(MSMLError, match="another model"):
        save_calibrated(plain, out, CALIBRATION.model_copy(update={"space": "other"}))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format_version": 2}, "Upgrade"),
        ({"threshold": 1.3}, "damaged"),
        ({"cover": CALIBRATION.cover.model_dump() | {"both": [0, -1]}}, "must not fall"),
        ({"cover": CALIBRATION.cover.model_dump() | {"each": [0]}}, "each knot"),
    ],
)
def test_damaged_or_newer_metadata_is_refused(change, cause):
    metadata = calibration_to_metadata(CALIBRATION)
    assert calibration_from_metadata(metadata) == CALIBRATION
    with pytest.raises(MSMLError, match=cause):
        values = json.loads(metadata["calibration"]) | change
        calibration_from_metadata({"calibration": json.dumps(values)})


@pytest.mark.parametrize(
    ("named", "source"), [("dark", "calibrated"), ("gone", "calibrated_for_bare")]
)
def test_a_drop_in_file_follows_cover_by_the_mask_inside_it(tmp_path, named, source):
    model = onnx.parser.parse_model(
        """<ir_version: 9, opset_import: ["" : 17]>
        drop_in (float[N, 3, 28, 28] faces) => (float[N, 588] embedding) {
            small = AveragePool <kernel_shape = [2, 2], strides = [2, 2]> (faces)
            embedding = Flatten (small)
            brightest = ReduceMax <axes = [1]> (small)
            limit = Constant <value = float {-0.99}> ()
            is_dark = Less (brightest, limit)
            dark = Cast <to = 1> (is_dark)
        }"""
    )
    onnx.helper.set_model_props(model, {"msml_format": "1", "covered_tensor": named})
    onnx.save(model, tmp_path / "m.onnx")
    save_calibrated(tmp_path / "m.onnx", tmp_path / "c.onnx", CALIBRATION)
    assert onnx.load(tmp_path / "c.onnx").graph == model.graph
    pair = face(0, hidden_rows=14), face(1, hidden_rows=14)
    verdict = Recognizer.load(tmp_path / "c.onnx").verify(*pair)
    assert verdict.threshold_source == source
    assert verdict.threshold == pytest.approx(0.6 if named == "dark" else 0.4)
