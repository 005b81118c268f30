import pytest
import torch
import torch.distributed as dist

from msml.training.runtime.processes import Processes
from tests.training.tiny import task_and_batches

NEEDS_A_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize(
    ("backend", "device"), [("gloo", "cpu"), pytest.param("nccl", "cuda:0", marks=NEEDS_A_GPU)]
)
def test_a_group_of_one_learns_as_no_group_does(backend, device):
    def losses(*groups):
        task, batches = task_and_batches(
            *("head.partial_fc=true", "train.precision=float32", "model.dropout=0"),
            processes=Processes(torch.device(device), 0, 1, *groups),
        )
        assert bool(task.replicas) == bool(groups)
        return [task.step([next(batches)], step)["loss"].item() for step in range(3)]

    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    try:
        in_a_group = losses(dist.group.WORLD, dist.new_group(backend="gloo"))
    finally:
        dist.destroy_process_group()
    assert in_a_group == pytest.approx(losses(), rel=0.01)
