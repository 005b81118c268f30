"""The faces in a command's inputs, aligned or as they are."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from msml.errors import MSMLError
from msml.images import resize
from msml.inference.photos.aligner import Aligner

Box = tuple[float, float, float, float]
"""Left, top, width and height in the upright photo."""


class Found(NamedTuple):
    image: np.ndarray
    box: Box | None = None


def read_faces(
    indices: Sequence[int],
    image: Callable[[int], np.ndarray],
    name: Callable[[int], str],
    aligner: Aligner | None,
    largest_side: int,
) -> Iterator[list[Found] | MSMLError]:
    """For each image its faces, or the error that says why it has none.

    Large images are shrunk at once, so that a batch of them takes little memory.
    """
    if aligner is not None:
        for index, faces in zip(indices, aligner.each(indices, image, name), strict=True):
            if isinstance(faces, MSMLError):
                yield faces
            else:
                aligner.warn_about(faces[0], name(index))
                yield [Found(face.image, face.box) for face in faces]
        return
    for index in indices:
        try:
            face = image(index)
        except MSMLError as error:
            yield MSMLError(str(error))
        else:
            yield [Found(resize(face, largest_side) if max(face.shape) > largest_side else face)]
