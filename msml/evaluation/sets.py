"""Test sets, as aligned faces that can be read again for every model and condition.

A set is a pair file, or `People`: a gallery or probes, with the person of each face.
"""

import io
import logging
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from msml.data.formats import RecordSet, find_records
from msml.data.inputs import AnyInput, is_selection
from msml.data.pairs import FOLDS, PairSet, load_pairs
from msml.errors import MSMLError
from msml.evaluation.embedding import ImageReader, Model
from msml.evaluation.groups import names_of_file
from msml.evaluation.scores import check_pair_count
from msml.files import Paths, as_paths, fold_name, read_text
from msml.image_files import is_image_name
from msml.images import decode_image
from msml.inference.photos.aligner import Aligner
from msml.inference.photos.framing import CropSizes
from msml.inference.photos.reader import CropStream, FaceReader, LeftOut
from msml.tables import person_in_name

logger = logging.getLogger(__name__)

LeftOutFiles = list[dict[str, Any]] | None
"""`files` that give no face, with a pair's number `pair` and `same`. None for a set of crops."""


class Exclusions:
    """The lists of `--exclude`: images to leave out, such as MegaFace's known duplicates.

    Each line is the end of a path. Its case and an image's suffix may differ from the file's.
    """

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
    """A line's path, without its quotes, and without empty cells or notes that follow it."""
    line = line.strip().strip("\"',;\t ")
    starts = (line[: end.start()] for end in re.finditer(r"""[\s"',;|]""", line))
    return next(filter(is_image_name, starts), line)


def _key(path: str) -> str:
    path = fold_name(path).replace("\\", "/").removeprefix("./")
    return path.rpartition(".")[0] if is_image_name(path) else path


class SetReader:
    """A reader of faces for the crop sizes of all the models."""

    def __init__(
        self,
        models: Iterable[Model],
        aligner: Aligner | FaceReader | None,
        detector: str | Path | None,
    ) -> None:
        if aligner is None and detector is not None:
            aligner = FaceReader(Aligner(detector))
        self.reader = FaceReader.of(aligner)
        each = [getattr(model, "crop_sizes", CropSizes()) for model in models]
        sides = sorted({side for sizes in each for side in sizes.sides}, reverse=True)
        narrow = next((sizes.narrow for sizes in each if sizes.narrow), None)
        self.sizes = each[0] if len(set(each)) == 1 else CropSizes(tuple(sides), narrow)

    def read(self, inputs: AnyInput, rows: Sequence[int] | None, description: str) -> CropStream:
        return self.reader.read(inputs, self.sizes, rows, description)

    def pairs(self, path: Path, images: str | Path | None) -> tuple[PairSet, LeftOutFiles]:
        """A pair file's pairs, aligned if need be, and those that lack a face."""
        pairs = load_pairs(path, images, lazy=True)
        check_pair_count(pairs)
        seen: dict[object, int] = {}
        rows = [seen.setdefault(key, at) for at, key in enumerate(pairs.files or pairs.images)]
        reading = self.read(pairs, list(seen.values()), f"Aligning {pairs.path}")
        if reading.holds_only_crops:
            return pairs, None
        crops, kept, left_out = _keep_crops(reading), [], []
        for pair, same in enumerate(pairs.same.tolist()):
            if lost := [at for at in (2 * pair, 2 * pair + 1) if rows[at] not in crops]:
                files = [str(pairs.files[at]) if pairs.files else f"image {at}" for at in lost]
                left_out.append({"pair": pair, "same": same, "files": files})
            else:
                kept += [2 * pair, 2 * pair + 1]
        if len(kept) < 2 * FOLDS:
            raise MSMLError(
                f"Only {len(kept) // 2} pairs of {pairs.path} have both faces found, too few for "
                f"{FOLDS} folds. There is none in {left_out[0]['files'][0]}, for one."
            )
        numbers = [at // 2 for at in kept[0::2]]
        aligned = replace(
            pairs,
            images=[crops[rows[at]] for at in kept],
            same=pairs.same[numbers],
            own_folds=pairs.folds[numbers],
            files=[pairs.files[at] for at in kept] if pairs.files else (),
        )
        return aligned, left_out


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
    left_out: LeftOutFiles = None

    def select(self, chosen: np.ndarray) -> "People":
        return replace(
            self,
            positions=np.array(self.positions)[chosen].tolist(),
            people=self.people[chosen],
            labels=None if self.labels is None else self.labels[chosen],
        )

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

    def face(self, row: int) -> tuple[str, np.ndarray, int]:
        """A face's short name, its crop and its position in the set."""
        at = self.positions[row]
        return "/".join(Path(self.paths[at]).parts[-2:]), self.read(at), at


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
    crops = _keep_crops(reading)
    left_out = [{"files": [each.path]} for each in reading.left_out if each.row is not None]
    aligned = replace(people, read=lambda at: decode_image(crops[at]), left_out=left_out)
    return aligned.select(np.isin(rows, list(crops)))


def open_sides(
    gallery: str | Path | None,
    probes: str | Path | Sequence[Paths],
    open_set: Callable[[tuple[Path, ...]], People],
) -> list[tuple[People, People]]:
    """The gallery with each set of probes. Image files that are given together are one set."""
    if not gallery:
        return []
    enrolled = open_set(tuple(as_paths(gallery)))
    if not probes:
        return [_split_people(enrolled)]
    given: dict[tuple[Path, ...], tuple[Path, ...]] = {}
    for each in [probes] if isinstance(probes, str | Path) else probes:
        paths = as_paths(each)
        are_files = all(is_image_name(path.name) and path.is_file() for path in paths)
        for one_set in [tuple(paths)] if are_files else [(path,) for path in paths]:
            given.setdefault(tuple(path.resolve() for path in one_set), one_set)
    probe_sets = [open_set(paths) for paths in given.values()]
    enrolled = _without_probes(enrolled, probe_sets)
    return [_match_people(enrolled, each) for each in probe_sets]


def _split_people(faces: People) -> tuple[People, People]:
    """A gallery of each person's first face, and the rest as probes."""
    first = np.zeros(len(faces.people), bool)
    first[np.unique(faces.people, return_index=True)[1]] = True
    if first.all():
        raise MSMLError(
            f"{faces.name} has one face of each person, which leaves no probes. "
            "Add more faces, or give --probes."
        )
    return faces.select(first), faces.select(~first)


def _without_probes(gallery: People, probe_sets: Sequence[People]) -> People:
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
        logger.info(f"{(~enrolled).sum()} face(s) of {gallery.name} are probes, and not enrolled.")
    return gallery.select(enrolled)


def _match_people(gallery: People, probes: People) -> tuple[People, People]:
    """The gallery and the probes, with each person under the same name in both."""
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
            f"{(~enrolled).sum()} probe(s) of {probes.name} count as impostors, since their "
            f"people, such as '{probes.people[~enrolled][0]}', are not in the gallery."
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


def _keep_crops(reading: CropStream) -> dict[int, bytes]:
    """Each image's face as a PNG, by row. A photo may show no face, but it must be readable."""
    crops = {}
    for found in reading.by_image():
        if not isinstance(found, LeftOut):
            buffer = io.BytesIO()
            Image.fromarray(found[0].image).save(buffer, "PNG", compress_level=1)
            crops[found[0].row] = buffer.getvalue()
        elif found.kind == "unreadable":
            raise found.error()
    if not crops:
        raise reading.left_out[-1].error(
            "Nor in any other image of its set. If they are aligned already, add --no-align."
        )
    return crops
