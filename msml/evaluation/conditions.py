"""The conditions of an evaluation: named occluders, and their seeded draws."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

import numpy as np

import masks
from msml.errors import MSMLError, choices_hint

SWEEP = tuple(tenths / 10 for tenths in range(10))
_OWN_FLAGS = {"block": "--block SHARE", "cutouts": "--cutouts DIR"}
Occluders = Sequence[str] | Mapping[str, masks.Occluder]
"""Kinds by name, or names for occluders of your own."""
CoveredSide = Literal["first", "both", "published"]
"""Which faces of a pair are occluded: the probe; the gallery's too; or, as in the published sweep,
both, with a new draw on each mirror image."""


@dataclass(frozen=True, eq=False)
class Condition:
    """What is drawn on the faces, under the name that results give it."""

    name: str
    occluder: masks.Occluder | None = None
    block: float | None = None
    """The share of the image under a block, for conditions that lie on the sweep."""
    fill: str | None = None


AS_GIVEN = Condition("clean", block=0.0)
"""Nothing is drawn on the faces, which may wear real occlusions."""


@dataclass(frozen=True)
class Occlusion:
    """One draw of an occluder over a set of images, the same for every model and process."""

    occluder: masks.Occluder
    seed: int = 0
    repeat: int = 0
    is_redrawn_on_mirror: bool = False

    def apply(self, face: np.ndarray, position: int) -> tuple[np.ndarray, np.ndarray]:
        return self.occluder(face, np.random.default_rng([self.seed, self.repeat, position]))

    def on_mirror(self, face: np.ndarray, position: int) -> np.ndarray:
        """The mirror image of a clean face, under a draw of its own."""
        rng = np.random.default_rng([self.seed, self.repeat, position, 1])
        return self.occluder(face[:, ::-1].copy(), rng)[0]


def occlusions(
    occluder: masks.Occluder | None, repeats: int, seed: int, side: CoveredSide = "first"
) -> Sequence[Occlusion | None]:
    """A draw per repeat. Faces as given are the same every time, so they get a single None."""
    if side not in (sides := get_args(CoveredSide)):
        raise MSMLError(f"Unknown cover '{side}'. {choices_hint(side, sides)}")
    if seed < 0:
        raise MSMLError(f"The seed must be 0 or more; got {seed}.")
    if repeats < 1:
        raise MSMLError(f"The repeats must be 1 or more; got {repeats}.")
    if occluder is None:
        return [None]
    return [Occlusion(occluder, seed, repeat, side == "published") for repeat in range(repeats)]


def build_conditions(
    blocks: Sequence[float], fills: Sequence[str], occluders: Occluders, cutouts: Path | None
) -> list[Condition]:
    """As given, then each fill's blocks from small to large, then the rest; each of them once."""
    conditions = [AS_GIVEN]
    try:
        for fill in fills:
            for share in sorted(set(blocks) - {0}):
                name = f"block {100 * share:g}%" + f" {fill}" * (len(fills) > 1)
                block = masks.occluder("block", share=share, fill=fill)
                conditions.append(Condition(name, block, share, fill))
        for name in dict.fromkeys(occluders):
            if isinstance(occluders, Mapping):
                conditions.append(Condition(name, occluders[name]))
            elif name in _OWN_FLAGS:
                raise MSMLError(f"Use {_OWN_FLAGS[name]} instead of --occluder {name}.")
            else:
                conditions.append(Condition(name, masks.occluder(name)))
        if cutouts is not None:
            conditions.append(Condition("cutouts", masks.occluder("cutouts", folder=cutouts)))
    except ValueError as error:
        raise MSMLError(str(error)) from None
    names = [condition.name for condition in conditions]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise MSMLError(f"Two conditions are called '{repeated[0]}'. Give yours another name.")
    return conditions
