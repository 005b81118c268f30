import errno
import os
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from msml import MSMLError
from msml.cli.train import main
from msml.config import load_config
from msml.data.pairs import write_pairs
from msml.data.samples import Samples
from msml.images import read_image, resize, write_image
from msml.training import plan_training
from msml.training.storage import checkpoints as checkpoint_files
from msml.training.tasks.base import Task
from tests.data.builders import encode, jpeg, noise, record_set
from tests.training.tiny import TINY, checkpoints, metrics, people, resume, run


def error(capsys):
    """The one message that ended the run."""
    _, message = capsys.readouterr().err.split("msml-train: error: ")
    assert "Traceback" not in message
    return message


def sabotage(monkeypatch, steps, harm):
    """Register `harm(task)`, a hook, during these steps, counted from 1."""
    real = Task.step

    def step(task, batches, done):
        hook = harm(task) if done + 1 in steps else None
        figures = real(task, batches, done)
        if hook:
            hook.remove()
        return figures

    monkeypatch.setattr(Task, "step", step)


def nan_loss(task):
    return task.head.register_forward_hook(lambda _, __, loss: loss * torch.nan)


def assert_all_finite(folder):
    files = list(folder.rglob("*.safetensors"))
    assert files and all(t.isfinite().all() for file in files for t in load_file(file).values())


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_a_loss_that_stays_nan_stops_the_run_at_its_last_good_checkpoint(
    tmp_path, monkeypatch, capsys, precision
):
    sabotage(monkeypatch, range(50, 1000), nan_loss)
    settings = ("train.epochs=20", "train.checkpoint_every=7", "train.keep_checkpoints=1")
    assert run(tmp_path, *settings, f"train.precision={precision}") == 1
    assert "since step 50" in error(capsys)
    assert metrics(tmp_path)[-1]["step"] <= 70
    assert [path.name for path in checkpoints(tmp_path)] == ["step-00000049"]
    assert_all_finite(tmp_path)


@pytest.mark.parametrize("precision", ["float32", "float16"])
@pytest.mark.parametrize("step", [1, 10])
def test_one_overflow_is_skipped_and_leaves_no_trace(tmp_path, monkeypatch, precision, step):
    def overflow(task):
        return task.network.backbone.stem.register_forward_hook(lambda _, __, out: out / 0)

    sabotage(monkeypatch, [step], overflow)
    assert run(tmp_path, f"train.precision={precision}", "train.max_steps=12") == 0
    assert [line["step"] for line in metrics(tmp_path) if line["skipped_steps"]] == [step]
    assert f"Step {step} overflowed BatchNorm's" in (tmp_path / "train.log").read_text()
    assert_all_finite(tmp_path)


def test_collapsed_embeddings_are_warned_of(tmp_path, monkeypatch, capsys):
    def collapse(task):
        task.network.backbone.embedding.output_norm.bias.data.fill_(1000)

    sabotage(monkeypatch, [2], collapse)
    write_pairs(tmp_path / "p.bin", map(jpeg, range(40)), [True] * 10 + [False] * 10)
    settings = (f"data.validation={tmp_path / 'p.bin'}", "train.validate_every=1")
    assert run(tmp_path / "run", *settings, "train.max_steps=2") == 0
    sound, collapsed = capsys.readouterr().err.split("step 2/")
    assert "collapsed" not in sound and "collapsed" in collapsed


@pytest.mark.parametrize("label", [10, -1])
@pytest.mark.parametrize("partial_fc", [True, False])
def test_a_label_out_of_range_is_named(tmp_path, capsys, label, partial_fc):
    data = people(tmp_path / "data", [0, 1, 2, label, 4, 5, 6, 7])
    settings = (f"data.root={data}", "data.num_classes=10", f"head.partial_fc={partial_fc}")
    assert run(tmp_path / "run", *settings) == 1
    assert f"key 3 has the label {label}, outside the range 0-9" in error(capsys)


def test_half_a_jpeg_stops_the_run_or_is_counted(tmp_path, capsys):
    records = {key: (key % 4, jpeg(key)) for key in range(8)} | {5: (1, jpeg(5)[:700])}
    settings = (f"data.root={record_set(tmp_path / 'data', records)}", "data.workers=2")
    assert run(tmp_path / "run", *settings) == 1
    message = error(capsys)
    assert "train.rec, key 5" in message and "data.skip_damaged" in message
    assert run(tmp_path / "run", *settings, "data.skip_damaged=true") == 0
    assert "Skipped 3 damaged records" in (tmp_path / "run/train.log").read_text()


def test_a_dead_worker_stops_the_run(tmp_path, monkeypatch, capsys):
    real = Samples.__getitem__

    def die_in_second_epoch(samples, key):
        return os.kill(os.getpid(), signal.SIGKILL) if key[0] else real(samples, key)

    monkeypatch.setattr(Samples, "__getitem__", die_in_second_epoch)
    assert run(tmp_path, "data.workers=2") == 1
    assert "A loader worker died" in error(capsys)
    monkeypatch.undo()
    assert resume(tmp_path) == 0


def test_a_full_disk_leaves_the_last_good_checkpoint(tmp_path, monkeypatch, capsys):
    assert run(tmp_path, "train.max_steps=5", "train.keep_checkpoints=1") == 0

    def fill(_, path):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(checkpoint_files, "save_file", fill)
    assert resume(tmp_path, "train.keep_checkpoints=1") == 1
    assert "step-00000010: No space left on device" in error(capsys)
    assert os.listdir(tmp_path / "checkpoints") == ["step-00000005"]
    monkeypatch.undo()
    assert resume(tmp_path) == 0


def test_workers_out_of_shared_memory_name_the_setting(tmp_path, monkeypatch, capsys):
    def refuse(*_, **__):
        raise RuntimeError("unable to allocate shared memory(shm) for file </torch_1_2_0>")

    for name in ("_share_fd_cpu_", "_share_filename_cpu_"):
        monkeypatch.setattr(torch.UntypedStorage, name, refuse)
    assert run(tmp_path, "data.workers=1", "train.timeout=20") == 1
    message = error(capsys)
    assert "shared memory" in message and "data.workers" in message


def test_running_out_of_memory_names_the_setting(tmp_path, monkeypatch, capsys):
    sabotage(monkeypatch, [2], lambda _: torch.empty(2**50))
    assert run(tmp_path) == 1
    assert "Lower train.batch_size" in error(capsys)


@pytest.mark.parametrize(
    ("failure", "way_out"),
    [
        (
            torch.distributed.DistBackendError(
                "NCCL error\nError while creating shared memory segment /dev/shm/nccl-Ab3"
            ),
            "NCCL_SHM_DISABLE",
        ),
        (RuntimeError("out of resource: shared memory, Required: 131072"), "train.compile=false"),
    ],
)
def test_an_explained_error_keeps_its_text_and_logs_its_traceback(
    tmp_path, monkeypatch, capsys, failure, way_out
):
    def fail_here(_):
        raise failure

    sabotage(monkeypatch, [1], fail_here)
    assert run(tmp_path) == 1
    message = error(capsys)
    assert way_out in message and str(failure) in message and "data.workers" not in message
    assert "in fail_here" in (tmp_path / "train.log").read_text()


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_disk_that_fills_under_tensorboard_gets_the_usual_message(tmp_path, monkeypatch, capsys):
    def fill(_):
        [curves] = tmp_path.glob("tensorboard/*")
        curves.unlink()
        curves.symlink_to("/dev/full")

    sabotage(monkeypatch, [2], fill)
    assert run(tmp_path) == 1
    assert error(capsys).endswith("No space left on device. Make room, then resume.\n")


def test_nine_images_at_batch_four_never_train_on_one(tmp_path):
    assert run(tmp_path / "run", f"data.root={people(tmp_path / 'data', range(9))}") == 0
    assert [line["samples"] for line in metrics(tmp_path / "run")] == [4, 8, 12, 16, 20, 24]


@pytest.mark.parametrize("kind", ["folder", "packed", "pairs"])
def test_photos_are_refused_unless_taken_as_they_are(tmp_path, capsys, faces, detector, kind):
    crops = map(read_image, sorted((faces / "mfr2/photos").rglob("*.jpg"))[:20])
    photos = [np.pad(resize(crop, 130), [(60, 60), (60, 60), (0, 0)]) for crop in crops]
    data = tmp_path / ("data.bin" if kind == "pairs" else "data")
    if kind == "pairs":
        write_pairs(data, map(encode, photos), [True, False] * 5)
    elif kind == "packed":
        record_set(data, {key: (key % 2, encode(photo)) for key, photo in enumerate(photos)})
    for index, photo in enumerate(photos if kind == "folder" else ()):
        write_image(data / f"{index % 2}/{index}.jpg", photo)
    setting = f"data.{'validation' if kind == 'pairs' else 'root'}={data}"
    assert run(tmp_path / "run", setting, flags=["--detector", detector]) == 1
    message = error(capsys)
    assert str(data) in message and "not aligned" in message and "msml-align" in message
    assert not (tmp_path / "run").exists()
    assert run(tmp_path / "run", setting, "train.max_steps=1", flags=["--no-align"]) == 0
    assert resume(tmp_path / "run", setting, "train.max_steps=2") == 0


def test_parts_of_a_set_are_not_trained_as_people(tmp_path, capsys):
    for index, person in enumerate(["A-K/ann", "A-K/bob", "L-Z/lea", "L-Z/max"]):
        write_image(tmp_path / f"data/{person}/1.png", noise(index))
    assert run(tmp_path / "run", f"data.root={tmp_path / 'data'}") == 1
    assert "Cannot tell whether" in error(capsys)


def test_bad_pair_files_are_refused_before_training(tmp_path, formats, capsys):
    assert run(tmp_path / "run", f"data.validation={formats / 'bins/py3-bytes.bin'}") == 1
    assert "6 pairs, too few for 10 folds" in error(capsys)
    assert run(tmp_path / "run", "data.validation=[gone.bin]") == 1
    assert "gone.bin does not exist" in error(capsys)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--config ms1m", ["data/ms1m-retinaface-t1", "train.rec", "train.idx"]),
        ("--config ms1m --set train.lr=fast", ["train.lr", "'fast'"]),
        ("--config ms1m --set head.kind=arcfase", ["Did you mean 'arcface'"]),
        ("--config ms1m --set head.options.q=1", ["head.options", "'q'"]),
        ("--config ms1m --resume 13", ["--resume", "--init"]),
        ("--config webface", ["trained backbone", "--init MODEL"]),
        ("--config webface-lightcnn", ["trained backbone", "--init MODEL"]),
        ("--config harden", ["--init MODEL"]),
        ("--config demo --init gone.pth", ["gone.pth"]),
        ("--config demo --model-input imagenet", ["--model-input", "--init"]),
        ("--config ms1m --init m.onnx --model-input imagenut", ["imagenut"]),
        ("--resume gone", ["gone"]),
        ("--occ", ["--config"]),
    ],
)
def test_a_mistake_gets_one_message_and_leaves_nothing(
    tmp_path, monkeypatch, capsys, flags, expected
):
    monkeypatch.chdir(tmp_path)
    assert main(flags.split()) == 1
    message = error(capsys)
    assert all(part in message for part in expected), message
    assert not os.listdir(tmp_path)


def test_a_device_that_a_program_sets_is_used_or_refused():
    with pytest.raises(MSMLError, match=r"train\.device is 'mps'"):
        plan_training(load_config(TINY).changed({"train.device": "mps"}))
