"""A command's inputs, of any kinds, as one training set without labels."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from msml.data.faces import UNLABELLED, FaceSet
from msml.data.inputs import open_inputs
from msml.errors import DamagedRecordError, MSMLError


class InputFaces(FaceSet):
    def __init__(self, paths: Sequence[str | Path], ignore: Sequence[str] = ()) -> None:
        self._arguments, self._inputs = (paths, ignore), open_inputs(paths, ignore)

    def __reduce__(self) -> tuple[Any, ...]:
        return InputFaces, self._arguments  # A worker that is spawned opens them again.

    def __len__(self) -> int:
        return len(self._inputs)

    def face(self, index: int) -> tuple[np.ndarray, int]:
        try:
            return self._inputs.image(index), UNLABELLED
        except MSMLError as error:
            raise DamagedRecordError(str(error)) from None

    def describe(self, index: int) -> str:
        return self._inputs.paths[index]
