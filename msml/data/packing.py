"""Packing sets of any kind into one record set, with their images as they are encoded.

Packing decides whose images go into which class, draws verification pairs from the people who are
held out, and writes all of the new set's files or none.
"""

import bisect
import itertools
import logging
import math
import os
import random
import shutil
import tempfile
from array import array
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from itertools import zip_longest
from pathlib import Path
from typing import TypeVar

from filelock import FileLock, Timeout

from msml.data.formats import FolderSet, OFRecordParts, WebDatasetShards
from msml.data.formats.record_set import PEOPLE_FILE, write_names
from msml.data.formats.recordio import MAX_LABEL, write_records
from msml.data.formats.streams import Chunk, FaceStream
from msml.data.pairs import write_pairs
from msml.data.shared_people import Person, read_shared_people
from msml.data.sources import StoredSet, open_sets, person_name
from msml.errors import MSMLError
from msml.files import Paths, fold_name
from msml.image_files import is_image_name
from msml.images import decode_image

logger = logging.getLogger(__name__)

T = TypeVar("T")

_MAX_PAIRS_OF_A_KIND = 3000  # As in LFW.
_MIN_PAIRS_OF_A_KIND = 5  # Scoring needs a pair for each of ten folds.
_SEED = 0

_PAIRS_FILE = "pairs.bin"
_RENDERED = ("mask_out.rec", "mask.rec")
_INDICES = ("mask_out.idx", "mask.idx", "train.idx")
# train.rec comes last, because it is what marks a folder as a record set.
_SET_FILES = (PEOPLE_FILE, *_RENDERED, *_INDICES, "property", "train.rec")
_STAGING_PREFIX = ".partial-"
_LOCK_FILE = ".msml-pack.lock"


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
    """Pack one or more sets into a record set in InsightFace's layout, without re-encoding.

    Args:
        source: Folders of people, record sets, OFRecord parts or WebDataset shards.
        out: The folder for the new set.
        holdout: The share of the people, between 0 and 1, who go to `pairs.bin` instead.
        people: Where folders have several levels, whether the `top` or the `deepest` are people.
        ignore: Patterns for files and subfolders to pass over.
        any_size: Accept images that differ in size.
        same_people: A name or label means one person in all the sets.
        leave_out: Lists of shared people, from `msml-inspect`. Everyone in them is left out.
        join: Such lists too. Each row's two people get one class.

    Raises:
        MSMLError: If `out` holds faces, an image is damaged, or the sizes differ. Nothing is
            written then.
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
    changes_people = holdout is not None or leave_out or join
    if len(sets) == 1 and isinstance(sets[0].faces, FaceStream) and not changes_people:
        with suppress(_LabelGapError):  # The usual series of parts or shards takes one pass.
            return _pack_as_labelled(sets, out, any_size)
    if unlabelled := [each for each in sets if min(each.counts, default=-1) < 0]:
        if changes_people or any(max(each.counts, default=-1) >= 0 for each in sets):
            raise MSMLError(
                f"{unlabelled[0].path} has images without classes. They cannot be packed with "
                "those that have one, or held out, left out or joined. Pack that set on its own."
            )
        return _pack_as_labelled(sets, out, any_size)

    names, namesakes = _name_people(sets, same_people)
    links = read_shared_people(join, sets, need_both=True) + namesakes
    owners = _join_people(names, links, read_shared_people(leave_out, sets))
    counts: Counter[Person] = Counter()
    for (number, label), owner in owners.items():
        counts[owner] += sets[number].counts[label]
    held = _Holdout(counts, holdout)
    classes = {person: n for n, person in enumerate(p for p in counts if p not in held.people)}
    with new_record_set(out, with_pairs=bool(held.same)) as writer:
        for number, chunk in _checked_chunks(sets, any_size):
            kept = []
            for label, image, rendered in zip_longest(chunk.labels, chunk.images, chunk.rendered):
                if (person := owners.get((number, label))) in classes:
                    kept.append((classes[person], image, rendered))
                elif person is not None:
                    held.take(person, image)
            if kept:
                writer.add(*zip(*kept, strict=True))
        if held.same:
            write_pairs(writer.folder / _PAIRS_FILE, held.images(), held.same)
        write_names(writer.folder, [names[p] for p in classes], [names[p] for p in held.people])
    left_out, joined = len(names) - len(owners), len(owners) - len(counts)
    return PackSummary(
        writer.images, writer.classes, len(held.people), len(held.same), left_out, joined
    )


class _LabelGapError(Exception):
    """The labels have gaps, and so cannot serve as classes."""


def _pack_as_labelled(sets: Sequence[StoredSet], out: Path, any_size: bool) -> PackSummary:
    """Pack in one pass, with the labels as the classes."""
    labels: set[int] = set()
    with new_record_set(out) as writer:
        for _, chunk in _checked_chunks(sets, any_size):
            if max(chunk.labels) > MAX_LABEL:
                raise _LabelGapError
            labels.update(chunk.labels)
            writer.add(chunk.labels, chunk.images, chunk.rendered)
        if len(labels) < writer.classes:
            raise _LabelGapError
    if not writer.classes:
        logger.warning(
            "The images in %s have no classes, so the set serves only for hardening. "
            "If it is an archive of a folder per person, extract it and pack that folder.",
            sets[0].path,
        )
    return PackSummary(writer.images, writer.classes)


def _checked_chunks(sets: Sequence[StoredSet], any_size: bool) -> Iterator[tuple[int, Chunk]]:
    """Each chunk with its set's number, once its images are found sound and of one size.

    Loose files are all decoded, so that a bad one stops the packing and not the training. Of a
    packed set only the first image is.
    """
    first: tuple[str, str] | None = None
    for number, each in enumerate(sets):
        is_loose = isinstance(each.faces, FolderSet)
        for count, chunk in enumerate(each.chunks("Packing", with_rendered=True)):
            for at in range(len(chunk.images) if is_loose else int(count == 0)):
                where = chunk.describe(at)
                try:
                    size = "{1}×{0}".format(*decode_image(chunk.images[at], name=where).shape)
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
            yield number, chunk


def _refuse_a_set_as_output(out: Path, sets: Sequence[StoredSet]) -> None:
    """Refuse an OUT that holds other faces, as the last source does when OUT is forgotten."""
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


# Whose images go into which class.


def _name_people(
    sets: Sequence[StoredSet], same_people: bool
) -> tuple[dict[Person, str], list[list[Person]]]:
    """Everyone's name and, with `same_people`, the pairs who share one across two sets.

    Otherwise a name that occurs in two sets makes every name begin with its set's number.
    """
    names = {
        (number, label): person_name(each.faces, label)
        for number, each in enumerate(sets)
        for label in each.counts
    }
    first: dict[str, Person] = {}
    key = str if same_people else fold_name
    pairs = ([first.setdefault(key(name), person), person] for person, name in names.items())
    namesakes = [[earlier, later] for earlier, later in pairs if earlier[0] != later[0]]
    if same_people or not namesakes:
        return names, namesakes
    prefixes = [f"set{n + 1:0{len(str(len(sets)))}d}" for n in range(len(sets))]
    listed = ", ".join(f"{prefixes[n]} from {each.path}" for n, each in enumerate(sets[:4]))
    logger.warning(
        f"{len(namesakes):,} names or labels occur in more than one set ({listed}). That makes "
        "nobody the same person. If a name does mean one person in all, use --same-people."
    )
    return {person: f"{prefixes[person[0]]}-{name}" for person, name in names.items()}, []


def _join_people(
    people: Collection[Person], links: list[list[Person]], leave_out: list[list[Person]]
) -> dict[Person, Person]:
    """For each person who stays, the earliest of those linked with them, whose class they get."""
    parents = {person: person for person in people}

    def earliest(person: Person) -> Person:  # Union-find, with path halving.
        while parents[person] != person:
            parents[person] = parents[parents[person]]
            person = parents[person]
        return person

    for link in links:
        earlier, later = sorted(map(earliest, link))
        parents[later] = earlier
    gone = {earliest(person) for row in leave_out for person in row}
    owners = {person: earliest(person) for person in people if earliest(person) not in gone}
    if not owners:
        raise MSMLError("Everyone is left out, so there is nothing to pack. Shorten the list.")
    return owners


# Holding people out, and drawing pairs from them.


class _Holdout:
    """The people who are kept out of training, if there is a `share`, and their pairs.

    The pairs are drawn before any image is read, so that only those in a pair are kept in memory.
    Until then, an image is known by its person and its place among that person's images.
    """

    def __init__(self, counts: dict[Person, int], share: float | None) -> None:
        self.people: dict[Person, int] = {}
        """How many of each one's images have been taken."""
        self.same: list[bool] = []
        self._places: list[tuple[Person, int]] = []
        if share is not None:
            self.people = dict.fromkeys(_choose_people(counts, share), 0)
            places = [[(person, n) for n in range(counts[person])] for person in self.people]
            self._places, self.same = _draw_pairs(places)
        self._images = dict.fromkeys(self._places, b"")

    def take(self, person: Person, image: bytes) -> None:
        if (place := (person, self.people[person])) in self._images:
            self._images[place] = image
        self.people[person] += 1

    def images(self) -> list[bytes]:
        return [self._images[place] for place in self._places]


def _choose_people(image_counts: dict[Person, int], share: float) -> list[Person]:
    """About `share` of the people with one image, and of those with more; always the same ones."""
    if not 0 < share < 1:
        raise MSMLError(f"The holdout share must lie between 0 and 1, such as 0.1, not {share:g}.")
    rng = random.Random(_SEED)
    single = [person for person, count in image_counts.items() if count == 1]
    several = [person for person, count in image_counts.items() if count > 1]
    chosen = rng.sample(several, min(len(several), max(2, round(share * len(several)))))
    chosen += rng.sample(single, round(share * len(single)))
    if len(image_counts) - len(chosen) < 2:
        raise MSMLError(
            f"Holding out {len(chosen)} of {len(image_counts)} people leaves fewer than two to "
            "train on. Lower the share, or add people."
        )
    return sorted(chosen)


def _draw_pairs(people: Sequence[Sequence[T]]) -> tuple[list[T], list[bool]]:
    """Distinct pairs of the people's images, genuine and impostor in turn, and their flags."""
    rng = random.Random(_SEED)
    counts = [len(images) for images in people]
    genuine = sum(math.comb(count, 2) for count in counts)
    impostor = math.comb(sum(counts), 2) - genuine
    wanted = min(genuine, impostor, _MAX_PAIRS_OF_A_KIND)
    if wanted < _MIN_PAIRS_OF_A_KIND:
        raise MSMLError(
            f"The {len(people)} people held out give only {2 * wanted} pairs, and scoring needs "
            f"{2 * _MIN_PAIRS_OF_A_KIND}. Raise the share, or add more images of each person."
        )
    pairs = zip(_genuine_pairs(people, rng), _impostor_pairs(people, rng), strict=False)
    drawn = list(itertools.islice(pairs, wanted))
    rng.shuffle(drawn)  # Folds are cut in order, and should be alike.
    return [image for same, other in drawn for image in (*same, *other)], [True, False] * wanted


def _genuine_pairs(people: Sequence[Sequence[T]], rng: random.Random) -> Iterator[tuple[T, T]]:
    """A pair from each person in turn, so that those with many images do not fill the list."""
    waiting = [_shuffled_pairs(images, rng) for images in rng.sample(people, len(people))]
    while waiting:
        turn = [(pairs, pair) for pairs in waiting if (pair := next(pairs, None))]
        yield from (pair for _, pair in turn)
        waiting = [pairs for pairs, _ in turn]


def _shuffled_pairs(images: Sequence[T], rng: random.Random) -> Iterator[tuple[T, T]]:
    order = rng.sample(images, len(images))
    for gap in range(1, len(order)):
        yield from zip(order, order[gap:], strict=False)


def _impostor_pairs(people: Sequence[Sequence[T]], rng: random.Random) -> Iterator[tuple[T, T]]:
    seen = set()
    while True:
        a, b = rng.sample(range(len(people)), 2)
        i, j = rng.randrange(len(people[a])), rng.randrange(len(people[b]))
        pair = frozenset({(a, i), (b, j)})
        if pair not in seen:
            seen.add(pair)
            yield people[a][i], people[b][j]


# Writing the record set.


class _SetWriter:
    """Writes InsightFace's layout, from images in any order of their classes."""

    def __init__(self, folder: Path, files: ExitStack) -> None:
        self.folder = folder
        """Where the set's other files are to be written."""
        self.images = 0
        self.classes = 0
        self._open = cache(lambda name: files.enter_context(write_records(folder / name)))
        self._records = self._open("train.rec")
        self._first_image = b""
        # Each person's first key, for as long as the classes have only risen.
        self._first_keys: array[int] | None = array("q")

    def add(
        self,
        labels: Sequence[int],
        images: Sequence[bytes],
        rendered: Sequence[Sequence[bytes] | None] = (),
    ) -> None:
        """Append encoded images, with their classes or -1, and any rendered face masks."""
        key = self.images + 1
        self._records.write_many(key, labels, images)
        for at, pictures in enumerate(rendered):
            for name, picture in zip(_RENDERED, pictures or (), strict=False):
                self._open(name).write(key + at, labels[at], picture)
        self._first_image = self._first_image or images[0]
        if labels[0] < self.classes - 1 or sorted(labels) != list(labels):
            self._first_keys = None
        if self._first_keys is not None:
            new = (label for label in dict.fromkeys(labels) if label >= self.classes)
            self._first_keys.extend(key + bisect.bisect_left(labels, label) for label in new)
        self.images += len(images)
        self.classes = max(self.classes, max(labels) + 1)

    def finish(self) -> None:
        """Write the header, and a range of keys for each person if their images lie together."""
        if not self.images:
            raise MSMLError("There are no images to pack.")
        end, first_keys = self.images + 1, self._first_keys or ()
        self._records.write(0, (end, end + len(first_keys)))
        for key, keys in enumerate(itertools.pairwise(itertools.chain(first_keys, [end])), end):
            self._records.write(key, keys)
        if self.classes:
            height, width, _ = decode_image(self._first_image).shape
            (self.folder / "property").write_text(f"{self.classes},{height},{width}\n")


@contextmanager
def new_record_set(folder: Path, with_pairs: bool = False) -> Iterator[_SetWriter]:
    """Write in a hidden folder, and move the files to `folder` once all are whole."""
    names = (_PAIRS_FILE, *_SET_FILES) if with_pairs else _SET_FILES
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with _only_writer(folder):
            for abandoned in folder.glob(f"{_STAGING_PREFIX}*"):
                shutil.rmtree(abandoned, ignore_errors=True)
            for name in reversed(names):
                if (folder / name).exists():
                    raise MSMLError(
                        f"{folder / name} already exists. Choose another folder, or delete it."
                    )
            with tempfile.TemporaryDirectory(prefix=_STAGING_PREFIX, dir=folder) as temporary:
                staging = Path(temporary)
                with ExitStack() as files:
                    writer = _SetWriter(staging, files)
                    yield writer
                    writer.finish()
                written = [staging / name for name in names if (staging / name).exists()]
                for file in written:
                    with file.open("rb+") as opened:
                        os.fsync(opened.fileno())
                for file in written:
                    file.replace(folder / file.name)
    except OSError as error:
        raise MSMLError(f"Cannot write to {folder}: {error.strerror}.") from error


@contextmanager
def _only_writer(folder: Path) -> Iterator[None]:
    """Lock `folder`, since two writers could each leave half a set there.

    The system frees a killed writer's lock, so whatever is staged once we hold it is abandoned.
    """
    lock = FileLock(folder / _LOCK_FILE)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise MSMLError(
            f"Another msml-pack is writing to {folder}. Wait for it, or choose another folder."
        ) from None
    try:
        yield
    finally:
        with suppress(OSError):  # Windows refuses, and deletes the file on release.
            (folder / _LOCK_FILE).unlink()
        lock.release()
