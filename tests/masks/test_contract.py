"""What every kind promises."""

import pickle
import subprocess
import sys

import cv2
import numpy as np
import pytest
from PIL import Image

import masks
from masks.cutouts import paste_patch, paste_textured

SHAPES = [(112, 112, 3), (128, 128), (56, 56, 1), (60, 300, 3), (400, 90), (3, 2, 3), (1, 1)]
SHAPES += [(1, 9, 1), (9, 1, 3), (4, 1, 1), (1, 4, 3), (3, 3)]


FROM_PHOTOS = {"patch": paste_patch, "textured": paste_textured}


def random_face(shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


@pytest.fixture(params=[*masks.KINDS, *FROM_PHOTOS])
def kind(request):
    return request.param


@pytest.fixture
def occlude(kind, tmp_path):
    if kind == "cutouts":
        Image.new("RGBA", (30, 50), (200, 30, 90, 255)).save(tmp_path / "card.png")
        return masks.occluder(kind, folder=tmp_path)
    if kind in FROM_PHOTOS:
        return lambda face, rng: FROM_PHOTOS[kind](face, random_face((70, 90, 3), seed=9), rng)
    return masks.occluder(kind)


def test_only_covered_pixels_change_at_any_size(occlude):
    for shape in SHAPES:
        face = random_face(shape)
        for seed in range(12):
            image, covered = occlude(face, np.random.default_rng(seed))
            assert (image.shape, image.dtype) == (shape, np.uint8)
            assert (covered.shape, covered.dtype) == (shape[:2], bool)
            assert np.array_equal(image[~covered], face[~covered])
            assert not np.shares_memory(image, face)
            assert np.array_equal(face, random_face(shape))


@pytest.mark.parametrize("shape", [(112, 112, 3), (40, 90), (64, 64, 1), (9, 1, 3), (1, 9, 1)])
def test_the_mask_is_exactly_where_the_face_no_longer_shows_in_full(occlude, shape):
    for seed in range(12):
        on_black, covered = occlude(np.zeros(shape, np.uint8), np.random.default_rng(seed))
        on_white, _ = occlude(np.full(shape, 255, np.uint8), np.random.default_rng(seed))
        showing = np.atleast_3d(on_white.astype(int) - on_black).min(axis=2)
        assert np.array_equal(covered, showing < 255)


def test_grey_faces_get_the_grey_of_the_colour_result(kind, occlude):
    # Blending with a photo hides which of a drawing's colours were clipped.
    measure = np.median if kind == "textured" else np.max
    for seed in range(6):
        colour, covered = occlude(np.full((96, 96, 3), 90, np.uint8), np.random.default_rng(seed))
        grey, grey_covered = occlude(np.full((96, 96), 90, np.uint8), np.random.default_rng(seed))
        unclipped = colour.max(axis=2) < 255
        difference = cv2.absdiff(cv2.cvtColor(colour, cv2.COLOR_RGB2GRAY), grey)
        assert measure(difference[unclipped & (covered | (kind != "textured"))]) <= 2
        assert np.array_equal(covered, grey_covered)


def test_mirrored_read_only_views_work(occlude):
    view = random_face((112, 112, 3))[:, ::-1, ::-1]
    view.setflags(write=False)
    for face in (view, np.asfortranarray(view)):
        image, _ = occlude(face, np.random.default_rng(1))
        assert np.array_equal(image, occlude(view.copy(), np.random.default_rng(1))[0])


def test_a_pickled_copy_repeats_a_seed_and_seeds_differ(kind, occlude):
    face = random_face((112, 112, 3))
    copy = occlude if kind in FROM_PHOTOS else pickle.loads(pickle.dumps(occlude))
    first, second = (
        [each(face, np.random.default_rng(seed))[0].tobytes() for seed in range(6)]
        for each in (occlude, copy)
    )
    assert first == second
    assert len(set(first)) == 1 if kind == "none" else len(set(first)) >= 4


def test_bad_faces_are_refused(occlude):
    shapes = [(8, 8, 4), (8,), (0, 8, 3), (2, 8, 8, 3)]
    for face in [None, np.zeros((8, 8, 3)), *(np.zeros(shape, np.uint8) for shape in shapes)]:
        with pytest.raises(ValueError, match=r"uint8 array of shape \(H, W, 3\)"):
            occlude(face, np.random.default_rng(0))


def test_another_process_in_another_order_draws_the_same_without_torch_or_msml(pytestconfig):
    script = """
import pickle, sys, numpy as np, masks
face, mix = np.zeros((112, 112, 3), np.uint8), masks.occluder("mix")
images = [mix(face, np.random.default_rng(seed))[0] for seed in reversed(range(40))]
assert not {"torch", "msml"} & set(sys.modules)
pickle.dump(images[::-1], sys.stdout.buffer)
"""
    output = subprocess.check_output([sys.executable, "-c", script], cwd=pytestconfig.rootpath)
    face, mix = np.zeros((112, 112, 3), np.uint8), masks.occluder("mix")
    here = [mix(face, np.random.default_rng(seed))[0] for seed in range(40)]
    assert np.array_equal(pickle.loads(output), here)
