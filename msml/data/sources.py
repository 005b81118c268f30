"""Opening data sets from the paths that a user gives."""

import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

import cv2

from msml.data.faces import FaceSet
from msml.data.formats import FORMATS, FolderSet, RecordSet, find_format, find_records
from msml.data.formats.folders import missing_data_error
from msml.data.formats.recordio import MAX_RECORD_BYTES
from msml.data.formats.streams import Chunk, FaceStream
from msml.errors import MSMLError
from msml.files import Paths, as_paths, nearby_hint
from msml.terminal import track

_CHUNK_FACES = 64


def open_faces(root: str | Path, people: str | None = None) -> FaceSet:
    """Open a training set.

    Args:
        root: A folder with `train.rec`, a `.rec` file, a folder per person or a folder of images.
        people: Where folders have several levels, whether the `top` or the `deepest` are people.

    Raises:
        MSMLError: If `root` is no such set, its layout is in doubt, or it must be packed first.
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


class StoredSet:
    """A set of any kind, read from start to end. Within it, a label means one person."""

    def __init__(self, faces: FaceSet | FaceStream, given: Path) -> None:
        self.faces = faces
        self.files = (
            faces.files if isinstance(faces, FaceStream) else [find_records(given) or given]
        )
        self.path = self.files[0]

    @cached_property
    def counts(self) -> dict[int, int]:
        """Each label's number of images, in rising order of the labels."""
        if isinstance(self.faces, FolderSet):
            found = Counter(map(self.faces.class_of, range(len(self.faces))))
        else:
            found = Counter(label for chunk in self.chunks("Counting") for label in chunk.labels)
        return dict(sorted(found.items()))

    def chunks(self, activity: str, with_rendered: bool = False) -> Iterator[Chunk]:
        """Every image as it is encoded, with `activity` as the name of the progress bar."""
        if isinstance(faces := self.faces, FaceStream):
            return faces.chunks(activity)
        order: Sequence[int] = range(len(faces))
        if isinstance(faces, FolderSet):
            order = sorted(order, key=faces.class_of)

        def chunk(start: int) -> Chunk:
            some = order[start : start + _CHUNK_FACES]
            images, labels = zip(*(_encoded(faces, index) for index in some), strict=True)
            rendered = []
            if with_rendered and isinstance(faces, RecordSet):
                rendered = list(map(faces.encoded_rendered, some))
            return Chunk(self.path, images, labels, lambda at: faces.describe(some[at]), rendered)

        starts = range(0, len(order), _CHUNK_FACES)
        return map(chunk, track(starts, activity, len(starts)))


def open_sets(
    paths: Paths, people: str | None = None, ignore: Sequence[str] = (), as_one: bool = False
) -> list[StoredSet]:
    """A set for each of `paths`, and for each series of parts or shards, unless `as_one`."""
    # A series may be named file by file, so all streams of a format are gathered in the first.
    streams: dict[type, FaceStream] = {}
    opened: dict[Path, StoredSet] = {}
    for path in as_paths(paths):
        source = open_source(path, people, ignore)[1]
        if isinstance(source, FaceStream):
            if fault := source.series_fault():
                raise MSMLError(f"{fault} To pack them all the same, or only some, name the files.")
            first = streams.setdefault(type(source), source)
            first.files = list(dict.fromkeys(first.files + source.files))
            source = first
        elif isinstance(source, FolderSet) and not source.people:
            raise MSMLError(
                f"The images in {path} are not sorted by person. Put them in a folder for each, "
                f"such as {path / 'alice' / '001.jpg'}."
            )
        stored = StoredSet(source, path)
        if opened.get(stored.path.resolve(), stored).faces is not source:
            raise MSMLError(f"{path} is given twice. Name each set once.")
        opened[stored.path.resolve()] = stored
    if not opened:
        raise MSMLError("No set was given.")
    if (people or ignore) and not any(isinstance(s.faces, FolderSet) for s in opened.values()):
        raise MSMLError("--people and --ignore are for folders of images. Leave them out.")
    sets = []
    for stored in opened.values():
        if isinstance(stored.faces, FaceStream) and not as_one:
            sets += [StoredSet(series, stored.path) for series in stored.faces.series()]
        else:
            sets.append(stored)
    return sets


def person_name(faces: FaceSet | FaceStream, label: int) -> str:
    """The name of the person with this stored label, or else the label as text."""
    names = getattr(faces, "people", ())
    return names[label] if 0 <= label < len(names) else str(label)


def _encoded(faces: FaceSet, index: int) -> tuple[bytes, int]:
    """A face's image file and its stored label."""
    if isinstance(faces, RecordSet):
        return faces.encoded(index)
    if not isinstance(faces, FolderSet):  # It has only pixels to give, and PNG loses none.
        image, label = faces.face(index)
        return cv2.imencode(".png", image[..., ::-1])[1].tobytes(), int(label)
    file = faces.file(index)
    try:
        if file.stat().st_size < MAX_RECORD_BYTES:
            return file.read_bytes(), faces.class_of(index)
        cause: str | None = f"it is over the limit of {MAX_RECORD_BYTES >> 20} MiB"
    except OSError as error:
        cause = error.strerror
    raise MSMLError(f"Cannot read {file}: {cause}. Replace or remove it.")
