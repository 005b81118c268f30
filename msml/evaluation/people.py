"""Faces whose people are known: a gallery, and the probes that are looked for in it."""

import logging
import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from msml.data.formats import RecordSet, find_records
from msml.data.inputs import is_selection
from msml.errors import MSMLError
from msml.evaluation.conditions import Occlusion
from msml.evaluation.embedding import ImageReader, ModelOutput, SetEmbedder
from msml.evaluation.groups import names_of_file
from msml.evaluation.sets import LeftOutFiles, SetReader, keep_crops
from msml.evaluation.study import Study
from msml.files import fold_name, read_text
from msml.image_files import is_image_name
from msml.images import decode_image
from msml.tables import person_in_name

# A user's lists of images to leave out, such as MegaFace's known duplicates.

logger = logging.getLogger(__name__)


class Exclusions:
    """Lists with a path on each line, or the end of one. Case and an image's suffix may differ."""

    def __init__(self, lists: Sequence[Path] = ()) -> None:
        self._listed = {
            path: {_key(_path_in(line)) for line in read_text(path).split("\n")} - {""}
            for path in lists
        }
        self._named: Counter[Path] = Counter()

    def __bool__(self) -> bool:
        return bool(self._listed)

    def __contains__(self, image: str) -> bool:
        parts = _key(image).split("/")
        endings = {"/".join(parts[start:]) for start in range(len(parts))}
        whole = {_key(str(Path(image).absolute()))} | endings
        naming = {path for path, listed in self._listed.items() if not whole.isdisjoint(listed)}
        self._named.update(naming)
        return bool(naming)

    def check_used(self) -> None:
        """Refuse a list that has named nothing, since its duplicates would then be scored."""
        for path, listed in self._listed.items():
            if not self._named[path]:
                raise MSMLError(
                    f"{path} names none of the images. Each line should be the end of an image's "
                    f"path, such as ann/1.jpg, and one is '{min(listed, default='')[:120]}'."
                )
            logger.info("%s leaves out %d image(s).", path, self._named[path])


def _path_in(line: str) -> str:
    """Without its quotes, and without the empty cells or the notes that may follow it."""
    line = line.strip().strip("\"',;\t ")
    starts = (line[: end.start()] for end in re.finditer(r"""[\s"',;|]""", line))
    return next(filter(is_image_name, starts), line)


def _key(path: str) -> str:
    path = fold_name(path).replace("\\", "/").removeprefix("./")
    return path.rpartition(".")[0] if is_image_name(path) else path


@dataclass(frozen=True)
class People:
    """Some of a set's faces, each with its person's name."""

    name: str
    """The set, as the user gave it."""
    read: ImageReader
    paths: Sequence[str]
    """Of all the set's images, by position."""
    positions: list[int]
    people: np.ndarray
    labels: np.ndarray | None = None
    """Each face's class, in a record set."""
    is_named: bool = True
    """Otherwise `people` holds the labels, as text."""
    left_out: list[LeftOutFiles] | None = None
    """If the set was aligned, the files that gave no face."""
    _embedders: dict[tuple[str, bool, bool], SetEmbedder] = field(default_factory=dict, repr=False)

    def select(self, chosen: np.ndarray) -> "People":
        return replace(
            self,
            positions=np.array(self.positions)[chosen].tolist(),
            people=self.people[chosen],
            labels=None if self.labels is None else self.labels[chosen],
        )

    def embed(
        self, study: Study, name: str, occlusion: Occlusion | None, flip: bool, decides: bool
    ) -> ModelOutput:
        """`flip` and `decides` are those of `Study.embedder`."""
        if (key := (name, flip, decides)) not in self._embedders:
            self._embedders[key] = study.embedder(name, self.read, self.name, flip, decides)
        return self._embedders[key].embed(self.positions, occlusion)

    def real_paths(self) -> list[str]:
        """What tells an image from all others, however its set was named."""
        return [os.path.realpath(self.paths[at]) for at in self.positions]

    def rows_in(self, other: "People") -> np.ndarray:
        """For each face, where `other` has the very same image, or -1."""
        rows = {path: row for row, path in enumerate(other.real_paths())}
        return np.array([rows.get(path, -1) for path in self.real_paths()])

    def names_for_groups(self) -> list[list[str]]:
        if self.labels is not None:
            return [[person] for person in self.people.tolist()]
        files = (Path(self.paths[at]) for at in self.positions)
        return list(map(names_of_file, files, self.people.tolist()))

    def short_name(self, row: int) -> str:
        return "/".join(Path(self.paths[self.positions[row]]).parts[-2:])


def open_people(
    given: Sequence[Path], reader: SetReader, from_names: bool, excluded: Exclusions
) -> People:
    """One INPUT, or several image files. With `from_names`, those are named like `ann_1.jpg`."""
    name = str(given[0]) if len(given) == 1 else _pattern_for(given)
    inputs = reader.reader.open(given)
    rows = [at for at in range(len(inputs)) if not (excluded and inputs.paths[at] in excluded)]
    if not rows:
        raise MSMLError(f"--exclude leaves nothing of {name}.")
    labels, is_named = None, True
    if records_path := find_records(given[0]):
        records = RecordSet(records_path)
        labels = np.array([records.label(at) for at in rows])
        is_named = labels.max() < len(records.people)
    if from_names and labels is None:
        names = [_person_in(Path(inputs.paths[at])) for at in rows]
    else:
        names = [inputs.people[at] for at in rows]
    if "" in names:
        raise MSMLError(
            f"{name} does not say who is who. Give a folder for each person, or a record set "
            "with labels. For files named like ann_1.jpg, add --people-from-names."
        )
    if is_selection(given[0]):
        names = _without_shared_folders(names)
    people = People(name, inputs.image, inputs.paths, rows, np.array(names), labels, is_named)
    reading = reader.read(inputs, rows, f"Aligning {name}")
    if reading.holds_only_crops:
        return people
    crops = keep_crops(reading)
    left_out = [{"files": [each.path]} for each in reading.left_out if each.row is not None]
    aligned = replace(people, read=lambda at: decode_image(crops[at]), left_out=left_out)
    return aligned.select(np.isin(rows, list(crops)))


def split_people(faces: People) -> tuple[People, People]:
    """A gallery of each person's first face, and the rest as probes."""
    first = np.zeros(len(faces.people), bool)
    first[np.unique(faces.people, return_index=True)[1]] = True
    if first.all():
        raise MSMLError(
            f"{faces.name} has one face of each person, which leaves no probes. "
            "Add more faces, or give --probes."
        )
    return faces.select(first), faces.select(~first)


def without_probes(gallery: People, probe_sets: Sequence[People]) -> People:
    """The gallery, less the probes that were chosen from among its files.

    Otherwise a probe in sunglasses would find its like there. A set that is the whole gallery
    takes nothing away: each of its faces meets all the others.
    """
    enrolled = np.ones(len(gallery.people), bool)
    for probes in probe_sets:
        if (apart := gallery.rows_in(probes) < 0).any():
            enrolled &= apart
    if not enrolled.any():
        raise MSMLError(
            f"Every face of {gallery.name} is among the probes, which leaves no gallery. "
            "Choose the gallery's files by a pattern or a list too."
        )
    if not enrolled.all():
        logger.info(
            "%d face(s) of %s are probes, and not enrolled.", (~enrolled).sum(), gallery.name
        )
    return gallery.select(enrolled)


def match_people(gallery: People, probes: People) -> tuple[People, People]:
    """The two sets, with one name for each person."""
    if gallery.is_named and probes.is_named:
        probes = replace(probes, people=_respelled(probes.people, gallery.people))
    elif gallery.labels is None or probes.labels is None or _are_numbered_apart(gallery, probes):
        unnamed = probes if gallery.is_named else gallery
        raise MSMLError(
            f"Cannot match the people of {probes.name} with those of {gallery.name}: "
            f"{unnamed.name} has labels and no names, and the two may be numbered differently. "
            "Give two folders, or pack both with msml-pack, which writes people.json."
        )
    else:
        logger.info("The people of %s and %s are matched by label.", gallery.name, probes.name)
        gallery = replace(gallery, people=gallery.labels.astype(str))
        probes = replace(probes, people=probes.labels.astype(str))
    enrolled = np.isin(probes.people, gallery.people)
    if not enrolled.any():
        raise MSMLError(
            f"Nobody in {probes.name}, such as '{probes.people[0]}', is in the gallery "
            f"{gallery.name}, with '{gallery.people[0]}'. A person needs one name in both."
        )
    if not enrolled.all():
        logger.info(
            "%d probe(s) of %s count as strangers, since their people, such as '%s', are not in "
            "the gallery.",
            (~enrolled).sum(),
            probes.name,
            probes.people[~enrolled][0],
        )
    return gallery, probes


def _are_numbered_apart(*sets: People) -> bool:
    """Whether each counts its own people from 0, and they come to different numbers."""
    classes = [np.unique(np.asarray(each.labels)) for each in sets]
    are_gapless = all(len(each) == each[-1] + 1 for each in classes)
    return are_gapless and len({len(each) for each in classes}) > 1


def _pattern_for(files: Sequence[Path]) -> str:
    """A name for the files that a shell has made of a pattern."""
    columns = zip(*(file.parts for file in files), strict=False)
    return Path(*map(_part_of_pattern, columns)).as_posix()


def _part_of_pattern(names: Sequence[str]) -> str:
    if len(set(names)) == 1:
        return names[0]
    return "*" + os.path.commonprefix([name[::-1] for name in names])[::-1]  # noqa: RUF071


def _without_shared_folders(names: list[str]) -> list[str]:
    """`ann` for `ann/session2`, where all the chosen files lie in a `session2`."""
    parts = [name.split("/") for name in names]
    while all(len(each) > 1 and each[-1] == parts[0][-1] for each in parts):
        parts = [each[:-1] for each in parts]
    return ["/".join(each) for each in parts]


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
