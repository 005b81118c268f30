"""Training sets kept as image files: a folder per person, or one folder without labels."""

import hashlib
import logging
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from msml.data.faces import UNLABELLED, FaceSet, SharedArray, even_sample
from msml.errors import DamagedRecordError, MSMLError, choices_hint
from msml.image_files import is_image_name, list_media, no_images_hint, warn_of_unread
from msml.images import read_image

logger = logging.getLogger(__name__)

_LEVELS = ("top", "deepest")
# Folders that are parts of a set, and so not people.
_PART_NAME = re.compile(
    r"(train(ing)?|val(id(ation)?)?|test(ing)?|dev|eval|query|probes?|gallery|part|split|fold"
    r"|shard|chunk|batch)([-_ ]?(set|data))?[-_ ]?\d*|[a-z]-[a-z]",
    re.IGNORECASE,
)


class FolderSet(FaceSet):
    """Images below `root`, in a folder for each person. Classes follow the people's sorted names.

    `people` says whether they are the `top` folders or the `deepest` ones. Without it, they are
    the top ones, and a layout that leaves this in doubt is refused.
    """

    def __init__(
        self, root: str | Path, people: str | None = None, ignore: Sequence[str] = ()
    ) -> None:
        if people not in (None, *_LEVELS):
            raise MSMLError(f"People cannot be '{people}'. {choices_hint(people, _LEVELS)}")
        self.path = Path(root)
        listed = list_media(self.path, ignore)
        files = [tuple(name.split("/")) for name in filter(is_image_name, listed)]
        if not files:
            raise missing_data_error(self.path, no_images_hint(self.path, listed))
        warn_of_unread(self.path, listed)
        owners = [""] * len(files)
        if in_folders := _in_folders(self.path, files):
            files = in_folders
            if people is None and (deeper := _deeper_person(files)):
                raise MSMLError(
                    f"Cannot tell whether {self.path / deeper[0]} is a person, or "
                    f"{self.path.joinpath(*deeper)}. Say which, with msml-pack --people top or "
                    "--people deepest, or move all the people's folders into one."
                )
            owners = ["/".join(parts[: -1 if people == "deepest" else 1]) for parts in files]
        self.people = list(dict.fromkeys(filter(None, owners)))
        self.num_classes = len(self.people) or None
        classes = {person: label for label, person in enumerate(self.people)}
        # Arrays, since reading a list of strings would copy its pages into each forked worker.
        labels = [classes.get(owner, UNLABELLED) for owner in owners]
        names = [os.fsencode("/".join(parts)) for parts in files]
        self._labels = SharedArray(np.array(labels, np.int32))
        self._names = SharedArray(np.frombuffer(b"".join(names), np.uint8))
        self._name_bounds = SharedArray(np.cumsum([0, *map(len, names)]))

    def __len__(self) -> int:
        return len(self._labels.values)

    def face(self, index: int) -> tuple[np.ndarray, int]:
        try:
            return read_image(self.file(index)), self.class_of(index)
        except MSMLError as error:
            raise DamagedRecordError(str(error)) from None

    def file(self, index: int) -> Path:
        index = range(len(self))[index]
        start, end = self._name_bounds.values[index : index + 2]
        return self.path / os.fsdecode(self._names.values[start:end].tobytes())

    def class_of(self, index: int) -> int:
        return self._labels.values.item(index)

    def describe(self, index: int) -> str:
        return str(self.file(index))

    def fingerprint(self) -> str:
        digest = hashlib.sha256(self._names.values.data)
        for index in even_sample(len(self)):
            with suppress(OSError):  # Reported when the face is read.
                digest.update(self.file(index).read_bytes())
        return digest.hexdigest()


def missing_data_error(root: Path, hint: str) -> MSMLError:
    state = "holds no faces" if root.exists() else "does not exist"
    return MSMLError(
        f"{root.absolute()} {state}. Expected {root / 'train.rec'} and {root / 'train.idx'}, "
        f"or a folder of images for each person, such as {root / 'alice' / '001.jpg'}.{hint}"
    )


def _deeper_person(files: list[tuple[str, ...]]) -> tuple[str, ...] | None:
    """A folder below the top ones that may be the real person, as in `part/person/image`."""
    deep = [parts[:-1] for parts in files if len(parts) > 2]
    tops = {parts[0] for parts in files}
    part_names = set(filter(_PART_NAME.fullmatch, tops))
    if in_part := next((folder for folder in deep if folder[0] in part_names), None):
        return in_part
    # As in `sales/ana` and `legal/bob`, and unlike `ana/aligned` and `bob/aligned`.
    is_varied = len(set(deep)) > len(tops) or len({folder[-1] for folder in deep}) == len(tops) > 1
    return deep[0] if 2 * len(deep) > len(files) and is_varied else None


def _in_folders(root: Path, files: list[tuple[str, ...]]) -> list[tuple[str, ...]]:
    """The files that lie in a folder; none if most do not, and so the set has no labels."""
    loose = [parts[0] for parts in files if len(parts) == 1]
    if 2 * len(loose) >= len(files):
        return []
    if loose:
        logger.warning(
            "Leaving out %d image(s) in no person's folder, such as %s.",
            len(loose),
            root / loose[0],
        )
    return [parts for parts in files if len(parts) > 1]
