"""Covers that follow a turned head."""

import cv2
import numpy as np
import pytest

import masks
from masks.worn import estimate_yaw
from msml.image_files import find_images
from msml.images import read_image

FACE = np.full((112, 112, 3), 150, np.uint8)


def how_often(kind, **options):
    occlude = masks.occluder(kind, **options)
    return np.mean([occlude(FACE, np.random.default_rng(seed))[1] for seed in range(40)], 0)


@pytest.mark.parametrize(
    ("kind", "hidden"),
    [("worn_mask", [3, 4]), ("sunglasses", [0, 1]), ("cap", []), ("hat", []), ("hood", [])],
)
def test_a_garment_hides_only_its_own_part_of_the_face(kind, hidden):
    often = how_often(kind, yaw=0)
    for point in (0, 1, 3, 4):
        x, y = masks.TEMPLATE[point].round().astype(int)
        assert often[y, x] > 0.9 if point in hidden else often[y, x] < 0.1
    assert (often[10, 56] > 0.8) == (not hidden)


@pytest.mark.parametrize(("kind", "row"), [("worn_mask", 85), ("sunglasses", 58)])
def test_the_far_side_of_a_garment_goes_out_of_sight(kind, row):
    front, right, left = (how_often(kind, yaw=yaw)[row] > 0.5 for yaw in (0, 60, -60))
    assert front[83] and not right[83] and left[83] == (kind == "worn_mask")
    assert front[28] and not left[28]


def test_worn_is_mostly_masks_and_sunglasses_and_some_have_a_cap():
    occlude = masks.occluder("worn")
    covers = np.array([occlude(FACE, np.random.default_rng(seed))[1] for seed in range(200)])
    masked, shaded, capped = covers[:, 92, 56], covers[:, 53, 38], covers[:, 10, 56]
    assert (masked | shaded).mean() > 0.8 and (masked & capped).any() and (shaded & capped).any()


def test_the_estimated_turn_agrees_with_a_detectors_points(faces, detector):
    network = cv2.FaceDetectorYN.create(str(detector), "", (160, 160), 0.6)
    agreed = []
    for file in find_images(faces / "cfp/profile")[:40]:
        face = read_image(file)
        _, rows = network.detect(np.pad(face[..., ::-1], [(24, 24), (24, 24), (0, 0)]))
        if rows is not None:
            columns = rows[0, 4:14:2]
            agreed.append(estimate_yaw(face) * np.sign(columns[2] - columns.mean()) > 15)
    frontal = [estimate_yaw(read_image(file)) for file in find_images(faces / "cfp/gallery")[:40]]
    assert len(agreed) > 30 and np.mean(agreed) > 0.8 and np.median(np.abs(frontal)) < 12
