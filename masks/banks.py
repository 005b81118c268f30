"""Costly drawings, made on first use and then kept."""

import zlib
from collections.abc import Callable
from typing import Generic, TypeVar

import numpy as np

T = TypeVar("T")


class Bank(Generic[T]):
    """`size` results of `draw`. Each depends on its number alone, never on the order of use."""

    def __init__(self, draw: Callable[[np.random.Generator], T], size: int) -> None:
        self._draw = draw
        self._seed = zlib.crc32(draw.__name__.encode())
        self._entries: list[T | None] = [None] * size

    def pick(self, chance: float) -> T:
        """The entry for a uniform random number in [0, 1)."""
        number = int(chance * len(self._entries))
        entry = self._entries[number]
        if entry is None:
            entry = self._entries[number] = self._draw(np.random.default_rng([self._seed, number]))
        return entry


def bank(size: int) -> Callable[[Callable[[np.random.Generator], T]], Bank[T]]:
    """Turn a drawing function into a bank of its results. Its name is the bank's seed."""
    return lambda draw: Bank(draw, size)
