"""Training sets kept as image files: a folder per person, or one folder without labels."""

import hashlib
import logging
import os
import re
from contextlib import suppress
from pathlib import Path

import numpy as np

from msml.data.faces import UNLABELLED, FaceSet, even_sample
from msml.data.sharing import SharedArray
from msml.errors import DamagedRecordError, MSMLError
from msml.images import find_images, read_image

logger = logging.getLogger(__name__)

_PART_NAME = re.compile(
    r"(train(ing)?|val(id(ation)?)?|test(ing)?|dev|eval|query|probes?|gallery|part|split|fold"
    r"|shard|chunk|batch)([-_ ]?(set|data))?[-_ ]?\d*",
    re.IGNORECASE,
)


class FolderSet(FaceSet):
    """Images below `root`. Each top folder is a person, and classes follow their sorted names."""

    def __init__(self, root: str | Path) -> None:
        self.path = Path(root)
        depth = len(self.path.parts)
        files = [file.parts[depth:] for file in find_images(self.path)]
        if not files:
            raise missing_data_error(self.path)
        files, self.people = _find_people(self.path, files)
        self.num_classes = len(self.people) or None
        self.holds_parts = False
        """Whether the top folders are plainly parts of a set, such as `train` and `val`."""
        if self.people and (example := _deeper_person(files)):
            self.holds_parts = all(map(_PART_NAME.fullmatch, self.people))
            logger.warning(
                "Each top folder of %s counts as one person, which makes %d. If %s is a person, "
                "give %s instead, or move all the people's folders into one.",
                self.path,
                len(self.people),
                self.path.joinpath(*example),
                self.path.joinpath(*example[:-1]),
            )
        classes = {person: label for label, person in enumerate(self.people)}
        # Arrays, since reading a list of strings would copy its pages into each forked worker.
        labels = [classes.get(parts[0], UNLABELLED) for parts in files]
        names = [os.fsencode("/".join(parts)) for parts in files]
        self._labels = SharedArray(np.array(labels, np.int32))
        self._names = SharedArray(np.frombuffer(b"".join(names), np.uint8))
        self._name_bounds = SharedArray(np.cumsum([0, *map(len, names)]))

    def __len__(self) -> int:
        return len(self._labels.values)

    def face(self, index: int) -> tuple[np.ndarray, int]:
        try:
            return read_image(self.file(index)), self.label(index)
        except MSMLError as error:
            raise DamagedRecordError(str(error)) from None

    def file(self, index: int) -> Path:
        index = range(len(self))[index]
        start, end = self._name_bounds.values[index : index + 2]
        return self.path / os.fsdecode(self._names.values[start:end].tobytes())

    def label(self, index: int) -> int:
        return self._labels.values.item(index)

    def describe(self, index: int) -> str:
        return str(self.file(index))

    def fingerprint(self) -> str:
        digest = hashlib.sha256(self._names.values.data)
        for index in even_sample(len(self)):
            with suppress(OSError):  # Reported when the face is read.
                digest.update(self.file(index).read_bytes())
        return digest.hexdigest()


def find_folder(path: Path) -> Path | None:
    return path if path.is_dir() else None


def missing_data_error(root: Path) -> MSMLError:
    state = "holds no faces" if root.exists() else "does not exist"
    return MSMLError(
        f"{root.absolute()} {state}. Expected {root / 'train.rec'} and {root / 'train.idx'}, "
        f"or a folder of images for each person, such as {root / 'alice' / '001.jpg'}."
    )


def _deeper_person(files: list[tuple[str, ...]]) -> tuple[str, ...] | None:
    """A folder below the top ones that may be the real person, as in `part/person/image`."""
    deep = [parts[:-1] for parts in files if len(parts) > 2]
    tops = {parts[0] for parts in files}
    part_names = set(filter(_PART_NAME.fullmatch, tops))
    if in_part := next((folder for folder in deep if folder[0] in part_names), None):
        return in_part
    return deep[0] if 2 * len(deep) > len(files) and len(set(deep)) > len(tops) else None


def _find_people(
    root: Path, files: list[tuple[str, ...]]
) -> tuple[list[tuple[str, ...]], list[str]]:
    """The files to use and the people's names; no names if most images are in no folder."""
    loose = [parts[0] for parts in files if len(parts) == 1]
    if 2 * len(loose) >= len(files):
        return files, []
    if loose:
        logger.warning(
            "Leaving out %d image(s) in no person's folder, such as %s.",
            len(loose),
            root / loose[0],
        )
    sorted_by_person = [parts for parts in files if len(parts) > 1]
    return sorted_by_person, list(dict.fromkeys(parts[0] for parts in sorted_by_person))
