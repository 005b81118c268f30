"""Checking every image of a data set, summing it up, and unpacking it."""

import logging
import re
import statistics
from collections import Counter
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

# Turning record sets and pair files back into image files, without re-encoding.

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


def unpack_records(records: RecordSet, out: Path) -> int:
    """Write `PERSON/KEY.jpg` for each record that can be read, and return how many."""
    names = records.people
    _require_empty(out)
    # Padded, so that the files sort back into the same order and classes.
    key_digits = len(str(records.key(-1)))
    class_digits = len(str(records.num_classes or 0))
    written = 0
    for index in track(range(len(records)), "Unpacking", len(records)):
        try:
            data, label = records.encoded(index)
        except DamagedRecordError:
            continue
        name = names[label] if 0 <= label < len(names) else ""
        if not _SAFE_NAME.fullmatch(name):
            name = f"{label:0{class_digits}d}" if records.num_classes else ""
        _write(out / name, f"{records.key(index):0{key_digits}d}", data)
        written += 1
    return written


def unpack_pairs(pairs: PairSet, out: Path) -> int:
    """Write `same/PAIR_a.jpg`, `different/PAIR_b.jpg` and so on, and return how many."""
    _require_empty(out)
    digits = len(str(len(pairs.same)))
    for index, data in enumerate(pairs.images):
        pair, side = divmod(index, 2)
        kind = "same" if pairs.same[pair] else "different"
        _write(out / kind, f"{pair:0{digits}d}_{'ab'[side]}", data)
    return len(pairs.images)


def _require_empty(out: Path) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise MSMLError(f"{out} already exists. Unpack into a new or empty folder.")


def _write(folder: Path, stem: str, data: bytes) -> None:
    suffixes = (suffix for start, suffix in _SUFFIX_BY_START.items() if data.startswith(start))
    write_file(folder / (stem + next(suffixes, ".damaged")), data)


# Checking every image of a data set, and summing it up.

logger = logging.getLogger(__name__)


def inspect_data(path: str | Path, *, unpack: str | Path | None = None) -> dict[str, Any]:
    """Counts and sizes of a set or a pair file, with a message in `damaged` for each bad image.

    A record set's or a pair file's images are also written to the new folder `unpack`.
    """
    path = Path(path)
    if (records_path := find_records(path)) is not None:
        records = RecordSet(records_path)
        unpacked = {"unpacked": unpack_records(records, Path(unpack))} if unpack else {}
        return inspect_faces(records) | unpacked
    if path.is_file() and path.suffix.lower() in PAIR_SUFFIXES:
        pairs = load_pairs(path)
        unpacked = {"unpacked": unpack_pairs(pairs, Path(unpack))} if unpack else {}
        return inspect_pairs(pairs) | unpacked
    if unpack:
        raise MSMLError(f"--unpack needs a record set or a pair file, and {path} is neither.")
    if path.is_file() and find_format(path) is None:
        raise MSMLError(f"{path} is no record set (.rec), pair file (.bin, .txt) or model.")
    name, source = open_source(path)
    if isinstance(source, FaceStream):
        return {"kind": name, "path": str(path)} | _inspect_stream(source)
    return inspect_faces(source) | {"kind": name, "path": str(getattr(source, "path", path))}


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
        "kind": "record set" if isinstance(faces, RecordSet) else "image folder",
        "path": str(getattr(faces, "path", "")),
        "images": len(faces),
        **_class_figures(classes, images_per_class),
        "sizes": dict(sizes.most_common()),
        "rendered_masks": rendered,
        "damaged": damaged,
    }


def _inspect_stream(stream: FaceStream) -> dict[str, Any]:
    if oddity := stream.oddity():
        logger.warning("%s", oddity)
    sizes: Counter[str] = Counter()
    images_per_class: Counter[tuple[Path, int]] = Counter()
    damaged, series = [], stream.series()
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


def inspect_pairs(pairs: PairSet) -> dict[str, Any]:
    sizes: Counter[str] = Counter()
    damaged = []
    for index in track(range(len(pairs.images)), "Checking", len(pairs.images)):
        try:
            sizes[_size(pairs.image(index))] += 1
        except DamagedRecordError as error:
            damaged.append(str(error))
    return {
        "kind": "pair file",
        "path": str(pairs.path),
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
    return {
        "classes": classes,
        "empty_classes": (classes or 0) - len(images_per_class),
        "images_per_person": _min_median_max(list(images_per_class.values())),
    }


def _min_median_max(counts: list[int]) -> dict[str, float] | None:
    if not counts:
        return None
    return {"min": min(counts), "median": statistics.median(counts), "max": max(counts)}
