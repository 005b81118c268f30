"""Packing sets of any kind into one record set, with their images as they are encoded."""

import logging
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

from msml.data.formats import FolderSet, OFRecordParts, WebDatasetShards
from msml.data.formats.people_file import write_names
from msml.data.formats.recordio import MAX_LABEL
from msml.data.formats.streams import FaceStream
from msml.data.holdout import choose_people, draw_pairs
from msml.data.pairs import write_pairs
from msml.data.set_writing import PAIRS_FILE, new_record_set
from msml.data.shared_people import Person, read_shared_people
from msml.data.sources import Batch, StoredSet, open_sets
from msml.errors import MSMLError
from msml.files import Paths, fold_name
from msml.image_files import is_image_name
from msml.images import decode_image

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PackSummary:
    """What was written. `joined_people` counts those who went into another's class."""

    images: int
    classes: int
    held_out_people: int = 0
    pairs: int = 0
    left_out_people: int = 0
    joined_people: int = 0


def pack(
    source: Paths,
    out: str | Path,
    holdout: float | None = None,
    *,
    people: str | None = None,
    ignore: Sequence[str] = (),
    any_size: bool = False,
    same_people: bool = False,
    leave_out: Paths = (),
    join: Paths = (),
) -> PackSummary:
    """Pack one or more sets of any kind into a record set in the folder `out`, as encoded.

    Each set has its own people, unless `same_people` says that a name or label means one person in
    all. `leave_out` and `join` are lists of shared people, as `msml-inspect` writes them. A
    `holdout` share of the people goes to `pairs.bin` instead. In a folder, `people` are the `top`
    or the `deepest` folders, and `ignore` holds patterns to pass over.

    Raises `MSMLError`, and writes nothing, if `out` holds faces, an image is damaged, or the sizes
    differ without `any_size`.
    """
    sets = open_sets(source, people, ignore, same_people)
    return pack_sets(sets, Path(out), holdout, any_size, same_people, leave_out, join)


pack_folders = pack


def pack_sets(
    sets: Sequence[StoredSet],
    out: Path,
    holdout: float | None,
    any_size: bool,
    same_people: bool,
    leave_out: Paths,
    join: Paths,
) -> PackSummary:
    """`pack`, for sets that are open."""
    out = out.expanduser()
    _refuse_a_set_as_output(out, sets)
    batches = _checked_batches(sets, any_size)
    changes_people = holdout is not None or leave_out or join
    if len(sets) == 1 and isinstance(sets[0].faces, FaceStream) and not changes_people:
        with suppress(_LabelsHaveGapsError):
            return _pack_as_labelled(sets, batches, out)
        batches = _checked_batches(sets, any_size)
    if unlabelled := [each for each in sets if min(each.counts, default=-1) < 0]:
        if changes_people or any(max(each.counts, default=-1) >= 0 for each in sets):
            raise MSMLError(
                f"{unlabelled[0].path} has images without classes. They cannot be packed with "
                "those that have one, or held out, left out or joined. Pack that set on its own."
            )
        return _pack_as_labelled(sets, batches, out)

    owners, names, left_out = _sort_out_people(sets, same_people, leave_out, join)
    counts: Counter[Person] = Counter()
    for (number, label), owner in owners.items():
        counts[owner] += sets[number].counts[label]
    everyone = list(counts)
    chosen: list[Person] = []
    drawn: list[tuple[Person, int]] = []
    same: list[bool] = []
    if holdout is not None:
        chosen = [everyone[at] for at in choose_people(list(counts.values()), holdout)]
        # An image is known by its person, and its place among that person's images.
        drawn, same = draw_pairs([[(each, n) for n in range(counts[each])] for each in chosen])
    paired, seen = dict.fromkeys(drawn, b""), dict.fromkeys(chosen, 0)
    classes = {each: new for new, each in enumerate(each for each in everyone if each not in seen)}
    with new_record_set(out, with_pairs=bool(same)) as writer:
        for number, batch in batches:
            kept = []
            for label, image, rendered in zip_longest(batch.labels, batch.images, batch.rendered):
                if (person := owners.get((number, label))) in classes:
                    kept.append((classes[person], image))
                    if rendered:
                        writer.add_rendered(writer.images + len(kept), classes[person], rendered)
                elif person is not None:
                    if (person, seen[person]) in paired:
                        paired[person, seen[person]] = image
                    seen[person] += 1
            if kept:
                writer.add(*zip(*kept, strict=True))
        if same:
            write_pairs(writer.folder / PAIRS_FILE, (paired[place] for place in drawn), same)
        write_names(writer.folder, *([names[each] for each in some] for some in (classes, chosen)))
    joined = len(owners) - len(counts)
    return PackSummary(writer.images, writer.classes, len(chosen), len(same), left_out, joined)


def _refuse_a_set_as_output(out: Path, sets: Sequence[StoredSet]) -> None:
    """When OUT is forgotten, the last source takes its place. The sources may lie within OUT."""
    sources = {file.resolve() for each in sets for file in each.files if file.suffix != ".rec"}
    found = [out] if out.is_file() else []
    for folder, folders, files in os.walk(out, followlinks=True):
        for names in folders, files:
            visible = (name for name in names if not name.startswith("."))
            names[:] = [name for name in visible if Path(folder, name).resolve() not in sources]
        is_top = Path(folder) == out  # Other record sets may lie below, as in data/ and data/ms1m/.
        found = [
            Path(folder, name)
            for name in files
            if is_image_name(name)
            or (is_top and name.lower().endswith(".rec"))
            or any(kind.file_name.fullmatch(name) for kind in (OFRecordParts, WebDatasetShards))
        ]
        if found:
            break
    if found:
        raise MSMLError(
            f"{found[0]} already exists, so {out} may be a set of faces, and nothing is written "
            "there. The last argument is OUT: end the command with a new or empty folder."
        )


def _sort_out_people(
    sets: Sequence[StoredSet], same_people: bool, leave_out: Paths, join: Paths
) -> tuple[dict[Person, Person], dict[Person, str], int]:
    """Whose class each person who stays goes into; everyone's name; and how many are left out."""
    names = {(n, label): each.name(label) for n, each in enumerate(sets) for label in each.counts}
    leaders = {person: person for person in names}

    def leader(person: Person) -> Person:
        while leaders[person] != person:
            leaders[person] = leaders[leaders[person]]
            person = leaders[person]
        return person

    links = read_shared_people(join, sets, need_both=True)
    first: dict[str, Person] = {}
    key = str if same_people else fold_name
    namesakes = [[first.setdefault(key(name), person), person] for person, name in names.items()]
    namesakes = [pair for pair in namesakes if pair[0][0] != pair[1][0]]
    if same_people:
        links += namesakes
    elif namesakes:
        prefixes = [f"set{n + 1:0{len(str(len(sets)))}d}" for n in range(len(sets))]
        names = {person: f"{prefixes[person[0]]}-{name}" for person, name in names.items()}
        listed = ", ".join(f"{prefixes[n]} from {each.path}" for n, each in enumerate(sets[:4]))
        logger.warning(
            f"{len(namesakes):,} names or labels occur in more than one set ({listed}). That makes "
            "nobody the same person. If a name does mean one person in all, use --same-people."
        )
    for link in links:
        earlier, later = sorted(map(leader, link))
        leaders[later] = earlier
    gone = {leader(person) for row in read_shared_people(leave_out, sets) for person in row}
    owners = {person: leader(person) for person in names if leader(person) not in gone}
    if not owners:
        raise MSMLError("Everyone is left out, so there is nothing to pack. Shorten the list.")
    return owners, names, len(names) - len(owners)


def _checked_batches(sets: Sequence[StoredSet], any_size: bool) -> Iterator[tuple[int, Batch]]:
    """Each batch, and its set's number. Loose files are all decoded, so that a bad one stops the
    packing and not the training. Of a packed set only the first image is."""
    first: tuple[str, str] | None = None
    for number, each in enumerate(sets):
        is_loose = isinstance(each.faces, FolderSet)
        for count, batch in enumerate(each.batches("Packing", with_rendered=True)):
            for at in range(len(batch.images) if is_loose else int(count == 0)):
                where = batch.describe(at)
                try:
                    size = "{1}×{0}".format(*decode_image(batch.images[at], name=where).shape)
                except MSMLError as error:
                    raise MSMLError(
                        f"Cannot pack {where}: {error}. Replace or remove it."
                    ) from None
                first = first or (where, size)
                if size != first[1] and not any_size:
                    raise MSMLError(
                        f"{where} is {size} and {first[0]} is {first[1]}, but aligned faces are "
                        "of one size. Run msml-align first, or add --no-align."
                    )
            yield number, batch


class _LabelsHaveGapsError(Exception):
    """So they cannot serve as classes."""


def _pack_as_labelled(
    sets: Sequence[StoredSet], batches: Iterator[tuple[int, Batch]], out: Path
) -> PackSummary:
    """The usual series of parts or shards takes one pass."""
    labels: set[int] = set()
    with new_record_set(out) as writer:
        for _, batch in batches:
            if max(batch.labels) > MAX_LABEL:
                raise _LabelsHaveGapsError
            labels.update(batch.labels)
            writer.add(batch.labels, batch.images)
        if len(labels) < writer.classes:
            raise _LabelsHaveGapsError
    if not writer.classes:
        logger.warning(
            "The images in %s have no classes, so the set serves only for hardening. "
            "If it is an archive of a folder per person, extract it and pack that folder.",
            sets[0].path,
        )
    return PackSummary(writer.images, writer.classes)
