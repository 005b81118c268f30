"""Faces whose people are known: a gallery, and the probes that are looked for in it."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from msml.data.formats import FolderSet, RecordSet
from msml.data.sources import open_faces
from msml.errors import MSMLError
from msml.evaluation.embedding import Embedded, ImageReader, Occlusion, embed_images
from msml.evaluation.groups import names_of_file
from msml.evaluation.photos import LeftOut, align_photos
from msml.evaluation.protocols import Model
from msml.files import fold_name
from msml.images import decode_image
from msml.inference.photos.aligner import Aligner
from msml.tables import person_in_name

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class People:
    """Some of a data set's faces, each with its person's name."""

    path: Path
    read: ImageReader
    describe: Callable[[int], str]
    positions: Sequence[int]
    people: np.ndarray
    labels: np.ndarray | None = None
    """Each face's class, in a record set."""
    is_named: bool = True
    """Otherwise `people` holds the labels, as text."""
    left_out: list[LeftOut] | None = None
    """If the set was aligned, the photos that show no face."""
    _clean: dict[tuple[int, bool], tuple[Model, Embedded]] = field(
        default_factory=dict, init=False, repr=False
    )

    def select(self, chosen: np.ndarray) -> "People":
        return replace(
            self,
            positions=np.array(self.positions)[chosen].tolist(),
            people=self.people[chosen],
            labels=None if self.labels is None else self.labels[chosen],
        )

    def embed(self, model: Model, occlusion: Occlusion | None, flip: bool) -> Embedded:
        """Clean embeddings are kept."""
        key = (id(model), flip)
        if occlusion is None and key in self._clean:
            return self._clean[key][1]
        embedded = embed_images(
            model, self.read, self.positions, str(self.path), occlusion, flip=flip
        )
        if occlusion is None:
            self._clean[key] = model, embedded  # The model too, so that its id stays its own.
        return embedded

    def names_for_groups(self) -> list[list[str]]:
        if self.labels is not None:
            return [[person] for person in self.people.tolist()]
        files = (Path(self.describe(position)) for position in self.positions)
        return list(map(names_of_file, files, self.people.tolist()))

    def short_name(self, position: int) -> str:
        return "/".join(Path(self.describe(position)).parts[-2:])


def open_people(path: Path, from_names: bool = False, aligner: Aligner | None = None) -> People:
    """A folder per person or a record set; with `from_names`, files such as `ann_1.jpg`."""
    faces = open_faces(path)
    if not isinstance(faces, FolderSet | RecordSet):
        raise MSMLError(f"{path} cannot be a gallery or probes. Give a folder or a record set.")
    positions, known = range(len(faces)), faces.people
    labels = np.array([faces.label(at) for at in positions])
    is_named = isinstance(faces, FolderSet) or labels.max() < len(known)
    if from_names and isinstance(faces, FolderSet):
        names = [_person_in(faces.file(at)) for at in positions]
    else:
        names = [known[at] if is_named else str(at) for at in labels[labels >= 0]]
    if len(names) < len(faces):
        raise MSMLError(
            f"{path} does not say who is who. Give a folder for each person, or a record set "
            "with labels. For files named like ann_1.jpg, add --people-from-names."
        )
    people = People(
        faces.path,
        lambda at: faces.face(at)[0],
        faces.describe,
        positions,
        np.array(names),
        labels if isinstance(faces, RecordSet) else None,
        is_named,
    )
    return people if aligner is None else _aligned(people, aligner)


def split_people(faces: People) -> tuple[People, People]:
    """A gallery of each person's first face, and the rest as probes."""
    first = np.zeros(len(faces.people), bool)
    first[np.unique(faces.people, return_index=True)[1]] = True
    if first.all():
        raise MSMLError(
            f"{faces.path} has one face of each person, which leaves no probes. "
            "Add more faces, or give --probes."
        )
    return faces.select(first), faces.select(~first)


def match_people(gallery: People, probes: People) -> tuple[People, People]:
    """The two sets, with one name for each person."""
    if gallery.path.resolve() == probes.path.resolve():
        logger.warning(
            "%s is both gallery and probes, so every face meets itself. Leave out --probes.",
            gallery.path,
        )
    elif gallery.is_named and probes.is_named:
        probes = replace(probes, people=_respelled(probes.people, gallery.people))
    elif gallery.labels is None or probes.labels is None:
        unnamed = probes if gallery.is_named else gallery
        raise MSMLError(
            f"Cannot match the people of {probes.path} with those of {gallery.path}: "
            f"{unnamed.path} has labels and no names. Give two folders, or two record sets."
        )
    else:
        logger.warning(
            "%s and %s do not both have a people.json, so people are matched by label. That is "
            "wrong if the sets were packed apart: then pack them with msml-pack, or give folders.",
            gallery.path,
            probes.path,
        )
        gallery = replace(gallery, people=gallery.labels.astype(str))
        probes = replace(probes, people=probes.labels.astype(str))
    enrolled = np.isin(probes.people, gallery.people)
    if not enrolled.any():
        raise MSMLError(
            f"Nobody in {probes.path} is in the gallery {gallery.path}. "
            "A person needs the same name, or label, in both."
        )
    if not enrolled.all():
        logger.warning(
            "%d probe(s) show people who are not in the gallery, such as '%s'. "
            "They count as strangers.",
            (~enrolled).sum(),
            probes.people[~enrolled][0],
        )
    return gallery, probes


def _person_in(file: Path) -> str:
    if (person := person_in_name(file.stem)) is None:
        raise MSMLError(
            f"{file} does not say whose it is. With --people-from-names, every file is named "
            "by its person and a number, such as ann_1.jpg."
        )
    return person


def _respelled(names: np.ndarray, enrolled: np.ndarray) -> np.ndarray:
    """Names that differ from the gallery's only in case or accent coding take its spelling."""
    exact = set(enrolled.tolist())
    folded = {fold_name(name): name for name in enrolled.tolist()}
    return np.array(
        [name if name in exact else folded.get(fold_name(name), name) for name in names.tolist()]
    )


def _aligned(people: People, aligner: Aligner) -> People:
    crops, failures = align_photos(people.read, people.positions, aligner, str(people.path))
    left_out: list[LeftOut] = [{"files": [people.describe(at)]} for at in failures]
    aligned = replace(people, read=lambda at: decode_image(crops[at]), left_out=left_out)
    return aligned.select(np.isin(people.positions, list(crops)))
