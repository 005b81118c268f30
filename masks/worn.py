"""What people wear, alone and together, turned with the head."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from masks import headwear
from masks.banks import Bank
from masks.canvas import Sprite
from masks.compose import paste_sprite
from masks.face_masks import fitted_masks
from masks.faces import Occluded, uncovered
from masks.placement import worn_pose
from masks.sunglasses import sunglasses
from masks.turning import BEFORE_THE_EYES, ON_THE_HEAD, OVER_THE_NOSE, Surface, estimate_yaw, turned

_YAW_NOISE = 5


class _Garment(NamedTuple):
    sprites: Bank[Sprite]
    surface: Surface
    level: float
    """The row that it sits on."""
    play: float


_GARMENTS = {
    "worn_mask": _Garment(fitted_masks, OVER_THE_NOSE, 80, 3),
    "sunglasses": _Garment(sunglasses, BEFORE_THE_EYES, 52, 2),
    "cap": _Garment(headwear.caps, ON_THE_HEAD, 35, 3),
    "hat": _Garment(headwear.hats, ON_THE_HEAD, 35, 3),
    "hood": _Garment(headwear.hoods, ON_THE_HEAD._replace(front=((56, 4),)), 60, 3),
}
GARMENTS = tuple(_GARMENTS)
#: Outfits, each from the skin outwards, and how often the kind `worn` draws them.
OUTFITS = {
    ("worn_mask",): 0.4,
    ("sunglasses",): 0.25,
    ("worn_mask", "cap"): 0.1,
    ("worn_mask", "hat"): 0.03,
    ("worn_mask", "hood"): 0.03,
    ("worn_mask", "sunglasses"): 0.03,
    ("sunglasses", "cap"): 0.05,
    ("sunglasses", "hat"): 0.03,
    ("cap",): 0.04,
    ("hat",): 0.02,
    ("hood",): 0.02,
}


class Outfit:
    """Garments, from the skin outwards. Without `yaw`, the head's turn is estimated."""

    def __init__(self, garments: Sequence[str], yaw: float | None = None) -> None:
        if yaw is not None and not (isinstance(yaw, int | float) and abs(yaw) <= 90):
            raise ValueError(f"yaw must be from -90 to 90 degrees, got {yaw!r}.")
        self._garments, self._yaw = tuple(garments), yaw

    def __call__(self, face: np.ndarray, rng: np.random.Generator) -> Occluded:
        image, covered = uncovered(face)
        noise = rng.normal(0, _YAW_NOISE)
        yaw = estimate_yaw(image) + noise if self._yaw is None else self._yaw
        for name in self._garments:
            image, more = _put_on(_GARMENTS[name], image, yaw, rng)
            covered |= more
        return image, covered


def _put_on(garment: _Garment, face: np.ndarray, yaw: float, rng: np.random.Generator) -> Occluded:
    entry, colours, side, *place = rng.random(8).tolist()
    is_mirrored = side < 0.5
    sprite = turned(garment.sprites.pick(entry), garment.surface, -yaw if is_mirrored else yaw)
    pose = worn_pose(sprite, face, garment.level, garment.play, [side, *place])
    return paste_sprite(face, sprite.pixels, sprite.palettes.pick(colours), pose)
