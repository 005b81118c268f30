"""Activations with the same results as PyTorch's, and a quicker backward pass on a CPU."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from msml.models.backbones.graph import GraphBackbone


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
    if features.requires_grad and features.is_cpu and features.ndim == 4:
        return _PReLU.apply(features, layer.weight.to(features.dtype))
    return F.prelu(features, layer.weight)


def use_quick_activations(network: nn.Module) -> None:
    """Change `network` in place. Its weights, and their names, stay as they are."""
    for module in list(network.modules()):
        if type(module) is nn.PReLU:
            module.forward = partial(_prelu, module)  # type: ignore[method-assign]
        elif isinstance(module, GraphBackbone):
            for index, layer in enumerate(module.graph.layers):
                if layer.kind == "clip" and None not in (limits := [*layer.settings.values()]):
                    module.layers[index] = nn.Hardtanh(*sorted(limits))  # type: ignore[arg-type, type-var]
