import io
import struct
import sys
import tracemalloc
from contextlib import suppress

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from msml import images
from msml.errors import MSMLError
from msml.image_files import find_images
from tests.data.builders import decode, encode, jpeg, noise, write_files


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"subsampling": 0}])
def test_jpegs_decode_as_in_pillow(options):
    data = encode(noise(0, 30, 50), **options)
    for form in (data, memoryview(data), np.frombuffer(data, np.uint8), data + b"\0\0"):
        np.testing.assert_array_equal(images.decode_image(form), decode(data))


@pytest.mark.parametrize("ending", [b"", b"\xff\xd9"])
def test_half_a_jpeg_is_an_error(ending):
    data = encode(noise(0, 112, 112))
    with pytest.raises(MSMLError, match="cut short"):
        images.decode_image(data[: len(data) // 2] + ending)


SCANS = [{}, {"progressive": True}, {"restart_marker_blocks": 1}]
TRAILERS = {
    "none": b"",
    "zeros": bytes(5000),
    "Samsung": b"\0\0\x01\x0a\x0e\0\0\0Image_UTC_Data1700000000000SEFH" + bytes(range(200)) * 9,
    "video": b"\0\0\0\x18ftypmp42" + bytes(range(256)) * 20 + b"\xff\xd9",
    "second JPEG": jpeg(1),
}


@pytest.mark.parametrize("options", SCANS)
@pytest.mark.parametrize("trailer", [*TRAILERS, "text"])
def test_a_whole_jpeg_needs_no_end_marker(options, trailer):
    exif = Image.Exif()
    exif[0x0112] = 6
    for seed in range(20):
        data = encode(noise(seed, 30, 50), exif=exif, **options)
        expected = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
        found = images.decode_image(data[:-2] + TRAILERS.get(trailer, b"Shot on a phone"))
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("options", SCANS)
@pytest.mark.parametrize("trailer", TRAILERS)
def test_a_jpeg_that_is_cut_anywhere_is_refused(options, trailer):
    data = encode(noise(0, 32, 32), quality=50, **options)
    for end in range(data.index(b"\xff\xda") + 14, len(data) - 12):  # But for its last block.
        with pytest.raises(MSMLError, match="cut short"):
            images.decode_image(data[:end] + TRAILERS[trailer])


def test_a_phones_200_megapixels_are_read_upright():
    """Every block of a flat picture is coded alike, so a small one's data can be repeated."""
    exif = Image.Exif()
    exif[0x0112] = 6
    data = bytearray(encode(Image.new("L", (32, 8), 128), exif=exif))
    struct.pack_into(">HH", data, data.index(b"\xff\xc0") + 5, 12_240, 16_320)
    four_blocks = data[-5:-2]
    data[-5:-2] = four_blocks * (12_240 * 16_320 // 256)
    image = images.as_rgb(data)
    assert image.shape == (16_320, 12_240, 3) and (image[::999, ::999] == 128).all()


@pytest.mark.parametrize("options", SCANS)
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
    assert find_images(root) == [root / name for name in [*wanted, "linked/5.jpg"]]


@given(st.sampled_from(["JPEG", "PNG", "BMP", "WEBP", "GIF"]), st.data())
def test_a_corrupt_image_is_read_or_refused(kind, data):
    damaged = bytearray(encode(noise(0, 16, 16), kind))
    for _ in range(3):
        damaged[data.draw(st.integers(0, len(damaged) - 1))] = data.draw(st.integers(0, 255))
    with suppress(MSMLError):
        image = images.decode_image(damaged)
        assert (image.dtype, image.shape[2]) == (np.uint8, 3)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(10))
def test_every_orientation_is_applied_as_pillow_does(kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = encode(noise(0, 24, 40), kind, exif=exif)
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    np.testing.assert_array_equal(images.decode_image(data), expected)


def test_a_jpeg_with_a_harmless_flaw_is_read():
    data = jpeg(0)
    flawed = data.replace(b"\xff\xdb", b"\0\0\xff\xdb", 1)
    np.testing.assert_array_equal(images.decode_image(flawed), decode(data))


@pytest.mark.parametrize("orientation", [1, 3, 6, 8])
def test_half_a_turned_jpeg_is_an_error(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = encode(noise(0, 112, 112), exif=exif)
    with pytest.raises(MSMLError, match="cut short"):
        images.decode_image(data[: len(data) // 2] + b"\xff\xd9")


RAMP = np.dstack([*np.mgrid[:64, :48] * 4, np.full((64, 48), 200)]).astype(np.uint8)


@pytest.mark.parametrize(("kind", "suffix"), [("HEIF", "HEIC"), ("AVIF", "avif")])
def test_a_phones_formats_are_found_and_read_upright(tmp_path, kind, suffix):
    pytest.importorskip("pillow_heif").register_heif_opener()
    Image.init()
    if kind not in Image.SAVE:
        pytest.skip(f"this Pillow has no {kind}")
    exif = Image.Exif()
    exif[0x0112] = 6
    data = encode(np.rot90(RAMP).copy(), kind, exif=exif.tobytes(), quality=95)
    [path] = find_images(write_files(tmp_path, {f"IMG_1.{suffix}": data}))
    assert np.abs(images.read_image(path) - RAMP.astype(int)).mean() < 3


def test_heic_without_its_plug_in_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    monkeypatch.delitem(Image.OPEN, "HEIF", raising=False)
    monkeypatch.setattr(images, "_phone_formats", images._phone_formats.__wrapped__)
    with pytest.raises(MSMLError, match="pip install pillow-heif"):
        images.decode_image(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic" + bytes(40))


def tiff_of_12_bits(values):
    first, second = values.reshape(-1, 2).T
    packed = np.stack([first >> 4, (first & 15) << 4 | second >> 8, second & 255], 1)
    height, width = values.shape
    tags = {256: width, 257: height, 258: 12, 259: 1, 262: 1, 273: 110, 278: height}
    entries = [struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items()]
    entries.append(struct.pack("<HHII", 279, 4, 1, packed.size))
    return b"II*\0\x08\0\0\0\x08\0" + b"".join(entries) + bytes(4) + packed.astype("u1").tobytes()


def test_other_depths_give_their_8_bit_copy():
    grey = RAMP[..., 0]
    in_mode_i = Image.fromarray(grey.astype(np.int32))
    for image in (
        images.decode_image(tiff_of_12_bits(grey.astype(int) << 4)),
        images.decode_image(encode(in_mode_i, "TIFF")),
        images.as_rgb(in_mode_i),
    ):
        np.testing.assert_array_equal(image, np.dstack([grey] * 3))


@pytest.mark.parametrize("suffix", [".tif", ".png"])
@pytest.mark.parametrize("pixels", [RAMP, RAMP[..., 0]], ids=["colour", "grey"])
def test_12_bits_stored_as_16_are_refused_and_not_black(pixels, suffix):
    def stored(shift):
        return cv2.imencode(suffix, pixels.astype(np.uint16) << shift)[1]

    assert images.decode_image(stored(8)).max() == pixels.max()
    with pytest.raises(MSMLError, match="8 bits"):
        images.decode_image(stored(4))


def test_a_pillow_image_that_is_cut_short_or_closed_is_our_error(tmp_path):
    write_files(tmp_path, {"cut.jpg": jpeg(0)[:900], "whole.jpg": jpeg(0)})
    with Image.open(tmp_path / "whole.jpg") as never_loaded:
        pass
    closed = Image.fromarray(noise(0))
    closed.close()
    with Image.open(tmp_path / "cut.jpg") as cut:
        for image, name in ((cut, "cut.jpg"), (never_loaded, "whole.jpg"), (closed, "Pillow")):
            with pytest.raises(MSMLError, match=f"{name}.*cut short or closed"):
                images.as_rgb(image)


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "JPEG"])
def test_odd_exif_does_not_spoil_a_sound_picture(kind):
    picture = np.full((8, 12, 3), 200, np.uint8)
    data = encode(picture, kind, exif=b"Exif\0\0" + bytes(20))
    np.testing.assert_allclose(images.as_rgb(data), picture, atol=2)


def test_of_several_frames_the_one_used_is_named(tmp_path, caplog):
    first, second = (Image.new("L", (8, 8), shade) for shade in (10, 200))
    first.save(tmp_path / "a.gif", save_all=True, append_images=[second])
    assert (images.read_image(tmp_path / "a.gif") == 10).all()
    assert "a.gif has several frames; using the first" in caplog.text
