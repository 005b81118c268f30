"""The formats in which faces are stored, and the table that says which of them opens a path."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from msml.data.faces import FaceSet
from msml.data.formats.folders import FolderSet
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
    DataFormat("image folder", lambda path: path if path.is_dir() else None, FolderSet),
]


def find_format(path: Path) -> DataFormat | None:
    return next((each for each in FORMATS if each.find(path) is not None), None)


def find_stream(path: Path) -> FaceStream | None:
    """The parts or shards that `path` stands for, if it is in a format that is read in order."""
    for _, find, kind in FORMATS:
        if isinstance(kind, type) and issubclass(kind, FaceStream) and (files := find(path)):
            return kind(files)
    return None
