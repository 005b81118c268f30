import cv2
import numpy as np
import pytest

from msml.data.inputs import open_inputs
from msml.drawn_people import draw_face
from msml.errors import MSMLError
from msml.inference import FaceDetector
from msml.inference.photos.unaligned import warn_if_unaligned


@pytest.fixture(scope="module")
def warns(detector):
    model = FaceDetector(detector)
    return lambda count, image: warn_if_unaligned(count, image, "set", "Do this.", model)


@pytest.mark.parametrize(
    "name",
    ["lfw", "mfr2/masked", "mfr2/mfr2_dev.bin", "cfp/frontal", "cfp/profile", "groups", "varied"],
)
def test_aligned_sets_pass(faces, warns, name):
    inputs = open_inputs([faces / name])
    assert not warns(len(inputs), inputs.image)


@pytest.mark.parametrize("size", [64, 112, 512])
def test_drawn_faces_pass_at_any_size(warns, size):
    assert not warns(12, lambda index: draw_face(index, 0, size=size))


def test_small_square_photos_get_one_warning_with_the_way_out(faces, warns, caplog):
    inputs = open_inputs([faces / "mfr2/photos"])
    assert warns(len(inputs), inputs.image)
    [warning] = caplog.messages
    assert warning.startswith("set looks unaligned") and warning.endswith("Do this.")


@pytest.mark.parametrize(
    "change",
    [
        lambda face, _: np.roll(face, 20, axis=1),
        lambda face, _: face[22:-6, 14:-14],
        lambda face, index: np.pad(face, ((50, 50), (50, 50), (0, 0))) if index % 3 == 0 else face,
    ],
    ids=["shifted", "cut too tight", "a third are photos"],
)
def test_other_framings_are_noticed(faces, warns, change):
    inputs = open_inputs([faces / "mfr2/bare"])
    assert warns(24, lambda index: change(inputs.image(index), index))


@pytest.mark.parametrize(
    ("shape", "odd"), [((160, 160), False), ((250, 250), True), ((9, 8), True)]
)
def test_without_the_detector_the_size_tells(monkeypatch, shape, odd):
    def image(index):
        if index == 0:
            raise MSMLError("damaged")
        return cv2.resize(draw_face(0, 0), shape)

    monkeypatch.setattr(FaceDetector, "at_hand", lambda: None)
    assert warn_if_unaligned(2, image, "set") == odd
