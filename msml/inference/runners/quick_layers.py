"""Layers with the same results as PyTorch's, which avoid its slow paths on a CPU."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from msml.models.backbones.graph import GraphBackbone
from msml.models.layers import in_float32


class _PReLU(torch.autograd.Function):
    """PyTorch's own backward pass is not vectorised, and always finds the slopes' gradient."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, slopes: Tensor) -> Tensor:
        ctx.save_for_backward(features, slopes)
        return F.prelu(features, slopes)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None]:
        features, slopes = ctx.saved_tensors
        if features.is_contiguous(memory_format=torch.channels_last):
            gradient = gradient.contiguous(memory_format=torch.channels_last)
        where_positive = torch.ops.aten.threshold_backward(gradient, features, 0)
        of_features = where_positive.lerp_(gradient, slopes.view(1, -1, 1, 1))
        if not ctx.needs_input_grad[1]:
            return of_features, None
        of_slopes = features.clamp(max=0).mul_(gradient).sum((0, 2, 3))
        return of_features, of_slopes.sum_to_size(slopes.shape)


def _prelu(layer: nn.PReLU, features: Tensor) -> Tensor:
    if not features.is_cpu or features.ndim != 4 or torch.compiler.is_compiling():
        return F.prelu(features, layer.weight)
    slopes = layer.weight.to(features.dtype)
    if features.requires_grad:
        return _PReLU.apply(features, slopes)
    return _prelu_by_rows(features, slopes)


def _prelu_by_rows(features: Tensor, slopes: Tensor) -> Tensor:
    """PyTorch vectorises along the channels, and not at all where they are fewer than 64."""
    if len(slopes) == 1 or not features.is_contiguous(memory_format=torch.channels_last):
        return F.prelu(features, slopes)
    pixels = features.permute(0, 2, 3, 1)
    rows = F.prelu(pixels.flatten(2).flatten(0, 1), slopes.repeat(features.shape[3]))
    return rows.view(pixels.shape).permute(0, 3, 1, 2)


def _strided_depthwise(layer: nn.Conv2d, features: Tensor) -> Tensor:
    """Its backward pass has no kernel for bfloat16, and takes 60 times as long as in float32."""
    if not (features.requires_grad and features.is_cpu and features.dtype == torch.bfloat16):
        return nn.Conv2d.forward(layer, features)
    with in_float32(features):
        return nn.Conv2d.forward(layer, features.float()).bfloat16()


def use_quick_layers(network: nn.Module) -> None:
    """Change `network` in place. Its weights, and their names, stay as they are."""
    for module in list(network.modules()):
        if type(module) is nn.PReLU:
            module.forward = partial(_prelu, module)  # type: ignore[method-assign]
        elif type(module) is nn.Conv2d and module.groups > 1 and module.stride != (1, 1):
            module.forward = partial(_strided_depthwise, module)  # type: ignore[method-assign]
        elif isinstance(module, GraphBackbone):
            for index, layer in enumerate(module.graph.layers):
                if layer.kind == "clip" and None not in (limits := [*layer.settings.values()]):
                    module.layers[index] = nn.Hardtanh(*sorted(limits))  # type: ignore[arg-type, type-var]
