"""The ways of storing faces, and the table that says which of them opens a path."""

import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from msml.data.faces import FaceSet
from msml.data.formats.folders import FolderSet, find_folder
from msml.data.formats.ofrecord import OFRecordParts
from msml.data.formats.record_set import RecordSet, find_records
from msml.data.formats.streams import FaceStream
from msml.data.formats.webdataset import WebDatasetShards


class DataFormat(NamedTuple):
    name: str
    find: Callable[[Path], Any]
    """What `open` needs, if the path is in this format, even if it is broken; else None."""
    open: Callable[[Any], FaceSet | FaceStream]
    """A `FaceSet` can be trained on. A `FaceStream` is read in order, and is packed first."""


# The first that finds a path opens it.
FORMATS = [
    DataFormat("record set", find_records, RecordSet),
    DataFormat("OFRecord", OFRecordParts.find, OFRecordParts),
    DataFormat("WebDataset", WebDatasetShards.find, WebDatasetShards),
    DataFormat("image folder", find_folder, FolderSet),
]


def find_format(path: Path) -> DataFormat | None:
    return next((each for each in FORMATS if each.find(path) is not None), None)


def find_stream(paths: Sequence[Path]) -> FaceStream | None:
    """All of `paths` as one stream, if they are in the same format that is read in order."""
    for _, find, kind in FORMATS:
        if isinstance(kind, type) and issubclass(kind, FaceStream):
            found = [find(path) for path in paths]
            if found and all(found):
                return kind(list(dict.fromkeys(itertools.chain(*found))))
    return None
