"""The named ways of covering faces that a comparison runs through."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import masks
from msml.errors import MSMLError

SWEEP = tuple(tenths / 10 for tenths in range(10))
_OWN_FLAGS = {"block": "--block SHARE", "cutouts": "--cutouts DIR"}


@dataclass(frozen=True)
class Condition:
    name: str
    occluder: masks.Occluder | None = None
    block: float | None = None
    """The share of the image under a block, for conditions that lie on the sweep."""


CLEAN = Condition("clean", block=0.0)


def build_conditions(
    blocks: Sequence[float], fill: str, occluders: Sequence[str], cutouts: Path | None
) -> list[Condition]:
    """Clean, then the blocks from small to large, then the rest; each of them once."""
    conditions = [CLEAN]
    try:
        for share in sorted(set(blocks) - {0}):
            block = masks.occluder("block", share=share, fill=fill)
            conditions.append(Condition(f"block {100 * share:g}%", block, share))
        for name in dict.fromkeys(occluders):
            if name in _OWN_FLAGS:
                raise MSMLError(f"Use {_OWN_FLAGS[name]} instead of --occluder {name}.")
            conditions.append(Condition(name, masks.occluder(name)))
        if cutouts is not None:
            conditions.append(Condition("cutouts", masks.occluder("cutouts", folder=cutouts)))
    except ValueError as error:
        raise MSMLError(str(error)) from None
    return conditions
