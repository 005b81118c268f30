"""Adding faces to a gallery, and the checks that reject a face."""

import hashlib
import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import groupby

import numpy as np

from msml.data.inputs import Inputs
from msml.errors import MSMLError, choices_hint
from msml.inference.decisions import Rule, type_names
from msml.inference.embedding import examine_faces
from msml.inference.examination import Examination
from msml.inference.photos.reader import CropStream, Face, FaceReader, LeftOut
from msml.inference.quality import NO_FACE
from msml.inference.recognizer import Recognizer
from msml.matching.gallery.index import GalleryIndex
from msml.matching.gallery.results import CoveredFace, Enrolment, LookAlike, Rejection
from msml.matching.gallery.store import NewFace, Store, clean_name, name_key
from msml.metrics.similarity import centroid_of, row_blocks
from msml.models.files.calibration import ImpostorTail

logger = logging.getLogger(__name__)

OVERRULABLE = ("poor", "covered", "not_a_face", "unlike", "someone_else")
OnAdded = Callable[[Counter[str]], object]

# The FAR at which a face agrees with its person's other photos, if alone in its photo and if not.
_FAR_ALONE, _FAR_IN_A_GROUP = 1e-2, 1e-3
# The FPIR at which a face is noted as a look-alike, and at which it is rejected as someone else.
_FPIR_NOTED, _FPIR_REJECTED = 1e-2, 1e-3
_USUAL_THRESHOLD, _SAME_PICTURE = 0.36, 0.999
# Rounding moves a unit embedding less than this from one runtime to the next.
_SAME_PHOTO_DISTANCE = 1e-4
_MOST_OWN = 64  # Of one person's faces, the most that are compared with each other.
_MOST_TO_COMPARE_WITH_ALL, _CUTS, _CELL_SIZE, _MOST_BRANCHES = 4096, 10, 256, 256
_ROWS_AT_ONCE, _FACES_PER_COMMIT, _WARNINGS_OF_A_KIND = 512, 8192, 10


class Enroller:
    """One enrolment, a few whole people at a time. `keep` names the rejections to overrule."""

    def __init__(
        self, store: Store, rule: Rule, keep: str | Iterable[str], on_added: OnAdded | None = None
    ) -> None:
        kinds = {keep} if isinstance(keep, str) else set(keep)
        for kind in kinds - {*OVERRULABLE, "all"}:
            hint = choices_hint(str(kind), (*OVERRULABLE, "all"))
            raise MSMLError(f"Cannot keep {kind!r}. {hint}")
        self._keep = OVERRULABLE if "all" in kinds else kinds
        self._store, self._rule, self._on_added, self.report = store, rule, on_added, Enrolment()

    def add_images(
        self, model: Recognizer, inputs: Inputs, name: str | None, reader: FaceReader
    ) -> Enrolment:
        """Enrol images, which are all of `name`, or else each of the person that `inputs` says."""
        keys = [name_key(name or person) for person in inputs.people]
        rows = sorted(range(len(inputs)), key=keys.__getitem__)
        reading = reader.read(inputs, model.crop_sizes, rows, "Enrolling")
        faces: list[NewFace] = []
        parts: list[Examination] = []
        for step, seen in examine_faces(model, self._unknown_faces(reading, name, keys)):
            for face in step:
                in_group = reader.aligner.choose == "all" and face.faces_in_photo > 1
                group = face.row if in_group else None
                faces.append(NewFace(face.person, face.path, _digest(face), group))
            parts.append(seen)
            # The last person may go on in the next step, and so waits.
            last = name_key(faces[-1].name)
            if name_key(faces[0].name) != last:
                done = [name_key(face.name) for face in faces].index(last)
                seen = Examination.join(parts)
                self.add(faces[:done], seen.take(slice(done)))
                faces, parts = faces[done:], [seen.take(slice(done, None))]
        if faces:
            self.add(faces, Examination.join(parts))
        for each in reading.left_out[: len(inputs.unread)]:
            self._leave_out(Rejection(each.path, "", each.kind, each.reason))
        return self.report

    def add(
        self,
        faces: Sequence[NewFace],
        seen: Examination,
        mirrored: bool | None = True,
        trusts_labels: bool = False,
    ) -> Enrolment:
        """Check and store the faces of whole people.

        A few take one transaction, so that two processes cannot both add them. Many take several,
        so that others are not kept waiting.
        """
        store, report = self._store, self.report
        with store.transaction(write=True):
            pass  # Brings an old file up to date, which the checks need to be quick.
        traits = self._rule.traits(seen)
        worn = type_names(traits.occlusion_type, seen.worn is None or np.equal(seen.worn, ""))
        stored = replace(seen, worn=worn, quality=None if seen.quality is None else traits.quality)
        with store.transaction(write=True) if len(faces) <= _FACES_PER_COMMIT else nullcontext():
            checks = Checks(faces, seen, self._rule, store, self._keep, trusts_labels)
            rows, names = list(filter(checks.passes, range(len(faces)))), []
            for part in row_blocks(len(rows), _FACES_PER_COMMIT):
                names += store.add(faces, stored, rows[part], mirrored)
        report.already_there += len(checks.repeated - checks.rejections.keys())
        report.added.update(names)
        if self._on_added and names:
            self._on_added(Counter(names))
        for _, rejection in sorted(checks.rejections.items()):
            self._leave_out(rejection)
        for row, pair in checks.look_alikes.items():
            report.look_alikes.append(pair)
            if checks.passes(row):
                words = "{} ({}) resembles {} ({}), at a cosine of {:.3f}. Check both names."
                _warn(words.format(*pair), len(report.look_alikes))
        for row, name in zip(rows, names, strict=True):
            if seen.covered_parts is not None and (parts := seen.covered_parts[row]):
                report.covered.append(CoveredFace(faces[row].source, name, parts))
        return report

    def _leave_out(self, rejection: Rejection) -> None:
        self.report.left_out.append(rejection)
        _warn(f"Left out: {rejection.reason}", len(self.report.left_out))

    def _unknown_faces(
        self, reading: CropStream, name: str | None, keys: list[str]
    ) -> Iterator[Face]:
        """The faces of the images that are not enrolled yet, each with its person's clean name."""
        outcomes = zip(reading.rows, reading.by_image(), strict=True)
        for key, own in groupby(outcomes, lambda each: keys[each[0]]):
            ids = self._store.ids_of(key) if key.isprintable() else []
            known = set(self._store.column_of(ids, "digest"))
            for row, faces in own:
                path, person = reading.inputs.paths[row], name or reading.inputs.people[row]
                if isinstance(faces, LeftOut):
                    self._leave_out(Rejection(path, person, faces.kind, faces.reason))
                    continue
                try:
                    person = clean_name(person)
                except MSMLError as error:
                    reason = f"{path} is in no named person's folder. {error}"
                    self._leave_out(Rejection(path, "", "no_person", reason))
                    continue
                if known and not known.isdisjoint(map(_digest, faces)):
                    self.report.already_there += 1
                else:
                    yield from (face._replace(person=person) for face in faces)


class Checks:
    """What comes of comparing whole people's new faces with each other, and with those in `store`.

    Its findings are by row. A person's faces that agree on nobody are all rejected, or all kept
    if it `trusts_labels`.
    """

    def __init__(
        self,
        faces: Sequence[NewFace],
        seen: Examination,
        rule: Rule,
        store: Store | None = None,
        keep: Collection[str] = (),
        trusts_labels: bool = False,
    ) -> None:
        self._faces, self._seen, self._rule = faces, seen, rule
        self._store, self._keep, self._trusts_labels = store, keep, trusts_labels
        self.rejections: dict[int, Rejection] = {}
        self.look_alikes: dict[int, LookAlike] = {}
        self.repeated: set[int] = set()
        self._bystanders: set[int] = set()  # The other faces in a group photo.
        if rule.calibration:
            self._lenient_tail = self._tail = rule.calibration.impostor_tail()
        else:
            # Both favour enrolling: a low threshold to match oneself, a high one to match another.
            threshold = _USUAL_THRESHOLD if rule.threshold is None else rule.threshold
            self._lenient_tail = ImpostorTail.guess(min(threshold, _USUAL_THRESHOLD))
            self._tail = ImpostorTail.guess(max(threshold, _USUAL_THRESHOLD))

        self._rows_of = defaultdict(list)
        for row, face in enumerate(faces):
            self._rows_of[name_key(face.name)].append(row)
        self._people = np.empty(len(faces), int)  # An enrolled person's id, or a number below 0.
        self._known: dict[int, np.ndarray] = {}
        with store.transaction() if store else nullcontext():
            for number, (key, rows) in enumerate(self._rows_of.items()):
                self._people[rows] = -1 - number
                if store and (ids := store.ids_of(key)):
                    self._people[rows], self._known[ids[0]] = ids[0], store.embeddings_of(ids)
        if store:
            self._check_repeats()
        self._check_pictures()
        for rows in self._rows_of.values():
            self._check_person(rows)
        self._check_against_others()

    def passes(self, row: int) -> bool:
        return not (row in self.rejections or row in self.repeated or row in self._bystanders)

    def _reject(self, row: int, kind: str, what: str) -> None:
        if kind not in self._keep:
            name, source, *_ = self._faces[row]
            self.rejections[row] = Rejection(source, name, kind, f"{source} {what}.")

    def _known_of(self, row: int) -> np.ndarray:
        return self._known.get(int(self._people[row]), self._seen.embeddings[:0])

    def _check_repeats(self) -> None:
        embeddings, people = self._seen.embeddings, self._people
        if self._known:
            owners = [np.full(len(known), person) for person, known in self._known.items()]
            embeddings = np.concatenate([*self._known.values(), embeddings])
            people = np.concatenate([*owners, people])
        is_repeat = repeats(embeddings, people)[len(people) - len(self._people) :]
        self.repeated.update(np.flatnonzero(is_repeat).tolist())

    def _check_pictures(self) -> None:
        too_covered, faults = self._rule.too_covered(self._seen), self._seen.faults
        for row, reason in enumerate(self._rule.reasons(self._seen)):
            if not reason or row in self.repeated:
                continue
            if too_covered is not None and too_covered[row]:
                self._reject(row, "covered", f"is {reason}")
            elif faults and faults[row] == NO_FACE:
                self._reject(row, "not_a_face", NO_FACE)
            else:
                self._reject(row, "poor", f"is {reason}")

    def _check_person(self, rows: list[int]) -> None:
        """Reject those of one person's faces that are unlike the others."""
        known, embeddings = self._known_of(rows[0]), self._seen.embeddings
        alone, groups = [], defaultdict(list)
        for row in rows:
            if (photo := self._faces[row].group_photo) is not None:
                groups[photo].append(row)
            elif self.passes(row):
                alone.append(row)
        agrees = np.ones(len(alone), bool)
        if len(alone) + len(known) > 1:
            agrees = _agreeing(known, embeddings[alone], self._lenient_tail.threshold(_FAR_ALONE))
        has_majority = len(known) or 2 * agrees.sum() > len(alone)
        if has_majority or not self._trusts_labels:
            name = self._faces[rows[0]].name
            for row in np.array(alone, int)[~agrees].tolist():
                self._reject(row, "unlike", f"is unlike the other photos of {name}")
        if groups:
            centroid = centroid_of(np.concatenate([known, embeddings[alone][agrees]]))
            for faces in groups.values():
                self._check_group(faces, embeddings[faces] @ centroid)

    def _check_group(self, rows: list[int], similarity: np.ndarray) -> None:
        """Of a photo's faces, keep the only one that is like the person's other photos."""
        matching = np.flatnonzero(similarity > self._lenient_tail.threshold(_FAR_IN_A_GROUP))
        chosen = rows[matching[0] if len(matching) == 1 else 0]
        for row in set(rows) - {chosen}:
            self.rejections.pop(row, None)
            self.repeated.discard(row)
            self._bystanders.add(row)
        if len(matching) != 1:
            what = f"shows {len(rows)} faces, and nothing says which is {self._faces[chosen].name}"
            self._reject(chosen, "several_faces", f"{what}. Crop it, or choose with --face")

    def _check_against_others(self) -> None:
        """Note the faces that resemble an earlier one of another person. Reject the closest."""
        rows = np.fromiter(filter(self.passes, range(len(self._faces))), int)
        if not len(rows):
            return
        embeddings = self._seen.embeddings
        index = self._store.index() if self._store else GalleryIndex([], {})
        earlier = [(block.embeddings, block.people) for block in index.blocks]
        new = embeddings if len(rows) == len(embeddings) else embeddings[rows]
        nearest, similarity = _nearest_of_others(earlier, new, self._people[rows])
        ids = np.concatenate([np.empty(0, int), *(block.ids for block in index.blocks)])
        owners = np.concatenate([np.empty(0, int), *(block.people for block in index.blocks)])

        people = 10 + len(self._rows_of) + index.people
        noted, sure = (self._tail.threshold(f / people) for f in (_FPIR_NOTED, _FPIR_REJECTED))
        if self._rule.source == "given" and self._rule.threshold is not None:
            noted = self._rule.threshold
        for place in np.flatnonzero(similarity > min(noted, _SAME_PICTURE)).tolist():
            row, other, cosine = int(rows[place]), nearest[place], float(similarity[place])
            if self._store and other < len(ids):
                name, source = index.names[owners[other]], self._store.source_of(int(ids[other]))
            elif self.passes(other := int(rows[other - len(ids)])):
                name, source, *_ = self._faces[other]
            else:
                continue
            face, key, rise = self._faces[row], name_key(self._faces[row].name), self._rise(row)
            if cosine <= min(noted + rise, _SAME_PICTURE) or name_key(name) == key:
                continue
            self.look_alikes[row] = LookAlike(face.source, face.name, source, name, cosine)
            if cosine > min(sure + rise, _SAME_PICTURE):
                own = [r for r in self._rows_of[key][:_MOST_OWN] if r < row and self.passes(r)]
                genuine = np.concatenate([self._known_of(row), embeddings[own]]) @ embeddings[row]
                if cosine >= genuine.max(initial=-1):
                    what = f"matches {name} ({source}) at a cosine of {cosine:.2f}"
                    self._reject(row, "someone_else", f"is filed as {face.name}, but {what}")

    def _rise(self, row: int) -> float:
        """How much higher impostors score, if both are as occluded, poor and young as this face."""
        if self._rule.far is None:
            return 0
        traits = self._rule.traits(self._seen.take(slice(row, row + 1)))
        return max(self._rule.rise(traits, traits).item(), 0)


def _digest(face: Face) -> bytes:
    return hashlib.sha256(face.image.tobytes()).digest()


def _warn(warning: str, count: int) -> None:
    """Log the first few warnings of a kind. This one is number `count`."""
    if count <= _WARNINGS_OF_A_KIND:
        logger.warning("%s", warning)
    elif count == _WARNINGS_OF_A_KIND + 1:
        logger.warning("There are more like that. The result (--json) lists them all.")


# Which embeddings repeat, agree, or lie near another person's, in time linear in their number.


def repeats(embeddings: np.ndarray, people: np.ndarray) -> np.ndarray:
    """Whether each row is the same as an earlier one of its person."""
    axes = np.linalg.qr(np.random.default_rng(0).standard_normal((embeddings.shape[1], 3)))[0]
    projected = embeddings @ axes.astype(np.float32)
    order = np.lexsort((projected[:, 0], people))
    found = np.zeros(len(people), bool)
    # Equal rows have equal projections, so each looks ahead only while the first stays near.
    places = np.arange(len(order))
    for ahead in range(1, len(order)):
        places = places[places + ahead < len(order)]
        a, b = order[places], order[places + ahead]
        gaps = np.abs(projected[a] - projected[b])
        is_near = (people[a] == people[b]) & (gaps[:, 0] < _SAME_PHOTO_DISTANCE) & ~found[a]
        places = places[is_near]
        if not len(places):
            break
        a, b = (rows[is_near & (gaps.max(1) < _SAME_PHOTO_DISTANCE)] for rows in (a, b))
        is_same = np.linalg.norm(embeddings[a] - embeddings[b], axis=1) < _SAME_PHOTO_DISTANCE
        found[np.maximum(a, b)[is_same]] = True
    return found


def _agreeing(known: np.ndarray, new: np.ndarray, limit: float) -> np.ndarray:
    """Which `new` faces are of the person in `known`, or else of the one whom most of them show.

    If no person is shown most often, none are.
    """
    members = np.zeros(len(new), bool)
    if not len(known) and len(new):
        voters = np.arange(len(new))[:: -(-len(new) // _MOST_OWN)]
        alike = (new[voters] @ new[voters].T > limit) | np.eye(len(voters), dtype=bool)
        most = alike[alike.sum(1).argmax()]
        if most.sum() <= alike[~most][:, ~most].sum(1).max(initial=0):
            return members
        members[voters[most]] = True
    for _ in range(2):  # Those who joined may vouch for others.
        members |= new @ centroid_of(np.concatenate([known, new[members]])) > limit
    return members


def _nearest_of_others(
    earlier: Sequence[tuple[np.ndarray, np.ndarray]], embeddings: np.ndarray, people: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For each row, the nearest earlier face of another person: its number, and the cosine.

    `earlier` holds blocks of embeddings and people. Their faces are numbered first, then the rows.
    Of many rows, each is compared only within its cell of several random partitions (LSH).
    """
    offset = sum(len(owners) for _, owners in earlier)
    nearest, highest = np.full(len(people), -1), np.full(len(people), -2, np.float32)

    def compare(
        rows: np.ndarray, numbers: np.ndarray, others: np.ndarray, owners: np.ndarray
    ) -> None:
        for part in (rows[block] for block in row_blocks(len(rows), _ROWS_AT_ONCE)):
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
    """`rows` in small groups by the nearest of some random directions, which like faces share."""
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
