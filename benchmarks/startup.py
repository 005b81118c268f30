"""`--help` on every command, beside importing torch."""

import subprocess
import sys
from functools import partial
from importlib.metadata import distribution
from pathlib import Path

from benchmarks.timing import Row, row, side_by_side


def measure() -> list[Row]:
    scripts = Path(sys.executable).parent
    commands = {
        entry.name: [str(scripts / entry.name), "--help"]
        for entry in distribution("msml").entry_points
    }
    commands["torch"] = [sys.executable, "-c", "import torch"]
    run = partial(subprocess.run, check=True, capture_output=True)
    seconds = side_by_side({name: partial(run, command) for name, command in commands.items()})
    importing = seconds.pop("torch")
    slowest = max(seconds.values())
    work = f"The slowest command's --help ({slowest:.2f} s): time"
    return [row(work, "importing torch", slowest / importing, "at most 0.25")]
