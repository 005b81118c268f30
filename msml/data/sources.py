"""Opening data sets from the paths that a user gives."""

import shlex
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import cv2

from msml.data.faces import FaceSet
from msml.data.formats import FORMATS, FolderSet, RecordSet, find_format, find_records
from msml.data.formats.folders import missing_data_error
from msml.data.formats.recordio import MAX_RECORD_BYTES
from msml.data.formats.streams import FaceStream
from msml.errors import MSMLError
from msml.files import Paths, as_paths, nearby_hint
from msml.terminal import track

_BATCH_SIZE = 64


def open_faces(root: str | Path, people: str | None = None) -> FaceSet:
    """Open a folder with `train.rec`, a `.rec` file, a folder per person or a folder of images.

    Where folders have several levels, `people` are the `top` or the `deepest` ones.
    """
    name, source = open_source(root, people)
    if isinstance(source, FaceStream):
        raise MSMLError(
            f"{root} is in {name} format, which can only be read in order. Pack it once, with "
            f"`msml-pack {shlex.quote(str(root))} OUT`, and give OUT instead."
        )
    return source


def open_source(
    path: str | Path, people: str | None = None, ignore: Sequence[str] = ()
) -> tuple[str, FaceSet | FaceStream]:
    """The name of the format that `path` is in, and its faces."""
    path = Path(path).expanduser()
    if (found := find_format(path)) is not None:
        if found.open is FolderSet:
            return found.name, FolderSet(path, people, ignore)
        return found.name, found.open(found.find(path))
    hint = nearby_hint(path, (".rec",))
    if not path.exists():
        raise missing_data_error(path, hint)
    raise MSMLError(
        f"{path} is no training set. Give a .rec file, or a folder. "
        f"The formats are: {', '.join(each.name for each in FORMATS)}.{hint}"
    )


class Batch(NamedTuple):
    """Neighbouring images as they are encoded, and their labels, or -1."""

    labels: Sequence[int]
    images: Sequence[bytes]
    describe: Callable[[int], str]
    rendered: Sequence[Sequence[bytes]] = ()
    """Each face's `encoded_rendered`, in a record set that has rendered masks."""


class StoredSet:
    """A set of any kind, read from start to end. Within it, a label means one person."""

    def __init__(self, faces: FaceSet | FaceStream, given: Path) -> None:
        self.faces = faces
        self.files = (
            faces.files if isinstance(faces, FaceStream) else [find_records(given) or given]
        )
        self.path = self.files[0]

    def name(self, label: int) -> str:
        names = getattr(self.faces, "people", ())
        return names[label] if 0 <= label < len(names) else str(label)

    @cached_property
    def counts(self) -> dict[int, int]:
        """Each label's number of images, in rising order of the labels."""
        if isinstance(self.faces, FolderSet):
            found = Counter(map(self.faces.label, range(len(self.faces))))
        else:
            found = Counter(label for batch in self.batches("Counting") for label in batch.labels)
        return dict(sorted(found.items()))

    def batches(self, activity: str, with_rendered: bool = False) -> Iterator[Batch]:
        """Every image, with `activity` as the name of the progress bar."""
        if isinstance(faces := self.faces, FaceStream):
            yield from (Batch(c.labels, c.images, c.describe) for c in faces.chunks(activity))
            return
        order: Sequence[int] = range(len(faces))
        if isinstance(faces, FolderSet):
            order = sorted(order, key=faces.label)

        def batch(start: int) -> Batch:
            some = order[start : start + _BATCH_SIZE]
            images, labels = zip(*(_encoded(faces, index) for index in some), strict=True)
            rendered = []
            if with_rendered and isinstance(faces, RecordSet) and faces.has_rendered:
                rendered = list(map(faces.encoded_rendered, some))
            return Batch(labels, images, lambda at: faces.describe(some[at]), rendered)

        starts = range(0, len(order), _BATCH_SIZE)
        yield from map(batch, track(starts, activity, len(starts)))


def open_sets(
    paths: Paths, people: str | None = None, ignore: Sequence[str] = (), as_one: bool = False
) -> list[StoredSet]:
    """A set for each of `paths`, and for each series of parts or shards, unless `as_one`."""
    opened: dict[object, tuple[Path, FaceSet | FaceStream]] = {}
    for path in as_paths(paths):
        source = open_source(path, people, ignore)[1]
        if isinstance(source, FaceStream):
            if oddity := source.oddity():
                raise MSMLError(
                    f"{oddity} To pack them all the same, or only some, name the files."
                )
            _, earlier = opened.setdefault(type(source), (path, source))
            earlier.files = list(dict.fromkeys(earlier.files + source.files))  # type: ignore[union-attr]
        elif isinstance(source, FolderSet) and not source.people:
            raise MSMLError(
                f"The images in {path} are not sorted by person. Put them in a folder for each, "
                f"such as {path / 'alice' / '001.jpg'}."
            )
        elif opened.setdefault((find_records(path) or path).resolve(), (path, source))[1] != source:
            raise MSMLError(f"{path} is given twice. Name each set once.")
    sets = []
    for path, source in opened.values():
        if isinstance(source, FaceStream) and not as_one:
            series: dict[Path, list[Path]] = {}
            for file, first in source.series().items():
                series.setdefault(first, []).append(file)
            sets += [StoredSet(type(source)(files), path) for files in series.values()]
        else:
            sets.append(StoredSet(source, path))
    if not sets:
        raise MSMLError("No set was given.")
    if (people or ignore) and not any(isinstance(each.faces, FolderSet) for each in sets):
        raise MSMLError("--people and --ignore are for folders of images. Leave them out.")
    return sets


def _encoded(faces: FaceSet, index: int) -> tuple[bytes, int]:
    if isinstance(faces, RecordSet):
        return faces.encoded(index)
    if not isinstance(faces, FolderSet):  # It has only pixels to give, and PNG loses none.
        image, label = faces.face(index)
        return cv2.imencode(".png", image[..., ::-1])[1].tobytes(), int(label)
    file = faces.file(index)
    try:
        if file.stat().st_size < MAX_RECORD_BYTES:
            return file.read_bytes(), faces.label(index)
        cause: str | None = f"it is over the limit of {MAX_RECORD_BYTES >> 20} MiB"
    except OSError as error:
        cause = error.strerror
    raise MSMLError(f"Cannot read {file}: {cause}. Replace or remove it.")
