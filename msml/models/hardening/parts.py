"""Placing the cover finder and the repairs in a backbone, and running them with it."""

import bisect
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from msml.config.model import MaskingConfig
from msml.errors import MSMLError
from msml.models.backbones import Backbone
from msml.models.hardening.blocks import Shape, block_shapes, probe, run_blocks
from msml.models.hardening.finder import CoverFinder
from msml.models.hardening.repair import FirstRepair, Repair

# Each repair costs a light backbone as much time as one of its own blocks.
_MOST_REPAIRS, _MOST_REPAIRS_IF_LIGHT, _LIGHT_MACS = 8, 5, 1e9
_WIDTHS = range(48, 129, 16)  # onnxruntime pads channels to such numbers anyway.
_SHARE = 0.2  # Of the backbone's multiply-accumulates, for all the added parts.


def build_parts(
    config: MaskingConfig, backbone: Backbone
) -> tuple[MaskingConfig, CoverFinder, nn.ModuleDict]:
    """The parts, and `config` with the places and the width that it left open."""
    shapes = block_shapes(backbone)
    own = 0 if config.places and config.width else _macs(backbone)
    most = _MOST_REPAIRS_IF_LIGHT if own < _LIGHT_MACS else _MOST_REPAIRS
    places = config.places or _choose_places(shapes, backbone.input.size, most)
    if len(places) < 2 or places != sorted(set(places) & set(shapes)):
        raise MSMLError(
            f"model.masking.places is {places}, and needs two or more of this backbone's block "
            f"ends, in order: {list(shapes)}."
        )
    chosen = {place: shapes[place] for place in places}
    width = config.width or _affordable_width(chosen, _SHARE * own)
    return config.model_copy(update={"places": places, "width": width}), *_parts(chosen, width)


def run_hardened(
    backbone: Backbone,
    finder: CoverFinder,
    repairs: nn.ModuleDict,
    images: Tensor,
    repairing: Tensor | None = None,
) -> tuple[Tensor, Tensor, tuple[Tensor, ...]]:
    """The embeddings, the finder's log-odds of cover, and the map after each repair.

    `repairing` says how far the repairs may act on each face.
    """
    logits: list[Tensor] = []
    handed: list[Any] = []
    repaired: list[Tensor] = []

    def correct(place: int, features: Tensor) -> Tensor:
        if str(place) not in repairs:
            return features
        if repaired:
            seen = [handed.pop()]
        else:
            # Detached both ways: only the true masks train the finder, and they train no more.
            logit, context = finder(features.detach())
            logits.append(logit)
            covered = logit.detach().sigmoid()
            strength = finder.strength(covered)
            seen = [
                covered,
                context.detach(),
                strength if repairing is None else strength * repairing,
            ]
        features, following = repairs[str(place)](features, *seen)
        handed.append(following)
        repaired.append(features)
        return features

    return run_blocks(backbone, images, correct), logits[0], tuple(repaired)


@torch.no_grad()
def measure_features(
    backbone: Backbone, finder: CoverFinder, repairs: nn.ModuleDict, images: Tensor
) -> None:
    """Tell new parts the mean and spread of the features that they will meet."""
    places = [int(place) for place in repairs]
    pieces = [features_at(backbone, places, piece)[1] for piece in images.split(4)]
    maps = [torch.cat(parts) for parts in zip(*pieces, strict=True)]
    finder.read.measure(maps[0])
    for repair, features in zip(repairs.values(), maps, strict=True):
        repair.measure(features)  # type: ignore[operator]


def features_at(
    backbone: Backbone, places: list[int], images: Tensor
) -> tuple[Tensor, list[Tensor]]:
    """The plain backbone's embeddings, and its features at `places`."""
    maps = []

    def keep(at: int, features: Tensor) -> Tensor:
        if at in places:
            maps.append(features)
        return features

    return run_blocks(backbone, images, keep), maps


class _Reached(Exception):
    pass


def features_up_to(backbone: Backbone, place: int, images: Tensor) -> Tensor:
    """The features at `place`, without the work that follows it."""

    def stop(at: int, features: Tensor) -> Tensor:
        if at == place:
            raise _Reached(features)
        return features

    try:
        run_blocks(backbone, images, stop)
    except _Reached as reached:
        return reached.args[0]
    raise ValueError(f"The backbone has no place {place}.")


def _choose_places(shapes: dict[int, Shape], input_size: int, most: int) -> list[int]:
    """The last block at a quarter of the input's side, then blocks spread from there to the end."""
    places = list(shapes)
    fine = [index for index, place in enumerate(places[:-1]) if 4 * shapes[place][1] >= input_size]
    # A transformer's maps all have one side, and its first blocks know too little of faces.
    first = fine[-1] if fine else len(places) // 5 * (len({*shapes.values()}) == 1)
    count = min(most + 1, len(places) - first)
    return [places[round(index)] for index in np.linspace(first, len(places) - 1, count)]


def _parts(shapes: dict[int, Shape], width: int) -> tuple[CoverFinder, nn.ModuleDict]:
    (first, read), *later = shapes.items()
    repairs = nn.ModuleDict({str(first): FirstRepair(read, later[0][1], width)})
    repairs.update({str(place): Repair(shape, width) for place, shape in later})
    return CoverFinder(read), repairs


def _macs(backbone: Backbone) -> float:
    with FlopCounterMode(display=False) as counter:
        probe(backbone, lambda _, features: features)
    return counter.get_total_flops() / 2


def _affordable_width(shapes: dict[int, Shape], budget: float) -> int:
    too_wide = bisect.bisect(_WIDTHS, budget, key=lambda width: _added_macs(shapes, width))
    return _WIDTHS[max(too_wide - 1, 0)]


def _added_macs(shapes: dict[int, Shape], width: int) -> float:
    with torch.random.fork_rng(devices=[]), FlopCounterMode(display=False) as counter:
        finder, repairs = _parts(shapes, width)
        first, *later = (torch.zeros(1, *shape) for shape in shapes.values())
        logit, context = finder(first)
        _, handed = repairs[str(min(shapes))](first, logit, context, finder.strength(logit))
        for repair, features in zip([*repairs.values()][1:], later, strict=True):
            _, handed = repair(features, handed)
    return counter.get_total_flops() / 2
