"""Covered copies of aligned faces, written with their masks."""

import itertools
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import numpy as np

from masks import Occluder
from msml.data.inputs import open_inputs
from msml.errors import MSMLError
from msml.files import UnusedNames
from msml.images import write_image
from msml.progress import track


def occlude_files(
    source: str | Path, out: str | Path, occluder: Occluder, seed: int = 0, limit: int | None = None
) -> int:
    """Write NAME_face.png and NAME_gt_occ.png for each of the first `limit` faces; count them."""
    inputs, out, unused = open_inputs([source]), Path(out), UnusedNames()
    stems = [
        unused.claim(PurePosixPath(name).with_suffix("").as_posix())
        for name in itertools.islice(inputs.names, limit)
    ]
    _check_output(out, stems, Path(source))
    for index, stem in enumerate(track(stems, "Covering", len(stems))):
        image, covered = occluder(inputs.image(index), np.random.default_rng([seed, index]))
        write_image(out / f"{stem}_face.png", image)
        write_image(out / f"{stem}_gt_occ.png", np.where(covered, 0, 255).astype(np.uint8))
    return len(stems)


def _check_output(out: Path, stems: Sequence[str], source: Path) -> None:
    if out.exists() and not out.is_dir():
        raise MSMLError(f"{out} is a file. OUT must be a folder.")
    for folder in sorted({PurePosixPath(stem).parent for stem in stems}):
        if (out / folder).resolve().is_relative_to(source.resolve()):
            raise MSMLError(
                f"Writing to {out / folder} would mix the results with the images in {source}. "
                "Choose an OUT folder elsewhere."
            )
