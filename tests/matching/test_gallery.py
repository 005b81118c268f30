import lzma
import multiprocessing
import os
import shutil
import signal
import sqlite3
import stat
from contextlib import closing
from dataclasses import replace
from pathlib import Path, PureWindowsPath

import numpy as np
import pytest

from msml import Gallery, MSMLError
from msml.inference.embedding_file import Embeddings
from msml.inference.examination import Examination
from msml.matching.gallery import store
from msml.matching.gallery.store import address_of
from tests.matching.toys import face, toy_model, write_people

NAMES = ["O'Brien\"; DROP TABLE faces;--", "José/García", "李雷", "007", "%_\\"]
FORMAT_1 = Path(__file__).parents[1] / "fixtures/gallery-format-1.db.xz"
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
    probe, *own = toy_model().embed([face(1, 5), face(1, 0), face(1, 1)], flip=True)
    mean = np.sum(own, 0) / np.linalg.norm(np.sum(own, 0))
    assert matches[1].similarity == pytest.approx(probe @ mean, abs=2e-3)
    assert gallery.identify([face(1, 0)], threshold=0.99)[0].name == NAMES[1]
    assert gallery.identify([face(0, 5)], threshold=0.99)[0].name is None
    assert gallery.false_matches_per_search() == pytest.approx(5 * (0.001 + 0.0004))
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
    np.savez(tmp_path / "mine.npz", embeddings=[1])
    with pytest.raises(MSMLError, match="--overwrite"):
        gallery.export_embeddings(tmp_path / "mine.npz")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"cover": np.ones((1, 49), np.float32)}, "196 shares"),
        ({"cover": np.full((1, 196), 2.0)}, "196 shares"),
        ({"embeddings": np.zeros((1, 196), np.float32)}, "all zeros"),
        ({"embeddings": np.ones((1, 512), np.float32)}, "196 numbers"),
        ({"quality": np.ones((1, 2))}, "a share"),
        ({"embeddings": np.full((1, 196), 1e200)}, "too large"),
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
        gallery.search(Examination(embeddings))[0].similarity
    )
    for bad in (
        embeddings[0],
        embeddings * np.nan,
        embeddings.astype(float) * 1e200,
        face(3)[None],
    ):
        with pytest.raises(MSMLError, match="mbeddings"):
            gallery.search(bad)


def test_files_that_are_no_galleries_are_refused_and_left_alone(gallery, tmp_path):
    (tmp_path / "text.db").write_text("not a database, but long enough to look at " * 9)
    (tmp_path / "cut.db").write_bytes(gallery.path.read_bytes()[:40_000])
    (tmp_path / "short.db").write_bytes(gallery.path.read_bytes()[:-3])
    (tmp_path / "newer.db").write_bytes(gallery.path.read_bytes())
    for name, change in {
        "other": "CREATE TABLE t (a)",
        "bare": "PRAGMA user_version = 7",
        "newer": "PRAGMA user_version = 4",
    }.items():
        with closing(sqlite3.connect(tmp_path / f"{name}.db")) as database:
            database.execute(change)
    causes = {"text": "no gallery", "cut": "damaged", "other": "another prog", "newer": "Upgrade"}
    causes |= {"short": "damaged", "bare": "another prog"}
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
def test_a_kill_inside_a_write_loses_nothing_that_was_reported(tmp_path, monkeypatch):
    people = write_people(tmp_path / "people", range(70))
    monkeypatch.setattr("msml.inference.embedding._FACES_PER_STEP", 64)

    def enrol():
        gallery = Gallery(tmp_path / "g.db", toy_model())
        as_row, left = store._as_row, iter(range(120, -1, -1))

        def doomed(*arguments):
            # So that half a batch reaches the file.
            gallery._store._db.execute("PRAGMA cache_size = 1")
            return as_row(*arguments) if next(left) else os.kill(os.getpid(), signal.SIGKILL)

        store._as_row = doomed
        gallery.enroll(people, on_added=lambda new: (tmp_path / "told").write_text(" ".join(new)))

    assert in_processes(enrol) == [-signal.SIGKILL]
    assert (tmp_path / "g.db-journal").exists()
    with Gallery(tmp_path / "g.db", toy_model()) as gallery:
        assert gallery.people() == dict.fromkeys((tmp_path / "told").read_text().split(), 2)
        report = gallery.enroll(people)
        assert (report.added.total(), report.already_there, len(gallery)) == (78, 62, 140)


@pytest.mark.parametrize("restore", [shutil.copyfile, os.replace])
def test_an_open_gallery_follows_a_restored_backup(gallery, tmp_path, restore):
    shutil.copyfile(gallery.path, backup := tmp_path / "backup.db")
    # Both copies then take one more person, and so have the same ids, size and change counter.
    gallery.add("Erased", [face(10)])
    with Gallery(backup, toy_model()) as other:
        other.add("Newcomer", [face(11)])
    probes = [face(10, 5), face(11, 5)]
    assert [match.name for match in gallery.identify(probes)] == ["Erased", None]
    restore(backup, gallery.path)
    assert [match.name for match in gallery.identify(probes)] == [None, "Newcomer"]
    gallery.add("Later", [face(12)])
    with Gallery(gallery.path) as reopened:
        assert {"Newcomer", "Later"} < reopened.people().keys()


def test_an_open_gallery_refuses_a_replacement_of_another_model(gallery, tmp_path):
    Gallery(tmp_path / "other.db", toy_model(space="other")).close()
    (tmp_path / "other.db").replace(gallery.path)
    with pytest.raises(MSMLError, match="embedding space"):
        gallery.identify([face(0)])


def test_models_that_name_no_space_are_not_taken_for_one(tmp_path):
    Gallery(tmp_path / "g.db", toy_model(space=None), same_space=True).close()
    with pytest.raises(MSMLError, match="--same-space"):
        Gallery(tmp_path / "g.db", toy_model(space=None))


@forks
def test_erasing_reaches_a_write_ahead_log_subfolders_and_a_killed_export(gallery, tmp_path):
    def export():
        os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
        gallery.export_embeddings(gallery.path.parent / "out.npz")

    with closing(sqlite3.connect(gallery.path)) as other:
        other.execute("PRAGMA journal_mode = WAL")
        other.execute("SELECT * FROM people").fetchall()
        gallery.add("Annika", [face(20)])
        gallery.add("Annika/2019", [face(20, 1)], keep="all")
        assert gallery.identify([face(20, 5)])[0].name
        assert in_processes(export) == [-signal.SIGKILL]
        assert list(gallery.path.parent.glob(".*.partial"))
        assert gallery.remove("annika ") == 2
        secret = gallery.model.examine([face(20), face(20, 1)]).embeddings
        left = b"".join(file.read_bytes() for file in gallery.path.parent.iterdir())
    assert not any(each in left for each in (b"nnika", *(row[20:28].tobytes() for row in secret)))
    assert gallery.identify([face(20, 5)])[0].name is None


@pytest.mark.skipif(os.name != "posix", reason="needs file modes")
def test_a_gallery_is_private_keeps_its_mode_and_exports_no_absolute_path(gallery, tmp_path):
    gallery.enroll(write_people(tmp_path / "people", ["x"] * 9 + ["Cy"]) / "Cy", name="Cy")
    gallery.export_embeddings(out := tmp_path / "out.npz")
    assert [stat.S_IMODE(file.stat().st_mode) for file in (gallery.path, out)] == [0o600] * 2
    assert Embeddings.load(out).paths[-1] == "Cy/1.png"
    gallery.path.chmod(0o640)
    gallery.remove("Cy")
    assert stat.S_IMODE(gallery.path.stat().st_mode) == 0o640


def test_a_folder_of_people_is_erased_only_if_it_is_asked_for_as_one(gallery):
    for person, name in enumerate(["sales/ana", "sales/bo", "salesman"], 30):
        gallery.add(name, [face(person)])
    before = gallery.people()
    with pytest.raises(MSMLError, match=r"nobody called 'Sales'.* 2 name.*'Sales/' to erase"):
        gallery.remove("salesman", "Sales")
    assert gallery.people() == before
    assert gallery.remove("Sales/") == 2
    assert before.keys() - gallery.people().keys() == {"sales/ana", "sales/bo"}


@pytest.mark.skipif(os.name != "posix", reason="the path stands in as the name of one file")
@pytest.mark.parametrize("path", [r"\\nas\share\people.db", r"\\?\C:\50% #1\Zoë?.db"])
def test_sqlite_opens_a_windows_path_exactly_as_it_is_written(tmp_path, monkeypatch, path):
    monkeypatch.chdir(tmp_path)
    with closing(sqlite3.connect(path)) as db:
        db.execute("PRAGMA user_version = 7")
    with closing(sqlite3.connect(address_of(PureWindowsPath(path)), uri=True)) as db:
        assert db.execute("PRAGMA user_version").fetchone() == (7,)


def test_spellings_of_a_name_are_one_person(gallery):
    for photo, spelling in enumerate(["Ann", "ann", "Ann "]):
        assert gallery.add(spelling, [face(30, photo)]).added == {"Ann": 1}
    assert gallery.remove("ANN") == 3 and gallery.people().keys() == set(NAMES)


def test_renaming_merging_and_removing_one_photo(gallery):
    gallery.rename("007", "James")
    assert b"007" not in gallery.path.read_bytes()
    with pytest.raises(MSMLError, match="merge"):
        gallery.rename("James", NAMES[2])
    gallery.add("Jim", [face(3, 2)], keep="someone_else")
    assert [(photo.name, why.kind) for photo, why in gallery.doubtful()] == [
        ("Jim", "someone_else")
    ]
    gallery.merge("Jim", "James")
    assert gallery.people()["James"] == 3 and "Jim" not in gallery.people()
    gallery.add("James", [face(40)], keep="unlike")
    [(photo, why)] = gallery.doubtful()
    assert why.kind == "unlike" and gallery.identify([face(40, 1)])[0].name == "James"
    with pytest.raises(MSMLError, match="an id for each"):
        gallery.remove_photo(photo.source)
    assert gallery.remove_photo(photo.id) == 1 and not gallery.doubtful()
    assert [match.name for match in gallery.identify([face(40, 1), face(3, 5)])] == [None, "James"]


def test_a_gallery_of_format_1_is_read_as_it_is_and_migrated_by_a_write(tmp_path):
    path = tmp_path / "g.db"
    path.write_bytes(old := lzma.decompress(FORMAT_1.read_bytes()))
    with Gallery(path, toy_model()) as gallery:
        assert gallery.people() == {"Ann": 2, "Bo": 1, "ann": 1}
        assert gallery.identify([face(1, 5)])[0].name == "Bo" and len(gallery.photos("ANN")) == 3
        assert path.read_bytes() == old
        assert gallery.add("Bo", [face(1), face(1, 1)]).added == {"Bo": 1}
        assert gallery.remove("Ann") == 3 and gallery.people() == {"Bo": 2}
