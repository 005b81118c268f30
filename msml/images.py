"""Reading, writing and resizing images. In memory they are always uint8 RGB, (H, W, 3)."""

import io
import logging
import os
import re
import threading
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import simplejpeg
from PIL import ExifTags, Image, JpegImagePlugin, PngImagePlugin

from msml.errors import MSMLError
from msml.files import check_replaceable, write_file

__all__ = ["as_rgb", "read_image", "write_image"]

logger = logging.getLogger(__name__)

Picture = np.ndarray | str | Path | Image.Image | bytes | bytearray | memoryview

MAX_FACE_PIXELS = 4096 * 4096
MAX_PHOTO_PIXELS = 210_000_000
_MAX_PHOTO_BYTES = 1 << 30

# Of all formats but JPEG. Pillow refuses a little more than this, for the whole process.
_MAX_PILLOW_PIXELS = 160_000_000
_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "PPM", "GIF")
_JPEG_START, _JPEG_END = b"\xff\xd8", b"\xff\xd9"
_MISSING_DATA_GREY = 128
_JPEG_MARKER = re.compile(rb"\xff[^\0\xd0-\xd7\xff]")
_MOST_SEGMENTS = 10_000
# How a motion photo's video begins, and the blocks that Samsung's phones append.
_TRAILER = re.compile(rb"\0\0\0.ftyp|\0\0...\0\0\0[A-Z][A-Za-z]{2,20}_", re.DOTALL)
# With every restart marker, since the decoder may be waiting for one.
_FILLER = b"".join(bytes([*[0x55] * 256, 0xFF, 0xD0 + n % 8]) for n in range(9))
_CUT_SHORT = "the image is damaged or cut short"
# For each EXIF orientation: whether to transpose, and then `cv2.flip`'s code.
_TO_UPRIGHT = {
    **{2: (False, 1), 3: (False, -1), 4: (False, 0)},
    **{5: (True, None), 6: (True, 1), 7: (True, -1), 8: (True, 0)},
}
_UNKNOWN_RANGE = "its values fill none of the usual ranges, so save it with 8 bits a channel"
_WARNING_FILTERS = threading.Lock()  # Threads share the filters, so they take turns.


def read_image(path: str | Path, *, max_pixels: int = MAX_PHOTO_PIXELS) -> np.ndarray:
    """Read an image file as uint8 RGB (H, W, 3), turned upright and without transparency.

    Raises:
        MSMLError: If it is missing, damaged, of an unknown kind, or has over `max_pixels` pixels.
    """
    data = read_image_bytes(Path(path))
    try:
        return decode_image(data, max_pixels, str(path))
    except MSMLError as error:
        raise MSMLError(f"Cannot read {path}: {error}.") from None


def as_rgb(face: Picture, *, max_pixels: int = MAX_PHOTO_PIXELS) -> np.ndarray:
    """Any picture as a uint8 RGB array (H, W, 3).

    Args:
        face: A path, an image file's bytes, a Pillow image, or a uint8 array (grey, RGB or RGBA).
        max_pixels: A file of more pixels is refused before it is decoded.

    Raises:
        MSMLError: If it is none of those, or cannot be decoded.
    """
    if isinstance(face, str | os.PathLike):
        return read_image(face, max_pixels=max_pixels)
    if isinstance(face, bytes | bytearray | memoryview):
        try:
            return decode_image(face, max_pixels)
        except MSMLError as error:
            raise MSMLError(f"Cannot read these {len(face):,} bytes: {error}.") from None
    if isinstance(face, Image.Image):
        try:
            with _explained():
                return _pillow_to_rgb(face)
        except MSMLError as error:
            name = getattr(face, "filename", "") or "this Pillow image"
            raise MSMLError(f"Cannot read {name}: {error}.") from None
    if not isinstance(face, np.ndarray):
        raise MSMLError(
            "A face must be a NumPy array, a path, an image file's bytes or a Pillow image, "
            f"not {type(face).__name__}."
        )
    if face.dtype != np.uint8:
        raise MSMLError(
            f"A face array must be uint8, from 0 to 255, but this one is {face.dtype}. "
            "Scale it to that range, then use .astype('uint8')."
        )
    pixels = face[..., None] if face.ndim == 2 else face
    if pixels.ndim != 3 or pixels.shape[2] not in (1, 3, 4) or pixels.size == 0:
        raise MSMLError(
            f"A face array must have the shape (height, width, 3), but this one has {face.shape}."
        )
    return np.ascontiguousarray(pixels.repeat(3, 2) if pixels.shape[2] == 1 else pixels[..., :3])


def write_image(path: str | Path, image: np.ndarray, made_by: str = "") -> None:
    """Write an image, creating its folder. A failure leaves an earlier file as it was.

    Args:
        path: Its suffix names the format. A JPEG gets quality 95.
        image: uint8 RGB (H, W, 3) or grey (H, W).
        made_by: A command to note in a PNG or JPEG, so that it later knows its own output.

    Raises:
        MSMLError: If the suffix is unknown, or the file cannot be written.
    """
    path = Path(path)
    kind = Image.registered_extensions().get(path.suffix.lower())
    if kind not in _FORMATS:
        raise MSMLError(f"Cannot write {path}: end the name with .png or .jpg.")
    options: dict[str, Any] = {"quality": 95, "comment": made_by} if kind == "JPEG" else {}
    if kind == "PNG" and made_by:
        options["pnginfo"] = PngImagePlugin.PngInfo()
        options["pnginfo"].add_text("comment", made_by)
    buffer = io.BytesIO()
    Image.fromarray(image).save(buffer, kind, **options)
    write_file(path, buffer.getvalue())


def read_image_bytes(path: Path) -> bytes:
    try:
        if path.stat().st_size > _MAX_PHOTO_BYTES:
            limit = f"{_MAX_PHOTO_BYTES >> 20} MiB"
            raise MSMLError(f"Cannot read {path}: the file is over the limit of {limit}.")
        return path.read_bytes()
    except OSError as error:
        raise MSMLError(f"Cannot read {path}: {error.strerror}.") from None


def check_own_pictures(paths: Iterable[Path], made_by: str, overwrite: bool = False) -> None:
    """Refuse to replace any file but a picture that this command wrote."""

    def is_ours(path: Path) -> bool:
        with _no_warnings(), Image.open(path, formats=["JPEG", "PNG"]) as image:
            return image.info.get("comment") in (made_by, made_by.encode())

    for path in paths:
        check_replaceable(path, is_ours, overwrite)


def encode_jpeg(rgb: np.ndarray, quality: int = 95, comment: str = "") -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(rgb).save(buffer, "JPEG", quality=quality, comment=comment)
    return buffer.getvalue()


def resize(image: np.ndarray, size: int) -> np.ndarray:
    """The image at `size` × `size`; the same array if it already is."""
    height, width = image.shape[:2]
    if height == width == size:
        return image
    method = cv2.INTER_AREA if min(height, width) >= size else cv2.INTER_LINEAR
    return cv2.resize(image, (size, size), interpolation=method)


# Decoding.


def decode_image(
    data: bytes | bytearray | memoryview | np.ndarray,
    max_pixels: int = MAX_FACE_PIXELS,
    name: str = "An image",
) -> np.ndarray:
    """Decode an image file's bytes, turned upright by its EXIF orientation.

    simplejpeg decodes every sound JPEG, several times as fast as Pillow (`python -m benchmarks
    photos`). Pillow takes what it refuses: other formats, CMYK, and JPEGs with harmless flaws.
    """
    data = bytes(data)
    image = _decode_sound_jpeg(data, max_pixels)
    if image is not None:
        return image
    if not data.startswith(_JPEG_START):
        return _decode_with_pillow(data, max_pixels, name)
    with _explained():
        _open(data, max_pixels)  # A size past the limit is the first thing to tell.
    body, had_end = _jpeg_body(data)
    image = _decode_with_pillow(body + _JPEG_END, max_pixels, name)
    corners = image[[0, 0, -1, -1], [0, -1, 0, -1]]
    if not had_end or (corners == _MISSING_DATA_GREY).all(axis=1).any():
        # A whole picture is finished before the decoder reaches the filler; a cut one reads on.
        with_filler = _decode_with_pillow(body + _FILLER + _JPEG_END, max_pixels)
        if not np.array_equal(with_filler, image):
            raise MSMLError(_CUT_SHORT)
    return image


def decode_jpeg_into(data: bytes, target: np.ndarray) -> bool:
    """Decode a sound JPEG of `target`'s size straight into it. If False, use `decode_image`."""
    try:
        return (
            not _may_be_turned(data)
            and simplejpeg.decode_jpeg(data, buffer=target).shape == target.shape
        )
    except ValueError:
        return False


def _may_be_turned(jpeg: bytes) -> bool:
    return b"Exif" in jpeg or b"tiff:Orientation" in jpeg


def _decode_sound_jpeg(data: bytes, max_pixels: int) -> np.ndarray | None:
    if not data.startswith(_JPEG_START):
        return None
    try:
        height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
        if height * width > max_pixels or colours in ("CMYK", "YCCK"):
            return None
        pixels = simplejpeg.decode_jpeg(data)
    except (ValueError, KeyError):  # The second is for a rare kind of subsampling.
        return None
    if not _may_be_turned(data):
        return pixels
    with suppress(Exception), _open(data, max_pixels) as image:  # Pillow may refuse odd EXIF.
        return _upright(pixels, image)
    return pixels


def _decode_with_pillow(data: bytes, max_pixels: int, name: str = "") -> np.ndarray:
    with _explained(), _open(data, max_pixels) as image:
        pixels = _pillow_to_rgb(image)
        with suppress(Exception):  # Later frames may be damaged.
            if getattr(image, "is_animated", False):
                used = "main one" if image.format == "HEIF" else "first"
                logger.warning("%s has several frames; using the %s.", name, used)
        return pixels


def _open(data: bytes, max_pixels: int) -> Image.Image:
    """Read an image's header with Pillow, and refuse it if it is too large."""
    formats = _phone_formats() if data[4:8] == b"ftyp" else _FORMATS
    is_jpeg = data.startswith(_JPEG_START)
    max_pixels = max_pixels if is_jpeg else min(max_pixels, _MAX_PILLOW_PIXELS)
    too_large = MSMLError(f"the image is over the limit of {max_pixels:,} pixels")
    try:
        with _no_warnings():
            file = io.BytesIO(data)
            # `Image.open` would take a phone's 200 megapixels for an attack.
            image = (
                JpegImagePlugin.JpegImageFile(file) if is_jpeg else Image.open(file, "r", formats)
            )
    except Image.DecompressionBombError:
        raise too_large from None
    except Image.UnidentifiedImageError:
        if data[4:8] == b"ftyp" and len(formats) < 2:
            raise MSMLError(
                "HEIC needs `pip install pillow-heif`, and AVIF needs Pillow 11.3 or later"
            ) from None
        known = ", ".join([*_FORMATS, "HEIC", "AVIF"])
        raise MSMLError(f"it is no image of a known kind ({known})") from None
    if image.width * image.height > max_pixels:
        raise too_large
    return image


@cache
def _phone_formats() -> tuple[str, ...]:
    """Those of AVIF and HEIC that Pillow can read here."""
    with suppress(ImportError):
        import pillow_heif

        pillow_heif.register_heif_opener()
    Image.init()
    return tuple(name for name in ("AVIF", "HEIF") if name in Image.OPEN)


@contextmanager
def _no_warnings() -> Iterator[None]:
    """Hide Pillow's warnings of odd EXIF and large sizes."""
    with _WARNING_FILTERS, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


@contextmanager
def _explained() -> Iterator[None]:
    """Turn the errors of Pillow's decoders into ours."""
    try:
        yield
    except MSMLError:
        raise
    except Exception as error:  # They raise many types on damaged data.
        raise MSMLError(f"the image is damaged, cut short or closed ({error})") from None


def _pillow_to_rgb(image: Image.Image) -> np.ndarray:
    if image.mode == "F":
        raise MSMLError("floating-point images have no fixed range; convert it to 8 bits")
    if not image.width * image.height:
        raise MSMLError("the image is empty")
    was_16_bit = ";16" in str(getattr(image, "tile", ""))  # Loading forgets this.
    image.load()
    if image.mode.startswith("I"):
        pixels = cv2.cvtColor(_grey_in_8_bits(image), cv2.COLOR_GRAY2RGB)
    else:
        plain = image.convert("RGBA") if image.mode == "P" else image
        pixels = np.array(plain if plain.mode == "RGB" else plain.convert("RGB"))
        if was_16_bit and pixels.max() < 16:  # 12-bit colour, of which Pillow keeps the top 4 bits.
            raise MSMLError(_UNKNOWN_RANGE)
    return _upright(pixels, image)


def _grey_in_8_bits(image: Image.Image) -> np.ndarray:
    """Deep grey in 8 bits. Pillow would clip it, and does not say how many bits are in use."""
    values = np.asarray(image)
    highest = int(values.max())
    if getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample) == (12,):
        return (values >> 4).astype(np.uint8)
    if values.min() < 0 or 1 << 8 <= highest < 1 << 12 or highest >= 1 << 16:
        raise MSMLError(_UNKNOWN_RANGE)
    return (values if highest < 1 << 8 else values >> 8).astype(np.uint8)


def _upright(pixels: np.ndarray, image: Image.Image) -> np.ndarray:
    transpose, flip = False, None
    with _no_warnings(), suppress(Exception):  # Damaged EXIF says nothing about a sound picture.
        transpose, flip = _TO_UPRIGHT[image.getexif()[ExifTags.Base.Orientation]]
    pixels = cv2.transpose(pixels) if transpose else pixels
    return pixels if flip is None else cv2.flip(pixels, flip, pixels)


def _jpeg_body(data: bytes) -> tuple[bytes, bool]:
    """A JPEG without its end marker and whatever follows that, and whether it had the marker."""
    at, scans, is_progressive = len(_JPEG_START), 0, False
    awaited: set[tuple[int, int]] = set()
    for _ in range(_MOST_SEGMENTS):
        marker = _JPEG_MARKER.search(data, at)
        if marker and marker[0] == _JPEG_END:
            return data[: marker.start()], True
        if scans and not awaited:
            # Zeros, as in a download that stopped, would be decoded as the rest of the picture.
            body = data[: marker.start() if marker else None].rstrip(b"\0")
            return body + b"\0" * body.endswith(b"\xff"), False
        if not marker:
            break
        at = marker.end() + int.from_bytes(data[marker.end() : marker.end() + 2], "big")
        kind, segment = marker[0][1], data[marker.end() + 2 : at]
        if kind in (0xC0, 0xC1, 0xC2, 0xC9, 0xCA):  # The frame's header lists the channels.
            is_progressive, awaited = kind in (0xC2, 0xCA), set(product(segment[6::3], range(64)))
        elif kind == 0xDA and len(segment) > 3:  # A scan holds some of their coefficients.
            if (scans := scans + 1) == 1 and (trailer := _TRAILER.search(data, at)):
                data = data[: trailer.start()]
            first, last, bits_left = segment[-3:] if is_progressive else (0, 63, 0)
            if not bits_left & 15:
                awaited -= set(product(segment[1:-3:2], range(first, last + 1)))
    raise MSMLError(_CUT_SHORT)
