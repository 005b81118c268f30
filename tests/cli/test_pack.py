import errno
import json
import os
import pickle
import subprocess
import sys

import pytest

from msml.cli import inspect, pack
from msml.data.sources import open_faces
from tests.data.builders import (
    encode,
    jpeg,
    noise,
    read_files,
    record_set,
    write_files,
    write_record_set,
)
from tests.data.test_streams import part, shard

PEOPLE = {"=Zoë/1.jpg": jpeg(0), "=Zoë/2.png": encode(noise(1), "PNG"), "数据/3.jpg": jpeg(2)}


def run(tmp_path, files, *flags, out="out"):
    return pack.main([str(write_files(tmp_path / "in", files)), str(tmp_path / out), *flags])


def test_packing_and_unpacking_keeps_names_and_bytes(tmp_path):
    assert run(tmp_path, PEOPLE | {".DS_Store": b"", "数据/._3.jpg": b""}) == 0
    assert (tmp_path / "out/property").read_text() == "2,32,32\n"
    assert open_faces(tmp_path / "out").people == ["=Zoë", "数据"]
    assert inspect.main([str(tmp_path / "out"), "--unpack", str(tmp_path / "back")]) == 0
    assert read_files(tmp_path / "back") == PEOPLE


def test_held_out_people_make_the_pairs_and_are_not_trained_on(tmp_path, capsys):
    files = {f"p{seed // 4}/{seed}.jpg": jpeg(seed) for seed in range(40)}
    person = {data: name.partition("/")[0] for name, data in files.items()}
    assert run(tmp_path, files, "--holdout", "0.3", "--json") == 0
    summary = json.loads(capsys.readouterr().out)
    assert (
        summary.items() >= {"images": 28, "classes": 7, "held_out_people": 3, "pairs": 36}.items()
    )

    images, same = pickle.loads((tmp_path / "out/pairs.bin").read_bytes())
    pairs = list(zip(images[::2], images[1::2], strict=True))
    assert same == [person[a] == person[b] for a, b in pairs] == [True, False] * 18
    assert len({frozenset(pair) for pair in pairs if pair[0] != pair[1]}) == 36

    faces = open_faces(tmp_path / "out")
    names = json.loads((tmp_path / "out/people.json").read_text())
    for data, label in map(faces.encoded, range(len(faces))):
        assert names["people"][label] == person[data]
    assert {person[image] for image in images} == set(names["held_out"])
    assert set(names["held_out"]).isdisjoint(names["people"])

    run(tmp_path, files, "--holdout", "0.3", out="again")
    assert read_files(tmp_path / "again") == read_files(tmp_path / "out")


@pytest.mark.parametrize(
    ("files", "flags", "message"),
    [
        (PEOPLE | {"数据/4.jpg": jpeg(4)[:800]}, [], "4.jpg: the image is damaged"),
        ({"1.jpg": jpeg(0)}, [], "not sorted by person"),
        *(
            (
                {f"{top}/{name}": data for top in tops for name, data in PEOPLE.items()},
                [],
                "--people deepest",
            )
            for tops in (["train", "val"], ["Part_1", "Part_2", "Part_3"])
        ),
        (PEOPLE, ["--holdout", "20"], "between 0 and 1"),
        (PEOPLE, ["--holdout", "0.5"], "fewer than two"),
        ({f"{n}/1.jpg": jpeg(n) for n in range(9)}, ["--holdout", "0.3"], "only 0 pairs"),
    ],
)
def test_bad_input_leaves_nothing_behind(tmp_path, capsys, files, flags, message):
    assert run(tmp_path, files, *flags) == 1
    assert message in capsys.readouterr().err
    assert not read_files(tmp_path / "out")


def test_a_full_disk_leaves_nothing_behind(tmp_path, capsys, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail)
    assert run(tmp_path, PEOPLE) == 1
    assert "No space left" in capsys.readouterr().err
    assert not read_files(tmp_path / "out")


def test_a_set_is_never_overwritten(tmp_path, capsys):
    run(tmp_path, PEOPLE)
    before = read_files(tmp_path / "out")
    assert run(tmp_path, {"new/1.jpg": jpeg(9)}) == 1
    assert "train.rec already exists" in capsys.readouterr().err
    assert read_files(tmp_path / "out") == before


def test_a_killed_run_leaves_nothing_once_run_again(tmp_path):
    code = (
        "import os, sys; from tests.data.builders import write_record_set; "
        "import pathlib; write_record_set(pathlib.Path(sys.argv[1]), map(os._exit, [9]))"
    )
    assert subprocess.run([sys.executable, "-c", code, tmp_path / "out"]).returncode == 9
    assert read_files(tmp_path / "out")
    assert run(tmp_path, PEOPLE) == 0
    assert set(os.listdir(tmp_path / "out")) == {
        "people.json",
        "property",
        "train.idx",
        "train.rec",
    }


def test_a_second_writer_is_refused_and_disturbs_nothing(tmp_path, capsys):
    def people():
        yield "ann", [jpeg(7)]
        assert run(tmp_path, PEOPLE) == run(tmp_path, PEOPLE) == 1
        yield "bob", [jpeg(8)]

    write_record_set(tmp_path / "out", people())
    assert capsys.readouterr().err.count("Another msml-pack is writing") == 2
    faces = open_faces(tmp_path / "out")
    assert list(map(faces.encoded, range(len(faces)))) == [(jpeg(7), 0), (jpeg(8), 1)]


def test_photos_are_packed_only_on_demand(tmp_path, capsys):
    files = PEOPLE | {"数据/4.jpg": encode(noise(0, 30, 40))}
    assert run(tmp_path, files) == 1
    assert "40×30" in capsys.readouterr().err and not read_files(tmp_path / "out")
    assert run(tmp_path, files, "--no-align") == 0


def test_square_photos_are_refused(tmp_path, faces, detector, capsys):
    assert pack.main([str(faces / "mfr2/photos"), str(tmp_path), "--detector", str(detector)]) == 1
    assert "msml-align" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("level", "people"), [("deepest", ["A-K/ann", "A-K/bob", "L-Z/lee"]), ("top", ["A-K", "L-Z"])]
)
def test_the_user_says_which_folders_are_people(tmp_path, level, people):
    files = {f"{who}/1.jpg": jpeg(0) for who in ("A-K/ann", "A-K/bob", "L-Z/lee", "L-Z/old")}
    assert run(tmp_path, files) == 1
    assert run(tmp_path, files, "--people", level, "--ignore", "old") == 0
    assert open_faces(tmp_path / "out").people == people


@pytest.fixture
def four_kinds(tmp_path, monkeypatch):
    """Sets that all call their people 0 and 1. Image `n` is of the person `n // 2`."""
    monkeypatch.chdir(tmp_path)
    samples = [[(jpeg(4 * at + n), n // 2) for n in range(4)] for at in range(4)]
    write_files(tmp_path, {f"folder/{n // 2}/{n}.jpg": jpeg(n) for n in range(4)})
    record_set(tmp_path / "records", {key: each[::-1] for key, each in enumerate(samples[1])})
    write_files(tmp_path, {"parts/train/part-0": part(samples[2]), "tars/a.tar": shard(samples[3])})
    return ["folder", "records", "parts", "tars"]


def classes_in(folder):
    faces, seeds = open_faces(folder), {jpeg(seed): seed for seed in range(16)}
    found = {}
    for data, label in map(faces.encoded, range(len(faces))):
        found.setdefault(faces.people[label], []).append(seeds[data])
    assert faces.num_classes == len(found)
    return found


def test_sets_of_every_kind_are_joined_with_their_people_apart(four_kinds):
    assert pack.main([*four_kinds, "out"]) == 0
    assert classes_in("out") == {f"set{n // 2 + 1}-{n % 2}": [2 * n, 2 * n + 1] for n in range(8)}
    assert pack.main([*four_kinds[:2], "same", "--same-people"]) == 0
    assert classes_in("same") == {"0": [0, 1, 4, 5], "1": [2, 3, 6, 7]}


@pytest.mark.parametrize("last", ["folder", "records", "parts", "tars", "tars/a.tar", "folder/1"])
def test_forgetting_out_writes_into_no_source(four_kinds, tmp_path, capsys, last):
    write_files(tmp_path, {"first/ann/1.jpg": jpeg(0)})
    before = read_files(tmp_path)
    assert pack.main(["first", last]) == 1
    assert "The last argument is OUT" in capsys.readouterr().err
    assert read_files(tmp_path) == before


def test_the_source_may_lie_within_out(tmp_path):
    assert run(tmp_path, PEOPLE, out="in") == 1
    assert run(tmp_path, PEOPLE, out=".") == 0


def test_sets_that_do_not_fit_together_are_refused(four_kinds, tmp_path, capsys):
    record_set(tmp_path / "large", {0: (0, encode(noise(0, 40, 40)))})
    record_set(tmp_path / "nobody", {0: (-1, jpeg(0))})
    for other, message in [
        ("large", "40×40"),
        ("nobody", "without classes"),
        ("records/train.rec", "given twice"),
    ]:
        assert pack.main(["records", other, "out"]) == 1
        assert message in capsys.readouterr().err and not read_files(tmp_path / "out")


def test_listed_people_are_joined_or_left_out(four_kinds, tmp_path, capsys):
    header = "set,person,other_set,other_person\n"
    lists = {
        "lists/join.csv": "../folder,0,../records,1\n../tars/a.tar,1,../records/train.rec,1\n",
        "lists/out.csv": "../parts,0,../lfw.bin,17\n# ../parts,1,,\n../folder,1,../records,0\n",
        "typo.csv": "folder,7,,\n",
        "other.csv": "elsewhere,0,,\n",
    }
    write_files(tmp_path, {name: (header + text).encode() for name, text in lists.items()})
    flags = ["--join", "lists/join.csv", "--leave-out", "lists/out.csv", "--json"]
    assert pack.main([*four_kinds, "out", *flags]) == 0
    assert classes_in("out") == {
        "set1-0": [0, 1, 6, 7, 14, 15],
        "set3-1": [10, 11],
        "set4-0": [12, 13],
    }
    summary = json.loads(capsys.readouterr().out)
    assert (summary["left_out_people"], summary["joined_people"]) == (3, 2)
    for flag, name, message in [
        ("--leave-out", "typo.csv", "nobody called '7'"),
        ("--leave-out", "other.csv", "line 2, must name a person"),
        ("--join", "lists/out.csv", "line 2, must name two people"),
    ]:
        assert pack.main([*four_kinds, "refused", flag, name]) == 1
        assert message in capsys.readouterr().err


def test_a_list_that_a_spreadsheet_has_saved_means_the_same_people(tmp_path):
    names = ["0000045", "007", "7", "=Zoë", "Ann, Lee", "bob"]
    text = "\ufeffShared\r\nPerson;Set\r\n45;in\r\n007;in\r\n'=Zoë;in\r\nann, lee;in\r\n;\r\n"
    (tmp_path / "list.csv").write_bytes(text.encode())
    files = {f"{name}/1.jpg": jpeg(0) for name in names}
    assert run(tmp_path, files, "--leave-out", str(tmp_path / "list.csv")) == 0
    assert open_faces(tmp_path / "out").people == ["7", "bob"]


def test_rendered_masks_stay_with_their_faces(formats, tmp_path):
    source = open_faces(formats / "masked")
    write_files(tmp_path, {"first/ann/1.jpg": source.encoded(0)[0]})
    (tmp_path / "list.csv").write_text(f"set,person\n{source.path},{source.label(0)}\n")
    paths = [
        tmp_path / "first",
        source.path,
        tmp_path / "out",
        "--leave-out",
        tmp_path / "list.csv",
    ]
    assert pack.main(list(map(str, paths))) == 0
    kept = [index for index in range(len(source)) if source.label(index) != source.label(0)]
    packed = open_faces(tmp_path / "out")
    assert len(packed) == 1 + len(kept) > 1 and packed.rendered(0) is None
    for new, old in enumerate(kept, 1):
        assert all(
            (a == b).all() for a, b in zip(packed.rendered(new), source.rendered(old), strict=True)
        )


def test_rendered_masks_stay_with_faces_without_labels(tmp_path):
    for seed, name in enumerate(("train", "mask_out", "mask")):
        record_set(tmp_path / "in", {key: (-1, jpeg(2 * seed + key)) for key in (0, 1)}, name)
    assert pack.main([str(tmp_path / "in"), str(tmp_path / "out")]) == 0
    assert open_faces(tmp_path / "out").encoded_rendered(1) == [jpeg(3), jpeg(5)]
