"""A run that takes milliseconds a step, and ways to look into what it leaves."""

import json
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import load_file

from msml.cli.train import main
from msml.config import load_config
from msml.data.loader import Position
from msml.data.synthetic import SyntheticSet
from msml.training.plan import choose_task
from msml.training.runtime.acceleration import choose_precision
from msml.training.runtime.processes import Processes
from msml.training.sources import Sources
from msml.training.storage.run_folder import RunFolder
from msml.training.tasks.base import Setup
from tests.data.builders import jpeg, record_set

TINY = str(Path(__file__).with_name("tiny.yaml"))
DISTIL = str(Path(__file__).with_name("distil.yaml"))
COMMAND = [sys.executable, "-m", "msml.cli.train"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]


def arguments(folder, *settings, flags=(), config=TINY):
    overrides = ["--set", *settings] if settings else []
    return [str(part) for part in ["--config", config, "--output", folder, *flags, *overrides]]


def run(folder, *settings, **options):
    return main(arguments(folder, *settings, **options))


def resume(folder, *settings):
    return run(folder, *settings, flags=["--resume"])


def torchrun(processes, *arguments):
    command = [*TORCHRUN, f"--nproc-per-node={processes}", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert result.returncode == 0, result.stderr[-4000:]
    return result.stderr


def wait_for(condition, process):
    deadline = time.monotonic() + 180
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline, "the run ended or hung"
        time.sleep(0.02)


def people(folder, labels):
    return record_set(folder, {key: (label, jpeg(key)) for key, label in enumerate(labels)})


def metrics(folder, kind="train"):
    lines = (json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if line["kind"] == kind]


def checkpoints(folder):
    return sorted((folder / "checkpoints").glob("step-*[0-9]"))


def saved_tensors(folder):
    """The latest checkpoint, with the head's shards joined."""
    checkpoint = checkpoints(folder)[-1]
    shards = [load_file(path) for path in sorted(checkpoint.glob("head-*"))]
    head = {name: torch.cat([s[name] for s in shards]) for name in (shards[0] if shards else ())}
    return load_file(checkpoint / "state.safetensors") | head


def assert_identical(first, second):
    torch.testing.assert_close(saved_tensors(first), saved_tensors(second), rtol=0, atol=0)


def task_and_batches(*settings, processes=None, original=None):
    config = load_config(TINY, ["data.num_classes=10", *settings])
    processes = processes or Processes(torch.device("cpu"))
    torch.manual_seed(0)
    sources = Sources(SyntheticSet(config.data.synthetic))
    precision = getattr(torch, choose_precision(config.train, processes.device, None))
    start = original and SimpleNamespace(network=original, threshold=None)
    task = choose_task(config).build(
        Setup(config, sources, processes, RunFolder(Path()), precision, start)
    )
    return task, task.build_loader().tensors(Position(), 100, processes.device)
