"""Time and memory to open the index of a large record set (Linux).

python -m benchmarks.index [--records N]
"""

import argparse
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.synchronize import Barrier
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.timing import at_most, report
from msml.data.formats.record_set import RecordSet
from msml.data.formats.recordio import write_records

MS1M_RECORDS = 5_200_000
_RECORD_BYTES = 5_600
_WORKERS = 4
_REPEATS = 3


def measure(records: int = MS1M_RECORDS) -> list[dict[str, Any]]:
    """One row for the time, and one for the memory under each way of starting workers."""
    with tempfile.TemporaryDirectory() as folder:
        path, tiny = Path(folder) / "train.rec", Path(folder) / "tiny.rec"
        _write_empty_set(path, records)
        _write_empty_set(tiny, 10)
        rows = [_time_row(path, records)]
        for method in ("fork", "spawn"):
            held, peak = _in_fresh_process(path, method) - _in_fresh_process(tiny, method)
            rows.append(
                {
                    "work": f"index memory, {records:,} records, {_WORKERS} workers by {method}",
                    "megabytes": round(held),
                    "peak_megabytes": round(peak),
                    "target": at_most(150 * records / MS1M_RECORDS, "megabytes"),
                }
            )
    return rows


def _write_empty_set(path: Path, records: int) -> None:
    """A real header and index, over a sparse file that takes no room on disk."""
    with write_records(path) as writer:
        writer.write(0, (records + 1, records + 1))
        # Past 2²⁴ records, opening reads the last few to find where the images end.
        last_keys = range(records - 7, records + 1)
        for key in last_keys:
            writer.write(key, 0, b"image")
    with path.with_suffix(".idx").open("a") as index:
        index.writelines(f"{key}\t{key * _RECORD_BYTES}\n" for key in range(1, last_keys.start))
    with path.open("rb+") as file:
        file.truncate(records * _RECORD_BYTES)


def _time_row(path: Path, records: int) -> dict[str, Any]:
    ours, theirs = [], []
    for _ in range(_REPEATS):
        start = time.process_time()
        RecordSet(path)
        middle = time.process_time()
        np.loadtxt(path.with_suffix(".idx"))
        ours.append(middle - start)
        theirs.append(time.process_time() - middle)
    return {
        "work": f"opening an index of {records:,} records",
        "beside": "numpy.loadtxt",
        "seconds": round(statistics.median(ours), 2),
        "ratio": round(statistics.median(ours) / statistics.median(theirs), 2),
        "target": at_most(3),
    }


def _in_fresh_process(path: Path, method: str) -> np.ndarray:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return np.array(pool.submit(_memory, path, method).result())


def _memory(path: Path, method: str) -> tuple[float, float]:
    """Megabytes held by this process and its workers together, and this process's peak."""
    context: Any = multiprocessing.get_context(method)
    faces = RecordSet(path)
    barrier = context.Barrier(_WORKERS + 1)
    workers = [context.Process(target=_work, args=(faces, barrier)) for _ in range(_WORKERS)]
    for worker in workers:
        worker.start()
    barrier.wait()
    processes = ["self", *(worker.pid for worker in workers)]
    held = sum(
        process_megabytes(Path(f"/proc/{process}/smaps_rollup"), field)
        for process in processes
        for field in ("Pss_Anon", "Pss_Shmem")
    )
    barrier.wait()
    for worker in workers:
        worker.join()
    return held, process_megabytes(Path("/proc/self/status"), "VmHWM")


def _work(faces: RecordSet, barrier: Barrier) -> None:
    faces._records.index.last_offset()  # Touches every page of the index, as an epoch does.
    barrier.wait()
    barrier.wait()


def process_megabytes(path: Path, field: str) -> float:
    line = next(line for line in path.read_text().splitlines() if line.startswith(f"{field}:"))
    return int(line.split()[1]) * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure the opening of a record set's index.")
    parser.add_argument("--records", type=int, default=MS1M_RECORDS)
    report(measure(parser.parse_args().records))


if __name__ == "__main__":
    main()
