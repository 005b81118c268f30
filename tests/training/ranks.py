"""Run under torchrun by test_distributed.py: saves what each rank computes."""

import os
import sys
from pathlib import Path

import torch

from msml.config.run import TrainConfig
from msml.losses import MARGINS, MarginHead, PartialFC
from msml.training.batch_norm import batch_norms
from msml.training.run import _past_run
from msml.training.runtime.processes import join_processes
from msml.training.storage.run_folder import RunFolder
from tests.training.tiny import task_and_batches

# Dropout and BN statistics depend on how a batch is split, so they are held still.
STILL = ("model.dropout=0", "train.freeze_batch_norm=true", "train.clip_norm=0.5")
CASES = {
    "plain": ("head.kind=arcface",),
    "softmax": ("head.kind=softmax",),
    "adaptive": ("head.kind=cadface",),
    "partial_fc": ("head.kind=arcface", "head.partial_fc=true"),
    "adaptive partial_fc": ("head.kind=cadface", "head.partial_fc=true"),
}


def one_step(settings, processes, batch_size, accumulate=1):
    sizes = (f"train.batch_size={batch_size}", f"train.accumulate={accumulate}")
    task, batches = task_and_batches(*STILL, *settings, *sizes, processes=processes)
    for layer in batch_norms(task.network):
        layer.eval()
    taken = [next(batches) for _ in range(accumulate)]
    task.before_step(taken, 1)
    task.diagnostics = {}
    figures = task.accumulate_gradients(taken)
    watched = task.diagnostics | task.updater.branch_norms()
    parameters = [*task.objective.named_parameters(), *task.head.named_parameters()]
    gradients = {name: p.grad.clone() for name, p in parameters if p.requires_grad}
    norm = task.updater.update(figures["loss"])
    return {"loss": figures["loss"], "norm": norm, "gradients": gradients, "watched": watched}


def sampled_head_knows_every_centre(processes):
    """Each process asks for the classes of other embeddings, most of them in the other's slice."""
    torch.manual_seed(0)
    whole = MarginHead(16, 41, MARGINS["arcface"]())
    torch.manual_seed(0)
    head = PartialFC(16, 41, MARGINS["arcface"](), processes.group, sample_rate=0.1)
    classes = torch.arange(40)[processes.rank :: processes.size] + 1
    return head.predict(3 * whole.weight[classes]).equal(classes)


def overflow_in_last_shard(processes, precision):
    settings = ("head.partial_fc=true", f"train.precision={precision}", "distillation.teacher=none")
    task, batches = task_and_batches(*settings, processes=processes)
    if processes.rank == processes.size - 1:
        task.head.weight.register_hook(lambda gradient: gradient + torch.inf)
    parameters = [*task.network.parameters(), task.head.weight]
    before = [parameter.clone() for parameter in parameters]
    task.step([next(batches)], 0)
    unchanged = all(map(torch.equal, before, parameters))
    return unchanged, task.updater.scaler.get_scale(), len(task.state().classes)


def head_over_a_frozen_backbone(processes):
    settings = ("occlusion.enabled=false", "train.freeze_backbone=true")
    task, batches = task_and_batches(*settings, processes=processes)
    before = task.head.weight.detach().clone()
    task.step([next(batches)], 0)
    return task.head.weight.detach() - before


if __name__ == "__main__":
    # As on two hosts, of which only the second has counted a restart.
    os.environ["TORCHELASTIC_RESTART_COUNT"] = os.environ["RANK"]
    with join_processes(TrainConfig(device="cpu")) as processes:
        results = {name: one_step(settings, processes, 4) for name, settings in CASES.items()}
        results["accumulated"] = one_step(CASES["partial_fc"], processes, 2, accumulate=2)
        for precision in ("float32", "float16"):
            results[precision] = overflow_in_last_shard(processes, precision)
        results["predicts"] = sampled_head_knows_every_centre(processes)
        results["frozen"] = head_over_a_frozen_backbone(processes)
        stopped = RunFolder(Path(__file__).parents[1] / "fixtures/run-format-1")
        results["resumes from"] = _past_run(stopped, None, processes).path.name
        torch.save(results, Path(sys.argv[1], f"{processes.rank}.pt"))
