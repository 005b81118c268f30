"""The lite segmentation branch: a thin U-Net that does its thinking on the small maps."""

from torch import Tensor, nn
from torch.nn import functional as F

from msml.config.model import SegmentationConfig
from msml.models.layers import Residual, conv_bn_prelu, scaled, u_net_maps
from msml.models.preprocessing import InputSpec

_CHANNELS = (32, 64, 96, 128)


class LiteSegmentation(nn.Module):
    def __init__(self, spec: InputSpec, width: float, config: SegmentationConfig) -> None:
        super().__init__()
        blocks = config.blocks
        half, quarter, eighth, sixteenth = (scaled(channels, width) for channels in _CHANNELS)

        def deep_stage(inputs: int, outputs: int) -> nn.Sequential:
            return nn.Sequential(
                conv_bn_prelu(inputs, outputs, 3, stride=2),
                *(Residual(*conv_bn_prelu(outputs, outputs, 3)) for _ in range(blocks)),
            )

        self.encoder = nn.ModuleList(
            [
                conv_bn_prelu(spec.channels, half, 3, stride=2),
                conv_bn_prelu(half, quarter, 3, stride=2),
                deep_stage(quarter, eighth),
                deep_stage(eighth, sixteenth),
            ]
        )
        # From the deepest map up. Each narrows its map to the next one's width, then joins it.
        self.decoder = nn.ModuleList(
            [
                conv_bn_prelu(sixteenth, eighth, 1),
                conv_bn_prelu(eighth, quarter, 3),
                conv_bn_prelu(quarter, half, 3),
                conv_bn_prelu(half, half, 1),
            ]
        )
        self.logits = nn.Conv2d(half, 2, 3, padding=1)
        self.map_channels = (half, half, quarter, eighth)

    def forward(self, images: Tensor, with_mask: bool) -> tuple[list[Tensor], Tensor | None]:
        """Four maps, at 1/2 to 1/16 of the side, and the full-size mask logits if wanted."""
        maps = u_net_maps(self.encoder, self.decoder, images)
        if not with_mask:
            return maps, None
        return maps, F.interpolate(self.logits(maps[0]), images.shape[-2:], mode="bilinear")
