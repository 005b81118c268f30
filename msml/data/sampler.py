"""The order of the samples, which is the same on any number of processes."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from msml.errors import MSMLError


class Position(NamedTuple):
    epoch: int = 0
    offset: int = 0
    """Samples of this epoch already used, by all processes together."""


@dataclass(frozen=True)
class Sampler:
    """Cuts each epoch's shuffle into steps, and a step into batches for each process."""

    count: int
    batch_size: int
    seed: int = 0
    accumulate: int = 1
    rank: int = 0
    processes: int = 1

    def __post_init__(self) -> None:
        if self.count < self.total_batch:
            raise MSMLError(
                f"There are {self.count} faces to train on, fewer than one total batch of "
                f"{self.total_batch}. Lower train.batch_size."
            )

    @property
    def total_batch(self) -> int:
        return self.batch_size * self.accumulate * self.processes

    @property
    def steps_per_epoch(self) -> int:
        return self.count // self.total_batch

    def next_whole_step(self, position: Position) -> Position:
        """`position`, or the next epoch's start if no whole step is left in this one."""
        fits = position.offset + self.total_batch <= self.count
        return position if fits else Position(position.epoch + 1)

    def after(self, position: Position) -> Position:
        return self.next_whole_step(Position(position.epoch, position.offset + self.total_batch))

    def steps_left(self, position: Position, epochs: int) -> int:
        if position.epoch >= epochs:
            return 0
        in_this_epoch = (self.count - position.offset) // self.total_batch
        return in_this_epoch + (epochs - position.epoch - 1) * self.steps_per_epoch

    def epochs_for(self, position: Position, steps: int) -> int:
        """The number of epochs, counted from the first, within which `steps` more steps end."""
        later = steps - self.steps_left(position, position.epoch + 1)
        return position.epoch + 1 + -(-later // self.steps_per_epoch)

    def batches(self, start: Position, epochs: int) -> Iterator[tuple[int, np.ndarray]]:
        """This process's (epoch, indices), from `start` to the end of `epochs` epochs."""
        for epoch in range(start.epoch, epochs):
            order = np.arange(self.count, dtype=np.uint32)
            np.random.default_rng([self.seed, epoch]).shuffle(order)
            order = order[start.offset if epoch == start.epoch else 0 :]
            whole = order[: len(order) - len(order) % self.total_batch]
            for indices in whole.reshape(-1, self.processes, self.batch_size)[:, self.rank]:
                yield epoch, indices
