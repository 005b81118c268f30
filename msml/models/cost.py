"""The cost of each branch of a network: multiply-accumulates and parameters."""

import copy
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from msml.models.network import Network

_BRANCHES = {"recognition": "backbone", "masking": "masking", "segmentation": "segmentation"}
_USUAL_PARTS = {"preprocess", *_BRANCHES.values()}


def count_cost(network: Network) -> dict[str, dict[str, int]]:
    """`macs` for one face and `parameters`, each by branch and in `total`.

    Convolutions and linear layers are counted, as is usual. The last upsampling counts as
    published, at its full width, although we fold the mean of its channels into its kernel.
    """
    spec = network.backbone.input
    images = torch.zeros(1, spec.channels, spec.size, spec.size)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # thop imports distutils.
        import thop
    # A copy, because thop leaves its counters behind in the layers.
    counted = copy.deepcopy(network).cpu()
    rules = {type(layer): _rule(layer) for layer in counted.modules() if not [*layer.children()]}
    *_, parts = thop.profile(counted, (images,), rules, verbose=False, ret_layer_info=True)
    macs, parameters = {}, {}
    further = {name: name for name, _ in network.named_children() if name not in _USUAL_PARTS}
    for branch, attribute in (_BRANCHES | further).items():
        module = getattr(network, attribute) or nn.Module()
        macs[branch] = round(parts[attribute][0]) if attribute in parts else 0
        parameters[branch] = sum(parameter.numel() for parameter in module.parameters())
    return {
        "macs": macs | {"total": sum(macs.values())},
        "parameters": parameters | {"total": sum(parameters.values())},
    }


def _rule(layer: nn.Module) -> Callable[[Any, tuple[Tensor, ...], Tensor], None]:
    # thop's own rules miss subclasses, charge for BN, and count a transposed convolution once
    # for each output pixel, which is four times too often.
    is_weighted = isinstance(layer, nn.Conv1d | nn.Conv2d | nn.ConvTranspose2d | nn.Linear)
    return _count_weight_uses if is_weighted else lambda *_: None


def _count_weight_uses(layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    values = inputs[0] if isinstance(layer, nn.ConvTranspose2d) else output
    layer.total_ops += values.numel() * layer.weight[0].numel()
