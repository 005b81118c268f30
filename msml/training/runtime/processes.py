"""This process's place in a `torchrun` job, or on its own."""

import inspect
import os
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from msml.config.run import TrainConfig
from msml.errors import MSMLError
from msml.losses.collectives import Group
from msml.parallel import usable_cores

_MOST_WORKERS = 8
_SECONDS_BETWEEN_CALLS = 0.5
_LEAVING = -1


class _HeartbeatBarrier:
    """A barrier that waits however long the others work, but not for one that is dead or silent.

    A thread in each process keeps answering with how many barriers that process has reached, so
    only these answers have to come within the group's timeout.
    """

    def __init__(self, timeout: timedelta) -> None:
        self._group: Any = dist.new_group(backend="gloo", timeout=timeout)
        self._pause = min(_SECONDS_BETWEEN_CALLS, timeout.total_seconds() / 4)
        self._changed = threading.Condition()
        self._reached = self._passed = 0
        self._end: Exception | None = None
        self._thread = threading.Thread(target=self._answer, daemon=True)
        self._thread.start()

    def wait(self) -> None:
        with self._changed:
            self._reached += 1
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._passed == self._reached or self._end)
            if self._end is not None and self._passed != self._reached:
                raise self._end

    def close(self) -> None:
        with self._changed:
            self._reached = _LEAVING
            self._changed.notify_all()
        self._thread.join()

    def _answer(self) -> None:
        try:
            while True:
                with self._changed:
                    self._changed.wait_for(lambda: self._reached != self._passed, self._pause)
                    least = torch.tensor(self._reached)
                dist.all_reduce(least, dist.ReduceOp.MIN, self._group)
                if least == _LEAVING:
                    raise dist.DistError("It has left the run.")
                with self._changed:
                    self._passed = int(least)
                    self._changed.notify_all()
        except Exception as error:  # Raised in whoever waits next.
            with self._changed:
                self._end = error
                self._changed.notify_all()


@dataclass(frozen=True)
class Processes:
    """The processes that train together, as one of them sees them. Only the first writes files."""

    device: torch.device
    rank: int = 0
    size: int = 1
    group: Group = None
    """The process group for tensors on `device`, or None in a single process."""
    host_group: Group = None
    """A gloo group for small messages, which must not wait for a GPU."""
    barrier: _HeartbeatBarrier | None = None

    @property
    def writes(self) -> bool:
        return self.rank == 0

    @property
    def usual_workers(self) -> int:
        """Loader workers for this process. On a CPU, the step needs the cores itself."""
        cores = usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        return min(_MOST_WORKERS, cores) if self.device.type == "cuda" else 0

    def wait(self) -> None:
        """Wait for all processes. Call it after any long work that one of them does alone."""
        if self.barrier is not None:
            self.barrier.wait()

    def gather(self, value: Any, /) -> list[Any]:
        """Every process's value, in order of rank, however long one of them works on its own."""
        self.wait()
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


def replicate(module: nn.Module, processes: Processes) -> nn.Module:
    """`module`, such that calling it averages its gradients over the processes."""
    if processes.group is None or not any(p.requires_grad for p in module.parameters()):
        return module
    # The statistics are averaged instead. Newer releases of PyTorch rename this switch.
    renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    off: dict[str, Any] = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
    return DistributedDataParallel(module, gradient_as_bucket_view=True, **off)


def was_restarted() -> bool:
    """Whether `torchrun` or Slurm has started this host again. Other hosts may not know."""
    counts = ("TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT")
    return any(os.environ.get(name, "0") != "0" for name in counts)


@contextmanager
def join_processes(config: TrainConfig) -> Iterator[Processes]:
    """Choose the device, and join the other processes if `torchrun` started several."""
    device = _choose_device(config.device)
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield Processes(device)
        return
    timeout = timedelta(seconds=config.timeout)
    on_gpu = device.type == "cuda"
    store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
    # torchrun keeps its store over a restart, with the dead processes' addresses in it.
    attempt = dist.PrefixStore(name_attempt(store, rank, size, config.timeout), store)
    dist.init_process_group(
        "nccl" if on_gpu else "gloo", store=attempt, rank=rank, world_size=size, timeout=timeout
    )
    host_group = dist.new_group(backend="gloo", timeout=timeout) if on_gpu else dist.group.WORLD
    with closing(_HeartbeatBarrier(timeout)) as barrier:
        yield Processes(device, rank, size, dist.group.WORLD, host_group, barrier)
    # Not after an error: shutting down would wait for the other processes.
    dist.destroy_process_group()


def name_attempt(store: dist.Store, rank: int, size: int, patience: float) -> str:
    """A new name for this start of the job, which all its processes agree on through `store`.

    The restart count will not do, since each host keeps its own. So every process asks under a
    random key, which no dead process can have answered, and the first answers until all have heard.
    """
    own = uuid.uuid4().hex
    if rank:
        store.set(f"msml/asks/{rank}", own)
        name = store.get(f"msml/answers/{own}").decode()
        store.set(f"msml/heard/{name}/{rank}", "")
        return name
    waiting, deadline = list(range(1, size)), time.monotonic() + patience
    while waiting := [other for other in waiting if not store.check([f"msml/heard/{own}/{other}"])]:
        if time.monotonic() > deadline:
            raise dist.DistStoreError(f"Process {waiting[0]} did not join in {patience:g} seconds.")
        for other in waiting:
            store.set(f"msml/answers/{store.get(f'msml/asks/{other}').decode()}", own)
        time.sleep(0.05)
    return own


def _choose_device(setting: str) -> torch.device:
    if setting not in ("auto", "cpu", "cuda"):  # A program can set it past the config's checks.
        raise MSMLError(f"train.device is {setting!r}, but should be 'auto', 'cpu' or 'cuda'.")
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
