"""From RGB pixels to what a backbone expects, the same in training, inference and export."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from msml.models.files.model_input import ChannelOrder

_LUMA = (0.299, 0.587, 0.114)


@dataclass(frozen=True)
class InputSpec:
    """What a backbone takes: (pixel − mean) / std, on pixels of 0 to 255.

    Attributes:
        size: The side of its square input, in pixels. Other faces are resized to it.
        mean: One number for each channel. A single number means that it takes grey faces.
        std: One number for each channel, like `mean`.
        channel_order: "RGB" or "BGR". `mean` and `std` are in this order too.
        per_image: Whether each image is first scaled by its own mean and std, as for FaceNet.
    """

    size: int
    mean: tuple[float, ...] = (127.5, 127.5, 127.5)
    std: tuple[float, ...] = (127.5, 127.5, 127.5)
    channel_order: ChannelOrder = "RGB"
    per_image: bool = False

    @property
    def channels(self) -> int:
        return len(self.mean)


class Preprocess(nn.Module):
    mean: Tensor
    std: Tensor
    luma: Tensor

    def __init__(self, spec: InputSpec) -> None:
        super().__init__()
        self.spec = spec
        for name, values in {"mean": spec.mean, "std": spec.std, "luma": _LUMA}.items():
            column = torch.tensor(values, dtype=torch.float32).view(1, -1, 1, 1)
            self.register_buffer(name, column, persistent=False)

    def forward(self, faces: Tensor) -> Tensor:
        """RGB (N, H, W, 3) from 0 to 255, of any type, to float32 (N, channels, size, size)."""
        images = faces.permute(0, 3, 1, 2).float()
        if self.spec.channels == 1:
            images = (images * self.luma).sum(1, keepdim=True)
        elif self.spec.channel_order == "BGR":
            images = images.flip(1)
        images = self.resize(images)
        return ((standardise(images) if self.spec.per_image else images) - self.mean) / self.std

    def resize(self, images: Tensor) -> Tensor:
        """Images (N, C, H, W) at the backbone's size."""
        size = (self.spec.size, self.spec.size)
        if images.shape[-2:] == size:
            return images
        # In floats and without antialiasing, so that an exported graph can do just the same.
        return F.interpolate(images.float(), size, mode="bilinear")


def standardise(images: Tensor) -> Tensor:
    """Each of the images (N, C, H, W) less its own mean, over its own standard deviation."""
    centred = images - images.mean((1, 2, 3), keepdim=True)
    variance = (centred * centred).mean((1, 2, 3), keepdim=True)
    return centred / variance.clamp(min=1 / math.prod(images.shape[1:])).sqrt()
