"""Embedding everything that a user gives, faces or photos, with a record of each row."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from msml.errors import MSMLError
from msml.images import resize
from msml.inference.embedding_file import Embeddings
from msml.progress import track

if TYPE_CHECKING:
    from msml.data.inputs import Inputs
    from msml.inference.photos.aligner import Aligner
    from msml.inference.recognizer import Recognizer

# Aligning and embedding take turns, so that each has all the cores.
_FACES_PER_STEP = 256
_LARGEST_KEPT = 256


class _Face(NamedTuple):
    image: np.ndarray
    name: str
    path: str
    person: str
    box: tuple[float, float, float, float] | None = None


def embed_inputs(
    model: Recognizer,
    inputs: Inputs,
    *,
    aligner: Aligner | None = None,
    flip: bool = False,
    skipped: dict[str, str] | None = None,
) -> Embeddings:
    """Embed aligned faces or, with an `aligner`, photos. `flip` adds each mirror image.

    An image that is unreadable or shows no face is an error. If `skipped` is given, the image's
    name and the cause go into it instead.
    """
    faces = _usable_faces(inputs, aligner, model.face_size, skipped)
    embeddings = np.empty((len(inputs), model.embedding_size), np.float32)
    names: list[str] = []
    paths, people, boxes, cover = [], [], [], []
    while step := list(islice(faces, _FACES_PER_STEP)):
        start = len(names)
        for face in step:
            names.append(face.name)
            paths.append(face.path)
            people.append(face.person)
            boxes.append(face.box)
        if len(names) > len(embeddings):  # Photos with several faces.
            embeddings = np.resize(embeddings, (2 * len(names), model.embedding_size))
        seen = model.examine([face.image for face in step], flip=flip)
        embeddings[start : len(names)] = seen.embeddings
        if seen.cover is not None:
            cover.append(seen.cover)
    if not names:
        raise MSMLError(f"No image could be used. {next(iter((skipped or {}).values()), '')}")
    return Embeddings(
        embeddings[: len(names)],
        names,
        paths,
        people,
        model.space,
        flip,
        np.array(boxes, np.float32) if aligner else None,
        np.concatenate(cover) if cover else None,
    )


def _usable_faces(
    inputs: Inputs, aligner: Aligner | None, size: int, skipped: dict[str, str] | None
) -> Iterator[_Face]:
    outcomes = _found_in_photos(inputs, aligner) if aligner else _as_given(inputs, size)
    for index, outcome in enumerate(track(outcomes, "Embedding", len(inputs))):
        if not isinstance(outcome, MSMLError):
            yield from outcome
        elif skipped is None:
            raise type(outcome)(f"{outcome} --skip-failed lists such images and goes on.")
        else:
            skipped[inputs.names[index]] = str(outcome)


def _as_given(inputs: Inputs, size: int) -> Iterator[list[_Face] | MSMLError]:
    for index in range(len(inputs)):
        try:
            image = inputs.image(index)
        except MSMLError as error:
            yield error
            continue
        if max(image.shape) > _LARGEST_KEPT:  # A step of whole photos would fill the memory.
            image = resize(image, size)
        yield [_Face(image, inputs.names[index], inputs.paths[index], inputs.people[index])]


def _found_in_photos(inputs: Inputs, aligner: Aligner) -> Iterator[list[_Face] | MSMLError]:
    outcomes = aligner.each(range(len(inputs)), inputs.image, inputs.paths.__getitem__)
    for index, faces in enumerate(outcomes):
        if isinstance(faces, MSMLError):
            yield faces
            continue
        name, path = inputs.names[index], inputs.paths[index]
        aligner.warn_about(faces[0], path)
        if len(faces) == 1:
            yield [_Face(faces[0].image, name, path, inputs.people[index], faces[0].box)]
        else:  # The folder does not say which of them is its person.
            yield [
                _Face(face.image, f"{name}#{number}", path, "", face.box)
                for number, face in enumerate(faces, 1)
            ]
