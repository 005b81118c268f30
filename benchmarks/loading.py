"""Our loader on one core, beside MXNet's and DALI's readers and a bare decoding loop."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path

import cv2
import numpy as np
import torch

from benchmarks.timing import Row, Target, at_least, row, side_by_side
from msml.config import load_config
from msml.data import Loader
from msml.data.formats.record_set import RecordSet
from msml.data.formats.recordio import write_records
from msml.data.loader import Position

_BATCH, _BATCHES = 128, 39
_RIVALS = {"mxnet": "MXNet's ImageRecordIter", "dali": "DALI's CPU reader"}


def measure(records: Path) -> list[Row]:
    faces = RecordSet(records)
    jpegs = [bytes(faces.encoded(index)[0]) for index in range(min(len(faces), _BATCH * _BATCHES))]
    arrays = [np.frombuffer(jpegs[i % len(jpegs)], np.uint8) for i in range(_BATCH * _BATCHES)]

    def bare() -> None:
        for array in arrays:
            cv2.imdecode(array, cv2.IMREAD_COLOR)

    with ExitStack() as stack:
        stack.enter_context(_one_core())
        images_only = Path(stack.enter_context(tempfile.TemporaryDirectory()), "images.rec")
        with write_records(images_only) as writer:
            for key, jpeg in enumerate(jpegs):
                writer.write(key, 0, jpeg)
        plain = ("occlusion.enabled=false", "augmentation={mirror: 0, lighting: false}")
        contenders = {"bare": bare, "plain": _ours(faces, *plain), "occluded": _ours(faces)}
        for _ in range(3):
            contenders["occluded"]()  # Fills the banks of drawn occluders, as a run's start does.
        for name in _RIVALS:
            python = os.environ.get(f"MSML_{name.upper()}_PYTHON", f".venv-{name}/bin/python")
            if Path(python).exists():
                contenders[name] = stack.enter_context(_rival(python, name, images_only))
            else:
                print(f"Skipping {name}: no {python}. Run `make benchmarks`.", file=sys.stderr)
        seconds = side_by_side(contenders, repeats=11)

    def compare(work: str, ours: str, beside: str, theirs: str, target: Target | None) -> Row:
        speed = _BATCH * _BATCHES / seconds[ours]
        return row(
            f"{work} ({speed:,.0f} faces/s)", beside, seconds[theirs] / seconds[ours], target
        )

    return [
        *(
            compare("Reading, decoding and batching", "plain", label, name, at_least(1))
            for name, label in _RIVALS.items()
            if name in seconds
        ),
        compare(
            "With the published occlusion mix", "occluded", "cv2.imdecode", "bare", at_least(0.33)
        ),
    ]


def _ours(faces: RecordSet, *settings: str) -> Callable[[], None]:
    config = load_config("ms1m", [f"train.batch_size={_BATCH}", "data.workers=0", *settings])
    batches = Loader(faces, config).tensors(Position(), 10**6, torch.device("cpu"))

    def read() -> None:
        for _ in islice(batches, _BATCHES):
            pass

    return read


@contextmanager
def _rival(python: str, name: str, records: Path) -> Iterator[Callable[[], None]]:
    command = [python, str(Path(__file__).with_name("readers.py")), name, str(records), str(_BATCH)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as job:

        def read() -> None:
            assert job.stdin is not None and job.stdout is not None
            print(_BATCHES, file=job.stdin, flush=True)
            if job.stdout.readline() != "done\n":
                raise RuntimeError(f"The {name} reader failed")

        yield read


@contextmanager
def _one_core() -> Iterator[None]:
    """Child processes and their threads inherit the limit."""
    cores, threads = os.sched_getaffinity(0), cv2.getNumThreads()
    os.sched_setaffinity(0, {min(cores)})
    cv2.setNumThreads(0)
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)
        cv2.setNumThreads(threads)
