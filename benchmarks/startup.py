"""Short commands from start to exit: `--help`, and `msml-verify` on two photos."""

import subprocess
import sys
from functools import partial
from importlib.metadata import distribution
from pathlib import Path

from benchmarks.timing import Row, at_most, computing, row, run_python

_PLAIN_VERIFY = """
import sys, cv2
recognizer = cv2.FaceRecognizerSF.create(sys.argv[1], "")
detector = cv2.FaceDetectorYN.create(sys.argv[2], "", (320, 320), 0.6)
rows = []
for photo in map(cv2.imread, sys.argv[3:]):
    detector.setInputSize(photo.shape[1::-1])
    face = recognizer.alignCrop(photo, detector.detect(photo)[1][0])
    rows.append(recognizer.feature(face).copy())
print(recognizer.match(*rows))
"""


def measure() -> list[Row]:
    scripts = Path(sys.executable).parent
    commands = {
        entry.name: [str(scripts / entry.name), "--help"]
        for entry in distribution("msml").entry_points
    }
    commands["torch"] = [sys.executable, "-c", "import torch"]
    run = partial(subprocess.run, check=True, capture_output=True)
    seconds = computing({name: partial(run, command) for name, command in commands.items()}, 5)
    importing = seconds.pop("torch")
    slowest = max(seconds.values())
    work = f"The slowest command's --help ({slowest:.2f} s): time"
    return [row(work, "importing torch", slowest / importing, at_most(0.25))]


def measure_verify(sface: Path, detector: Path, photos: list[Path]) -> list[Row]:
    files = [str(path) for path in (sface, detector, *photos[:2])]
    ours = [files[0], *files[2:], "--detector", files[1], "--threshold", "0.363"]
    commands = {"ours": ["-m", "msml.cli.verify", *ours], "plain": ["-c", _PLAIN_VERIFY, *files]}
    seconds = computing({name: partial(run_python, *each) for name, each in commands.items()}, 5)
    work = f"msml-verify with SFace on two photos, start to exit ({seconds['ours']:.2f} s): time"
    return [row(work, "a plain OpenCV script", seconds["ours"] / seconds["plain"], at_most(3))]
