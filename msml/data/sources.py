"""Opening a data set from the path that a user gives."""

import shlex
from pathlib import Path

from msml.data.faces import FaceSet
from msml.data.formats import FORMATS, FolderSet, find_format
from msml.data.formats.folders import missing_data_error
from msml.data.formats.streams import FaceStream
from msml.errors import MSMLError
from msml.files import nearby_hint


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


def open_source(path: str | Path, people: str | None = None) -> tuple[str, FaceSet | FaceStream]:
    """The name of the format that `path` is in, and its faces."""
    path = Path(path).expanduser()
    if (found := find_format(path)) is not None:
        source = (
            FolderSet(path, people) if found.open is FolderSet else found.open(found.find(path))
        )
        return found.name, source
    hint = nearby_hint(path, (".rec",))
    if not path.exists():
        raise missing_data_error(path, hint)
    raise MSMLError(
        f"{path} is no training set. Give a .rec file, or a folder. "
        f"The formats are: {', '.join(each.name for each in FORMATS)}.{hint}"
    )
