"""Packing folders of images, OFRecord parts and WebDataset shards into a record set."""

import itertools
import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from msml.data.formats import FORMATS
from msml.data.formats.folders import FolderSet
from msml.data.formats.people_file import write_names
from msml.data.formats.recordio import MAX_RECORD_BYTES
from msml.data.formats.streams import Batch, FaceStream
from msml.data.holdout import choose_people, draw_pairs
from msml.data.pairs import write_pairs
from msml.data.set_writing import PAIRS_FILE, SetWriter, new_record_set
from msml.errors import MSMLError
from msml.files import Paths, as_paths
from msml.images import decode_image
from msml.progress import track

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PackSummary:
    images: int
    classes: int
    held_out_people: int
    pairs: int


def pack(source: Paths, out: str | Path, holdout: float | None = None) -> PackSummary:
    """Pack a folder per person, or OFRecord or WebDataset files or their folder, as encoded.

    A `holdout` share of the people goes to `pairs.bin` instead.
    """
    paths = as_paths(source)
    if (stream := find_stream(paths)) is not None:
        return _pack_stream(stream, Path(out), holdout)
    if len(paths) != 1:
        raise MSMLError(
            f"Got {len(paths)} sources. Give one folder that holds a folder for each person, "
            "or existing files of one kind: OFRecord parts or WebDataset shards."
        )
    return pack_folders(paths[0], out, holdout)


def find_stream(paths: Sequence[Path]) -> FaceStream | None:
    """All of `paths` as one stream, if they are in the same format that is read in order."""
    for _, find, kind in FORMATS:
        if isinstance(kind, type) and issubclass(kind, FaceStream):
            found = [find(path) for path in paths]
            if found and all(found):
                return kind(list(dict.fromkeys(itertools.chain(*found))))
    return None


def pack_folders(folders: str | Path, out: str | Path, holdout: float | None = None) -> PackSummary:
    """Pack a folder per person as it is encoded. A `holdout` share goes to `pairs.bin` instead."""
    people = _files_by_person(Path(folders))
    held_out: dict[str, list[Path]] = {}
    pair_files: list[Path] = []
    same: list[bool] = []
    if holdout is not None:
        names = list(people)
        chosen = choose_people([len(files) for files in people.values()], holdout)
        held_out = {names[person]: people.pop(names[person]) for person in chosen}
        pair_files, same = draw_pairs(list(held_out.values()))
    read = _CheckedReader()
    with new_record_set(Path(out), with_pairs=bool(same)) as writer:
        if same:
            images = {file: read(file) for file in dict.fromkeys(pair_files)}
            write_pairs(writer.folder / PAIRS_FILE, (images[file] for file in pair_files), same)
        tracked = track(people.items(), "Packing", len(people))
        _add_people(writer, ((name, map(read, files)) for name, files in tracked), list(held_out))
    return PackSummary(writer.images, writer.classes, len(held_out), len(same))


def write_record_set(folder: str | Path, people: Iterable[tuple[str, Iterable[bytes]]]) -> None:
    """Pack each person's name and encoded images. Nothing is overwritten or left half done."""
    with new_record_set(Path(folder)) as writer:
        _add_people(writer, people, held_out=[])


def _add_people(
    writer: SetWriter, people: Iterable[tuple[str, Iterable[bytes]]], held_out: list[str]
) -> None:
    names: list[str] = []
    for name, images in people:
        for image in images:
            writer.add([len(names)], [image])
        if writer.classes > len(names):
            names.append(name)
    write_names(writer.folder, names, held_out)


def _files_by_person(root: Path) -> dict[str, list[Path]]:
    if not root.is_dir():
        raise MSMLError(
            f"{root} is no folder. Give one that holds a folder for each person, "
            "OFRecord parts (part-00000) or WebDataset shards (.tar, .tar.gz)."
        )
    faces = FolderSet(root)
    if not faces.people:
        raise MSMLError(
            f"The images in {root} are not sorted by person. Put them in a folder for each, "
            f"such as {root / 'alice' / '001.jpg'}."
        )
    if faces.holds_parts:
        raise MSMLError(
            f"The folders in {root} ({', '.join(faces.people[:3])}) are parts of a set, not "
            "people. Pack one of them, or move all the people's folders into one."
        )
    groups = itertools.groupby(range(len(faces)), faces.label)
    return {faces.people[label]: list(map(faces.file, indices)) for label, indices in groups}


class _CheckedReader:
    """Reads image files, so that a bad one stops the packing and not the training."""

    def __init__(self) -> None:
        self._first_shape: tuple[int, ...] = ()
        self._warned = False

    def __call__(self, file: Path) -> bytes:
        try:
            if file.stat().st_size >= MAX_RECORD_BYTES:
                raise MSMLError(f"it is over the limit of {MAX_RECORD_BYTES >> 20} MiB")
            data = file.read_bytes()
            height, width, _ = shape = decode_image(data).shape
        except (MSMLError, OSError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            raise MSMLError(f"Cannot pack {file}: {cause}. Replace or remove it.") from None
        self._first_shape = self._first_shape or shape
        if not self._warned and (height != width or shape != self._first_shape):
            self._warned = True
            logger.warning(
                "%s is %d×%d, but aligned faces are square and of one size. "
                "If these are photos, run msml-align first.",
                file,
                width,
                height,
            )
        return data


def _pack_stream(stream: FaceStream, out: Path, holdout: float | None) -> PackSummary:
    stream.warn_of_odd_files()
    held_out = pairs = 0
    with new_record_set(out, with_pairs=holdout is not None) as writer:
        if holdout is not None:
            held_out, pairs = _add_with_holdout(writer, stream, holdout)
        else:
            for batch in stream.batches("Packing"):
                if not writer.images:
                    _check_first_image(batch)
                writer.add(batch.labels, batch.images)
    if not writer.classes:
        logger.warning(
            "The images in %s have no classes, so the set serves only for hardening. "
            "If it is an archive of a folder per person, extract it and pack that folder.",
            stream.files[0],
        )
    return PackSummary(writer.images, writer.classes, held_out, pairs)


def _check_first_image(batch: Batch) -> None:
    """The only one that is decoded, since the set states its size."""
    try:
        decode_image(batch.images[0])
    except MSMLError as error:
        raise MSMLError(f"Cannot pack {batch.describe(0)}: {error}.") from None


def _add_with_holdout(writer: SetWriter, stream: FaceStream, share: float) -> tuple[int, int]:
    """Reads the stream twice, and gives the numbers of people held out and of pairs."""
    counts: Counter[int] = Counter()
    for batch in stream.batches("Counting"):
        if not counts:
            _check_first_image(batch)
        counts.update(batch.labels)
    if min(counts) < 0:
        raise MSMLError(f"A holdout needs classes, and {stream.files[0]} has none.")
    labels = sorted(counts)
    chosen = [labels[person] for person in choose_people([counts[n] for n in labels], share)]
    # An image is known by its class, and its place among the images of that class.
    drawn, same = draw_pairs([[(label, n) for n in range(counts[label])] for label in chosen])
    images = dict.fromkeys(drawn, b"")
    kept = {label: new for new, label in enumerate(sorted(counts.keys() - set(chosen)))}
    places: defaultdict[int, itertools.count[int]] = defaultdict(itertools.count)
    for batch in stream.batches("Packing"):
        samples = list(zip(batch.labels, batch.images, strict=True))
        for label, image in samples:
            if label not in kept and (place := (label, next(places[label]))) in images:
                images[place] = image
        if training := [(kept[label], image) for label, image in samples if label in kept]:
            writer.add(*zip(*training, strict=True))
    write_pairs(writer.folder / PAIRS_FILE, (images[place] for place in drawn), same)
    write_names(writer.folder, list(map(str, kept)), list(map(str, chosen)))
    return len(chosen), len(same)
