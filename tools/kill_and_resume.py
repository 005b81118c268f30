"""Kill a run with SIGKILL at random moments, resume it each time, and compare with an unbroken one.

python tools/kill_and_resume.py [--kills 20]
"""

import argparse
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

_CONFIG = Path(__file__).parent.parent / "tests/training/tiny.yaml"
_PATIENCE_SECONDS = 300


def _command(folder: Path, epochs: int) -> list[str]:
    settings = [f"train.epochs={epochs}", "train.checkpoint_every=3", "data.workers=2"]
    command = [sys.executable, "-m", "msml.cli.train", "--config", str(_CONFIG)]
    resume = ["--resume"] if folder.exists() else []
    return [*command, "--output", str(folder), *resume, "--set", *settings]


def _latest(folder: Path) -> str:
    return max((path.name for path in folder.glob("checkpoints/step-*")), default="")


def _wait(job: subprocess.Popen[bytes], condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not condition():
        if job.poll() is not None or time.monotonic() > deadline:
            job.kill()
            sys.exit(f"The run ended or hung before it could be killed (code {job.returncode}).")
        time.sleep(0.0002)


def _run_and_kill(folder: Path, epochs: int, rng: random.Random) -> bool:
    """Whether the kill left a checkpoint half written."""
    before, partial = _latest(folder), folder / "checkpoints/.partial"
    with subprocess.Popen(
        _command(folder, epochs), stderr=subprocess.DEVNULL, start_new_session=True
    ) as job:
        _wait(job, lambda: _latest(folder) > before)
        time.sleep(rng.uniform(0, 0.2))
        if rng.random() < 0.4:
            _wait(job, partial.exists)
        os.killpg(job.pid, signal.SIGKILL)
    return partial.exists()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rng, epochs = random.Random(args.seed), 2 * args.kills + 3
    with tempfile.TemporaryDirectory() as scratch:
        whole, broken = Path(scratch, "whole"), Path(scratch, "broken")
        during_saves = 0
        for kill in range(1, args.kills + 1):
            during_saves += _run_and_kill(broken, epochs, rng)
            print(f"Kill {kill} left {_latest(broken)}", flush=True)
        for folder in (broken, whole):
            subprocess.run(_command(folder, epochs), check=True, stderr=subprocess.DEVNULL)
        if len({(folder / "model.safetensors").read_bytes() for folder in (whole, broken)}) > 1:
            sys.exit("The final weights differ from the unbroken run's.")
    print(f"{args.kills} kills, {during_saves} during a save: the final weights are identical.")


if __name__ == "__main__":
    main()
