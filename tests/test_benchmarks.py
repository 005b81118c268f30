"""The speed benchmarks are fair, and say when they miss a target."""

import math
import platform
import subprocess
import sys
from pathlib import Path

import cv2
import pytest
import torch

from benchmarks import plain_photos, training
from benchmarks.networks import new_task
from benchmarks.plain_step import PlainStep, Variant
from benchmarks.timing import at_least, at_most, report, row
from msml.config import load_config
from msml.data import Loader
from msml.data.loader import Position
from msml.data.synthetic import SyntheticSet
from msml.training.runtime.processes import Processes


@pytest.mark.parametrize(
    ("result", "verdict"),
    [
        (row("work", "peer", 1.1, at_least(1.1)), "meets its target, ratio at least 1.1"),
        (row("work", "peer", 1.098, at_least(1.1)), "MISSES its target, ratio at least 1.1"),
        (row("work", "peer", 1.6, at_most(1.5)), "MISSES its target, ratio at most 1.5"),
        (row("work", "peer", math.nan, at_most(1.5)), "MISSES its target, ratio at most 1.5"),
        (
            row("work", "peer", 9.0, at_most(4, "MB")) | {"MB": 3},
            "meets its target, MB at most 4",
        ),
        (row("work", "peer", 0.5, None), "ratio 0.5"),
    ],
)
def test_a_row_says_whether_it_meets_its_target(result, verdict, capsys):
    missed = report([result])
    line = capsys.readouterr().out.strip()
    assert line.endswith(verdict)
    assert missed == [line] * ("MISSES" in verdict)


def test_the_baseline_is_the_fastest_plain_variant():
    seconds = {"MSML": 2.0, "eager": 5.0, "channels-last": 2.1, "compiled": 3.0}
    careful, eager = training.compare("step", seconds, at_least(1.1), at_least(2))
    assert (careful["ratio"], eager["ratio"]) == (1.05, 2.5)
    assert "channels-last" in careful["beside"]


@pytest.mark.parametrize("variant", [Variant(), Variant(channels_last=True, fused=True)])
def test_the_baseline_finds_the_same_loss_and_gradients(variant):
    settings = ["data.synthetic={kind: noise, classes: 8, images: 8}", "data.num_classes=8"]
    settings += ["train.batch_size=8", "data.workers=0", "train.precision=float32"]
    config, cpu = load_config("small", [*settings, "model.dropout=0"]), torch.device("cpu")
    batch = next(Loader(SyntheticSet(config.data.synthetic), config).tensors(Position(), 1, cpu))
    task, plain = new_task(config, Processes(cpu)), PlainStep(config, batch, variant)
    task.before_step([batch], 0)
    plain.network.load_state_dict(task.network.state_dict())
    plain.teacher.load_state_dict(task.teacher.network.state_dict())
    plain.head.load_state_dict(task.head.state_dict())

    (loss := plain.loss(batch)).backward()
    assert task.accumulate_gradients([batch])["loss"] == pytest.approx(loss.item(), rel=1e-4)
    found, wanted = (
        torch.cat([p.grad.flatten() for p in parameters if p.grad is not None])
        for parameters in ([*task.network.parameters(), *task.head.parameters()], plain.parameters)
    )
    assert (found - wanted).norm() < 0.01 * wanted.norm()


def test_the_plain_script_searches_a_smaller_view_for_the_same_face(faces, models, detector):
    portrait = cv2.imread(str(min((faces / "mfr2/photos").glob("*/*.jpg"))))
    frame = cv2.copyMakeBorder(
        cv2.resize(portrait, (320, 320)), 80, 80, 400, 80, cv2.BORDER_CONSTANT
    )
    networks = plain_photos.load(models / "sface.onnx", detector)
    whole = plain_photos.embed_photo(frame, *networks)
    shrunk = plain_photos.embed_photo(frame, *networks, smallest_face=80)
    assert tuple(networks[0].getInputSize()) == (320, 192)
    assert networks[1].match(whole[None], shrunk[None]) > 0.7


def _glibc():
    name, version = platform.libc_ver()
    return tuple(map(int, version.split(".")[:2])) if name == "glibc" else ()


WATCH_A_MAP = """
from pathlib import Path
import torch
from benchmarks.index import process_megabytes
from msml.training.runtime.acceleration import keeping_freed_memory

def show():
    print(process_megabytes(Path("/proc/self/status"), "RssAnon"))

with keeping_freed_memory(torch.device("cpu")):
    maps = torch.ones(25_000_000)
    show()
    del maps
    show()
show()
"""


@pytest.mark.skipif(_glibc() < (2, 35), reason="needs glibc 2.35")
def test_a_cpu_run_keeps_freed_maps_and_gives_them_back_at_its_end():
    # In a process of its own, since the state of the heap depends on the tests before it.
    printed = subprocess.check_output(
        [sys.executable, "-c", WATCH_A_MAP], cwd=Path(__file__).parents[1]
    )
    in_use, freed, ended = map(float, printed.split())
    assert freed > in_use - 20
    assert ended < in_use - 80
