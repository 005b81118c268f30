"""Checking every image of a data set, summing it up, and unpacking it."""

import logging
import re
import statistics
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from msml.data.faces import FaceSet
from msml.data.formats import RecordSet, find_format, find_records
from msml.data.formats.streams import FaceStream
from msml.data.pairs import PAIR_SUFFIXES, PairSet, load_pairs
from msml.data.sources import open_source
from msml.errors import DamagedRecordError, MSMLError
from msml.files import write_file
from msml.images import decode_image
from msml.terminal import track

logger = logging.getLogger(__name__)

_SUFFIX_BY_START = {
    b"\xff\xd8": ".jpg",
    b"\x89PNG": ".png",
    b"BM": ".bmp",
    b"RIFF": ".webp",
    b"GIF": ".gif",
    b"II": ".tif",
    b"MM": ".tif",
    b"P": ".ppm",
}
# Names come from a file, and must lead neither out of the folder nor to a hidden one.
_SAFE_NAME = re.compile(r"[^./\\:\x00][^/\\:\x00]{0,200}")


def inspect_data(path: str | Path, *, unpack: str | Path | None = None) -> dict[str, Any]:
    """Decode every image of a data set or a pair file, and sum them up.

    Args:
        path: A record set, a folder, OFRecord parts, WebDataset shards or a pair file.
        unpack: A new folder, which gets a record set's or a pair file's images as they are encoded.

    Returns:
        What `msml-inspect --json` prints: the `kind`, the number of `images`, their `sizes`, the
        counts of classes or pairs, and in `damaged` a message for each bad image or label.

    Raises:
        MSMLError: If `path` cannot be opened, or cannot be unpacked into `unpack`.
    """
    path = Path(path)
    if path.is_file() and path.suffix.lower() in PAIR_SUFFIXES:
        pairs = load_pairs(path)
        unpacked = _unpack(_pair_files(pairs), unpack)
        return {"kind": "pair file", "path": str(pairs.path)} | _inspect_pairs(pairs) | unpacked
    if unpack and find_records(path) is None:
        raise MSMLError(f"--unpack needs a record set or a pair file, and {path} is neither.")
    if path.is_file() and find_format(path) is None:
        raise MSMLError(f"{path} is no record set (.rec), pair file (.bin, .txt) or model.")
    kind, source = open_source(path)
    unpacked = _unpack(_record_files(source), unpack) if isinstance(source, RecordSet) else {}
    figures = _inspect_stream(source) if isinstance(source, FaceStream) else inspect_faces(source)
    return {"kind": kind, "path": str(getattr(source, "path", path))} | figures | unpacked


def inspect_faces(faces: FaceSet) -> dict[str, Any]:
    """Counts and sizes, with a message in `damaged` for each face that training would stop at."""
    classes = faces.num_classes
    sizes: Counter[str] = Counter()
    images_per_class: Counter[int] = Counter()
    damaged = []
    rendered = 0
    for index in track(range(len(faces)), "Checking", len(faces)):
        try:
            face, label = faces.face(index)
            sizes[_size(face)] += 1
            if classes is not None and 0 <= label < classes:
                images_per_class[label] += 1
            elif classes is not None:
                damaged.append(
                    f"{faces.describe(index)}: the label {label} is outside 0-{classes - 1}."
                )
            rendered += faces.rendered(index) is not None
        except DamagedRecordError as error:
            damaged.append(str(error))
    return {
        "images": len(faces),
        **_class_figures(classes, images_per_class),
        "sizes": dict(sizes.most_common()),
        "rendered_masks": rendered,
        "damaged": damaged,
    }


def _inspect_stream(stream: FaceStream) -> dict[str, Any]:
    if fault := stream.series_fault():
        logger.warning("%s", fault)
    sizes: Counter[str] = Counter()
    images_per_class: Counter[tuple[int, int]] = Counter()
    series = {file: n for n, each in enumerate(stream.series()) for file in each.files}
    damaged = []
    for chunk in stream.chunks("Checking"):
        images_per_class.update((series[chunk.file], n) for n in chunk.labels if n >= 0)
        for index, image in enumerate(chunk.images):
            try:
                sizes[_size(decode_image(image))] += 1
            except MSMLError as error:
                damaged.append(f"{chunk.describe(index)}: {error}.")
    return {
        "files": len(stream.files),
        "images": sizes.total() + len(damaged),
        **_class_figures(len(images_per_class) or None, images_per_class),
        "sizes": dict(sizes.most_common()),
        "damaged": damaged,
    }


def _inspect_pairs(pairs: PairSet) -> dict[str, Any]:
    sizes: Counter[str] = Counter()
    damaged = []
    for index in track(range(len(pairs.images)), "Checking", len(pairs.images)):
        try:
            sizes[_size(pairs.image(index))] += 1
        except DamagedRecordError as error:
            damaged.append(str(error))
    return {
        "pairs": len(pairs.same),
        "same": int(pairs.same.sum()),
        "images": len(pairs.images),
        "distinct_images": len(set(pairs.images)),
        "sizes": dict(sizes.most_common()),
        "damaged": damaged,
    }


def _size(image: np.ndarray) -> str:
    return f"{image.shape[1]}x{image.shape[0]}"


def _class_figures(classes: int | None, images_per_class: Counter[Any]) -> dict[str, Any]:
    per_person = None
    if counts := images_per_class.values():
        per_person = {"min": min(counts), "median": statistics.median(counts), "max": max(counts)}
    return {
        "classes": classes,
        "empty_classes": (classes or 0) - len(counts),
        "images_per_person": per_person,
    }


def _unpack(files: Iterator[tuple[str, bytes]], out: str | Path | None) -> dict[str, int]:
    """Write each image, if there is an `out`. It comes with its path there, but for the suffix."""
    if not out:
        return {}
    out, written = Path(out), 0
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise MSMLError(f"{out} already exists. Unpack into a new or empty folder.")
    for stem, data in files:
        suffixes = (suffix for start, suffix in _SUFFIX_BY_START.items() if data.startswith(start))
        write_file(out / (stem + next(suffixes, ".damaged")), data)
        written += 1
    return {"unpacked": written}


def _record_files(records: RecordSet) -> Iterator[tuple[str, bytes]]:
    """`PERSON/KEY` and the image, for each record that can be read."""
    # Padded, so that the files sort back into the same order and classes.
    key_digits, class_digits = len(str(records.key(-1))), len(str(records.num_classes or 0))
    for index in track(range(len(records)), "Unpacking", len(records)):
        try:
            data, label = records.encoded(index)
        except DamagedRecordError:
            continue
        name = records.people[label] if 0 <= label < len(records.people) else ""
        if not _SAFE_NAME.fullmatch(name):
            name = f"{label:0{class_digits}d}" if records.num_classes else "."
        yield f"{name}/{records.key(index):0{key_digits}d}", data


def _pair_files(pairs: PairSet) -> Iterator[tuple[str, bytes]]:
    """`same/PAIR_a`, `different/PAIR_b` and so on, and the image."""
    digits = len(str(len(pairs.same)))
    for index, data in enumerate(pairs.images):
        pair, side = divmod(index, 2)
        kind = "same" if pairs.same[pair] else "different"
        yield f"{kind}/{pair:0{digits}d}_{'ab'[side]}", data
