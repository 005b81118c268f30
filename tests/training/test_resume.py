import json
import os
import shutil
import signal
import subprocess

import pytest
from safetensors.torch import load_file

from msml.cli.train import main
from msml.training.storage.resume import keep_total_batch
from tests.data.builders import read_files
from tests.training.tiny import (
    COMMAND,
    arguments,
    assert_identical,
    checkpoints,
    metrics,
    people,
    resume,
    run,
    wait_for,
)


def untimed(folder):
    return [line | {"faces_per_second": 0} for line in metrics(folder)]


@pytest.mark.parametrize(
    "settings",
    [
        ("data.workers=2", "augmentation.jitter=0.05"),
        ("train.precision=float16", "head.kind=cadface", "head.ring_weight=0.1"),
        ("head.sample_rate=0.5", "train.optimizer=adamw", "train.lr=0.1"),
        ("head.kind=softmax", "head.projection=8", "train.accumulate=2", "train.batch_size=2"),
    ],
    ids=lambda settings: settings[0],
)
def test_a_resumed_run_ends_bit_for_bit_like_an_unbroken_one(tmp_path, settings):
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    assert run(whole, *settings) == 0
    assert run(parts, *settings, "train.max_steps=7") == 0
    assert resume(parts, *settings, "train.max_steps=20") == 0
    assert main(["--resume", str(parts)]) == 0
    assert_identical(whole, parts)
    assert (whole / "model.safetensors").read_bytes() == (parts / "model.safetensors").read_bytes()
    assert untimed(parts) == untimed(whole)
    assert [line["step"] for line in metrics(parts)] == list(range(1, 31))


@pytest.fixture
def stopped(tmp_path, capsys):
    assert run(tmp_path / "run", "train.max_steps=12") == 0
    capsys.readouterr()
    return tmp_path / "run"


@pytest.mark.parametrize("fault", ["missing", "truncated"])
@pytest.mark.parametrize("name", ["state.safetensors", "head-000.safetensors", "checkpoint.json"])
def test_a_damaged_checkpoint_is_named_and_never_a_fresh_start(stopped, capsys, name, fault):
    *_, earlier, latest = checkpoints(stopped)
    file = latest / name
    file.unlink() if fault == "missing" else file.write_bytes(file.read_bytes()[:-9])
    before = read_files(stopped)
    assert resume(stopped) == 1
    message = capsys.readouterr().err
    assert str(file) in message and f"--resume {earlier}" in message
    assert read_files(stopped) == before


def test_resuming_from_an_earlier_checkpoint_keeps_the_later_one(stopped):
    *_, earlier, latest = checkpoints(stopped)
    later_files = read_files(latest)
    (stopped / "best.safetensors").write_bytes(b"best")
    assert main(["--resume", str(earlier), "--set", "train.max_steps=13"]) == 0
    assert read_files(latest.with_suffix(".superseded")) == later_files
    assert (stopped / "checkpoints/best.superseded.safetensors").read_bytes() == b"best"
    assert [line["step"] for line in metrics(stopped)] == list(range(1, 14))


def test_a_missing_checkpoint_is_an_error(tmp_path, capsys):
    assert resume(tmp_path / "nowhere") == 1
    assert f"no checkpoint at {tmp_path / 'nowhere'}" in capsys.readouterr().err
    assert not (tmp_path / "nowhere").exists()


def test_a_newer_checkpoint_asks_for_an_upgrade(stopped, capsys):
    file = checkpoints(stopped)[-1] / "checkpoint.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format_version": 2}))
    assert resume(stopped) == 1
    assert "Upgrade MSML" in capsys.readouterr().err


@pytest.mark.parametrize(
    "setting",
    ["train.lr=1", "seed=3", "model.width=0.125", "occlusion.mix.hand=1", "head.options.m=0"],
)
def test_a_change_that_would_make_the_resume_wrong_is_named(stopped, capsys, setting):
    assert resume(stopped, setting) == 1
    assert ".".join(setting.split("=")[0].split(".")[:2]) + " was" in capsys.readouterr().err


def test_another_class_count_points_to_fine_tuning(tmp_path, capsys):
    data = f"data.root={people(tmp_path / 'data', range(8))}"
    assert run(tmp_path / "run", data, "train.max_steps=2") == 0
    assert resume(tmp_path / "run", data, "data.num_classes=10") == 1
    message = capsys.readouterr().err
    assert "8 class centres" in message and "10 classes" in message and "--init" in message


def test_moved_data_resumes_and_repacked_data_does_not(tmp_path, capsys):
    data, folder = people(tmp_path / "data", [0, 0, 1, 1, 2, 2, 3, 3]), tmp_path / "run"
    assert run(folder, f"data.root={data}", "train.max_steps=2") == 0
    moved = shutil.move(data, tmp_path / "moved")
    assert resume(folder, f"data.root={moved}", "train.max_steps=3") == 0
    people(moved, [0, 1, 0, 1, 2, 2, 3, 3])
    assert resume(folder, f"data.root={moved}") == 1
    assert "The data changed" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("total", "batch_size", "processes", "expected"),
    [
        (1024, 256, 4, (256, 1)),
        (1024, 256, 1, (256, 4)),
        (1024, 256, 8, (128, 1)),
        (96, 32, 2, (24, 2)),
    ],
)
def test_the_total_batch_is_kept_where_it_divides(total, batch_size, processes, expected, caplog):
    assert keep_total_batch(total, batch_size, processes) == expected
    assert not caplog.text


def test_says_what_changes_where_it_does_not_divide(caplog):
    assert keep_total_batch(1024, 256, 3) == (171, 2)
    assert "now 1026" in caplog.text and "1.002" in caplog.text


def test_only_the_latest_checkpoints_stay(tmp_path):
    assert run(tmp_path, "train.checkpoint_every=4", "train.keep_checkpoints=2") == 0
    assert sorted(os.listdir(tmp_path / "checkpoints")) == ["step-00000028", "step-00000030"]


def test_a_finished_run_is_never_overwritten_unasked(tmp_path, capsys):
    assert run(tmp_path, "train.epochs=1") == 0
    before = read_files(tmp_path)
    assert run(tmp_path, "train.epochs=1") == 1
    assert "already holds a run" in capsys.readouterr().err and read_files(tmp_path) == before
    assert resume(tmp_path, "train.epochs=1") == 0
    assert read_files(tmp_path)["model.safetensors"] == before["model.safetensors"]


@pytest.mark.parametrize(
    "name", ["config.yaml", "plan.json", "metrics.jsonl", "teacher/config.yaml"]
)
def test_somebody_elses_file_is_not_overwritten(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    (tmp_path / ".lock").touch()
    before = read_files(tmp_path)
    assert run(tmp_path) == 1
    assert read_files(tmp_path) == before


def test_step_0_goes_once_there_is_a_later_checkpoint_and_a_labmate_can_read_that(tmp_path):
    umask = os.umask(0o022)
    try:
        assert run(tmp_path, "train.max_steps=1") == 0
    finally:
        os.umask(umask)
    assert os.listdir(tmp_path / "checkpoints") == ["step-00000001"]
    modes = {path.stat().st_mode & 0o777 for path in tmp_path.rglob("*.*") if path.is_file()}
    assert modes == {0o644}


def test_the_users_faces_leave_the_snapshots_when_the_run_is_finished(tmp_path):
    settings = (f"data.root={people(tmp_path / 'data', range(8))}", "train.epochs=1")

    def pictures():
        return {path.stem.rpartition("_")[2] for path in (tmp_path / "run").rglob("*.png")}

    assert run(tmp_path / "run", *settings, "train.max_steps=1") == 0
    assert {"face", "sheet"} <= pictures()
    assert resume(tmp_path / "run", *settings) == 0
    assert pictures() == {"seg", "occ"}


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_to_the_whole_job_saves_and_exits(tmp_path, number, capsys):
    settings = ("train.epochs=100", "data.workers=2", "train.checkpoint_every=9999")
    stopped, whole = tmp_path / "stopped", tmp_path / "whole"
    command = [*COMMAND, *arguments(stopped, *settings)]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, start_new_session=True
    ) as job:
        log = stopped / "train.log"
        wait_for(lambda: log.exists() and "step 3/" in log.read_text(), job)
        assert resume(stopped, *settings) == 1
        os.killpg(job.pid, number)
        message = job.communicate(timeout=60)[1]
    assert "Another process is training" in capsys.readouterr().err
    assert job.returncode == 1 and "Add --resume" in message and "Traceback" not in message
    step = metrics(stopped)[-1]["step"]
    assert checkpoints(stopped)[-1].name == f"step-{step:08d}"
    assert resume(stopped, *settings, f"train.max_steps={step + 2}") == 0
    assert run(whole, *settings, f"train.max_steps={step + 2}") == 0
    assert_identical(stopped, whole)


def test_a_run_that_holds_a_retired_key_resumes(stopped):
    file = checkpoints(stopped)[-1] / "checkpoint.json"
    record = json.loads(file.read_text())
    for settings in ("requested", "resolved"):
        record[settings]["distillation"]["cuda_graph"] = True
    file.write_text(json.dumps(record))
    (stopped / "config.yaml").write_text(json.dumps(record["resolved"]))
    assert main(["--resume", str(stopped), "--set", "train.max_steps=13"]) == 0
    assert metrics(stopped)[-1]["step"] == 13


def test_a_run_folder_of_format_1_still_resumes(tmp_path, formats):
    folder = shutil.copytree(formats.parent / "run-format-1", tmp_path / "run")
    saved = load_file(folder / "checkpoints/step-00000003/head-000.safetensors")
    assert main(["--resume", str(folder), "--set", "train.max_steps=4"]) == 0
    assert [line["step"] for line in metrics(folder)] == [1, 2, 3, 4]
    now = load_file(checkpoints(folder)[-1] / "head-000.safetensors")
    step = metrics(folder)[-1]["lr/head"] * now["head.weight:momentum_buffer"]
    assert (saved["head.weight"] - step - now["head.weight"]).abs().max() < 1e-6
