import csv
import json
import tracemalloc

import numpy as np
import pytest

from msml import MSMLError
from msml.cli import inspect, pack
from msml.data import open_faces
from msml.data.pairs import write_pairs
from msml.images import encode_jpeg, read_image
from msml.matching import find_shared_people
from msml.matching import shared_people as overlap
from tests.data.builders import record_set, write_files
from tests.data.test_streams import part, shard
from tests.matching.toys import face, toy_model


def photo(person, take):
    return encode_jpeg(face(person, take))


def matched(found):
    return {(row.person, row.other_person) for row in found.shared}


@pytest.mark.parametrize("count", [5, 40], ids=["too few to show strangers", "a crowd"])
def test_shared_people_are_found_in_sets_of_every_kind(tmp_path, count):
    # Its 0 and 1 are p3 and p4, and so is its 2. The rest are strangers.
    theirs = [3, 4, 4, *range(100, 97 + count)]
    samples = [(photo(who, n + 5 + k), n) for k in range(2) for n, who in enumerate(theirs)]
    write_files(tmp_path, {f"own/p{n}/{k}.jpg": photo(n, k) for n in range(count) for k in (0, 1)})
    write_files(tmp_path, {"tars/0.tar": shard(samples), "parts/part-0": part(samples)})
    record_set(tmp_path / "records", dict(enumerate(each[::-1] for each in samples)))
    for other in ("tars", "parts", "records"):
        found = find_shared_people(toy_model(), tmp_path / "own", tmp_path / other)
        assert matched(found) == {("p3", "0"), ("p4", "1"), ("p4", "2")}
        assert list(found.people.values()) == [count, count]


def test_a_test_file_gives_the_people_of_its_true_pairs_and_its_strangers(tmp_path):
    write_files(tmp_path, {f"own/p{n}/0.jpg": photo(n, 0) for n in range(40)})
    pairs = [((7, 1), (7, 2)), ((7, 3), (7, 2)), ((90, 1), (8, 1)), ((7, 3), (91, 1))]
    write_pairs(tmp_path / "t.bin", [photo(*x) for pair in pairs for x in pair], [1, 1, 0, 0])
    write_files(tmp_path, {f"{a}/{b}.jpg": photo(a, b) for pair in pairs for a, b in pair})
    lines = (f"{a}/{b}.jpg {c}/{d}.jpg {int(a == c)}\n" for (a, b), (c, d) in pairs)
    (tmp_path / "t.txt").write_text("".join(lines))
    for name in ("t.bin", "t.txt"):
        found = find_shared_people(toy_model(), tmp_path / "own", tmp_path / name)
        assert matched(found) == {("p7", "image 0"), ("p8", "image 5")}
        assert list(found.people.values()) == [40, 4]
    assert not find_shared_people(
        toy_model(), tmp_path / "own", tmp_path / name, threshold=1
    ).shared
    record_set(tmp_path / "nobody", {0: (-1, photo(0, 0))})
    with pytest.raises(MSMLError, match="does not say who is who"):
        find_shared_people(toy_model(), tmp_path / "own", tmp_path / "nobody")


def test_many_people_are_compared_in_blocks(monkeypatch):
    monkeypatch.setattr(overlap, "_SCORES_AT_ONCE", 1 << 16)
    own, others = np.random.default_rng(0).standard_normal((2, 4000, 128), np.float32)
    others[:100] = others[:100] / 2 + own[-100:]
    own, others = (each / np.linalg.norm(each, axis=1, keepdims=True) for each in (own, others))
    tracemalloc.start()
    found = {match[:2] for match in overlap._matches(own, others, None, True)}
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found >= {(3900 + n, n) for n in range(100)} and len(found) < 100 + 0.006 * 4000
    assert peak < 4 * 4000**2 / 4


def test_real_people_are_listed_and_then_joined_or_left_out(faces, models, tmp_path, capsys):
    names = sorted(folder.name for folder in (faces / "cfp/gallery").iterdir())[:50]
    for side, source, people in (("a", "gallery", names[:30]), ("b", "frontal", names[20:])):
        for number, name in enumerate(people):  # Both count from 0, and one name is a formula.
            file = min((faces / "cfp" / source / name).iterdir())
            write_files(tmp_path / side, {f"={number}/1.jpg": file.read_bytes()})
    a, b, listed = (str(tmp_path / name) for name in ("a", "b", "shared.csv"))
    command = [a, "--shared-with", b, "--model", str(models / "mobilefacenet.onnx")]
    flags = ["--output", listed, "--unpack", str(tmp_path / "pictures"), "--json"]
    assert inspect.main([*command, *flags]) == 0
    rows = json.loads(capsys.readouterr().out)["shared"]
    truth = {(f"={20 + n}", f"={n}") for n in range(10)}
    assert {(row["person"], row["other_person"]) for row in rows} == truth
    with (tmp_path / "shared.csv").open(encoding="utf-8-sig") as file:
        assert next(csv.DictReader(file))["person"] == "'" + rows[0]["person"]
    lower = read_image(tmp_path / "pictures/02.jpg")[112:, :112].astype(int)
    assert abs(lower - read_image(rows[0]["other_face"])).mean() < 5

    assert inspect.main([*command, "--output", listed]) == 1  # It may have been reviewed.
    assert pack.main([a, b, str(tmp_path / "joined"), "--join", listed]) == 0
    joined = open_faces(tmp_path / "joined")
    assert (len(joined), joined.num_classes) == (60, 50)
    assert pack.main([a, str(tmp_path / "apart"), "--leave-out", listed]) == 0
    assert set(open_faces(tmp_path / "apart").people) == {f"={n}" for n in range(20)}
