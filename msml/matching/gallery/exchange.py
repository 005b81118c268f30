"""A gallery's faces to and from `msml-embed`'s format."""

from pathlib import PurePosixPath, PureWindowsPath

import numpy as np

from msml.errors import MSMLError
from msml.files import UnusedNames
from msml.inference.decisions import type_names
from msml.inference.embedding_file import Embeddings
from msml.inference.examination import Examination
from msml.matching.gallery.index import COVER_LEVELS
from msml.matching.gallery.store import NewFace, Store, clean_name
from msml.models.files.calibration import COVERS, GRID


def read_embeddings(given: Embeddings, label: str) -> tuple[list[NewFace], Examination]:
    """The checked rows of `given`. A row of NaN in `cover` or `quality` says that it is unknown."""
    if not all(given.people):
        raise MSMLError(
            f"Nothing in {label} says whose face {given.names[list(given.people).index('')]} "
            "is. Embed a folder for each person, or give `people`."
        )
    for column, shape in (("cover", (GRID**2,)), ("quality", ())):
        values = getattr(given, column)
        if values is not None and not _are_shares(np.asarray(values), shape):
            count = f"{shape[0]} shares" if shape else "a share"
            raise MSMLError(f"The `{column}` in {label} must be {count} for each face.")
    worn = None if given.worn is None else list(map(str, given.worn))
    for kind in set(worn or ()) - {"bare", *COVERS, ""}:
        raise MSMLError(
            f"The `worn` in {label} must be bare, {', '.join(COVERS)} or empty, not {kind!r:.40}."
        )
    cleaned = {person: clean_name(person) for person in set(given.people)}
    rows = zip(given.people, given.paths, given.names, strict=True)
    faces = [NewFace(cleaned[person], str(path or name)) for person, path, name in rows]
    cover, quality = (
        None if each is None else np.asarray(each) for each in (given.cover, given.quality)
    )
    return faces, Examination(unit_rows(given.embeddings, label), cover, quality=quality, worn=worn)


def unit_rows(embeddings: np.ndarray, label: str) -> np.ndarray:
    """Checked embeddings, at unit length and as float32.

    Rows of unit length stay untouched, so that an export comes back bit for bit.
    """
    with np.errstate(over="ignore"):
        lengths = np.sqrt(
            np.einsum("ij,ij->i", embeddings, embeddings, dtype=float, casting="unsafe")
        )
    if not ((lengths > 1e-30) & (lengths < 1e38)).all():
        raise MSMLError(f"Some rows of {label} are NaN, too large or all zeros, and so no faces.")
    is_unit = np.abs(lengths - 1) < 1e-6
    rows = embeddings.astype(np.float32, copy=False)
    divisors = np.where(is_unit, 1, lengths).astype(np.float32)
    return rows if is_unit.all() else rows / divisors[:, None]


def stored_embeddings(store: Store) -> Embeddings | None:
    """Every face in `store`, in the order of its `photos`; None if it has none."""
    with store.transaction():
        blocks, photos, mirrored = store.index().blocks, store.photos(), store.are_mirrored()
    if not photos:
        return None
    cover, unknown = None, np.concatenate([block.cover_unknown for block in blocks]) > 0
    if not unknown.all():
        cells = [
            np.zeros((len(b.ids), GRID**2), np.uint8) if b.cover is None else b.cover
            for b in blocks
        ]
        cover = np.concatenate(cells) / np.float32(COVER_LEVELS)
        cover[unknown] = np.nan
    quality = np.array([photo.quality for photo in photos], np.float32)
    types = np.concatenate([block.occlusion_type for block in blocks])
    sources = [_without_root(photo.source) for photo in photos]
    return Embeddings(
        np.concatenate([block.embeddings for block in blocks]),
        names=list(map(UnusedNames().claim, sources)),
        paths=sources,
        people=[photo.name for photo in photos],
        space=store.space,
        mirrored=mirrored,
        cover=cover,
        quality=None if np.isnan(quality).all() else quality,
        worn=type_names(types[:, :-1], types[:, -1] > 0),
    )


def _are_shares(values: np.ndarray, shape: tuple[int, ...]) -> bool:
    if values.dtype.kind != "f" or values.shape[1:] != shape:
        return False
    unknown = np.isnan(values).reshape(len(values), -1)
    return not ((values < 0) | (values > 1)).any() and bool((unknown == unknown[:, :1]).all())


def _without_root(source: str) -> str:
    """An export may leave this computer, so of an absolute path it keeps a folder and the file."""
    if not source.startswith(("/", "\\")) and not source[1:].startswith((":/", ":\\")):
        return source
    return PurePosixPath(*PureWindowsPath(source).parts[1:][-2:]).as_posix()
