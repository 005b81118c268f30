"""What each kind draws, and where."""

import cv2
import numpy as np
import pytest

import masks
from masks.cutouts import paste_patch, paste_textured

GREY = np.full((112, 112, 3), 128, np.uint8)


def coverage(occlude, count, face=GREY):
    rng = np.random.default_rng(0)
    return np.array([occlude(face, rng)[1] for _ in range(count)])


@pytest.mark.parametrize(
    ("kind", "least", "most"), [("rectangle", 0.02, 0.35), ("ellipse", 0.2, 0.4)]
)
def test_shapes_span_their_published_shares(kind, least, most):
    shares = coverage(masks.occluder(kind), 500).mean(axis=(1, 2))
    assert least <= shares.min() < least + 0.03
    assert most - 0.03 < shares.max() <= most


@pytest.mark.parametrize(("height", "width"), [(112, 112), (56, 56), (150, 260)])
@pytest.mark.parametrize("kind", ["glasses", "scarf", "surgical_mask"])
def test_worn_things_follow_the_template(kind, height, width):
    rate = coverage(masks.occluder(kind), 60, np.zeros((height, width), np.uint8)).mean(axis=0)
    x, y = (masks.TEMPLATE * (width, height) / 112).astype(int).T
    eyes, nose, mouth = np.split(rate[y, x], [2, 3])
    if kind == "glasses":  # Dark lenses hide the eyes, and clear ones do not.
        assert (eyes > 0.3).all() and (eyes < 0.85).all()
        assert not nose.any() and not mouth.any()
    else:
        assert not eyes.any()
        assert mouth.min() > 0.9
        assert nose > (0.9 if kind == "surgical_mask" else 0.15)


@pytest.mark.parametrize("kind", ["hand", "object", "polygon"])
def test_loose_things_reach_the_whole_face(kind):
    covered = coverage(masks.occluder(kind), 80)
    x, y = masks.TEMPLATE.astype(int).T
    rate = covered.mean(axis=0)[y, x]
    assert rate.min() > 0.1 and rate.max() < 0.9
    assert covered.any(axis=(1, 2)).all()


@pytest.mark.parametrize(("share", "side"), [(0, 0), (0.1, 35), (0.25, 56), (0.9, 106), (1, 112)])
def test_a_block_is_a_whole_square(share, side):
    for covered in coverage(masks.occluder("block", share=share), 20):
        assert covered.sum() == side * side
        assert covered.any(axis=0).sum() == covered.any(axis=1).sum() == side


def test_a_block_reaches_every_corner():
    covered = coverage(masks.occluder("block", share=0.25), 400, np.zeros((8, 8), np.uint8))
    assert covered.any(axis=0).all()


@pytest.mark.parametrize("shape", [(20, 100), (100, 20)])
def test_a_block_keeps_its_share_on_a_narrow_image(shape):
    assert coverage(masks.occluder("block", share=0.6), 5, np.zeros(shape, np.uint8)).mean() == 0.6


@pytest.mark.parametrize(
    ("fill", "values"), [("black", {0}), ("white", {255}), ("noise", set(range(256)))]
)
def test_block_fills(fill, values):
    image, covered = masks.occluder("block", fill=fill)(GREY, np.random.default_rng(0))
    assert set(image[covered].ravel().tolist()) == values


def test_a_mix_follows_its_weights():
    whole = masks.occluder("block", share=1)
    mix = masks.occluder("mix", weights={"scarf": 0, "none": 3, whole: 1, "hand": 0})
    shares = coverage(mix, 2000, np.zeros((16, 16), np.uint8)).mean(axis=(1, 2))
    assert set(shares) == {0, 1}
    assert shares.mean() == pytest.approx(0.25, abs=0.03)


def test_the_default_mix_is_the_published_one():
    even = ["rectangle", "ellipse", "polygon", "glasses", "scarf", "object", "none"]
    published = masks.occluder("mix", weights={"surgical_mask": 7, **dict.fromkeys(even, 4)})
    assert np.array_equal(coverage(masks.occluder("mix"), 100), coverage(published, 100))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("scarves", {}, "'scarves'.*rectangle.*scarf"),
        ("rendered", {}, "mask_out.rec"),
        ("scarf", {"share": 0.2}, "no option 'share'. It takes none"),
        ("block", {"size": 3}, "no option 'size'.*share, fill"),
        ("block", {"share": 40}, "0 to 1, got 40"),
        ("block", {"share": float("nan")}, "0 to 1"),
        ("block", {"share": "half"}, "0 to 1"),
        ("block", {"fill": "red"}, "black, white, noise"),
        ("cutouts", {}, "needs the option 'folder'"),
        ("cutouts", {"folder": None}, "need a folder"),
        ("mix", {"weights": ["scarf"]}, "must map kinds"),
        ("mix", {"weights": {"scarf": 0}}, "above 0"),
        ("mix", {"weights": {"scarf": -1, "hand": 2}}, "'scarf' must be 0 or more"),
        ("mix", {"weights": {"wig": 1}}, "Unknown occluder 'wig'"),
        ("cap", {"yaw": 120}, "-90 to 90"),
    ],
)
def test_mistakes_name_the_way_out(name, options, message):
    with pytest.raises(ValueError, match=message):
        masks.occluder(name, **options)


@pytest.mark.parametrize(
    ("source", "expected"),
    [(np.full((30, 200, 3), (9, 80, 200), np.uint8), (9, 80, 200)), (GREY[..., :1] // 2, 64)],
)
def test_a_patch_holds_only_the_source(source, expected):
    for seed in range(20):
        image, covered = paste_patch(GREY, source, np.random.default_rng(seed))
        assert (image[covered] == expected).all()
        assert 0.02 < covered.mean() < 0.4


def test_patches_are_turned():
    left_to_right = np.tile(np.arange(112, dtype=np.uint8) * 2, (112, 1))
    directions = set()
    for seed in range(30):
        image, covered = paste_patch(GREY[..., 0], left_to_right, np.random.default_rng(seed))
        interior = cv2.erode(covered.astype(np.uint8), None) > 0
        directions.add(tuple(g[interior].mean() > 0 for g in np.gradient(image.astype(float))))
    assert len(directions) == 4


def test_a_textured_drawing_takes_its_grain_from_the_source_and_not_its_shape():
    grainy = np.random.default_rng(0).integers(0, 256, (112, 112), np.uint8)
    for seed in range(20):
        (flat, outline), (rough, same_outline) = (
            paste_textured(GREY[..., 0], source, np.random.default_rng(seed))
            for source in (np.full_like(grainy, 128), grainy)
        )
        assert np.array_equal(outline, same_outline)
        assert (rough.astype(int) - flat)[outline].std() > 4
