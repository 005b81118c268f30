"""Adding faces to a gallery, a few whole people at a time."""

import hashlib
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import groupby

import numpy as np

from msml.data.inputs import Inputs
from msml.errors import MSMLError
from msml.inference.decisions import Rule, worn_of
from msml.inference.examining import Examined
from msml.inference.input_embedding import examine_faces
from msml.inference.photos.reader import Face, FaceReader, LeftOut, Reading
from msml.inference.recognizer import Recognizer
from msml.matching.gallery.checks import Arrival, Checks
from msml.matching.gallery.names import clean_name, name_key
from msml.matching.gallery.results import CoveredFace, Enrolment, Objection
from msml.matching.gallery.store import Entry, Store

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
