"""BatchNorm's running statistics, which neither the optimiser nor the loss scaler looks after."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from msml.losses.collectives import Group, summed


def batch_norms(module: nn.Module) -> list[nn.BatchNorm1d | nn.BatchNorm2d]:
    kinds = (nn.BatchNorm1d, nn.BatchNorm2d)
    return [layer for layer in module.modules() if isinstance(layer, kinds)]


class StatisticsKeeper:
    """Keeps the statistics finite, and the same in all processes, without a wait for the device."""

    def __init__(self, network: nn.Module, group: Group) -> None:
        self._group = group
        self._statistics: list[Tensor] = [
            statistic
            for layer in batch_norms(network)
            for statistic in (layer.running_mean, layer.running_var)
            if layer.training and statistic is not None
        ]
        self._device = next(network.parameters()).device
        self.remember()

    def remember(self) -> None:
        """Take the present statistics as the last good ones."""
        if self._statistics:
            self._good = torch.cat(self._statistics)
            self._good_parts = self._good.split([len(part) for part in self._statistics])

    def synchronise(self) -> Tensor:
        """Average over the processes, or go back if that is not finite. True if it went back."""
        if not self._statistics:
            return torch.zeros((), dtype=torch.bool, device=self._device)
        latest = torch.cat(self._statistics)
        if self._group is not None:
            latest = summed(latest, self._group) / self._group.size()
        finite = latest.isfinite().all()
        torch.where(finite, latest, self._good, out=self._good)
        torch._foreach_copy_(self._statistics, self._good_parts)
        return ~finite


@contextmanager
def replacing_statistics(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Inside, a forward pass sets these modules' statistics, instead of nudging them."""
    momenta = {layer: layer.momentum for module in modules for layer in batch_norms(module)}
    for layer in momenta:
        layer.momentum = 1.0
    try:
        yield
    finally:
        for layer, momentum in momenta.items():
            layer.momentum = momentum
