import hashlib
import json
import multiprocessing
import pickle
import shutil
import struct
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from msml.data.faces import even_sample
from msml.data.formats import record_set as record_set_module
from msml.data.formats import recordio as index_module
from msml.data.formats.record_set import RecordSet
from msml.data.formats.recordio import write_records
from msml.data.sources import open_faces
from msml.errors import DamagedRecordError, MSMLError
from tests.data.builders import decode, frame, jpeg, record_set

EXPECTED = json.loads((Path(__file__).parents[1] / "fixtures/formats/expected.json").read_text())


def labels(faces):
    return [faces.face(index)[1] for index in range(len(faces))]


@pytest.mark.parametrize("with_property", [True, False])
@pytest.mark.parametrize("name", EXPECTED["recordio"])
def test_every_layout_that_mxnet_wrote(formats, tmp_path, name, with_property):
    folder = shutil.copytree((formats / name).parent, tmp_path / "set")
    if not with_property:
        (folder / "property").unlink(missing_ok=True)
    faces, expected = open_faces(folder / Path(name).name), EXPECTED["recordio"][name]
    assert (len(faces), faces.num_classes) == (expected["image_count"], expected["class_count"])
    for index, image in enumerate(expected["images"]):
        data = faces.encoded(index)[0]
        assert hashlib.sha256(data).hexdigest() == image["sha256"]
        assert faces.describe(index).endswith(f"{Path(name).name}, key {image['key']}")
        face, label = faces.face(index)
        assert label == image["label"]
        np.testing.assert_array_equal(face, decode(data))


def test_marker_pixels_keep_their_colour_and_place(formats):
    face, _ = open_faces(formats / "insightface").face(0)
    for marker in EXPECTED["marker_pixels_rgb"]:
        assert face[marker["row"], marker["col"]].argmax() == np.argmax(marker["about"])


def test_rendered_masks_match_by_key(formats):
    faces, worn = open_faces(formats / "masked"), open_faces(formats / "masked/mask_out.rec")
    for index, mask in enumerate(EXPECTED["recordio"]["masked/mask.rec"]["images"]):
        face, covered = faces.rendered(index)
        assert (covered.dtype, covered.sum()) == (bool, mask["occluded_pixels"])
        np.testing.assert_array_equal(face, worn.face(index)[0])
    assert open_faces(formats / "insightface").rendered(0) is None


def test_rendered_faces_without_their_masks_are_refused(formats, tmp_path):
    folder = shutil.copytree(formats / "masked", tmp_path / "set")
    (folder / "mask.rec").unlink()
    with pytest.raises(MSMLError, match=r"mask_out\.rec needs mask\.rec"):
        open_faces(folder)


IMAGES_1_TO_3 = {1: (0, jpeg(1)), 2: (0, jpeg(2)), 3: (1, jpeg(3))}


@pytest.mark.parametrize(
    ("records", "expected"),
    [
        ({0: ([4, 6], b""), **IMAGES_1_TO_3, 4: ([1, 3], b""), 5: ([3, 4], b"")}, [0, 0, 1]),
        ({0: (2, jpeg(0)), 1: (0, jpeg(1)), 2: (1, jpeg(2))}, [2, 0, 1]),
        (IMAGES_1_TO_3, [0, 0, 1]),
        ({0: ([7.0, 1.0], jpeg(0)), 1: (7.0, jpeg(1))}, [0, 0]),
        ({900: (2, jpeg(0)), 5: (0, jpeg(1)), 2**40: (1, jpeg(2))}, [0, 2, 1]),
        # Identity ranges that contradict the labels, which have a gap.
        ({0: ([3, 4], b""), 1: (5, jpeg(1)), 2: (0, jpeg(2)), 3: ([1, 3], b"")}, [1, 0]),
    ],
    ids=["header", "from 0", "from 1", "vector label", "gaps in keys", "misleading identities"],
)
def test_samples_and_classes(tmp_path, records, expected):
    faces = open_faces(record_set(tmp_path, records))
    assert labels(faces) == expected
    assert faces.num_classes == max(expected) + 1


@pytest.mark.parametrize("last_image", [2**24, 2**24 + 1, 2**24 + 2])
def test_a_header_rounded_by_float32_loses_and_adds_no_image(tmp_path, monkeypatch, last_image):
    header, image = frame([last_image + 1, last_image + 3]), frame(3, jpeg(0))
    (tmp_path / "train.rec").write_bytes(header + image + frame([1, 2]))
    (tmp_path / "train.idx").touch()
    table = np.full((last_image + 3, 2), len(header), np.int32)
    table[:, 0] = np.arange(len(table), dtype=np.int32)
    table[0, 1], table[-2:, 1] = 0, len(header + image)
    monkeypatch.setattr(index_module, "_read_table", lambda path: table)  # Spares 300 MB of text.
    faces = open_faces(tmp_path)
    assert len(faces) == last_image
    assert faces.label(last_image - 1) == 3


@pytest.mark.parametrize("sampled", [8, 8192])
@pytest.mark.parametrize("stated", [None, 3, 12, 40, 1_000_012])
@pytest.mark.parametrize(("first", "step"), [(0, 1), (1, 1), (0, 3), (1_000_000, 1)])
def test_the_classes_are_the_people_whatever_their_numbers_and_the_stated_count(
    tmp_path, monkeypatch, sampled, stated, first, step
):
    monkeypatch.setattr(record_set_module, "even_sample", partial(even_sample, most=sampled))
    people, face = [5 * n % 12 for n in range(24)], jpeg(0)
    record_set(tmp_path, {key: (first + step * n, face) for key, n in enumerate(people)})
    if stated:
        (tmp_path / "property").write_text(f"{stated},32,32")
    faces = open_faces(tmp_path)
    assert (faces.num_classes, labels(faces)) == (12, people)
    assert faces.face_into(1, np.empty((32, 32, 3), np.uint8)) == 5


def test_a_label_beyond_float32_cannot_be_packed(tmp_path):
    with write_records(tmp_path / "train.rec") as writer:
        writer.write(1, 16_777_216, jpeg(0))
        with pytest.raises(MSMLError, match="cannot hold the label 16,777,217 exactly"):
            writer.write(2, 16_777_217, jpeg(0))
    assert open_faces(tmp_path).label(0) == 16_777_216


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ((0, jpeg(5)[:900]), "cut short"),
        ((0, b""), "no image"),
        ((0.5, jpeg(5)), "label 0.5"),
        ((float("nan"), jpeg(5)), "label nan"),
        ((1e30, jpeg(5)), r"label 1e\+30"),
    ],
)
def test_a_damaged_record_names_file_and_key_and_spares_the_rest(tmp_path, record, cause):
    faces = open_faces(record_set(tmp_path, {4: (0, jpeg(4)), 5: record, 6: (1, jpeg(6))}))
    with pytest.raises(DamagedRecordError, match=rf"train\.rec, key 5: .*{cause}"):
        faces.face(1)
    assert (faces.face(2)[1], faces.num_classes) == (1, 2)


def test_a_record_over_the_limit_is_refused(tmp_path):
    with (record_set(tmp_path, IMAGES_1_TO_3) / "train.rec").open("rb+") as file:
        file.seek(4)
        file.write(struct.pack("<I", 100 << 20))
    with pytest.raises(DamagedRecordError, match=r"key 1: .*limit of 64 MiB"):
        open_faces(tmp_path).face(0)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("train.idx", None, r"needs its index, .*train\.idx"),
        ("train.rec", None, r"Cannot read .*train\.rec"),
        ("train.rec", b"", r"train\.rec is empty"),
        ("train.rec", frame([4, 4]), r"train\.rec is cut short"),
        ("train.idx", b"\n", r"train\.idx is empty"),
        ("train.idx", b"0\t0\n1\tx\n", r"train\.idx is damaged"),
        ("train.idx", b"0\t0\n1\t-40\n", r"train\.idx is damaged"),
        ("train.idx", b"0\t0\n2\t40\n2\t40\n", "a key twice"),
        ("train.idx", b"1\t40\n1\t40\n", "a key twice"),
        ("train.idx", b"0\t0\n1\t40\n", "promises 3 images"),
        ("property", b"many", "classes,height,width"),
    ],
)
def test_a_broken_set_is_refused_with_the_cause(tmp_path, file, content, message):
    record_set(tmp_path, {0: ([4, 4], b""), **IMAGES_1_TO_3})
    (tmp_path / file).unlink(missing_ok=True)
    if content is not None:
        (tmp_path / file).write_bytes(content)
    with pytest.raises(MSMLError, match=message):
        _ = open_faces(tmp_path).num_classes


def test_an_index_cut_before_its_header_is_noticed(formats, tmp_path, caplog):
    open_faces(formats / "im2rec-from-1")
    assert not caplog.text
    index = shutil.copytree(formats / "insightface", tmp_path / "set") / "train.idx"
    index.write_text("".join(index.read_text().splitlines(keepends=True)[:7]))
    assert len(open_faces(index.parent)) == 7
    assert "may be cut short" in caplog.text


def test_an_index_saved_on_windows_reads_alike(tmp_path):
    index = record_set(tmp_path, IMAGES_1_TO_3) / "train.idx"
    index.write_bytes(b"\xef\xbb\xbf" + index.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert labels(open_faces(tmp_path)) == [0, 0, 1]


def test_absent_data_says_what_is_expected_where(tmp_path):
    with pytest.raises(MSMLError) as error:
        open_faces(tmp_path / "ms1m")
    assert all(str(tmp_path / "ms1m" / f) in str(error.value) for f in ("train.rec", "train.idx"))


def test_the_fingerprint_follows_content_and_not_place(tmp_path):
    def fingerprint(name, records):
        return open_faces(record_set(tmp_path / name, records)).fingerprint()

    original = fingerprint("a", IMAGES_1_TO_3)
    assert fingerprint("moved", IMAGES_1_TO_3) == original
    assert fingerprint("label", IMAGES_1_TO_3 | {2: (1, jpeg(2))}) != original
    assert fingerprint("image", IMAGES_1_TO_3 | {2: (0, jpeg(2)[::-1])}) != original


def test_a_pickled_set_reads_from_any_working_directory(formats, monkeypatch):
    monkeypatch.chdir(formats)
    faces = open_faces("masked")
    pickled = pickle.dumps(faces)
    monkeypatch.chdir(formats.parent)
    np.testing.assert_array_equal(pickle.loads(pickled).rendered(3)[1], faces.rendered(3)[1])


def _swap_first_offsets(faces):
    offsets = faces._records.index._offsets.values
    offsets[:2] = offsets[1::-1].copy()


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_workers_hold_the_very_same_index(tmp_path, method):
    faces = RecordSet(record_set(tmp_path, {1: (4, jpeg(1)), 2: (9, jpeg(2))}) / "train.rec")
    worker = multiprocessing.get_context(method).Process(target=_swap_first_offsets, args=(faces,))
    worker.start()
    worker.join()
    assert labels(faces) == [1, 0]


def test_reading_needs_neither_mxnet_nor_torch(formats):
    script = f"""
import sys
sys.modules["mxnet"] = sys.modules["torch"] = None
from msml.cli import align, inspect, pack
import msml.inference.photos.detector, msml.inference.photos.alignment
paths = "insightface", "bins/py2-numpy-column.bin"
sys.exit(sum(inspect.main([{str(formats)!r} + "/" + path]) for path in paths))
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=formats.parents[2])
