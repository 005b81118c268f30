import csv
import shutil
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest

from msml.errors import MSMLError
from msml.image_files import find_images
from msml.images import read_image
from msml.inference import Aligner, FaceDetector, NoFaceError
from msml.inference.photos import yunet
from msml.inference.photos.yunet import close_view, whole_view


@pytest.fixture(scope="module")
def model(detector):
    return FaceDetector(detector)


@pytest.fixture(scope="module")
def photos(faces):
    return [read_image(file) for file in find_images(faces / "mfr2/photos")[::11]]


def test_the_detector_agrees_with_known_landmarks(faces, model):
    with (faces / "mfr2/landmarks.csv").open() as file:
        rows = list(csv.reader(file))[1::20]
    for scale in (1, 10):
        misses = []
        for name, *numbers in rows:
            photo = cv2.resize(read_image(faces / "mfr2/photos" / name), None, fx=scale, fy=scale)
            misses.append(np.abs(model.find(photo)[0].ravel() / scale - np.array(numbers, float)))
        assert np.median(np.mean(misses, 1)) < 6  # Of 160 pixels. Under a mask, both are guesses.


def test_boxes_scores_and_points_are_opencvs(model, detector, photos):
    group = np.hstack(photos[1:4])
    judge = cv2.FaceDetectorYN.create(str(detector), "", (480, 160), 0.6)
    expected = sorted(judge.detect(group[..., ::-1].copy())[1], key=lambda row: -row[2] * row[3])
    found = [[*face.box, *face.points.ravel(), face.score] for face in model.detect(group)]
    assert len(found) == 3
    np.testing.assert_allclose(found, expected, atol=1e-3)


@pytest.mark.parametrize("quarters", [1, 2, 3])
def test_a_turned_photo_gives_the_upright_crop(model, photos, quarters):
    aligner, right = Aligner(model), 0
    for photo in photos:
        wide = np.pad(photo, ((0, 0), (32, 0), (0, 0)))
        [upright], [turned] = aligner.faces(wide), aligner.faces(np.rot90(wide, -quarters))
        assert upright.turned == 0
        if turned.turned == 90 * quarters:
            right += np.abs(upright.image - turned.image.astype(int)).mean() < 2
    assert right >= len(photos) - (2 if quarters == 2 else 1)


def test_a_small_masked_portrait_in_12_megapixels_is_found(model, photos):
    frame = np.full((3000, 4000, 3), 120, np.uint8)
    frame[1900:2010, 1950:2060] = cv2.resize(photos[0], (110, 110), interpolation=cv2.INTER_AREA)
    [points] = model.find(frame)
    assert np.abs((points - (1950, 1900)) * 160 / 110 - model.find(photos[0])[0]).mean() < 12


@pytest.fixture(scope="module")
def crowd(faces):
    """12 megapixels with 24 faces from 40 to 400 pixels wide, every other one masked."""
    kinds = [find_images(faces / f"mfr2/{kind}") for kind in ("masked", "bare")]
    photo, places = np.full((3000, 4000, 3), 120, np.uint8), []
    for n, width in enumerate(np.geomspace(40, 400, 24)):
        side = round(width * 112 / 84)  # A face is about 84 pixels wide in its crop.
        left, top = n % 6 * 660 + 50, n // 6 * 740 + 50
        crop = cv2.resize(read_image(kinds[n % 2][2 * n]), (side, side), None, 0, 0, cv2.INTER_AREA)
        photo[top : top + side, left : left + side] = crop
        places.append((left + side / 2, top + side / 2, width))
    return photo, np.array(places)


@pytest.mark.parametrize("smallest", [None, 150])
def test_faces_of_all_sizes_are_found_once(detector, crowd, smallest):
    photo, places = crowd
    centres = np.array([face.centre for face in FaceDetector(detector, smallest).detect(photo)])
    hits = np.linalg.norm(places[:, None, :2] - centres, axis=2) < places[:, 2:] / 2
    assert (hits.sum(axis=0) == 1).all() and hits.sum(axis=1).max() == 1
    found, widths = hits.any(axis=1), places[:, 2]
    assert (~found[widths >= (smallest or 0)]).sum() <= (1 if smallest else 2)
    assert not found[widths < 0.7 * (smallest or 0)].any()


def test_the_score_is_a_setting(model, detector, photos):
    group = np.hstack(photos[:4])
    scores = sorted(face.score for face in model.detect(group))
    strict = Aligner(detector, "all", detector_score=(scores[1] + scores[2]) / 2)
    assert sorted(face.score for face in strict.faces(group)) == scores[2:]


def test_a_portrait_is_not_searched_to_the_last_pixel(detector, photos, monkeypatch):
    sides, scan = [], yunet.YuNet.scan

    def noting(self, view, **options):
        sides.append(max(view.pixels.shape))
        return scan(self, view, **options)

    monkeypatch.setattr(yunet.YuNet, "scan", noting)
    Aligner(detector).face(np.pad(cv2.resize(photos[1], (900, 900)), ((0, 300), (0, 900), (0, 0))))
    assert max(sides) == 640


@pytest.mark.parametrize("side", [40, 60])
def test_a_tight_box_is_enough(model, faces, side):
    for file in find_images(faces / "mfr2/photos")[::5]:
        photo = read_image(file)
        [face] = model.detect(photo)
        left, top, width, height = np.maximum(face.box, 0).astype(int)
        box, zoom = photo[top : top + height, left : left + width], side / height
        assert model.detect(cv2.resize(box, None, None, zoom, zoom, cv2.INTER_AREA)), file


@pytest.mark.parametrize("shape", [(1, 1), (20, 900), (200, 300)])
def test_no_face_is_an_error_of_its_own(model, shape):
    blank = np.full((*shape, 3), 90, np.uint8)
    assert model.detect(blank) == [] and model.find(blank).shape == (0, 5, 2)
    with pytest.raises(NoFaceError, match="wall"):
        Aligner(model).faces(blank, "wall")


def test_many_photos_come_in_order_with_their_errors(model, photos, tmp_path):
    aligner = Aligner(model)
    first, blank, missing, last = aligner.each(
        [photos[0], photos[0] * 0, tmp_path / "gone.jpg", photos[1]]
    )
    assert (type(blank), type(missing)) == (NoFaceError, MSMLError)
    for [face], photo in ((first, photos[0]), (last, photos[1])):
        np.testing.assert_array_equal(face.image, aligner.face(photo))


def test_threads_can_share_a_detector(model, photos):
    sized = [cv2.resize(photo, (128 + 8 * n, 160)) for n, photo in enumerate(photos[:12])]
    expected = [model.find(photo) for photo in sized] * 3
    with ThreadPoolExecutor(6) as pool:
        for found, points in zip(pool.map(model.find, sized * 3), expected, strict=True):
            np.testing.assert_allclose(found, points, atol=1e-3)


def test_views_know_the_way_back_to_the_photo():
    rows, columns = np.mgrid[:601, :903]
    spot = (255 * np.exp(-((columns - 700.3) ** 2 + (rows - 91.6) ** 2) / 500)).astype(np.uint8)
    views = [whole_view(spot, 200), whole_view(spot, 999)]
    views += [close_view(spot, np.array([720.0, 60]), reach, 160) for reach in (200, 700)]
    views += [tile for tile in views[1].tiles(600) if tile.pixels.max() > 250]
    for view in (view.turned(quarters) for view in views for quarters in range(4)):
        moments = cv2.moments(view.pixels)
        centre = np.array([moments["m10"], moments["m01"]]) / moments["m00"]
        np.testing.assert_allclose(view.in_photo(centre), (700.3, 91.6), atol=0.2)


@pytest.fixture
def downloads(tmp_path, monkeypatch):
    """Empty caches, and a hub that hands out the files put in this list."""
    files = []

    def download(repository, file, revision, **_):
        assert (repository, revision[:7]) == ("opencv/face_detection_yunet", "3cc26e7")
        if not files:
            raise OSError("offline")
        return files.pop()

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    return files


@pytest.mark.parametrize(
    "folder",
    [
        "msml",
        "hub/models--opencv--face_detection_yunet/snapshots/3cc26e7f1014a5ee5d74a42acee58bafc9d0a310",
    ],
)
def test_a_cached_detector_serves_offline(downloads, tmp_path, detector, folder):
    assert Aligner().detector_at_hand() is None
    (tmp_path / folder).mkdir(parents=True)
    copy = shutil.copy(detector, tmp_path / folder / "face_detection_yunet_2023mar.onnx")
    assert yunet.fetch_model() == copy and Aligner().detector_at_hand() is not None


def test_the_detector_is_downloaded_only_when_needed_and_checked(downloads, tmp_path, detector):
    (tmp_path / "other").write_text("other")
    downloads += [tmp_path / "other", detector]
    assert Aligner().detector_at_hand() is None
    assert yunet.fetch_model() == detector
    for cause in ("SHA-256", "offline"):
        with pytest.raises(MSMLError, match=f"(?s)(?=.*{cause}).*--detector FILE"):
            FaceDetector()


@pytest.mark.parametrize("content", [b"", b"no network"])
def test_another_file_is_no_detector(tmp_path, content):
    (tmp_path / "a.onnx").write_bytes(content)
    with pytest.raises(MSMLError, match=r"a\.onnx is no YuNet"):
        FaceDetector(tmp_path / "a.onnx")


def test_a_recogniser_is_refused_as_the_detector_in_one_line(models, capfd):
    with pytest.raises(MSMLError, match=r"sface\.onnx is no YuNet"):
        FaceDetector(models / "sface.onnx")
    assert capfd.readouterr().err == ""
