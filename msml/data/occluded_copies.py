"""Occluded copies of aligned faces, written with their masks."""

import itertools
from collections.abc import Callable, Iterable
from pathlib import Path, PurePosixPath

import numpy as np

from masks import Occluder
from msml.data.inputs import Inputs, folder_of, open_inputs
from msml.errors import MSMLError
from msml.files import UnusedNames, check_outside
from msml.images import check_own_pictures, write_image
from msml.terminal import track

_MADE_BY = "msml-occlude"
_ENDINGS = ("_face.png", "_gt_occ.png")


def occlude_files(
    source: str | Path | Inputs,
    out: str | Path,
    occluder: Occluder,
    seed: int = 0,
    limit: int | None = None,
    *,
    overwrite: bool = False,
    read: Callable[[range], Iterable[tuple[int, np.ndarray]]] | None = None,
) -> int:
    """Write `NAME_face.png` for each face, and `NAME_gt_occ.png`, which is black where occluded.

    Args:
        source: Any INPUT. Its images are taken as they are, without aligning.
        out: The folder to write to, outside the source.
        occluder: What draws the occlusions, as from `masks.occluder`.
        seed: With a face's index, it decides that face's occlusion.
        limit: Take only so many images, from the first.
        overwrite: Also replace files that are no earlier output.
        read: Given the indices, yields each one that is usable and its aligned face.

    Returns:
        The number of faces that were written.

    Raises:
        MSMLError: If an image cannot be read, or `out` cannot be used.
    """
    inputs, out, unused = open_inputs(source), Path(out), UnusedNames()
    stems = [
        unused.claim(PurePosixPath(name).with_suffix("").as_posix())
        for name in itertools.islice(inputs.names, limit)
    ]
    if out.exists() and not out.is_dir():
        raise MSMLError(f"{out} is a file. OUT must be a folder.")
    for folder in sorted({PurePosixPath(stem).parent for stem in stems}):
        check_outside(out / folder, [folder_of(Path(each.label)) for each, _ in inputs.by_source()])
    targets = (out / (stem + ending) for stem in stems for ending in _ENDINGS)
    check_own_pictures(targets, _MADE_BY, overwrite)
    rows, count = range(len(stems)), 0
    as_they_are = ((row, inputs.image(row)) for row in track(rows, "Occluding", len(rows)))
    for row, face in read(rows) if read else as_they_are:
        image, covered = occluder(face, np.random.default_rng([seed, row]))
        mask = np.where(covered, 0, 255).astype(np.uint8)
        for ending, picture in zip(_ENDINGS, (image, mask), strict=True):
            write_image(out / (stems[row] + ending), picture, _MADE_BY)
        count += 1
    return count
