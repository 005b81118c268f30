"""The named ways of covering faces that a comparison runs through."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import masks
from msml.errors import MSMLError

SWEEP = tuple(tenths / 10 for tenths in range(10))
_OWN_FLAGS = {"block": "--block SHARE", "cutouts": "--cutouts DIR"}
Occluders = Sequence[str] | Mapping[str, masks.Occluder]
"""Kinds by name, or names for occluders of your own."""


@dataclass(frozen=True)
class Condition:
    name: str
    occluder: masks.Occluder | None = None
    block: float | None = None
    """The share of the image under a block, for conditions that lie on the sweep."""


CLEAN = Condition("clean", block=0.0)


def build_conditions(
    blocks: Sequence[float], fill: str, occluders: Occluders, cutouts: Path | None
) -> list[Condition]:
    """Clean, then the blocks from small to large, then the rest; each of them once."""
    conditions = [CLEAN]
    try:
        for share in sorted(set(blocks) - {0}):
            block = masks.occluder("block", share=share, fill=fill)
            conditions.append(Condition(f"block {100 * share:g}%", block, share))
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
