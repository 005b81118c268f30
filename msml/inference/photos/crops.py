"""The sizes of aligned crop that a model takes, and bringing other sizes to them."""

from dataclasses import dataclass

import numpy as np

from msml.images import resize
from msml.inference.photos.alignment import TEMPLATE_SIZE

Shape = tuple[int, int]
"""Height and width."""


@dataclass(frozen=True)
class CropSizes:
    """What counts as a crop of a model's size. The template's 112 × 112 always does."""

    sides: tuple[int, ...] = (TEMPLATE_SIZE,)
    """Of the squares that it takes. Other crops are resized to the first."""
    narrow: Shape | None = None
    """What it sees, if that is only the middle columns."""

    def __contains__(self, shape: Shape) -> bool:
        height, width = shape
        return shape == self.narrow or (height == width and height in (*self.sides, TEMPLATE_SIZE))

    def is_surely_crop(self, shape: Shape) -> bool:
        """Whether it is of the model's size, or a square too small to be a whole photo."""
        return shape in self or shape[0] == shape[1] <= TEMPLATE_SIZE

    def squared(self, image: np.ndarray) -> np.ndarray:
        """The image as a square that is surely a crop. A narrow crop is widened, not stretched."""
        if any(missing := self.missing_columns(*image.shape[:2])):
            image = np.pad(image, [(0, 0), missing, (0, 0)], "edge")
        return image if self.is_surely_crop(shape_of(image)) else resize(image, self.sides[0])

    def missing_columns(self, height: int, width: int) -> tuple[int, int]:
        """At the left and right of a face that is already cropped for a narrow model."""
        is_cropped = self.narrow and height * self.narrow[1] == width * self.narrow[0]
        spare = max(0, height - width) if is_cropped else 0
        return spare // 2, spare - spare // 2


ANY_MODEL = CropSizes((TEMPLATE_SIZE, 128, 224, *range(1, TEMPLATE_SIZE)), narrow=(112, 96))
"""For a job that has no model: the sizes that recognisers usually take."""


def shape_of(image: np.ndarray) -> Shape:
    return image.shape[0], image.shape[1]
