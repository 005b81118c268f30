import json
import tracemalloc

import numpy as np
import pytest
from PIL import Image

from masks import TEMPLATE
from msml.cli.align import main
from msml.inference import align_folder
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
    photos = listed | {"unlisted.jpg": jpeg(0), ".DS_Store": b"", "bo/1.DNG": b""}
    code, report, _ = run(*with_table(tmp_path, photos, [*listed, "gone.jpg"]))
    assert (code, report["photos"], report["aligned"]) == (0, 4, 2)
    assert report["no_face"] == ["unlisted.jpg"]
    assert set(report["failed"]) == {"bad.jpg", "gone.jpg", "bo/1.DNG"}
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
    assert run(*arguments, "--size", 128, "--template", "insightface", "--overwrite")[0] == 0
    crop = decode((tmp_path / "out/a.jpg").read_bytes())
    assert np.abs(crop[:112, 8:120] - FACE.astype(int)).mean() < 2


def test_a_table_for_other_photos_is_an_error(tmp_path, run):
    code, _, err = run(*with_table(tmp_path, {"ann/1.jpg": jpeg(0)}, ["photos/ann/1.jpg"]))
    assert code == 1 and "such as 'ann/1.jpg'" in err


def test_aligning_nothing_is_an_error(tmp_path, run, detector):
    code, report, _ = run(write_files(tmp_path, {"a.jpg": encode(PHOTO)}), "--detector", detector)
    assert (code, report["no_face"]) == (1, ["a.jpg"])


def test_a_second_run_writes_only_what_is_missing(tmp_path, capsys):
    names = ["a.png", "b/1.png", "b/2.png"]
    photos, *flags = with_table(tmp_path, dict.fromkeys(names, encode(PHOTO, "PNG")), names)
    out = photos / "b" / "faces"
    arguments = [str(argument) for argument in (photos, out, "--json", *flags)]
    assert main(arguments) == 0
    whole, kept = read_files(out), (out / "a.jpg").stat()
    (out / "b/1.jpg").unlink()
    (out / "b/2.jpg").write_bytes(unmarked := encode(FACE, quality=95))  # As releases wrote them.
    capsys.readouterr()
    assert main(arguments) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["photos"], report["aligned"], report["done_before"]) == (3, 3, 1)
    assert read_files(out) == whole | {"b/2.jpg": unmarked}
    assert (out / "a.jpg").stat().st_ino == kept.st_ino


def test_the_crop_of_another_photo_is_neither_replaced_nor_taken_for_done(tmp_path, run):
    run(*with_table(tmp_path, {"a.png": encode(PHOTO, "PNG")}, ["a.png"]))
    before = read_files(tmp_path / "out")
    _, report, _ = run(*with_table(tmp_path, {"a.jpg": encode(255 - PHOTO)}, ["a.jpg", "a.png"]))
    assert "already exists" in report["failed"]["a.jpg"]
    assert read_files(tmp_path / "out")["a.jpg"] == before["a.jpg"]


def test_crops_beside_their_photos_are_not_taken_for_photos(tmp_path):
    photos, _, table = with_table(tmp_path, {"a.png": encode(PHOTO, "PNG")}, ["a.png"])
    for _ in range(2):
        report = align_folder(photos, photos, landmarks=table)
        assert (report.photos, report.aligned) == (1, 1)


def test_odd_names_and_links_do_not_stop_the_rest(tmp_path, run):
    long, longest = "a" * 246, "b" * 251
    names = [f"{long}.png", f"{longest}.bmp", f"{longest}.png", "z.png"]
    arguments = with_table(tmp_path, dict.fromkeys(names, encode(PHOTO, "PNG")), names)
    for link in ("self.jpg", "folder"):
        (arguments[0] / link).symlink_to(link)
    code, report, _ = run(*arguments)
    assert (code, set(report["failed"])) == (0, {"self.jpg", "folder", f"{longest}.png"})
    assert set(read_files(tmp_path / "out")) == {f"{long}.jpg", f"{longest}.jpg", "z.jpg"}


def test_memory_does_not_grow_with_the_photos(tmp_path, monkeypatch):
    monkeypatch.setattr("msml.parallel.usable_cores", lambda: 2)
    large = np.pad(PHOTO, ((0, 848), (0, 863), (0, 0)))
    names = [f"{number}.jpg" for number in range(12)]
    photos, _, table = with_table(tmp_path, dict.fromkeys(names, encode(large)), names)
    tracemalloc.start()
    assert align_folder(photos, tmp_path / "out", landmarks=table).aligned == 12
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * large.nbytes


def test_a_setting_chooses_among_faces(tmp_path, faces, detector, capsys):
    large, small = (Image.open(faces / f"mfr2/photos/{n}.jpg") for n in ("0000/001", "0001/000"))
    frames = {name: Image.new("RGB", (480, 160)) for name in ("large", "small", "both")}
    for name in ("large", "both"):
        frames[name].paste(large, (320, 0))
    for name in ("small", "both"):
        frames[name].paste(small.resize((96, 96)), (192, 32))
    photos = write_files(tmp_path / "in", {f"{n}.png": encode(f, "PNG") for n, f in frames.items()})

    def crops(*flags):
        out = tmp_path / "-".join(["out", *flags])
        main([str(photos), str(out), "--detector", str(detector), "--json", *flags])
        assert json.loads(capsys.readouterr().out)["several_faces"] == ["both.png"]
        return {name[:-4]: decode(data).astype(int) for name, data in read_files(out).items()}

    largest, central, every = crops(), crops("--face", "central"), crops("--face", "all")
    assert set(every) == {"large_face1", "small_face1", "both_face1", "both_face2"}
    for crop, person in [
        (largest["both"], "large"),
        (central["both"], "small"),
        (every["both_face1"], "large"),
        (every["both_face2"], "small"),
    ]:
        misses = {name: np.abs(crop - largest[name]).mean() for name in ("large", "small")}
        assert misses[person] < max(misses.values()) / 3
    (tmp_path / "out---face-all/both_face2.jpg").unlink()
    assert crops("--face", "all").keys() == every.keys()


def test_a_photo_on_its_side_is_turned_and_listed_by_every_run(tmp_path, run, faces, detector):
    upright = decode((faces / "mfr2/photos/0000/001.jpg").read_bytes())
    photos = {"up.png": encode(upright, "PNG"), "side.png": encode(np.rot90(upright), "PNG")}
    for _ in range(2):
        _, report, _ = run(write_files(tmp_path / "photos", photos), "--detector", detector)
        assert report["turned"] == ["side.png"]
    first, second = map(decode, read_files(tmp_path / "out").values())
    assert np.abs(first.astype(int) - second).mean() < 1
