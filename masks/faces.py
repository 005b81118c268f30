"""What an aligned face is, and what an occluder promises to do with one."""

from typing import Protocol

import numpy as np

TEMPLATE_SIDE = 112
#: (x, y) at 112×112 of the eye at image left, the other eye, the nose tip and the mouth corners.
TEMPLATE = np.array(
    [
        (38.2946, 51.6963),
        (73.5318, 51.5014),
        (56.0252, 71.7366),
        (41.5493, 92.3655),
        (70.7299, 92.2041),
    ],
    np.float32,
)
TEMPLATE.setflags(write=False)

_CHANNELS = ((3,), (1,), ())

#: A uint8 image, and a bool (H, W) array that is true where the image is occluded.
Occluded = tuple[np.ndarray, np.ndarray]


class Occluder(Protocol):
    """A callable that draws an occlusion on an aligned face."""

    def __call__(self, face: np.ndarray, rng: np.random.Generator) -> Occluded:
        """Occlude a copy of `face`.

        Args:
            face: uint8 RGB (H, W, 3), or grey (H, W) or (H, W, 1). It is never modified.
            rng: The source of all randomness.

        Returns:
            The copy, and a bool (H, W) mask that is true where it is occluded. All other pixels
            keep their exact values.

        Raises:
            ValueError: If `face` has another type or shape.
        """


def check_face(face: np.ndarray, name: str = "face") -> None:
    if not isinstance(face, np.ndarray):
        found = type(face).__name__
    elif face.dtype == np.uint8 and face.size and face.ndim > 1 and face.shape[2:] in _CHANNELS:
        return
    else:
        found = f"{face.dtype} of shape {face.shape}"
    raise ValueError(
        f"A {name} must be a uint8 array of shape (H, W, 3), (H, W, 1) or (H, W), got {found}."
    )


def uncovered(face: np.ndarray) -> Occluded:
    """A checked copy of `face` to draw on, and its empty mask."""
    check_face(face)
    return face.copy(), np.zeros(face.shape[:2], bool)


def is_colour(image: np.ndarray) -> bool:
    return image.shape[2:] == (3,)


def middle_of_face(height: int, width: int) -> tuple[slice, slice]:
    """The rows and columns from the eyes to the mouth, in an aligned face of this size."""
    top, bottom = (round(row * height / TEMPLATE_SIDE) for row in (42, 100))
    left, right = (round(column * width / TEMPLATE_SIDE) for column in (32, 80))
    return slice(top, bottom), slice(left, right)
