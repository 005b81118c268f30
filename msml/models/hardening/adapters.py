"""Hardening's segmentation branch and FM operators, and their places in a frozen backbone.

The branch reads the backbone's features at a quarter of the input's side. An FM operator, called a
repair here, follows that block and some later ones. A *place* is the index of a block's output.
"""

import bisect
from collections.abc import Callable
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

from masks.faces import middle_of_face
from msml.config.model import MaskingConfig
from msml.errors import MSMLError
from msml.models.backbones import Backbone
from msml.models.backbones.graph import GraphBackbone, residual_sums
from msml.models.hardening.layers import (
    Gain,
    InputConvolution,
    OutputConvolution,
    Warp,
    inverse,
    resized,
)

_CONTEXT_CHANNELS = 48
_FINE_CHANNELS, _LAST_CHANNELS = 32, 16
_DILATIONS = (1, 2, 4, 1)
# Shares of the face's middle. Below the first, a face gets the original's embedding exactly.
_OPERATORS_OFF, _OPERATORS_ON = 0.04, 0.1
_SURELY_VISIBLE = -10.0
_GUIDE_CHANNELS = 8
_FIRST_WIDTH = 12
# The mask is the most useful of the guide's channels, so its gains should learn fastest.
_MASK_WEIGHT = 5
_MEMORY_KEPT = 0.7
# Each repair costs a light backbone as much time as one of its own blocks.
_MOST_REPAIRS, _MOST_REPAIRS_IF_LIGHT, _LIGHT_MACS = 8, 5, 1e9
_WIDTHS = range(48, 129, 16)  # onnxruntime pads channels to such numbers anyway.
_SHARE = 0.2  # Of the backbone's multiply-accumulates, for all the added parts.

AfterBlock = Callable[[int, Tensor], Tensor]
Shape = tuple[int, int, int]
"""Channels, height and width."""


class FeatureSegmenter(nn.Module):
    """The segmentation branch, which reads a map of `shape` from the trained backbone.

    Those features know faces of all kinds, which a new encoder could not learn from a small set.
    """

    middle: Tensor

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        channels, height, width = shape
        self.read = InputConvolution(channels, _FINE_CHANNELS)
        self.down = nn.Conv2d(_FINE_CHANNELS, _CONTEXT_CHANNELS, 3, 2, 1)
        self.blocks = nn.ModuleList(
            nn.Conv2d(_CONTEXT_CHANNELS, _CONTEXT_CHANNELS, 3, 1, dilation, dilation)
            for dilation in _DILATIONS
        )
        self.up = nn.Conv2d(_CONTEXT_CHANNELS, _FINE_CHANNELS, 1)
        self.last = nn.Conv2d(_FINE_CHANNELS, _LAST_CHANNELS, 3, padding=1)
        self.logit = nn.Conv2d(_LAST_CHANNELS, 1, 1)
        # There is no normalisation, so the initialisation has to preserve the variance.
        for layer in (self.read, self.down, self.last):
            nn.init.kaiming_uniform_(layer.weight)
        # A backbone that is narrower than high sees the middle columns of the face.
        left = (height - width) // 2
        self._margins = (left, height - width - left)
        self.warp = Warp(height)
        middle = torch.zeros(height, height)
        middle[middle_of_face(height, height)] = 1
        middle = middle[None, None, :, left : left + width]
        self.register_buffer("middle", middle / middle.sum(), persistent=False)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The log-odds (N, 1, H, W) that each pixel is occluded, and the context at half size."""
        fine = self.read(features).relu()
        context = self.down(fine)
        for block in self.blocks:
            context = context + block(context.relu())
        joined = fine + F.interpolate(self.up(context), fine.shape[-2:])
        return self.logit(self.last(joined).relu()), context

    def middle_share(self, mask: Tensor) -> Tensor:
        """How much of each face's middle is occluded, (N, 1, 1, 1), given the probabilities."""
        return F.conv2d(mask, self.middle)

    def strength(self, mask: Tensor) -> Tensor:
        """The FM operators' gate (N, 1, 1, 1), from 0 to 1, given the occlusion probabilities."""
        share = self.middle_share(mask)
        return ((share - _OPERATORS_OFF) / (_OPERATORS_ON - _OPERATORS_OFF)).clamp(0, 1)

    def mask_logits(self, logit: Tensor, side: int, moves: Tensor | None = None) -> Tensor:
        """(N, 2, side, side), occluded and visible, in the crop as it was before `moves`."""
        if any(self._margins):
            logit = F.pad(logit, self._margins, value=_SURELY_VISIBLE)
        if moves is not None:
            logit = self.warp(logit, inverse(moves))
        half = F.interpolate(logit / 2, (side, side), mode="bilinear")
        return torch.cat([half, -half], 1)


class Handover(NamedTuple):
    """What one operator passes to the next."""

    memory: Tensor
    """The bottlenecks' running sum."""
    guide: Tensor
    """Where the occlusion is, and what that means for each position. Zero for a clean face."""
    strength: Tensor
    """(N, 1, 1, 1): the operators' gate, from 0 (off) to 1."""

    def at(self, size: tuple[int, int]) -> "Handover":
        return Handover(resized(self.memory, size), resized(self.guide, size), self.strength)


class Repair(nn.Module):
    """An FM operator, which turns an occluded face's features into those of the clean face.

    It scales them by a gain that follows the guide, and adds the output of a bottleneck of `width`
    channels. It starts as the identity, and always is that at a strength of 0.
    """

    def __init__(self, shape: Shape, width: int, guide_channels: int = _GUIDE_CHANNELS) -> None:
        super().__init__()
        channels, *size = shape
        self._size = (size[0], size[1])
        self.read = InputConvolution(channels, width)
        self.around = nn.Conv2d(width, width, 3, padding=1)
        # Faces are nearly symmetric, and the other side is often bare.
        self.opposite = nn.Conv2d(width, width, 1, bias=False)
        self.write = OutputConvolution(width, channels)
        self.gain = Gain(guide_channels, channels)

    def measure(self, features: Tensor) -> None:
        self.read.measure(features)
        self.write.spread.copy_(self.read.spread)

    def forward(self, features: Tensor, handed: Handover) -> tuple[Tensor, Handover]:
        memory, guide, strength = handed.at(self._size)
        memory = memory + self.read(features)
        hidden = memory.relu()
        memory = memory + self.around(hidden) + self.opposite(hidden).flip(3)
        repaired = features * self.gain(guide) + self.write(memory.relu() * strength)
        return repaired, Handover(_MEMORY_KEPT * memory, guide, strength)


class FirstRepair(nn.Module):
    """The first FM operator: a narrow one on the large map, which also makes the others' guide."""

    def __init__(self, shape: Shape, following: Shape, width: int) -> None:
        super().__init__()
        self.from_mask = nn.Conv2d(2, _FIRST_WIDTH, 3, padding=1)
        self.repair = Repair(shape, _FIRST_WIDTH, guide_channels=2)
        self._size = following[1:]
        self._coarse = (max(shape[1] // 4, 1), max(shape[2] // 4, 1))
        # A linear layer gives each position a view of the whole mask.
        area = self._size[0] * self._size[1]
        self.overview = nn.Linear(self._coarse[0] * self._coarse[1], (_GUIDE_CHANNELS - 1) * area)
        self.from_guide = nn.Conv2d(_GUIDE_CHANNELS, width, 3, padding=1)
        self.from_context = nn.Conv2d(_CONTEXT_CHANNELS, width, 1, bias=False)
        nn.init.zeros_(self.from_context.weight)

    def measure(self, features: Tensor) -> None:
        self.repair.measure(features)

    def forward(
        self, features: Tensor, mask: Tensor, context: Tensor, strength: Tensor
    ) -> tuple[Tensor, Handover]:
        scaled = _MASK_WEIGHT * mask
        fine = _joined(scaled, 1 - mask)
        repaired, _ = self.repair(
            features, Handover(self.from_mask(fine), fine * strength, strength)
        )
        overview = self.overview(resized(mask, self._coarse).flatten(1))
        overview = overview.reshape(-1, _GUIDE_CHANNELS - 1, *self._size)
        guide = _joined(resized(scaled, self._size), overview)
        memory = self.from_guide(guide) + self.from_context(resized(context, self._size).tanh())
        return repaired, Handover(memory, guide * strength, strength)


def _joined(*maps: Tensor) -> Tensor:
    return torch.cat(maps, 1).contiguous(memory_format=torch.channels_last)


def run_hardened(
    backbone: Backbone,
    branch: FeatureSegmenter,
    repairs: nn.ModuleDict,
    images: Tensor,
    repairing: Tensor | None = None,
) -> tuple[Tensor, Tensor, tuple[Tensor, ...]]:
    """The embeddings, the branch's log-odds of occlusion, and the map after each repair.

    `repairing` is the re-aligner's gate on the repairs, from 0 to 1 for each face.
    """
    logits: list[Tensor] = []
    handed: list[Any] = []
    repaired: list[Tensor] = []

    def correct(place: int, features: Tensor) -> Tensor:
        if str(place) not in repairs:
            return features
        if repaired:
            inputs = [handed.pop()]
        else:
            # Detached both ways: the true masks train only the branch, and nothing else does.
            logit, context = branch(features.detach())
            logits.append(logit)
            mask = logit.detach().sigmoid()
            strength = branch.strength(mask)
            gated = strength if repairing is None else strength * repairing
            inputs = [mask, context.detach(), gated]
        features, following = repairs[str(place)](features, *inputs)
        handed.append(following)
        repaired.append(features)
        return features

    return run_blocks(backbone, images, correct), logits[0], tuple(repaired)


# Choosing the places and the width.


def build_parts(
    config: MaskingConfig, backbone: Backbone
) -> tuple[MaskingConfig, FeatureSegmenter, nn.ModuleDict]:
    """`config` with its places and width filled in, the branch, and the repairs by place."""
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


def _choose_places(shapes: dict[int, Shape], input_size: int, most: int) -> list[int]:
    """The last block at a quarter of the input's side, then blocks spread from there to the end."""
    places = list(shapes)
    fine = [index for index, place in enumerate(places[:-1]) if 4 * shapes[place][1] >= input_size]
    # A transformer's maps all have one side, and its first blocks know too little of faces.
    first = fine[-1] if fine else len(places) // 5 * (len({*shapes.values()}) == 1)
    count = min(most + 1, len(places) - first)
    return [places[round(index)] for index in np.linspace(first, len(places) - 1, count)]


def _parts(shapes: dict[int, Shape], width: int) -> tuple[FeatureSegmenter, nn.ModuleDict]:
    (first, read), *later = shapes.items()
    repairs = nn.ModuleDict({str(first): FirstRepair(read, later[0][1], width)})
    repairs.update({str(place): Repair(shape, width) for place, shape in later})
    return FeatureSegmenter(read), repairs


def _macs(backbone: Backbone) -> float:
    with FlopCounterMode(display=False) as counter:
        _run_blank(backbone, lambda _, features: features)
    return counter.get_total_flops() / 2


def _affordable_width(shapes: dict[int, Shape], budget: float) -> int:
    too_wide = bisect.bisect(_WIDTHS, budget, key=lambda width: _added_macs(shapes, width))
    return _WIDTHS[max(too_wide - 1, 0)]


def _added_macs(shapes: dict[int, Shape], width: int) -> float:
    with torch.random.fork_rng(devices=[]), FlopCounterMode(display=False) as counter:
        branch, repairs = _parts(shapes, width)
        first, *later = (torch.zeros(1, *shape) for shape in shapes.values())
        logit, context = branch(first)
        _, handed = repairs[str(min(shapes))](first, logit, context, branch.strength(logit))
        for repair, features in zip([*repairs.values()][1:], later, strict=True):
            _, handed = repair(features, handed)
    return counter.get_total_flops() / 2


@torch.no_grad()
def measure_features(
    backbone: Backbone, branch: FeatureSegmenter, repairs: nn.ModuleDict, images: Tensor
) -> None:
    """Set the input statistics of new parts: each channel's mean and std on these images."""
    places = [int(place) for place in repairs]
    pieces = [features_at(backbone, places, piece)[1] for piece in images.split(4)]
    maps = [torch.cat(parts) for parts in zip(*pieces, strict=True)]
    branch.read.measure(maps[0])
    for repair, features in zip(repairs.values(), maps, strict=True):
        repair.measure(features)  # type: ignore[operator]


# Running a backbone block by block.


def run_blocks(backbone: Backbone, images: Tensor, after_block: AfterBlock) -> Tensor:
    """Embed `images`, going on after each block with what `after_block(place, features)` gives.

    The features are maps (N, C, H, W), however the backbone holds them.
    Weight files store these places, so their numbering must never change.
    """
    if isinstance(backbone, GraphBackbone):
        return backbone.run_with_maps(images, backbone.maps, after_block)
    if type(backbone).forward is not Backbone.forward:
        return backbone(images, after_block)
    features, places = backbone.stem(images), count()
    for stage in backbone.stages:
        for block in stage if type(stage) is nn.Sequential else [stage]:
            features = after_block(next(places), block(features))
    return backbone.embedding(features)


def _run_blank(backbone: Backbone, after_block: AfterBlock) -> None:
    """Pass one blank face through the backbone, and leave it as it was."""
    spec, modes = backbone.input, {layer: layer.training for layer in backbone.modules()}
    device = next(backbone.parameters()).device
    with torch.no_grad():
        images = torch.zeros(1, spec.channels, spec.size, spec.size, device=device)
        run_blocks(backbone.eval(), images, after_block)
    for layer, training in modes.items():
        layer.training = training


def block_shapes(backbone: Backbone) -> dict[int, Shape]:
    """The shape of the features at each place, in order."""
    if isinstance(backbone, GraphBackbone):
        return {place: backbone.maps[place].shape for place in _graph_block_ends(backbone)}
    shapes: dict[int, Shape] = {}

    def record(place: int, features: Tensor) -> Tensor:
        if features.ndim == 4:
            _, channels, height, width = features.shape
            # Not a pooled map, nor one with its channels last.
            if 1 < width <= height <= 1.5 * width:
                shapes[place] = channels, height, width
        return features

    _run_blank(backbone, record)
    return shapes


def _graph_block_ends(backbone: GraphBackbone) -> list[int]:
    """Residual sums or, at a side that has none, the inputs of convolutions larger than 1×1."""
    layers, maps = backbone.graph.layers, backbone.maps
    sums = residual_sums(layers, backbone.shapes, maps)
    convolved = {
        layer.inputs[0]
        for layer in layers
        if layer.kind == "conv" and layer.settings["kernel"] != [1, 1]
    }
    summed_sides = {maps[number].shape[1] for number in sums}
    plain = [n for n in maps if n in convolved and maps[n].shape[1] not in summed_sides]
    ends = sorted(sums + plain)
    return ends if len(ends) > 1 else sorted(maps)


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
