"""Adding faces to a gallery, and the checks that speak against a face."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

import numpy as np

from msml.data.inputs import Inputs
from msml.errors import MSMLError, choices_hint
from msml.inference.decisions import Rule, worn_of
from msml.inference.embedding import examine_faces
from msml.inference.examination import Examined
from msml.inference.photos.reader import Face, FaceReader, LeftOut, Reading
from msml.inference.quality import NO_FACE
from msml.inference.recognizer import Recognizer
from msml.matching.gallery.results import CoveredFace, Enrolment, LookAlike, Objection
from msml.matching.gallery.store import Entry, Store, clean_name, name_key
from msml.models.files.calibration import ImpostorTail

# Which embeddings repeat, agree, or lie near another person's, in time linear in their number.

# Rounding moves a unit embedding less than this from one runtime to the next.
_SAME_PHOTO_DISTANCE = 1e-4
_MOST_TO_COMPARE_WITH_ALL = 4096
_ROWS_AT_ONCE = 512
_CUTS, _CELL_SIZE, _MOST_BRANCHES = 10, 256, 256
_VOTERS = 64


def repeats(embeddings: np.ndarray, people: np.ndarray) -> np.ndarray:
    """Whether each row is the same as an earlier one of its person."""
    axes = np.linalg.qr(np.random.default_rng(0).standard_normal((embeddings.shape[1], 3)))[0]
    shadows = embeddings @ axes.astype(np.float32)
    order = np.lexsort((shadows[:, 0], people))
    found = np.zeros(len(people), bool)
    # Equal rows have equal shadows, so each looks ahead only while the first shadow stays near.
    places = np.arange(len(order))
    for ahead in range(1, len(order)):
        places = places[places + ahead < len(order)]
        a, b = order[places], order[places + ahead]
        gaps = np.abs(shadows[a] - shadows[b])
        is_near = (people[a] == people[b]) & (gaps[:, 0] < _SAME_PHOTO_DISTANCE) & ~found[a]
        places = places[is_near]
        if not len(places):
            break
        a, b = (rows[is_near & (gaps.max(1) < _SAME_PHOTO_DISTANCE)] for rows in (a, b))
        is_same = np.linalg.norm(embeddings[a] - embeddings[b], axis=1) < _SAME_PHOTO_DISTANCE
        found[np.maximum(a, b)[is_same]] = True
    return found


def agreeing(known: np.ndarray, new: np.ndarray, limit: float) -> np.ndarray:
    """Which `new` faces are of the person in `known`, or else of the one whom most of them show.

    If no person is shown most often, none are.
    """
    members = np.zeros(len(new), bool)
    if not len(known) and len(new):
        voters = np.arange(len(new))[:: -(-len(new) // _VOTERS)]
        alike = (new[voters] @ new[voters].T > limit) | np.eye(len(voters), dtype=bool)
        most = alike[alike.sum(1).argmax()]
        if most.sum() <= alike[~most][:, ~most].sum(1).max(initial=0):
            return members
        members[voters[most]] = True
    for _ in range(2):  # Those who joined may vouch for others.
        members |= new @ centre_of(np.concatenate([known, new[members]])) > limit
    return members


def centre_of(embeddings: np.ndarray) -> np.ndarray:
    total = embeddings.sum(0)
    return total / max(float(np.linalg.norm(total)), 1e-9)


def nearest_of_others(
    earlier: Sequence[tuple[np.ndarray, np.ndarray]], embeddings: np.ndarray, people: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For each row, the nearest earlier face of another person: its number, and the cosine.

    `earlier` holds blocks of embeddings and people. Their faces are numbered first, then the rows.
    Of many rows, each is compared only within its cell of several random cuts of the space.
    """
    offset = sum(len(owners) for _, owners in earlier)
    nearest, highest = np.full(len(people), -1), np.full(len(people), -2, np.float32)

    def compare(
        rows: np.ndarray, numbers: np.ndarray, others: np.ndarray, owners: np.ndarray
    ) -> None:
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            part = rows[start : start + _ROWS_AT_ONCE]
            similarity = embeddings[part] @ others.T
            similarity[(people[part, None] == owners) | (offset + part[:, None] <= numbers)] = -2
            columns = similarity.argmax(1)
            found = similarity[np.arange(len(part)), columns]
            better = found > highest[part]
            nearest[part[better]], highest[part[better]] = numbers[columns[better]], found[better]

    blocks = [*earlier, (embeddings, people)]
    if len(people) <= _MOST_TO_COMPARE_WITH_ALL:
        first = 0
        for others, owners in blocks:
            compare(np.arange(len(people)), first + np.arange(len(owners)), others, owners)
            first += len(owners)
        return nearest, highest
    everyone, owners = map(np.concatenate, zip(*blocks, strict=True)) if earlier else blocks[0]
    rng = np.random.default_rng(0)
    for _ in range(_CUTS if owners.min() != owners.max() else 0):
        for cell in _cells(everyone, np.arange(len(owners)), rng):
            if (owners[cell] != owners[cell[0]]).any():
                compare(cell[cell >= offset] - offset, cell, everyone[cell], owners[cell])
    return nearest, highest


def _cells(
    embeddings: np.ndarray, rows: np.ndarray, rng: np.random.Generator
) -> Iterator[np.ndarray]:
    """`rows` in small groups, by the nearest of some random directions, as like faces share."""
    if len(rows) <= 4 * _CELL_SIZE:
        yield rows
        return
    count = min(len(rows) // _CELL_SIZE, _MOST_BRANCHES)
    directions = rng.standard_normal((embeddings.shape[1], count), np.float32)
    middle = embeddings[rows[:: -(-len(rows) // _CELL_SIZE)]].mean(0) @ directions
    pieces = np.array_split(rows, len(rows) // 4096 + 1)
    branch = np.concatenate([(embeddings[each] @ directions - middle).argmax(1) for each in pieces])
    order = np.argsort(branch, kind="stable")
    groups = np.split(rows[order], np.flatnonzero(np.diff(branch[order])) + 1)
    for group in groups if len(groups) > 1 else np.array_split(rows, count):
        yield from _cells(embeddings, group, rng)


# What speaks against enrolling a face.

OVERRULABLE = ("poor", "covered", "not_a_face", "unlike", "someone_else")

# Without a calibration, a threshold is taken to keep this rate. This is a usual one.
_USUAL_RATE, _USUAL_THRESHOLD = 1e-3, 0.36
# The shares of strangers who pass for the person whose folder they are in, who are taken for that
# person in a photo of several, and who are refused as someone else or noted as a look-alike.
_PASS_AS_ALIKE, _PASS_IN_A_GROUP, _REFUSED, _NOTED = 1e-2, 1e-3, 1e-3, 1e-2
_SAME_PICTURE = 0.999
_MOST_OWN = 64


class Arrival(NamedTuple):
    """A face that asks to be enrolled."""

    name: str
    source: str
    digest: bytes | None = None
    group_photo: int | None = None
    """The same for all the faces of one photo, if it has several."""


@dataclass
class Findings:
    """By row. A row in `passed_over` is neither to be added nor to be listed."""

    objections: dict[int, Objection]
    look_alikes: dict[int, LookAlike]
    repeated: set[int]
    passed_over: set[int]

    def is_open(self, row: int) -> bool:
        return not (row in self.objections or row in self.repeated or row in self.passed_over)


def read_keep(keep: str | Iterable[str]) -> set[str]:
    """The kinds of objection that the user overrules."""
    kinds = {keep} if isinstance(keep, str) else set(keep)
    for kind in kinds - {*OVERRULABLE, "all"}:
        raise MSMLError(f"Cannot keep {kind!r}. {choices_hint(str(kind), (*OVERRULABLE, 'all'))}")
    return set(OVERRULABLE) if "all" in kinds else kinds


class Checks:
    """Holds whole people's new faces against each other, and against those in `store`, if given.

    Faces that agree on no one person are all refused, or all kept if `trusts_labels`.
    """

    def __init__(
        self,
        rule: Rule,
        store: Store | None,
        keep: Collection[str] = (),
        trusts_labels: bool = False,
    ) -> None:
        self._rule, self._store, self._keep, self._trusts_labels = rule, store, keep, trusts_labels
        if rule.calibration:
            self._own_tail = self._tail = rule.calibration.stranger_tail()
        else:
            # Each errs towards enrolling: being unlike oneself starts low, and being another high.
            threshold = _USUAL_THRESHOLD if rule.threshold is None else rule.threshold
            self._own_tail = ImpostorTail.guess(min(threshold, _USUAL_THRESHOLD), _USUAL_RATE)
            self._tail = ImpostorTail.guess(max(threshold, _USUAL_THRESHOLD), _USUAL_RATE)

    def run(self, arrivals: Sequence[Arrival], seen: Examined) -> Findings:
        self._arrivals, self._seen = arrivals, seen
        self._found = Findings({}, {}, set(), set())
        rows_of = defaultdict(list)
        for row, arrival in enumerate(arrivals):
            rows_of[name_key(arrival.name)].append(row)
        self._people = np.empty(len(arrivals), int)
        self._known: dict[int, np.ndarray] = {}
        for number, rows in enumerate(rows_of.values()):
            self._people[rows] = -1 - number
        if self._store:
            self._look_up(self._store, rows_of)
            self._find_repeats()
        self._judge_pictures()
        for rows in rows_of.values():
            self._check_person(rows)
        self._check_against_others(rows_of)
        return self._found

    def _object(self, row: int, kind: str, what: str) -> None:
        if kind not in self._keep:
            name, source, *_ = self._arrivals[row]
            self._found.objections[row] = Objection(source, name, kind, f"{source} {what}.")

    def _look_up(self, store: Store, rows_of: dict[str, list[int]]) -> None:
        with store.transaction():
            for key, rows in rows_of.items():
                if ids := store.ids_of(key):
                    self._people[rows], self._known[ids[0]] = ids[0], store.embeddings_of(ids)

    def _known_of(self, row: int) -> np.ndarray:
        return self._known.get(int(self._people[row]), self._seen.embeddings[:0])

    def _find_repeats(self) -> None:
        embeddings, people = self._seen.embeddings, self._people
        if self._known:
            owners = [np.full(len(known), person) for person, known in self._known.items()]
            embeddings = np.concatenate([*self._known.values(), embeddings])
            people = np.concatenate([*owners, people])
        is_repeat = repeats(embeddings, people)[len(people) - len(self._people) :]
        self._found.repeated.update(np.flatnonzero(is_repeat).tolist())

    def _judge_pictures(self) -> None:
        too_covered, faults = self._rule.too_covered(self._seen), self._seen.faults
        for row, reason in enumerate(self._rule.reasons(self._seen)):
            if not reason or row in self._found.repeated:
                continue
            if too_covered is not None and too_covered[row]:
                self._object(row, "covered", f"is {reason}")
            elif faults and faults[row] == NO_FACE:
                self._object(row, "not_a_face", NO_FACE)
            else:
                self._object(row, "poor", f"is {reason}")

    def _check_person(self, rows: list[int]) -> None:
        known, embeddings = self._known_of(rows[0]), self._seen.embeddings
        alone, groups = [], defaultdict(list)
        for row in rows:
            if (photo := self._arrivals[row].group_photo) is not None:
                groups[photo].append(row)
            elif self._found.is_open(row):
                alone.append(row)
        agrees = np.ones(len(alone), bool)
        if len(alone) + len(known) > 1:
            agrees = agreeing(known, embeddings[alone], self._own_tail.threshold(_PASS_AS_ALIKE))
        is_unsettled = not len(known) and 2 * agrees.sum() <= len(alone)
        if not (self._trusts_labels and is_unsettled):
            name = self._arrivals[rows[0]].name
            for row in np.array(alone, int)[~agrees].tolist():
                self._object(row, "unlike", f"is unlike the other photos of {name}")
        if groups:
            centre = centre_of(np.concatenate([known, embeddings[alone][agrees]]))
            for faces in groups.values():
                self._settle_group(faces, embeddings[faces] @ centre)

    def _settle_group(self, rows: list[int], similarity: np.ndarray) -> None:
        """Of a photo's faces, keep the only one that is like the person's other photos."""
        matching = np.flatnonzero(similarity > self._own_tail.threshold(_PASS_IN_A_GROUP))
        chosen = rows[matching[0] if len(matching) == 1 else 0]
        for row in set(rows) - {chosen}:
            self._found.objections.pop(row, None)
            self._found.repeated.discard(row)
            self._found.passed_over.add(row)
        if len(matching) != 1:
            name = self._arrivals[chosen].name
            what = f"shows {len(rows)} faces, and nothing says which is {name}"
            self._object(chosen, "several_faces", f"{what}. Crop it, or choose with --face")

    def _check_against_others(self, rows_of: dict[str, list[int]]) -> None:
        found, rule = self._found, self._rule
        rows = np.array([row for row in range(len(self._people)) if found.is_open(row)], int)
        if not len(rows):
            return
        seen = self._seen if len(rows) == len(self._seen) else self._seen.take(rows)
        snapshot = self._store.snapshot() if self._store else None
        blocks = snapshot.blocks if snapshot else []
        earlier = [(block.embeddings, block.people) for block in blocks]
        nearest, similarity = nearest_of_others(earlier, seen.embeddings, self._people[rows])
        ids = np.concatenate([np.empty(0, int), *(block.ids for block in blocks)])
        owners = np.concatenate([np.empty(0, int), *(block.people for block in blocks)])

        people = 10 + len(rows_of) + (snapshot.people if snapshot else 0)
        noted, plain = (self._tail.threshold(rate / people) for rate in (_NOTED, _REFUSED))
        if rule.source == "given" and rule.threshold is not None:
            noted = rule.threshold
        for place in np.flatnonzero(similarity > min(noted, _SAME_PICTURE)).tolist():
            row, other, cosine = int(rows[place]), nearest[place], float(similarity[place])
            if self._store and snapshot and other < len(ids):
                name, source = snapshot.names[owners[other]], self._store.source_of(int(ids[other]))
            elif found.is_open(other := int(rows[other - len(ids)])):
                name, source, *_ = self._arrivals[other]
            else:
                continue
            arrival = self._arrivals[row]
            rise = self._rise(row)
            if cosine <= min(noted + rise, _SAME_PICTURE) or name_key(name) == name_key(
                arrival.name
            ):
                continue
            found.look_alikes[row] = LookAlike(arrival.source, arrival.name, source, name, cosine)
            if cosine > min(plain + rise, _SAME_PICTURE):
                own = [
                    r
                    for r in rows_of[name_key(arrival.name)][:_MOST_OWN]
                    if r < row and found.is_open(r)
                ]
                others = np.concatenate([self._known_of(row), self._seen.embeddings[own]])
                if cosine >= (others @ self._seen.embeddings[row]).max(initial=-1):
                    what = f"matches {name} ({source}) at a cosine of {cosine:.2f}"
                    self._object(row, "someone_else", f"is filed as {arrival.name}, but {what}")

    def _rise(self, row: int) -> float:
        """How much more alike strangers are, if both are as covered, poor and young as this."""
        if self._rule.far is None:
            return 0
        traits = self._rule.traits(self._seen.take(slice(row, row + 1)))
        return max(self._rule.rise(traits, traits).item(), 0)


# Adding faces to a gallery, a few whole people at a time.

OnAdded = Callable[[Counter[str]], object]
_FACES_PER_COMMIT = 8192


@dataclass
class Enroller:
    """One enrolment. `keep` holds the kinds of objection that the user overrules."""

    store: Store
    rule: Rule
    keep: Collection[str]
    on_added: OnAdded | None = None
    report: Enrolment = field(default_factory=Enrolment)

    def add_images(
        self, model: Recognizer, inputs: Inputs, name: str | None, reader: FaceReader
    ) -> Enrolment:
        """The images are all of `name`, or else each of the person that `inputs` says."""
        keys = [name_key(name or person) for person in inputs.people]
        rows = sorted(range(len(inputs)), key=keys.__getitem__)
        reading = reader.read(inputs, model.crop_sizes, rows, "Enrolling")
        waiting: list[tuple[list[Arrival], Examined]] = []
        for step, seen in examine_faces(model, self._new_faces(reading, name, keys)):
            in_group = reader.aligner.choose == "all"
            arrivals = [
                Arrival(
                    f.person,
                    f.path,
                    _digest(f),
                    f.row if in_group and f.faces_in_photo > 1 else None,
                )
                for f in step
            ]
            # The last person may go on in the next step.
            last = [keys[face.row] for face in step].index(keys[step[-1].row])
            if last or (waiting and name_key(waiting[-1][0][-1].name) != keys[step[0].row]):
                self._add_parts([*waiting, (arrivals[:last], seen.take(slice(last)))])
                waiting = []
            waiting.append((arrivals[last:], seen.take(slice(last, None))))
        if waiting:
            self._add_parts(waiting)
        for each in reading.left_out[: len(inputs.unread)]:
            self.report.leave_out(Objection(each.path, "", each.kind, each.reason))
        return self.report

    def add(
        self, arrivals: Sequence[Arrival], seen: Examined, mirrored: bool | None, is_import: bool
    ) -> Enrolment:
        """Check and store the faces.

        A few take one transaction, so that two processes cannot both add them. Many take several,
        so that others are not kept waiting.
        """
        with self.store.transaction(write=True):
            pass  # Brings an old file up to date, which the checks need to be quick.
        is_few = len(arrivals) <= _FACES_PER_COMMIT
        with self.store.transaction(write=True) if is_few else nullcontext():
            found = Checks(self.rule, self.store, self.keep, is_import).run(arrivals, seen)
            traits = self.rule.traits(seen)
            quality = traits.quality.tolist()
            worn = worn_of(traits.wear, seen.worn is None or np.equal(seen.worn, ""))
            entries = [
                Entry(
                    arrival.name,
                    arrival.source,
                    seen.embeddings[row],
                    arrival.digest,
                    mirrored,
                    None if seen.cover is None or np.isnan(seen.cover[row, 0]) else seen.cover[row],
                    None if seen.covered_parts is None else seen.covered_parts[row],
                    None if seen.quality is None else quality[row],
                    worn[row] or None,
                )
                for row, arrival in enumerate(arrivals)
                if found.is_open(row)
            ]
            starts = range(0, len(entries), _FACES_PER_COMMIT)
            names = [
                n for at in starts for n in self.store.add(entries[at : at + _FACES_PER_COMMIT])
            ]
        report = self.report
        report.already_there += len(found.repeated - found.objections.keys())
        report.added.update(names)
        if self.on_added and names:
            self.on_added(Counter(names))
        for _, objection in sorted(found.objections.items()):
            report.leave_out(objection)
        for row, pair in found.look_alikes.items():
            (report.note_look_alike if found.is_open(row) else report.look_alikes.append)(pair)
        report.covered += [
            CoveredFace(entry.source, name, (*entry.covered_parts,))
            for entry, name in zip(entries, names, strict=True)
            if entry.covered_parts
        ]
        return report

    def _add_parts(self, parts: Sequence[tuple[list[Arrival], Examined]]) -> None:
        arrivals = [arrival for some, _ in parts for arrival in some]
        self.add(arrivals, Examined.join(seen for _, seen in parts), True, is_import=False)

    def _new_faces(self, reading: Reading, name: str | None, keys: Sequence[str]) -> Iterator[Face]:
        """The faces of the images that are not enrolled yet, each with its person's clean name."""
        outcomes = zip(reading.rows, reading.by_image(), strict=True)
        for key, own in groupby(outcomes, lambda each: keys[each[0]]):
            is_text = key.isprintable()
            known = set(self.store.column_of(self.store.ids_of(key) if is_text else [], "digest"))
            for row, faces in own:
                path, person = reading.inputs.paths[row], name or reading.inputs.people[row]
                if isinstance(faces, LeftOut):
                    self.report.leave_out(Objection(path, person, faces.kind, faces.reason))
                    continue
                try:
                    person = clean_name(person)
                except MSMLError as error:
                    reason = f"{path} is in no named person's folder. {error}"
                    self.report.leave_out(Objection(path, "", "no_person", reason))
                    continue
                if known and not known.isdisjoint(map(_digest, faces)):
                    self.report.already_there += 1
                else:
                    yield from (face._replace(person=person) for face in faces)


def _digest(face: Face) -> bytes:
    return hashlib.sha256(face.image.tobytes()).digest()
