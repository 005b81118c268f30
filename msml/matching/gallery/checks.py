"""What speaks against enrolling a face."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from msml.errors import MSMLError, choices_hint
from msml.inference.decisions import Rule
from msml.inference.examining import Examined
from msml.inference.quality import NO_FACE
from msml.matching.gallery.names import name_key
from msml.matching.gallery.neighbours import agreeing, centre_of, nearest_of_others, repeats
from msml.matching.gallery.results import LookAlike, Objection
from msml.matching.gallery.store import Store
from msml.models.files.calibration import StrangerTail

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
            self._own_tail = StrangerTail.guess(min(threshold, _USUAL_THRESHOLD), _USUAL_RATE)
            self._tail = StrangerTail.guess(max(threshold, _USUAL_THRESHOLD), _USUAL_RATE)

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
