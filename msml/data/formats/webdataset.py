"""WebDataset: tar shards in which neighbouring `KEY.jpg` and `KEY.cls` form a sample."""

import codecs
import logging
import re
from collections.abc import Iterator
from pathlib import Path

from msml.data.faces import UNLABELLED
from msml.data.formats.streams import Chunk, FaceStream, damaged, no_class
from msml.data.formats.tar_members import read_members

logger = logging.getLogger(__name__)

_IMAGE_SUFFIXES = frozenset(b"jpg jpeg png webp bmp ppm pgm tif tiff".split())


class WebDatasetShards(FaceStream):
    file_name = re.compile(r".+\.(tar|tar\.gz|tgz)", re.IGNORECASE)
    _has_warned = False

    def read(self, file: Path) -> Iterator[Chunk]:
        # The last sample may go on in the next chunk, so it is carried over.
        keys: list[bytes] = []
        offsets: list[int] = []
        images: list[bytes] = []
        labels: list[int] = []
        last_key = passed_over = b""
        for members in read_members(file):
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
            yield _checked(keys, Chunk(file, offsets[:-1], images[:-1], labels[:-1]))
            keys, offsets, images, labels = keys[-1:], offsets[-1:], images[-1:], labels[-1:]
        yield _checked(keys, Chunk(file, offsets, images, labels))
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


def _checked(keys: list[bytes], chunk: Chunk) -> Chunk:
    if not all(chunk.images):
        index = chunk.images.index(b"")
        raise damaged(
            chunk.file,
            chunk.offsets[index],
            f"{_shown(keys[index])} has no image",
            "KEY.jpg must lie next to KEY.cls, as tar --sort=name puts it.",
        )
    return chunk


def _shown(key: bytes) -> str:
    return f"the sample {key.decode(errors='replace')!r}"
