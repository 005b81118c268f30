"""This process's place in a `torchrun` job, or on its own."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from msml.config.run import TrainConfig
from msml.errors import MSMLError
from msml.losses.collectives import Group


@dataclass(frozen=True)
class Processes:
    device: torch.device
    rank: int = 0
    size: int = 1
    group: Group = None
    """For tensors on `device`. None in a single process."""
    host_group: Group = None
    """For small talk between the hosts, which must not wait for a GPU."""

    @property
    def writes(self) -> bool:
        return self.rank == 0

    def gather(self, value: Any, /) -> list[Any]:
        """Every process's value, in order of rank."""
        values = [value] * self.size
        if self.host_group is not None:
            dist.all_gather_object(values, value, self.host_group)
        return values

    def largest(self, number: int) -> int:
        if self.host_group is None:
            return number
        value = torch.tensor(number)
        dist.all_reduce(value, dist.ReduceOp.MAX, self.host_group)
        return int(value)


def was_restarted() -> bool:
    """Whether `torchrun` or Slurm started this job again after a failure or pre-emption."""
    counts = ("TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT")
    return any(os.environ.get(name, "0") != "0" for name in counts)


@contextmanager
def join_processes(config: TrainConfig) -> Iterator[Processes]:
    device = _choose_device(config.device)
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield Processes(device)
        return
    timeout = timedelta(seconds=config.timeout)
    on_gpu = device.type == "cuda"
    store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
    # torchrun keeps its store over a restart, with the dead processes' addresses in it.
    attempt = dist.PrefixStore(f"msml{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)
    dist.init_process_group(
        "nccl" if on_gpu else "gloo", store=attempt, rank=rank, world_size=size, timeout=timeout
    )
    host_group = dist.new_group(backend="gloo", timeout=timeout) if on_gpu else dist.group.WORLD
    yield Processes(device, rank, size, dist.group.WORLD, host_group)
    # Not after an error: shutting down would wait for the other processes.
    dist.destroy_process_group()


def _choose_device(setting: str) -> torch.device:
    if setting == "cpu" or (setting == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index, count = int(os.environ.get("LOCAL_RANK", "0")), torch.cuda.device_count()
    if index >= count:
        raise MSMLError(
            f"This process needs GPU {index}, and PyTorch sees {count} GPUs here. "
            "Start at most one process for each GPU, or set train.device=cpu."
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)
