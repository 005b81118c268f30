"""The quick layers against PyTorch's own."""

import copy

import pytest
import torch
from torch import nn

from msml.inference.runners.folding import use_quick_layers

ORDERS = [torch.contiguous_format, torch.channels_last]


def plain_and_quick(*layers):
    plain = nn.Sequential(*layers)
    for parameter in plain.parameters():
        nn.init.normal_(parameter)
    quick = copy.deepcopy(plain)
    use_quick_layers(quick)
    return plain, quick


def features_in(order):
    generator = torch.Generator().manual_seed(0)
    return torch.randn(2, 4, 6, 8, generator=generator).contiguous(memory_format=order)


def gradients(layers, features, mixed=False):
    features = features.clone().requires_grad_()
    with torch.autocast("cpu", torch.bfloat16, enabled=mixed):
        result = layers(features.bfloat16() if mixed else features)
    (result.float() * torch.linspace(-1, 2, result.numel()).view(result.shape)).sum().backward()
    return [features.grad, *(parameter.grad for parameter in layers.parameters())]


@pytest.mark.parametrize("order", ORDERS)
def test_prelu_gives_pytorchs_results_and_gradients(order):
    plain, quick = plain_and_quick(nn.PReLU(4), nn.PReLU(1))
    features = features_in(order)
    with torch.no_grad():
        assert torch.equal(quick(features), plain(features))
        assert quick(features).is_contiguous(memory_format=order)
    torch.testing.assert_close(gradients(quick, features), gradients(plain, features))


def test_a_strided_depthwise_convolution_in_bfloat16_has_the_gradients_of_float32():
    plain, quick = plain_and_quick(nn.Conv2d(4, 4, 3, stride=2, padding=1, groups=4))
    features = features_in(torch.channels_last)
    found, expected = gradients(quick, features, mixed=True), gradients(plain, features)
    torch.testing.assert_close(found, expected, atol=0.05, rtol=0.02)
