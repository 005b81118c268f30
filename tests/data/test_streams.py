"""OFRecord and WebDataset. The fixtures were written by OneFlow's schema and by `webdataset`."""

import gzip
import io
import json
import pickle
import shutil
import struct
import tarfile
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from msml.cli import pack as pack_command
from msml.data import formats as table
from msml.data.faces import FaceSet
from msml.data.formats import ofrecord
from msml.data.formats import webdataset as tar_members
from msml.data.formats.recordio import RecordWriter
from msml.data.inspection import inspect_data
from msml.data.packing import pack
from msml.data.sources import open_faces
from msml.errors import MSMLError
from tests.data.builders import MAGIC, jpeg, noise, read_files, write_files

FACE = jpeg(0)


def varint(number):
    number %= 1 << 64
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, data):
    return varint(number << 3 | 2) + varint(len(data)) + data


def record(**features):
    """Each feature is its list's field number, and the list's packed values."""
    entries = (
        field(1, field(1, name.encode()) + field(2, field(kind, field(1, values))))
        for name, (kind, values) in features.items()
    )
    message = b"".join(entries)
    return struct.pack("<q", len(message)) + message


def part(samples):
    return b"".join(record(encoded=(1, image), label=(4, varint(n))) for image, n in samples)


def archive(members, tar_format=tarfile.USTAR_FORMAT):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tar_format) as tar:
        for name, content in members:
            member = tarfile.TarInfo(name)
            member.mtime = 1.5 if tar_format == tarfile.PAX_FORMAT else 1
            if isinstance(content, bytes):
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))
            else:
                member.type = tarfile.DIRTYPE if content is None else tarfile.SYMTYPE
                tar.addfile(member)
    return buffer.getvalue()


def shard(samples):
    return archive(
        member
        for key, (image, label) in enumerate(samples)
        for member in ((f"{key}.cls", b"%d" % label), (f"{key}.jpg", image))
    )


WRITERS = {"part-{}": part, "faces-{}.tar": shard}
each_format = pytest.mark.parametrize(("name", "write"), WRITERS.items(), ids=["ofrecord", "tar"])


def packed(tmp_path, files):
    pack(write_files(tmp_path / "in", files), tmp_path / "out")
    faces = open_faces(tmp_path / "out")
    return [faces.encoded(index) for index in range(len(faces))]


def refused(tmp_path, files, message):
    with pytest.raises(MSMLError, match=message):
        packed(tmp_path, files)
    assert not list((tmp_path / "out").iterdir())
    shutil.rmtree(tmp_path / "in")


@pytest.mark.parametrize("source", ["ofrecord", "ofrecord/train", "webdataset"])
def test_packing_gives_the_bytes_that_mxnet_wrote(formats, tmp_path, source):
    assert pack_command.main([str(formats / source), str(tmp_path)]) == 0
    ours, theirs = read_files(tmp_path), read_files(formats / "insightface")
    assert ours.keys() == theirs.keys()
    assert ours["train.rec"] == theirs["train.rec"]
    for name in ("train.idx", "property"):
        assert ours[name].split() == theirs[name].split()


@pytest.mark.parametrize("kind", ["OFRecord", "WebDataset"])
def test_they_are_inspected_but_must_be_packed_for_training(formats, kind):
    report = inspect_data(formats / kind.lower())
    assert (report["kind"], report["images"], report["classes"]) == (kind, 12, 4)
    assert (report["sizes"], report["damaged"]) == ({"112x112": 12}, [])
    with pytest.raises(MSMLError, match=f"{kind}.*msml-pack .*{kind.lower()}"):
        open_faces(formats / kind.lower())


@each_format
def test_shuffled_classes_and_numbered_files_keep_their_order(tmp_path, monkeypatch, name, write):
    for module in (ofrecord, tar_members):
        monkeypatch.setattr(module, "CHUNK_BYTES", 3000)
    monkeypatch.setattr(tar_members, "_LOOK_AHEAD", 512)
    # Some are larger than a chunk, and some hold RecordIO's magic number.
    samples = [(FACE + bytes(n * 97) + MAGIC * (n % 5), n * 7 % 30) for n in range(72)]
    files = {name.format(n): write(samples[6 * n : 6 * n + 6]) for n in range(12)}
    assert packed(tmp_path, files) == samples
    assert open_faces(tmp_path / "out").num_classes == max(label for _, label in samples) + 1


@each_format
def test_memory_does_not_grow_with_the_records(tmp_path, name, write):
    content = write([(FACE, n % 7) for n in range(500)])
    peaks = []
    for count in (2, 2, 8):
        folder = tmp_path / str(len(peaks))
        write_files(folder, {name.format(n): content for n in range(count)})
        tracemalloc.start()
        assert pack(folder, folder / "out").images == 500 * count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + 20_000


def test_a_cut_short_part_is_named_with_its_offset(tmp_path):
    one = part([(FACE, 0)])
    for kept in (3, 8, len(one) - 1):
        files = {"part-0": one, "part-1": one * 2 + one[:kept]}
        refused(tmp_path, files, f"part-1 is cut short.* byte {2 * len(one):,}")


def test_a_cut_short_shard_is_named_with_its_offset(tmp_path):
    whole = shard([(FACE, 0)] * 3)
    third = tarfile.open(fileobj=io.BytesIO(whole)).getmember("2.cls").offset  # noqa: SIM115
    for kept in (0, 100, 512, 513):  # `tarfile` takes the first two for the archive's end.
        files = {"0.tar": whole, "1.tar": whole[: third + kept]}
        refused(tmp_path, files, rf"1\.tar is cut short.* byte {third:,}")
    zipped = gzip.compress(whole)
    for kept in (len(zipped) // 2, len(zipped) - 2):
        refused(tmp_path, {"0.tgz": zipped[:kept]}, rf"0\.tgz is cut short.* byte {kept:,}")
    refused(tmp_path, {"0.tgz": zipped[:-8] + bytes(8)}, r"0\.tgz, byte.*CRC")
    spoilt = whole[:third] + b"7" + whole[third + 1 :]
    refused(tmp_path, {"0.tar": spoilt}, f"byte {third:,}: no tar header")
    hole = whole[:third] + bytes(1024) + whole[third + 1024 :]
    refused(tmp_path, {"0.tar": hole}, f"byte {third:,}: the archive ends here")


@pytest.mark.parametrize(
    "tar_format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]
)
def test_shards_as_other_tools_write_them(tmp_path, tar_format):
    deep = "d" * 60 + "/" + "e" * 60
    members = [
        ("./v1.0", None),
        ("./README.md", b"Faces"),
        ("./v1.0/a.JPG", jpeg(1)),
        ("./v1.0/._a.JPG", b"macOS"),
        ("./v1.0/a.json", b"{}"),
        ("./v1.0/a.seg.png", b"mask"),
        ("./v1.0/a.cls", b"\xef\xbb\xbf3\r\n"),
        *(
            (f"{top}/{deep}.{end}", data)
            for top in "xy"
            for end, data in (("cls", b"1"), ("png", FACE))
        ),
        ("数据.cls", b" 0"),
        ("数据.jpeg", jpeg(2)),
    ]
    expected = [(jpeg(1), 2), (FACE, 1), (FACE, 1), (jpeg(2), 0)]
    assert packed(tmp_path, {"train/0.tar": archive(members, tar_format)}) == expected


def test_records_with_other_number_types_and_more_features(tmp_path):
    data = record(label=(5, varint(300)), encoded=(1, FACE), name=(1, b"ann"))
    data += record(encoded=(1, jpeg(1)), label=(2, struct.pack("<f", 2)))
    assert packed(tmp_path, {"part-0": data}) == [(FACE, 1), (jpeg(1), 0)]


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ([("b.cls", b"ann"), ("b.jpg", FACE)], "the label 'ann' is no class"),
        ([("b.cls", b"-1"), ("b.jpg", FACE)], "the label '-1' is no class"),
        ([("b.jpg", FACE)], "this image has no class"),
        ([("b.cls", b"1"), ("c.cls", b"1"), ("b.jpg", FACE)], "'b' has no image.*--sort=name"),
        ([("a.png", FACE)], "'a' has two images"),
        ([("b.jpg", "a link")], "is a link"),
    ],
)
def test_odd_samples_are_refused(tmp_path, members, message):
    first = [("a.cls", b"0"), ("a.jpg", FACE)]
    refused(tmp_path, {"0.tar": archive(first + members)}, rf"0\.tar, byte [\d,]+: .*{message}")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (part([(FACE, -1)]), "the label -1 is no class"),
        (record(encoded=(1, FACE), label=(2, struct.pack("<f", 0.5))), "0.5 is no class"),
        (record(encoded=(1, FACE), label=(2, struct.pack("<f", 2**25))), "labels as integers"),
        (record(image=(1, FACE), label=(4, b"\1")), "holds image, label"),
        (part([(b"", 1)]), "not one image"),
        (struct.pack("<q", 2) + b"\xff\xff", "damaged"),
        (struct.pack("<q", -5) + FACE, "no record starts here"),
        # As many labels as images, but not one each.
        (b"".join(record(encoded=(1, FACE), label=(4, n)) for n in (b"", b"\1\2")), "no class"),
    ],
    ids=range(8),
)
def test_odd_records_are_refused(tmp_path, data, message):
    first = part([(FACE, 0)])
    refused(tmp_path, {"part-0": first + data}, f"part-0, byte {len(first):,}: .*{message}")


@each_format
def test_inspecting_names_a_damaged_image(tmp_path, name, write):
    write_files(tmp_path, {name.format(0): write([(FACE[:700], 0), (FACE, 1)])})
    report = inspect_data(tmp_path)
    assert report["images"] == 2
    [message] = report["damaged"]
    assert message.startswith(f"{tmp_path / name.format(0)}, byte 0: ")


def test_shards_without_classes_pack_with_a_warning(tmp_path, caplog):
    files = {"lfw.tgz": gzip.compress(archive([("ann/1.jpg", FACE), ("bob/1.jpg", FACE)]))}
    assert packed(tmp_path, files) == [(FACE, -1)] * 2
    assert open_faces(tmp_path / "out").num_classes is None
    assert "no classes" in caplog.text


@pytest.mark.parametrize(
    ("names", "warning"),
    [
        (["a-0.tar", "a-2.tar"], "missing between"),
        (["train-0.tar", "val-0.tar"], "different series"),
    ],
)
def test_holes_and_mixed_series_are_packed_only_by_name(tmp_path, names, warning):
    folder = write_files(tmp_path / "in", dict.fromkeys(names, shard([(FACE, 0)])))
    with pytest.raises(MSMLError, match=warning):
        pack(folder, tmp_path / "out")
    assert pack([folder / name for name in names], tmp_path / "out").images == 2


def test_the_total_in_a_name_is_no_number_of_a_shard(tmp_path):
    shards = dict.fromkeys(["a-0-of-2.tar", "a-1-of-2.tar"], shard([(FACE, 0)]))
    assert pack(write_files(tmp_path / "in", shards), tmp_path / "out").images == 2


def test_named_shards_are_packed_alone(tmp_path):
    write_files(tmp_path, {f"{n}.tar": shard([(FACE, n)]) for n in range(3)})
    assert pack_command.main([str(tmp_path / name) for name in ("0.tar", "1.tar", "out")]) == 0
    assert open_faces(tmp_path / "out").num_classes == 2
    # As when OUT is forgotten after a pattern.
    assert pack_command.main([str(tmp_path / f"{n}.tar") for n in range(3)]) == 1


def test_an_archive_among_people_does_not_hide_them(tmp_path):
    write_files(tmp_path, {"backup.tar": b"", "ann/1.jpg": FACE, "bob/1.jpg": FACE})
    assert open_faces(tmp_path).people == ["ann", "bob"]


@pytest.mark.parametrize(
    ("names", "flags", "classes"),
    [
        (["a/x-0.tar", "a/x-1.tar", "b/x-0.tar", "b/x-1.tar"], [], 6),
        (["a-0.tar", "a-1.tar", "b-0.tar", "b-1.tar"], [], 6),
        (["site1-0.tar", "site1-1.tar", "site2-0.tar", "site2-1.tar"], [], 6),
        (["a/part-0", "a/part-1", "b/part-0", "b/part-1"], [], 6),
        (["a/x-0.tar", "a/x-1.tar", "b/x-2.tar", "b/x-3.tar"], [], 3),
        (["a-0.tar", "a-1.tar", "b-0.tar", "b-1.tar"], ["--same-people"], 3),
    ],
)
def test_sets_that_each_count_from_0_share_no_class(tmp_path, caplog, names, flags, classes):
    write = part if "part" in names[0] else shard
    files = {
        name: write([(jpeg(3 * at + n), n) for n in range(3)]) for at, name in enumerate(names)
    }
    write_files(tmp_path, files)
    assert pack_command.main([*(str(tmp_path / name) for name in [*names, "out"]), *flags]) == 0
    faces = open_faces(tmp_path / "out")
    second = [3, 4, 5] if classes == 6 else [0, 1, 2]
    expected = list(zip(map(jpeg, range(12)), [0, 1, 2] * 2 + second * 2, strict=True))
    assert [faces.encoded(index) for index in range(12)] == expected
    assert faces.num_classes == classes and ("--same-people" in caplog.text) == (classes == 6)


def test_a_holdout_from_two_sets_pairs_no_strangers_as_one_person(tmp_path):
    person = {jpeg(seed): (seed // 20, seed % 5) for seed in range(40)}
    for site in (0, 1):
        own = [(image, n) for image, (at, n) in person.items() if at == site]
        write_files(tmp_path, {f"{site}/0.tar": shard(own)})
    summary = pack([tmp_path / "0", tmp_path / "1"], tmp_path / "out", 0.3)
    assert (summary.classes, summary.held_out_people) == (7, 3)
    images, same = pickle.loads((tmp_path / "out/pairs.bin").read_bytes())
    assert same == [person[a] == person[b] for a, b in zip(images[::2], images[1::2], strict=True)]


@each_format
@pytest.mark.parametrize("first", [1, 1_000_000, 20_240_001])
def test_staff_numbers_become_classes_and_stay_as_names(tmp_path, name, write, first):
    files = {name.format(0): write([(FACE, first + n) for n in (9, 0, 1, 9)])}
    assert packed(tmp_path, files) == [(FACE, n) for n in (2, 0, 1, 2)]
    assert (tmp_path / "out/property").read_text() == "3,32,32\n"
    assert open_faces(tmp_path / "out").people == [str(first + n) for n in (0, 1, 9)]
    assert inspect_data(tmp_path / "in")["classes"] == 3


def test_a_holdout_from_a_stream(tmp_path):
    samples = [(jpeg(seed), 10 + seed % 10) for seed in range(40)]
    person = {image: str(label) for image, label in samples}
    summary = pack(write_files(tmp_path, {"part-0": part(samples)}), tmp_path / "out", 0.3)
    assert (summary.images, summary.classes, summary.held_out_people) == (28, 7, 3)
    faces = open_faces(tmp_path / "out")
    assert all(faces.people[n] == person[image] for image, n in map(faces.encoded, range(28)))
    images, same = pickle.loads((tmp_path / "out/pairs.bin").read_bytes())
    assert same == [person[a] == person[b] for a, b in zip(images[::2], images[1::2], strict=True)]
    held_out = json.loads((tmp_path / "out/people.json").read_text())["held_out"]
    assert (
        {person[image] for image in images} == set(held_out) == {*person.values()} - {*faces.people}
    )


@given(
    st.lists(
        st.tuples(st.integers(-1, 1 << 24), st.lists(st.sampled_from([b"a", MAGIC])).map(b"".join)),
        min_size=1,
    )
)
def test_writing_many_records_is_writing_each(samples):
    files = [io.BytesIO() for _ in range(4)]
    RecordWriter(*files[:2]).write_many(5, *zip(*samples, strict=True))
    for key, sample in enumerate(samples, 5):
        RecordWriter(*files[2:]).write(key, *sample)
    assert [file.getvalue() for file in files[:2]] == [file.getvalue() for file in files[2:]]


def test_a_new_source_is_a_class_and_a_line(tmp_path, monkeypatch):
    class Noise(FaceSet):
        num_classes = 2
        __len__ = lambda self: 4  # noqa: E731
        face = lambda self, index: (noise(index), index % 2)  # noqa: E731
        describe = fingerprint = str

    line = table.DataFormat(
        "noise", lambda path: path.suffix == ".noise" or None, lambda _: Noise()
    )
    monkeypatch.setattr(table, "FORMATS", [line, *table.FORMATS])
    assert isinstance(open_faces(tmp_path / "a.noise"), Noise)
    report = inspect_data(tmp_path / "a.noise")
    assert (report["kind"], report["images"], report["classes"]) == ("noise", 4, 2)
