"""Merging batch normalisation and fixed scales into the neighbouring layers of a rebuilt graph."""

from collections import Counter

from torch import nn
from torch.nn.utils import fuse_conv_bn_eval, fuse_linear_bn_eval

from msml.models.backbones.graph import GraphBackbone
from msml.models.backbones.graph_layers import Constant, Operand


def fold_graph(backbone: GraphBackbone, corrected: set[int]) -> None:
    """`corrected` are the values that operators change, which must stay what they are."""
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
                fold_norm_into_linear(norm, layer)
                layers[first] = nn.Identity()


def fold_norm_into_linear(norm: nn.BatchNorm2d, linear: nn.Linear) -> None:
    """Make `linear` do what `norm` did to the maps before they were flattened."""
    assert norm.running_mean is not None and norm.running_var is not None
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    by_channel = linear.weight.unflatten(1, (norm.num_features, -1))
    shift = by_channel.sum(2) @ (norm.bias - norm.running_mean * scale)
    linear.bias = nn.Parameter(shift if linear.bias is None else linear.bias + shift)
    by_channel *= scale[:, None]
