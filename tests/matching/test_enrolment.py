"""What enrolment leaves out, and how the user overrules it."""

import numpy as np
import pytest

from msml import Gallery, MSMLError
from msml.inference import Embeddings
from msml.matching.gallery import store
from msml.matching.gallery.enrolment import repeats
from tests.matching.toys import CALIBRATION, blurred, face, toy_model, write_people


@pytest.fixture(params=[CALIBRATION, None], ids=["calibrated", "plain"])
def gallery(tmp_path, request):
    with Gallery(tmp_path / "g.db", toy_model(request.param)) as gallery:
        gallery.add("Ann", [face(0, 0), face(0, 1)])
        yield gallery


def kinds(report):
    return [(each.source, each.kind) for each in report.left_out]


@pytest.mark.parametrize(
    ("kind", "image"),
    [
        ("poor", blurred(face(1, 3))),
        ("not_a_face", np.full_like(face(1), 9)),
        ("covered", face(1, 3, hidden_rows=25)),
        ("unlike", face(2)),
    ],
)
def test_a_bad_photo_among_good_ones_is_left_out_unless_kept(gallery, kind, image):
    report = gallery.add("Bo", [image, face(1, 0), face(1, 1), face(1, 2, hidden_rows=9)])
    assert report.added == {"Bo": 3} and kinds(report) == [("face 0", kind)]
    assert [(each.source, each.covered_parts) for each in report.covered] == [
        ("face 3", ("mouth",))
    ]
    assert gallery.add("Bo", [image], keep=[kind, "unlike"]).added == {"Bo": 1}


def test_a_stranger_cannot_take_a_name_nor_an_enrolled_person_another(gallery):
    assert kinds(gallery.add("Ann", [face(5, 0), face(5, 1), face(5, 2)])) == [
        (f"face {number}", "unlike") for number in range(3)
    ]
    report = gallery.add("Eve", [face(0, 2), face(0, 3)])
    assert [kind for _, kind in kinds(report)] == ["someone_else"] * 2
    assert [each.other_name for each in report.look_alikes] == ["Ann"] * 2
    assert gallery.people() == {"Ann": 2}
    assert gallery.add("Eve", [face(0, 2)], keep="someone_else").added == {"Eve": 1}


def test_two_photos_of_two_people_enrol_neither(gallery):
    assert [kind for _, kind in kinds(gallery.add("Bo", [face(1), face(2)]))] == ["unlike"] * 2


def test_a_person_is_checked_whole_across_steps(gallery, tmp_path, monkeypatch):
    monkeypatch.setattr("msml.inference.embedding._FACES_PER_STEP", 2)
    people = write_people(tmp_path / "people", ["x", "Bo", "Cy", "Di"], photos=3)
    (people / "x/0.png").replace(people / "Cy/0.png")
    report = gallery.enroll(people)
    assert report.added == {"Bo": 3, "Cy": 2, "Di": 3}
    assert [each.kind for each in report.left_out if "Cy" in each.source] == ["unlike"]


def test_a_large_import_still_finds_a_duplicate_under_another_name(gallery):
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((6000, 196), np.float32)
    rows[5000:5010] = rows[:10] + 0.3 * rows[5000:5010]
    given = Embeddings(rows, people=[f"p{row}" for row in range(6000)], space="pixels")
    report = gallery.import_embeddings(given)
    assert [(each.name, each.other_name) for each in report.look_alikes] == [
        (f"p{5000 + row}", f"p{row}") for row in range(10)
    ]
    assert report.added.total() == 5990


def test_repeats_are_those_that_comparing_all_pairs_finds():
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((200, 8)).astype(np.float32)[rng.integers(200, size=600)]
    rows += rng.normal(0, 1e-6, rows.shape).astype(np.float32)
    people = rng.integers(2, size=600)
    same = (np.linalg.norm(rows[:, None] - rows, axis=2) < 1e-4) & (people[:, None] == people)
    assert (repeats(rows, people) == np.tril(same, -1).any(1)).all()


def test_an_import_that_runs_out_of_memory_says_so_and_adds_nothing(gallery, monkeypatch):
    monkeypatch.setattr(store, "_as_row", lambda *_: np.empty(2**60, np.uint8))
    with pytest.raises(MSMLError, match="not enough memory"):
        gallery.import_embeddings(Embeddings(np.ones((1, 196)), people=["Bo"], space="pixels"))
    assert len(gallery) == 2
