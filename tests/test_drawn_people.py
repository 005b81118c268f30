import cv2
import numpy as np
import pytest

from masks import TEMPLATE
from msml.drawn_people import draw_face


def test_each_argument_changes_the_picture_and_nothing_else_does():
    first = draw_face(3, 4, seed=5)
    for other in (draw_face(4, 4, seed=5), draw_face(3, 5, seed=5), draw_face(3, 4, seed=6)):
        assert cv2.absdiff(first, other).mean() > 5
    assert np.array_equal(draw_face(3, 4, seed=5), first)


@pytest.mark.parametrize("size", [56, 128, 300])
def test_any_size_shows_the_same_photo(size):
    face = draw_face(1, 2, size=size)
    assert (face.shape, face.dtype) == ((size, size, 3), np.uint8)
    small, expected = (
        cv2.resize(image, (28, 28), interpolation=cv2.INTER_AREA)
        for image in (face, draw_face(1, 2))
    )
    assert cv2.absdiff(small, expected).mean() < 3


def test_the_average_face_is_rgb_with_its_pupils_on_the_template():
    average = np.mean([draw_face(person, 0) for person in range(150)], axis=0)
    red, green, blue = average[62, 56]
    assert red > green > blue
    for x, y in TEMPLATE[:2].round().astype(int):
        around = average[y - 8 : y + 9, x - 8 : x + 9, 0]
        assert np.abs(np.argwhere(around == around.min()) - 8).max() <= 3


@pytest.mark.parametrize("part", [np.s_[8:36], np.s_[36:66], np.s_[66:108]])
def test_brow_eyes_and_mouth_each_tell_people_apart(part):
    gallery, probes = (
        np.array([draw_face(person, photo)[part, 26:86].ravel() for person in range(40)], float)
        for photo in (0, 1)
    )
    found = np.mean(np.corrcoef(probes, gallery)[:40, 40:].argmax(axis=1) == np.arange(40))
    assert 0.15 < found < 0.95  # Far above chance, yet raw pixels are not enough.
