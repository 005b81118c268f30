"""Verification pairs, from a `.bin` file or a list of files."""

import pickle
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from msml.data.pair_lists import read_pair_list
from msml.data.unpickling import read_pair_pickle
from msml.errors import DamagedRecordError, MSMLError
from msml.files import atomic_path, nearby_hint
from msml.images import MAX_FACE_PIXELS, MAX_PHOTO_PIXELS, decode_image, read_image_bytes

_LIST_SUFFIXES = (".txt", ".csv", ".tsv", ".lst", ".list")
PAIR_SUFFIXES = (".bin", *_LIST_SUFFIXES)
FOLDS = 10
# A shuffled list passes this chi-square, for each degree of freedom, once in 1,000.
_MOST_UNEVEN = 3.1


@dataclass(eq=False)
class PairSet:
    """Pair `i` is images `2i` and `2i + 1`. Images stay encoded until they are asked for."""

    name: str
    path: Path
    images: Sequence[bytes] = field(repr=False)
    same: np.ndarray = field(repr=False)
    """Boolean, (n,): whether each pair shows one person."""
    files: Sequence[Path] = field(default=(), repr=False)
    """Where each image came from, for a pair list."""
    own_folds: np.ndarray | None = field(default=None, repr=False)
    """Where the order of the pairs does not give them."""

    @property
    def folds(self) -> np.ndarray:
        """Each pair's fold, (n,), from 0."""
        if self.own_folds is not None and len(np.unique(self.own_folds)) == FOLDS:
            return self.own_folds
        return cut_folds(self.same)

    @property
    def has_both_kinds(self) -> bool:
        """Without both same and different pairs there is no accuracy and no threshold."""
        return bool(self.same.any() and not self.same.all())

    def image(self, index: int) -> np.ndarray:
        limit = MAX_PHOTO_PIXELS if self.files else MAX_FACE_PIXELS
        try:
            return decode_image(self.images[index], limit)
        except MSMLError as error:
            source = f" ({self.files[index]})" if self.files else ""
            raise DamagedRecordError(f"{self.path}, image {index}{source}: {error}.") from None


def cut_folds(same: np.ndarray, count: int = FOLDS) -> np.ndarray:
    """Each pair's fold: in order, as in LFW, unless that is more uneven than a shuffle would be.

    Then each kind is dealt out in turn. Otherwise a fold of true pairs would be scored at a
    threshold that was fitted mostly to strangers.
    """
    same = np.asarray(same, bool)
    folds = _in_order(len(same), count)
    if len(same) <= count or same.all() or not same.any():
        return folds
    sizes, share = np.bincount(folds), same.mean()
    uneven = ((np.bincount(folds, same) - share * sizes) ** 2 / sizes).sum() / (share * (1 - share))
    if uneven > min(_MOST_UNEVEN * (count - 1), 0.75 * len(same)):  # It is at most their number.
        folds[np.argsort(same, kind="stable")] = np.arange(len(same)) % count
    return folds


def _in_order(pairs: int, count: int) -> np.ndarray:
    return np.repeat(np.arange(count), pairs // count + (np.arange(count) < pairs % count))


def load_pairs(
    path: str | Path, images: str | Path | None = None, *, lazy: bool = False
) -> PairSet:
    """Read a `.bin` file, a pair list, or a folder that holds `pairs.txt` or `pairs.bin`.

    A list's files lie in the folder `images`, or else beside it. `lazy` reads each on demand.
    """
    path = Path(path).expanduser()
    if path.is_dir():
        folder, path = path, _pair_file_in(path)
        if not path.exists():
            raise MSMLError(
                f"{folder} holds no pairs.txt. Give a .bin file or a pair list."
                + nearby_hint(folder, PAIR_SUFFIXES)
            )
    if not path.exists():
        raise MSMLError(f"The pair file {path} does not exist.{nearby_hint(path)}")
    files: list[Path] = []
    labels: list[int] = []
    encoded: Sequence[bytes]
    if path.suffix.lower() in _LIST_SUFFIXES:
        files, labels = read_pair_list(path, None if images is None else Path(images).expanduser())
        encoded, same = _Files(files) if lazy else _read_files(files), np.array(labels, bool)
    else:
        encoded, same = read_pair_pickle(path)
    _check_counts(path, len(encoded), len(same))
    # Every list is called pairs.txt, so its folder says more.
    name = path.resolve().parent.name if files and path.stem.lower() == "pairs" else path.stem
    pairs = PairSet(name, path, encoded, same, files)
    if set(labels) == set(range(FOLDS + 1)):  # CALFW labels each true pair with its fold.
        pairs.own_folds = np.array(labels) - 1
        pairs.own_folds[~same] = _in_order(int((~same).sum()), FOLDS)
    return pairs


def write_pairs(path: str | Path, images: Iterable[bytes], same: Iterable[bool]) -> None:
    """Write a `.bin` that InsightFace reads too: two encoded images for each flag."""
    path = Path(path)
    encoded, flags = [bytes(image) for image in images], [bool(flag) for flag in same]
    _check_counts(path, len(encoded), len(flags))
    with atomic_path(path) as partial, partial.open("wb") as file:
        pickle.dump((encoded, flags), file, protocol=4)


def _pair_file_in(folder: Path) -> Path:
    entries = {entry.name.lower(): entry for entry in folder.iterdir()}
    names = ("pairs.txt", "pairs.bin", "pairs.csv", "pairs_cplfw.txt", "pairs_calfw.txt")
    return next((entries[name] for name in names if name in entries), folder / "pairs.txt")


class _Files(Sequence[bytes]):
    def __init__(self, files: list[Path]) -> None:
        self._files = files

    def __len__(self) -> int:
        return len(self._files)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return _Files(self._files[index])
        return _read_files([self._files[index]])[0]


def _read_files(files: list[Path]) -> list[bytes]:
    contents = {file: read_image_bytes(file) for file in dict.fromkeys(files)}
    return [contents[file] for file in files]


def _check_counts(path: Path, images: int, pairs: int) -> None:
    if images != 2 * pairs:
        raise MSMLError(f"{path} has {pairs} pairs, which need {2 * pairs} images, not {images}.")
    if pairs == 0:
        raise MSMLError(f"{path} has no pairs.")
