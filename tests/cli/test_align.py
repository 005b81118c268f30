import argparse
import csv
import json

import numpy as np
import pytest
from PIL import Image

from masks import TEMPLATE
from msml.cli._alignment import add_alignment_flags, face_reader
from msml.cli.align import main
from msml.errors import MSMLError
from msml.inference.detector import FaceDetector
from tests.data.builders import decode, encode, jpeg, read_files, write_files

FACE = np.dstack([*np.mgrid[:112, :112] * 2, np.full((112, 112), 200)]).astype(np.uint8)
PHOTO = np.pad(FACE, ((10, 30), (20, 5), (0, 0)))
POINTS = ",".join(map(str, (TEMPLATE + np.array([20, 10])).ravel()))


@pytest.fixture
def run(tmp_path, capsys):
    def run(photos, *flags):
        code = main([str(arg) for arg in (photos, tmp_path / "out", "--json", *flags)])
        out, err = capsys.readouterr()
        return code, out and json.loads(out), err

    return run


def with_table(tmp_path, photos, listed):
    (tmp_path / "points.csv").write_text("".join(f"{n},{POINTS}\n" for n in listed), "utf-8")
    return write_files(tmp_path / "photos", photos), "--landmarks", tmp_path / "points.csv"


def test_landmarks_refer_to_the_upright_photo_and_nothing_is_dropped_silently(tmp_path, run):
    exif = Image.Exif()
    exif[0x0112] = 6
    sideways = encode(np.rot90(PHOTO).copy(), exif=exif, quality=98, subsampling=0)
    listed = {"数据/café.jpg": sideways, "数据/café.png": encode(PHOTO, "PNG"), "bad.jpg": b"?"}
    photos = listed | {"unlisted.jpg": jpeg(0), ".DS_Store": b""}
    code, report, _ = run(*with_table(tmp_path, photos, [*listed, "gone.jpg"]))
    assert (code, report["photos"], report["aligned"]) == (0, 4, 2)
    assert (report["no_face"], set(report["failed"])) == (["unlisted.jpg"], {"bad.jpg", "gone.jpg"})
    written = read_files(tmp_path / "out")
    assert set(written) == {"数据/café.jpg", "数据/café-2.jpg"}
    for data in written.values():
        assert np.abs(decode(data) - FACE.astype(int)).mean() < 2


def test_the_size_is_a_setting_and_nothing_is_overwritten(tmp_path, run):
    arguments = with_table(tmp_path, {"a.png": encode(PHOTO, "PNG")}, ["a.png"])
    run(*arguments, "--size", 64)
    code, _, err = run(*arguments)
    assert code == 1 and "a.jpg already exists" in err
    assert decode((tmp_path / "out/a.jpg").read_bytes()).shape == (64, 64, 3)


def test_a_table_for_other_photos_is_an_error(tmp_path, run):
    code, _, err = run(*with_table(tmp_path, {"ann/1.jpg": jpeg(0)}, ["photos/ann/1.jpg"]))
    assert code == 1 and "such as 'ann/1.jpg'" in err


def test_aligning_nothing_is_an_error(tmp_path, run, detector):
    code, report, _ = run(write_files(tmp_path, {"a.jpg": encode(PHOTO)}), "--detector", detector)
    assert (code, report["no_face"]) == (1, ["a.jpg"])


def test_the_detector_agrees_with_known_landmarks(faces, detector):
    with (faces / "mfr2/landmarks.csv").open() as file:
        rows = list(csv.reader(file))[1::20]
    model = FaceDetector(detector)
    for scale in (1, 10):
        misses = []
        for name, *numbers in rows:
            photo = Image.open(faces / "mfr2/photos" / name).resize((160 * scale, 160 * scale))
            found = model.find(np.asarray(photo))[0] / scale
            misses.append(np.abs(found.ravel() - np.array(numbers, float)).mean())
        assert np.median(misses) < 6  # Of 160 pixels. Under a mask, both are guesses.


def test_of_several_faces_the_largest_is_taken_and_listed(tmp_path, run, faces, detector):
    large, small = (Image.open(faces / f"mfr2/photos/000{n}/000.jpg") for n in (0, 1))
    alone, both = Image.new("RGB", (320, 160)), Image.new("RGB", (320, 160))
    alone.paste(large, (160, 0))
    both.paste(large, (160, 0))
    both.paste(small.resize((90, 90)))
    photos = {"alone.png": encode(alone, "PNG"), "both.png": encode(both, "PNG")}
    _, report, _ = run(write_files(tmp_path / "photos", photos), "--detector", detector)
    assert report["several_faces"] == ["both.png"]
    first, second = map(decode, read_files(tmp_path / "out").values())
    assert np.abs(first.astype(int) - second).mean() < 5


def reader(*flags):
    parser = argparse.ArgumentParser()
    add_alignment_flags(parser)
    return face_reader(parser.parse_args(map(str, flags)))


def test_other_commands_warn_once_about_photos(caplog):
    read = reader()
    for name, image in (("face", FACE), ("first", PHOTO), ("second", PHOTO)):
        assert read(image, name) is image
    (warning,) = caplog.messages
    assert warning.startswith("first") and "137×152" in warning and "--align" in warning


def test_other_commands_can_align(faces, detector):
    read = reader("--align", "--detector", detector)
    assert read(decode((faces / "mfr2/photos/0000/000.jpg").read_bytes()), "a").shape == FACE.shape
    with pytest.raises(MSMLError, match=r"No face found in wall\.jpg"):
        read(PHOTO, "wall.jpg")
