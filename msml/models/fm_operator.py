"""The paper's feature-masking (FM) operator. With a stage's features Y and its segmentation map S:

    M   = activation(blocks(conv(Y ‖ S)))
    out = Y + combine(Y, M)

‖ joins channels, and the mask M has Y's shape. As published, the activation is a sigmoid and
`combine` multiplies, which scales each feature by 1 to 2. With a tanh the scale is 0 to 2, and the
operator is the identity while M = 0. With `guided`, the output also gets `Guide`'s term.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from msml.config.model import MaskingConfig
from msml.errors import MSMLError, choices_hint
from msml.models.layers import build_own_part, conv, conv_bn_prelu, init_convolutions, shapes_of
from msml.plugins import is_plugin

_SMALLEST_DIVISOR = 1e-3


def _divide(features: Tensor, mask: Tensor) -> Tensor:
    """Y / M, with the magnitude of M held away from zero and its sign kept."""
    held = torch.where(mask < 0, mask.clamp(max=-_SMALLEST_DIVISOR), mask.clamp(_SMALLEST_DIVISOR))
    return features / held


_COMBINE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "mul": torch.mul,
    "add": torch.add,
    "sub": torch.sub,
    "div": _divide,
}


class FeatureMasking(nn.Module):
    """The FM operator for a stage of `channels` channels, whose map S has `map_channels`."""

    def __init__(self, channels: int, map_channels: int, config: MaskingConfig) -> None:
        super().__init__()
        self.sees_features, self.sees_map = config.sees_features, config.sees_map
        seen = channels * config.sees_features + map_channels * config.sees_map
        self.join = conv(seen, channels, config.kernel)
        self.blocks = nn.Sequential(*(Bottleneck(channels) for _ in range(config.blocks)))
        self.activation = nn.Sigmoid() if config.activation == "sigmoid" else nn.Tanh()
        self.combine, self.skip = config.combine, config.skip
        self.guide = Guide(channels, config) if config.guided else None
        init_convolutions(self)
        if config.identity_start:
            last = self.join
            if config.blocks:
                # Zeros in front of a BN would blow up its gradient, so they get a layer behind it.
                last = conv(channels, channels, 1)
                self.blocks.append(last)
            nn.init.zeros_(last.weight)

    def forward(self, features: Tensor, segmentation_map: Tensor) -> tuple[Tensor, Tensor]:
        """Y (N, C, H, W) and S (N, map channels, H, W), to the corrected features and M."""
        if self.sees_features and self.sees_map:
            seen = torch.cat([features, segmentation_map], 1)
        else:  # An ablation.
            seen = segmentation_map if self.sees_map else features
        mask = self.activation(self.blocks(self.join(seen)))
        corrected = _COMBINE[self.combine](features, mask)
        if self.skip:
            corrected = features + corrected
        if self.guide is not None:
            corrected = corrected + self.guide(features, mask)
        return corrected, mask


class Bottleneck(nn.Module):
    """One of the residual `blocks`: 1×1, 3×3 and 1×1 convolutions."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        middle = channels // 2 if channels <= 128 else 128
        self.body = nn.Sequential(
            *conv_bn_prelu(channels, middle, 1),
            *conv_bn_prelu(middle, middle, 3),
            conv(middle, channels, 1),
            nn.BatchNorm2d(channels),
        )
        self.activation = nn.PReLU(channels)

    def forward(self, features: Tensor) -> Tensor:
        return self.activation(self.body(features) + features)


class Guide(nn.Module):
    """The term P1(m·Y), which the published code adds to an FM operator, for a teacher to guide.

    m is 1 − M or a convolution of M. The projection P1 is two convolutions, or the identity.
    """

    def __init__(self, channels: int, config: MaskingConfig) -> None:
        super().__init__()

        def conv_bn() -> list[nn.Module]:
            return [nn.Conv2d(channels, channels, 3, padding=1), nn.BatchNorm2d(channels)]

        self.mask = nn.Sequential(*conv_bn()) if config.guide_mask == "conv" else None
        self.projection = nn.Sequential()
        for _ in range(2 if config.guide_projection else 0):
            self.projection.extend([*conv_bn(), nn.PReLU(channels)])

    def forward(self, features: Tensor, mask: Tensor) -> Tensor:
        return self.projection(features * (1 - mask if self.mask is None else self.mask(mask)))


def build_operator(channels: int, map_channels: int, config: MaskingConfig) -> nn.Module:
    """The published operator, or a user's own, whose every result is checked."""
    name = config.operator
    if name == "published":
        return FeatureMasking(channels, map_channels, config)
    if not is_plugin(name):
        hint = choices_hint(name, ["published", "module:Class"])
        raise MSMLError(f"model.masking.operator '{name}' is unknown. {hint}")
    arguments = {"channels": channels, "map_channels": map_channels}
    operator = build_own_part(name, arguments, config.options)
    operator.register_forward_hook(partial(_check_output, name))
    return operator


def _check_output(name: str, _: nn.Module, inputs: tuple[Tensor, Tensor], output: Any) -> None:
    shape = tuple(inputs[0].shape)
    match shapes_of(output):
        case [corrected, tuple(mask)] if corrected == shape and len(mask) == 4:
            if mask[0] == shape[0] and all(mask[at] in (1, shape[at]) for at in (1, 2, 3)):
                return
    raise MSMLError(
        f"The FM operator '{name}' must return (corrected features, mask), both of the features' "
        f"shape {shape}. The mask's channels, height or width may also be 1. "
        f"It returned {shapes_of(output)}."
    )
