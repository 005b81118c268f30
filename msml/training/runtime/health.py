"""The figures of the steps since the last look, and whether training is still sound."""

import logging

import torch
from torch import Tensor

from msml.errors import MSMLError
from msml.losses.collectives import summed
from msml.training.runtime.processes import Processes

logger = logging.getLogger(__name__)

_BAD_STEPS_ALLOWED = 5
# A loss scale may need this many halvings.
_BAD_STEPS_ALLOWED_WHEN_SCALING = 20


class Health:
    """The steps' figures, kept on the device. Only `check` and `means` wait for it."""

    def __init__(self, processes: Processes, scaling: bool) -> None:
        self._processes = processes
        self._allowed = _BAD_STEPS_ALLOWED_WHEN_SCALING if scaling else _BAD_STEPS_ALLOWED
        self._unread: list[tuple[int, dict[str, Tensor]]] = []
        self._good: list[dict[str, float]] = []
        self._skipped = 0
        self.bad_steps = 0
        """How many of the latest steps in a row were skipped."""

    def add(self, step: int, figures: dict[str, Tensor]) -> None:
        self._unread.append((step, figures))

    def check(self) -> None:
        """Every process calls this at the same step, and all of them reach the same verdict."""
        unread, self._unread = self._unread, []
        if not unread:
            return
        values = torch.stack([value.float() for _, figures in unread for value in figures.values()])
        values = summed(values, self._processes.group) / self._processes.size
        for (step, names), row in zip(unread, values.view(len(unread), -1).cpu(), strict=True):
            figures = dict(zip(names, row.tolist(), strict=True))
            if figures.pop("statistics_restored"):
                logger.warning(f"Step {step} overflowed BatchNorm's statistics, now restored.")
            if row.isfinite().all():
                self._good.append(figures)
                self.bad_steps = 0
                continue
            self._skipped += 1
            self.bad_steps += 1
            if self.bad_steps >= self._allowed:
                raise MSMLError(
                    f"The loss or its gradients have not been finite since step "
                    f"{step - self.bad_steps + 1}. The last good checkpoint is kept. Resume with "
                    "train.precision=float32, or start again with a lower train.lr."
                )

    def means(self) -> dict[str, float]:
        """The mean of each figure since the last call, over the steps that were not skipped."""
        self.check()
        good, skipped = self._good, self._skipped
        self._good, self._skipped = [], 0
        names = good[0] if good else ()
        means = {name: sum(figures[name] for figures in good) / len(good) for name in names}
        return means | {"skipped_steps": skipped}
