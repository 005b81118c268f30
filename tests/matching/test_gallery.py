import logging
import multiprocessing
import os
import signal
import sqlite3
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from msml import Gallery, MSMLError
from msml.inference.decisions import Examined
from msml.inference.embedding_file import Embeddings
from msml.matching import store
from tests.matching.toys import face, toy_model, write_people

NAMES = ["O'Brien\"; DROP TABLE faces;--", "José/García", "李雷", "007", "%_\\"]
forks = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


@pytest.fixture
def gallery(tmp_path):
    with Gallery(tmp_path / "new/g.db", toy_model()) as gallery:
        for person, name in enumerate(NAMES):
            gallery.add(name, [face(person, 0), face(person, 1)])
        yield gallery


def test_known_people_get_their_names_as_text_and_a_stranger_none(gallery):
    with Gallery(gallery.path, toy_model()) as reopened:
        matches = reopened.identify([face(person, 5) for person in (0, 1, 2, 3, 4, 99)])
        assert reopened.people() == dict.fromkeys(NAMES, 2)
    assert [match.name for match in matches] == [*NAMES, None]
    expected = toy_model().compare([face(1, 5)], [face(1, 0), face(1, 1)]).similarity.max()
    assert matches[1].similarity == pytest.approx(expected, abs=1e-6)
    assert gallery.identify([face(0, 5)], threshold=0.99)[0].name is None
    assert gallery.false_matches_per_search() == pytest.approx(0.01)
    assert gallery.false_matches_per_search(threshold=0.5) is None


def test_the_same_photos_again_change_no_byte_and_cost_no_pass(gallery):
    before, passes = gallery.path.read_bytes(), gallery.model._runner.faces_run
    report = gallery.add("Jose\u0301/Garci\u0301a", [face(1, 0), face(1, 1)])
    assert (report.added.total(), report.already_there) == (0, 2)
    assert gallery.path.read_bytes() == before and gallery.model._runner.faces_run == passes
    assert gallery.add("twice", [face(7), face(7)]).added == {"twice": 1}


@pytest.mark.parametrize("name", ["", " ", None, "a\0b", "a\nb", "\udcff"])
def test_what_is_no_name_is_refused(gallery, name):
    with pytest.raises(MSMLError, match="name"):
        gallery.add(name, [face(9)])


def test_removal_leaves_nothing_in_the_file_and_other_readers_notice(gallery):
    for person in range(10, 70):  # Enough to split pages.
        gallery.add(f"person {person}", [face(person)])
    secret = gallery.model.examine([face(0, 0), face(0, 1)]).embeddings
    traces = [row[20:28].tobytes() for row in secret] + [b"O'Brien"]
    assert all(trace in gallery.path.read_bytes() for trace in traces)
    assert gallery.identify([face(0, 5)])[0].name == NAMES[0]
    with Gallery(gallery.path) as other:
        with pytest.raises(MSMLError, match="nobody called 'absent'"):
            other.remove(NAMES[1], "absent")
        assert other.remove(NAMES[0]) == 2
    assert list(gallery.path.parent.iterdir()) == [gallery.path]
    assert not any(trace in gallery.path.read_bytes() for trace in traces)
    assert [match.name for match in gallery.identify([face(0, 5), face(1, 5)])] == [None, NAMES[1]]


def test_covered_faces_and_look_alikes_are_added_with_a_warning(gallery, caplog):
    with caplog.at_level(logging.WARNING, "msml"):
        report = gallery.add("Eve", [face(3, 7), face(50, hidden_rows=9), face(50, 1)])
    assert report.added == {"Eve": 3}
    assert [(each.source, each.covered_parts) for each in report.covered] == [
        ("face 1", ("mouth",))
    ]
    assert [(each.source, each.other_name) for each in report.look_alikes] == [("face 0", "007")]
    assert "is covered: mouth" in caplog.text and "matches someone else" in caplog.text


def test_search_finds_the_largest_margin_across_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "BLOCK_SIZE", 16)
    monkeypatch.setattr("msml.matching.search._PROBES_AT_ONCE", 25)
    rows, model = np.random.default_rng(0).integers(0, 24, 160), toy_model()
    rows[:16] = 0  # One block of bare faces.
    known = [face(person, 0, rows[person]) for person in range(90)]
    probes = [face(person + 60, 1, rows[person + 90]) for person in range(70)]
    with Gallery(tmp_path / "g.db", model) as gallery:
        for person, image in enumerate(known):
            gallery.add(str(person), [image])
        matches = gallery.identify(probes)
    every = model.compare(probes, known)
    best = (every.similarity - every.threshold).argmax(1)
    assert (best != every.similarity.argmax(1)).any()
    for row, (match, column) in enumerate(zip(matches, best, strict=True)):
        pair = every.pair(row, column)
        assert match.name == (str(column) if pair.same else None)
        assert (match.similarity, match.threshold) == pytest.approx(
            (pair.similarity, pair.threshold), abs=1e-5
        )
        assert match.too_covered == pair.too_covered_each[0]


def test_another_space_is_refused_unless_vouched_for(gallery):
    with pytest.raises(MSMLError, match="--same-space"):
        Gallery(gallery.path, toy_model(space="other"))
    with Gallery(gallery.path, toy_model(space="other"), same_space=True) as vouched:
        assert vouched.identify([face(3, 5)])[0].name == "007"
    old = Embeddings(np.ones((1, 196), np.float32), ["a/1.jpg"], [""], ["a"], None, None)
    with pytest.raises(MSMLError, match="an unknown one"):
        gallery.import_embeddings(old)


def test_export_and_import_keep_embeddings_names_and_cover(gallery, tmp_path):
    gallery.add("masked", [face(20, hidden_rows=12)])
    assert gallery.export_embeddings(tmp_path / "out.npz") == 11
    with np.load(tmp_path / "out.npz") as arrays:
        assert arrays["people"][2] == NAMES[1] and len(set(arrays["names"])) == 11
    assert gallery.import_embeddings(tmp_path / "out.npz").already_there == 11
    probes = [face(20, 1, hidden_rows=12), face(2, 4)]
    with Gallery(tmp_path / "copy.db", toy_model()) as copy:
        copy.import_embeddings(tmp_path / "out.npz")
        assert copy.identify(probes) == gallery.identify(probes)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"cover": np.ones((1, 49), np.float32)}, "196 shares"),
        ({"cover": np.full((1, 196), np.nan)}, "196 shares"),
        ({"embeddings": np.zeros((1, 196), np.float32)}, "all zeros"),
        ({"embeddings": np.ones((1, 512), np.float32)}, "196 numbers"),
        ({"people": [""]}, "whose face 1.jpg"),
    ],
)
def test_a_bad_embedding_file_adds_nothing(tmp_path, change, cause):
    sound = Embeddings(np.ones((1, 196), np.float32), ["1.jpg"], [""], ["a"], "pixels", True)
    with Gallery(tmp_path / "g.db", toy_model()) as gallery:
        with pytest.raises(MSMLError, match=cause):
            gallery.import_embeddings(replace(sound, **change))
        assert gallery.import_embeddings(sound).added == {"a": 1} == gallery.people()


def test_search_takes_embeddings_of_any_length_and_refuses_other_arrays(gallery):
    embeddings = gallery.model.embed([face(3, 5)], flip=True)
    assert gallery.search(7 * embeddings)[0].similarity == pytest.approx(
        gallery.search(Examined(embeddings))[0].similarity
    )
    for bad in (embeddings[0], embeddings * np.nan, face(3)[None]):
        with pytest.raises(MSMLError, match="mbeddings"):
            gallery.search(bad)


def test_files_that_are_no_galleries_are_refused_and_left_alone(gallery, tmp_path):
    (tmp_path / "text.db").write_text("not a database, but long enough to look at " * 9)
    (tmp_path / "cut.db").write_bytes(gallery.path.read_bytes()[:40_000])
    (tmp_path / "newer.db").write_bytes(gallery.path.read_bytes())
    for name, change in {"other": "CREATE TABLE t (a)", "newer": "PRAGMA user_version = 2"}.items():
        with closing(sqlite3.connect(tmp_path / f"{name}.db")) as database:
            database.execute(change)
    causes = {"text": "no gallery", "cut": "damaged", "other": "another prog", "newer": "Upgrade"}
    for name, cause in causes.items():
        before = (tmp_path / f"{name}.db").read_bytes()
        with pytest.raises(MSMLError, match=cause):
            Gallery(tmp_path / f"{name}.db", toy_model())
        assert (tmp_path / f"{name}.db").read_bytes() == before
    with pytest.raises(MSMLError, match="no gallery at"):
        Gallery(tmp_path / "absent.db", toy_model(), create=False)
    assert not (tmp_path / "absent.db").exists()


def test_a_file_left_blank_by_a_kill_is_a_gallery_of_nobody(tmp_path):
    (tmp_path / "g.db").touch()
    with Gallery(tmp_path / "g.db", toy_model(), create=False) as gallery:
        assert gallery.people() == {} and gallery.identify([face(0)])[0].name is None
        gallery.add("a", [face(0)])
    with Gallery(tmp_path / "g.db") as gallery:
        assert gallery.people() == {"a": 1}


def in_processes(*jobs):
    processes = [multiprocessing.get_context("fork").Process(target=job) for job in jobs]
    for process in processes:
        process.start()
    for process in processes:
        process.join(60)
    return [process.exitcode for process in processes]


@forks
def test_two_processes_enrol_into_one_new_file(tmp_path):
    def enrol(people):
        with Gallery(tmp_path / "g.db", toy_model()) as gallery:
            for person in people:
                gallery.add(str(person), [face(person, 0), face(person, 1)])

    assert in_processes(lambda: enrol(range(20)), lambda: enrol(range(29, 4, -1))) == [0, 0]
    with Gallery(tmp_path / "g.db") as gallery:
        assert gallery.people() == {str(person): 2 for person in range(30)}


@forks
def test_a_kill_inside_a_write_loses_nothing_that_was_reported(tmp_path):
    people = write_people(tmp_path / "people", range(70))

    def enrol():
        gallery = Gallery(tmp_path / "g.db", toy_model())
        database, add, left = gallery._store._db, gallery._store._add, iter(range(120, -1, -1))
        database.execute("PRAGMA cache_size = 1")  # So that half a batch reaches the file.
        gallery._store._add = lambda entry: (
            add(entry) if next(left) else os.kill(os.getpid(), signal.SIGKILL)
        )
        gallery.enroll(people, on_added=lambda new: (tmp_path / "told").write_text(" ".join(new)))

    assert in_processes(enrol) == [-signal.SIGKILL]
    assert (tmp_path / "g.db-journal").exists()
    with Gallery(tmp_path / "g.db", toy_model()) as gallery:
        assert gallery.people() == dict.fromkeys((tmp_path / "told").read_text().split(), 2)
        report = gallery.enroll(people)
        assert (report.added.total(), report.already_there, len(gallery)) == (76, 64, 140)
