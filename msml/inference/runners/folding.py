"""Making a network faster with the same results: folded batch norms, and quicker layers."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils import fuse_conv_bn_eval, fuse_linear_bn_eval

from msml.models.backbones.graph import Constant, GraphBackbone, Operand
from msml.models.backbones.iresnet import Shortcut
from msml.models.hardening.layers import ScaledConvolution
from msml.models.layers import EmbeddingLayer, in_float32
from msml.models.network import Network

_FUSIONS: dict[tuple[type, type], Callable[..., nn.Module]] = {
    (nn.Conv2d, nn.BatchNorm2d): fuse_conv_bn_eval,
    (Shortcut, nn.BatchNorm2d): fuse_conv_bn_eval,
    (nn.Linear, nn.BatchNorm1d): fuse_linear_bn_eval,
}


@torch.no_grad()
def fold_batch_norms(network: nn.Module) -> None:
    """Change `network` in place, after which it can be run but neither trained nor saved.

    A BN in front of a padded convolution stays: the padding would have to be normalised too.
    """
    network.eval()
    # A user's backbone, branch or operator may not run the layers inside it in order.
    spared = {inner for part in network.modules() if _is_users(part) for inner in part.modules()}
    for module in [each for each in network.modules() if each not in spared]:
        if isinstance(module, nn.Sequential) and not type(module).__module__.startswith("timm."):
            _fold_neighbours(module)
        elif type(module) is EmbeddingLayer and type(module.input_norm) is nn.BatchNorm2d:
            _fold_embedding(module)
        elif isinstance(module, GraphBackbone):
            _fold_graph(module, _corrected_values(network, module))
        for name, child in module.named_children():
            if isinstance(child, ScaledConvolution):
                setattr(module, name, child.plain())
    network.eval().requires_grad_(False)


def _is_users(module: nn.Module) -> bool:
    return not type(module).__module__.startswith(("torch.", "msml.", "timm."))


def _corrected_values(network: nn.Module, backbone: GraphBackbone) -> set[int]:
    """The values of a rebuilt graph that the operators change."""
    if not isinstance(network, Network):
        return set()
    places = {int(place) for place in network.masking}
    return places if network.is_hardened else {backbone.graph.stage_ends[at - 1] for at in places}


def _fold_neighbours(layers: nn.Sequential) -> None:
    for index, (layer, norm) in enumerate(pairwise(list(layers))):
        fuse = _FUSIONS.get((type(layer), type(norm)))
        is_watched = layer._forward_hooks or norm._forward_hooks
        if fuse and norm.track_running_stats and not is_watched:
            layers[index], layers[index + 1] = fuse(layer, norm), nn.Identity()


def _fold_embedding(embedding: EmbeddingLayer) -> None:
    _fold_norm_into_linear(embedding.input_norm, embedding.linear)
    embedding.linear = fuse_linear_bn_eval(embedding.linear, embedding.output_norm)
    for name in ("input_norm", "output_norm"):
        setattr(embedding, name, nn.Identity())


def _fold_graph(backbone: GraphBackbone, corrected: set[int]) -> None:
    """Fold a rebuilt graph's BNs and fixed scales. The `corrected` values stay what they are."""
    layers, described = backbone.layers, backbone.graph.layers
    uses = Counter(value for layer in described for value in layer.inputs)

    def only_source(index: int) -> int | None:
        """The layer whose result goes to this one and nowhere else."""
        value = described[index].inputs[0]
        return value - 1 if value and uses[value] == 1 and value not in corrected else None

    for index, layer in enumerate(layers):
        if not described[index].inputs or (source := only_source(index)) is None:
            continue
        before = layers[source]
        if isinstance(layer, nn.BatchNorm2d) and isinstance(before, nn.Conv2d):
            layers[source], layers[index] = fuse_conv_bn_eval(before, layer), nn.Identity()
        elif isinstance(layer, nn.BatchNorm1d) and isinstance(before, nn.Linear):
            layers[source], layers[index] = fuse_linear_bn_eval(before, layer), nn.Identity()
        elif described[index].kind == "mul" and isinstance(before, nn.Linear):
            scales = layers[described[index].inputs[1] - 1]
            if isinstance(scales, Constant) and scales.value.shape == (before.out_features,):
                before.weight = nn.Parameter(before.weight * scales.value[:, None])
                if before.bias is not None:
                    before.bias = nn.Parameter(before.bias * scales.value)
                layers[index] = Operand(0)
        elif isinstance(layer, nn.Linear) and described[source].kind == "reshape":
            first = only_source(source)
            if first is not None and isinstance(norm := layers[first], nn.BatchNorm2d):
                _fold_norm_into_linear(norm, layer)
                layers[first] = nn.Identity()


def _fold_norm_into_linear(norm: nn.BatchNorm2d, linear: nn.Linear) -> None:
    """Make `linear` do what `norm` did to the maps before they were flattened."""
    assert norm.running_mean is not None and norm.running_var is not None
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    by_channel = linear.weight.unflatten(1, (norm.num_features, -1))
    shift = by_channel.sum(2) @ (norm.bias - norm.running_mean * scale)
    linear.bias = nn.Parameter(shift if linear.bias is None else linear.bias + shift)
    by_channel *= scale[:, None]


# Layers with the same results as PyTorch's, which avoid its slow paths on a CPU.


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
