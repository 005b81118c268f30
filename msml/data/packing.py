"""Packing folders of images, OFRecord parts and WebDataset shards into a record set."""

import itertools
import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from msml.data.faces import UNLABELLED
from msml.data.formats import find_stream
from msml.data.formats.folders import FolderSet
from msml.data.formats.people_file import write_names
from msml.data.formats.recordio import MAX_LABEL, MAX_RECORD_BYTES
from msml.data.formats.streams import Chunk, FaceStream
from msml.data.holdout import choose_people, draw_pairs
from msml.data.pairs import write_pairs
from msml.data.set_writing import PAIRS_FILE, SetWriter, new_record_set
from msml.errors import MSMLError
from msml.files import Paths, as_paths
from msml.images import decode_image
from msml.progress import track

logger = logging.getLogger(__name__)

# In a stream: a prefix for the series, where labels alone would not do, and the label.
_Person = tuple[str, int]


@dataclass(frozen=True)
class PackSummary:
    images: int
    classes: int
    held_out_people: int
    pairs: int


def pack(
    source: Paths,
    out: str | Path,
    holdout: float | None = None,
    *,
    people: str | None = None,
    ignore: Sequence[str] = (),
    any_size: bool = False,
    same_people: bool = False,
) -> PackSummary:
    """Pack a folder per person, or OFRecord or WebDataset files or their folder, as encoded.

    A `holdout` share of the people goes to `pairs.bin` instead. Each series of files has its own
    people, unless `same_people`. The rest is for `pack_folders`.
    """
    paths = as_paths(source)
    if (stream := find_stream(paths)) is not None:
        if people or ignore:
            raise MSMLError("--people and --ignore are for folders of images. Leave them out.")
        if (oddity := stream.oddity()) and any(path.is_dir() for path in paths):
            raise MSMLError(f"{oddity} To pack them all the same, or only some, name the files.")
        return _pack_stream(stream, Path(out), holdout, same_people)
    if len(paths) != 1:
        raise MSMLError(
            f"Got {len(paths)} sources. Give one folder that holds a folder for each person, "
            "or existing files of one kind: OFRecord parts or WebDataset shards."
        )
    return pack_folders(paths[0], out, holdout, people=people, ignore=ignore, any_size=any_size)


def pack_folders(
    folders: str | Path | FolderSet,
    out: str | Path,
    holdout: float | None = None,
    *,
    people: str | None = None,
    ignore: Sequence[str] = (),
    any_size: bool = False,
) -> PackSummary:
    """Pack a folder per person as it is encoded. A `holdout` share goes to `pairs.bin` instead.

    `people` are the `top` or the `deepest` folders. `ignore` holds patterns to pass over. A photo
    among the crops is refused, unless `any_size`.
    """
    faces = folders if isinstance(folders, FolderSet) else open_people(folders, people, ignore)
    kept: dict[str, list[Path]] = {name: [] for name in faces.people}
    for index in range(len(faces)):
        kept[faces.people[faces.label(index)]].append(faces.file(index))
    held_out: dict[str, list[Path]] = {}
    pair_files: list[Path] = []
    same: list[bool] = []
    if holdout is not None:
        chosen = choose_people([len(files) for files in kept.values()], holdout)
        held_out = {faces.people[person]: kept.pop(faces.people[person]) for person in chosen}
        pair_files, same = draw_pairs(list(held_out.values()))
    read = _CheckedReader(any_size)
    with new_record_set(Path(out), with_pairs=bool(same)) as writer:
        if same:
            images = {file: read(file) for file in dict.fromkeys(pair_files)}
            write_pairs(writer.folder / PAIRS_FILE, (images[file] for file in pair_files), same)
        for label, files in enumerate(track(kept.values(), "Packing", len(kept))):
            for file in files:
                writer.add([label], [read(file)])
        write_names(writer.folder, list(kept), list(held_out))
    return PackSummary(writer.images, writer.classes, len(held_out), len(same))


def open_people(root: str | Path, people: str | None, ignore: Sequence[str]) -> FolderSet:
    root = Path(root)
    if not root.is_dir():
        raise MSMLError(
            f"{root} is no folder. Give one that holds a folder for each person, "
            "OFRecord parts (part-00000) or WebDataset shards (.tar, .tar.gz)."
        )
    faces = FolderSet(root, people, ignore)
    if not faces.people:
        raise MSMLError(
            f"The images in {root} are not sorted by person. Put them in a folder for each, "
            f"such as {root / 'alice' / '001.jpg'}."
        )
    return faces


class _CheckedReader:
    """Reads image files, so that a bad one stops the packing and not the training."""

    def __init__(self, any_size: bool) -> None:
        self._any_size = any_size
        self._first: tuple[Path, int, int] | None = None

    def __call__(self, file: Path) -> bytes:
        try:
            if file.stat().st_size >= MAX_RECORD_BYTES:
                raise MSMLError(f"it is over the limit of {MAX_RECORD_BYTES >> 20} MiB")
            data = file.read_bytes()
            height, width, _ = decode_image(data, name=str(file)).shape
        except (MSMLError, OSError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            raise MSMLError(f"Cannot pack {file}: {cause}. Replace or remove it.") from None
        first = self._first = self._first or (file, width, height)
        if (width, height) != first[1:] and not self._any_size:
            raise MSMLError(
                f"{file} is {width}×{height} and {first[0]} is {first[1]}×{first[2]}, but aligned "
                "faces are of one size. Run msml-align first, or add --no-align."
            )
        return data


def _pack_stream(
    stream: FaceStream, out: Path, holdout: float | None, same_people: bool
) -> PackSummary:
    series = dict.fromkeys(stream.files, stream.files[0]) if same_people else stream.series()
    writer, held_out, pairs = None, 0, 0
    if holdout is None and len(set(series.values())) == 1:
        with suppress(_LabelsHaveGapsError), new_record_set(out) as attempt:
            _add_as_labelled(attempt, stream)
            writer = attempt
    if writer is None:
        with new_record_set(out, with_pairs=holdout is not None) as writer:
            held_out, pairs = _add_renumbered(writer, stream, series, holdout)
    if not writer.classes:
        logger.warning(
            "The images in %s have no classes, so the set serves only for hardening. "
            "If it is an archive of a folder per person, extract it and pack that folder.",
            stream.files[0],
        )
    return PackSummary(writer.images, writer.classes, held_out, pairs)


def _check_first_image(chunk: Chunk) -> None:
    """The only one that is decoded, since the set states its size."""
    try:
        decode_image(chunk.images[0])
    except MSMLError as error:
        raise MSMLError(f"Cannot pack {chunk.describe(0)}: {error}.") from None


class _LabelsHaveGapsError(Exception):
    """So they cannot serve as classes."""


def _add_as_labelled(writer: SetWriter, stream: FaceStream) -> None:
    """The usual set takes one pass."""
    labels: set[int] = set()
    for chunk in stream.chunks("Packing"):
        if not writer.images:
            _check_first_image(chunk)
        if max(chunk.labels) > MAX_LABEL:
            raise _LabelsHaveGapsError
        labels.update(chunk.labels)
        writer.add(chunk.labels, chunk.images)
    if len(labels) < writer.classes:
        raise _LabelsHaveGapsError


def _add_renumbered(
    writer: SetWriter, stream: FaceStream, series: dict[Path, Path], holdout: float | None
) -> tuple[int, int]:
    """Reads the stream twice, and gives the numbers of people held out and of pairs."""
    counts, prefixes = _count_people(stream, series)
    people = sorted(counts)
    if people[0][1] == UNLABELLED:
        if holdout is not None:
            raise MSMLError(f"A holdout needs classes, and {stream.files[0]} has none.")
        _add_as_labelled(writer, stream)
        return 0, 0
    chosen: list[_Person] = []
    drawn: list[tuple[_Person, int]] = []
    same: list[bool] = []
    if holdout is not None:
        chosen = [people[at] for at in choose_people([counts[each] for each in people], holdout)]
        # An image is known by its person, and its place among that person's images.
        drawn, same = draw_pairs([[(each, n) for n in range(counts[each])] for each in chosen])
    images = dict.fromkeys(drawn, b"")
    kept = {person: new for new, person in enumerate(sorted(counts.keys() - set(chosen)))}
    places: defaultdict[_Person, itertools.count[int]] = defaultdict(itertools.count)
    for chunk in stream.chunks("Packing"):
        owners = [(prefixes[chunk.file], label) for label in chunk.labels]
        samples = list(zip(owners, chunk.images, strict=True))
        for person, image in samples:
            if person not in kept and (place := (person, next(places[person]))) in images:
                images[place] = image
        if training := [(kept[person], image) for person, image in samples if person in kept]:
            writer.add(*zip(*training, strict=True))
    if same:
        write_pairs(writer.folder / PAIRS_FILE, (images[place] for place in drawn), same)
    names = ([f"{prefix}{label}" for prefix, label in some] for some in (kept, chosen))
    write_names(writer.folder, *names)
    return len(chosen), len(same)


def _count_people(
    stream: FaceStream, series: dict[Path, Path]
) -> tuple[Counter[_Person], dict[Path, str]]:
    """Each person's number of images, and the prefix of each file's people."""
    found: defaultdict[Path, Counter[int]] = defaultdict(Counter)
    for chunk in stream.chunks("Counting"):
        if not found:
            _check_first_image(chunk)
        found[series[chunk.file]].update(chunk.labels)
    uses = Counter(label for labels in found.values() for label in labels if label >= 0)
    prefixes = dict.fromkeys(series.values(), "")
    if shared := sum(count > 1 for count in uses.values()):
        digits = len(str(len(prefixes)))
        prefixes = {first: f"set{n:0{digits}d}-" for n, first in enumerate(prefixes, 1)}
        listed = ", ".join(f"{prefixes[first][:-1]} from {first}" for first in list(found)[:4])
        logger.warning(
            f"These files are {len(found)} series ({listed}), and {shared:,} labels occur in "
            "more than one. Each series' people get classes of their own. If a label means the "
            "same person in all, pack again with --same-people."
        )
    counts: Counter[_Person] = Counter()
    for first, labels in found.items():
        counts.update({(prefixes[first], label): count for label, count in labels.items()})
    return counts, {file: prefixes[first] for file, first in series.items()}
