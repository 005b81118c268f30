"""A head of two million classes at rate 0.1: its memory in one process, and in each of two."""

import json
import os
import resource
import subprocess
import sys
import time
from typing import Any

from benchmarks.timing import Row, at_most, row

CLASSES, _TOTAL_BATCH = 2_000_000, 32


def measure() -> list[Row]:
    alone, shared = (_in_processes(count) for count in (1, 2))
    work = (
        f"A head of {CLASSES:,} classes at rate 0.1, in each of two processes "
        f"({shared['gigabytes']:.1f} GB, {shared['seconds']:.1f} s a step): memory"
    )
    beside = f"one process ({alone['gigabytes']:.1f} GB, {alone['seconds']:.1f} s)"
    return [row(work, beside, shared["gigabytes"] / alone["gigabytes"], at_most(0.55))]


def _in_processes(count: int) -> dict[str, float]:
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    launch += ["--local-addr=127.0.0.1", f"--nproc-per-node={count}", "-m", "benchmarks.head"]
    return json.loads(subprocess.run(launch, check=True, stdout=subprocess.PIPE).stdout)


def _take_steps() -> None:
    """Whole training steps under a narrow network. The peak is counted from before the head."""
    from benchmarks.networks import new_task
    from msml.config import load_config
    from msml.data import Loader
    from msml.data.loader import Position
    from msml.data.synthetic import SyntheticSet
    from msml.training.runtime.processes import join_processes

    settings = [f"data.synthetic={{kind: noise, classes: {CLASSES}, images: {CLASSES}}}"]
    settings += [f"data.num_classes={CLASSES}", "head.sample_rate=0.1", "model.embedding_size=512"]
    settings += ["distillation.teacher=none"]
    batch_size = _TOTAL_BATCH // int(os.environ["WORLD_SIZE"])
    config = load_config("small", [*settings, "train.device=cpu", f"train.batch_size={batch_size}"])
    assert config.data.synthetic is not None
    with join_processes(config.train) as processes:
        place: dict[str, Any] = {"rank": processes.rank, "processes": processes.size}
        loader = Loader(SyntheticSet(config.data.synthetic), config, **place)
        batches = loader.tensors(Position(), 1, processes.device)
        before = _peak_gigabytes()
        task = new_task(config, processes)
        for step in range(3):
            start = time.perf_counter()
            if not task.step([next(batches)], step)["gradient_norm"] > 0:
                raise RuntimeError("The step was skipped")
        seconds = time.perf_counter() - start
        gigabytes = max(processes.gather(_peak_gigabytes() - before))
        if processes.writes:
            print(json.dumps({"gigabytes": gigabytes, "seconds": seconds}))


def _peak_gigabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


if __name__ == "__main__":
    _take_steps()
