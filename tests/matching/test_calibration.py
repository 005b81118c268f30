import json
import logging
import re

import numpy as np
import onnx
import onnx.parser
import pytest

import masks
from msml import MSMLError, Recognizer
from msml.images import write_image
from msml.inference.examination import Examination
from msml.matching import calibrate, save_calibrated
from msml.matching.calibration.fit import LabelledFaces, error_rates
from msml.matching.calibration.run import people_needed
from msml.models.files.calibration import calibration_from_metadata, calibration_to_metadata
from msml.models.weights import save_weights
from tests.matching.toys import CALIBRATION, blurred, face, place_toys, toy_model, write_people
from tests.models.helpers import random_faces, tiny_network

FAR = 1e-2
SLOW = ["glasses", "scarf", "hand", "object", "worn_mask", "sunglasses", "worn"]


@pytest.fixture(scope="module", autouse=True)
def toy_covers():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("msml.inference.examination.place_faces", place_toys)
        yield


@pytest.fixture(scope="module")
def people(tmp_path_factory):
    return write_people(tmp_path_factory.mktemp("people"), range(60))


@pytest.fixture(scope="module")
def report(people):
    return calibrate(toy_model(None), people, FAR, without=SLOW)


def new_faces(share):
    """Two photos each of 150 people whom the calibration never saw, and whose pairs are whose."""
    block, rng = masks.occluder("block", share=share), np.random.default_rng(1)
    owners = np.arange(300) // 2
    faces = [block(face(1000 + owner, row), rng)[0] for row, owner in enumerate(owners)]
    return faces, owners[:, None] == owners


@pytest.mark.parametrize("share", [0, 0.3, 0.4])
def test_the_rate_holds_for_new_people_where_one_threshold_fails(report, share):
    faces, same = new_faces(share)
    result = toy_model(report.calibration).compare(faces, faces)
    judged = ~same & ~result.too_poor & ~result.too_covered
    assert (FAR / 10 if share < 0.4 else 0) < result.same[judged].mean() < 2 * FAR
    if share:
        assert (result.similarity[~same] > report.calibration.threshold).mean() > 5 * FAR


def test_too_covered_is_said_where_the_owner_usually_fails(report):
    model, (bare, same) = toy_model(report.calibration), new_faces(0)
    own = same & ~np.eye(len(same), dtype=bool)
    for share, hopeless in ((0, False), (0.3, False), (0.97, True)):
        result = model.compare(new_faces(share)[0], bare)
        assert (result.same[own].mean() < 0.5) == hopeless
        assert result.too_covered_each[0].mean() == pytest.approx(float(hopeless), abs=0.05)


def test_no_row_of_a_calibration_is_far_from_its_rate(report):
    assert {"large block", "blur", "noise"} < {row.condition for row in report.conditions}
    rows = [row for row in report.conditions if row.condition != "large block"]
    assert max(row.false_accepts.value for row in rows) <= 2 * FAR


def test_the_rate_holds_for_blurred_strangers_who_are_still_judged(report):
    faces, same = new_faces(0)
    result = toy_model(report.calibration).compare(*[[blurred(each, 2) for each in faces]] * 2)
    assert result.too_poor.mean() < 0.5 and result.same[~same].mean() < 1.5 * FAR
    assert result.threshold.mean() > report.calibration.threshold + 0.01


def test_without_masks_the_rate_holds_under_cover_too(people):
    blind = calibrate(toy_model(None, has_segmentation=False), people, FAR, without=SLOW)
    faces, same = new_faces(0.3)
    result = toy_model(blind.calibration, has_segmentation=False).compare(faces, faces)
    assert result.same[~same].mean() < 2 * FAR
    assert result.threshold.mean() > blind.calibration.threshold + 0.05


def test_labels_add_only_true_accepts(tmp_path, report):
    for person in range(60):
        for photo in range(2):
            write_image(tmp_path / f"{person}-{photo}.png", face(person, photo))
    loose = calibrate(toy_model(None), tmp_path, FAR, without=SLOW)
    assert loose.calibration.people == 60 and not loose.merged
    assert loose.calibration.threshold == pytest.approx(report.calibration.threshold, abs=0.03)
    assert loose.conditions[0].true_accepts is None
    assert report.conditions[0].true_accepts.value > 0.95


def test_real_covered_photos_get_a_row_and_leave_bare_faces_their_threshold(tmp_path, report):
    write_people(tmp_path, range(60))
    for person in range(60):
        write_image(tmp_path / f"{person}/masked.png", face(person, 2, hidden_rows=13))
    mixed = calibrate(toy_model(None), tmp_path, FAR, without=SLOW)
    rows = [row for row in mixed.conditions if row.condition == "real cover"]
    assert [row.faces_covered for row in rows] == [2, 1] and mixed.faces == 180
    assert mixed.calibration.threshold == pytest.approx(report.calibration.threshold, abs=0.03)
    masked = [face(2000 + person, hidden_rows=13) for person in range(150)]
    same = toy_model(mixed.calibration).compare(masked, masked).same
    assert same[~np.eye(150, dtype=bool)].mean() < 1.5 * FAR


@pytest.mark.parametrize("wearers", [[7, 7], [1, 2, 3, 4]])
def test_real_cover_on_a_few_people_is_not_judged_and_changes_nothing(tmp_path, report, wearers):
    write_people(tmp_path, range(60))
    for photo, person in enumerate(wearers, 2):
        write_image(tmp_path / f"{person}/masked{photo}.png", face(person, photo, hidden_rows=13))
    few = calibrate(toy_model(None), tmp_path, FAR, without=SLOW)
    assert [row[:2] for row in few.conditions] == [row[:2] for row in report.conditions]
    assert ["masked" in each and "not judged" in each for each in few.left_out] == [True] * len(
        wearers
    )
    assert few.faces == 120
    assert few.calibration.threshold == pytest.approx(report.calibration.threshold, abs=0.03)


def test_a_calibration_that_passes_nobody_says_so(tmp_path, caplog):
    for person in range(9):
        for photo in range(2):  # The model sees no likeness between one person's photos.
            write_image(tmp_path / f"{person}/{photo}.png", face(2 * person + photo))
    with caplog.at_level(logging.WARNING, "msml"):
        useless = calibrate(toy_model(None, False), tmp_path, 0.1, without=SLOW)
    assert useless.conditions[0].true_accepts.value == 0
    assert "nobody will be named" in caplog.text and "--far" in caplog.text


def test_too_few_people_are_refused(people):
    assert [people_needed(far) for far in (1e-2, 1e-3, 1e-4)] == [25, 78, 246]
    with pytest.raises(MSMLError, match=r"at least 78 people, and there are 60.*0\.002 or more"):
        calibrate(toy_model(None), people, 1e-3)
    model = toy_model(None)
    for far in (0, 1, 1000, float("nan")):
        with pytest.raises(MSMLError, match="give 1e-3"):
            calibrate(model, people, far)
    with pytest.raises(MSMLError, match="25 people, and there are 2 photos"):
        calibrate(model, people / "0", FAR)
    with pytest.raises(MSMLError, match="Did you mean 'glasses'"):
        calibrate(model, people, FAR, without=["glases"])
    assert model._runner.faces_run == 0


def test_people_filed_twice_are_merged_and_bad_photos_left_out(tmp_path, report):
    write_people(tmp_path, range(60))
    for person in range(3):
        for photo in (7, 8):
            write_image(tmp_path / f"again {person}/{photo}.png", face(person, photo))
    write_image(tmp_path / "9/misfiled.png", face(10, 5))
    write_image(tmp_path / "9/blurred.png", blurred(face(9, 5)))
    (tmp_path / "5/broken.png").write_bytes(b"broken")
    mended = calibrate(toy_model(None), tmp_path, FAR, without=SLOW)
    assert sorted(mended.merged) == [(f"{person}", f"again {person}") for person in range(3)]
    assert sorted(re.findall(r"(\w+)\.png", " ".join(mended.left_out))) == [
        "blurred",
        "broken",
        "misfiled",
    ]
    assert mended.calibration.people == 60
    assert mended.calibration.threshold == pytest.approx(report.calibration.threshold, abs=0.03)


def test_intervals_widen_when_errors_come_from_few_people():
    people = LabelledFaces(Examination(np.ones((400, 1))), np.arange(400) // 4, np.arange(400))

    def false_accepts(first, second):
        return error_rates(np.array([first, second]), people, people)[0]

    spread = false_accepts(np.arange(0, 128, 4), np.arange(200, 328, 4))
    clumped = false_accepts(np.repeat(np.arange(8), 4), np.tile(np.arange(8, 12), 8))
    assert spread.value == clumped.value == 32 / (400 * 396)
    assert clumped.low == 0 < spread.low and clumped.high > spread.high
    none = false_accepts(np.empty(0, int), np.empty(0, int))
    assert none == (0, 0, pytest.approx(3 / 4950))


def test_compare_follows_cover_and_embeds_each_face_once():
    model = toy_model()
    model.examine([face(9, hidden_rows=28)])  # The quality gauge probes a model once.
    model._runner.faces_run = 0
    faces = [face(0), face(1, hidden_rows=14), face(2, hidden_rows=28)]
    result = model.compare(faces, [face(0, 1), face(3, hidden_rows=14)])
    assert model._runner.faces_run == 2 * 5  # Each with its mirror image.
    # 0.4, less 0.1 of each hidden share, plus 0.2 of the lesser and 0.4 of the common one.
    assert result.threshold == pytest.approx(np.array([[0.4, 0.35], [0.35, 0.6], [0.3, 0.55]]))
    assert (result.same[:2] == (result.similarity > result.threshold)[:2]).all()
    assert result.similarity[2, 1] > result.threshold[2, 1] and not result.same[2].any()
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
    assert (plain.same, plain.threshold, plain.too_covered) == (None, None, False)


def test_a_calibration_of_format_1_opens_and_keeps_its_rate_without_masks():
    old = CALIBRATION.model_dump(exclude={"quality", "tail"}) | {"format_version": 1}
    calibration = calibration_from_metadata({"calibration": json.dumps(old)})
    pair = face(0), face(1)
    with_masks, without = (toy_model(calibration, each).verify(*pair) for each in (True, False))
    assert (with_masks.threshold, without.threshold) == pytest.approx((0.4, 0.7), abs=0.01)
    assert toy_model(calibration).verify(*(blurred(each, 2.5) for each in pair)).threshold > 0.42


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
    save_calibrated(plain, out, calibration.model_copy(update={"threshold": 0.5}))
    other = tmp_path / "best.safetensors"
    save_weights(other, tiny_network(), threshold=0.9)
    kept = other.read_bytes()
    with pytest.raises(MSMLError, match="--overwrite"):
        save_calibrated(plain, other, calibration)
    assert other.read_bytes() == kept and Recognizer.load(out).threshold == 0.5
    with pytest.raises(MSMLError, match="another model"):
        save_calibrated(plain, out, CALIBRATION.model_copy(update={"space": "other"}))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format_version": 4}, "Upgrade"),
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


@pytest.mark.parametrize(("named", "threshold"), [("dark", 0.6), ("gone", 0.7)])
def test_a_drop_in_file_follows_cover_by_the_mask_inside_it(tmp_path, named, threshold):
    model = onnx.parser.parse_model(
        """<ir_version: 9, opset_import: ["" : 17]>
        drop_in (float[N, 3, 56, 56] faces) => (float[N, 588] embedding) {
            small = AveragePool <kernel_shape = [4, 4], strides = [4, 4]> (faces)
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
    pair = face(0), face(1)
    for image in pair:
        image[28:] = 0
    assert Recognizer.load(tmp_path / "c.onnx").verify(*pair).threshold == pytest.approx(threshold)
