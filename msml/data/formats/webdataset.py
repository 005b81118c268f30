"""WebDataset: tar shards in which neighbouring `KEY.jpg` and `KEY.cls` form a sample."""

import codecs
import gzip
import io
import logging
import re
import struct
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path

from msml.data.faces import UNLABELLED
from msml.data.formats.recordio import MAX_RECORD_BYTES
from msml.data.formats.streams import CHUNK_BYTES, FaceStream, cut_short, damaged, no_class

logger = logging.getLogger(__name__)

_Member = tuple[int, bytes, bytes]
"""The offset of a file's header in the uncompressed archive, its name and its content."""

_BLOCK = tarfile.BLOCKSIZE
_END_BLOCK = bytes(_BLOCK)
_GZIP_START = b"\x1f\x8b"
# Room for the headers that a long name or extended attributes add to a member.
_LOOK_AHEAD = 1 << 16
# Name, size, checksum, type, and the first byte of the name's prefix.
_PLAIN_HEADER = struct.Struct("100s24x11sx12x6s2xc188xB")
# The extended header that Python's own `tarfile` puts before each member.
_ONLY_TIMES = re.compile(rb"(\d+ [acm]time=[\d.]+\n)+")

_IMAGE_SUFFIXES = frozenset(b"jpg jpeg png webp bmp ppm pgm tif tiff".split())


class WebDatasetShards(FaceStream):
    file_name = re.compile(r".+\.(tar|tar\.gz|tgz)", re.IGNORECASE)
    _has_warned = False

    def read(self, file: Path) -> Iterator[tuple[list[int], list[bytes], list[int]]]:
        # The last sample may go on in the next chunk, so it is carried over.
        keys: list[bytes] = []
        offsets: list[int] = []
        images: list[bytes] = []
        labels: list[int] = []
        last_key = passed_over = b""
        for members in _read_members(file):
            for offset, name, content in members:
                # As in the `webdataset` package, the key ends at the first dot after the folders.
                base = name.rfind(b"/") + 1
                dot = name.find(b".", base)
                if dot <= base:  # No suffix, or a hidden file such as macOS adds.
                    continue
                key, suffix = name[:dot], name[dot + 1 :].lower()
                if suffix != b"cls" and suffix not in _IMAGE_SUFFIXES:
                    if suffix.endswith(b".cls") or suffix.rpartition(b".")[2] in _IMAGE_SUFFIXES:
                        passed_over = passed_over or name
                    continue
                if key != last_key:
                    last_key = key
                    keys.append(key)
                    offsets.append(offset)
                    images.append(b"")
                    labels.append(UNLABELLED)
                if suffix == b"cls":
                    labels[-1] = _class(file, offset, content)
                elif images[-1]:
                    cause = f"{_shown(key)} has two images"
                    raise damaged(file, offset, cause, "Give each image a key of its own.")
                else:
                    images[-1] = content
            _check_images(file, keys, offsets, images[:-1])
            yield offsets[:-1], images[:-1], labels[:-1]
            keys, offsets, images, labels = keys[-1:], offsets[-1:], images[-1:], labels[-1:]
        _check_images(file, keys, offsets, images)
        yield offsets, images, labels
        if passed_over and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "Leaving out files with a second dot in their name, such as %r in %s.",
                passed_over.decode(errors="replace"),
                file,
            )


def _class(file: Path, offset: int, text: bytes) -> int:
    try:
        if (label := int(text.removeprefix(codecs.BOM_UTF8))) >= 0:
            return label
    except ValueError:
        pass
    raise no_class(file, offset, text.decode(errors="replace"))


def _check_images(file: Path, keys: list[bytes], offsets: list[int], images: list[bytes]) -> None:
    if not all(images):
        at = images.index(b"")
        advice = "KEY.jpg must lie next to KEY.cls, as tar --sort=name puts it."
        raise damaged(file, offsets[at], f"{_shown(keys[at])} has no image", advice)


def _shown(key: bytes) -> str:
    return f"the sample {key.decode(errors='replace')!r}"


# Reading tar archives.


def _read_members(file: Path) -> Iterator[list[_Member]]:
    """The files in a tar archive, plain or gzipped, a chunk at a time.

    An archive that is damaged or lacks its end marker is refused, where `tarfile` just stops.
    """
    with file.open("rb") as raw:
        is_gzipped = raw.peek(2).startswith(_GZIP_START)
        stream = gzip.GzipFile(fileobj=raw) if is_gzipped else raw
        start, chunk, wanted = 0, b"", CHUNK_BYTES
        try:
            while True:
                more = stream.read(wanted)
                chunk += more
                members, used, missing = _split(file, start, chunk, is_last=len(more) < wanted)
                yield members
                start, chunk, wanted = start + used, chunk[used:], CHUNK_BYTES + missing
                if chunk.startswith(_END_BLOCK):
                    break
                if not more:
                    raise cut_short(file, start)
            while chunk:  # Reading to the end also makes gzip compare its checksum.
                if chunk.strip(b"\0"):
                    raise damaged(file, start, "the archive ends here, but the file goes on")
                chunk = stream.read(CHUNK_BYTES)
        except EOFError:
            raise cut_short(file, raw.tell()) from None
        except (gzip.BadGzipFile, zlib.error) as error:
            raise damaged(file, raw.tell(), f"it is damaged before here ({error})") from None


def _split(file: Path, start: int, chunk: bytes, is_last: bool) -> tuple[list[_Member], int, int]:
    """The whole members in `chunk`, the bytes that they take, and those that the next one lacks."""
    members: list[_Member] = []
    at = 0
    last_header = len(chunk) - (_BLOCK if is_last else _LOOK_AHEAD)
    while at <= last_header:
        # `tarfile` takes ten times as long over a header as copying a face does, so it gets only
        # those that are not the plain kind, or whose checksum fails.
        name, size_digits, checksum, kind, prefix = _PLAIN_HEADER.unpack_from(chunk, at)
        body = at + _BLOCK
        try:
            size = int(size_digits, 8)
            # Adler-32 begins with a sum of bytes. In tar's, the checksum counts as 8 spaces.
            total = zlib.adler32(chunk[at + 156 : body], zlib.adler32(chunk[at : at + 148], 256))
            is_plain = total & 0xFFFF == int(checksum, 8) and size >= 0 and not prefix
        except ValueError:
            is_plain = False
        if is_plain and kind == tarfile.REGTYPE:
            name = name.partition(b"\0")[0]
        elif (
            is_plain and kind == tarfile.XHDTYPE and _ONLY_TIMES.fullmatch(chunk, body, body + size)
        ):
            name = b""
        elif chunk.startswith(_END_BLOCK, at):
            break
        else:
            name, body, size = _read_header(file, start, chunk, at)
        end = body + size + -size % _BLOCK
        if end > len(chunk):
            if size > MAX_RECORD_BYTES:
                cause = f"a member is over the limit of {MAX_RECORD_BYTES >> 20} MiB"
                raise damaged(file, start + at, cause, "Write the shard without it.")
            return members, at, end - len(chunk)
        if name:
            members.append((start + at, name, chunk[body : body + size]))
        at = end
    return members, at, 0


def _read_header(file: Path, start: int, chunk: bytes, at: int) -> tuple[bytes, int, int]:
    """A member's name, which is empty for a folder, and the place and size of its content."""
    source = io.BytesIO(chunk)
    source.seek(at)
    try:
        member = tarfile.TarFile(fileobj=source, encoding="utf-8").next()
    except (tarfile.TarError, ValueError, OverflowError, RecursionError):
        member = None
    if member is None or member.size < 0:
        if not source.read(1) and at + start > 0:
            raise cut_short(file, start + at)
        raise damaged(file, start + at, "no tar header starts here")
    if member.isdir():
        return b"", member.offset_data, 0
    if not member.isfile() or member.issparse():
        advice = "Write the shard again, with tar --dereference --hard-dereference."
        raise damaged(file, start + at, f"{member.name!r} is a link or a special file", advice)
    return member.name.encode(errors="surrogateescape"), member.offset_data, member.size
