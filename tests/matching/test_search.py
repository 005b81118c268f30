"""Whom a gallery names, and how many strangers."""

import logging

import numpy as np
import pytest

from msml import Gallery, MSMLError, Recognizer
from msml.inference import Embeddings
from msml.inference.examination import Examination
from msml.models.files.calibration import CoverRise, ImpostorModel, ImpostorTail
from tests.matching.toys import CALIBRATION, PixelRunner, blurred, face, toy_model

# Random unit vectors of 196 numbers have cosines with a spread of 1/14.
EXACT = CALIBRATION.model_copy(
    update={
        "threshold": 3.09 / 14,
        "tail": ImpostorTail(start=2.33 / 14, slope=0.34 / 14, reach=2.95 / 14),
    }
)


STRANGERS = ImpostorModel(
    mean=(0,) * 196,
    spread=1 / 14,
    margin=3.09 / 14,
    tail=ImpostorTail(start=2.33 / 14, slope=0.32 / 14),
    poor=0,
    covers={"mask": CoverRise(level=0.2)},
)
NEWEST = STRANGERS.as_calibration(0, 1e-3, people=100)
either_format = pytest.mark.parametrize("calibration", [EXACT, NEWEST], ids=["format 2", "3"])


def unit(rows):
    return (rows / np.linalg.norm(rows, axis=-1, keepdims=True)).astype(np.float32)


def photos_of(people, count, noise, seed):
    rng = np.random.default_rng(seed)
    return unit(people[:, None] + noise * rng.standard_normal((len(people), count, 196)))


def enrolled(path, photos, calibration=EXACT, **options):
    gallery = Gallery(path, toy_model(calibration), **options)
    names = np.repeat(np.arange(len(photos)), photos.shape[1]).astype(str)
    gallery.import_embeddings(Embeddings(photos.reshape(-1, 196), people=names, space="pixels"))
    return gallery


@pytest.mark.parametrize(("size", "rate"), [(20, None), (600, None), (600, 0.1)])
@either_format
def test_the_stranger_rate_holds_however_the_gallery_grows(tmp_path, size, rate, calibration):
    people = np.random.default_rng(0).standard_normal((size + 4000, 196))
    known = photos_of(people[:size], 2, 0.6, 1)
    gallery = enrolled(tmp_path / "g.db", known, calibration, stranger_rate=rate)
    named = np.mean([match.name is not None for match in gallery.search(people[size:])])
    assert (rate or 0.01) / 25 < named < (rate or 0.01) or (size < 45 and not named)
    assert gallery.false_matches_per_search() == pytest.approx(rate or 0.01)
    own = gallery.search(photos_of(people[:size], 1, 0.6, 2)[:, 0])
    assert [match.name for match in own] == list(map(str, range(size)))


@either_format
def test_the_rate_holds_among_people_who_are_more_alike_than_usual(tmp_path, calibration):
    rng = np.random.default_rng(0)
    people = rng.standard_normal((2050, 196)) + 0.4 * rng.standard_normal(196)
    assert (unit(people[:50]) @ unit(people[50:]).T > EXACT.threshold).mean() > 0.05
    gallery = enrolled(tmp_path / "g.db", unit(people[:50, None]), calibration)
    assert np.mean([match.name is not None for match in gallery.search(people[50:])]) < 0.02


def test_a_minority_who_are_alike_keeps_the_rate_and_costs_the_others_nothing(tmp_path):
    rng = np.random.default_rng(0)
    most, few = rng.standard_normal((2, 1020, 196))
    few += 0.6 * rng.standard_normal(196)
    assert ((unit(few[20:]) @ unit(few[:20]).T).max(1) > 4 / 14).mean() > 0.5
    mixed, plain = (
        enrolled(tmp_path / name, unit(np.concatenate([most[:150], more])[:, None]), NEWEST)
        for name, more in (("mixed.db", few[:20]), ("plain.db", most[150:170]))
    )
    assert np.mean([match.name is not None for match in mixed.search(few[20:])]) < 0.02
    visits = photos_of(most[:150], 1, 2.5, 1)[:, 0]
    with_them, without = (sum(bool(m.name) for m in g.search(visits)) for g in (mixed, plain))
    assert 75 < without < 150 and with_them >= without - 5


def test_a_cover_raises_the_threshold_only_if_the_enrolled_face_may_wear_it_too(tmp_path):
    rows = unit(np.random.default_rng(0).standard_normal((3, 196)))
    given = Embeddings(rows, people=list("abc"), space="pixels", worn=["bare", "mask", ""])
    with Gallery(tmp_path / "g.db", toy_model(NEWEST)) as gallery:
        gallery.import_embeddings(given)
        bare, masked = (
            np.array([m.threshold for m in gallery.search(Examination(rows, worn=[kind] * 3))])
            for kind in ("bare", "mask")
        )
        gallery.export_embeddings(tmp_path / "out.npz")
    assert masked[0] <= bare[0]
    assert masked - bare - (masked - bare)[0] == pytest.approx([0, 0.2, 0.2], abs=1e-5)
    assert list(Embeddings.load(tmp_path / "out.npz").worn) == ["bare", "mask", ""]


def test_more_photos_on_either_side_halve_the_misses(tmp_path):
    people = np.random.default_rng(0).standard_normal((100, 196))
    known, visits = photos_of(people, 3, 1.6, 1), photos_of(people, 3, 1.6, 2)

    def misses(matches):
        return sum(match.name != str(person) for person, match in enumerate(matches))

    one, three = enrolled(tmp_path / "1.db", known[:, :1]), enrolled(tmp_path / "3.db", known)
    alone = misses(one.search(visits[:, 0]))
    assert alone > 20
    assert misses(three.search(visits[:, 0])) < alone / 4
    assert misses(one.identify_together(Examination(frames)) for frames in visits) < alone / 4


def test_together_weighs_by_quality_and_names_no_mixture(tmp_path):
    with Gallery(tmp_path / "g.db", toy_model()) as gallery:
        gallery.add("Ann", [face(0)])
        gallery.add("Bo", [face(1)])
        frames = [face(0, 1), blurred(face(0, 2), 2), blurred(face(1, 3))]
        match, seen = gallery.identify_together(frames), gallery.model.examine([*frames, face(0)])
        assert 0.25 < seen.quality[1] < 0.8 * seen.quality[0]
        mean = unit(seen.quality[:2] @ seen.embeddings[:2])
        assert (match.name, match.similarity) == ("Ann", pytest.approx(mean @ seen.embeddings[3]))
        mixed = gallery.identify_together([face(0, 1), face(1, 1)])
        assert mixed.name is None and "different people" in mixed.reason
        assert gallery.identify_together([blurred(face(0, 1))]).too_poor
        with pytest.raises(MSMLError, match="None of the frames"):
            gallery.identify_together([])


@pytest.mark.parametrize("hidden_rows", [0, 7])
def test_together_gives_a_strangers_frames_no_name(tmp_path, hidden_rows):
    own = [face(0, photo, hidden_rows) for photo in (1, 2, 3)]
    other = [face(9, photo, hidden_rows) for photo in (1, 2, 3)]
    with Gallery(tmp_path / "g.db", toy_model()) as gallery:
        gallery.add("Ann", [face(0)])
        alone = gallery.identify_together(own)
        assert (alone.name, alone.left_out) == ("Ann", {})
        frames = [other[0], *own, blurred(other[2]), other[1]]
        mixed = gallery.identify_together(frames)
        assert (mixed.name, mixed.similarity) == ("Ann", pytest.approx(alone.similarity))
        assert list(mixed.left_out) == [0, 4, 5]
        assert "unlike" in mixed.left_out[0] and "too poor" in mixed.left_out[4]
        for frames in ([own[0], *other], [own[0], other[0]]):
            most = gallery.identify_together(frames)
            assert most.name is None and "different people" in most.reason


def test_together_keeps_most_frames_in_real_covers_and_drops_a_strangers(tmp_path, faces, models):
    model = Recognizer.load(models / "sface.onnx")
    people = sorted(each for each in (faces / "rof/masks").iterdir() if len([*each.iterdir()]) > 2)
    visits = [model.examine(sorted(person.iterdir())[:3]) for person in people[:12]]
    kept = []
    for number, (person, visit) in enumerate(zip(people, visits, strict=False)):
        with Gallery(tmp_path / f"{number}.db", model) as gallery:
            gallery.add("own", sorted((faces / "rof/gallery" / person.name).iterdir()))
            frames = Examination.join([visit, visits[number - 1].take([0])])
            match = gallery.identify_together(frames, threshold=0.363)
        if match.name:
            assert 3 in match.left_out
            kept.append(4 - len(match.left_out))
    assert len(kept) >= 8 and sum(kept) >= 0.9 * 3 * len(kept)


def test_thresholds_of_1_are_told_with_the_way_out(tmp_path, caplog):
    steep = CALIBRATION.model_copy(update={"tail": ImpostorTail(start=0.3, slope=0.3)})
    with Gallery(tmp_path / "g.db", toy_model(steep), stranger_rate=1e-5) as gallery:
        gallery.add("Ann", [face(0), face(0, 1)])
        for match in (*gallery.identify([face(0)]), gallery.identify_together([face(0)] * 2)):
            assert (match.name, match.threshold) == (None, 1) and "--stranger-rate" in match.reason
        with caplog.at_level(logging.WARNING, "msml"):
            assert gallery.false_matches_per_search() == 0
        assert "Nobody in" in caplog.text
    with Gallery(tmp_path / "g.db", toy_model(steep), stranger_rate=0.01) as gallery:
        assert [(m.name, m.reason) for m in gallery.identify([face(0, 2), face(9)])] == [
            ("Ann", None),
            (None, None),
        ]


def test_search_finds_the_largest_margin_across_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr("msml.matching.gallery.store.BLOCK_SIZE", 16)
    monkeypatch.setattr("msml.matching.gallery.search._PROBES_AT_ONCE", 25)
    rows, model = np.random.default_rng(0).integers(0, 24, 160), toy_model()
    rows[:16] = 0  # One block of bare faces.
    known = [face(person, 0, rows[person]) for person in range(90)]
    probes = [face(person + 60, 1, rows[person + 90]) for person in range(70)]
    with Gallery(tmp_path / "g.db", model, stranger_rate=0.5) as gallery:
        for person, image in enumerate(known):
            gallery.add(str(person), [image], keep="all")
        matches = gallery.identify(probes)
    every = model.compare(probes, known)
    best = (every.similarity - every.threshold).argmax(1)
    assert (best != every.similarity.argmax(1)).any()
    for row, (match, column) in enumerate(zip(matches, best, strict=True)):
        pair = every.pair(row, column)
        is_named = pair.similarity > pair.threshold and not pair.reasons[0]
        assert match.name == (str(column) if is_named else None)
        assert (match.similarity, match.threshold) == pytest.approx(
            (pair.similarity, pair.threshold), abs=1e-5
        )
        assert match.too_covered == pair.too_covered_each[0]


def test_a_face_enrolled_without_masks_may_be_as_covered_as_the_probe(tmp_path):
    with Gallery(tmp_path / "g.db", toy_model(has_segmentation=False)) as gallery:
        gallery.add("Ann", [face(0, hidden_rows=14)])
    with Gallery(tmp_path / "g.db", toy_model()) as gallery:
        masked, bare = gallery.identify([face(1, hidden_rows=14), face(1)])
    assert (masked.threshold, bare.threshold) == pytest.approx((0.6, 0.4))


def test_a_search_takes_a_stated_threshold_but_never_trainings(tmp_path):
    with Gallery(tmp_path / "g.db", Recognizer(PixelRunner(), 0.5, is_stated=False)) as gallery:
        gallery.add("Ann", [face(0)])
        with pytest.raises(MSMLError, match=r"training saved.*msml-calibrate"):
            gallery.identify([face(0, 1)])
        assert gallery.identify([face(0, 1)], threshold=0.5)[0].name == "Ann"
    with Gallery(tmp_path / "g.db", Recognizer(PixelRunner(), 0.5)) as gallery:
        assert gallery.identify([face(0, 1)])[0].threshold_source == "stated"
