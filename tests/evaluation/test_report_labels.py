"""A report's footnotes and worst errors say what they are about."""

import re

import pytest

from msml.evaluation import evaluate_models
from msml.images import write_image
from tests.evaluation.fakes import PixelModel, portrait, write_people


@pytest.fixture(autouse=True)
def two_sets_with_the_same_file_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_people(tmp_path / "bare", range(12), [0])
    for person in range(12):
        look = 99 if person == 7 else person
        write_image(f"masked/person{person}/0.png", portrait(look, 1, noise=5))


@pytest.mark.parametrize(
    ("rates", "needs"),
    [([0.1, 1e-4], "1e-4 needs 30,000"), ([7e-3, 1e-6], "7e-3 needs 429 and 1e-6 needs 3,000,000")],
)
def test_a_footnote_speaks_of_the_rates_that_are_starred(rates, needs):
    options = {"all_pairs": "bare", "probes": "masked", "far": rates}
    text = str(evaluate_models({"model": PixelModel()}, **options))
    assert re.findall(r"A rate of (.*)\.", text) == [needs]


def test_each_face_of_a_worst_error_names_its_set(tmp_path):
    lines = [
        f"masked/person{a}/0.png bare/person{b}/0.png {int(a == b)}\n"
        for a in range(12)
        for b in (a, (a + 1) % 12)
    ]
    (tmp_path / "pairs.txt").write_text("".join(lines))
    options = {"all_pairs": "bare", "probes": "masked", "pairs": "pairs.txt"}
    evaluate_models({"model": PixelModel()}, **options, output="report")
    page = (tmp_path / "report/report.html").read_text()
    names = re.findall(r"<span>(.*person7.*)</span>\s*<span>(.*person7.*)</span>", page)
    assert set(names) == {
        ("masked: person7/0.png", "bare: person7/0.png"),
        ("masked/person7/0.png", "bare/person7/0.png"),
    }
