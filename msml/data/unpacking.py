"""Turning record sets and pair files back into image files, without re-encoding."""

import re
from pathlib import Path

from msml.data.formats.record_set import RecordSet
from msml.data.pairs import PairSet
from msml.errors import DamagedRecordError, MSMLError
from msml.files import write_file
from msml.progress import track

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
