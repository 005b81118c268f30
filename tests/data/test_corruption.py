"""Cut and corrupted files are read, or refused by name, and never take much memory."""

import shutil
import struct
import tempfile
import tracemalloc
from contextlib import contextmanager
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from msml.data.inspection import inspect_faces
from msml.data.pairs import load_pairs
from msml.data.sources import open_faces
from msml.errors import MSMLError
from tests.data.builders import MAGIC

FORMATS = Path(__file__).parents[1] / "fixtures/formats"
SETS = ["insightface", "masked", "msml-converted", "split-record", "vector-no-header"]
LARGEST_IMAGE_BYTES = 4096 * 4096 * 3


@contextmanager
def refusals_name(path, memory):
    tracemalloc.start()
    try:
        yield
    except MSMLError as error:
        assert str(path) in str(error)
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < memory


def damage(draw, content, marker):
    """Cut the content, or overwrite bytes where the structure is: around each `marker`."""
    if draw(st.booleans()):
        return content[: draw(st.integers(0, len(content) - 1))]
    marks = [0, *(at for at in range(len(content)) if content.startswith(marker, at))]
    for _ in range(draw(st.integers(1, 3))):
        at = max(0, draw(st.sampled_from(marks)) + draw(st.integers(-40, 40)))
        patch = draw(st.binary(min_size=1, max_size=4) | st.just(b"\xff\xff\xff\x7f"))
        content = content[:at] + patch + content[at + len(patch) :]
    return content


@settings(max_examples=120)
@given(st.sampled_from(SETS), st.sampled_from(["train.rec", "train.idx"]), st.data())
def test_record_sets(name, file, data):
    with tempfile.TemporaryDirectory() as temporary:
        folder = shutil.copytree(FORMATS / name, Path(temporary) / "set")
        marker = MAGIC if file == "train.rec" else b"\n"
        (folder / file).write_bytes(damage(data.draw, (folder / file).read_bytes(), marker))
        with refusals_name(folder, memory=2 * LARGEST_IMAGE_BYTES):
            faces = open_faces(folder)
            faces.fingerprint()
            assert all(", key " in message for message in inspect_faces(faces)["damaged"])


@settings(max_examples=120)
@given(st.sampled_from(sorted(FORMATS.glob("bins/*.bin"))), st.data())
def test_pair_files(source, data):
    with tempfile.TemporaryDirectory() as temporary:
        path = Path(temporary) / "pairs.bin"
        path.write_bytes(damage(data.draw, source.read_bytes(), b"JFIF"))
        with refusals_name(path, memory=1e6):
            pairs = load_pairs(path)
            assert len(pairs.images) == 2 * len(pairs.same)


@pytest.mark.parametrize(
    "content",
    [
        b"\x80\x04\x8e" + struct.pack("<Q", 1 << 32),
        b"\x80\x05\x96" + struct.pack("<Q", 1 << 30),
        b"\x80\x04\x95" + struct.pack("<Q", 1 << 32),
        b"\x80\x02]r" + struct.pack("<I", 1 << 27) + b".",
        b"\x80\x02cnumpy\nndarray\nJ" + struct.pack("<i", 1 << 27) + b"\x85R.",
        b"\x80\x02c_codecs\nencode\nq\0X\0\x80\0\0" + b"a" * 0x8000 + b"N\x86q\1" + b"h\0h\1R" * 99,
    ],
    ids=["bytes", "bytearray", "frame", "memo", "shape", "repeats"],
)
def test_sizes_in_a_pair_file_are_not_trusted(tmp_path, content):
    (tmp_path / "a.bin").write_bytes(content)
    with refusals_name(tmp_path / "a.bin", memory=1e6):
        load_pairs(tmp_path / "a.bin")
        pytest.fail("the file was accepted")
