import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest
import torch
from safetensors.torch import load_file

from msml import Recognizer
from msml.data.pairs import load_pairs, write_pairs
from msml.evaluation import evaluate_pairs
from msml.training.runtime.processes import name_attempt
from tests.data.builders import jpeg
from tests.training import ranks
from tests.training.tiny import (
    COMMAND,
    TORCHRUN,
    arguments,
    assert_identical,
    checkpoints,
    metrics,
    resume,
    saved_tensors,
    torchrun,
    wait_for,
)

MODULE = ("-m", "msml.cli.train")


def test_two_processes_compute_what_one_does(tmp_path):
    torchrun(2, "-m", "tests.training.ranks", tmp_path)
    results = [torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1)]
    for case, settings in (ranks.CASES | {"accumulated": ranks.CASES["partial_fc"]}).items():
        expected = ranks.one_step([s for s in settings if "partial_fc" not in s], None, 8)
        first, second = (result[case] for result in results)
        first["loss"] = (first["loss"] + second["loss"]) / 2
        assert first["norm"] == second["norm"]
        if "head.partial_fc=true" in settings:
            shards = [result["gradients"]["weight"] for result in (first, second)]
            first["gradients"]["weight"] = torch.cat(shards)
        torch.testing.assert_close(
            first, expected, rtol=1e-3, atol=1e-5, msg=f"{case}: {{}}".format
        )
    assert all(result["predicts"] for result in results)
    # An overflow in one shard: nobody steps, and every scale halves.
    assert [result["float32"] for result in results] == [(True, 1.0, 5)] * 2
    assert [result["float16"] for result in results] == [(True, 2.0, 5)] * 2
    assert results[0]["frozen"].any() and results[0]["frozen"].equal(results[1]["frozen"])
    assert [result["resumes from"] for result in results] == ["step-00000003"] * 2


def test_centres_and_momentum_survive_a_change_in_the_number_of_processes(tmp_path, capsys):
    settings = ("head.partial_fc=true", "train.batch_size=3")
    # Any number of processes has to choose the same people, or a resume is refused.
    settings += ("data.synthetic.classes=14", "data.synthetic.images=56", "data.people=10")
    torchrun(4, *MODULE, *arguments(tmp_path, *settings, "train.max_steps=2"))
    shards = sorted(checkpoints(tmp_path)[-1].glob("head-*"))
    assert [len(load_file(shard)["head.weight"]) for shard in shards] == [3, 3, 2, 2]
    for step, processes in [(3, 3), (4, 1)]:
        before = saved_tensors(tmp_path)
        # With its gradient clipped to nothing, a step shows the state that it started from.
        config = checkpoints(tmp_path)[-1] / "checkpoint.json"
        config.write_text(config.read_text().replace('"clip_norm": 5.0', '"clip_norm": 1e-20'))
        more = (*settings, f"train.max_steps={step}", "train.clip_norm=1e-20")
        if processes == 1:
            assert resume(tmp_path, *more) == 0
        else:
            torchrun(processes, *MODULE, *arguments(tmp_path, *more, flags=["--resume"]))
        after, line = saved_tensors(tmp_path), metrics(tmp_path)[-1]
        momentum = 0.9 * before["head.weight:momentum_buffer"] + 5e-4 * before["head.weight"]
        torch.testing.assert_close(after["head.weight:momentum_buffer"], momentum)
        centres = before["head.weight"] - line["lr/head"] * momentum
        torch.testing.assert_close(after["head.weight"], centres)
        assert line["samples"] == 12 * step


def test_a_torchrun_restart_carries_on_and_ends_like_an_unbroken_run(tmp_path):
    write_pairs(tmp_path / "p.bin", map(jpeg, range(42)), [True, False, False] * 7)
    settings = ("train.epochs=12", "head.sample_rate=0.5", "data.num_classes=50")
    settings += (f"data.validation={tmp_path / 'p.bin'}",)
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    torchrun(2, *MODULE, *arguments(whole, *settings))
    # Shared-out validation gives what one process gives.
    alone = evaluate_pairs(Recognizer.load(whole, device="cpu"), load_pairs(tmp_path / "p.bin"))
    assert metrics(whole, "validation")[-1]["p/clean/auc"] == pytest.approx(alone.auc)

    launch = [*TORCHRUN, "--nproc-per-node=2", "--max-restarts=1", *MODULE]
    with subprocess.Popen([*launch, *arguments(broken, *settings)]) as job:
        wait_for(lambda: len(checkpoints(broken)) > 1, job)
        children = subprocess.check_output(["pgrep", "-P", str(job.pid)]).split()
        os.kill(int(children[-1]), signal.SIGKILL)
        assert job.wait(timeout=180) == 0
    assert "Resuming from" in (broken / "train.log").read_text()
    assert_identical(whole, broken)


@contextmanager
def two_ranks(command):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": "2"}
    with ExitStack() as stack:
        jobs = []
        for rank in "01":
            environment = os.environ | place | {"RANK": rank}
            job = subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True)
            jobs.append(stack.enter_context(job))
            stack.callback(job.kill)
        yield jobs


def test_when_a_rank_dies_the_other_exits_with_a_message(tmp_path):
    with two_ranks([*COMMAND, *arguments(tmp_path, "train.epochs=300")]) as jobs:
        wait_for(lambda: len(checkpoints(tmp_path)) > 1, jobs[0])
        jobs[1].kill()
        message = jobs[0].communicate(timeout=60)[1]
    assert jobs[0].returncode == 1
    assert "Lost contact with another training process" in message and "Traceback" not in message


SLOW_LEADER = """
import os, signal, sys, time
from msml.cli.train import main
from msml.training.tasks.recognition import Classify

def slow(name):
    real = getattr(Classify, name)
    def method(task, *arguments):
        if task.processes.writes:
            if sys.argv[1] == "silent":
                os.kill(os.getpid(), signal.SIGSTOP)
            time.sleep(6)
        task.processes.gather(None) if name == "conclude" else None
        return real(task, *arguments)
    setattr(Classify, name, method)

slow("validate")
slow("conclude")
# The processes start together, so that the timeout can be short.
open(f"{sys.argv[2]}{os.environ['RANK']}", "w").close()
while not all(os.path.exists(f"{sys.argv[2]}{rank}") for rank in "01"):
    time.sleep(0.05)
sys.exit(main(sys.argv[3:]))
"""


@pytest.mark.parametrize("leader", ["busy", "silent"])
def test_the_timeout_is_for_a_silent_leader_and_not_a_busy_one(tmp_path, leader):
    settings = ("train.timeout=4", "train.steps=3", "train.validate_every=2", "train.max_steps=2")
    command = [sys.executable, "-c", SLOW_LEADER, leader, str(tmp_path / "ready")]
    with two_ranks([*command, *arguments(tmp_path / "run", *settings)]) as jobs:
        message = jobs[1].communicate(timeout=120)[1]
        if leader == "busy":
            assert [job.wait(timeout=60) for job in jobs] == [0, 0], message
        else:
            assert jobs[1].returncode == 1 and "Lost contact" in message


def test_processes_agree_on_a_new_name_in_a_store_that_outlives_them():
    store, names = torch.distributed.HashStore(), []
    for order in ([0, 1, 2], [0, 2, 1], [2, 1, 0]):
        with ThreadPoolExecutor(3) as pool:
            names.append(set(pool.map(lambda rank: name_attempt(store, rank, 3, 30), order)))
    assert [len(agreed) for agreed in names] == [1, 1, 1] and len(set.union(*names)) == 3
