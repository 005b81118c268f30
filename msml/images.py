"""Reading, writing and resizing images. In memory they are always uint8 RGB, (H, W, 3)."""

import io
import os
import warnings
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np
import simplejpeg
from PIL import Image, ImageOps

from msml.errors import MSMLError
from msml.files import atomic_path

Picture = np.ndarray | str | Path | Image.Image

MAX_FACE_PIXELS = 4096 * 4096
MAX_PHOTO_PIXELS = 160_000_000
MAX_PHOTO_BYTES = 1 << 30

_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "PPM", "GIF")
# HEIC and AVIF cannot be read, but they are photos: better refused by name than passed over.
_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".gif", ".heic", ".heif", ".avif"),
)
_STRAY_FOLDERS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN")
_JPEG_START, _JPEG_END = b"\xff\xd8", b"\xff\xd9"
_MISSING_DATA_GREY = 128
_IMREAD_RGB: int | None = getattr(cv2, "IMREAD_COLOR_RGB", None)  # From OpenCV 4.11.


def decode_image(
    data: bytes | bytearray | memoryview | np.ndarray, max_pixels: int = MAX_FACE_PIXELS
) -> np.ndarray:
    """Decode an image file's bytes, turned upright by its EXIF orientation."""
    data = bytes(data)
    image = _decode_plain_jpeg(data) if 0 < _plain_jpeg_pixels(data) <= max_pixels else None
    if image is None:
        image = _decode_any(data, max_pixels)
    if image.item(-1) == _MISSING_DATA_GREY and _jpeg_ends_early(data, image, max_pixels):
        raise MSMLError("the image is cut short")
    return image


def decode_jpeg_into(data: bytes, target: np.ndarray) -> bool:
    """The short way for a flawless JPEG of `target`'s size. If False, use `decode_image`."""
    try:
        return (
            b"Exif" not in data
            and simplejpeg.decode_jpeg(data, buffer=target).shape == target.shape
        )
    except ValueError:
        return False


def read_image(path: str | Path) -> np.ndarray:
    """Read a photo of any common kind, turned upright. Transparency is dropped."""
    path = Path(path)
    try:
        if path.stat().st_size > MAX_PHOTO_BYTES:
            raise MSMLError(f"the file is over the limit of {MAX_PHOTO_BYTES >> 20} MiB")
        return decode_image(path.read_bytes(), MAX_PHOTO_PIXELS)
    except OSError as error:
        raise MSMLError(f"Cannot read {path}: {error.strerror}.") from None
    except MSMLError as error:
        raise MSMLError(f"Cannot read {path}: {error}.") from None


def as_rgb(face: Picture) -> np.ndarray:
    """A path, a Pillow image or a uint8 array (grey, RGB or RGBA) as contiguous RGB."""
    if isinstance(face, str | os.PathLike):
        return read_image(face)
    if isinstance(face, Image.Image):
        return _pillow_to_rgb(face)
    if not isinstance(face, np.ndarray):
        raise MSMLError(
            f"A face must be a NumPy array, a path or a Pillow image, not {type(face).__name__}."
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


def write_image(path: str | Path, image: np.ndarray) -> None:
    """Write RGB or grey pixels in the format that the suffix names, creating the folder."""
    path = Path(path)
    kind = Image.registered_extensions().get(path.suffix.lower())
    if kind not in _FORMATS:
        raise MSMLError(f"Cannot write {path}: end the name with .png or .jpg.")
    with atomic_path(path) as partial:
        Image.fromarray(image).save(partial, kind, **({"quality": 95} if kind == "JPEG" else {}))


def encode_jpeg(rgb: np.ndarray, quality: int = 95) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(rgb).save(buffer, "JPEG", quality=quality)
    return buffer.getvalue()


def resize(image: np.ndarray, size: int) -> np.ndarray:
    """The image at `size` × `size`; the same array if it already is."""
    height, width = image.shape[:2]
    if height == width == size:
        return image
    method = cv2.INTER_AREA if min(height, width) >= size else cv2.INTER_LINEAR
    return cv2.resize(image, (size, size), interpolation=method)


def find_images(folder: str | Path) -> list[Path]:
    """Every image below `folder`, in the same order on all systems, without hidden files."""
    folder = Path(folder)
    try:
        return list(_walk(folder, frozenset()))
    except OSError as error:
        raise MSMLError(f"Cannot list {error.filename}: {error.strerror}.") from None


def _walk(folder: Path, ancestors: frozenset[Path]) -> Iterator[Path]:
    real = folder.resolve()
    if real in ancestors:  # A link back up the tree.
        return
    with os.scandir(folder) as listing:
        entries = sorted(listing, key=lambda entry: entry.name)
    for entry in entries:
        if entry.name.startswith(".") or entry.name in _STRAY_FOLDERS:
            continue
        if entry.is_dir():
            yield from _walk(folder / entry.name, ancestors | {real})
        elif entry.name.lower().endswith(_SUFFIXES):
            yield folder / entry.name


def _plain_jpeg_pixels(data: bytes) -> int:
    """The size that a whole grey or colour JPEG without EXIF declares; 0 for anything else."""
    if not (data.startswith(_JPEG_START) and data.endswith(_JPEG_END)):
        return 0
    at, last = 2, len(data) - 10
    while at < last and data[at] == 0xFF:
        marker = data[at + 1]
        if 0xC0 <= marker <= 0xC2:
            height, width = data[at + 5] << 8 | data[at + 6], data[at + 7] << 8 | data[at + 8]
            return height * width if data[at + 9] in (1, 3) else 0
        is_table = marker in (0xDB, 0xC4, 0xDD)
        is_note = marker == 0xFE or (0xE0 <= marker <= 0xEF and marker != 0xE1)
        if not (is_table or is_note):
            return 0
        at += 2 + (data[at + 2] << 8 | data[at + 3])
    return 0


def _decode_plain_jpeg(data: bytes) -> np.ndarray | None:
    encoded = np.frombuffer(data, np.uint8)
    if _IMREAD_RGB is not None:
        return cv2.imdecode(encoded, _IMREAD_RGB)
    image = cv2.imdecode(encoded, cv2.IMREAD_COLOR)
    return None if image is None else cv2.cvtColor(image, cv2.COLOR_BGR2RGB, image)


def _decode_any(data: bytes, max_pixels: int) -> np.ndarray:
    too_large = MSMLError(f"the image is over the limit of {max_pixels:,} pixels")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Odd EXIF, and sizes that we check ourselves.
            with Image.open(io.BytesIO(data), formats=_FORMATS) as image:
                if image.width * image.height > max_pixels:
                    raise too_large
                return _pillow_to_rgb(image)
    except MSMLError:
        raise
    except Image.DecompressionBombError:
        raise too_large from None
    except Image.UnidentifiedImageError:
        raise MSMLError(f"it is no image of a known kind ({', '.join(_FORMATS)})") from None
    except Exception as error:  # Pillow's decoders raise many types on damaged data.
        raise MSMLError(f"the image is damaged or cut short ({error})") from None


def _pillow_to_rgb(image: Image.Image) -> np.ndarray:
    image = ImageOps.exif_transpose(image)
    if image.mode == "F":
        raise MSMLError("floating-point images have no fixed range; convert it to 8 bits")
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow's own conversion would clip.
        image = Image.fromarray((np.asarray(image).clip(0, 0xFFFF) >> 8).astype(np.uint8))
    elif image.mode == "P":
        image = image.convert("RGBA")
    return np.array(image.convert("RGB"))


def _jpeg_ends_early(data: bytes, image: np.ndarray, max_pixels: int) -> bool:
    """Whether a grey last pixel is libjpeg's stand-in for data missing before the end marker."""
    if not data.startswith(_JPEG_START) or not data.endswith(_JPEG_END):
        return False
    if (image[-1, -1] != _MISSING_DATA_GREY).any():
        return False
    # A whole picture is finished before the decoder reaches the filler; a cut one reads on.
    with_filler = _decode_any(data[:-2] + b"\x55" * 256 + _JPEG_END, max_pixels)
    return not np.array_equal(with_filler, _decode_any(data, max_pixels))
