import cv2
import numpy as np
import pytest
from PIL import Image

import masks

BLUE = np.full((112, 112, 3), (0, 0, 200), np.uint8)


def paste(folder, count=10):
    occlude, rng = masks.occluder("cutouts", folder=folder), np.random.default_rng(0)
    return [occlude(BLUE, rng) for _ in range(count)]


def typical_colour(image, covered):
    return tuple(np.median(image[covered], axis=0))


def test_transparent_pixels_never_show_even_at_the_edge(tmp_path):
    picture = np.full((600, 600, 4), (0, 255, 0, 0), np.uint8)
    cv2.circle(picture, (150, 150), 140, (250, 0, 0, 255), -1)
    Image.fromarray(picture).save(tmp_path / "ball.png")
    results = paste(tmp_path)
    for image, covered in results:
        assert typical_colour(image, covered) == (250, 0, 0)
        assert not image[..., 1].any()
        assert 0.1 < covered.mean() < 0.65
    assert len({covered.sum() for _, covered in results}) == len(results)


def test_half_transparent_pixels_are_blended(tmp_path):
    Image.new("RGBA", (40, 40), (200, 0, 0, 128)).save(tmp_path / "film.png")
    assert typical_colour(*paste(tmp_path)[0]) == pytest.approx((100, 0, 100), abs=1)


def test_sub_folders_palettes_and_16_bits_are_read_and_stray_files_are_not(tmp_path):
    (tmp_path / "数据").mkdir()
    indexed = Image.new("P", (20, 20), 1)
    indexed.putpalette([0, 0, 0, 10, 220, 30])
    indexed.save(tmp_path / "数据/café.PNG", transparency=0)
    cv2.imwrite(str(tmp_path / "deep.png"), np.full((9, 9, 4), (0, 0, 32896, 65535), np.uint16))
    Image.new("RGB", (20, 20), "white").save(tmp_path / "photo.png")
    Image.new("RGBA", (20, 20)).save(tmp_path / "empty.png")
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "._deep.png").write_bytes(b"resource fork")
    assert {typical_colour(*each) for each in paste(tmp_path)} == {(10, 220, 30), (128, 0, 0)}


def test_unusable_folders_are_named(tmp_path):
    with pytest.raises(ValueError, match="absent' is not one"):
        paste(tmp_path / "absent")
    Image.new("RGB", (20, 20)).save(tmp_path / "photo.png")
    with pytest.raises(ValueError, match=r"No cut-outs in .* alpha channel"):
        paste(tmp_path)
    (tmp_path / "broken.png").touch()
    with pytest.raises(ValueError, match=r"broken\.png is damaged"):
        paste(tmp_path)
