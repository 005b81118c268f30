"""Which faces are too poor to judge, and why."""

import cv2
import numpy as np
import pytest

from msml import Recognizer
from msml.images import read_image
from msml.inference.quality import NO_FACE, QualityGauge

RNG = np.random.default_rng(0)
SPOILERS = [
    ("blurred", lambda face: cv2.GaussianBlur(face, (0, 0), 4)),
    ("blurred", lambda face: cv2.blur(face, (25, 1))),
    ("small", lambda face: cv2.resize(cv2.resize(face, (10, 10), interpolation=3), (112, 112))),
    ("noisy", lambda face: (face + RNG.normal(0, 80, face.shape)).clip(0, 255).astype(np.uint8)),
    ("dark", lambda face: face // 20),
    ("overexposed", lambda face: cv2.convertScaleAbs(face, alpha=5, beta=60)),
    ("blocky", lambda face: face[::8, ::8].repeat(8, 0).repeat(8, 1)),
]


def by_pixels_alone(images):
    """For a model that puts everything in one place, and so is not asked."""
    gauge = QualityGauge(lambda faces: np.ones((len(faces), 1)))
    return gauge.rate(images, np.ones((len(images), 1)))


@pytest.mark.parametrize(("fault", "spoil"), SPOILERS)
def test_each_kind_of_poor_picture_is_too_poor_and_named(faces, fault, spoil):
    files = sorted(faces.glob("rof/gallery/*/*"))[::6]
    quality, faults = by_pixels_alone([spoil(read_image(file)) for file in files])
    assert np.mean((quality < 0.25) & [fault in each for each in faults]) > 0.8


def test_good_faces_of_every_group_and_real_covers_are_not(faces):
    for folder in (*(faces / "groups").iterdir(), faces / "rof/masks", faces / "mfr2/masked"):
        quality, _ = by_pixels_alone([read_image(file) for file in folder.rglob("*.jpg")])
        assert (quality < 0.25).mean() <= 0.01, folder


def test_the_model_tells_a_sharp_picture_of_no_face_and_nothing_poor_is_the_same(faces, models):
    model = Recognizer.load(models / "mobilefacenet.onnx", model_input="imagenet")
    things = [cv2.resize(read_image(file), (112, 112)) for file in (faces / "cutouts").iterdir()]
    assert (by_pixels_alone(things)[0] >= 0.25).mean() > 0.5
    result = model.compare(things, things, threshold=0.35)
    assert np.mean([NO_FACE in (reason or "") for reason in result.reasons[0]]) > 0.6
    assert (result.similarity > 0.35).mean() > 0.8 and result.same.mean() < 0.05
    face = read_image(min(faces.glob("rof/gallery/*/*")))
    verdict = model.verify(face, cv2.GaussianBlur(face, (0, 0), 6), threshold=-1)
    assert (verdict.same, verdict.too_poor_each) == (False, (False, True))


def test_heavy_compression_counts_as_poor_and_a_slight_blur_is_still_judged(faces):
    bare = [read_image(file) for file in sorted(faces.glob("rof/gallery/*/*"))[::3]]
    compressed = [cv2.imdecode(cv2.imencode(".jpg", face, [1, 5])[1], 1) for face in bare]
    assert np.median(by_pixels_alone(compressed)[0]) < 0.55
    blurred = by_pixels_alone([cv2.GaussianBlur(face, (0, 0), 2) for face in bare])[0]
    assert (blurred < 0.25).mean() < 0.15
