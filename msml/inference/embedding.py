"""The one embedding loop, and embedding all that a user gives, with a record of each row."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from msml.errors import MSMLError
from msml.inference.embedding_file import Embeddings
from msml.inference.examination import Examination
from msml.inference.photos.reader import Face, FaceReader
from msml.parallel import map_in_threads

if TYPE_CHECKING:
    from msml.data.inputs import AnyInput
    from msml.inference.photos.aligner import Aligner
    from msml.inference.recognizer import Recognizer

T = TypeVar("T")
# For a model that uses all the cores in one call, aligning and embedding take turns.
_FACES_PER_STEP, _FACES_PER_PIECE = 256, 8
_NO_BOX = (np.nan,) * 4


def in_steps(
    work: Callable[[list[Face]], T],
    join: Callable[[list[T]], T],
    faces: Iterable[Face],
    callers: int,
) -> Iterator[tuple[list[Face], T]]:
    """The faces in steps of a few hundred, each with `work`'s result. A photo's stay together.

    For a model that needs several `callers` to use the cores, each thread works on a piece of a
    step, and `join` puts their results together.
    """
    if callers == 1:
        yield from ((step, work(step)) for step in _cut(faces, _FACES_PER_STEP))
        return
    pieces = map_in_threads(lambda some: (some, work(some)), _cut(faces, _FACES_PER_PIECE), callers)
    while done := list(islice(pieces, max(1, _FACES_PER_STEP // _FACES_PER_PIECE))):
        yield [face for some, _ in done for face in some], join([result for _, result in done])


def _cut(faces: Iterable[Face], size: int) -> Iterator[list[Face]]:
    step: list[Face] = []
    for face in faces:
        if len(step) >= size and face.row != step[-1].row:
            yield step
            step = []
        step.append(face)
    if step:
        yield step


def examine_faces(
    model: Recognizer, faces: Iterable[Face], flip: bool = True
) -> Iterator[tuple[list[Face], Examination]]:
    """`in_steps`, with all that a decision needs to know of each face."""
    on_crops = model.for_crops()

    def examine(step: list[Face]) -> Examination:
        return on_crops.examine([face.image for face in step], flip)

    return in_steps(examine, Examination.join, faces, model.callers)


def embed_inputs(
    model: Recognizer,
    inputs: AnyInput,
    *,
    aligner: Aligner | FaceReader | None = None,
    flip: bool = False,
    skipped: dict[str, str] | None = None,
) -> Embeddings:
    """Embed every face of some crops and photos, as `msml-embed` does.

    Args:
        model: The recogniser.
        inputs: One or more paths, as the command takes, or the result of `open_inputs`.
        aligner: An `Aligner` aligns every image. By default the model's own settings hold.
        flip: Whether each mirror image's embedding is added.
        skipped: If given, it gets the name and the cause of each file that gave no face.

    Raises:
        MSMLError: No image gives a face or, without `skipped`, one is unreadable or shows none.
    """
    reader = FaceReader.of(aligner or model.reader)
    stream = reader.read(inputs, model.crop_sizes, description="Embedding")
    way_out = "--skip-failed lists such images and goes on."
    faces = stream.strictly(way_out) if skipped is None else stream
    embeddings = np.empty((len(stream.rows), model.embedding_size), np.float32)
    names: list[str] = []
    worn: list[str] = []
    paths, people, boxes, cover, quality = [], [], [], [], []
    for step, seen in examine_faces(model, faces, flip):
        start = len(names)
        for face in step:
            names.append(face.name)
            paths.append(face.path)
            # The folder does not say which of several faces is its person.
            people.append(face.person if face.name == stream.inputs.names[face.row] else "")
            boxes.append(face.box or _NO_BOX)
        if len(names) > len(embeddings):  # Photos with several faces.
            embeddings = np.resize(embeddings, (2 * len(names), model.embedding_size))
        embeddings[start : len(names)] = seen.embeddings
        worn += seen.worn or ()
        if seen.quality is not None:
            quality.append(seen.quality)
        if seen.cover is not None:
            cover.append(seen.cover)
    if skipped is not None:
        for each in stream.left_out:
            name = each.path if each.row is None else stream.inputs.names[each.row]
            skipped[name] = each.reason
    if not names:
        raise MSMLError(f"No image could be used. {next(iter((skipped or {}).values()), '')}")
    return Embeddings(
        embeddings[: len(names)],
        names,
        paths,
        people,
        model.space,
        flip,
        np.array(boxes, np.float32) if any(box is not _NO_BOX for box in boxes) else None,
        np.concatenate(cover) if cover else None,
        np.concatenate(quality) if quality else None,
        worn or None,
    )
