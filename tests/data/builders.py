"""Pictures and record sets for tests."""

import io
import struct

import numpy as np
from PIL import Image

from msml.data.formats.record_set import write_names
from msml.data.packing import new_record_set

MAGIC = struct.pack("<I", 0xCED7230A)


def encode(pixels, kind="JPEG", **options):
    buffer = io.BytesIO()
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(
        buffer, kind, **options
    )
    return buffer.getvalue()


def decode(data):
    return np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))


def noise(seed, height=32, width=32):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def jpeg(seed):
    return encode(noise(seed))


def frame(label, payload=b""):
    if isinstance(label, list):
        data = struct.pack(f"<IfQQ{len(label)}f", len(label), 0, 0, 0, *label) + payload
    else:
        data = struct.pack("<IfQQ", 0, label, 0, 0) + payload
    return MAGIC + struct.pack("<I", len(data)) + data + bytes(-len(data) % 4)


def record_set(folder, records, name="train"):
    """Write `{key: (label, payload)}`, and return the folder."""
    data, index = b"", ""
    for key, (label, payload) in records.items():
        index += f"{key}\t{len(data)}\n"
        data += frame(label, payload)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{name}.rec").write_bytes(data)
    (folder / f"{name}.idx").write_text(index)
    return folder


def write_files(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def read_files(folder):
    files = (file for file in folder.rglob("*") if file.is_file())
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


def write_record_set(folder, people):
    """Each person's name and encoded images. Unlike the rest, this uses our own writer."""
    with new_record_set(folder) as writer:
        names = []
        for name, images in people:
            for image in images:
                writer.add([len(names)], [image])
            names += [name] * (writer.classes > len(names))
        write_names(writer.folder, names, [])
