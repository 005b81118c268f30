"""Our decoding of YuNet's maps, against OpenCV's."""

import cv2
import numpy as np
import pytest

from msml.image_files import find_images
from msml.images import read_image, resize
from msml.inference.photos.yunet import LOWEST_SCORE, View, YuNet


@pytest.fixture
def group(faces):
    """Faces of three sizes, on sides that no stride divides."""
    photo = np.full((333, 605, 3), 120, np.uint8)
    files = find_images(faces / "mfr2/photos")[::40]
    for file, left, side in zip(files, (0, 70, 250), (60, 160, 320), strict=False):
        photo[5 : 5 + side, left : left + side] = resize(read_image(file), side)
    return photo


def test_both_give_the_same_rows(detector, group, monkeypatch):
    network = YuNet(detector)
    opencv = cv2.FaceDetectorYN.create(str(detector), "", group.shape[1::-1], LOWEST_SCORE)

    def ours(pixels, threads=1):
        monkeypatch.setattr(cv2, "getNumThreads", lambda: threads)
        faces = network.scan(View(pixels, np.eye(3)))
        return [[*face.box, *face.points.ravel(), face.score] for face in faces]

    theirs = opencv.detect(group[..., ::-1].copy())[1]
    assert len(theirs) >= 3
    np.testing.assert_allclose(ours(group), theirs, atol=2e-3)
    np.testing.assert_array_equal(ours(group, 2), ours(group))
    assert ours(0 * group) == [] and opencv.detect(0 * group)[1] is None
