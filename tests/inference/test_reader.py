"""What is aligned without being asked, what is not, and what is refused."""

import gc
import json
import shutil
import weakref

import cv2
import numpy as np
import pytest

from msml import MSMLError, Recognizer
from msml.cli import verify
from msml.data import open_inputs
from msml.data.faces import LazyList
from msml.data.inputs import Inputs
from msml.data.pairs import write_pairs
from msml.drawn_people import draw_face
from msml.images import read_image, write_image
from msml.inference import Aligner, FaceReader, align_folder, embed_inputs
from msml.inference.photos.framing import CropSizes
from msml.matching import Gallery
from tests.data.builders import encode, noise, write_files, write_record_set

ALIGNED = ["lfw", "mfr2/masked", "mfr2/mfr2_dev.bin", "cfp/profile", "rof/masks", "groups"]
STRANGERS = ("mfr2/photos/0010/003.jpg", "mfr2/photos/0017/000.jpg")


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    """No detector in any cache, and the list of attempts to download one."""
    attempts = []

    def download(*arguments, **_):
        attempts.append(arguments)
        raise OSError("offline")

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    return attempts


@pytest.fixture(scope="module")
def aligner(detector):
    return Aligner(detector)


@pytest.fixture(scope="module")
def sface(models):
    return Recognizer.load(models / "sface.onnx", device="cpu")


def folder_of(path, images):
    return write_files(
        path, {f"{n:02}.png": encode(image, "PNG") for n, image in enumerate(images)}
    )


def framed(image):
    return np.pad(image, ((160, 160), (240, 240), (0, 0)), constant_values=128)


@pytest.mark.parametrize("name", ALIGNED)
def test_aligned_sets_are_taken_as_they_are(faces, aligner, offline, name):
    inputs = open_inputs(faces / name)
    for reader in (FaceReader(), FaceReader(aligner)):
        reading = reader.read(inputs, rows=[0, 7])
        assert reading.holds_only_crops
        assert [np.array_equal(f.image, inputs.image(f.row)) for f in reading] == [True, True]
    assert not offline


def test_drawn_faces_need_no_download(tmp_path, aligner, offline):
    folder = folder_of(tmp_path / "drawn", [draw_face(n, 0) for n in range(4)])
    for reader in (FaceReader(), FaceReader(aligner)):
        assert [face.box for face in reader.read([folder, folder / "00.png"])] == [None] * 5
    assert not offline


def test_square_photos_are_aligned_in_a_folder_and_alone(faces, aligner):
    paths = [faces / "mfr2/photos/0000", faces / STRANGERS[0]]
    found = list(FaceReader(aligner).read(paths))
    assert [face.person for face in found[-2:]] == ["0000", "0010"]
    for face in found:
        np.testing.assert_array_equal(face.image, aligner.face(face.path))


@pytest.mark.parametrize("name", ["mfr2/photos", STRANGERS[0]])
def test_without_the_detector_photos_are_refused(faces, name):
    with pytest.raises(MSMLError, match=r"--no-align.*yunet_2023mar\.onnx.*--detector FILE"):
        list(FaceReader().read(faces / name))
    assert next(iter(FaceReader(align=False).read(faces / name))).box is None


@pytest.mark.parametrize(
    "change", [lambda face: np.roll(face, 20, axis=1), lambda face: face[22:-6, 14:-14]]
)
def test_crops_that_are_framed_otherwise_are_aligned(faces, aligner, tmp_path, change):
    inputs = open_inputs(faces / "mfr2/bare")
    folder = folder_of(tmp_path / "in", [change(inputs.image(n)) for n in range(16)])
    assert [face.box is None for face in FaceReader(aligner).read(folder, rows=[0])] == [False]


def test_one_photo_among_many_crops_is_aligned(faces, aligner, tmp_path):
    inputs = open_inputs(faces / "mfr2/bare")
    images = [inputs.image(n % 48) for n in range(70)]
    images[1] = framed(images[1])  # Where no sample of 32 looks.
    found = FaceReader(aligner).read(folder_of(tmp_path / "in", images), rows=range(3))
    assert [face.box is None for face in found] == [True, False, True]


def test_large_crops_stay_crops(faces, detector, aligner, tmp_path, offline):
    shutil.copytree(faces / "mfr2/photos/0000", tmp_path / "photos")
    align_folder(tmp_path / "photos", tmp_path / "ours", detector=detector, size=160)
    assert FaceReader().read(tmp_path / "ours").holds_only_crops and not offline
    inputs = open_inputs(faces / "cfp/frontal")
    theirs = folder_of(tmp_path / "in", [cv2.resize(inputs.image(n), (160, 160)) for n in range(9)])
    assert FaceReader(aligner).read(theirs).holds_only_crops


def test_a_packed_set_of_photos_is_refused(faces, aligner, tmp_path):
    photos = [encode(framed(read_image(faces / name))) for name in STRANGERS]
    write_record_set(tmp_path / "set", [("ann", photos)])
    write_pairs(tmp_path / "pairs.bin", photos, [False])
    for path in (tmp_path / "set", tmp_path / "pairs.bin"):
        with pytest.raises(MSMLError, match=r"not aligned.*640×480.*--align"):
            FaceReader().read(path)
        assert all(face.box for face in FaceReader(aligner, align=True).read(path))


def test_what_gives_no_face_is_listed(aligner, tmp_path):
    wall = encode(np.zeros((90, 200, 3), np.uint8))
    files = {"a.jpg": b"?", "b.jpg": wall, "c.png": encode(draw_face(0, 0), "PNG"), "d.MOV": b""}
    reading = FaceReader(aligner).read(write_files(tmp_path / "in", files))
    assert [face.name for face in reading] == ["c.png"]
    listed = {each.path[-5:]: each.kind for each in reading.left_out}
    assert listed == {"a.jpg": "unreadable", "b.jpg": "no_face", "d.MOV": "video"}


@pytest.mark.parametrize("scale", [1, 2])
def test_a_narrow_crop_is_widened_and_not_stretched(scale):
    crop = noise(0, 112, 96)
    inputs = Inputs.of_pictures([crop.repeat(scale, 0).repeat(scale, 1)])
    [face] = FaceReader().read(inputs, CropSizes(narrow=(112, 96)))
    np.testing.assert_array_equal(face.image[:, 8:-8], crop)


@pytest.mark.parametrize(("kind", "most"), [(lambda lazy: lazy, 36), (iter, 68)])
def test_a_programs_pictures_are_let_go_once_they_are_used(kind, most):
    """Without waiting for the garbage collector, which does not count a photo's megabytes."""
    face, made = draw_face(0, 0), []

    def picture(_):
        made.append(weakref.ref(copy := face.copy()))
        return copy

    crops = FaceReader().crops(kind(LazyList(picture, range(150))), CropSizes())
    gc.disable()
    try:
        held = [sum(each() is not None for each in made) for _ in crops]
    finally:
        gc.enable()
    assert len(held) == 150 and max(held) <= most


def test_a_model_of_128_pixels_can_get_insightfaces_crop(faces, detector, aligner, tmp_path):
    theirs, sizes = Aligner(detector, template="insightface"), CropSizes((128,))
    crops = [face.image for face in FaceReader(theirs).read(faces / "mfr2/photos/0000", sizes)]
    usual = aligner.face(faces / "mfr2/photos/0000/000.jpg")
    assert np.abs(crops[0][:112, 8:120] - usual.astype(int)).mean() < 0.5
    assert FaceReader(aligner).read(folder_of(tmp_path / "in", crops * 8), sizes).holds_only_crops


@pytest.mark.parametrize("form", [str, lambda path: path.read_bytes(), read_image])
def test_a_recognizer_aligns_photos(faces, sface, aligner, monkeypatch, form):
    monkeypatch.setattr(sface, "aligner", aligner)
    paths = [faces / name for name in STRANGERS]
    expected = sface.verify(*map(aligner.face, paths)).similarity
    assert sface.verify(*map(form, paths)).similarity == pytest.approx(expected, abs=1e-5)
    assert expected < 0.3


def test_a_recognizer_never_scores_a_whole_photo(faces, sface, aligner, monkeypatch, tmp_path):
    frames = np.stack([framed(read_image(faces / name)) for name in STRANGERS])
    write_image(tmp_path / "frame.png", frames[0])
    for given in (frames, list(frames), [faces / STRANGERS[0]]):
        with pytest.raises(MSMLError, match="face detector"):
            sface.embed(given)
    with pytest.raises(MSMLError, match="face detector"):
        embed_inputs(sface, open_inputs(tmp_path / "frame.png"), skipped={})
    monkeypatch.setattr(sface, "aligner", aligner)
    first, second = sface.embed(frames)
    assert first @ second < 0.3
    monkeypatch.setattr(sface, "align", False)
    first, second = sface.embed(frames)
    assert first @ second > 0.5


@pytest.fixture
def model(models):
    return Recognizer.load(models / "edgeface_xs.onnx", device="cpu")


@pytest.fixture
def hub(detector, monkeypatch):
    """A fresh install that can download the detector."""
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_, **__: str(detector))


def small_photos(faces, folder, side, count=10):
    files = [min(person.iterdir()) for person in sorted((faces / "mfr2/photos").iterdir())[:count]]
    photos = [cv2.resize(read_image(f), (side, side), interpolation=cv2.INTER_AREA) for f in files]
    return sorted(folder_of(folder, photos).iterdir())


def crops_of(faces, name, count):
    inputs = open_inputs(faces / name)
    return [inputs.image(row) for row in range(0, len(inputs), len(inputs) // count)][:count]


@pytest.mark.parametrize("side", [112, 224])
@pytest.mark.parametrize(
    "embed",
    [
        lambda model, paths: model.embed(paths),
        lambda model, paths: model.embed(np.stack(list(map(read_image, paths)))),
        lambda model, paths: model.embed(path.read_bytes() for path in paths),
        lambda model, paths: embed_inputs(model, paths).embeddings,
        lambda model, paths: embed_inputs(model, paths[0].parent).embeddings,
    ],
)
def test_photos_of_a_crops_size_are_aligned(faces, model, aligner, hub, tmp_path, side, embed):
    paths = small_photos(faces, tmp_path / "in", side)
    expected = model.for_crops().embed(list(map(aligner.face, paths)))
    assert embed(model, paths) == pytest.approx(expected, abs=1e-4)


def test_a_gallery_aligns_them_too(faces, model, aligner, hub, tmp_path):
    paths = small_photos(faces, tmp_path / "in", 112)
    with Gallery(tmp_path / "people.db", model) as gallery:
        gallery.add("ann", [aligner.face(paths[2])], keep="all")
        assert gallery.identify(paths, threshold=0.5)[2].similarity > 0.9999


@pytest.mark.parametrize("name", ["open/fairface/fairface_0002.jpg", STRANGERS[1]])
def test_one_such_photo_beside_a_crop(faces, models, model, aligner, hub, tmp_path, capsys, name):
    photo = cv2.resize(read_image(faces / name), (112, 112), interpolation=cv2.INTER_AREA)
    paths = sorted(folder_of(tmp_path / "in", [aligner.face(photo), photo]).iterdir())
    assert model.verify(*paths).similarity > 0.9999
    verify.main([str(models / "edgeface_xs.onnx"), *map(str, paths), "--json"])
    assert json.loads(capsys.readouterr().out)["similarity"] > 0.9999
    verify.main([str(models / "edgeface_xs.onnx"), *map(str, paths), "--json", "--no-align"])
    assert json.loads(capsys.readouterr().out)["similarity"] < 0.95


@pytest.mark.parametrize("name", ["lfw", "rof/masks", "rof/sunglasses", "cfp/profile"])
def test_crops_stay_as_they_are_with_the_detector_or_without(faces, model, aligner, offline, name):
    crops = crops_of(faces, name, 12)
    expected = model.for_crops().embed(crops)
    for model.aligner in (Aligner(), aligner):
        assert model.embed(crops) == pytest.approx(expected, abs=1e-4)
    assert not offline or name == "cfp/profile"


def test_such_photos_do_not_pass_quietly_without_the_detector(
    faces, model, tmp_path, offline, caplog
):
    paths = small_photos(faces, tmp_path / "in", 112, count=27)
    with pytest.raises(MSMLError, match=r"model\.align = False.*face detector"):
        model.embed(paths)
    with pytest.raises(MSMLError, match=r"--no-align.*face detector"):
        embed_inputs(model, tmp_path / "in")
    for _ in range(2):
        model.embed(paths[:2])
    assert caplog.text.count("some may be photos") == len(offline) == 1


def test_crops_and_such_photos_may_be_mixed(faces, model, aligner, hub):
    files = sorted((faces / "open/london").iterdir())[:4]
    photos = [cv2.resize(read_image(f), (112, 112), interpolation=cv2.INTER_AREA) for f in files]
    crops = crops_of(faces, "cfp/frontal", 6)
    expected = model.for_crops().embed([*crops, *map(aligner.face, photos)])
    assert model.embed(crops + photos) == pytest.approx(expected, abs=1e-4)
