"""Packing sets of any kind into one record set, with their images as they are encoded."""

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
from collections.abc import Iterator, Sequence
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
from msml.data.formats.streams import FaceStream
from msml.data.pairs import write_pairs
from msml.data.shared_people import Person, read_shared_people
from msml.data.sources import Batch, StoredSet, open_sets
from msml.errors import MSMLError
from msml.files import Paths, fold_name
from msml.image_files import is_image_name
from msml.images import decode_image

# Keeping people out of a training set, and drawing verification pairs from them.

T = TypeVar("T")

_MAX_PAIRS_OF_A_KIND = 3000  # As in LFW.
_MIN_PAIRS_OF_A_KIND = 5  # Scoring needs a pair for each of ten folds.
_SEED = 0


def choose_people(image_counts: Sequence[int], share: float) -> list[int]:
    """About `share` of the people with one image, and of those with more; always the same ones."""
    if not 0 < share < 1:
        raise MSMLError(f"The holdout share must lie between 0 and 1, such as 0.1, not {share:g}.")
    rng = random.Random(_SEED)
    single = [person for person, count in enumerate(image_counts) if count == 1]
    several = [person for person, count in enumerate(image_counts) if count > 1]
    chosen = rng.sample(several, min(len(several), max(2, round(share * len(several)))))
    chosen += rng.sample(single, round(share * len(single)))
    if len(image_counts) - len(chosen) < 2:
        raise MSMLError(
            f"Holding out {len(chosen)} of {len(image_counts)} people leaves fewer than two to "
            "train on. Lower the share, or add people."
        )
    return sorted(chosen)


def draw_pairs(people: Sequence[Sequence[T]]) -> tuple[list[T], list[bool]]:
    """Distinct pairs of the people's images, in turn of one person and of two."""
    rng = random.Random(_SEED)
    counts = [len(images) for images in people]
    possible_same = sum(math.comb(count, 2) for count in counts)
    possible_different = math.comb(sum(counts), 2) - possible_same
    wanted = min(possible_same, possible_different, _MAX_PAIRS_OF_A_KIND)
    if wanted < _MIN_PAIRS_OF_A_KIND:
        raise MSMLError(
            f"The {len(people)} people held out give only {2 * wanted} pairs, and scoring needs "
            f"{2 * _MIN_PAIRS_OF_A_KIND}. Raise the share, or add more images of each person."
        )
    pairs = zip(_same_pairs(people, rng), _different_pairs(people, rng), strict=False)
    drawn = list(itertools.islice(pairs, wanted))
    rng.shuffle(drawn)  # Folds are cut in order, and should be alike.
    return [image for same, other in drawn for image in (*same, *other)], [True, False] * wanted


def _same_pairs(people: Sequence[Sequence[T]], rng: random.Random) -> Iterator[tuple[T, T]]:
    """One from each person in turn, so that those with many images do not fill the list."""
    waiting = [_shuffled_pairs(images, rng) for images in rng.sample(people, len(people))]
    while waiting:
        turn = [(pairs, pair) for pairs in waiting if (pair := next(pairs, None))]
        yield from (pair for _, pair in turn)
        waiting = [pairs for pairs, _ in turn]


def _shuffled_pairs(images: Sequence[T], rng: random.Random) -> Iterator[tuple[T, T]]:
    order = rng.sample(images, len(images))
    for gap in range(1, len(order)):
        yield from zip(order, order[gap:], strict=False)


def _different_pairs(people: Sequence[Sequence[T]], rng: random.Random) -> Iterator[tuple[T, T]]:
    seen = set()
    while True:
        a, b = rng.sample(range(len(people)), 2)
        i, j = rng.randrange(len(people[a])), rng.randrange(len(people[b]))
        pair = frozenset({(a, i), (b, j)})
        if pair not in seen:
            seen.add(pair)
            yield people[a][i], people[b][j]


# Writing a new record set in InsightFace's layout: all of its files, or none.

PAIRS_FILE = "pairs.bin"
_RENDERED = ("mask_out.rec", "mask.rec")
# train.rec comes last, because it is what marks a folder as a record set.
_SET_FILES = (
    PEOPLE_FILE,
    *_RENDERED,
    "mask_out.idx",
    "mask.idx",
    "property",
    "train.idx",
    "train.rec",
)
_STAGING_PREFIX = ".partial-"
_LOCK_FILE = ".msml-pack.lock"


class SetWriter:
    """Takes images in any order of their classes. `new_record_set` makes one."""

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

    def add(self, labels: Sequence[int], images: Sequence[bytes]) -> None:
        """One or more encoded images, and their classes, which are -1 in a set without labels."""
        key = self.images + 1
        if len(images) == 1:
            self._records.write(key, labels[0], images[0])
        else:
            self._records.write_many(key, labels, images)
        self._first_image = self._first_image or images[0]
        if labels[0] < self.classes - 1 or sorted(labels) != list(labels):
            self._first_keys = None
        if self._first_keys is not None:
            new = (label for label in dict.fromkeys(labels) if label >= self.classes)
            self._first_keys.extend(key + bisect.bisect_left(labels, label) for label in new)
        self.images += len(images)
        self.classes = max(self.classes, max(labels) + 1)

    def add_rendered(self, key: int, label: int, images: Sequence[bytes]) -> None:
        """A face in a rendered mask, and which pixels that covers. Keys count faces from 1."""
        for name, image in zip(_RENDERED, images, strict=True):
            self._open(name).write(key, label, image)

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
def new_record_set(folder: Path, with_pairs: bool = False) -> Iterator[SetWriter]:
    """Write in a hidden folder, and move the files to `folder` once all are whole."""
    names = (PAIRS_FILE, *_SET_FILES) if with_pairs else _SET_FILES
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
                    writer = SetWriter(staging, files)
                    yield writer
                    writer.finish()
                _publish([staging / name for name in names if (staging / name).exists()], folder)
    except OSError as error:
        raise MSMLError(f"Cannot write to {folder}: {error.strerror}.") from error


@contextmanager
def _only_writer(folder: Path) -> Iterator[None]:
    """Replacing each file safely is not enough: two writers could leave half a set each.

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


def _publish(files: list[Path], folder: Path) -> None:
    for file in files:
        with file.open("rb+") as opened:
            os.fsync(opened.fileno())
    for file in files:
        file.replace(folder / file.name)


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
