"""Naming people with a real recogniser that has no threshold."""

import numpy as np
import pytest

from msml import Gallery, MSMLError, Recognizer
from msml.models.files.calibration import Calibration, CoverRise
from tests.matching.toys import face, toy_model


@pytest.fixture(scope="module")
def model(models):
    return Recognizer.load(models / "edgeface_xs.onnx").for_crops()


@pytest.fixture(scope="module")
def adults(faces):
    return sorted((faces / "rof/gallery").iterdir())[:12]


def test_a_household_is_named_with_no_data(model, adults, faces, tmp_path):
    visits = [min((faces / "rof/bare" / person.name).iterdir()) for person in adults]
    with Gallery(tmp_path / "g.db", model) as gallery:
        for person in adults[:6]:
            gallery.add(person.name, sorted(person.iterdir()))
        matches = gallery.identify(visits)
    assert [match.name for match in matches] == [each.name for each in adults[:6]] + [None] * 6
    assert matches[0].threshold_source == "estimated" and model.threshold is None
    own, other = (model.verify(visits[0], min(adults[each].iterdir())) for each in (0, 1))
    assert (own.same, other.same, own.threshold_source) == (True, False, "estimated")


@pytest.mark.parametrize("is_calibrated", [False, True], ids=["estimated", "format 1"])
def test_other_toddlers_get_no_name(model, faces, tmp_path, monkeypatch, is_calibrated):
    if is_calibrated:
        old = {"threshold": 0.3, "threshold_under_cover": 0.3, "far_under_cover": 1e-3}
        monkeypatch.setattr(model, "calibration", Calibration(far=1e-3, people=100, **old))
    files = sorted((faces / "young/toddlers").iterdir())[:45]
    with Gallery(tmp_path / "g.db", model) as gallery:
        assert sum(gallery.add(str(n), [files[n]]).added.total() for n in range(5)) == 5
        seen = model.examine(files)
        names, fixed = ([m.name for m in gallery.search(seen, each)] for each in (None, 0.3))
    assert names[:5] == list("01234")
    assert sum(map(bool, names[5:])) <= 2 and sum(map(bool, fixed[5:])) > 20


def test_the_estimate_is_made_once_for_a_file(model, models, monkeypatch):
    first = model.estimated_rule().calibration
    again = Recognizer.load(models / "edgeface_xs.onnx")
    monkeypatch.setattr(again._runner, "run", None)
    assert again.estimated_rule().calibration == first
    otherwise = Recognizer.load(models / "edgeface_xs.onnx", model_input="unit")
    assert otherwise._runner.origin != again._runner.origin


@pytest.mark.parametrize("is_noise", [False, True])
def test_a_model_that_knows_no_faces_is_refused(tmp_path, is_noise):
    model, rng = toy_model(None, has_segmentation=False), np.random.default_rng(0)
    if is_noise:  # Its strangers spread as a recogniser's do.
        model._runner.run = lambda faces, *_, **__: (rng.standard_normal((len(faces), 196)), None)
    with Gallery(tmp_path / "g.db", model) as gallery, pytest.raises(MSMLError, match="calibrate"):
        gallery.identify([face(0)])


def test_two_different_covers_get_the_lesser_of_their_rises(model):
    levels = {"sunglasses": 0.1, "mask": 0.4, "other": 0.3}
    covers = {kind: CoverRise(level=level) for kind, level in levels.items()}
    impostors = model.estimated_rule().impostors.model_copy(update={"covers": covers})
    lifts = impostors.occlusion_factors(np.zeros((4, model.embedding_size)), np.eye(4, 3))
    expected = [[0.1, 0.1, 0.1, 0], [0.1, 0.4, 0.3, 0], [0.1, 0.3, 0.3, 0], [0, 0, 0, 0]]
    np.testing.assert_allclose(lifts @ lifts.T, expected, atol=1e-6)


def test_a_mask_does_not_make_an_adult_count_as_younger(model, faces):
    rule, youth = model.estimated_rule(), []
    for folder in ("bare", "masked"):
        traits = rule.traits(model.examine(sorted((faces / "mfr2" / folder).iterdir())[:48], False))
        youth.append(rule.impostors.youth(traits.embeddings, traits.occlusion_type).mean())
    assert abs(youth[1] - youth[0]) < 0.5  # Its embedding alone moves by about 1.


def test_a_masked_probe_gets_the_offset_that_its_calibration_holds(
    model, adults, faces, tmp_path, monkeypatch
):
    estimate = model.estimated_rule().calibration
    masked = model.examine([min((faces / "mfr2/masked").iterdir())])
    assert masked.worn == ["mask"]
    thresholds = []
    for offsets in ((0, 0, 0), (0, 0.5, 0)):
        impostors = estimate.strangers.model_copy(update={"probe_offsets": offsets})
        calibration = estimate.model_copy(update={"strangers": impostors})
        monkeypatch.setattr(model, "calibration", calibration)
        with Gallery(tmp_path / "g.db", model) as gallery:
            gallery.add("Ana", [min(adults[0].iterdir())])
            thresholds.append(gallery.search(masked)[0].threshold)
    assert thresholds[0] - thresholds[1] == pytest.approx(0.5 * impostors.spread, abs=1e-5)
