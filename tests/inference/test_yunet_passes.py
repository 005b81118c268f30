"""Our decoding of YuNet's maps, against OpenCV's."""

import numpy as np
import pytest

from msml.image_files import find_images
from msml.images import read_image, resize
from msml.inference.photos.yunet import OnnxRuntimePass, OpenCvPass


@pytest.fixture
def group(faces):
    """Faces of three sizes, on sides that no stride divides."""
    photo = np.full((333, 605, 3), 120, np.uint8)
    files = find_images(faces / "mfr2/photos")[::40]
    for file, left, side in zip(files, (0, 70, 250), (60, 160, 320), strict=False):
        photo[5 : 5 + side, left : left + side] = resize(read_image(file), side)
    return photo


def test_both_give_the_same_rows(detector, group):
    ours, theirs = (kind(detector.read_bytes()) for kind in (OnnxRuntimePass, OpenCvPass))
    pixels = group
    assert len(theirs(pixels)) >= 3
    np.testing.assert_allclose(ours(pixels), theirs(pixels), atol=2e-3)
    np.testing.assert_array_equal(OnnxRuntimePass(detector.read_bytes(), 2)(pixels), ours(pixels))
    assert ours(0 * pixels).shape == theirs(0 * pixels).shape == (0, 15)
