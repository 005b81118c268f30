"""How soon hardening matches the scores that an earlier commit reaches in 45 minutes.

python -m benchmarks.time_to_match [--commit f368cbe] [--minutes 15 30 45]

It takes two to five hours on two cores. Run again, it keeps the models that are finished.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.hardening import test_sets, true_accepts
from benchmarks.real import MOBILEFACENET, SFACE, Model, Real
from benchmarks.timing import describe_machine, two_cores
from msml import Recognizer

_SCORED = ("masks", "block")


def measure(
    real: Real, folder: Path, commit: str, minutes: Sequence[float], their_minutes: float
) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as earlier, two_cores():
        code = subprocess.run(["git", "archive", commit], check=True, capture_output=True).stdout
        subprocess.run(["tar", "-x", "-C", earlier], input=code, check=True)
        for model in (MOBILEFACENET, SFACE):
            goal = _scores(real, model, folder / commit, their_minutes, Path(earlier))
            yield f"{model.name} at {commit}, {their_minutes:g} minutes: {_shown(goal)}"
            for length in minutes:
                found = _scores(real, model, folder / "now", length, Path.cwd())
                behind = [name for name in _SCORED if found[name] < goal[name]]
                verdict = f"behind: {', '.join(behind)}" if behind else "matched"
                share = f"{length / their_minutes:.2f} of the time"
                yield f"{model.name} now, {share}: {_shown(found)}; {verdict}"
                if not behind:
                    break


def _scores(real: Real, model: Model, folder: Path, minutes: float, code: Path) -> dict[str, float]:
    """True accepts, after hardening with the package that lies in `code`."""
    file, output = real.models / model.file, folder / f"{minutes:g}-{model.file}"
    if not output.exists():
        folder.mkdir(parents=True, exist_ok=True)
        command = [sys.executable, "-m", "msml.cli.harden", file]
        command += [real.faces / "lfw", real.faces / "varied", "--output", output]
        command += ["--minutes", minutes, "--device", "cpu"]
        command += ["--model-input", model.input] if model.input else []
        subprocess.run([*map(str, command)], cwd=code, check=True)
    original, hardened = Recognizer.load(file, model_input=model.input), Recognizer.load(output)
    scores = {}
    for gallery, sets in test_sets(real.faces):
        enrolled = original.embed(gallery.images)
        for name in sets.keys() & _SCORED:
            probes = hardened.embed(sets[name].images)
            scores[name] = true_accepts(probes, sets[name].people, enrolled, gallery.people)
    return scores


def _shown(scores: dict[str, float]) -> str:
    return ", ".join(f"{name} {value:.1f}" for name, value in scores.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add, given = parser.add_argument, os.environ.get
    add("--commit", default="f368cbe")
    add("--their-minutes", type=float, default=45)
    add("--minutes", type=float, nargs="+", default=[15, 30, 45], help="tried until one matches")
    add("--faces", type=Path, default=given("MSML_FACES", "../shared/faces"))
    add("--models", type=Path, default=given("MSML_MODELS", "../shared/models"))
    add("--output", type=Path, default="runs/time-to-match")
    args = parser.parse_args()
    real, folder = Real(args.faces.resolve(), args.models.resolve()), args.output.resolve()
    print(describe_machine(), flush=True)
    for line in measure(real, folder, args.commit, args.minutes, args.their_minutes):
        print(line, flush=True)


if __name__ == "__main__":
    main()
