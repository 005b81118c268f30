"""The rate and memory of packing OFRecord and WebDataset files, beside copying them (Linux).

python -m benchmarks.packing [--records N] [--bytes N]
"""

import argparse
import io
import multiprocessing
import os
import shutil
import statistics
import struct
import tarfile
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.index import process_megabytes
from benchmarks.timing import Row, at_least, at_most, report, row
from msml.data.formats.ofrecord import _message_class
from msml.data.packing import pack
from msml.images import encode_jpeg

_RECORDS = 1_000_000
_FACE_BYTES = 5_600  # MS1MV3's mean.
_RECORDS_PER_FILE = 10_000
_IMAGES_PER_PERSON = 50
_REPEATS = 3


def measure(records: int = _RECORDS, image_bytes: int = _FACE_BYTES) -> list[Row]:
    """Two rows for each format. Both sides read from the page cache, and sync what they write."""
    image = encode_jpeg(np.zeros((8, 8, 3), np.uint8)).ljust(image_bytes, b"\x55")
    rows = []
    for name, file_name, write in (
        ("OFRecord", "part-{:05}", _write_part),
        ("WebDataset", "{:05}.tar", _write_shard),
    ):
        with tempfile.TemporaryDirectory() as folder:
            source, out = Path(folder, "source"), Path(folder, "out")
            source.mkdir()
            files = [source / file_name.format(n) for n in range(records // _RECORDS_PER_FILE)]
            write(files[0], image)
            for file in files[1:]:
                shutil.copy(files[0], file)
            os.sync()
            copying, packing = _seconds(
                [partial(_copy, source, out), partial(pack, source, out)], out
            )
            rows.append(
                {
                    "work": f"packing {records:,} {name} records of {len(image):,} bytes",
                    "beside": "the rate of copying the files",
                    "ratio": round(copying[0] / packing[0], 2),
                    "ratio_in_cpu_time": round(copying[1] / packing[1], 2),
                    "records_per_cpu_second": round(records / packing[1]),
                    "target": at_least(0.5),
                }
            )
            whole, one = (_peak_in_fresh_process(each, out) for each in (source, files[0]))
            work, beside = f"its peak memory ({whole} MB)", f"packing one file ({one} MB)"
            rows.append(row(work, beside, whole / one, at_most(1.5)))
    return rows


def _write_part(file: Path, image: bytes) -> None:
    with file.open("wb") as stream:
        for index in range(_RECORDS_PER_FILE):
            label = {"int32_list": {"values": [index // _IMAGES_PER_PERSON]}}
            entries = [
                {"names": [b"encoded"], "feature": {"bytes_list": {"values": [image]}}},
                {"names": [b"label"], "feature": label},
            ]
            record = _message_class("Record")(entries=entries).SerializeToString()
            stream.write(struct.pack("<q", len(record)) + record)


def _write_shard(file: Path, image: bytes) -> None:
    with tarfile.open(file, "w", format=tarfile.USTAR_FORMAT) as shard:
        for index in range(_RECORDS_PER_FILE):
            for suffix, content in (("cls", b"%d" % (index // _IMAGES_PER_PERSON)), ("jpg", image)):
                member = tarfile.TarInfo(f"{index:08}.{suffix}")
                member.size = len(content)
                shard.addfile(member, io.BytesIO(content))


def _copy(source: Path, out: Path) -> None:
    for file in shutil.copytree(source, out).iterdir():
        with file.open("rb+") as copied:
            os.fsync(copied.fileno())


def _seconds(contenders: list[Callable[[], object]], out: Path) -> list[list[float]]:
    """Each contender's median wall-clock and CPU seconds. They take turns."""
    times: list[list[tuple[float, float]]] = [[] for _ in contenders]
    for _ in range(_REPEATS):
        for work, taken in zip(contenders, times, strict=True):
            wall, cpu = time.perf_counter(), time.process_time()
            work()
            taken.append((time.perf_counter() - wall, time.process_time() - cpu))
            shutil.rmtree(out)
    return [[statistics.median(clock) for clock in zip(*taken, strict=True)] for taken in times]


def _peak_in_fresh_process(source: Path, out: Path) -> int:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_peak_megabytes, source, out).result()


def _peak_megabytes(source: Path, out: Path) -> int:
    pack(source, out)
    shutil.rmtree(out)
    return round(process_megabytes(Path("/proc/self/status"), "VmHWM"))


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure the packing of parts and shards.")
    parser.add_argument("--records", type=int, default=_RECORDS, help="a multiple of 10,000")
    parser.add_argument("--bytes", type=int, default=_FACE_BYTES, help="the size of each image")
    args = parser.parse_args()
    report(measure(args.records, args.bytes))


if __name__ == "__main__":
    main()
