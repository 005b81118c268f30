"""What evaluation asks of a model and of a group of processes."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np


class Model(Protocol):
    """`msml.Recognizer` is one. Faces are uint8 RGB arrays (H, W, 3)."""

    @property
    def has_segmentation(self) -> bool: ...

    def embed(self, faces: Sequence[np.ndarray], *, flip: bool) -> np.ndarray:
        """(N, D); with `flip`, the sum for each face and its mirror image."""

    def segment(self, faces: Sequence[np.ndarray]) -> np.ndarray:
        """(N, H, W), the probability that a pixel is covered, for faces of one size."""


class ProcessGroup(Protocol):
    """This process's place among those that split the work."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def gather(self, value: Any, /) -> list[Any]:
        """Every process's value, in order of rank."""
