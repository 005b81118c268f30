"""Occluders by name, and weighted mixes of them."""

import bisect
import inspect
import itertools
import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np

from masks.cutouts import Cutouts
from masks.faces import Occluded, Occluder, uncovered
from masks.garments import glasses, scarf, surgical_mask
from masks.objects import hand, held_object
from masks.shapes import Block, ellipse, polygon, rectangle
from masks.worn import GARMENTS, OUTFITS, Outfit

_PUBLISHED_MIX = {
    "surgical_mask": 0.2,
    **dict.fromkeys(
        ("rectangle", "ellipse", "polygon", "glasses", "scarf", "object", "none"), 0.8 / 7
    ),
}


def _nothing(face: np.ndarray, rng: np.random.Generator) -> Occluded:
    return uncovered(face)


class WeightedPick:
    """Draws a position in `weights`, with a chance in proportion to the weight there."""

    def __init__(self, weights: Iterable[float]) -> None:
        self._totals = list(itertools.accumulate(weights))

    def __call__(self, rng: np.random.Generator) -> int:
        return bisect.bisect(self._totals, rng.random() * self._totals[-1])


class Mix:
    """Picks one occluder per face. The keys of `weights` are kinds, or ready-made occluders."""

    def __init__(self, weights: Mapping[Any, float] = _PUBLISHED_MIX) -> None:
        if not isinstance(weights, Mapping):
            raise ValueError(f"A mix's weights must map kinds to numbers, got {weights!r}.")
        for kind, weight in weights.items():
            if not (isinstance(weight, numbers.Real) and 0 <= float(weight) < math.inf):
                raise ValueError(f"The weight of {kind!r} must be 0 or more, got {weight!r}.")
        if not any(weights.values()):
            raise ValueError("A mix needs at least one kind with a weight above 0.")
        self._occluders = [kind if callable(kind) else occluder(kind) for kind in weights]
        self._pick = WeightedPick(weights.values())

    def __call__(self, face: np.ndarray, rng: np.random.Generator) -> Occluded:
        return self._occluders[self._pick(rng)](face, rng)


def _worn(yaw: float | None = None) -> Occluder:
    return Mix({Outfit(garments, yaw): share for garments, share in OUTFITS.items()})


_FACTORIES: dict[str, Callable[..., Occluder]] = {
    "rectangle": lambda: rectangle,
    "ellipse": lambda: ellipse,
    "polygon": lambda: polygon,
    "glasses": lambda: glasses,
    "scarf": lambda: scarf,
    "surgical_mask": lambda: surgical_mask,
    **{name: partial(Outfit, [name]) for name in GARMENTS},
    "worn": _worn,
    "hand": lambda: hand,
    "object": lambda: held_object,
    "cutouts": Cutouts,
    "block": Block,
    "none": lambda: _nothing,
    "mix": Mix,
}
#: Every name that `occluder` takes.
KINDS = tuple(_FACTORIES)


def occluder(name: str, **options: Any) -> Occluder:
    """Build an occluder by name.

    Args:
        name: One of `KINDS`.
        **options: `block` takes `share` (of the area, 0 to 1) and `fill` (black, white or noise).
            `cutouts` needs `folder`. `mix` takes `weights`, from kinds or occluders to numbers.
            `worn` and its garments take the head's `yaw`, in degrees to image right.

    Raises:
        ValueError: For an unknown name, or an option that is unknown, missing or out of range.
    """
    if name == "rendered":
        raise ValueError(
            "'rendered' masks come from a data set's mask_out.rec and mask.rec, so only training "
            "can use them. 'surgical_mask' draws a mask on any face."
        )
    if name not in KINDS:
        raise ValueError(f"Unknown occluder {name!r}. Choose from: {', '.join(KINDS)}.")
    accepted = inspect.signature(_FACTORIES[name]).parameters
    for option in options:
        if option not in accepted:
            choices = f"Choose from: {', '.join(accepted)}." if accepted else "It takes none."
            raise ValueError(f"The occluder '{name}' has no option '{option}'. {choices}")
    for option, parameter in accepted.items():
        if parameter.default is parameter.empty and option not in options:
            raise ValueError(f"The occluder '{name}' needs the option '{option}'.")
    return _FACTORIES[name](**options)
