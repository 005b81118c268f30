"""The files in a tar archive, plain or gzipped, a chunk at a time."""

import gzip
import io
import re
import struct
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path

from msml.data.formats.recordio import MAX_RECORD_BYTES
from msml.data.formats.streams import CHUNK_BYTES, cut_short, damaged

Member = tuple[int, bytes, bytes]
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


def read_members(file: Path) -> Iterator[list[Member]]:
    """An archive that is damaged or lacks its end marker is refused, where `tarfile` just stops."""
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


def _split(file: Path, start: int, chunk: bytes, is_last: bool) -> tuple[list[Member], int, int]:
    """The whole members in `chunk`, the bytes that they take, and those that the next one lacks."""
    members: list[Member] = []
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
        way_out = "Write the shard again, with tar --dereference --hard-dereference."
        raise damaged(file, start + at, f"{member.name!r} is a link or a special file", way_out)
    return member.name.encode(errors="surrogateescape"), member.offset_data, member.size
