"""Real MXNet, in an environment of its own, is the judge of our RecordIO code."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from msml.data.sources import open_faces
from tests.data.builders import MAGIC, jpeg, write_record_set

# Reads every record of one set, and writes it again to another.
SCRIPT = """
import json, sys
import numpy as np
from mxnet import recordio

source, copy = (
    recordio.MXIndexedRecordIO(folder + "/train.idx", folder + "/train.rec", mode)
    for folder, mode in zip(sys.argv[1:], "rw")
)
records = {}
for key in source.keys:
    header, payload = recordio.unpack(source.read_idx(key))
    records[key] = [np.asarray(header.label).tolist(), payload.hex()]
    copy.write_idx(key, recordio.pack(recordio.IRHeader(0, header.label, key, 0), payload))
copy.close()
print(json.dumps(records))
"""
IMAGES = [
    jpeg(0),
    MAGIC + MAGIC + b"abcd" + MAGIC,
    b"a" + MAGIC + b"bcd" + MAGIC + b"e",
    b"ab",
    jpeg(1),
]


@pytest.fixture(scope="module")
def exchanged(required, tmp_path_factory):
    python = Path(__file__).parents[2] / os.environ.get(
        "MSML_MXNET_PYTHON", ".venv-mxnet/bin/python"
    )
    required(python.exists(), f"no Python with MXNet at {python}; set MSML_MXNET_PYTHON")
    ours, theirs = tmp_path_factory.mktemp("ours"), tmp_path_factory.mktemp("theirs")
    write_record_set(ours, [("ann", IMAGES[:3]), ("nobody", []), ("bob", IMAGES[3:])])
    output = subprocess.check_output([python, "-c", SCRIPT, ours, theirs])
    return ours, theirs, json.loads(output)


def test_mxnet_reads_insightfaces_layout_from_us(exchanged):
    images = {str(key): [int(key > 3), image.hex()] for key, image in enumerate(IMAGES, 1)}
    assert exchanged[2] == {"0": [[6, 8], ""], **images, "6": [[1, 4], ""], "7": [[4, 6], ""]}


def test_we_read_what_mxnet_writes(exchanged):
    faces = open_faces(exchanged[1])
    assert [faces.encoded(index) for index in range(len(faces))] == list(
        zip(IMAGES, [0, 0, 0, 1, 1], strict=True)
    )


@pytest.mark.parametrize("name", ["train.rec", "train.idx"])
def test_both_write_the_same_bytes(exchanged, name):
    assert (exchanged[0] / name).read_bytes() == (exchanged[1] / name).read_bytes()
