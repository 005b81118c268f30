"""What `Recognizer` needs from whatever runs the model."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path

import numpy as np

from msml.errors import MSMLError
from msml.models.files.facts import ModelFacts
from msml.models.files.model_input import ModelInput

# Eight faces of 112×112. More fall out of a CPU's caches.
_PIXELS_IN_A_CPU_BATCH = 8 * 112 * 112
_LARGEST_BATCH = 128

ByStage = dict[int, np.ndarray]


def choose_batch_size(is_on_cpu: bool, input_size: int) -> int:
    """How many faces of that side to run at once."""
    pixels = _PIXELS_IN_A_CPU_BATCH * (1 if is_on_cpu else 32)
    return min(max(pixels // input_size**2, 1), _LARGEST_BATCH)


def export_size(input_size: int) -> int:
    """The side of an exported graph's input: InsightFace wants 112 or more, in steps of 16."""
    return max(112, -(-input_size // 16) * 16)


class Runner(ABC):
    """A model that is ready to embed faces on some device."""

    input_size: int
    embedding_size: int
    has_segmentation: bool
    batch_size: int
    sides: tuple[int, ...]
    """Sides of the faces that `run` takes. Other faces are resized to the first."""
    model_input: ModelInput
    is_on_cpu: bool = True
    callers: int = 1
    """So many threads have to call `run` at once, to use the cores."""
    file: Path | None = None
    facts: ModelFacts | None = None
    """Those of the file that it was opened from."""
    origin: str | None = None
    """Identifies that file's content and input, for what is cached of it."""
    as_guessed: Callable[[], "Runner"] | None = None
    """Opens a runner of `OpenedModel.as_guessed`, if there is such a model."""

    @property
    @abstractmethod
    def space(self) -> str:
        """The identifier of its embedding space."""

    @abstractmethod
    def run(self, faces: np.ndarray, with_mask: bool) -> tuple[np.ndarray, np.ndarray | None]:
        """Contiguous uint8 RGB faces (N, side, side, 3) to float32 results.

        These are the embeddings (N, D), not normalised, and with `with_mask` the probability
        (N, H, W) that each pixel is occluded, at a size of the runner's choosing.
        """

    def by_stage(self, faces: np.ndarray) -> tuple[ByStage, ByStage]:
        """Each stage's segmentation maps and FM masks (N, C, h, w), for faces as `run` takes."""
        raise MSMLError(
            "An ONNX file does not give its stages' masks. Use the run folder or the weight file "
            "that it was exported from."
        )
