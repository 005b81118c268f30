"""OFRecord, as InsightFace's OneFlow trainer stores faces: lengths and protobuf messages."""

import logging
import re
import struct
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from msml.data.formats.recordio import MAX_LABEL, MAX_RECORD_BYTES
from msml.data.formats.streams import CHUNK_BYTES, FaceStream, cut_short, damaged, no_class

logger = logging.getLogger(__name__)

_LENGTH = struct.Struct("<Q")
_LISTS = ("bytes", "float", "double", "int32", "int64")  # A feature's fields, from 1 up.


class OFRecordParts(FaceStream):
    file_name = re.compile(r"part-\d+")
    subfolders = ("", "train", "ofrecord/train")

    def read(self, file: Path) -> Iterator[tuple[list[int], list[bytes], list[int]]]:
        for offsets, records in _split_records(file):
            if (samples := _parse_together(records)) is None:
                parsed = [_parse(file, *each) for each in zip(offsets, records, strict=True)]
                samples = [image for image, _ in parsed], [label for _, label in parsed]
            yield offsets, *samples


def _split_records(file: Path) -> Iterator[tuple[list[int], list[memoryview]]]:
    """The offsets and messages of the records, a chunk at a time."""
    start, wanted, read_length = 0, CHUNK_BYTES, _LENGTH.unpack_from
    with file.open("rb") as stream:
        while chunk := memoryview(stream.read(wanted)):
            offsets, records, at, length, size = [], [], 0, 0, len(chunk)
            while (body := at + 8) <= size:
                (length,) = read_length(chunk, at)
                if body + length > size:
                    break
                offsets.append(start + at)
                at = body + length
                records.append(chunk[body:at])
            if length > MAX_RECORD_BYTES:
                cause = f"no record starts here, or it is over {MAX_RECORD_BYTES >> 20} MiB"
                raise damaged(file, start + at, cause)
            if records:
                yield offsets, records
            elif size < wanted:
                raise cut_short(file, start)
            start, wanted = start + at, max(CHUNK_BYTES, _LENGTH.size + length)
            stream.seek(start)
    if start == 0:
        logger.warning("%s is empty.", file)


def _parse(file: Path, offset: int, data: memoryview) -> tuple[bytes, int]:
    """One record's image and label."""
    from google.protobuf.message import DecodeError

    try:
        entries = _message_class("Record").FromString(data).entries
    except DecodeError:
        raise damaged(file, offset, "the record is damaged") from None
    features = {entry.names[-1]: entry.feature for entry in entries if entry.names}
    if not {b"encoded", b"label"} <= features.keys():
        found = b", ".join(features).decode(errors="replace") or "nothing"
        cause = f"the record holds {found:.80}"
        raise damaged(file, offset, cause, "It needs an image in `encoded`, and a `label`.")
    images = features[b"encoded"].bytes_list.values
    if len(images) != 1 or not images[0]:
        raise damaged(file, offset, "`encoded` is not one image")
    labels = [label for _, listed in features[b"label"].ListFields() for label in listed.values]
    if len(labels) != 1 or isinstance(labels[0], bytes) or labels[0] < 0 or labels[0] % 1 != 0:
        raise no_class(file, offset, labels[0] if len(labels) == 1 else labels[:4])
    if features[b"label"].float_list.values and labels[0] > MAX_LABEL:
        cause = f"the label is a float32 above {MAX_LABEL:,}, where neighbours are rounded to one"
        raise damaged(file, offset, cause, "Store the labels as integers.")
    return images[0], int(labels[0])


def _parse_together(records: list[memoryview]) -> tuple[list[bytes], list[int]] | None:
    """Images and labels in one call, or None unless each record has just one of each.

    Protobuf merges joined messages, and appends their lists to each other. An empty image and a
    label of -1 after each record show that the values have kept their places. Packing takes
    about twice as long with `_parse` alone.
    """
    from google.protobuf.message import DecodeError

    count, merged = len(records), _message_class("Merged")
    end = {"bytes_list": {"values": [b""]}, "int32_list": {"values": [-1]}}
    separator = merged(entries={"feature": end}).SerializeToString()
    try:
        entries = merged.FromString(separator.join([*records, b""])).entries
    except DecodeError:
        return None
    names, feature = entries.names[:], entries.feature
    images, labels = feature.bytes_list.values[:], feature.int32_list.values[:]
    if not (
        len(names) == len(images) == len(labels) == 2 * count
        and names.count(b"encoded") == names.count(b"label") == count
    ):
        return None
    images, labels = images[::2], labels[::2]
    return (images, labels) if all(images) and min(labels) >= 0 else None


@cache
def _message_class(name: str) -> Any:
    """`Record` is OneFlow's message, with its map spelt out. `Merged` runs the entries together."""
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    field = descriptor_pb2.FieldDescriptorProto
    schema = descriptor_pb2.FileDescriptorProto(name="ofrecord.proto")

    def add(message: str, *fields: tuple[str, str, bool]) -> None:
        described = schema.message_type.add(name=message)
        for number, (field_name, kind, repeated) in enumerate(fields, 1):
            label = field.LABEL_REPEATED if repeated else field.LABEL_OPTIONAL
            added = described.field.add(name=field_name, number=number, label=label)
            if kind in _LISTS:
                added.type = field.Type.Value(f"TYPE_{kind.upper()}")
            else:
                added.type, added.type_name = field.TYPE_MESSAGE, f".{kind}"

    for kind in _LISTS:
        add(f"{kind}_list", ("values", kind, True))
    add("Feature", *((f"{kind}_list", f"{kind}_list", False) for kind in _LISTS))
    add("Entry", ("names", "bytes", True), ("feature", "Feature", False))
    add("Record", ("entries", "Entry", True))
    add("Merged", ("entries", "Entry", False))
    pool = descriptor_pool.DescriptorPool()
    pool.Add(schema)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(name))
