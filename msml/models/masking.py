"""The feature-masking operator, which corrects a stage's features from the segmentation map."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from msml.config.model import MaskingConfig
from msml.models.layers import conv, conv_bn_prelu, draw_convolutions

_SMALLEST_DIVISOR = 1e-3


def _divide(features: Tensor, mask: Tensor) -> Tensor:
    held = torch.where(mask < 0, mask.clamp(max=-_SMALLEST_DIVISOR), mask.clamp(_SMALLEST_DIVISOR))
    return features / held


_COMBINE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "mul": torch.mul,
    "add": torch.add,
    "sub": torch.sub,
    "div": _divide,
}


class Bottleneck(nn.Module):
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
    """The guided form's extra term, P1(m·Y)."""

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


class FeatureMasking(nn.Module):
    def __init__(self, channels: int, map_channels: int, config: MaskingConfig) -> None:
        super().__init__()
        self.sees_features, self.sees_map = config.sees_features, config.sees_map
        seen = channels * config.sees_features + map_channels * config.sees_map
        self.join = conv(seen, channels, config.kernel)
        self.blocks = nn.Sequential(*(Bottleneck(channels) for _ in range(config.blocks)))
        self.activation = nn.Sigmoid() if config.activation == "sigmoid" else nn.Tanh()
        self.combine, self.skip = config.combine, config.skip
        self.guide = Guide(channels, config) if config.guided else None
        draw_convolutions(self)
        if config.identity_start:
            last = self.join
            if config.blocks:
                # Zeros in front of a BN would blow up its gradient, so they get a layer behind it.
                last = conv(channels, channels, 1)
                self.blocks.append(last)
            nn.init.zeros_(last.weight)

    def forward(self, features: Tensor, occlusion: Tensor) -> Tensor:
        """Correct `features` (N, C, H, W) by the segmentation map `occlusion`."""
        if occlusion.shape[-2:] != features.shape[-2:]:
            occlusion = F.interpolate(occlusion, features.shape[-2:], mode="bilinear")
        seen = occlusion.to(features.dtype) if self.sees_map else features
        if self.sees_features and self.sees_map:
            seen = torch.cat([features, seen], 1)
        mask = self.activation(self.blocks(self.join(seen)))
        corrected = _COMBINE[self.combine](features, mask)
        if self.skip:
            corrected = features + corrected
        return corrected if self.guide is None else corrected + self.guide(features, mask)
