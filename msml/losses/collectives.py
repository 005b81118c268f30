"""Sums and gathers over a process group, where `None` means this process alone."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

Group = Any  # A `ProcessGroup`, which some builds of torch lack, or None.


def summed(values: Tensor, group: Group) -> Tensor:
    """The sum over processes, without a gradient."""
    values = values.detach()
    if group is not None:
        values = values.clone()
        dist.all_reduce(values, group=group)
    return values


def gathered(rows: Tensor, group: Group) -> Tensor:
    """All processes' rows in rank order, with gradients flowing back to their owners."""
    return rows if group is None else _Gather.apply(rows, group)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, group: Group) -> Tensor:
        ctx.group = group
        parts = [rows.new_empty(rows.shape) for _ in range(group.size())]
        dist.all_gather(parts, rows.contiguous(), group=group)
        return torch.cat(parts)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        size = ctx.group.size()
        own = summed(gradient.contiguous(), ctx.group).chunk(size)[ctx.group.rank()]
        # Data-parallel training goes on to average the network's gradients, not to add them.
        return own * size, None
