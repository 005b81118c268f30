"""Turning the photos of a test set into aligned faces, with an account of those that fail."""

import io
import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from PIL import Image

from msml.data.pairs import PairSet
from msml.errors import MSMLError
from msml.evaluation.embedding import ImageReader
from msml.inference.photos.aligner import Aligner, NoFaceError
from msml.progress import track

logger = logging.getLogger(__name__)

LeftOut = dict[str, Any]
"""`files` that show no face and, in a pair file, their `pair` and whether it is the `same`."""


def align_photos(
    read: ImageReader, positions: Sequence[int], aligner: Aligner, source: str
) -> tuple[dict[int, bytes], list[int]]:
    """The crops by position, as PNG, and the positions of photos without a face."""
    crops, failures, crowded, doubtful = {}, [], 0, 0
    found = track(aligner.each(positions, read), f"Aligning {source}", len(positions))
    for position, faces in zip(positions, found, strict=True):
        if isinstance(faces, NoFaceError):
            failures.append(position)
        elif isinstance(faces, MSMLError):
            raise faces
        else:
            crowded += faces[0].faces_in_photo > 1
            doubtful += faces[0].doubtful
            buffer = io.BytesIO()
            Image.fromarray(faces[0].image).save(buffer, "PNG", compress_level=1)
            crops[position] = buffer.getvalue()
    if not crops:
        raise MSMLError(f"No face found in any image of {source}.")
    if crowded:
        logger.warning(
            "%d image(s) of %s show several faces; using the %s one. --face chooses.",
            crowded,
            source,
            "central" if aligner.choose == "central" else "largest",
        )
    if doubtful:
        logger.warning(
            "In %d image(s) of %s it is unclear which way is up. msml-align lists them.",
            doubtful,
            source,
        )
    if failures:
        logger.warning(
            "No face found in %d of the %d images of %s. The results list what is left out.",
            len(failures),
            len(positions),
            source,
        )
    return crops, failures


def align_pairs(pairs: PairSet, aligner: Aligner) -> tuple[PairSet, list[LeftOut]]:
    """The pairs with both faces found, and the others."""
    seen: dict[object, int] = {}
    positions = [seen.setdefault(key, at) for at, key in enumerate(pairs.files or pairs.images)]
    crops, _ = align_photos(pairs.image, list(seen.values()), aligner, str(pairs.path))
    kept: list[int] = []
    left_out: list[LeftOut] = []
    for pair, same in enumerate(pairs.same.tolist()):
        images = [2 * pair, 2 * pair + 1]
        if lost := [at for at in images if positions[at] not in crops]:
            files = [str(pairs.files[at]) if pairs.files else f"image {at}" for at in lost]
            left_out.append({"pair": pair, "same": same, "files": files})
        else:
            kept += images
    aligned = replace(
        pairs,
        images=[crops[positions[at]] for at in kept],
        same=pairs.same[[at // 2 for at in kept[0::2]]],
        files=[pairs.files[at] for at in kept] if pairs.files else (),
    )
    return aligned, left_out
