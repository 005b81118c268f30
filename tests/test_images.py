import struct
import tracemalloc
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from msml import images
from msml.errors import MSMLError
from tests.data.builders import decode, encode, jpeg, noise, write_files


@pytest.mark.parametrize("direct_rgb", [True, False])
@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"subsampling": 0}])
def test_jpegs_decode_as_in_pillow(options, direct_rgb, monkeypatch):
    if not direct_rgb:
        monkeypatch.setattr(images, "_IMREAD_RGB", None)
    data = encode(noise(0, 30, 50), **options)
    for form in (data, memoryview(data), np.frombuffer(data, np.uint8), data + b"\0\0"):
        np.testing.assert_array_equal(images.decode_image(form), decode(data))


@pytest.mark.parametrize("ending", [b"", b"\xff\xd9"])
def test_half_a_jpeg_is_an_error(ending):
    data = encode(noise(0, 112, 112))
    with pytest.raises(MSMLError, match="cut short"):
        images.decode_image(data[: len(data) // 2] + ending)


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_blocks": 1}])
def test_a_picture_that_really_ends_in_grey_is_sound(options):
    pixels = noise(0, 64, 64)
    pixels[32:] = 128
    assert (images.decode_image(encode(pixels, **options))[-1] == 128).all()


@pytest.mark.parametrize("side", [5_000, 60_000])
def test_a_huge_declared_size_is_refused_before_allocating(side):
    data = bytearray(jpeg(0))
    struct.pack_into(">HH", data, data.index(b"\xff\xc0") + 5, side, side)
    tracemalloc.start()
    with pytest.raises(MSMLError, match="limit of 16,777,216 pixels"):
        images.decode_image(data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6


def test_exif_orientation_6_is_turned_upright(tmp_path):
    upright = np.zeros((48, 32, 3), np.uint8)
    upright[:16, :16] = 255
    exif = Image.Exif()
    exif[0x0112] = 6
    path = write_files(tmp_path, {"a.jpg": encode(np.rot90(upright).copy(), exif=exif)}) / "a.jpg"
    with Image.open(path) as opened:
        from_pillow = images.as_rgb(opened)
    for image in (images.read_image(path), images.decode_image(path.read_bytes()), from_pillow):
        np.testing.assert_allclose(image, upright, atol=3)


@pytest.mark.parametrize(
    ("mode", "colour", "kind", "expected"),
    [
        ("L", 90, "JPEG", (90, 90, 90)),
        ("RGB", (255, 0, 0), "JPEG", (254, 0, 0)),
        ("CMYK", (0, 255, 255, 0), "JPEG", (255, 0, 0)),
        ("RGBA", (10, 20, 30, 255), "PNG", (10, 20, 30)),
        ("LA", (70, 255), "PNG", (70, 70, 70)),
        ("P", (10, 20, 30), "PNG", (10, 20, 30)),
        ("I;16", 32_896, "PNG", (128, 128, 128)),
    ],
)
def test_every_mode_gives_three_8_bit_channels(tmp_path, mode, colour, kind, expected):
    (tmp_path / "a").write_bytes(encode(Image.new(mode, (8, 6), colour), kind))
    image = images.read_image(tmp_path / "a")
    assert (image.shape, image.dtype) == ((6, 8, 3), np.uint8)
    assert (image == expected).all()


def test_paths_beyond_ascii_are_written_and_read(tmp_path):
    path = tmp_path / "数据" / "café.png"
    images.write_image(path, noise(0))
    np.testing.assert_array_equal(decode(path.read_bytes()), noise(0))
    np.testing.assert_array_equal(images.read_image(str(path)), noise(0))


def test_encoded_red_stays_red():
    red = np.full((16, 16, 3), (255, 0, 0), np.uint8)
    np.testing.assert_allclose(decode(images.encode_jpeg(red)), red, atol=2)


@pytest.mark.parametrize("content", [None, b"", b"some text"])
def test_an_unreadable_file_is_named(tmp_path, content):
    if content is not None:
        (tmp_path / "café.jpg").write_bytes(content)
    with pytest.raises(MSMLError, match=r"café\.jpg"):
        images.read_image(tmp_path / "café.jpg")


def test_arrays_become_rgb():
    rgb = noise(0)
    np.testing.assert_array_equal(images.as_rgb(np.dstack([rgb, rgb[..., 0]])), rgb)
    np.testing.assert_array_equal(images.as_rgb(rgb[..., 1]), rgb[..., [1, 1, 1]])


@pytest.mark.parametrize(
    ("face", "message"),
    [
        (np.zeros((8, 8, 3), np.float32), "float32"),
        (np.zeros((3, 8, 8), np.uint8), r"\(3, 8, 8\)"),
        (np.zeros((0, 8, 3), np.uint8), r"\(0, 8, 3\)"),
        ([1, 2], "list"),
    ],
)
def test_odd_faces_are_refused(face, message):
    with pytest.raises(MSMLError, match=message):
        images.as_rgb(face)


def test_shrinking_averages_and_the_same_size_is_free():
    image = noise(0)
    means = image.reshape(8, 4, 8, 4, 3).mean(axis=(1, 3))
    np.testing.assert_allclose(images.resize(image, 8), means, atol=0.51)
    assert images.resize(image, 32) is image


def test_finding_images_skips_strays_and_follows_links_once(tmp_path):
    wanted = ["a/1.JPG", "a/deep/2.png", "a b/3.jpeg"]
    strays = [".DS_Store", "a/._1.JPG", "__MACOSX/a/1.jpg", "a/Thumbs.db", ".cache/4.jpg"]
    root = write_files(tmp_path / "root", dict.fromkeys(wanted + strays, b""))
    (root / "a" / "loop").symlink_to(root)
    (root / "linked").symlink_to(write_files(tmp_path / "elsewhere", {"5.jpg": b""}))
    assert images.find_images(root) == [root / name for name in [*wanted, "linked/5.jpg"]]


@given(st.sampled_from(["JPEG", "PNG", "BMP", "WEBP", "GIF"]), st.data())
def test_a_corrupt_image_is_read_or_refused(kind, data):
    damaged = bytearray(encode(noise(0, 16, 16), kind))
    for _ in range(3):
        damaged[data.draw(st.integers(0, len(damaged) - 1))] = data.draw(st.integers(0, 255))
    with suppress(MSMLError):
        image = images.decode_image(damaged)
        assert (image.dtype, image.shape[2]) == (np.uint8, 3)
